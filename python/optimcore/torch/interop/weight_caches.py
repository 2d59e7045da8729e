"""The copies of weights that torch keeps, which go stale when we swap other values in."""

from collections.abc import Sequence

import torch
from torch.nn.utils import parametrize

from ..._types import Array
from ..distributed.dtensor import is_dtensor
from . import fsdp1, fsdp2


def drop_cached_weights(params: Sequence[Array]) -> None:
    """Call it before the weights change, so that the next forward pass reads them afresh."""
    torch.clear_autocast_cache()
    parametrize._cache.clear()
    if any(map(is_dtensor, params)):
        fsdp2.reshard()
    fsdp1.reshard(params)
