"""`check`: is a parallel model right, and if not, which module is wrong?"""

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import pandas as pd
import torch

from .errors import front
from .models import model
from .models.examination import Examination, examine
from .models.plan import checked_plan
from .text import Code, Text
from .torchapi import compiler
from .torchapi.sandbox import quietly, sandbox

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Report:
    """What `check` saw."""

    def __init__(self, done: Examination) -> None:
        self._done = done

    @property
    def outcome(self) -> str:
        """ok, wrong, raises or diverges; skipped if the simulated ranks cannot run the plan."""
        return self._done.outcome

    @property
    def first_wrong(self) -> tuple[str, str] | None:
        """The module's path ("" for the root) and "forward", "backward" or "step"."""
        blame = self._done.blame
        return (blame.module, blame.phase) if blame else None

    @functools.cached_property
    def modules(self) -> pd.DataFrame:
        """For each module: its output, the gradient that comes back to that, and its bytes."""
        return model.modules_table(self._done)

    @functools.cached_property
    def parameters(self) -> pd.DataFrame:
        """For each parameter: its placement, its gradient, and its value after the steps."""
        return model.parameters_table(self._done)

    @functools.cached_property
    def collectives(self) -> pd.DataFrame:
        """Rank 0's collectives, in order."""
        return model.collectives_table(self._done)

    def explain(self) -> Text:
        """In plain words: what is wrong first, how, and what was not compared."""
        return Text(model.explain(self._done))

    @front
    def plot(self) -> "Figure":
        """The error along the forward and backward passes, with the first wrong module marked."""
        from .plots.model import plot_model

        return plot_model(self._done)

    @front
    def repro(self) -> Code:
        """A script for torchrun that needs only torch and the model's own imports."""
        from .repro.model import repro_model

        return repro_model(self._done)

    def assert_ok(self) -> None:
        """For a test: raises AssertionError with the explanation unless the outcome is ok."""
        __tracebackhide__ = True
        if self.outcome != "ok":
            raise AssertionError(self.explain())

    def __repr__(self) -> str:
        return f"<Report: {model.headline(self._done)}>"

    def _repr_html_(self) -> str:
        return model.as_html(self._done)


@front
def check(
    build: Callable[[], torch.nn.Module],
    parallelize: Callable[[torch.nn.Module, Any], torch.nn.Module | None],
    *inputs: Any,
    mesh: int | Sequence[int] | Mapping[str, int] = 2,
    split: str | int | Sequence[str | int] | None = None,
    loss: Callable[..., torch.Tensor] | None = None,
    context: Callable[[], AbstractContextManager[Any]] | None = None,
    optimizer: Callable[[list[torch.nn.Parameter]], torch.optim.Optimizer] | None = None,
    steps: int = 1,
) -> Report:
    """Run a module once whole and once on simulated ranks, and compare the two.

    Args:
        build: makes the module, with the same weights each time. Every rank calls it.
        parallelize: takes the module and the rank's DeviceMesh, and returns the parallel module.
        inputs: the module's arguments, whole.
        mesh: a world size, a shape, or sizes by name, such as {"dp": 2, "tp": 2}.
        split: the mesh dim, or dims, over which dim 0 of every input is cut.
        loss: takes the output and the inputs, and gives a scalar. With `split` it should be a mean
            over the batch. By default, a mean over all floating-point and complex outputs.
        context: makes a context that the ranks enter around the loss and the backward pass.
        optimizer: takes the parameters, and makes an optimizer whose steps are compared too.
        steps: how many, all on the same inputs.
    """
    hooks = {"loss": loss, "context": context, "optimizer": optimizer}
    plan = checked_plan(build, parallelize, inputs, mesh, split, steps, **hooks)
    compiler.prepare()
    with sandbox():
        return Report(quietly(lambda: examine(plan)))
