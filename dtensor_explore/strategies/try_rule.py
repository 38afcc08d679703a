"""`try_rule`: one rule in place of DTensor's, for the length of a block."""

import ast
import inspect
import linecache
import math
import re
import zlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from ..calls.call import name_of
from ..engine.users_rules import GivenRule, fit_rule, fixed_output_count
from ..errors import ExploreError, describe, public_function
from ..placements.notation import parse_pattern, split_rule
from ..samples import catalog
from ..samples.catalog import NamedOp
from ..torchapi import registry, schemas, sites
from ..torchapi.registry import Override
from ..torchapi.sandbox import sandbox
from ..torchapi.schemas import Overload
from ..torchapi.trees import Args, Kwargs


def _reached_overloads(op: Any) -> list[Overload]:
    """The ops that DTensor sees when this is called."""
    op = schemas.unwrap_custom_op(op)
    if not (isinstance(op, str) or callable(op)):
        raise ExploreError(f"op must be an overload, a torch function or a name, not {op!r}.")
    name = op if isinstance(op, str) else name_of(op)
    operator = NamedOp(op).operator
    if operator is not None:
        seen = [each for each in schemas.overloads_of(operator) if not schemas.is_composite(each)]
        found = [each for each in seen if each is operator or not schemas.writes_out(each)]
        if found:
            return found
    if not (isinstance(op, str) or name.startswith("torch.")):
        raise ExploreError(
            f"A rule belongs to one operator, and {name} is a Python function. Give op= an aten op "
            "that it calls (case.steps() lists them), or make it a torch.library.custom_op."
        )
    with sandbox():
        traces = catalog.aten_ops_of(op)
    alone = {ops[0] for ops in traces if len(ops) == 1}
    if alone and not schemas.is_overload(op):
        return sorted(alone, key=str)
    inner = ", ".join(sorted({str(each) for ops in traces for each in ops}))
    raise ExploreError(
        f"Torch turns {name} into other ops before DTensor sees it, so a rule for it is never "
        f"used. Give op= one of those: {inner}."
    )


def _read_rules(texts: Sequence[str]) -> list[GivenRule]:
    rules = []
    for text in texts:
        if not isinstance(text, str):
            raise ExploreError(
                f"rule holds {text!r}; write each rule as a string like 'S(0), R -> S(0)'."
            )
        sides = [parse_pattern(side) for side in split_rule(text)]
        if any(layout is None or len(layout) != 1 for side in sides for layout in side):
            raise ExploreError(
                f"The rule {text!r} must give each tensor one placement. DTensor itself repeats "
                "a rule over the dims of a mesh."
            )
        inputs, outputs = ([layout[0] for layout in side if layout] for side in sides)
        if any(p.kind == "MaskP" for p in inputs + outputs):
            raise ExploreError(
                f"The rule {text!r} uses MaskP, which needs a shape: write a function."
            )
        rules.append(GivenRule(text, outputs, inputs))
    return rules


def _function_in_draft(draft: str) -> Any:
    """The last function that the text defines, without the decorator and the lines that register it."""
    try:
        statements = ast.parse(draft).body
    except SyntaxError as error:
        raise ExploreError(f"The draft is no valid Python: {describe(error)}") from error
    kept = [s for s in statements if isinstance(s, (ast.Import, ast.ImportFrom, ast.FunctionDef))]
    function = [s for s in kept if isinstance(s, ast.FunctionDef)][-1]
    function.decorator_list = []
    text = "\n".join(map(ast.unparse, kept)) + "\n"
    # Sites and repros quote a rule's source, which they look for in this cache.
    filename = f"<draft {zlib.crc32(text.encode()):08x}>"
    linecache.cache[filename] = (len(text), None, text.splitlines(keepends=True), filename)
    names: dict[str, Any] = {"__name__": "draft"}
    exec(compile(text, filename, "exec"), names)
    return names[function.name]


def _wrong_count(op: Overload, rules: Sequence[GivenRule]) -> str:
    """What is wrong with the rules' numbers of placements, as far as the schema tells."""
    tensors = [p for p in schemas.parameters(op) if "Tensor" in p.type]
    fewest = sum(p.type == "Tensor" for p in tensors)
    if schemas.has_tag(op, "pointwise"):
        fewest = min(fewest, 1)  # a number may stand in for a tensor
    most = math.inf if any("List" in p.type for p in tensors) else len(tensors)
    for text, outputs, inputs in rules:
        if not fewest <= len(inputs) <= most:
            return (
                f"The rule {text!r} has {len(inputs)} input placement(s), but {op} takes "
                f"{len(tensors)} tensor(s): {', '.join(p.name for p in tensors)}. Give one for each."
            )
        if fixed_output_count(op) not in (None, len(outputs)):
            return (
                f"The rule {text!r} has {len(outputs)} output placement(s), but {op} returns "
                f"{fixed_output_count(op)}. Give one for each."
            )
    return ""


def _is_single_dim(rule: Callable[..., Any], op: Overload) -> bool:
    """Torch's single-dim form is `(op, args_schema, kwargs_schema)`."""
    parameters = list(inspect.signature(rule).parameters.values())
    positional = [
        p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
    ]
    if len(positional) != 3 or positional == [p.name for p in schemas.parameters(op)][:3]:
        return False
    by_name = re.fullmatch("_?(op|func)(_.*)?", positional[0]) or "args" in positional[1]
    own = schemas.parameters(op)
    # `register_sharding` would not pass three arguments to a function that needs them all.
    too_many = sum(p.default is schemas.REQUIRED for p in own) < 3 and all(
        p.default is p.empty and p.name not in (parameter.name for parameter in own)
        for p in parameters
    )
    return bool(by_name) or too_many or len(own) < 3


def require_usable(op: Overload) -> None:
    """Raise for an op that no rule can serve."""
    if registry.path_of(op) == "handler":
        raise ExploreError(
            f"DTensor runs {op} through a handler that bypasses rules, so this one would not "
            "decide the result. Change the handler in torch, or try the rule on a custom op that wraps it."
        )
    if schemas.lacks_fake_kernel(op):
        raise ExploreError(f"{registry.fake_kernel_advice(op)}.")


def _override(op: Overload, rule: object, schema_info: object, site: str) -> Override:
    require_usable(op)
    single_dim = callable(rule) and _is_single_dim(rule, op)
    if not callable(rule):
        schema_info = schema_info or registry.full_schema_info(op)

    def in_single_dim_form(_: object, args: Args, kwargs: Kwargs) -> list[list[Any]]:
        return [
            outputs + inputs for outputs, inputs in fit_rule(op, rule, True, args, kwargs).rules
        ]

    def in_register_sharding_form(*args: Any, **kwargs: Any) -> Any:
        return fit_rule(op, rule, False, args, kwargs).rules

    function = in_single_dim_form if single_dim else in_register_sharding_form
    return Override(op, function, single_dim, schema_info, site, rule, registry.path_of(op))


class _Block(ExitStack):
    """The block of `try_rule`. It can be entered again, as a cell that is run twice does."""

    def __init__(self, overrides: list[Override]) -> None:
        super().__init__()
        self._overrides = overrides

    def __enter__(self) -> Any:
        self.enter_context(registry.overridden(self._overrides))


@public_function
def try_rule(op: Any, rule: Any, *, schema_info: object = None) -> AbstractContextManager[None]:
    """Use `rule` in place of DTensor's own inside a `with` block, then restore everything.

    Args:
        op: an overload, a packet, a torch function, a name, or a `torch.library.custom_op`.
        rule: strings such as ["S(0), R -> S(0)"], with tensors in the order of the aten op; or a
            function in `register_sharding`'s form; or one in torch's single-dim form,
            `(op, args_schema, kwargs_schema)`; or the text that `df.dx.draft()` gives. The
            all-replicated rule is added if it is missing.
            Where a function would behave otherwise once it is registered, `explore` warns.
        schema_info: the `RuntimeSchemaInfo` that makes DTensor's cache key. By default a function
            gets the key that registering it would give, so a gap in that key shows in the table.
    """
    is_draft = isinstance(rule, str) and bool(re.search("^def ", rule, re.MULTILINE))
    if is_draft:
        rule = _function_in_draft(rule)
    if not callable(rule):
        if not isinstance(rule, (str, list, tuple)):
            raise ExploreError(f"rule must be a list of strings or a function, not {rule!r}.")
        rule = _read_rules([rule] if isinstance(rule, str) else rule)
    if schema_info is not None and not registry.is_schema_info(schema_info):
        raise ExploreError(f"schema_info must be a RuntimeSchemaInfo, not {schema_info!r}.")
    ops = _reached_overloads(op)
    site = sites.of_function(rule) if callable(rule) else sites.of_caller()
    if not callable(rule):
        if all(_wrong_count(each, rule) for each in ops):
            raise ExploreError(_wrong_count(ops[0], rule))
        ops = [each for each in ops if not _wrong_count(each, rule)]
    overrides = []
    for overload in ops:
        # A draft's last lines, which are not run, would give it a key with every argument.
        default = registry.full_schema_info(overload) if is_draft else None
        overrides.append(_override(overload, rule, schema_info or default, site))
    return _Block(overrides)
