"""The two promises: `incorrect` means a real bug, and whatever a table says was observed."""

import dataclasses
import io
import math
import signal
import time

import numpy as np
import pandas as pd
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import loss_parallel
from torch.nn.attention import SDPBackend, sdpa_kernel

import dtensor_explore as dx
from dtensor_explore import interrupts
from dtensor_explore.capture.sample import capture
from dtensor_explore.ops.truth.judge import Truth
from dtensor_explore.ops.truth.trials import trials
from dtensor_explore.placements.notation import R, partial
from dtensor_explore.placements.options import allows

from .helpers import python, row, rules, valid_rules, values

aten = torch.ops.aten
X = values(6, 4)
A, B = values(5), values(5, seed=1) / 2  # on two ranks, mse_loss gets the mean of these wrong


def run(function, *args, **options):
    """The row of DTensor's own result, for a call with one source."""
    table = dx.explore(function, *args, **options)
    picked = table[table["output"] == table["result"]]
    return (picked if len(picked) else table).iloc[0]


def on_uneven_shards(function, scale=1.0, dtype=torch.float32):
    return run(function, (A * scale).to(dtype), (B * scale).to(dtype), inputs="S(0), S(0)")


def noise(*shape, seed=0, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=dtype)


# False alarms

FLOATS = [torch.float64, torch.float32, torch.bfloat16, torch.float16]
FLOATS += [torch.float8_e4m3fn, torch.float8_e5m2]
REDUCE = {"sum": torch.sum, "avg": torch.mean, "max": torch.amax, "min": torch.amin}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, which explore turns off
@settings(max_examples=300)
@given(
    dtype=st.sampled_from(FLOATS),
    scale=st.sampled_from(["smallest_normal", "eps", "one", "max"]),
    mesh=st.sampled_from([(2,), (3,), (8,), (2, 2), (2, 3)]),
    op=st.sampled_from(list(REDUCE)),
    trial=st.one_of(st.just("sample values"), st.sampled_from([t.name for t in trials(2)])),
    seed=st.integers(0, 9),
    data=st.data(),
)
def test_pieces_add_up_to_their_input(dtype, scale, mesh, op, trial, seed, data):
    assume(allows(dtype, partial(op)))
    limits = torch.finfo(dtype)
    size = getattr(limits, scale, 1.0)
    tensor = (noise(3, 4, seed=seed, dtype=torch.float64).clamp(-1, 1) * size).to(dtype)
    layout = (partial(op), *(data.draw(st.sampled_from([R, partial(op)])) for _ in mesh[1:]))
    sample = capture(lambda tensors: tensors[0].clone(), [tensor])
    draw = Truth(sample, mesh, seed).draw(trial, (layout,))
    assume(draw)
    pieces = draw.pieces(0, layout)
    assert {piece.dtype for piece in pieces} == {dtype}
    whole = torch.stack([piece.double() for piece in pieces]).reshape(*mesh, 3, 4)
    # A sixteenth leaves room for the sum inside a mean at the end of float64's range.
    shrink = 16 if scale == "max" else 1
    whole = whole / shrink
    for placement in layout:
        whole = whole[0] if placement == R else REDUCE[op](whole, 0)
    wanted = draw.tensors[0].double() / shrink
    torch.testing.assert_close(whole, wanted, rtol=1e-15, atol=0, equal_nan=True)


QUIET = {
    "half mask": (
        torch.add,
        X.half(),
        torch.full((6, 4), torch.finfo(torch.half).min).triu(1).half(),
    ),
    "infinite mask": (lambda s, m: (s + m).softmax(-1), X, torch.full((6, 4), -math.inf).triu(1)),
    "float8": (torch.t, (X * 1e4).to(torch.float8_e5m2)),
    "subnormal": (torch.neg, X * 1e-42),
    "cancelling": (lambda x: (x * x).mean(0) - x.mean(0) ** 2, noise(6, 3) + 1000),
    "singular vectors": (lambda x: torch.linalg.svd(x @ x.T), noise(4, 2, dtype=torch.float64)),
}


@pytest.mark.parametrize("name", QUIET)
def test_awkward_values_raise_no_alarm(name):
    table = dx.explore(*QUIET[name])
    assert not rules(table, "incorrect")
    assert "ok" in set(table["dispatch"])


def test_half_precision_on_eight_ranks_raises_no_alarm():
    table = dx.explore(torch.sum, (noise(16, 4) * 3000).half(), 0, mesh=8)
    assert set(table["dispatch"]) == {"ok"}
    assert "S(0) -> P(sum)" in rules(table, "correct")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_sign_of_a_rounding_error_is_no_fault(dtype):
    for seed in range(6):
        x = noise(6, 4, seed=seed).to(dtype)
        found = run(lambda x: (x - x.mean(0)).sum(0).sign(), x, inputs="S(0)")
        assert found.dispatch in ("ok", "skipped")
        assert found.verdict != "incorrect"


def test_a_users_mistake_is_not_put_down_to_rounding():
    def mean(x):
        return x.sum(0) / len(x.to_local() if isinstance(x, DTensor) else x)

    assert run(mean, noise(6, 4, dtype=torch.float64), inputs="S(0)").dispatch == "wrong"


def test_each_rank_has_its_own_gradients_of_a_closed_over_module():
    layer = torch.nn.Linear(4, 2)

    def weight_gradient(x):
        layer(x).square().sum().backward()
        return x * 2

    assert run(weight_gradient, X, inputs="R").dispatch in ("ok", "raises")
    assert layer.weight.grad is None


# False all-clears


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_large_or_small_scale_hides_no_error(dtype):
    def beside_a_large_value(a, b):
        return torch.stack([F.mse_loss(a, b), a.abs().sum() * 1e14])

    assert on_uneven_shards(beside_a_large_value, dtype=dtype).dispatch == "wrong"
    assert on_uneven_shards(F.mse_loss, 1e-10, dtype).dispatch == "wrong"


def test_a_difference_of_one_step_refutes_a_rule_of_an_op_that_takes_such_steps():
    table = dx.explore(torch.nextafter, values(5, 1), A, inputs="R, P(max)", dispatch=False)
    assert valid_rules(table) == {"R, P(max) -> P(max)"}


@dataclasses.dataclass
class Result:
    loss: object


@pytest.mark.parametrize(
    "wrap", [Result, lambda loss: {"losses": [None, loss]}, lambda loss: loss.item()]
)
def test_whatever_comes_back_is_compared(wrap):
    assert on_uneven_shards(lambda a, b: (a + b, wrap(F.mse_loss(a, b)))).dispatch == "wrong"


def test_what_cannot_be_compared_is_named():
    with pytest.warns(UserWarning, match="ndarray, which is not compared"):
        on_uneven_shards(lambda a, b: (a + b, np.array(F.mse_loss(a, b).item())))


def test_a_foreach_op_claims_only_what_it_takes_as_it_is():
    table = dx.explore(torch._foreach_exp, [A], dispatch=False)
    assert row(table, "S(0) -> S(0)").claimed
    assert not table.loc[table["source"] == "P(sum)", "claimed"].any()


@pytest.mark.parametrize(
    ("collective", "outcome"),
    [
        (lambda t, group: dist.broadcast(t, 0, group=group), "ok"),
        (lambda t, group: dist.broadcast(t, 1 - group.rank(), group=group), "diverges"),
        (lambda t, group: group.rank() or dist.send(t, 1, group=group), "diverges"),
    ],
)
def test_collectives_must_match(collective, outcome):
    def function(x):
        if isinstance(x, DTensor):
            collective(x.to_local().clone(), x.device_mesh.get_group())
        return -x

    assert run(function, X, inputs="S(0)").dispatch == outcome


def test_anomaly_mode_hides_no_wrong_gradient():
    with torch.autograd.set_detect_anomaly(True, check_nan=True):
        found = run(F.mse_loss, X, values(6, 4, seed=1), inputs="S(1), S(1)", backward=True)
    assert "gradient of input 0 is wrong" in found.reason


def test_a_rule_counts_the_samples_that_refute_it():
    table = dx.explore(torch.sort, samples=[(values(1),), (A,)], dispatch=False).dx.rules(False)
    found = row(table, "P(sum) -> P(sum), R")
    assert (found.holds, found.samples) == (1, 2)


# Guesses


def first_wrong(found):
    steps = found.case.steps()
    return list(steps.loc[steps["first_wrong"], "op"])


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: F.mse_loss(a.tanh(), b).sqrt().neg(),
        lambda a, b: F.mse_loss(a, b) * 0 + F.huber_loss(a, b),
        lambda a, b: F.mse_loss(a, b).isfinite(),
    ],
)
def test_the_first_wrong_step_is_where_values_part_though_a_later_one_masks_it(function):
    assert first_wrong(on_uneven_shards(function)) == ["aten.mse_loss.default"]


def test_a_small_error_is_located():
    a, b = noise(2001), noise(2001, seed=1)
    found = run(lambda a, b: F.mse_loss(a, b).exp(), a, b, inputs="S(0), S(0)")
    assert first_wrong(found) == ["aten.mse_loss.default"]


def test_a_lost_write_is_not_blamed_on_a_read():
    def function(x):
        total, y = x[:3].sum(), x * 2
        y[1:4].neg_()
        return y + total

    assert first_wrong(run(function, X, inputs="S(0)")) == ["aten.neg_.default"]


def test_a_wrong_gradient_is_located_in_the_backward_pass():
    call = (lambda a, b: F.mse_loss(a.tanh(), b).sqrt(), X, X + 1)
    steps = run(*call, inputs="S(0), S(0)", backward=True).case.steps()
    first = steps[steps["first_wrong"]].iloc[0]
    assert (first.op, first.phase) == ("aten.mse_loss_backward.default", "backward")


def test_no_step_is_blamed_by_default():
    def function(x):
        return x.exp().sum(0) * (2 if isinstance(x, DTensor) else 1)

    found = run(function, X, inputs="S(0)")
    with pytest.warns(UserWarning, match="outside these steps"):
        assert (found.dispatch, first_wrong(found)) == ("wrong", [])


# The user's kernel


def test_process_wide_state_is_put_back():
    def function(logits, target):
        with loss_parallel(), sdpa_kernel(SDPBackend.MATH):
            return F.cross_entropy(logits, target)

    handlers = dict(DTensor._op_dispatcher._custom_op_handlers)
    found = run(function, X, torch.tensor([0, 3, 1, 1, 2, 0]), inputs="S(1), R")
    assert found.dispatch == "ok"
    assert DTensor._op_dispatcher._custom_op_handlers == handlers
    assert torch.backends.cuda.flash_sdp_enabled()


def test_a_closed_over_optimizer_is_not_stepped():
    weight = torch.nn.Parameter(values(4))
    optimizer = torch.optim.SGD([weight], lr=0.1, momentum=0.9)

    def train(x):
        optimizer.zero_grad()
        (loss := (x * weight).sum()).backward()
        optimizer.step()
        return loss.detach()

    assert len(dx.explore(train, X, inputs="R"))
    assert torch.equal(weight, values(4))
    assert (weight.grad, dict(optimizer.state)) == (None, {})


def test_kernels_that_check_nothing_do_not_end_the_process():
    """The first gets pieces that do not fit, and the second a varied call with scalars."""
    script = """
import torch, dtensor_explore as dx
r, aten = torch.ones, torch.ops.aten
pooling = ([3, 3], [3, 3], [0, 0], False, True, None)
print(len(dx.explore(aten.avg_pool2d_backward.default, r(2, 4, 2, 2), r(2, 4, 6, 6), *pooling)))
print(len(dx.explore(torch._chunk_cat, [r(1), r(1)], 0, 2, inputs="R, R", vary=30)))
"""
    result = python(script)
    assert result.returncode == 0, result.stderr
    assert min(map(int, result.stdout.split())) > 1


# Interrupts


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
    with pytest.raises(KeyboardInterrupt), interrupts.remembered(), interrupts.Undo() as undo:
        undo.callback(done.append, "outer")
        undo.callback(lambda: (sigint(), done.append("inner")))
    assert done == ["inner", "outer"]


# Limits


@pytest.mark.parametrize(
    ("call", "options", "message"),
    [
        ((torch.neg, X), {"mesh": (2,) * 7}, "7 dims, past the limit"),
        ((torch.kron, torch.ones(64, 64), torch.ones(64, 64)), {}, "16,777,216"),
        ((torch.neg, X), {"vary": 10**6}, "from 0 to 10,000"),
    ],
)
def test_a_call_past_a_limit_is_refused_at_once(call, options, message):
    start = time.process_time()
    with pytest.raises(dx.ExploreError, match=message):
        dx.explore(*call, **options)
    assert time.process_time() - start < 5


# Ordinary input


@pytest.fixture(scope="module")
def table():
    return pd.concat([dx.explore(F.softplus, A), dx.explore(torch.rand_like, A)])


@pytest.mark.parametrize(
    "op", ["softplus", "F.softplus", "aten::softplus", F.softplus, aten.softplus]
)
def test_filter_takes_each_spelling_of_an_op(table, op):
    assert set(table.dx.filter(op=op)["op"]) == {"aten.softplus.default"}


def test_filter_takes_what_pandas_gives(table):
    assert len(table.dx.filter(source=table["source"].unique())) == len(table)
    assert set(table.dx.filter(valid=pd.NA)["verdict"]) == {"untested"}


def test_a_table_from_csv_is_filtered_and_gets_advice_for_the_rest(table):
    read = pd.read_csv(io.StringIO(table.to_csv(index=False)))
    assert len(read.dx.filter(verdict="correct")) == (table["verdict"] == "correct").sum()
    with pytest.raises(dx.ExploreError, match="save"):
        read.dx.rules()


def test_an_op_with_a_composite_and_a_real_kernel_takes_a_rule():
    with dx.try_rule(aten.silu_backward.default, ["S(0), S(0) -> P(sum)"]):
        found = dx.explore(aten.silu_backward.default, X, X + 1, inputs="S(0), S(0)")
    assert rules(found, "incorrect") == {"S(0), S(0) -> P(sum)"}


def test_a_division_of_integers_may_round():
    x, y = (
        torch.arange(-25, 25).reshape(10, 1, 5) % 19 - 9,
        torch.arange(50).reshape(1, 10, 5) % 9 + 1,
    )
    table = dx.explore(torch.div, x, y, mesh=3, inputs="P(sum), R")
    assert set(table["dispatch"]) == {"ok"}
    assert table.dx.filter(output="P(sum)")["valid"].item()


def test_a_masked_result_is_gathered_as_a_user_would():
    index, weight = torch.tensor([0, 5, 3, 1]), torch.arange(12.0).reshape(6, 2)
    table = dx.explore(
        torch.nn.functional.embedding, index, weight, mesh=(2, 2), inputs="RS(0), S(0)R"
    )
    assert set(table["dispatch"]) == {"wrong"}


def test_the_compiler_sees_dtensors():
    seen = []

    def backend(graph, inputs):
        seen.extend(type(each).__name__ for each in inputs)
        return graph.forward

    table = dx.explore(
        torch.compile(lambda x: x.sin() + 1, backend=backend), values(4), inputs="S(0)"
    )
    assert set(table["dispatch"]) == {"ok"}
    assert set(seen) == {"DTensor"}


@pytest.mark.parametrize("source", ["_NormP(2)P(sum)", "P(max)_NormP(2)", "_NormP(2)_NormP(1)"])
def test_a_norm_beside_another_partial_raises_no_alarm(source):
    table = dx.explore(torch.clone, values(4).abs(), mesh=(2, 2), inputs=source)
    assert table.dx.faults().empty
    assert table.loc[table["output"] == source, "valid"].tolist() == [True]


def test_pieces_of_the_largest_integers_do_not_overflow():
    table = dx.explore(lambda a: a.float(), torch.tensor([2**63 - 1] * 8), inputs="P(sum)")
    assert set(table["dispatch"]) == {"ok"}


def test_a_reference_is_matched_by_key():
    def plain(x):
        return {"low": x - 1, "high": x + 1}

    def other_order(x):
        return {"high": x + 1, "low": x - 1}

    def swapped(x):
        return {"high": x - 1, "low": x + 1}

    assert run(other_order, X, reference=plain, inputs="S(0)")["dispatch"] == "ok"
    assert run(swapped, X, reference=plain, inputs="S(0)")["dispatch"] == "wrong"


def test_a_case_remembers_loss_parallel(tmp_path):
    with loss_parallel():
        table = dx.explore(F.cross_entropy, X, torch.arange(6) % 4, inputs="S(1), R", backward=True)
    table.dx.save(tmp_path / "loss.parquet")
    found = dx.load(tmp_path / "loss.parquet").query("output == result").iloc[0]
    steps = found["case"].steps()
    assert found["dispatch"] == "ok" and not steps["first_wrong"].any()
    assert "all_gather" not in " ".join(steps["collectives"])
    assert steps["reason"].str.contains("loss_parallel").sum() == 2


def test_floats_made_from_integers_may_round():
    def slopes(x, first, last):
        return torch.gradient(x, spacing=(first, last), dim=(0, -1))

    x = torch.tensor(
        [
            [[-20, -20, -20], [-5, 15, 15], [-20, 17, -20]],
            [[-5, -10, -5], [-5, -20, -20], [-4, 1, -12]],
            [[11, -20, -1], [20, -11, 20], [10, -20, 18]],
        ]
    )
    spacing = torch.tensor([4, 6, 11]), torch.tensor([12, 6, 18])
    table = dx.explore(slopes, x, *spacing, inputs="P(sum), R, R", mesh=3)
    assert set(table["dispatch"]) == {"ok"} and "incorrect" not in set(table["verdict"])


def test_a_kernel_that_misreads_strides_is_not_dtensors_fault():
    def into(x, out):
        return torch.ops.aten._log_softmax.out(x, 1, False, out=out)

    for dtype in (torch.float32, torch.float64):
        x = values(5, 5).to(dtype)
        table = dx.explore(into, x, x.T.clone(), inputs="S(0), S(0)")
        assert table.dx.faults().empty


def test_floats_made_from_integers_may_cancel_to_zero():
    x = torch.full((16,), 7)
    table = dx.explore(lambda x: (x / 3)[:8] - (x / 3)[8:], x, inputs="P(sum)", mesh=3)
    assert table.dx.faults().empty and set(table["dispatch"]) == {"ok"}


def test_a_fill_of_uninitialised_replicas_is_checked():
    def filled(x):
        return torch.empty_like(x).fill_(3.0)

    table = dx.explore(filled, values(8, 8), inputs="RP(sum)", mesh=(2, 2))
    fault = table.dx.faults().iloc[0]
    assert fault.case.steps()["status"].tolist() == ["unchecked", "wrong"]
    assert "_tensor_ops.py" in fault.site
