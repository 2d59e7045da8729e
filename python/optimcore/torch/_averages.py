"""The averages of the weights that `ema_decay` keeps."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch

from .._interrupts import deferred_interrupts
from .._types import Array
from ._shards import local

if TYPE_CHECKING:
    from ._optimizer import Optimizer


def of(optimizer: "Optimizer") -> list[Array | None] | None:
    members = optimizer._members()
    averaged = [
        member
        for member in members
        if optimizer.param_groups[member.group]["ema_decay"] is not None
        and (member.param.is_floating_point() or member.param.is_complex())
    ]
    if not averaged:
        return None
    with optimizer._lock:
        if optimizer._hooks is not None:
            optimizer._hooks.require_no_step("ema")
        with optimizer._fitted_state(averaged):
            found = {i: optimizer.state[param]["ema"] for i, _, param in averaged}
    return [found.get(i) for i in range(len(members))]


@contextmanager
def swapped_in(optimizer: "Optimizer") -> Iterator[None]:
    averages = optimizer.ema
    if averages is None or optimizer._swapped:
        raise RuntimeError(f"{optimizer._rule}.swap_ema needs ema_decay, and does not nest")
    pairs = [
        (member.param, local(average))
        for member, average in zip(optimizer._members(), averages, strict=True)
        if average is not None
    ]
    # Beside the averages, which are on the host if the GPU has no room for a second model.
    kept = [local(param.detach()).to(average.device, copy=True) for param, average in pairs]

    def hold(values: list[Array], swapped: bool) -> None:
        with deferred_interrupts():
            optimizer._swapped = True
            for (param, _), value in zip(pairs, values, strict=True):
                local(param.detach()).copy_(value)
                torch.autograd.graph.increment_version(param)
            optimizer._swapped = swapped

    try:
        try:
            hold([average for _, average in pairs], True)
            yield
        finally:
            hold(kept, False)
    finally:
        if optimizer._swapped:  # An interrupt came just before they were deferred.
            hold(kept, False)
