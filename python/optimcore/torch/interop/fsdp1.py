"""`FullyShardedDataParallel`, which flattens parameters and leaves each rank a piece."""

import gc
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch.distributed as dist
from torch.utils.weak import WeakIdKeyDictionary

from ..._types import Array

#: In place of the group of a parameter whose wrapper cannot be found.
UNKNOWN = object()


class Sharding(NamedTuple):
    #: The ranks that hold the other pieces. None if each rank holds all.
    group: Any
    #: The ranks that hold the same piece as this one.
    copies: tuple[int, ...]


_SHARDINGS = WeakIdKeyDictionary()


def _wrappers() -> list[Any]:
    """Nothing leads from a parameter to its wrapper, so all are searched for."""
    cls = sys.modules["torch.distributed.fsdp"].FullyShardedDataParallel
    return [x for x in gc.get_objects() if issubclass(type(x), cls) and getattr(x, "_handle", None)]


def _is_wrapped(param: Array) -> bool:
    return getattr(param, "_fsdp_flattened", False) or hasattr(param, "_is_flat_param")


def _sharding_of(param: Array) -> Sharding | None:
    if not (_is_wrapped(param) and dist.is_initialized()):
        return None
    for wrapper in _wrappers() if param not in _SHARDINGS else ():
        handle = wrapper._handle
        is_cut = handle.uses_sharded_strategy and handle.world_size > 1
        copies = getattr(wrapper, "_inter_node_pg", None) if is_cut else handle.process_group
        ranks = tuple(dist.get_process_group_ranks(copies)) if copies else ()
        for own in (handle.flat_param, *(handle.flat_param._params or ())):
            _SHARDINGS[own] = Sharding(handle.process_group if is_cut else None, ranks)
    unknown = Sharding(UNKNOWN if dist.get_world_size() > 1 else None, ())
    found: Sharding = _SHARDINGS.setdefault(param, unknown)
    return found


def shardings_of(params: Sequence[Array]) -> list[Sharding | None]:
    """With None for a parameter that is not wrapped. Empty if FSDP is not in use."""
    return list(map(_sharding_of, params)) if "torch.distributed.fsdp" in sys.modules else []


def is_flat(param: Array) -> bool:
    sharding = _sharding_of(param)
    return sharding is not None and (sharding.group is not None or is_flat_parameter(param))


def is_flat_parameter(param: Array) -> bool:
    """Whether it is the vector that holds all of a wrapper's parameters."""
    return hasattr(param, "_is_flat_param")


def reshard(params: Sequence[Array]) -> None:
    for wrapper in _wrappers() if any(map(_is_wrapped, params)) else ():
        if wrapper._handle.uses_sharded_strategy and not wrapper._handle.needs_unshard():
            wrapper._handle.reshard(True)
            wrapper._handle.post_reshard()
