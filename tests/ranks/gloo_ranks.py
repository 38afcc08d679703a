"""Real DTensor on real gloo processes. Nothing here uses dtensor_explore."""

import sys
from datetime import timedelta

import cloudpickle
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor


def outcome(function, tensors, pieces, placements, mesh):
    """What this rank sees: its error, or each output's placements, shape and local tensor."""
    inputs = [
        DTensor.from_local(piece, mesh, layout, shape=whole.shape, stride=whole.stride())
        .detach()
        .requires_grad_(whole.requires_grad)
        for whole, piece, layout in zip(tensors, pieces, placements, strict=True)
    ]
    try:
        result = function(*inputs)
    except Exception as error:
        return repr(error)
    outputs = result if isinstance(result, (tuple, list)) else [result]
    return [(o.placements, o.shape, o.to_local().detach() + 0) for o in outputs]


if __name__ == "__main__":
    folder, rank = sys.argv[1], int(sys.argv[2])
    with open(f"{folder}/jobs", "rb") as file:
        shape, jobs = cloudpickle.load(file)
    size = torch.Size(shape).numel()
    dist.init_process_group("gloo", f"file://{folder}/store", timedelta(seconds=120), size, rank)
    mesh = init_device_mesh("cpu", shape)
    seen = [
        outcome(f, tensors, pieces[rank], layouts, mesh) for f, tensors, pieces, layouts in jobs
    ]
    with open(f"{folder}/{rank}", "wb") as file:
        cloudpickle.dump(seen, file)
    dist.barrier()
    dist.destroy_process_group()
