"""The averages of the weights that `ema_decay` keeps."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch

from .._interrupts import deferred_interrupts
from .._types import Array
from ._groups import Member
from ._shards import as_real, local
from .interop.weight_caches import drop_cached_weights

if TYPE_CHECKING:
    from ._optimizer import Optimizer


def _checksum(average: Array) -> int:
    part = local(as_real(average)).detach()
    return int(part.view(torch.int32 if part.element_size() == 4 else torch.int64).sum())


class UnstartedAverages:
    """Those that were made outside a step, as copies of weights which may yet be loaded.

    Each follows its weight until a step takes it up, or something else writes to it. A distributed
    checkpoint loads in place and `.data` hides writes, so only the values can tell.
    """

    def __init__(self) -> None:
        self._checksums: dict[Array, int] = {}

    def __bool__(self) -> bool:
        return bool(self._checksums)

    def add(self, param: Array, average: Array) -> None:
        self._checksums[param] = _checksum(average)

    def follow_weights(self, optimizer: "Optimizer", members: Iterable[Member]) -> None:
        for _, group, param in members if self else ():
            if (checksum := self._checksums.pop(param, None)) is None:
                continue
            average = optimizer.state.get(param, {}).get("ema")
            # With a decay of 1, an average that was loaded rightly is still the first weight.
            moves = optimizer.param_groups[group]["ema_decay"] != 1
            if moves and torch.is_tensor(average) and _checksum(average) == checksum:
                if average.shape == param.shape:
                    local(average).copy_(local(param.detach()))
                self.add(param, average)

    def start(self, optimizer: "Optimizer", members: Iterable[Member]) -> None:
        """Before a step."""
        stepped = [member for member in members if member.param.grad is not None]
        self.follow_weights(optimizer, stepped)
        for member in stepped:
            self._checksums.pop(member.param, None)


def _averaged(optimizer: "Optimizer") -> list[Member]:
    return [
        member
        for member in optimizer._members()
        if optimizer.param_groups[member.group]["ema_decay"] is not None
        and (member.param.is_floating_point() or member.param.is_complex())
    ]


def _kept(optimizer: "Optimizer", members: list[Member]) -> list[Member]:
    """Those that have an average, brought up to date."""
    optimizer._require_between_steps("ema")
    if not optimizer._swapped:
        optimizer._unstarted.follow_weights(optimizer, members)
    return [member for member in members if "ema" in optimizer.state.get(member.param, ())]


def of(optimizer: "Optimizer") -> list[Array | None] | None:
    """A frozen parameter gets no state, as it is its own average."""
    if not (averaged := _averaged(optimizer)):
        return None
    with optimizer._lock:
        kept = {member.position for member in _kept(optimizer, averaged)}
        trained = [
            member
            for member in averaged
            if member.param.requires_grad
            or member.param.grad is not None
            or member.position in kept
        ]
        optimizer._make_state(trained)
        found = {i: param.detach() for i, _, param in averaged}
        found |= {i: optimizer.state[param]["ema"] for i, _, param in trained}
    return [found.get(i) for i in range(len(optimizer._members()))]


@contextmanager
def swapped_in(optimizer: "Optimizer") -> Iterator[None]:
    averaged = _averaged(optimizer)
    if not averaged or optimizer._swapped:
        raise RuntimeError(f"{optimizer._rule}.swap_ema needs ema_decay, and does not nest")
    params = [member.param for member in averaged]
    drop_cached_weights(params)
    with optimizer._lock:
        members = _kept(optimizer, averaged)
        optimizer._make_state(members)
    pairs = [(param, local(optimizer.state[param]["ema"])) for _, _, param in members]
    # Beside the averages, which are on the host if the GPU has no room for a second model.
    kept = [local(param.detach()).to(average.device, copy=True) for param, average in pairs]

    def hold(values: list[Array], swapped: bool) -> None:
        with deferred_interrupts():
            optimizer._swapped = True
            drop_cached_weights(params)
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
