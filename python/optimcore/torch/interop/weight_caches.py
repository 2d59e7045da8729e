"""The copies of weights that torch keeps, which go stale when we swap other values in."""

import sys
from collections.abc import Iterable

import torch
from torch.nn.utils import parametrize

from ..._types import Array
from .._ranks import fsdp1_handles
from .._shards import is_dtensor


def drop_cached_weights(params: Iterable[Array]) -> None:
    """Call it before the weights change, so that the next forward pass reads them afresh."""
    torch.clear_autocast_cache()
    parametrize._cache.clear()
    params = list(params)
    if any(map(is_dtensor, params)):
        _reshard_fsdp2()
    if any(getattr(param, "_fsdp_flattened", False) for param in params):
        _reshard_fsdp1()


def _sharded_modules() -> list[torch.nn.Module]:
    registry = sys.modules.get("torch.distributed._composable_state")
    return list(registry._module_state_mapping) if registry else []


def _reshard_fsdp2() -> None:
    """Its root stays gathered after a forward pass. Nothing leads from a parameter to its module,
    so all are resharded, which costs any other model one more gather."""
    for module in _sharded_modules():
        if any(cls.__name__ == "FSDPModule" for cls in type(module).__mro__):
            module.reshard()


def _reshard_fsdp1() -> None:
    for handle in fsdp1_handles():
        if handle.uses_sharded_strategy and not handle.needs_unshard():
            handle.reshard(True)
            handle.post_reshard()
