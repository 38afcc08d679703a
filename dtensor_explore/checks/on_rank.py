"""The job of each rank in `run`: the user's program under watch, and then the judging of its calls."""

import io
import pickle
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import cloudpickle
import torch

from ..errors import ExploreError, describe
from ..torchapi import compiler, on_cpu
from ..torchapi.convert import is_dtensor
from ..torchapi.patch import patched
from ..torchapi.trees import Tree
from .call_rows import CheckedCall
from .judging import judge_calls
from .pieces import PieceWriter, SavedPiece
from .plain_parameters import History, ParameterWatcher
from .portable import named_leaves
from .rank_process import RankProcess
from .training import local_values
from .watching import CallWatcher


class RankResult(NamedTuple):
    """What one rank sends back."""

    pickled: bytes  # what the program returned, with a path in place of each DTensor
    pieces: dict[str, SavedPiece | None]  # of those DTensors, by path
    calls: list[CheckedCall]
    parameters: list[History]
    saved: dict[tuple[int, str], int]  # checksums of plain tensors, by checkpoint and key


def run_watched(
    process: RankProcess, program: Callable[[], Any], has_reference: bool = False
) -> RankResult:
    """Run the program. With a reference, its compiled graphs are judged by their results."""
    calls, parameters = CallWatcher(process), ParameterWatcher()
    on_cpu.pretend_there_are_gpus(process.rank, process.world_size or 1)

    @contextmanager
    def modes() -> Iterator[None]:
        with on_cpu.OnCpu(), on_cpu.RandomAsOnGpus(), calls.mode():
            yield

    def on_compile() -> None:
        how = "ran eagerly the first time, so that its calls were seen, and compiled after that"
        how = (
            "was judged only by the results, as its calls cannot be seen" if has_reference else how
        )
        process.note(f"Each graph of torch.compile {how}.")

    with ExitStack() as stack:
        stack.enter_context(calls.watching_moves())
        stack.enter_context(parameters.watching())
        stack.enter_context(compiler.graphs_eager_at_first(on_compile, not has_reference))
        stack.enter_context(_in_new_threads(modes))
        stack.enter_context(modes())
        result = program()
    if on_cpu.asked.for_a_gpu:
        process.note(
            "The program is written for GPUs. It ran on the CPU, with gloo in place of NCCL."
        )
    calls.copies.note_reads(
        [t for t in named_leaves(result).values() if isinstance(t, torch.Tensor)]
    )
    pickled, pieces = _packed(process, result)
    return RankResult(
        pickled,
        pieces,
        judge_calls(process, calls.places),
        parameters.histories(),
        parameters.saved,
    )


def _in_new_threads(modes: Callable[[], Any]) -> Any:
    """Torch's modes belong to a thread, so each new one must enter its own."""
    start = threading.Thread.start

    def start_inside_modes(thread: Any) -> None:
        thread.run = modes()(thread.run)
        start(thread)

    return patched(threading.Thread, "start", start_inside_modes)


def _packed(process: RankProcess, result: Tree) -> tuple[bytes, dict[str, SavedPiece | None]]:
    writer, paths, pieces = PieceWriter(process.folder, process.rank), {}, {}
    for path, leaf in named_leaves(result).items():
        if is_dtensor(leaf):
            paths[id(leaf)], pieces[path] = path, writer.save(leaf)
    buffer = io.BytesIO()
    pickler = _ResultPickler(buffer)
    pickler.paths = paths
    try:
        pickler.dump(result)
    except Exception as error:
        raise ExploreError(
            f"What the program returns cannot be sent back from its rank ({describe(error)}). "
            "Return tensors, numbers and containers of those, such as model.state_dict()."
        ) from None
    return buffer.getvalue(), pieces


class _ResultPickler(cloudpickle.Pickler):
    """Leaves DTensors out, and makes other tensors plain."""

    paths: dict[int, str]  # of the DTensors, by id

    def persistent_id(self, value: object) -> Any:
        if is_dtensor(value) and id(value) not in self.paths:
            raise TypeError("it is a module or a function that holds DTensors")
        return self.paths.get(id(value))

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, torch.Tensor) and (
            value.requires_grad or type(value) is not torch.Tensor
        ):
            return local_values(value).detach().__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return super().reducer_override(value)
