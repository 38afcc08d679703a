"""DistributedDataParallel with a data loader, autocast, a scaler and timing, on CUDA."""

import os

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed import destroy_process_group, init_process_group
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

gpu = int(os.environ["LOCAL_RANK"])
assert torch.cuda.is_available()
torch.cuda.set_device(gpu)
init_process_group(backend="nccl")
data = TensorDataset(torch.rand(64, 8), torch.rand(64, 1))
loader = DataLoader(data, 4, sampler=DistributedSampler(data), pin_memory=True, num_workers=1)
with torch.device("cuda"):
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 1))
model = DistributedDataParallel(model.cuda(gpu), device_ids=[gpu], output_device=gpu)
optimizer, scaler = torch.optim.SGD(model.parameters(), lr=0.1), torch.amp.GradScaler(init_scale=4)
generator = torch.Generator(device="cuda").manual_seed(gpu)
start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
start.record()
for x, y in loader:
    with torch.cuda.stream(torch.cuda.Stream()):
        x, y = x.pin_memory().to(gpu, non_blocking=True), y.cuda(non_blocking=True)
    with torch.autocast("cuda"):
        output = model(x + torch.rand(8, generator=generator, device=gpu))
        assert output.dtype == torch.float16
        loss = F.mse_loss(output, y)
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
end.record()
torch.cuda.synchronize()
destroy_process_group()
print("done", start.elapsed_time(end))
