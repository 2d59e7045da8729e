"""torch's `ZeroRedundancyOptimizer`, which gives each rank's optimizer some whole parameters."""

import sys
from typing import Any

from .torch_internals import callers


def enclosing_group() -> Any:
    """The group of a ZeroRedundancyOptimizer that is just now building its inner optimizer."""
    zero = getattr(sys.modules.get("torch.distributed.optim"), "ZeroRedundancyOptimizer", ())
    for frame in callers() if zero else ():
        is_builder = frame.f_code.co_name == "_init_local_optimizer"
        if is_builder and isinstance(wrapper := frame.f_locals.get("self"), zero):
            return wrapper.process_group if wrapper.world_size > 1 else None
    return None
