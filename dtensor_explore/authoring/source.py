"""Clauses as the source code of a strategy."""

import itertools
import re
from collections.abc import Sequence

from ..internals import registry, schemas
from ..internals.trees import tensors_in
from ..pysource import comment, dotted, literal
from .induction import Clause, mentions_d
from .vocabulary import Vocabulary, variable

Group = tuple[Vocabulary, list[Clause]]
_DT = "torch.distributed.tensor"


def _indented(lines: Sequence[str]) -> list[str]:
    return [f"    {line}" if line else "" for line in lines]


def _describe(clause: Clause, vocabulary: Vocabulary, clauses: Sequence[Clause]) -> str:
    moved = {
        n: p for n, p in zip(vocabulary.tensors, clause.inputs, strict=True) if p != "Replicate()"
    }
    names = " and ".join(f"`{name}`" for name in moved)
    conditions = [
        guard.words
        for guard in clause.guards
        if not mentions_d(guard.test) or guard.words.startswith(("if", "unless", "where"))
    ]
    kinds = set(moved.values())
    if clause.loops:
        which = [guard.words for guard in clause.guards if guard.words not in conditions]
        text = " ".join(["Shard every dim", " and ".join(which)]).strip()
        text += ", with broadcasting" * any("broadcast" in phrase for phrase in kinds)
    elif any(phrase.startswith("Shard") for phrase in kinds):
        text = "Shard one dim of " + " and ".join(
            f"`{n}`" for n, p in moved.items() if "Shard" in p
        )
    elif kinds <= set(clause.outputs) and kinds <= {'Partial("sum")', 'Partial("avg")'}:
        summed = tuple(phrase.replace('"avg"', '"sum"') for phrase in clause.inputs)
        word = "Linear" if any(other.inputs == summed for other in clauses) else "Affine"
        text = f"{word} in {names}" + " together" * (len(moved) > 1)
    elif kinds <= {'Partial("min")', 'Partial("max")'} and "Replicate()" not in clause.outputs:
        text = f"Monotonic in {names}"
    else:
        text = f"Takes {names} partial"
    if any(phrase.startswith("Shard") for phrase in kinds) and any(
        "Partial" in p for p in clause.outputs
    ):
        text += ", leaving a reduction pending"
    return ", ".join([text, *conditions]) + "."


def _clause_lines(clause: Clause, single_dim: bool) -> list[str]:
    outputs, inputs = ", ".join(clause.outputs), ", ".join(clause.inputs)
    lines = [
        f"rules.append([{outputs}, {inputs}])"
        if single_dim
        else f"rules.append(([{outputs}], [{inputs}]))"
    ]
    if clause.guards:
        lines = [f"if {' and '.join(guard.test for guard in clause.guards)}:", *_indented(lines)]
    return ["for d in range(ndim):", *_indented(lines)] if clause.loops else lines


def _conditions(vocabulary: Vocabulary) -> list[str]:
    """What a call must be like for the clauses to have been checked on its kind."""
    call, tests = vocabulary.calls[0], []
    tensor_parameters = [p for p in schemas.parameters(vocabulary.op) if "Tensor" in p.type]
    for n, parameter in enumerate(tensor_parameters):
        name, value = variable(parameter.name), call[parameter.name]
        if isinstance(value, (list, tuple)):
            holes = "Optional" in parameter.type
            pattern = [t is not None for t in value]
            tests.append(
                f"[t is not None for t in {name}] == {pattern}"
                if holes
                else f"len({name}) == {len(value)}"
            )
        elif parameter.type != "Tensor":
            tests.append(f"{name} is {'not None' if tensors_in(value) else 'None'}")
        elif n and schemas.has_tag(vocabulary.op, "pointwise"):  # a number may stand in for it
            tests.append(f'{"" if tensors_in(value) else "not "}hasattr({name}, "shape")')
    for parameter in vocabulary.unvaried():
        name, values = variable(parameter.name), vocabulary.values(parameter.name)
        tests.append(f"{name} is None" if values == [None] else f"{name} in {literal(values)}")
    if len({tuple(t.shape for t in tensors_in(each)) for each in vocabulary.calls}) == 1:
        shapes = [tuple(t.shape) for t in tensors_in(call)]
        tests.append(f"[tuple(t.shape) for t in tensors] == {shapes}")
    return tests


def _group_lines(vocabulary: Vocabulary, clauses: list[Clause], single_dim: bool) -> list[str]:
    lines: list[str] = []
    clauses = sorted(
        clauses,
        key=lambda c: (not c.loops, "Partial" in str(c.inputs), "Partial" in str(c.outputs)),
    )
    for words, alike in itertools.groupby(clauses, lambda c: _describe(c, vocabulary, clauses)):
        lines += [
            *comment(words).split("\n"),
            *itertools.chain(*(_clause_lines(c, single_dim) for c in alike)),
        ]
    definitions = vocabulary.definitions()
    needed: set[str] = set()
    for _ in range(2):  # a definition may need another
        code = [line for line in lines if not line.startswith("#")]
        code += itertools.chain(*(definitions[name] for name in needed))
        needed |= definitions.keys() & set(re.findall(r"(?<![.\w])\w+", "\n".join(code)))
    order = sorted(
        needed, key=lambda name: (definitions[name][0] == "", list(definitions).index(name))
    )
    lines = [*itertools.chain(*(definitions[name] for name in order)), *lines]
    if tests := _conditions(vocabulary):
        note = "# Only calls of this kind were checked."
        return [note, f"if {' and '.join(tests)}:", *_indented(lines)]
    return lines


def _signature(op: schemas.Overload) -> tuple[str, list[str]]:
    """Parameters with the schema's defaults, which the dispatcher leaves out; and renamings."""
    parts, renamed = [], []
    for p in schemas.parameters(op):
        if p.keyword_only and "*" not in parts:
            parts.append("*")
        name = p.name if p.keyword_only else variable(p.name)
        parts.append(name if p.default is schemas.REQUIRED else f"{name}={literal(p.default)}")
        renamed += [f"{variable(p.name)} = {name}"] * (name != variable(p.name))
    return ", ".join(parts), renamed


def function_name(op: schemas.Overload) -> str:
    _, stem, overload = str(op).split(".")
    return f"{stem.strip('_')}{f'_{overload.lower()}' * (overload != 'default')}_strategy"


def function_source(op: schemas.Overload, groups: Sequence[Group], single_dim: bool) -> str:
    name, (signature, body) = function_name(op), _signature(op)
    if single_dim:
        signature, body = "op, args_schema, kwargs_schema", []
        for i, p in enumerate(schemas.parameters(op)):
            default = "" if p.default is schemas.REQUIRED else literal(p.default)
            if p.keyword_only:
                value = f"kwargs_schema.get({p.name!r}, {default or None})"
            else:
                value = f"args_schema[{i}]" + f" if len(args_schema) > {i} else {default}" * bool(
                    default
                )
            body.append(f"{variable(p.name)} = {value}")
    parameters = [p for p in schemas.parameters(op) if "Tensor" in p.type]
    listed = ", ".join("*" * ("List" in p.type) + variable(p.name) for p in parameters)
    sure = all(p.type == "Tensor" for p in parameters) and not (
        schemas.has_tag(op, "pointwise") and len(parameters) > 1
    )
    lines = [line for group in groups if group[1] for line in _group_lines(*group, single_dim)]
    body.append(
        f"tensors = [{listed}]"
        if sure
        else f'tensors = [t for t in [{listed}] if hasattr(t, "shape")]'
    )
    whole = ", ".join(["Replicate()"] * len(schemas.return_types(op)))
    body.append(
        "rules = []" if single_dim else f"rules = [([{whole}], [Replicate()] * len(tensors))]"
    )
    rest = "\n".join(lines)
    if single_dim:  # keep only the arguments that the rules read
        for n in reversed(range(len(body) - 1)):
            if not re.search(rf"\b{body[n].split()[0]}\b", "\n".join([*body[n + 1 :], rest])):
                del body[n]
    text = "\n".join([f"def {name}({signature}):", *_indented([*body, *lines, "return rules"])])
    text = re.sub(r"\n{3,}", "\n\n", text) + "\n"
    return re.sub(r"\bShard\(", "_ShardingPlaceholder(", text) if single_dim else text


def registration(op: schemas.Overload, function: str, single_dim: bool) -> str:
    """The function with all that DTensor needs in order to use it."""
    target = dotted(f"torch.ops.{op}")
    parameters = schemas.parameters(op)
    positions = [i for i, p in enumerate(parameters) if not p.keyword_only and p.type != "Tensor"]
    keywords = [p.name for p in parameters if p.keyword_only and "Tensor" not in p.type]
    options = [f"static_argnum={positions[0]}"] if positions else []
    options += [f"static_kwargkey={keywords}"] * bool(keywords)
    options += ["needs_pytree=True"] * any(
        "List" in p.type and "Tensor" in p.type for p in parameters
    )
    info = f"RuntimeSchemaInfo({', '.join(options)})"
    after = []
    if single_dim:
        code = f"@register_single_dim_strategy({target}{f', schema_info={info}' * bool(options)})\n{function}"
    else:
        code = f"@register_sharding({target})\n{function}"
        if registry.path_of(op) == "single_dim":
            after += [
                "# DTensor would prefer the single-dim rule that it has.",
                f"propagator.op_single_dim_strategy_funcs.pop({target}, None)",
            ]
        integers = [i for i, p in enumerate(parameters) if p.type in ("int", "Optional[int]")]
        keyed = not keywords and positions[:1] == integers[:1]
        if not keyed:
            after += [
                "# register_sharding leaves all but int arguments out of DTensor's cache key.",
                f"propagator.op_to_schema_info[{target}] = {info}",
            ]
    after = ["propagator = DTensor._op_dispatcher.sharding_propagator", *after] * bool(after)
    return "\n\n".join([code, "\n".join(after) + "\n"]) if after else code


def imports(code: str) -> str:
    words = set(
        re.findall(
            r"\w+(?=[(.])", "\n".join(x for x in code.split("\n") if not x.strip().startswith("#"))
        )
    )
    homes = {
        _DT: ("DTensor", "Partial", "Replicate", "Shard"),
        f"{_DT}._op_schema": ("RuntimeSchemaInfo",),
        f"{_DT}._ops.single_dim_strategy": ("_ShardingPlaceholder", "register_single_dim_strategy"),
        f"{_DT}.experimental": ("register_sharding",),
    }
    used = {home: [name for name in names if name in words] for home, names in homes.items()}
    return "\n".join(
        ["import torch", *(f"from {h} import {', '.join(n)}" for h, n in used.items() if n)]
    )
