"""Recording the distinct DTensor calls that a rank makes, and checking each with `explore`."""

import hashlib
import os
import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import pandas as pd
import torch

from ..calls.facts import facts_of, is_inexact
from ..calls.program import name_of
from ..calls.pysource import dotted, literal
from ..calls.sample import refused
from ..engine.options import Options
from ..engine.pipeline import untested_case
from ..engine.records import SampleInfo
from ..errors import ExploreError, describe
from ..explorer import explore
from ..placements.notation import Layout, Mesh, replicated, show
from ..table import frame
from ..torchapi import registry
from ..torchapi.convert import has_dtensor, is_dtensor, our_layout, spec_of
from ..torchapi.modes import ModeBesideCompiler, in_backward, is_symbolic, unwatched
from ..torchapi.trees import leaves, replace, tensors_in
from .rank_process import RankProcess
from .smaller_calls import TensorArgument, smaller_call, tensor_like
from .training import local_values
from .user_lines import current_line

_MOST_VALUES = 4096  # that are kept of each tensor


class CheckedCall(NamedTuple):
    """One distinct DTensor call of a program, compared with the same call on whole tensors."""

    op: str
    status: str  # ok, wrong or untested
    reason: str
    line: str  # the user's line that first made it, as path:number
    comm_bytes: int  # handed to collectives by one rank, over all the times that it was made
    rows: pd.DataFrame  # of `explore`'s table
    code: str = ""  # for a wrong call, the `explore` call that shows it


@dataclass
class _SeenCall:
    """One distinct call as a rank first made it, and how often it did."""

    op: Any
    arguments: Any  # the args and kwargs, with a TensorArgument for each tensor
    mesh: Mesh | None  # None if its tensors are on different meshes
    largest_result: int  # in elements
    rule: Any  # the handler or rule that DTensor had for the op then
    line: str
    phase: str
    returns_a_number: bool = False
    count: int = 0
    comm_bytes: int = 0


class CallRecorder(ModeBesideCompiler):
    """Notes each aten call on DTensors once. Calls differ by op, shapes, placements and integers;
    floats do not count, as an optimizer passes new ones in each step."""

    supports_higher_order_operators = True

    def __init__(self, process: RankProcess, is_wanted: Callable[[], bool] = lambda: True) -> None:
        super().__init__()
        self._process, self._is_wanted = process, is_wanted
        self._seen: dict[str, _SeenCall] = {}  # by a text that is the same on every rank
        self._by_signature: dict[Hashable, list[_SeenCall]] = {}  # the same, but quick to look up

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not has_dtensor(types) or not hasattr(op, "overloadpacket"):
            return op(*args, **kwargs)
        if facts_of(op).bookkeeping or not self._is_wanted():
            return op(*args, **kwargs)
        signature = (op, _signature(args), _signature(list(kwargs.items())))
        if signature not in self._by_signature:
            if any(is_symbolic(local_values(t)) for t in tensors_in((args, kwargs))):
                return op(*args, **kwargs)
            with unwatched():
                parts = _one_for_each_tensor(op, args, kwargs)
                self._by_signature[signature] = [self._note(op, part) for part in parts]
        calls = self._by_signature[signature]
        sent_before = self._process.sent_bytes
        result = op(*args, **kwargs)
        for call in calls:
            call.count += 1
            call.comm_bytes += (self._process.sent_bytes - sent_before) // len(calls)
        if len(calls) == 1 and calls[0].count == 1:
            calls[0].returns_a_number = isinstance(result, (bool, int, float, complex))
            calls[0].largest_result = max((t.numel() for t in tensors_in(result)), default=0)
        return result

    def _note(self, op: Any, arguments: Any) -> _SeenCall:
        meshes = {t.device_mesh for t in tensors_in(arguments) if is_dtensor(t)}  # type: ignore[attr-defined]
        mesh = tuple(next(iter(meshes)).shape) if len(meshes) == 1 else None
        described = replace(arguments, torch.Tensor, lambda t: _described(t, mesh, False))
        key = repr((str(op), mesh, replace(described, float, lambda _: float)))
        if key not in self._seen:
            described = replace(arguments, torch.Tensor, lambda t: _described(t, mesh, True))
            phase = "backward" if in_backward() else "forward"
            rule = registry.rule_of(op)
            self._seen[key] = _SeenCall(op, described, mesh, 0, rule, current_line(), phase)
        return self._seen[key]

    def check_calls(self) -> list[CheckedCall]:
        """The ranks share the work: a call is checked by the first rank that gets to it."""
        checked = []
        for key, call in self._seen.items():
            claim = os.path.join(self._process.folder, hashlib.sha256(key.encode()).hexdigest())
            try:
                os.mkdir(claim)
            except FileExistsError:
                continue
            try:
                checked.append(_check(call))
            except Exception as error:  # it must not pass for an error of the user's program
                raise ExploreError(
                    f"dtensor_explore itself failed while checking a call of {call.op}: "
                    f"{describe(error)}"
                ) from error
        return checked


def _signature(value: Any) -> Hashable:
    if isinstance(value, (list, tuple)):
        return tuple(map(_signature, value))
    if is_dtensor(value):
        return value.device_mesh, value.placements, value.shape, value.stride(), value.dtype
    if isinstance(value, torch.Tensor):
        return value.shape, value.dtype
    return float if isinstance(value, float) else repr(value)


def _one_for_each_tensor(op: Any, args: Any, kwargs: Any) -> list[Any]:
    """An optimizer's op on lists of tensors stands for one call on each of them."""
    if not op.overloadpacket.__name__.startswith(("_foreach_", "_fused_adam", "_fused_sgd")):
        return [(args, kwargs)]
    return [
        (tuple(arg[i : i + 1] if isinstance(arg, list) else arg for arg in args), kwargs)
        for i in range(len(args[0]))
    ]


def _described(tensor: Any, mesh: Mesh | None, with_values: bool) -> TensorArgument:
    layout: Layout = replicated(mesh or (1,))
    if is_dtensor(tensor):
        layout = our_layout(spec_of(tensor))
    values = None
    if with_values:
        flat = local_values(tensor).detach().to_dense().flatten()
        values = flat[:: len(flat) // _MOST_VALUES + 1].cpu().clone()
    stride = tensor.stride() if tensor.layout == torch.strided else ()
    return TensorArgument(tuple(tensor.shape), stride, tensor.dtype, layout, values)


def _check(call: _SeenCall) -> CheckedCall:
    given = [leaf for leaf in leaves(call.arguments) if isinstance(leaf, TensorArgument)]
    source = show(tuple(tensor.layout for tensor in given))
    note, code = "", ""
    try:
        if call.mesh is None:
            raise ExploreError("its tensors are on different meshes")
        if call.rule is not registry.rule_of(call.op):
            raise ExploreError("a context such as loss_parallel() had taken the op over")
        table, (args, kwargs), is_smaller = _explored(call, call.mesh, source)
    except ExploreError as error:
        sample_info = SampleInfo(
            refused(str(call.op), "", (), str(error)), str(call.op), 0, Options(call.mesh or (1,))
        )
        table, is_smaller = frame.build([untested_case(sample_info, str(error))]), False
        table = table.assign(source=source, shapes=", ".join(str(list(t.shape)) for t in given))
    if is_smaller:
        note = f"checked at smaller sizes than {', '.join(str(list(t.shape)) for t in given)}"
    rows = _rows_of_the_result(table)
    first = rows.iloc[0]
    status = "untested"
    if first["dispatch"] in ("wrong", "diverges") or (rows["verdict"] == "incorrect").any():
        status, code = "wrong", _explore_call(call, args, kwargs, source)
    elif first["dispatch"] == "ok":
        status = "ok"
        if first["target"] != first["source"]:  # the row's own reason is about making no move
            rows = rows.assign(reason=f"DTensor first moves the inputs to {first['target']}")
    else:
        rows = rows.assign(verdict="untested")
    reasons = ["; ".join(filter(None, (reason, note))) for reason in rows["reason"]]
    rows = rows.assign(reason=reasons, line=call.line, phase=call.phase, count=call.count)
    rows = rows.assign(total_comm_bytes=call.comm_bytes, resized=is_smaller)
    return CheckedCall(str(call.op), status, reasons[0], call.line, call.comm_bytes, rows, code)


def _explored(call: _SeenCall, mesh: Mesh, source: str) -> tuple[pd.DataFrame, Any, bool]:
    """The table, the arguments that it is about, and whether those are smaller than the call's."""

    op = _returning_a_tensor(call.op) if call.returns_a_number else call.op

    def explored(arguments: Any) -> pd.DataFrame:
        with warnings.catch_warnings(action="ignore"):  # about our call, not the user's
            args, kwargs = arguments
            return explore(op, *args, kwargs=kwargs, inputs=source, mesh=mesh, dispatch="all")

    smaller = smaller_call(call.arguments, call.largest_result, mesh)
    if smaller is not None:
        arguments = replace(smaller, TensorArgument, tensor_like)
        try:
            return explored(arguments), arguments, True
        except ExploreError as error:  # the op may tie its sizes together in a way that was lost
            if any(
                isinstance(t, TensorArgument) and t.numel > 2**22 for t in leaves(call.arguments)
            ):
                raise ExploreError(f"it is too large, and at smaller sizes {error}") from error
    arguments = replace(call.arguments, TensorArgument, tensor_like)
    return explored(arguments), arguments, False


def _returning_a_tensor(op: Any) -> Callable[..., torch.Tensor]:
    """`explore` compares tensors, and `item()` or `equal()` gives a number."""

    def call(*args: Any, **kwargs: Any) -> torch.Tensor:
        return torch.tensor(op(*args, **kwargs))

    call.__name__ = str(op)
    return call


def _rows_of_the_result(table: pd.DataFrame) -> pd.DataFrame:
    """Of the rows for all output placements, the one that DTensor gives in this call."""
    rows = table[table["output"] == table["result"]]
    if rows.empty:
        rows = table[table["verdict"] == "incorrect"]
    return (table if rows.empty else rows).iloc[:1]


def _explore_call(call: _SeenCall, args: Sequence[Any], kwargs: Any, source: str) -> str:
    def written(value: Any) -> str:
        if isinstance(value, (list, tuple)):
            return f"[{', '.join(map(written, value))}]"
        if not isinstance(value, torch.Tensor):
            return literal(value)
        dtype = "" if value.dtype == torch.float32 else f", dtype={value.dtype}"
        if is_inexact(value.dtype):
            return f"torch.randn({list(value.shape)}{dtype})"
        return f"torch.tensor({value.tolist()}{dtype})"

    function = dotted(name_of(call.op))
    if call.returns_a_number:
        function = f"lambda *args: torch.tensor({function}(*args))"
    words = [function, *map(written, args)]
    if kwargs:
        words.append(f"kwargs={{{', '.join(f'{k!r}: {written(v)}' for k, v in kwargs.items())}}}")
    return f"dx.explore({', '.join(words)}, inputs={source!r}, mesh={call.mesh})"
