"""torch.compile: off for the unsplit call, and with a cache of its own on each rank."""

import copy
import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import CodeType
from typing import Any

import torch

from .convert import is_dtensor
from .private import patched, private
from .trees import Args

_here = threading.local()


class _OwnCache:
    """One rank's compile callback. Dynamo caches code by callback, so ranks share none of it."""

    def __init__(self, callback: Any, codes: set[CodeType]) -> None:
        self._callback, self._codes = callback, codes

    def __call__(self, frame: Any, *args: Any, **kwargs: Any) -> Any:
        self._codes.add(frame.f_code)
        return self._callback(frame, *args, **kwargs)


@contextmanager
def watching() -> Iterator[list[bool]]:
    """Compiled functions run as they are, except inside `for_one_run`. Yields a list that is
    filled if one is called."""
    frames = private.eval_frame
    called: list[bool] = []

    def choose(callback: Any) -> Any:
        if callback in (None, False):
            return callback
        called[:] = [True]
        own = getattr(_here, "own", None)
        return own(callback) if own else None

    with (
        patched(frames, "_stance", frames.DynamoStance("force_eager")),
        patched(frames, "_callback_from_stance", choose),
    ):
        yield called


def _without_limits() -> Any:
    """Entries of other ranks count towards the limits, past which Dynamo stops compiling."""
    limits = {"recompile_limit": 2**14, "accumulated_recompile_limit": 2**14}
    return private.dynamo_config.patch({"automatic_dynamic_shapes": False, **limits})


@contextmanager
def for_one_run() -> Iterator[Callable[[], AbstractContextManager[None]]]:
    """Yields a block for each rank's thread. What it compiles, no other rank or run sees."""
    codes: set[CodeType] = set()

    @contextmanager
    def compiling() -> Iterator[None]:
        _here.own = functools.cache(lambda callback: _OwnCache(callback, codes))
        try:
            with _without_limits():
                yield
        finally:
            _here.own = None

    try:
        with _without_limits():
            yield compiling
    finally:
        for code in codes:
            private.reset_compiled_code(code)


def graphs_eager_at_first(
    on_compile: Callable[[], None], wanted: bool
) -> AbstractContextManager[None]:
    """If `wanted`, each graph on DTensors runs uncompiled the first time, when modes see its calls."""
    compile_graph = private.OutputGraph.call_user_compiler

    def compile_with_a_twin(output_graph: Any, graph: Any, inputs: Args) -> Any:
        has_dtensors = any(is_dtensor(node.meta.get("example_value")) for node in graph.graph.nodes)
        if has_dtensors:
            on_compile()
        if not (wanted and has_dtensors):
            return compile_graph(output_graph, graph, inputs)
        # A backend may edit its own.
        twins = [torch.fx.GraphModule(graph, copy.deepcopy(graph.graph))]
        compiled = compile_graph(output_graph, graph, inputs)
        return lambda *args: (twins.pop() if twins else compiled)(*args)

    return patched(private.OutputGraph, "call_user_compiler", compile_with_a_twin)
