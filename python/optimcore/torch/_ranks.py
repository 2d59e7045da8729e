"""Ranks that hold disjoint parts of one model as plain tensors: FSDP1, ZeRO and pipeline stages."""

import gc
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias

import torch
import torch.distributed as dist
from torch.utils.weak import WeakIdKeyDictionary

from .. import _core
from .._types import Array

#: A process group, or "world".
ShardGroup: TypeAlias = Any | Literal["world"] | None
#: For each of FSDP1's parameters that has been seen, the group that it is sharded over, or None.
_FSDP_GROUPS = WeakIdKeyDictionary()
_UNKNOWN = object()


def check_group(where: str, group: ShardGroup) -> None:
    is_world = isinstance(group, str) and group == "world"
    if not (group is None or is_world or isinstance(group, dist.ProcessGroup)):
        raise TypeError(f"{where}: shard_group must be a process group or 'world', got {group!r}")


def group_of_enclosing_zero() -> ShardGroup:
    """The group of a ZeroRedundancyOptimizer that is just now building its inner optimizer."""
    zero = getattr(sys.modules.get("torch.distributed.optim"), "ZeroRedundancyOptimizer", ())
    frame = inspect.currentframe() if zero else None
    while frame is not None:
        is_builder = frame.f_code.co_name == "_init_local_optimizer"
        if is_builder and isinstance(wrapper := frame.f_locals.get("self"), zero):
            return wrapper.process_group if wrapper.world_size > 1 else None
        frame = frame.f_back
    return None


def fsdp1_handles() -> list[Any]:
    """Nothing leads from a parameter to the handle that shards it, so all are searched for."""
    handle_type = sys.modules["torch.distributed.fsdp._flat_param"].FlatParamHandle
    return [found for found in gc.get_objects() if type(found) is handle_type]


def _fsdp_group(param: Array) -> Any:
    if not getattr(param, "_fsdp_flattened", False):
        return None
    if param not in _FSDP_GROUPS:
        for handle in fsdp1_handles():
            flat = handle.flat_param
            shards = handle.uses_sharded_strategy and handle.world_size > 1
            for own in (flat, *(flat._params or ())):
                _FSDP_GROUPS[own] = handle.process_group if shards else None
    is_alone = not dist.is_initialized() or dist.get_world_size() == 1
    return _FSDP_GROUPS.setdefault(param, None if is_alone else _UNKNOWN)


def fsdp_groups(params: Sequence[Array]) -> set[Any]:
    """The groups that FSDP1 shards these over, with None for any whole one. Empty if all are."""
    if "torch.distributed.fsdp" not in sys.modules:
        return set()
    groups = set(map(_fsdp_group, params))
    return set() if groups == {None} else groups


def only_group(where: str, groups: set[Any]) -> ShardGroup:
    """Of what `fsdp_groups` found."""
    if len(groups) > 1 or _UNKNOWN in groups:
        raise ValueError(
            f"{where}: FSDP does not shard all of these parameters over one group, so their global "
            "norm is unknown. If the ranks do hold disjoint parts, pass shard_group. Otherwise "
            "clip with FSDP's own clip_grad_norm_"
        )
    return next(iter(groups), None)


def gather(numbers: Sequence[Any], group: ShardGroup) -> Array:
    """A float64 row of these 0-d numbers for each rank. Without a process group there is one."""
    if not dist.is_initialized():
        return torch.stack([torch.as_tensor(x).to("cpu", torch.float64) for x in numbers])[None]
    group = None if isinstance(group, str) else group
    # All ranks must choose alike, even one that has no tensors.
    on_gpu = "nccl" in dist.get_backend_config(group) and torch.cuda.is_available()
    shape = dist.get_world_size(group), len(numbers)
    table = torch.zeros(shape, dtype=torch.float64, device="cuda" if on_gpu else "cpu")
    for cell, number in zip(table[dist.get_rank(group)], numbers, strict=True):
        cell.copy_(number) if torch.is_tensor(number) else cell.fill_(number)
    dist.all_reduce(table, group=group)
    return table


def summing_over(group: ShardGroup, first: Callable[..., None] | None) -> Callable[..., None]:
    """A reduce hook for a rule that only adds up its rows. After `first`, it leaves the totals of
    all ranks' tensors in the first row."""

    def reduce(buffer: _core.Buffer, by_maximum: bool) -> None:
        if first is not None:
            first(buffer, by_maximum)
        rows = torch.from_dlpack(buffer)
        totals = gather(rows.sum(0), group).sum(0)
        rows.zero_()[0] = totals

    return reduce
