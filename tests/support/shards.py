"""Making DTensors, reading them whole, and starting and ending a rank."""

import os
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor


def whole(tensor):
    """Through the CPU, as gloo cannot gather on a GPU."""
    if not isinstance(tensor, DTensor):
        return tensor.detach().cpu()
    parts, part = [None] * dist.get_world_size(), tensor.to_local().detach().cpu()
    # torch's own sharding of the elements' indices says where each belongs.
    indices = torch.arange(tensor.numel(), device=tensor.device).view(tensor.shape)
    own = distribute_tensor(indices, tensor.device_mesh, tensor.placements, src_data_rank=None)
    dist.all_gather_object(parts, (own.to_local().cpu(), part))
    joined = torch.full((tensor.numel(),), torch.nan, dtype=tensor.dtype)
    for indices, part in parts:
        joined[indices.flatten()] = part.flatten()
    return joined.view(tensor.shape)


def spread(tensor, mesh, dims):
    if mesh is None:
        return tensor
    placements = [Replicate() if d is None else Shard(min(d, tensor.ndim - 1)) for d in dims]
    return distribute_tensor(tensor, mesh, placements, src_data_rank=None)


def start_rank(device, store, rank, ranks):
    """Joins the other ranks, and gives the mesh of all. On a GPU they all share the first.

    A collective that hangs fails after two minutes.
    """
    if device == "cuda":
        # NCCL refuses two ranks on one GPU unless it takes them for two hosts.
        os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_IB_DISABLE="1", NCCL_NET="Socket")
        torch.zeros(1, device="cuda:0")
    backend = "cpu:gloo,cuda:nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{store}", timedelta(minutes=2), ranks, rank)
    return dist.init_device_mesh(device, (ranks,))


def end_rank():
    """Skips Python's shutdown. A mesh keeps gloo's threads alive, and one that is still freeing the
    last collective's tensors aborts the process if it asks for the GIL then."""
    dist.destroy_process_group()
    os._exit(0)
