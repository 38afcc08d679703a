"""Where gloo and NCCL differ, the report says what the user's own cluster would do."""

import pytest
import torch
import torch.distributed as dist

import dtensor_explore as dx


def tags_in_another_order(group):
    if dist.get_rank() == 0:
        works = [dist.isend(torch.ones(2), 1, group, tag) for tag in (1, 2)]
    else:
        works = [dist.irecv(torch.ones(2), 0, group, tag) for tag in (2, 1)]
    for work in works:
        work.wait()


def any_source(group):
    if dist.get_rank() == 0:
        dist.send(torch.ones(2), 1, group)
    else:
        dist.recv(torch.ones(2), group=group)


def bitwise(group):
    dist.all_reduce(torch.ones(2, dtype=torch.int32), dist.ReduceOp.BOR, group)


def uneven_gather(group):
    dist.all_gather([torch.ones(2), torch.ones(3)], torch.ones(2 + dist.get_rank()), group)


def to_oneself(group):
    me = dist.get_rank()
    pair = [dist.P2POp(op, torch.ones(2), me, group) for op in (dist.isend, dist.irecv)]
    dist.batch_isend_irecv(pair)


def float8_gather(group):
    gathered = [torch.zeros(2).to(torch.float8_e4m3fn) for _ in range(2)]
    dist.all_gather(gathered, torch.ones(2).to(gathered[0].dtype), group)
    assert gathered[1].float().sum() == 2


def a_column(group):
    dist.broadcast(torch.ones(3, 3)[:, 0], 0, group)


def transposed_on_one_rank(group):
    dist.all_reduce(torch.ones(3, 3).t() if dist.get_rank() else torch.ones(3, 3), group=group)


@pytest.mark.parametrize(
    "program, backend, outcome, words",
    [
        (tags_in_another_order, "nccl", "diverges", "with tag 2"),
        (tags_in_another_order, "gloo", "ok", "NCCL ignores tags"),
        (any_source, "nccl", "diverges", "NCCL does not support a receive from any source"),
        (any_source, None, "ok", "On GPUs this would raise"),
        (bitwise, "nccl", "raises", "NCCL does not support a bitwise"),
        (uneven_gather, None, "inconclusive", "NCCL takes an all_gather of uneven sizes"),
        (uneven_gather, "gloo", "diverges", "though NCCL does"),
        (to_oneself, "nccl", "inconclusive", "NCCL takes a send to oneself"),
        (float8_gather, "nccl", "ok", "gloo in place of NCCL"),
        (a_column, "gloo", "raises", "gaps in its memory"),
        (transposed_on_one_rank, None, "diverges", "with strides (1, 3)"),
    ],
)
def test_the_backend_that_was_asked_for_counts(program, backend, outcome, words):
    report = dx.run(lambda: program(dist.new_group(backend=backend)))
    assert report.outcome == outcome and words in report.explain()
