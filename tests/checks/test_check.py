"""`dx.check`: right plans pass, and a planted mistake is found where it was planted."""

import dataclasses
import enum
import random

import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_module
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    loss_parallel,
    parallelize_module,
)
from torch.nn.parallel import DistributedDataParallel

import dtensor_explore as dx

X = torch.randn(4, 6, 8, generator=torch.Generator().manual_seed(1))
IDS = torch.randint(12, (4, 6), generator=torch.Generator().manual_seed(1))
DP = {"mesh": {"dp": 2}, "split": "dp"}
GRID = {"mesh": {"dp": 2, "tp": 2}, "split": "dp"}


class Block(nn.Module):
    def __init__(self, inner=nn.Identity, drop=0.0):
        super().__init__()
        self.norm, self.drop = nn.LayerNorm(8), nn.Dropout(drop)
        self.up, self.inner, self.down = nn.Linear(8, 16), inner(), nn.Linear(16, 8)

    def forward(self, x):
        return x + self.down(self.inner(F.gelu(self.up(self.drop(self.norm(x))))))


class Centre(nn.Module):
    """Over the features, so it is wrong on a slice of them."""

    def forward(self, x):
        return x - x.mean(-1, keepdim=True)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.block, self.head = nn.Embedding(12, 8), Block(), nn.Linear(8, 12, False)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        return self.head(self.block(self.embed(ids)))


def seeded(make):
    def build():
        torch.manual_seed(0)
        return make()

    return build


def stack(depth=2, dtype=torch.float32, **options):
    return seeded(lambda: nn.Sequential(*(Block(**options) for _ in range(depth))).to(dtype))


def tp(model, mesh):
    return parallelize_module(model, mesh, {"*.up": ColwiseParallel(), "*.down": RowwiseParallel()})


def sequence_parallel(model, mesh, norm=SequenceParallel):
    cut = {"input_layouts": Replicate(), "desired_input_layouts": Shard(1)}
    plan = {"0": PrepareModuleInput(**cut, use_local_output=True)}
    plan["*.up"] = ColwiseParallel(input_layouts=Shard(1))
    plan["*.down"] = RowwiseParallel(output_layouts=Shard(1))
    return parallelize_module(model, mesh, plan | ({"*.norm": norm()} if norm else {}))


def fsdp(model, mesh, **options):
    for block in model:
        fully_shard(block, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def ddp(model, mesh):
    return DistributedDataParallel(model)


def checkpointed(model, mesh):
    for n, block in enumerate(tp(model, mesh["tp"])):
        model[n] = checkpoint_wrapper(block)
    return fsdp(model, mesh["dp"])


def vocabulary_parallel(model, mesh):
    plan = {"embed": RowwiseParallel(input_layouts=Replicate())}
    return parallelize_module(model, mesh, plan | {"head": ColwiseParallel(use_local_output=False)})


def tied_again(model, mesh):
    vocabulary_parallel(model, mesh)
    model.head.weight = model.embed.weight


def next_token(logits, ids):
    return F.cross_entropy(logits.flatten(0, 1), ids.roll(-1, 1).flatten())


def adam(parameters):
    return torch.optim.AdamW(parameters, lr=0.01)


def clipped(clip):
    def make(parameters):
        def before_step(*_):
            clip(parameters, 0.05)

        optimizer = adam(parameters)
        optimizer.register_step_pre_hook(before_step)
        return optimizer

    return make


def clip_counting_replicas(parameters, limit):
    pieces = [p.grad.to_local() if isinstance(p, DTensor) else p.grad for p in parameters]
    total = sum(piece.square().sum() for piece in pieces)
    if any(isinstance(p, DTensor) for p in parameters):
        dist.all_reduce(total)
    for piece in pieces:
        piece.mul_(limit / total.sqrt())


def hooked(name, hook):
    def parallelize(model, mesh):
        tp(model, mesh).get_submodule(name).register_forward_hook(lambda _, __, out: hook(out))

    return parallelize


def own_seeds(parallelize):
    def seeding(model, mesh):
        torch.manual_seed(dist.get_rank())
        return parallelize(model, mesh)

    return seeding


BF16 = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
RIGHT = {
    "tp": (tp, {"mesh": 4}),
    "sequence": (sequence_parallel, {}),
    "fsdp": (fsdp, {**DP, "optimizer": clipped(nn.utils.clip_grad_norm_)}),
    "hsdp": (fsdp, {"mesh": {"copies": 2, "shards": 2}, "split": ("copies", "shards")}),
    "mixed precision": (lambda m, mesh: fsdp(m, mesh, mp_policy=BF16), DP),
    "ddp": (ddp, DP),
    "ddp and tp": (
        lambda m, mesh: DistributedDataParallel(tp(m, mesh["tp"]), device_mesh=mesh["dp"]),
        GRID,
    ),
    "fsdp, tp and checkpoints": (checkpointed, GRID),
}


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_plan_is_ok_in_every_parameter(name):
    parallelize, options = RIGHT[name]
    report = dx.check(stack(), parallelize, X, **{"optimizer": adam, "steps": 2, **options})
    report.assert_ok()
    assert report.first_wrong is None
    assert list(report.parameters["status"]) == ["ok"] * 12
    assert report.parameters["step_error"].notna().all()


@pytest.mark.slow
def test_tied_weights_under_loss_parallel():
    options = {"loss": next_token, "context": loss_parallel}
    dx.check(seeded(Tied), tied_again, IDS, **options).assert_ok()
    report = dx.check(seeded(Tied), vocabulary_parallel, IDS, **options)
    assert report.first_wrong == ("embed", "backward")
    assert "Tie them again" in report.explain()
    assert "calls there, one by one: 1 right." in report.explain()


WRONG = {
    "1% forward": (hooked("1.down", lambda y: y * 1.01), {}, "1.down forward", "1.01 times"),
    "1% backward": (
        hooked("1", lambda y: y * 1.01 - (y * 0.01).detach()),
        {},
        "1 backward",
        "1.01 times",
    ),
    "summed twice": (hooked("0.down", lambda y: y * 2), {}, "0.down forward", "size of mesh dim 0"),
    "order": (hooked("0.down", lambda y: y.roll(4, -1)), {}, "0.down forward", "another order"),
    "new weights": (
        lambda m, mesh: tp(m, mesh)[0].down.reset_parameters(),
        {},
        "0.down forward",
        "`0.down.weight` no longer has the values",
    ),
    "no reduction": (lambda m, mesh: m, DP, "1.down backward", "fully_shard"),
    "plain norm": (
        lambda m, mesh: sequence_parallel(m, mesh, None),
        {},
        "1.norm backward",
        "share",
    ),
    "summed loss": (ddp, {**DP, "loss": lambda y, x: y.sum()}, "1.down backward", "make it a mean"),
    "clip": (
        tp,
        {"optimizer": clipped(clip_counting_replicas)},
        "0.norm step",
        "each element once",
    ),
}


@pytest.mark.parametrize("name", WRONG)
def test_a_mistake_is_located_and_described(name):
    parallelize, options, where, words = WRONG[name]
    report = dx.check(stack(), parallelize, X, **options)
    assert (report.outcome, report.first_wrong) == ("wrong", tuple(where.split()))
    assert words in report.explain()
    assert "grad_placements" not in report.explain()
    assert "dx.explore" not in report.explain()


@pytest.mark.slow
def test_grad_placements_is_suggested_and_mends_it():
    def with_local_norms(placements):
        def parallelize(model, mesh):
            norm = distribute_module(model[0].norm, mesh)
            norm.forward = lambda x: F.layer_norm(
                x, (8,), *(p.to_local(grad_placements=placements) for p in norm.parameters())
            )
            return sequence_parallel(model, mesh, None)

        return dx.check(stack(1), parallelize, X)

    assert with_local_norms(None).first_wrong == ("0.norm", "backward")
    assert "grad_placements=[Partial()]" in with_local_norms(None).explain()
    with_local_norms([Partial()]).assert_ok()


@pytest.mark.slow
def test_a_fault_of_dtensor_comes_with_the_call_that_shows_it():
    def loss(y, x):
        value = F.mse_loss(y, torch.ones_like(y))
        return value.full_tensor() if isinstance(value, DTensor) else value

    style = ColwiseParallel(use_local_output=False)
    build = seeded(lambda: nn.Sequential(nn.Dropout(0.1), nn.Linear(8, 4)))
    report = dx.check(
        build, lambda m, mesh: parallelize_module(m, mesh, {"1": style}), X, loss=loss
    )
    (call,) = [line for line in report.explain().split("\n") if "dx.explore(" in line]
    assert "mse_loss_backward" in call
    assert "incorrect" in set(eval(call.strip())["verdict"])


@pytest.mark.slow
def test_deep_bfloat16_raises_no_alarm_and_hides_no_fault():
    dx.check(stack(12, torch.bfloat16), tp, X.bfloat16()).assert_ok()
    report = dx.check(stack(3, torch.bfloat16, inner=Centre), tp, X.bfloat16())
    assert report.first_wrong == ("0.inner", "forward")
    assert "another order" not in report.explain()


@pytest.mark.slow
def test_dropout_must_agree_only_between_replicas():
    build = stack(drop=0.3)
    dx.check(build, tp, X).assert_ok()
    dx.check(build, own_seeds(fsdp), X, **DP).assert_ok()
    report = dx.check(build, own_seeds(tp), X)
    assert report.first_wrong == ("0.drop", "forward")
    assert "different random numbers" in report.explain()


@pytest.mark.slow
def test_other_random_draws_raise_no_alarm():
    class Shuffle(nn.Module):
        def forward(self, x):
            return x[:, torch.randperm(6)] * random.random() + torch.randint(3, x.shape)

    report = dx.check(stack(inner=Shuffle), fsdp, X, **DP)
    assert (report.outcome, set(report.parameters["status"])) == ("ok", {"ok"})


@pytest.mark.slow
def test_a_compiled_model_is_checked_and_its_fault_located():
    def compiled(model, mesh):
        return torch.compile(tp(model, mesh), backend="aot_eager")

    report = dx.check(stack(1), compiled, X)
    assert report.outcome == "ok"
    assert "is compiled" in report.explain()
    assert dx.check(stack(1, inner=Centre), compiled, X).first_wrong == ("0.inner", "forward")


def test_ranks_that_do_not_finish():
    def on_rank_zero(y):
        if dist.get_rank() == 0:
            dist.barrier()

    report = dx.check(stack(1), hooked("0.up", on_rank_zero), X)
    assert (report.outcome, report.first_wrong) == ("diverges", None)
    assert "rank 0 calls barrier" in report.explain()
    half = {"0.up": ColwiseParallel()}
    report = dx.check(stack(1), lambda m, mesh: parallelize_module(m, mesh, half), X)
    assert report.outcome == "raises"
    assert "forward pass of `0.down`" in report.explain()


@pytest.mark.slow
def test_a_plan_that_changes_nothing_says_so():
    typo = {"*.upp": ColwiseParallel()}
    with pytest.warns(UserWarning, match="could not be resolved") as told:
        report = dx.check(stack(1), lambda m, mesh: parallelize_module(m, mesh, typo), X)
    assert len(told) == 1
    assert "no collective at all" in report.explain()
    assert "no collective at all" not in dx.check(stack(1), tp, X).explain()


@pytest.mark.slow
def test_a_model_of_nans_is_not_ok():
    report = dx.check(stack(1), tp, X * torch.nan, loss=lambda y, x: y.square().mean())
    assert report.outcome != "ok"
    assert "NaN" in report.explain()


def test_what_the_report_shows():
    report = dx.check(stack(1, inner=Centre), tp, X)
    modules = report.modules.set_index("module")
    assert list(modules.loc["0.up", ["placement", "status"]]) == ["S(2)?", "ok"]
    assert list(modules.loc["0.inner", ["status", "first_wrong"]]) == ["wrong", "forward"]
    weight = report.parameters.set_index("parameter").loc["0.down.weight"]
    assert (weight["placement"], weight["local_bytes"]) == ("S(1)", 8 * 8 * 4)
    sent = report.collectives.query("phase != 'parallelize'")
    assert sent[["phase", "module", "collective", "comm_bytes"]].to_numpy().tolist() == [
        ["forward", "0.down", "all_reduce", X.nbytes],
        ["backward", "0.up", "all_reduce", X.nbytes],
    ]
    assert [text.get_text() for text in report.plot().axes[0].texts] == ["first wrong: 0.inner"]
    assert report._repr_html_().count("<table") == 3
    with pytest.raises(AssertionError, match=r"forward pass of `0\.inner`"):
        report.assert_ok()


class Width(enum.Enum):
    NARROW = 3


@dataclasses.dataclass(frozen=True)
class Recipe:
    wrap: object = seeded
    width: Width | None = Width.NARROW

    def build(self):
        return self.wrap(lambda: nn.Linear(8, self.width.value))()


def test_a_repro_quotes_the_objects_that_the_code_uses():
    names = {"__name__": __name__}
    exec(dx.check(Recipe(seeded).build, ddp, X, **DP).repro(), names)
    build, *_, ((x,), _) = names["user_code"]()
    assert type(build.__self__) is not Recipe
    assert torch.equal(build()(x), Recipe().build()(X))


ONE = nn.Linear(8, 8)
REFUSED = {
    "different weights each time": {"build": lambda: nn.Sequential(Block())},
    "same module": {"build": lambda: ONE},
    "size limit": {"build": lambda: nn.Linear(2**13, 2**13), "mesh": 64},
    "limit of 64 ranks": {"mesh": 65},
    "step replaces loss": {"step": print, "loss": print},
    "kwargs must map": {"kwargs": [X]},
    "cannot divide the batch": {"mesh": {"dp": 3}, "split": "dp"},
    "no dim of the mesh": {"split": "dp"},
    "must give a scalar": {"loss": lambda y, x: y},
    "steps needs optimizer": {"steps": 2},
    "with a step": {"optimizer": lambda parameters: None},
    "context manager": {"context": lambda: None},
}


@pytest.mark.parametrize("words", REFUSED)
def test_bad_input_is_named(words):
    options = dict(REFUSED[words])
    with pytest.raises(dx.ExploreError, match=words):
        dx.check(options.pop("build", stack(1)), tp, X, **options)


def test_the_kernel_stays_as_it_was():
    def unruly(model, mesh):
        torch.backends.cuda.enable_flash_sdp(False)
        np.random.seed(dist.get_rank())
        return tp(model, mesh)

    def state():
        ranks = psutil.Process().children()
        generators = (torch.get_rng_state().tolist(), np.random.get_state()[1].tolist())
        flags = (torch.backends.cuda.flash_sdp_enabled(), dist.is_initialized())
        return (*generators, random.getstate(), *flags, ranks, x.tolist(), x.grad)

    x = X.clone().requires_grad_()
    before = state()
    dx.check(stack(drop=0.1), unruly, x, optimizer=adam).assert_ok()
    assert state() == before


class Returning(nn.Sequential):
    """A block, and whatever `more` makes of its result."""

    def __init__(self, more):
        super().__init__(Block())
        self.more = more

    def forward(self, x):
        return self.more(super().forward(x))


def returning(more):
    return seeded(lambda: Returning(more))


def test_results_that_are_all_nan_are_not_ok():
    report = dx.check(returning(lambda y: y * torch.nan), tp, X)
    assert report.outcome == "inconclusive" and "NaN" in report.explain()


@pytest.mark.slow
def test_returned_numbers_are_compared():
    dx.check(returning(lambda y: (y.norm().item(), y)), tp, X).assert_ok()
    off = returning(lambda y: (y.norm().item() + dist.is_initialized(), y))
    assert dx.check(off, tp, X).first_wrong == ("", "forward")
    array = returning(lambda y: (y, y.detach().numpy() + dist.is_initialized()))
    assert dx.check(array, tp, X).outcome == "wrong"


@pytest.mark.slow
def test_returned_dicts_are_matched_by_key():
    def in_any_order(y):
        return {"b": y * 2, "a": y} if dist.is_initialized() else {"a": y, "b": y * 2}

    def swapped(y):
        return {"b": y, "a": y * 2} if dist.is_initialized() else {"a": y, "b": y * 2}

    dx.check(returning(in_any_order), tp, X).assert_ok()
    assert dx.check(returning(swapped), tp, X).outcome == "wrong"


@pytest.mark.slow
def test_metrics_of_a_split_batch():
    means = returning(lambda y: (y, len(y), y.mean().item()))
    dx.check(means, fsdp, X, **DP).assert_ok()
    dx.check(returning(lambda y: y.square().mean()), fsdp, X, **DP).assert_ok()
    largest = dx.check(returning(lambda y: (y, y.max().detach())), fsdp, X, **DP)
    assert largest.outcome == "wrong" and "its own part of the batch" in largest.explain()


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", [torch.optim.SparseAdam, torch.optim.SGD])
def test_sparse_gradients_are_reduced_and_compared(optimizer):
    build = seeded(lambda: nn.Embedding(40, 8, sparse=True))
    report = dx.check(build, ddp, IDS, **DP, optimizer=optimizer, steps=2)
    assert (report.outcome, list(report.parameters["status"])) == ("ok", ["ok"])
    assert dx.check(build, lambda m, mesh: m, IDS, **DP).first_wrong == ("", "backward")


def compressed_ddp(model, mesh):
    wrapped = ddp(model, mesh)
    wrapped.register_comm_hook(None, fp16_compress_hook)
    return wrapped


def compressed_fsdp(model, mesh):
    return fsdp(model, mesh, mp_policy=MixedPrecisionPolicy(reduce_dtype=torch.bfloat16))


@pytest.mark.slow
@pytest.mark.parametrize("compressed", [compressed_ddp, compressed_fsdp])
def test_gradients_sent_in_half_precision_hide_no_small_fault(compressed):
    report = dx.check(stack(), compressed, X, **DP, optimizer=adam, steps=2)
    assert (report.outcome, set(report.parameters["status"])) == ("ok", {"ok"})
    assert "Also compared: a copy in float32" in report.explain()

    def off(hook):
        def parallelize(model, mesh):
            model[1].down.register_forward_hook(lambda _, __, y: hook(y))
            return compressed(model, mesh)

        return dx.check(stack(), parallelize, X, **DP).first_wrong

    assert off(lambda y: y * 1.001) == ("1.down", "forward")
    assert off(lambda y: y * 2 - y.detach()) == ("1.down", "backward")


@pytest.mark.slow
def test_an_optimizer_that_computes_in_half_precision():
    def muon(lr_on_ranks):
        return lambda p: torch.optim.Muon(p, lr=lr_on_ranks if dist.is_initialized() else 0.02)

    build = seeded(lambda: nn.Sequential(nn.Linear(8, 16, False), nn.Linear(16, 8, False)))
    report = dx.check(build, fsdp, X, **DP, optimizer=muon(0.02), steps=3)
    assert (report.outcome, set(report.parameters["status"])) == ("ok", {"ok"})
    report = dx.check(build, fsdp, X, **DP, optimizer=muon(0.04))
    assert report.first_wrong == ("0", "step")
    assert "DTensor's own aten" not in report.explain()


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.experts = nn.Linear(8, 4), nn.ModuleList(nn.Linear(8, 8) for _ in range(4))

    def forward(self, x):
        weight, chosen = self.gate(x).softmax(-1).max(-1, keepdim=True)
        return sum((chosen == k) * weight * expert(x) for k, expert in enumerate(self.experts))


@pytest.mark.slow
@pytest.mark.parametrize("seed", [8, 9])
def test_a_token_that_rounding_sends_to_another_expert_is_no_fault(seed):
    x = torch.randn(64, 8, generator=torch.Generator().manual_seed(seed))
    dx.check(
        seeded(Routed), lambda m, mesh: fully_shard(m, mesh=mesh, mp_policy=BF16), x, **DP
    ).assert_ok()


@pytest.mark.slow
def test_one_wrong_row_among_many_is_not_called_another_order():
    x = torch.randn(4096, 8, generator=torch.Generator().manual_seed(0)).bfloat16()
    one_row = hooked("0.down", lambda y: y + (torch.arange(len(y)) == 5)[:, None] * 0.5)
    report = dx.check(stack(1, torch.bfloat16), one_row, x)
    assert report.outcome == "wrong" and "another order" not in report.explain()


def test_complex_outputs_give_gradients():
    build, x = seeded(lambda: nn.Linear(8, 8, dtype=torch.cfloat)), X.cfloat()
    report = dx.check(build, ddp, x, **DP)
    assert (report.outcome, set(report.parameters["status"])) == ("ok", {"ok"})
    assert dx.check(build, lambda m, mesh: m, x, **DP).first_wrong == ("", "backward")


@pytest.mark.slow
def test_weights_that_start_at_zero_get_a_run_with_other_values():
    def build():
        model = stack(1)()
        nn.init.zeros_(model[0].down.weight)
        return model

    def only_the_last_layer(model, mesh):
        fully_shard(model[0].down, mesh=mesh)

    dx.check(build, ddp, X, **DP).assert_ok()
    report = dx.check(build, only_the_last_layer, X, **DP)
    assert report.first_wrong == ("0.up", "backward")
    assert "other values for the weights that start at zero" in report.explain()


@pytest.mark.slow
@pytest.mark.parametrize("share, outcome", [(1, "wrong"), (0.5, "ok")])
def test_a_bias_of_zeros_that_each_rank_adds_before_the_sum(share, outcome):
    def build():
        layer = seeded(lambda: nn.Linear(8, 8))()
        nn.init.zeros_(layer.bias)
        return layer.requires_grad_(False)

    def by_rows(layer, mesh):
        def forward(x):
            x, weight = (each.chunk(2, -1)[dist.get_rank()] for each in (x, layer.weight))
            dist.all_reduce(y := F.linear(x, weight, layer.bias * share))
            return y

        layer.forward = forward

    assert dx.check(build, by_rows, X).outcome == outcome


@pytest.mark.slow
def test_weights_that_the_plan_stores_in_half_precision_may_round_in_the_step():
    dx.check(
        stack(1), lambda m, mesh: fsdp(m.bfloat16(), mesh, mp_policy=BF16), X, **DP, optimizer=adam
    ).assert_ok()


def test_half_precision_is_inconclusive_without_its_copy_in_float32():
    def insisting(y):
        assert y.dtype == torch.bfloat16

    report = dx.check(stack(1, torch.bfloat16), hooked("0.down", insisting), X.bfloat16())
    assert report.outcome == "inconclusive" and "could not be a copy in float32" in report.explain()
