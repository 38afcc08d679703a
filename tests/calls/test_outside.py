"""What a function changes beside its arguments is put back."""

import torch
import torch.nn.functional as F
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import loss_parallel
from torch.nn.attention import SDPBackend, sdpa_kernel

import dtensor_explore as dx

from ..helpers import run, values

X = values(6, 4)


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
