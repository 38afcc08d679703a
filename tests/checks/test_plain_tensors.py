"""What `dx.run` says of training in which no DTensor ties the ranks together."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn.functional
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import dtensor_explore as dx

from .test_check import X
from .test_run import line, placed


def linear(seed=0):
    torch.manual_seed(seed)
    return nn.Linear(8, 8)


def backward(model):
    model(X + dist.get_rank()).square().mean().backward()


def all_reduce_gradients(model):
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad)


def update_by_hand(model):
    for parameter in model.parameters():
        parameter.data.sub_(parameter.grad, alpha=0.1)
        parameter.grad = None


def clip_pieces(is_right):
    model = fully_shard(linear(), mesh=line())
    backward(model)
    pieces = [parameter.grad.to_local() for parameter in model.parameters()]
    square = sum(piece.square().sum() for piece in pieces)
    if is_right:
        dist.all_reduce(square)
    for piece in pieces:
        piece.mul_(0.01 / square.item() ** 0.5)
    torch.optim.SGD(model.parameters(), lr=0.1).step()


def clip_before_reducing(is_right):
    model = linear()
    backward(model)
    if is_right:  # a weight for each rank's share of the batch
        for parameter in model.parameters():
            parameter.grad = torch.tensor(dist.get_rank() + 1.0) * parameter.grad
    else:
        nn.utils.clip_grad_norm_(model.parameters(), 0.01, foreach=True)
    all_reduce_gradients(model)
    torch.optim.SGD(model.parameters(), lr=0.1).step()


def reduce_by_hand(is_right):
    model = linear()
    dist.broadcast(model.weight.data, 0)
    backward(model)
    if is_right:
        all_reduce_gradients(model)
    update_by_hand(model)


def seed_by_hand(is_right):
    model = linear(0 if is_right else dist.get_rank())
    backward(model)
    all_reduce_gradients(model)
    update_by_hand(model)


def step_one_parameter_each(is_right):
    model = linear()
    parameters = list(model.parameters())
    backward(model)
    all_reduce_gradients(model)
    torch.optim.SGD([parameters[dist.get_rank()]], lr=0.1).step()
    for owner, parameter in enumerate(parameters if is_right else ()):
        dist.broadcast(parameter.data, owner)


def wrap_in_ddp(is_right):
    model = linear(dist.get_rank())
    backward(nn.parallel.DistributedDataParallel(model) if is_right else model)
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    dist.all_reduce(torch.ones(2))  # a loss and a count


def make_the_optimizer(is_right):
    model = linear()
    early = torch.optim.SGD(model.parameters(), lr=0.1)
    backward(fully_shard(model, mesh=line()))
    (torch.optim.SGD(model.parameters(), lr=0.1) if is_right else early).step()


def wait_for_a_half(is_right):
    halves = torch.ones(2, 8)
    work = dist.all_reduce(halves[0], async_op=True)
    halves[1 if is_right else 0].mul(2)
    work.wait()
    halves.sum()


def resume(is_right):
    model = linear()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for parameter in model.parameters():
        if is_right or dist.get_rank() == 0:
            optimizer.state[parameter]["momentum_buffer"] = torch.ones_like(parameter)
    backward(model)
    all_reduce_gradients(model)
    optimizer.step()


def cut_a_fused_layer(is_right):
    fused = parallelize_module(linear(), line(), ColwiseParallel())(X).relu()
    if is_right:  # the two halves of a rank's one head, as rotary embeddings take them
        fused = fused.unflatten(-1, (1, -1))
    fused.chunk(2, -1)


def take_a_softmax(is_right):
    parallelize_module(linear(), line(), ColwiseParallel())(X).softmax(1 if is_right else 2)


def gather_features(is_right):
    features = linear()(X)
    if is_right:
        torch.distributed.nn.functional.all_gather(features)
    else:
        dist.all_gather([torch.empty_like(features) for _ in range(2)], features)


def train_a_bias(is_right):
    model = linear()
    (X @ model.weight + (model.bias if is_right else model.bias.detach())).sum().backward()
    dist.all_reduce(model.weight.grad)
    torch.optim.SGD(model.parameters(), lr=0.1).step()


def schedule(is_right):
    model = fully_shard(linear(), mesh=line())
    backward(model)
    torch.optim.SGD(model.parameters(), lr=0.5 if is_right or dist.get_rank() else 0.25).step()


MISTAKES = {
    "dist.all_gather.* passes no gradient back": gather_features,
    "`bias`: it has no gradient on any rank": train_a_bias,
    "`alpha` is -0.25 on rank 0 and -0.5 on rank 1": schedule,
    "after step 1 at .*They share its gradient, so compare the state": resume,
    "fused.chunk.* each rank holds only a shard": cut_a_fused_layer,
    "softmax.* each rank holds only a shard": take_a_softmax,
    "scales its gradients by .*piece.mul_": clip_pieces,
    "scales its gradients by .*clip_grad_norm_": clip_before_reducing,
    "end with different values of this plain parameter": reduce_by_hand,
    "share the gradient of this plain parameter": seed_by_hand,
    "`(weight|bias)`: ranks 0 and 1 end with different values": step_one_parameter_each,
    "send each other only a few numbers": wrap_in_ddp,
    "Make the optimizer after parallelising": make_the_optimizer,
    r"is used at .*mul\(2\).* before any wait": wait_for_a_half,
}


@pytest.mark.parametrize("words", MISTAKES)
def test_a_silent_mistake_is_named_and_its_fix_is_ok(words):
    report = dx.run(MISTAKES[words], False)
    assert report.outcome == "inconclusive"
    with pytest.raises(AssertionError, match=words):
        report.assert_ok()
    dx.run(MISTAKES[words], True).assert_ok()


def test_replicated_gradients_may_accumulate_before_they_are_reduced_by_hand():
    def program(reduces):
        weight = nn.Parameter(placed(X, Replicate()))
        for _ in range(2):
            (weight.to_local() * (dist.get_rank() + 1)).sum().backward()
        if reduces:
            dist.all_reduce(weight.grad.to_local())
        torch.optim.SGD([weight], lr=0.1).step()

    dx.run(program, True).assert_ok(allow="aten.add_.*")
    assert dx.run(program, False).outcome == "wrong"


def test_ranks_may_take_uneven_steps_and_one_may_then_load_other_weights():
    def program():
        model = nn.parallel.DistributedDataParallel(linear())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        with model.join():
            for _ in range(2 + dist.get_rank()):
                backward(model)
                optimizer.step()
        if dist.get_rank() == 0:
            model.module.load_state_dict(linear(1).state_dict())

    dx.run(program).assert_ok()


@pytest.mark.slow
def test_a_compiled_reference_is_measured_without_a_warning(recwarn):
    def program():
        return torch.compile(linear(), backend="aot_eager")(X).sum() + dist.get_world_size() / 100

    assert dx.run(program, reference=program).outcome == "wrong"
    assert not [each for each in recwarn if "Dynamo" in str(each.message)]
