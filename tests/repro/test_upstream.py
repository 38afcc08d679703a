"""The tests that we write for torch's own suite."""

import re

import pytest
import torch
import torch.nn.functional as F

import dtensor_explore as dx
from dtensor_explore.torchapi import opinfo

from ..helpers import loopback_env, python, row, values


def case_of(rule, *call, **options):
    return row(dx.explore(*call, inputs=rule.split(" -> ")[0], **options), rule).case


def fails_on_ranks(code):
    """The generated method on our own ranks, as torch's processes take many seconds to start."""
    opinfo.database()  # imports torch's test tools, and undoes the settings that they change
    names = {"__name__": "__main__"}  # as in a cell
    exec(code, names)
    kind = names["DTensorReproTest"]
    (name,) = (name for name in vars(kind) if name.startswith("test_"))
    test = kind(name)
    report = dx.run(lambda: getattr(kind, name).__wrapped__(test), mesh=test.world_size)
    has_failed = report.outcome in ("raises", "diverges")
    assert not has_failed or "AssertionError" in report.explain()
    return has_failed


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rule", "call", "options", "fails"),
    [
        ("S(0), S(0) -> P(avg)", (F.mse_loss, values(4), -values(4)), {}, False),
        ("S(0), S(0) -> P(avg)", (F.mse_loss, values(4), -values(4)), {"backward": True}, True),
        ("R -> R", (torch.Tensor.squeeze_, values(4, 1), 1), {}, True),  # only the shape is wrong
        ("S(0) -> S(0)", (torch.view_copy, values(5, 2), [10]), {"mesh": 3}, True),  # missing
        ("P(max) -> R", (F.threshold, values(4), 0.0, 2.0), {}, True),  # another row's fault
    ],
)
def test_an_upstream_test_ends_as_it_says(rule, call, options, fails):
    code = case_of(rule, *call, **options).repro("upstream")
    assert f"the check {'fails' if fails else 'passes'}." in code
    assert fails_on_ranks(code) == fails


MEND = """
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.experimental import register_sharding

@register_sharding(torch.ops.aten.mse_loss.default)
def only_replicas(*args):
    return [([Replicate()], [Replicate(), Replicate()])]
"""


@pytest.mark.slow
def test_an_upstream_file_fails_until_the_rule_is_right(tmp_path):
    code = case_of("S(0), S(0) -> P(avg)", F.mse_loss, values(5), -values(5)).repro("upstream")
    assert fails_on_ranks(code)
    (tmp_path / "test_mended.py").write_text(code.replace("\nclass ", MEND + "\nclass ", 1))
    env = loopback_env()
    env.pop("CI", None)  # it makes torch's run_tests write XML, with a package that torch lacks
    run = python("", "test_mended.py", cwd=tmp_path, env=env)
    assert re.search(r"^Ran 1 test .*\n\nOK$", run.stderr, re.MULTILINE), run.stderr
