"""Tensor and sequence parallelism under FSDP2, as people write it for torch.accelerator."""

import os
import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.utils.checkpoint import checkpoint

if not torch.accelerator.is_available() or torch.accelerator.device_count() < 4:
    sys.exit()


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(16), nn.Linear(16, 32), nn.Linear(32, 16)

    def forward(self, x):
        hidden = self.up(self.norm(x))
        hidden = checkpoint(
            lambda h: F.silu(h) + torch.ones(1, device="cuda"), hidden, use_reentrant=False
        )
        return x + self.down(hidden)


kind = torch.accelerator.current_accelerator().type
torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]))
mesh = init_device_mesh(kind, (2, 2), mesh_dim_names=("dp", "tp"))
model = nn.Sequential(Layer(), Layer()).to(kind)
for layer in model:
    plan = {
        "norm": SequenceParallel(),
        "up": ColwiseParallel(input_layouts=Shard(1)),
        "down": RowwiseParallel(output_layouts=Shard(1)),
    }
    parallelize_module(layer, mesh["tp"], plan)
fully_shard(model, mesh=mesh["dp"])
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, foreach=True)
for _ in range(5):
    optimizer.zero_grad()
    model(torch.rand(4, 6, 16, device=kind)).square().mean().backward()
    optimizer.step()
print("done")
