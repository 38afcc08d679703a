"""FSDP2 from the meta device, with mixed precision, clipping and a checkpoint, on CUDA."""

import io
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

rank = int(os.environ["LOCAL_RANK"])
device = torch.device(f"cuda:{rank}")
torch.cuda.set_device(device)
dist.init_process_group(dist.get_default_backend_for_device(device), device_id=device)
with torch.device("meta"):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    model = nn.Sequential(nn.Embedding(30, 16), layer, nn.Linear(16, 30))
policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
for module in (layer, model):
    fully_shard(module, mp_policy=policy)
model.to_empty(device=device)
for parameter in model.parameters():
    nn.init.normal_(parameter, std=0.1)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01, fused=True)
for _ in range(5):
    model(torch.randint(30, (4, 8), device=device)).sum().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
state = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
saved = io.BytesIO()
torch.save(state, saved)
saved.seek(0)
torch.load(saved, map_location=device)
dist.barrier(device_ids=[rank])
dist.destroy_process_group()
print("done", torch.cuda.max_memory_allocated(), torch.cuda.get_device_name(rank))
