"""Parameters that a plan renames, fuses, pads or reorders, and results that stay uncompared."""

import collections
import dataclasses
import types

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import dtensor_explore as dx

from .test_check import X, ddp, returning, seeded, tp


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(8, 16), nn.Linear(8, 16), nn.Linear(16, 8)
        nn.init.zeros_(self.up.bias)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


build = seeded(Gated)


def fused(then):
    def parallelize(model, mesh):
        model.both = nn.Linear(8, 32)
        model.both.weight.data = torch.cat([model.gate.weight, model.up.weight]).detach()
        model.both.bias.data = torch.cat([model.gate.bias, model.up.bias]).detach()
        del model.gate, model.up

        def forward(x):
            gate, up = model.both(x).chunk(2, -1)
            return model.down(F.silu(gate) * up)

        model.forward = forward
        return then(model, mesh)

    return parallelize


def test_fused_parameters_are_found_by_their_elements():
    report = dx.check(build, fused(ddp), X, split=0, optimizer=torch.optim.AdamW, steps=2)
    report.assert_ok()
    assert set(report.parameters["status"]) == {"ok"}
    assert "in both.weight" in set(report.parameters["placement"])


def test_a_fused_gradient_that_is_alike_everywhere_but_too_large_is_wrong():
    def doubled(model, mesh):
        model.both.weight.register_hook(lambda gradient: gradient * 2)

    report = dx.check(build, fused(doubled), X)
    assert report.first_wrong[1] == "backward" and "2 times too large" in report.explain()


@pytest.mark.slow
def test_a_reordered_bias_of_zeros_is_followed():
    def reversed_features(model, mesh):
        for parameter in (*model.gate.parameters(), *model.up.parameters()):
            parameter.data = parameter.data.flip(0)
        model.down.weight.data = model.down.weight.data.flip(1)

    dx.check(build, reversed_features, X).assert_ok()


@pytest.mark.slow
def test_a_new_parameter_is_inconclusive_unless_allowed_or_its_replicas_part():
    def with_a_gain(model, mesh):
        model.down.gain = nn.Parameter(torch.ones(8))
        model.down.register_forward_hook(lambda layer, _, y: y * layer.gain)

    report = dx.check(build, with_a_gain, X)
    assert report.outcome == "inconclusive"
    report.assert_ok(allow=["down.g*"])
    for allow in ((), "down.weight"):
        with pytest.raises(AssertionError, match=r"allow=\['down.gain'\]"):
            report.assert_ok(allow=allow)

    def gain_outside_ddp(model, mesh):
        wrapped = ddp(model, mesh)
        with_a_gain(model, mesh)
        return wrapped

    wrong = dx.check(build, gain_outside_ddp, X, split=0)
    assert "start with the same values, but disagree" in wrong.explain()
    with pytest.raises(AssertionError):
        wrong.assert_ok(allow="*")


def test_a_missing_gradient_names_the_ranks_and_whether_they_called_the_module():
    def skipping(model, mesh):
        if dist.get_rank() == 1:
            model.forward = lambda x: model.down(F.silu(model.gate(x)) * up(x))
            up = lambda x: F.linear(x, model.up.weight.detach(), model.up.bias.detach())  # noqa: E731

    text = dx.check(build, skipping, X).explain()
    assert "there is none on rank 1, and rank 1 never called `up`" in text


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    x: torch.Tensor


BATCHES = {
    "user dict": (lambda: collections.UserDict(x=X), lambda batch: batch["x"]),
    "read-only mapping": (lambda: types.MappingProxyType({"x": X}), lambda batch: batch["x"]),
    "dataclass": (lambda: [Frozen(X)], lambda batch: batch[0].x),
    "named tuple": (lambda: collections.namedtuple("Batch", "x")(X), lambda batch: batch.x),
}


@pytest.mark.parametrize("name", BATCHES)
def test_split_cuts_tensors_inside_any_container(name):
    make, read = BATCHES[name]

    class Reading(Gated):
        def forward(self, batch):
            return super().forward(read(batch))

    report = dx.check(seeded(Reading), lambda m, mesh: m, make(), split=0)
    assert report.first_wrong == ("down", "backward")


@pytest.mark.slow
def test_tensors_inside_a_returned_object_are_compared_and_what_is_opaque_is_named():
    def with_a_cache(y):
        return y, types.SimpleNamespace(keys=y.detach() + dist.is_initialized())

    assert "`1.keys`" in dx.check(returning(with_a_cache), tp, X).explain()
    report = dx.check(returning(lambda y: (y, {1, 2})), tp, X)
    assert report.outcome == "inconclusive" and "it is a set" in report.explain()
