"""Varied calls, and the faults that they lead to."""

import itertools
import linecache
from pathlib import Path

import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from torch.distributed.tensor import Replicate, Shard

import dtensor_explore as dx
from dtensor_explore.samples.changes import call_of
from dtensor_explore.samples.vary import SmallCalls
from dtensor_explore.torchapi.sandbox import sandbox

from ..helpers import values

aten = torch.ops.aten
X = values(4, 6)
INDEX = torch.tensor([[0, 3, 1, 5, 2, 4]] * 4)


def varied(op, *args, count=120, seed=0):
    sample = dx.explore(op, *args, max_sources=1).iloc[0].case.sample_info.sample
    with sandbox():
        return list(itertools.islice(SmallCalls([call_of(sample)], seed).some(count), count))


def outline(call):
    return call.shapes, call.args, [t.stride() for t in call.tensors], call.tensors[0].tolist()


# The generator


def test_calls_vary_in_every_way():
    calls = varied(aten.sum.dim_IntList, X, [1])
    tensors = [call.tensors[0] for call in calls]
    assert len({repr(outline(call)) for call in calls}) == 120
    assert {t.ndim for t in tensors} >= {1, 2, 3}
    assert {n for t in tensors for n in t.shape} >= {1, 2, 3, 5}
    assert {t.dtype for t in tensors} >= {torch.float32, torch.float64, torch.int64, torch.bool}
    assert not all(t.is_contiguous() for t in tensors)
    assert any(t.numel() > 8 and len(t.unique()) == 2 for t in tensors if t.is_floating_point())
    for text in ("dim=[0]", "keepdim=True", "dtype=torch."):
        assert any(text in call.args for call in calls), text


def test_calls_are_valid_and_part_sizes_that_were_equal():
    calls = varied(torch.gather, X, 1, INDEX)
    for call in calls:
        args, kwargs = call.aten_arguments()
        assert aten.gather.default(*args, **kwargs).shape == call.traits.outputs[0].shape
    assert any(call.tensors[0].shape[:1] > call.tensors[1].shape[:1] for call in calls)


@pytest.mark.slow
def test_a_seed_decides_the_calls():
    def table(seed):
        found = dx.explore(torch.cumsum, X, 0, vary=8, seed=seed)
        return found[found["made_by"] == "vary"].drop(columns="case")

    state = torch.get_rng_state()
    pd.testing.assert_frame_equal(first := table(0), table(0))
    assert torch.equal(state, torch.get_rng_state())
    assert first["sample_id"].nunique() == 8
    assert list(first["shapes"].unique()) != list(table(1)["shapes"].unique())


def test_only_the_default_mesh_is_varied():
    assert set(dx.explore(torch.neg, X, vary=12)["mesh"]) == {"2", "3", "4", "2x2"}
    assert set(dx.explore(torch.neg, X, vary=4, mesh=3)["mesh"]) == {"3"}


def test_an_op_that_takes_few_calls_says_so():
    def fussy(x):
        if x.shape != (8, 12) or x.dtype != torch.float32:
            raise ValueError("only 8 x 12")
        return x.exp() + 1

    with pytest.warns(UserWarning, match=r"found \d+ of the 40 varied calls"):
        dx.explore(fussy, values(8, 12), inputs="S(0)", vary=40)


# Faults


def test_a_false_rule_that_the_sample_lets_pass_is_felled():
    with dx.try_rule(aten.cumsum.default, ["S(0) -> S(0)"]):
        assert dx.explore(torch.cumsum, X, 1).dx.faults().empty
        faults = dx.explore(torch.cumsum, X, 1, vary=40).dx.faults()
    assert list(faults["rule"]) == ["S(0) -> S(0)"]
    assert "test_vary.py:" in faults["site"].iloc[0]
    with pytest.raises(AssertionError):
        exec(faults["case"].iloc[0].repro(), {})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("call", "kinds"),
    [
        ((F.threshold, X, 0.0, 0.0), {"values"}),
        ((torch.amax, X, 0), {"diverges"}),
        ((torch.histc, values(8), 4, -2, 2), {"cache key"}),
    ],
)
def test_a_harmless_call_leads_to_its_ops_fault(call, kinds):
    assert dx.explore(*call).dx.faults().empty
    assert set(dx.explore(*call, vary=30).dx.faults()["kind"]) >= kinds


def test_ops_with_one_cause_share_a_row_that_shows_the_smallest_case():
    calls = [(F.mse_loss, 9), (F.mse_loss, 3), (F.huber_loss, 5)]
    tables = [dx.explore(op, values(n), values(n, seed=1), inputs="S(0), S(0)") for op, n in calls]
    tables.append(dx.explore(F.threshold, X, 0.0, 9.0, inputs="P(max)"))
    table = pd.concat(tables)
    faults = table.dx.faults()
    assert list(faults["ops"]) == [2, 1]
    assert faults["rows"].sum() == (table["verdict"] == "incorrect").sum()
    assert faults["case"].iloc[0].sample_info.sample.shapes == "f32[3], f32[3]"


def test_the_site_is_the_line_that_lists_the_op():
    (site,) = dx.explore(F.threshold, X, 0.0, 9.0).dx.faults()["site"]
    path, line = site.rsplit(":", 1)
    root = Path(torch.__file__).parent.parent
    assert "threshold" in linecache.getline(str(root / path), int(line))


def test_a_composite_has_the_fault_of_the_call_inside():
    args = (values(5), values(5, seed=1))
    calls = (F.mse_loss, lambda a, b: F.mse_loss(a.tanh(), b).sqrt())
    table = pd.concat([dx.explore(op, *args, inputs="S(0), S(0)") for op in calls])
    assert list(table.dx.faults()["ops"]) == [2]


def test_ranks_that_diverge_are_a_fault_without_a_claim():
    table = dx.explore(torch.argmax, values(1, 3), 0, inputs="S(0)")
    assert list(table.dx.faults()["kind"]) == ["diverges"]


def test_a_varied_out_tensor_fits_the_result():
    out = torch.zeros(4)
    calls = varied(lambda x, out: torch.sum(x, 1, out=out), X, out, count=30)
    assert len({call.tensors[1].shape for call in calls}) > 3
    assert all(call.tensors[1].shape == call.traits.outputs[0].shape for call in calls)
    assert len({repr(outline(call)) for call in calls}) == len(calls)


def test_out_tensors_that_are_not_resized_are_one_fault():
    tables = [
        dx.explore(op, X, kwargs={"out": torch.zeros(3)}, inputs="R, R")
        for op in (torch.abs, torch.exp)
    ]
    (site,) = pd.concat(tables).dx.faults()["site"]
    assert "_dispatch.py" in site
    assert tables[0].iloc[0].case.steps()["status"].tolist() == ["wrong"]


@pytest.mark.slow
def test_a_varied_gradient_keeps_the_shape_of_its_saved_tensor():
    calls = varied(aten._log_softmax_backward_data.default, X, X.log_softmax(1), 1, torch.float32)
    assert len({call.tensors[0].shape for call in calls}) > 5
    assert all(call.tensors[0].shape == call.tensors[1].shape for call in calls)


def scaled_norm(name):
    @torch.library.custom_op(f"test_vary::{name}", mutates_args=())
    def op(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return x * x.square().mean(-1, keepdim=True).add(1e-6).rsqrt() * weight

    op.register_fake(lambda x, weight: x * weight)
    return op


def test_all_small_calls_have_each_pair_of_changes_and_say_so():
    sample = dx.explore(torch.add, X, X[0], max_sources=1).iloc[0].case.sample_info.sample
    with sandbox():
        small_calls = SmallCalls([call_of(sample)])
        calls = list(small_calls.every())
        some = list(itertools.islice(SmallCalls([call_of(sample)]).some(20), 20))
    assert small_calls.covers_only_pairs and len(some) == 20
    shapes = [tuple(tuple(t.shape) for t in call.tensors) for call in calls]
    assert {second for first, second in shapes if first == (4, 6)} >= {
        (),
        (1,),
        (4, 1),
        (1, 6),
        (4, 6),
    }
    assert any(len(first) == 3 and first[1] % 2 for first, _ in shapes)


def test_a_short_tensor_also_becomes_the_longest():
    shapes = [
        [t.ndim for t in call.tensors]
        for call in varied(torch.mul, values(2, 4, 6), X[0], count=200)
    ]
    assert [3, 4] in shapes


@pytest.mark.slow
def test_vary_all_finds_the_broadcast_that_breaks_a_rule():
    op = scaled_norm("all")
    with dx.try_rule(op, lambda x, weight: [([Shard(0)], [Shard(0), Replicate()])] * (x.ndim > 1)):
        assert dx.explore(op, X, X[0]).dx.faults().empty
        with pytest.warns(UserWarning, match="each pair of changes"):
            assert len(dx.explore(op, X, X[0], inputs="S(0), R", vary="all").dx.faults())


@pytest.mark.slow
def test_varied_tables_show_what_a_change_breaks():
    op = scaled_norm("diff")
    with dx.try_rule(op, ["R, P(sum) -> P(sum)"]):
        before = dx.explore(op, X, X[0], vary=12)
    with dx.try_rule(op, ["R, P(sum) -> P(sum)", "P(sum), R -> P(sum)"]):
        after = dx.explore(op, X, X[0], vary=12)
    changes = dx.diff(before, after)
    faults = changes[changes["verdict_after"] == "incorrect"]["change"].value_counts()
    assert faults["broken"] > 0.8 * (after["verdict"] == "incorrect").sum() > 6
    assert "only the second table has are incorrect" in changes.dx.summary()
