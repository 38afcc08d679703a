"""The repro of a check ends on gloo as the check did."""

import functools

import pytest
import torch

import dtensor_explore as dx

from . import test_check as plans
from . import test_parameters as moved
from . import test_steps as steps


def of(parallelize, build=None, inputs=plans.X, **options):
    return lambda: dx.check(build or plans.stack(1), parallelize, inputs, **options)


TIED = {"build": plans.seeded(plans.Tied), "inputs": plans.IDS, "loss": plans.next_token}
TIED["context"] = plans.loss_parallel
BF16 = {"build": plans.stack(1, torch.bfloat16), "inputs": plans.X.bfloat16()}

# Each with what its failure must mention; None if it must pass.
CHECKS = {
    "two dims": (of(plans.checkpointed, **plans.GRID, optimizer=plans.adam), None),
    "dropout": (of(plans.ddp, plans.stack(1, drop=0.2), split=0), None),
    "own seeds": (of(plans.own_seeds(plans.tp), plans.stack(1, drop=0.2)), "gradient"),
    "tied": (of(plans.tied_again, **TIED), None),
    "untied": (of(plans.vocabulary_parallel, **TIED), "embed.weight"),
    "float32 copy": (of(plans.hooked("0.down", lambda y: y * 1.01), **BF16), "output"),
    "clip": (
        of(plans.tp, optimizer=plans.clipped(plans.clip_counting_replicas)),
        "gradient after the step",
    ),
    "fused": (of(moved.fused(plans.ddp), moved.build, split=0), None),
    "fused, unreduced": (of(moved.fused(lambda m, _: m), moved.build, split=0), "gradient"),
    "keywords": (of(plans.ddp, steps.scaled, kwargs={"scale": plans.X}, split=0), None),
    "meta": (of(steps.drawn_after_sharding, steps.on_meta, split=0), None),
    "meta, replicas": (of(steps.drawn_by_each_rank, steps.on_meta, split=0), "start"),
    "pipeline": (of(steps.own_stage, plans.stack(), step=steps.pipeline), None),
    "pipeline, unscaled": (
        of(steps.own_stage, plans.stack(), step=functools.partial(steps.pipeline, scale=False)),
        "gradient",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CHECKS)
def test_a_repro_ends_as_it_says(name, tmp_path):
    check, words = CHECKS[name]
    report = check()
    assert report.outcome == ("wrong" if words else "ok"), report.explain()
    script = tmp_path / "repro.py"
    script.write_text(report.repro())
    assert "dtensor_explore" not in report.repro()
    replayed = dx.run(script, mesh=len(report.output))
    if words is None:
        replayed.assert_ok()
    else:
        assert "AssertionError" in replayed.explain() and words in replayed.explain()
