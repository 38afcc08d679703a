"""Generated code is run, and must fail or pass as its row says."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.tensor import Replicate, Shard

import dtensor_explore as dx

from ..engine.test_real_run import CALLS
from ..helpers import labelled, loopback_env, python, row, values

aten = torch.ops.aten
ODD_TEXT = "\"'''\\\n# coding: nope\r\0{x}$\\frac ```<script>é"


def fails(code):
    try:
        exec(compile(code.encode(), "<repro>", "exec"), {})
    except AssertionError as error:
        # Whatever a rank raises arrives as one, so a mistake in the repro itself must be ruled out.
        last_frame = str(error).rpartition('  File "')[2]
        assert "AssertionError" in last_frame or not last_frame.startswith("<repro>"), error
        return True
    return False


def stepped(value, gradient):
    parameter = torch.nn.Parameter(value.clone())
    parameter.grad = gradient.clone()
    torch.optim.SGD([parameter], lr=0.5).step()
    return parameter.detach()


TABLES = {
    "optimizer": ((stepped, values(4), values(4, seed=1)), {"inputs": "S(0), S(0)"}),
    "unary": ((torch.abs, values(3, 4)), {}),
    "several outputs": ((torch.topk, values(4, 5), 2), {}),
    "other counts": ((torch.unbind, values(3, 2)), {"inputs": ["S(0)", "S(1)"]}),
    "list": ((torch.cat, [values(2, 3), values(4, 3)]), {"max_sources": 9}),
    "sizes": ((aten.view, values(4, 6), [24]), {}),
    "squeeze": ((torch.squeeze, values(2, 1, 3)), {}),
    "mask": ((F.embedding, torch.tensor([1, 6]), values(7, 2)), {"inputs": "R, *"}),
    "norm": ((torch.linalg.vector_norm, values(5)), {}),
    "mesh": ((torch.sum, values(5, 4), 0), {"mesh": (2, 2), "inputs": ["S(0)S(0)", "S(1)P(sum)"]}),
    "lambda": (
        (lambda x: F.silu(x.view(x.shape[0], -1)[:, 1:].T) * torch.tensor(2.0), values(4, 2, 2)),
        {},
    ),
    "item": ((lambda x: x / (x.max().item() + 0.1), values(4, 2)), {}),
    "branch": ((lambda x: x * 2 if x.sum() > 0 else x * 3, values(4, 2)), {}),
    "function as an argument": (
        (F.triplet_margin_with_distance_loss, values(4, 2), values(4, 2, seed=1), values(4, 2)),
        {"kwargs": {"distance_function": torch.nn.PairwiseDistance()}, "max_sources": 5},
    ),
    "module": ((torch.nn.Linear(3, 2), values(4, 3)), {}),
    "bool": ((torch.any, torch.tensor([True, False, False])), {}),
    "complex": ((torch.neg, values(3, dtype=torch.complex64)), {}),
    "non-finite": ((torch.log, torch.tensor([torch.nan, torch.inf, -1.0, 0.1])), {}),
    "in place": ((torch.Tensor.add_, values(4), values(4)), {"max_sources": 9}),
    "odd text": ((labelled, values(4), ODD_TEXT), {}),
}


@pytest.mark.parametrize("name", TABLES)
def test_each_kind_of_row(name):
    call, options = TABLES[name]
    table = dx.explore(*call, **options)
    kinds = table.assign(kind=table["reason"].str[:12]).groupby(["verdict", "kind", "refuted_by"])
    for found in kinds.tail(3).itertuples():
        stride_repro = found.strides == "mismatch" and found.output == found.result
        code = found.case.repro()
        assert fails(code) == (found.verdict in ("incorrect", "invalid") or stride_repro), code
        assert "assert" in code.splitlines()[-1].lower()


def test_the_repro_of_a_function_that_raises_on_dtensors_raises_too():
    def two_lookups(a, b, i, j):
        return F.embedding(i, a) * F.embedding(j, b)

    indices = torch.tensor([[0, 5, 1], [4, 2, 3]])
    table = dx.explore(two_lookups, values(6, 2), values(6, 2), *indices, inputs="S(0), S(0), R, R")
    assert set(table["dispatch"]) == {"raises"}
    with pytest.raises(AssertionError, match="RuntimeError: MaskBuffer"):
        exec(table.iloc[0].case.repro(), {})


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [name for name, entry in CALLS.items() if entry[2] in ("wrong", "diverges")]
)
def test_a_fault_runs_real_dtensor_twice_in_one_kernel(name):
    call, source, _, _ = CALLS[name]
    code = dx.explore(*call, inputs=source).dx.filter(verdict="incorrect").iloc[0].case.repro()
    assert "init_device_mesh" in code
    assert torch.__version__ in code
    assert fails(code)
    assert fails(code)
    assert not dist.is_initialized()


def test_the_distributed_check_passes_when_dtensor_is_right():
    for call, source in [
        ((torch.argmax, values(6, 3), 0), "S(0)"),
        ((torch.argmin, values(6)), "S(0)"),
    ]:
        code = dx.explore(*call, inputs=source).dx.filter(verdict="correct").iloc[0].case.repro()
        assert "init_device_mesh" in code
        assert not fails(code)


def test_a_stride_mismatch():
    odd = values(60).as_strided((2, 5, 6), (1, 12, 2))
    code = row(dx.explore(torch.abs, odd, inputs="R"), "R -> R").case.repro()
    with pytest.raises(AssertionError, match=r"\(1, 12, 2\).*\(30, 6, 1\)"):
        exec(code, {})


def test_counterexamples_are_shrunk():
    found = dx.explore(F.mse_loss, torch.rand(31, 20), torch.rand(31, 20), inputs="S(0), S(0)")
    code = row(found, "S(0), S(0) -> P(avg)").case.repro()
    made = eval(next(line for line in code.splitlines() if "x0 = " in line).split(" = ")[1])
    assert made.shape == (3, 2)
    assert torch.equal(made, made.round())


@pytest.mark.parametrize("backward", [False, True])
def test_an_ordinary_fault_is_short_and_public(backward):
    rows = 4 if backward else 5
    table = dx.explore(
        F.mse_loss, values(rows, 2), -values(rows, 2), inputs="S(0), S(0)", backward=backward
    )
    code = table.dx.faults()["case"].iloc[0].repro()
    assert len(code.splitlines()) <= 30 and "._" not in code and "gloo" in code
    assert fails(code)


def test_a_rule_on_trial_goes_into_its_repro():
    with dx.try_rule(aten.cumsum.default, ["S(1) -> S(1)", "P(max) -> P(max)"]):
        faults = dx.explore(torch.cumsum, values(4, 6), 1).dx.faults()
    assert list(faults["rule"]) == ["S(1) -> S(1)", "P(max) -> P(max)"]
    assert faults["rows"].iloc[1] == 1
    for code in (case.repro() for case in faults["case"]):
        assert "register_sharding" in code and fails(code)
    assert dx.explore(torch.cumsum, values(4, 6), 1).dx.faults().empty


def test_the_repro_of_a_stale_cache_key_has_the_whole_rule():
    def rule(x, shifts, dims=()):
        return [([Replicate()], [Replicate()])] + [
            ([Shard(d)], [Shard(d)]) for d in range(x.ndim) if d not in dims
        ]

    x = values(4, 6)
    with dx.try_rule(aten.roll.default, rule):
        table = dx.explore(torch.roll, samples=[(x, [1], [0]), (x, [1], [1])], inputs="S(0)")
    code = table.dx.faults()["case"].iloc[0].repro()
    assert "def rule(" in code and "earlier_call" in code and "Register the" not in code
    with pytest.raises(AssertionError, match="not close"):
        exec(code, {})


def test_the_repro_of_a_function_registers_the_list_on_trial():
    with dx.try_rule(aten.cumsum.default, ["S(1) -> S(1)"]):
        table = dx.explore(lambda x: x.cumsum(1).relu() + 1, values(4, 6), inputs="S(1)")
    code = table.dx.faults()["case"].iloc[0].repro()
    assert "Register the" not in code and fails(code)


def test_a_custom_op_is_named_and_untested_rows_refuse():
    assert (
        "definition of torch.ops.dx_tests.labelled"
        in dx.explore(labelled, values(2), "a").iloc[0].case.repro()
    )
    with pytest.raises(dx.ExploreError, match="random"):
        dx.explore(F.dropout, values(2)).iloc[0].case.repro()


@pytest.mark.slow
def test_fresh_processes(tmp_path):
    table = dx.explore(
        F.mse_loss, values(4, 2), values(4, 2, seed=1), inputs="S(0), S(0)", backward=True
    )
    bad = row(table, "S(0), S(0) -> P(avg)").case
    good = row(dx.explore(aten.view, values(4, 6), [24]), "S(1) -> _S(0, 4)").case
    (tmp_path / "test_rows.py").write_text(bad.repro("pytest"))
    (tmp_path / "test_good.py").write_text(good.repro("pytest"))
    tested = python("", "-m", "pytest", "-q", cwd=tmp_path)
    assert "1 failed, 1 passed" in tested.stdout
    assert "not close" in tested.stdout
    for case, code in ((bad, 1), (good, 0)):
        (tmp_path / "repro.py").write_text(case.repro("torchrun"))
        launch = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        run = python(
            "",
            "-m",
            "torch.distributed.run",
            *launch,
            "--nproc-per-node=2",
            "repro.py",
            cwd=tmp_path,
            env=loopback_env(),
        )
        assert (run.returncode, "not close" in run.stderr) == (code, bool(code)), run.stderr


@pytest.mark.slow
def test_the_repro_of_a_compiled_function_calls_it():
    def loss(x, y):
        return torch.compile(lambda a, b: F.mse_loss(a, b), backend="eager")(x, y)

    table = dx.explore(loss, values(5), values(5, seed=1), inputs="S(0), S(0)")
    with pytest.raises(AssertionError, match="not close"):
        exec(table.dx.faults()["case"].iloc[0].repro(), {})
