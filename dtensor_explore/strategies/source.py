"""Guarded clauses as the source code of a strategy."""

import ast
import itertools
import re
import textwrap
from collections.abc import Mapping, Sequence

from ..calls.call import dotted_name, literal
from ..torchapi import registry, schemas
from ..torchapi.imports import names_in
from ..torchapi.schemas import Overload
from .clauses import DraftClause
from .learner import Guard
from .vocabulary import Vocabulary, variable

_WIDTH = 100
_REDUCE_OP = re.compile(r'(?<=Partial\()"\w+"')


def function_name(op: Overload) -> str:
    _, stem, overload = str(op).split(".")
    suffix = "" if overload == "default" else f"_{overload.lower()}"
    return f"{stem.strip('_')}{suffix}_strategy"


def function_source(
    op: Overload,
    vocabulary: Vocabulary,
    clauses: Mapping[DraftClause, Sequence[Guard]],
    exits: Sequence[tuple[str, str]],
    single_dim: bool,
) -> str:
    """`exits` are conditions under which only the replicated rule is given, each with its reason."""
    body = _clause_lines(clauses, single_dim)
    for name, definition in reversed(vocabulary.definitions.items()):
        if name in names_in("\n".join(body)):
            body = [*vocabulary.unshadowed(definition).split("\n"), *body]
    if body:
        for condition, reason in reversed(exits):
            body = [f"if {condition}:", f"    return rules  # {reason}", *body]
    body = _first_lines(op, names_in("\n".join(body)), single_dim) + body
    if single_dim and any(map(vocabulary.may_be_absent, vocabulary.tensors)):
        body.append("return [[p for p in rule if p is not None] for rule in rules]")
    else:
        body.append("return rules")
    text = vocabulary.unshadowed("\n".join(body)).replace("\n\n\n", "\n\n")
    if single_dim:  # its tensors are TensorMetas, and it has its own name for a shard
        text = re.sub(r"(\w+(?:\[\d+\])?)\.ndim\b", r"len(\1.shape)", text)
        text = re.sub(r"\bShard\(", "_ShardingPlaceholder(", text)
        signature, unpacking = "op, args_schema, kwargs_schema", _unpacking(op, names_in(text))
    else:
        text = re.sub(r"(?<!torch)\.dtype\b", ".tensor_meta.dtype", text)
        signature, unpacking = _signature(op)
        unpacking += _refusals_of_keyword_tensors(op)
    lines = [f"def {function_name(op)}({signature}):", *_indented(unpacking + text.split("\n"))]
    return "\n".join(part for line in lines for part in _wrapped(line)) + "\n"


def _refusals_of_keyword_tensors(op: Overload) -> list[str]:
    """Whatever a rule asks for, DTensor would run the op on one rank's piece of such a tensor."""
    lines = []
    for parameter in schemas.parameters(op):
        is_tensor = parameter.type in ("Tensor", "Optional[Tensor]")
        if is_tensor and parameter.keyword_only and not parameter.written:
            name = variable(parameter.name)
            message = f"DTensor never redistributes a keyword tensor: replicate `{parameter.name}`."
            lines.append(f'if hasattr({name}, "placements") and not {name}.is_replicated():')
            lines.append(f'    raise ValueError("{message}")')
    return lines


def _first_lines(op: Overload, used: set[str], single_dim: bool) -> list[str]:
    """The list of tensors and the size of the mesh where they are used, and the replicated rule."""
    parameters = [p for p in schemas.parameters(op) if "Tensor" in p.type]
    names = ", ".join(("*" if "List" in p.type else "") + variable(p.name) for p in parameters)
    takes_numbers = schemas.has_tag(op, "pointwise") and len(parameters) > 1
    may_lack = takes_numbers or any("Optional" in p.type for p in parameters)
    is_fixed = not may_lack and "*" not in names
    lines = []
    if "operands" in used or not (is_fixed or (single_dim and "world_size" not in used)):
        operands = f'[t for t in [{names}] if hasattr(t, "shape")]' if may_lack else f"[{names}]"
        lines.append(f"operands = {operands}")
    if "world_size" in used:
        first = variable(parameters[0].name) if is_fixed else "operands[0]"
        lines.append(f"world_size = {first}.mesh.size()")
    if single_dim:
        return [*lines, "rules = []"]
    outputs = ", ".join(["Replicate()"] * len(schemas.return_types(op)))
    count = "" if len(parameters) == 1 else f" * {len(parameters)}"
    inputs = f"[Replicate()]{count if is_fixed else ' * len(operands)'}"
    return [*lines, f"rules = [([{outputs}], {inputs})]"]


def _clause_lines(clauses: Mapping[DraftClause, Sequence[Guard]], single_dim: bool) -> list[str]:
    """Those that loop over dims come first and share one loop. Partial inputs come last."""
    looping = {clause: guards for clause, guards in clauses.items() if clause.loops}
    bound = "ndim"
    every_guard = list(itertools.chain(*looping.values()))
    if every_guard:
        for predicate in every_guard[0]:
            if predicate.code.startswith("d < ") and all(
                predicate in guard for guard in every_guard
            ):
                bound = predicate.code.removeprefix("d < ")
                for clause, guards in looping.items():
                    looping[clause] = [
                        tuple(p for p in guard if p != predicate) for guard in guards
                    ]
                break
    lines = []
    if looping:
        lines = [f"for d in range({bound}):", *_indented(_appends(looping, single_dim))]
    others = [clause for clause in clauses if not clause.loops]
    others.sort(key=lambda clause: "Partial" in clause.code[1])
    return lines + _appends({clause: clauses[clause] for clause in others}, single_dim)


def _appends(clauses: Mapping[DraftClause, Sequence[Guard]], single_dim: bool) -> list[str]:
    """Clauses with one guard share an `if`, and those that differ only in their reduction a `for`."""
    by_condition: dict[str, dict[str, list[str]]] = {}
    for clause, guards in clauses.items():
        condition = _condition(guards)
        line = ("rules.append([{}, {}])" if single_dim else "rules.append(([{}], [{}]))").format(
            *clause.code
        )
        line = re.sub(r"\[\*(\[[^\[\]]*\])\]", r"\1", line)  # [*[x]] is [x]
        has_one_reduction = len(set(_REDUCE_OP.findall(line))) == 1
        pattern = _REDUCE_OP.sub("reduce_op", line) if has_one_reduction else line
        by_condition.setdefault(condition, {}).setdefault(pattern, []).append(line)
    lines = []
    for condition, by_pattern in by_condition.items():
        block = []
        for pattern, alike in by_pattern.items():
            if len(alike) == 1:
                block += alike
            else:
                reductions = ", ".join(_REDUCE_OP.findall(line)[0] for line in alike)
                block += [f"for reduce_op in ({reductions}):", f"    {pattern}"]
        lines += [f"if {condition}:", *_indented(block)] if condition else block
    return lines


def _condition(guards: Sequence[Guard]) -> str:
    """True where any guard holds. What the guards end in alike is written once."""
    parts = [[predicate.code for predicate in guard] for guard in guards]
    shared: list[str] = []
    while all(parts) and len({part[-1] for part in parts}) == 1:
        shared.insert(0, parts[0][-1])
        parts = [part[:-1] for part in parts]
    if not all(parts):
        return " and ".join(shared)
    either = " or ".join(f"({' and '.join(part)})" if part[1:] else part[0] for part in parts)
    return " and ".join([f"({either})", *shared]) if shared else either


def _indented(lines: Sequence[str]) -> list[str]:
    return [f"    {line}" if line else "" for line in lines]


def _wrapped(line: str) -> list[str]:
    """A line that is too long, broken between outputs and inputs, or between alternatives."""
    indent = " " * (len(line) - len(line.lstrip()))
    if len(line) > _WIDTH and "rules.append(([" in line:
        outputs, inputs = re.split(r"(?<=\)\]), (?=\[)", line, maxsplit=1)
        return [f"{outputs},", f"{indent}{' ' * len('rules.append((')}{inputs}"]
    if len(line) > _WIDTH and line.lstrip().startswith("if "):
        joint = " or " if " or " in line else " and "  # inside brackets, any break is legal
        first, *rest = line.strip()[3:-1].split(joint)
        lines = [f"{indent}if ({first}"]
        for part in rest:
            if len(lines[-1] + joint + part) < _WIDTH - 1:
                lines[-1] += joint + part
            else:
                lines.append(f"{indent}       {joint}{part}")
        strings = ast.walk(ast.parse(line.strip()[3:-1]))
        if lines[1:] and not any(
            joint in str(n.value) for n in strings if isinstance(n, ast.Constant)
        ):
            return [*lines[:-1], f"{lines[-1]}):"]
    if len(line) > _WIDTH and line.startswith("def ") and "'" not in line:
        return textwrap.wrap(line, _WIDTH, subsequent_indent=" " * 8, break_on_hyphens=False)
    return [line]


def _signature(op: Overload) -> tuple[str, list[str]]:
    """Parameters with the schema's defaults, which the dispatcher leaves out; and renamings."""
    parts, renamed = [], []
    for parameter in schemas.parameters(op):
        if parameter.keyword_only and "*" not in parts:
            parts.append("*")
        name = parameter.name if parameter.keyword_only else variable(parameter.name)
        parts.append(
            name
            if parameter.default is schemas.REQUIRED
            else f"{name}={literal(parameter.default)}"
        )
        if name != variable(parameter.name):
            renamed.append(f"{variable(parameter.name)} = {name}")
    return ", ".join(parts), renamed


def _unpacking(op: Overload, used: set[str]) -> list[str]:
    """Lines that name the arguments which a single-dim rule reads."""
    lines = []
    for i, parameter in enumerate(schemas.parameters(op)):
        default = literal(None if parameter.default is schemas.REQUIRED else parameter.default)
        if parameter.keyword_only:
            value = f"kwargs_schema.get({parameter.name!r}, {default})"
        elif parameter.default is schemas.REQUIRED:
            value = f"args_schema[{i}]"
        else:
            value = f"args_schema[{i}] if len(args_schema) > {i} else {default}"
        if variable(parameter.name) in used:
            lines.append(f"{variable(parameter.name)} = {value}")
    return lines


def registration(op: Overload, function: str, single_dim: bool) -> str:
    """The function with all that DTensor needs in order to use it."""
    target = dotted_name(f"torch.ops.{op}")
    parameters = schemas.parameters(op)
    positions = [i for i, p in enumerate(parameters) if not p.keyword_only and p.type != "Tensor"]
    keywords = [p.name for p in parameters if p.keyword_only and not p.written]
    has_list = any("List" in p.type and "Tensor" in p.type for p in parameters)
    options = [f"static_argnum={positions[0]}"] if positions else []
    options += [f"static_kwargkey={keywords}"] if keywords else []
    options += ["needs_pytree=True"] if has_list else []
    info = f"RuntimeSchemaInfo({', '.join(options)})"
    if single_dim:
        given = f"{target}, schema_info={info}" if options else target
        return f"@register_single_dim_strategy({given})\n{function}"
    after = []
    if registry.path_of(op) == "single_dim":
        after.append("# DTensor would prefer the single-dim rule that it has.")
        after.append(f"propagator.op_single_dim_strategy_funcs.pop({target}, None)")
    if schemas.returns_list(op):
        entry = f"propagator.op_strategy_funcs[{target}]"
        after.append(f"{entry} = for_each_output({entry})")
    integers = [i for i, p in enumerate(parameters) if p.type in ("int", "Optional[int]")]
    if keywords or positions[:1] != integers[:1]:
        after.append("# The cache key that register_sharding makes leaves out some arguments.")
        after.append(f"propagator.op_to_schema_info[{target}] = {info}")
    code = f"@register_sharding({target})\n{function}"
    if after:
        names = "propagator = DTensor._op_dispatcher.sharding_propagator"
        code = "\n".join([code, "", names, *after, ""])
    return code
