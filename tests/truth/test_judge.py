"""Which rules the trials find true."""

import pytest
import torch
import torch.nn.functional as F

import dtensor_explore as dx

from ..helpers import has_nan, is_seven, row, rules, valid_rules, values

WHOLE = {"R, R -> R", "R, R -> P(avg)", "R, R -> P(min)", "R, R -> P(max)"}


def table(op, *args, **options):
    return dx.explore(op, *args, dispatch=False, **options)


@pytest.mark.parametrize("make", [values, torch.zeros, torch.ones])
def test_add_has_fourteen_valid_rows_whatever_the_sample(make):
    found = table(torch.add, make(4, 6), make(4, 6))
    assert len(found) == 343
    kept = {
        f"{a}, {b} -> {p}" for p in ("P(avg)", "P(min)", "P(max)") for a, b in [(p, "R"), ("R", p)]
    }
    together = {f"{p}, {p} -> {p}" for p in ("S(0)", "S(1)", "P(sum)", "P(avg)")}
    assert valid_rules(found) == WHOLE | kept | together
    assert row(found, "P(max), P(min) -> P(avg)").refuted_by


def test_mm_has_eleven_valid_rows():
    linear = {f"{a}, {b} -> {p}" for p in ("P(sum)", "P(avg)") for a, b in [(p, "R"), ("R", p)]}
    sharded = {"S(0), R -> S(0)", "R, S(1) -> S(1)", "S(1), S(0) -> P(sum)"}
    assert valid_rules(table(torch.mm, values(4, 6), values(6, 8))) == WHOLE | linear | sharded


@pytest.mark.parametrize("shape", [(), (1,), (4, 6)])
@pytest.mark.parametrize(
    "op",
    [
        torch.abs,
        torch.sin,
        lambda x: x == 1234.5,
        lambda x: F.threshold(x, 5000.0, 9000.0) + F.threshold(x, -7000.0, 9000.0) + x.abs(),
    ],
)
def test_no_partial_survives_an_op_that_is_neither_linear_nor_monotonic(op, shape):
    found = table(op, torch.ones(shape))
    assert not [rule for rule in valid_rules(found) if rule.startswith("P")]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
@pytest.mark.parametrize("seed", range(6))
def test_one_element_meets_a_constant_whatever_the_seed(dtype, seed):
    found = table(lambda x: x != -3072, torch.ones((), dtype=dtype), seed=seed)
    assert not [rule for rule in valid_rules(found) if rule.startswith(("P(min)", "P(max)"))]


@pytest.mark.parametrize("shapes", [((5,), ()), ((), ()), ((), (5,))])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int32])
def test_a_piece_of_exactly_zero_is_tried(shapes, dtype):
    found = table(torch.logical_or, *(torch.ones(shape, dtype=dtype) for shape in shapes))
    assert not [rule for rule in valid_rules(found) if "P" in rule.split("->")[0]]


def test_nan_and_inf_are_tried():
    assert not row(table(torch.isnan, torch.ones(())), "P(sum) -> R").valid
    assert not row(table(torch.isposinf, torch.ones(3)), "P(max) -> R").valid
    assert row(table(torch.Tensor.long, torch.ones(3)), "P(max) -> P(max)").valid
    assert not row(table(torch.log, torch.ones(3)), "P(max) -> P(max)").valid


def test_a_negative_alpha_swaps_max_and_min():
    found = table(torch.add, values(4, 6), values(4, 6), kwargs={"alpha": -2})
    assert row(found, "R, P(max) -> P(min)").valid
    assert not row(found, "R, P(max) -> P(max)").valid


def test_t_of_a_vector_keeps_its_shard():
    assert row(table(torch.t, values(4)), "S(0) -> S(0)").valid


@pytest.mark.parametrize(("rows", "mesh", "valid"), [(4, 2, True), (5, 2, False), (6, 3, True)])
def test_mean_is_an_average_only_of_even_shards(rows, mesh, valid):
    assert row(table(torch.mean, values(rows, 3), 0, mesh=mesh), "S(0) -> P(avg)").valid == valid


@pytest.mark.parametrize("mode", ["floor", "trunc"])
def test_rounding_modes_cannot_hide(mode):
    found = table(torch.div, torch.ones(4), torch.full((4,), 100.0), kwargs={"rounding_mode": mode})
    assert not row(found, "P(sum), R -> P(sum)").valid
    assert not row(
        table(torch.round, torch.ones(4), kwargs={"decimals": 3}), "P(sum) -> P(sum)"
    ).valid


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_rounding_refutes_no_true_rule(dtype):
    noise = torch.Generator().manual_seed(0)
    a, b = (torch.randn(shape, generator=noise).to(dtype) for shape in [(2, 4, 64), (2, 64, 3)])
    found = dx.explore(torch.bmm, a, b, mesh=3)
    assert {"S(2), S(1) -> P(sum)", "P(avg), R -> P(avg)"} <= valid_rules(found)
    assert found["valid"].sum() == 12
    assert not rules(found, "incorrect")


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("mesh", [2, 3, 4])
@pytest.mark.parametrize(
    "op", [lambda x: x * 0.1, lambda x: x.mean(1), lambda x: (x - x.mean(0)).sum(0)]
)
def test_pieces_that_cancel_refute_no_linear_rule(op, mesh, dtype):
    found = dx.explore(op, values(6, 7, dtype=dtype) / 3, mesh=mesh)
    assert row(found, "P(sum) -> P(sum)").valid
    assert not rules(found, "incorrect")
    zeros = dx.explore(op, torch.zeros(6, 7, dtype=dtype), mesh=mesh, inputs="P(sum)")
    exec(row(zeros, "P(sum) -> P(sum)").case.repro(), {})


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_tiny_offset_is_not_taken_for_rounding_nor_the_reverse(dtype):
    found = table(torch.add, values(5, dtype=dtype), 1e-8)
    assert row(found, "P(avg) -> P(avg)").valid
    assert not row(found, "P(sum) -> P(sum)").valid


@pytest.mark.parametrize(
    ("x", "other"),
    [(values(12), 0.3), (values(12).half(), 0.1), (torch.arange(12), -100), (values(200), 1e-7)],
)
def test_data_and_pieces_meet_an_argument_exactly(x, other):
    assert not [rule for rule in valid_rules(table(torch.eq, x, other)) if rule.startswith("P")]


@pytest.mark.parametrize("size", [1, 5, 30])
@pytest.mark.parametrize("name", ["posinf", "neginf"])
def test_an_infinite_piece_lies_beside_a_finite_one(name, size):
    found = table(torch.nan_to_num, values(size), kwargs={name: 0.0})
    assert not [rule for rule in valid_rules(found) if rule.startswith("P")]


def test_a_long_product_does_not_hide_in_overflow():
    found = table(torch.prod, values(50, 30), inputs=["P(sum)", "P(avg)", "P(max)"])
    assert not valid_rules(found)


@pytest.mark.parametrize("rows", [4, 16])
def test_some_targets_are_ignored(rows):
    found = table(F.cross_entropy, values(rows, 5), torch.arange(rows) % 5, inputs="S(0), S(0)")
    assert not row(found, "S(0), S(0) -> P(avg)").valid


@pytest.mark.parametrize(
    ("call", "rule"),
    [
        ((lambda x: x.isfinite().all(), values(101)), "S(0) -> R"),
        ((lambda x: (x > 0).any(), values(32)), "S(0) -> R"),
        ((lambda x: (x < 0).any(), values(32)), "S(0) -> R"),
        ((has_nan, values(101)), "S(0) -> R"),
        ((is_seven, values(12)), "P(sum) -> R"),
        (
            (F.nll_loss, values(3), torch.tensor(0), torch.ones(3), None, 1),
            "P(max), R, P(max) -> P(min)",
        ),
        (
            (lambda x, keep: x.where(keep, -torch.inf).exp(), values(300), values(300) > 0),
            "R, P(min) -> P(min)",
        ),
        ((torch.nextafter, values(10, 5), torch.tensor(1.0)), "P(sum), P(max) -> P(sum)"),
        ((torch.argmax, values(64, 64)), "P(max) -> P(min)"),
        ((torch.var, values(256).bfloat16()), "S(0) -> P(avg)"),
        (
            (lambda i, v: v.new_zeros(5000).index_put((i,), v), torch.arange(8), values(8)),
            "S(0), S(0) -> P(sum)",
        ),
        (
            (
                lambda i, w: F.embedding_bag(i, w, padding_idx=17),
                torch.arange(8).view(2, 4),
                values(500, 2),
            ),
            "S(1), R -> P(avg)",
        ),
        (
            (
                lambda i, x: (x * (i != 50256)).sum() / (i != 50256).sum(),
                torch.arange(16),
                values(16),
            ),
            "S(0), S(0) -> P(avg)",
        ),
    ],
)
@pytest.mark.parametrize("seed", range(3))
def test_rules_that_random_data_let_pass(call, rule, seed):
    assert not row(table(*call, inputs=rule.split(" -> ")[0], seed=seed), rule).valid


def test_splitting_keeps_the_sign_of_nan():
    found = dx.explore(torch.signbit, values(20, 20).bfloat16(), mesh=3)
    assert row(found, "S(0) -> S(0)").verdict == "correct"


def test_overflow_and_inexact_pieces_raise_no_alarm():
    small = torch.arange(6, dtype=torch.int8)
    assert row(dx.explore(torch.add, small, small, inputs="P(max), R"), "P(max), R -> P(max)").valid
    rough = (torch.rand(40, generator=torch.Generator().manual_seed(0)) * 9).bfloat16()
    assert set(dx.explore(torch.pow, rough, rough, mesh=3, inputs="P(avg), R")["dispatch"]) == {
        "ok"
    }


@pytest.mark.parametrize("op", [torch.Tensor.bfloat16, lambda x: x.half().float() * 3])
def test_a_cast_is_not_taken_for_a_fault(op):
    found = dx.explore(op, torch.tensor(0.1))
    assert row(found, "P(avg) -> P(avg)").valid
    assert not rules(found, "incorrect")


@pytest.mark.parametrize(
    ("dtype", "partials"),
    [
        (torch.int32, {"sum", "min", "max"}),
        (torch.uint8, {"sum", "min", "max"}),
        (torch.bool, {"min", "max"}),
        (torch.complex64, {"sum", "avg"}),
    ],
)
def test_each_dtype_gets_the_partials_that_it_allows(dtype, partials):
    found = table(torch.flip, torch.ones(2, 2).to(dtype), [0])
    assert set(found["source"]) == {"R", "S(0)", "S(1)"} | {f"P({op})" for op in partials}
    assert {f"P({op}) -> P({op})" for op in partials} <= valid_rules(found)


def test_cholesky_gets_positive_definite_data():
    found = table(torch.linalg.cholesky, torch.eye(3).repeat(4, 1, 1))
    assert {r for r in valid_rules(found) if not r.startswith("R")} == {"S(0) -> S(0)"}
    case = row(found, "S(0) -> S(0)").case
    assert (torch.linalg.eigvalsh(case.inputs[0]) > 0).all()


aten = torch.ops.aten


def test_an_index_of_zeros_is_tried_over_its_whole_range():
    weight = values(8, 4)
    zeros, spread = (
        table(aten.index_select, weight, 0, torch.tensor(i)) for i in ([0] * 4, [7, 0, 3, 5])
    )
    assert valid_rules(zeros) == valid_rules(spread)
    assert "R, S(0) -> S(0)" in valid_rules(zeros)


def test_boundaries_stay_sorted():
    found = table(torch.bucketize, values(6), torch.arange(4.0))
    assert {"R, S(0) -> P(sum)", "P(max), R -> P(max)"} <= valid_rules(found)


def test_the_case_keeps_its_counterexample():
    found = row(table(torch.abs, values(4, 6)), "P(sum) -> P(sum)")
    case = found.case
    assert found.refuted_by == "mixed signs"
    assert torch.equal(sum(pieces[0] for pieces in case.local_inputs), case.inputs[0])
    assert torch.equal(case.expected, case.inputs[0].abs())
    assert not torch.equal(sum(case.local_outputs), case.expected)


def test_views_get_local_sizes():
    x = values(4, 6)
    assert {"S(0) -> S(0)", "S(1) -> S(1)"} <= rules(table(aten.view, x, [4, 2, 3]), "correct")
    flat = table(aten.view, x, [24])
    assert row(flat, "S(1) -> _S(0, 4)").verdict == "correct"
    assert not row(flat, "S(1) -> S(0)").valid
    assert row(table(torch.reshape, x.t(), [3, 2, 4]), "S(1) -> S(2)").valid
    assert row(table(aten.expand, values(4, 1), [3, 4, 5]), "S(0) -> S(1)").valid
    assert row(table(aten.new_zeros, x, [4, 6]), "S(1) -> S(1)").valid
    assert row(table(aten.select_backward, x, [3, 4, 6], 0, 1), "S(1) -> S(2)").valid


def test_squeeze_keeps_a_dim_that_is_one_only_locally():
    found = dx.explore(torch.squeeze, values(2, 1, 4))
    assert {"S(0) -> S(0)", "S(2) -> S(1)", "P(max) -> P(max)"} <= rules(found, "correct")
    refused = found[found["source"] == "S(1)"]
    assert set(refused["dispatch"]) == {"raises"}
    assert refused["reason"].str.contains("raises").all()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["squeeze", "view", "reshape", "expand", "unbind", "split"])
def test_every_sample_of_a_view_op_is_compared(name):
    found = dx.explore(name)
    assert "Left out" not in found.dx.summary()
    assert found.loc[found["verdict"] == "untested", "reason"].str.contains("empty").all()
    assert not rules(found, "incorrect")


def test_rare_placements_have_ground_truth():
    norm = dx.explore(torch.linalg.vector_norm, values(4, 6))
    assert row(norm, "S(0) -> _NormP(2)").verdict == "correct"
    assert not row(norm, "S(0) -> P(sum)").valid
    assert row(dx.explore(torch.prod, values(4)), "S(0) -> P(product)").verdict == "correct"
    lookup = dx.explore(aten.embedding, values(9, 4), torch.tensor([1, 8, 5]))
    masked = lookup[lookup["output"] == "MaskP(sum)"]
    assert valid_rules(masked) == rules(masked, "correct")
    assert valid_rules(masked) == {"S(0), R -> MaskP(sum)", "S(0), MaskP(sum) -> MaskP(sum)"}
    scaled = table(torch.mul, values(4), 2, inputs=["_NormP(2)", "P(product)", "_S(0, 2)"])
    assert valid_rules(scaled) == {"_NormP(2) -> _NormP(2)", "_S(0, 2) -> _S(0, 2)"}


def test_two_mesh_dims():
    found = dx.explore(torch.sum, values(6, 4), 0, mesh=(2, 2))
    assert len(found) == 49 * 36
    assert {"S(0)S(0) -> P(sum)P(sum)", "S(1)S(0) -> S(0)P(sum)"} <= rules(found, "correct")
    assert row(found, "P(avg)S(0) -> P(avg)P(sum)").valid
    assert not row(found, "S(1)S(0) -> P(sum)S(0)").valid
    assert not rules(found, "incorrect")


def test_memory_that_a_kernel_leaves_unfilled_on_an_empty_shard_refutes_the_rule():
    def total(x):
        return x.neg().sum() if len(x) else x.new_empty(()).mul(0)

    found = dx.explore(total, values(2, 3), inputs="S(0)", mesh=4)
    assert row(found, "S(0) -> P(sum)").refuted_by == "equal split"
