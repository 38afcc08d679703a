"""`explore`: from an op to its table."""

import dataclasses
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Never

import pandas as pd
import torch

from .calls import user
from .calls.call import Call
from .engine.options import Options, checked_mesh, work_per_own_sample
from .engine.pipeline import Explored, explore_opinfo, explore_samples
from .engine.sample_requests import own_requests
from .errors import ExploreError, public_function
from .samples.catalog import NamedOp
from .table.case import table_of
from .table.summary import budget_notes
from .torchapi import opinfo, schemas
from .torchapi.sandbox import sandbox, with_python_warnings
from .torchapi.trees import Args


class _DefaultMesh(int):
    """Tells the default from an explicit `mesh=2`, as DTensor arguments bring their own."""


_TWO_RANKS = _DefaultMesh(2)


@public_function
def explore(
    op: Any,
    *args: Any,
    kwargs: dict[str, Any] | None = None,
    samples: Sequence[Any] | None = None,
    mesh: int | Sequence[int] | Mapping[str, int] = _TWO_RANKS,
    inputs: object = None,
    dtype: torch.dtype | str | None = None,
    device: torch.device | str = "cpu",
    max_samples: float | None = None,
    max_sources: float | None = None,
    dispatch: bool | Literal["all"] = True,
    backward: bool = False,
    prove: bool = True,
    seed: int = 0,
    vary: int | str = 0,
    reference: Callable[..., Any] | None = None,
    devices_per_host: int | None = None,
    **unknown_options: Never,
) -> pd.DataFrame:
    """One row for each sample, source and output placement of `op`.

    Each row says whether the rule is true, whether DTensor claims it, and what DTensor really
    computes. The same call gives an equal table, and leaves the process as it found it.

    Args:
        op: a name such as "add" or "F.relu", an overload, a packet, or any callable.
        args: your own arguments. Without any, the samples come from torch's OpInfo database.
        kwargs: keyword arguments for `op`.
        samples: several calls of your own, as argument tuples or OpInfo `SampleInput`s.
        mesh: a world size, a shape, or sizes by name. DTensor arguments bring their own.
        inputs: only these sources: "S(0), R", ["S(0)", "*"], or Placement objects.
        dtype: of OpInfo samples; float32 if the op takes it.
        device: where to compute.
        max_samples: how many samples, chosen to be varied; 32 of OpInfo's by default.
        max_sources: how many sources for each sample; by default, what the budget allows.
        dispatch: False leaves out the real run, except to confirm a suspected fault. "all"
            also runs the sources whose outcome follows from other runs.
        backward: also compare gradients in the real run.
        prove: put each valid rule that is claimed or missing to a solver, for all real values.
        seed: of the trials' data and of the varied calls.
        vary: how many small calls like the samples to search for faults too, or "all".
        reference: what `op` means on whole tensors, if it needs DTensors itself.
        devices_per_host: price redistributions as on hosts of this many GPUs.
    """
    if unknown_options:
        raise ExploreError(
            f"explore has no option {', '.join(unknown_options)}. Keyword arguments for the op go in a "
            f"dict, as in kwargs={{{next(iter(unknown_options))!r}: ...}}."
        )
    op = schemas.unwrap_custom_op(op)
    if not (isinstance(op, str) or callable(op)):
        raise ExploreError(f"op must be a name or a callable, not {type(op).__name__}.")
    calls = _users_calls(args, kwargs, samples)
    options = Options.checked(
        mesh=mesh,
        dispatch=dispatch,
        backward=backward,
        prove=prove,
        devices_per_host=devices_per_host,
        inputs=inputs,
        dtype=dtype,
        device=device,
        seed=seed,
        vary=vary,
        max_samples=max_samples,
        max_sources=max_sources,
    )
    if reference is not None and not (callable(reference) and callable(op) and calls):
        raise ExploreError(
            "reference is a function that takes the same arguments as op: give both functions, "
            "and the arguments."
        )
    with sandbox():
        if calls is None:
            cases, notes = with_python_warnings(lambda: explore_opinfo(op, options))
        else:
            cases, notes = with_python_warnings(
                lambda: _explore_calls(op, reference, calls, options, mesh is _TWO_RANKS)
            )
    notes += budget_notes((case.sample_info for case in cases), skip_users_limits=True)
    for note in dict.fromkeys(notes):
        warnings.warn(note, stacklevel=3)
    return table_of(cases)


def _users_calls(args: Args, kwargs: Any, samples: Any) -> list[Call] | None:
    if kwargs is not None and not (
        isinstance(kwargs, dict) and all(isinstance(k, str) for k in kwargs)
    ):
        raise ExploreError(f"kwargs must be a dict of keyword arguments, not {kwargs!r}.")
    if samples is None:
        return [Call.of(None, args, kwargs)] if args or kwargs else None
    if args:
        raise ExploreError("Give either arguments or samples=, not both.")
    if isinstance(samples, (torch.Tensor, str, dict)) or not hasattr(samples, "__iter__"):
        raise ExploreError("samples must be a list of calls, such as [(x, 0), (x, 1)].")
    calls = []
    for i, each in enumerate(samples):
        if opinfo.is_sample_input(each):
            call_args, call_kwargs = opinfo.unpack(each)
        elif isinstance(each, (tuple, list, torch.Tensor)):
            call_args, call_kwargs = (each,) if isinstance(each, torch.Tensor) else tuple(each), {}
        else:
            raise ExploreError(
                f"samples[{i}] is {type(each).__name__}; give a tuple of arguments or a SampleInput."
            )
        calls.append(Call.of(None, call_args, {**(kwargs or {}), **call_kwargs}))
    if not calls:
        raise ExploreError("samples is empty. Give at least one call, such as [(x, 0)].")
    return calls


def _explore_calls(
    op: Any, reference: object, calls: list[Call], options: Options, default_mesh: bool
) -> Explored:
    if options.dtype is not None:
        raise ExploreError("dtype= chooses OpInfo's samples. Convert your own tensors with .to().")
    callee = NamedOp(op).function
    arguments_mesh = user.mesh_of([[call.tensors for call in calls], user.parameters_of(callee)])
    if arguments_mesh is not None:
        if not default_mesh and tuple(arguments_mesh.shape) != options.mesh:
            raise ExploreError(
                f"mesh={options.mesh} differs from the mesh {tuple(arguments_mesh.shape)} of the DTensor "
                "arguments: leave mesh out."
            )
        shape, names = checked_mesh(arguments_mesh)
        options = dataclasses.replace(options, mesh=shape, mesh_names=options.mesh_names or names)
    count = int(min(len(calls), options.max_samples or math.inf))
    requests = own_requests(callee, reference, calls[:count], options)
    name = user.callable_name(callee)
    work = work_per_own_sample(count)
    explored = explore_samples(name, requests, len(calls), options, work)
    for request in requests:
        warning = user.shared_memory_warning(request.sample, calls[request.sample_id].tensors)
        if warning:
            explored.warnings.append(warning)
    return explored
