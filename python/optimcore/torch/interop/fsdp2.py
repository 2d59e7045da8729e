"""What FSDP2's `fully_shard` keeps or leaves unfinished, which a step must know about.

Nothing leads from a parameter to its module, so these functions go through all sharded modules.
"""

import sys
from collections.abc import Iterator
from typing import Any

import torch

from ..._types import Array


def _states() -> Iterator[tuple[Any, Any]]:
    registry = sys.modules.get("torch.distributed._composable_state")
    for module in list(registry._module_state_mapping) if registry else ():
        if any(cls.__name__ == "FSDPModule" for cls in type(module).__mro__):
            yield module, module._get_fsdp_state()


def reshard() -> None:
    """A root stays gathered after a forward pass. This costs any other model one more gather."""
    for module, _ in _states():
        module.reshard()


def wait_for_offloaded(grad: Array) -> None:
    """Under `CPUOffloadPolicy`, hooks may run while the gradient is on its way to the host."""
    if grad._local_tensor.is_cpu and grad.device_mesh.device_type == "cuda":
        torch.cuda.current_stream().synchronize()


class HeldGradients:
    """Under HSDP, FSDP2 holds each module's reduced gradients until backward ends."""

    def __init__(self) -> None:
        states = [state for _, state in _states()]
        every = (
            getattr(own, "_fsdp_param_groups", None) or [own._fsdp_param_group] for own in states
        )
        self._groups = [g for groups in every for g in groups if getattr(g, "_is_hsdp", False)]

    def release(self) -> None:
        for group in self._groups:
            if (held := getattr(group, "_all_reduce_state", None)) is not None:
                if held.all_reduce_input.is_cuda:  # That stream may still be using the memory.
                    held.all_reduce_input.record_stream(group.comm_ctx.all_reduce_stream)
                group._all_reduce_state = None
