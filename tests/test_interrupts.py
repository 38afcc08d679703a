"""An interrupt ends the call, and waits for clean-up."""

import signal

import pytest
import torch
import torch.distributed as dist

import dtensor_explore as dx
from dtensor_explore import interrupts

from .helpers import run, values

X = values(6, 4)


@pytest.fixture
def sigint():
    theirs = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: signal.raise_signal(signal.SIGINT)
    signal.signal(signal.SIGINT, theirs)


@pytest.mark.parametrize("nth", [1, 3, 12])
def test_an_interrupt_that_the_function_swallows_still_ends_the_call(sigint, nth):
    calls = []

    def function(x):
        calls.append(None)
        try:
            if len(calls) == nth:
                sigint()
        except KeyboardInterrupt:
            return x
        return x.exp() + 1

    with pytest.raises(KeyboardInterrupt):
        dx.explore(function, X)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert not dist.is_initialized()
    assert run(torch.neg, X, inputs="S(0)").dispatch == "ok"


def test_an_interrupt_waits_for_clean_up(sigint):
    done = []
    with (
        pytest.raises(KeyboardInterrupt),
        interrupts.reraising_interrupts(),
        interrupts.UninterruptibleExitStack() as undo,
    ):
        undo.callback(done.append, "outer")
        undo.callback(lambda: (sigint(), done.append("inner")))
    assert done == ["inner", "outer"]
