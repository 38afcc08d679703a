"""Clauses as the source code of a strategy."""

import itertools
import re
from collections.abc import Sequence

from ..capture.pysource import comment, dotted, literal
from ..placements.notation import R, partial
from ..torchapi import registry, schemas
from ..torchapi.imports import names_in
from ..torchapi.trees import tensors_in
from .induction import Clause
from .vocabulary import Vocabulary, constant, variable

Group = tuple[Vocabulary, list[Clause]]


PROPAGATOR = "DTensor._op_dispatcher.sharding_propagator"


def _indented(lines: Sequence[str]) -> list[str]:
    return [f"    {line}" if line else "" for line in lines]


def _describe(clause: Clause, vocabulary: Vocabulary, clauses: Sequence[Clause]) -> str:
    moved = {
        t: p for t, p in zip(vocabulary.tensors, clause.inputs, strict=True) if p.constant != R
    }
    names = " and ".join(f"`{tensor}`" for tensor in moved)
    ops = {phrase.constant.op if phrase.constant else "" for phrase in moved.values()}
    made = {phrase.constant.op if phrase.constant else "" for phrase in clause.outputs}
    if clause.loops:
        which = " and ".join(guard.words for guard in clause.guards if guard.picks_dims)
        text = f"Shard every dim {which}".strip()
        text += ", with broadcasting" if any(phrase.broadcasts for phrase in moved.values()) else ""
    elif "" in ops:
        text = "Shard one dim of " + " and ".join(
            f"`{t}`" for t, p in moved.items() if not p.constant
        )
    elif ops <= made and ops <= {"sum", "avg"}:
        summed = tuple(
            constant(partial("sum")) if p in moved.values() else p for p in clause.inputs
        )
        word = "Linear" if any(other.inputs == summed for other in clauses) else "Affine"
        text = f"{word} in {names} together" if len(moved) > 1 else f"{word} in {names}"
    elif ops <= {"min", "max"} and "" not in made:
        text = f"Monotonic in {names}"
    else:
        text = f"Takes {names} partial"
    if "" in ops and made - {""}:
        text += ", leaving a reduction pending"
    return (
        ", ".join([text, *(guard.words for guard in clause.guards if not guard.picks_dims)]) + "."
    )


def _clause_lines(clause: Clause, single_dim: bool) -> list[str]:
    outputs, inputs = (
        ", ".join(p.term.source for p in side) for side in (clause.outputs, clause.inputs)
    )
    lines = [
        f"rules.append([{outputs}, {inputs}])"
        if single_dim
        else f"rules.append(([{outputs}], [{inputs}]))"
    ]
    if clause.guards:
        lines = [f"if {' and '.join(g.test.source for g in clause.guards)}:", *_indented(lines)]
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
    for parameter in vocabulary.pinned():
        name, values = variable(parameter.name), vocabulary.values(parameter.name)
        tests.append(f"{name} is None" if values == [None] else f"{name} in {literal(values)}")
    if len({tuple(t.shape for t in tensors_in(each)) for each in vocabulary.calls}) == 1:
        shapes = [tuple(t.shape) for t in tensors_in(call)]
        tests.append(f"[tuple(t.shape) for t in tensors] == {shapes}")
    return tests


def _group_lines(vocabulary: Vocabulary, clauses: list[Clause], single_dim: bool) -> list[str]:
    def order(clause: Clause) -> tuple[bool, ...]:
        sides = (clause.inputs, clause.outputs)
        return not clause.loops, *(any(p.constant not in (None, R) for p in side) for side in sides)

    lines: list[str] = []
    clauses = sorted(clauses, key=order)
    for words, alike in itertools.groupby(clauses, lambda c: _describe(c, vocabulary, clauses)):
        lines += comment(words).split("\n")
        lines += itertools.chain(*(_clause_lines(c, single_dim) for c in alike))
    terms = [p.term for c in clauses for p in (*c.inputs, *c.outputs)] + [
        g.test for c in clauses for g in c.guards
    ]
    needed = {name for term in terms for name in term.names}
    needed.update(["ndim"] if any(clause.loops for clause in clauses) else [])
    for key, definition in reversed(vocabulary.definitions.items()):
        needed.update(definition.names if key in needed else ())
    used = [d.lines for key, d in vocabulary.definitions.items() if key in needed]
    lines = [*itertools.chain(*sorted(used, key=lambda own: own[0] == "")), *lines]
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
        if name != variable(p.name):
            renamed.append(f"{variable(p.name)} = {name}")
    return ", ".join(parts), renamed


def function_name(op: schemas.Overload) -> str:
    _, stem, overload = str(op).split(".")
    return "_".join(
        [stem.strip("_"), *([] if overload == "default" else [overload.lower()]), "strategy"]
    )


def _unpacking(op: schemas.Overload, used: set[str]) -> list[str]:
    """Lines that name the arguments which a single-dim rule reads."""
    lines = []
    for i, p in enumerate(schemas.parameters(op)):
        default = None if p.default is schemas.REQUIRED else p.default
        value = (
            f"kwargs_schema.get({p.name!r}, {literal(default)})"
            if p.keyword_only
            else f"args_schema[{i}]"
        )
        if not p.keyword_only and p.default is not schemas.REQUIRED:
            value += f" if len(args_schema) > {i} else {literal(default)}"
        if variable(p.name) in used:
            lines.append(f"{variable(p.name)} = {value}")
    return lines


def function_source(op: schemas.Overload, groups: Sequence[Group], single_dim: bool) -> str:
    parameters = [p for p in schemas.parameters(op) if "Tensor" in p.type]
    listed = ", ".join(
        f"*{variable(p.name)}" if "List" in p.type else variable(p.name) for p in parameters
    )
    sure = all(p.type == "Tensor" for p in parameters) and not (
        schemas.has_tag(op, "pointwise") and len(parameters) > 1
    )
    tensors = (
        f"tensors = [{listed}]"
        if sure
        else f'tensors = [t for t in [{listed}] if hasattr(t, "shape")]'
    )
    lines = [line for group in groups if group[1] for line in _group_lines(*group, single_dim)]
    if single_dim:
        lines = ["rules = []", *lines]
        lines = [tensors, *lines] if "tensors" in names_in("\n".join(lines)) else lines
        signature, body = (
            "op, args_schema, kwargs_schema",
            _unpacking(op, names_in("\n".join(lines))),
        )
    else:
        whole = ", ".join(["Replicate()"] * len(schemas.return_types(op)))
        lines = [tensors, f"rules = [([{whole}], [Replicate()] * len(tensors))]", *lines]
        signature, body = _signature(op)
    text = "\n".join(
        [f"def {function_name(op)}({signature}):", *_indented([*body, *lines, "return rules"])]
    )
    return re.sub(r"\n{3,}", "\n\n", text) + "\n"


def registration(op: schemas.Overload, function: str, single_dim: bool) -> str:
    """The function with all that DTensor needs in order to use it."""
    target = dotted(f"torch.ops.{op}")
    parameters = schemas.parameters(op)
    positions = [i for i, p in enumerate(parameters) if not p.keyword_only and p.type != "Tensor"]
    keywords = [p.name for p in parameters if p.keyword_only and "Tensor" not in p.type]
    options = [f"static_argnum={positions[0]}"] if positions else []
    if keywords:
        options.append(f"static_kwargkey={keywords}")
    if any("List" in p.type and "Tensor" in p.type for p in parameters):
        options.append("needs_pytree=True")
    info = f"RuntimeSchemaInfo({', '.join(options)})"
    after = []
    if single_dim:
        given = f"{target}, schema_info={info}" if options else target
        code = f"@register_single_dim_strategy({given})\n{function}"
    else:
        code = f"@register_sharding({target})\n{function}"
        if registry.path_of(op) == "single_dim":
            after += [
                "# DTensor would prefer the single-dim rule that it has.",
                f"propagator.op_single_dim_strategy_funcs.pop({target}, None)",
            ]
        if schemas.returns_list(op):
            entry = f"propagator.op_strategy_funcs[{target}]"
            after.append(f"{entry} = for_each_output({entry})")
        integers = [i for i, p in enumerate(parameters) if p.type in ("int", "Optional[int]")]
        keyed = not keywords and positions[:1] == integers[:1]
        if not keyed:
            after += [
                "# register_sharding leaves all but int arguments out of DTensor's cache key.",
                f"propagator.op_to_schema_info[{target}] = {info}",
            ]
    if not after:
        return code
    return "\n".join([code, "", f"propagator = {PROPAGATOR}", *after, ""])
