"""Averages that were made outside a step, as copies of weights which may yet be loaded."""

from collections.abc import Iterable
from typing import Any

import torch

from ..._types import Array
from ..dense import as_real
from ..distributed.dtensor import local
from .groups import Group, Member


def _checksum(average: Array) -> int:
    part = local(as_real(average)).detach()
    return int(part.view(torch.int32 if part.element_size() == 4 else torch.int64).sum())


class UnstartedAverages(dict[Array, int]):
    """Each follows its weight until a step takes it up, or something else writes to it.

    A distributed checkpoint loads in place and `.data` hides writes, so only the values can tell.
    This maps each parameter to its average's checksum.
    """

    def add(self, param: Array, average: Array) -> None:
        self[param] = _checksum(average)

    def follow_weights(
        self, groups: list[Group], state: dict[Any, Any], members: Iterable[Member]
    ) -> None:
        for _, group, param, _ in members if self else ():
            checksum = self.pop(param, None)
            average = state.get(param, {}).get("ema")
            # With a decay of 1, an average that was loaded rightly is still the first weight.
            moves = checksum is not None and groups[group]["ema_decay"] != 1
            if moves and torch.is_tensor(average) and _checksum(average) == checksum:
                if average.shape == param.shape:
                    local(average).copy_(local(param.detach()))
                self.add(param, average)

    def start(self, groups: list[Group], state: dict[Any, Any], items: list[Member]) -> None:
        """Before a step of those that have a gradient."""
        stepped = [item for item in items if item.grad is not None]
        self.follow_weights(groups, state, stepped)
        for item in stepped:
            self.pop(item.param, None)
