"""Placing parameters, from DTensors, FSDP1 and the groups that a user names."""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import torch
import torch.distributed as dist

from ..._placement import Placement
from ..._types import Array
from ..interop import fsdp1
from .communicator import Parts
from .dtensor import is_dtensor, local

#: A process group, or "world".
RankGroup: TypeAlias = Any | Literal["world"] | None


def checked_group(where: str, name: str, group: RankGroup) -> RankGroup:
    is_world = isinstance(group, str) and group == "world"
    if not (group is None or is_world or isinstance(group, dist.ProcessGroup)):
        raise TypeError(f"{where}: {name} must be a process group or 'world', got {group!r}")
    return group


def process_group(group: RankGroup) -> Any:
    """None if this process is alone."""
    if group is None or not dist.is_initialized():
        return None
    return dist.group.WORLD if isinstance(group, str) else group


def placement_of(tensor: Array, replica_group: Any = None) -> Placement:
    if is_dtensor(tensor):
        return Placement.of_dtensor(tensor)
    return Placement(
        tuple(tensor.shape), replica_group=replica_group, is_flat=fsdp1.is_flat(tensor)
    )


def parts_of(where: str, params: Sequence[Array], group: RankGroup) -> Parts | None:
    """The ranks that hold the rest of the model, beyond the shards of its DTensors: those of
    `group`, or else FSDP1's. Raises ValueError if elements would be missed or counted twice."""
    if not dist.is_initialized():
        return None
    wrapped = fsdp1.shardings_of(params)
    if group is None:
        groups = {own and own.group for own in wrapped}
        if len(groups) > 1 or fsdp1.UNKNOWN in groups:
            raise ValueError(
                f"{where}: FSDP does not shard all of these parameters over one group, so their "
                "global norm is unknown. If the ranks do hold disjoint parts, pass shard_group. "
                "Otherwise clip with FSDP's own clip_grad_norm_"
            )
        if (group := next(iter(groups), None)) is None:
            return None
    group = process_group(group)
    # The ranks that will have the same totals as we have, once all DTensors' shards are combined.
    meshes = {param.device_mesh for param in params if is_dtensor(param)}
    alike = {rank for mesh in meshes for rank in mesh.mesh.flatten().tolist()}
    alike.update(*(own.copies for own in wrapped if own))
    alike &= set(dist.get_process_group_ranks(group))
    if len(alike) > 1 and not (all(map(is_dtensor, params)) or (wrapped and all(wrapped))):
        raise ValueError(
            f"{where}: shard_group has ranks that share some parameters with this one, so it is "
            "unknown whether they also have copies of the others. Pass a group with one rank for "
            "each part of the model, such as that of a mesh's pipeline axis"
        )
    # All ranks must choose the same kind of device, even one that has no tensors.
    gpus = (local(param).device for param in params if local(param).is_cuda)
    on_gpu = "nccl" in dist.get_backend_config(group) and torch.cuda.is_available()
    device = next(gpus, "cuda") if on_gpu else "cpu"
    return Parts(group, device, dist.get_rank() <= min(alike, default=dist.get_rank()))
