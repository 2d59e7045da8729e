"""Measuring gradients as backward delivers them, and estimating their global norm in time.

csrc/grad/arrivals.h has the arithmetic. It all stays on the device.
"""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import torch

from ... import _core
from ..._types import Array
from ..dense import for_norm
from ..distributed.communicator import Communicator
from ..optim.groups import Group, Member

Clip: TypeAlias = Literal["running", "per_tensor"] | None
#: In the first group, the last finite step of a running estimate: a table with an `Arrival` in each
#: row. A state dict has its numbers as a flat list.
HISTORY = "clip_history"
#: Of the hash of an order of arrival, which a float64 must hold. Both are primes.
_MULTIPLIER, _MODULUS = 1_000_003, 2**53 - 111


@torch.inference_mode(False)
def as_table(history: Any, rows: int, device: Any) -> Array:
    """A new table of that many rows, from a table or a list."""
    given = torch.as_tensor(history, dtype=torch.float64).view(-1, 2)[:rows]
    table = torch.zeros(rows, 2, dtype=torch.float64, device=device)
    table[: len(given)] = given
    return table


def as_list(history: Any, rows: int) -> list[float]:
    """Always of one length, as torch's full state dicts can load only a list of the live one's."""
    return list(as_table(history, rows, "cpu").flatten().tolist())


def check_saved(where: str, group: Group) -> None:
    history = group.get(HISTORY, [])
    is_numbers = isinstance(history, list) and all(isinstance(x, int | float) for x in history)
    if not is_numbers or len(history) % 2 or not all(0 <= share <= 1 for share in history[1::2]):
        raise ValueError(f"{where}: a group's {HISTORY} is damaged. Without it the rest can load")


def refilled(live: Group, saved: Group) -> Group:
    """The saved history or a blank one, in any live tensor, as captured graphs hold on to that."""
    if HISTORY not in live and not any(saved.get(HISTORY, ())):
        return {}
    history, table = list(saved.get(HISTORY, ())), live.get(HISTORY, [])
    if torch.is_tensor(table) and len(history) <= table.numel():
        return {HISTORY: table.copy_(as_table(history, len(table), "cpu"))}
    return {HISTORY: history}


class NormEstimate:
    """For one step, in which at most `tensors` gradients with `elements` in all are expected."""

    def __init__(self, clip: Clip, first_group: Group, tensors: int, elements: int) -> None:
        self._group = first_group if clip == "running" else None
        self._skips = bool(first_group["skip_nonfinite"])
        self._tensors, self._elements = tensors, max(elements, 1)
        self._sums: Array | None = None
        # Of the gradients so far. Unfreezing a layer changes the hash from its start.
        self._count, self._order, self._arrived = 0, elements, 0

    def squared_norms(self, items: Sequence[Member], ranks: Communicator | None) -> Array:
        """What each of the next gradients is to be clipped and skipped by. Until `advance` takes
        them as stepped, this can be asked again."""
        parts = [for_norm(item.grad) for item in items]
        device = parts[0].device
        if self._sums is None:
            self._sums = torch.zeros(self._tensors, 2, dtype=torch.float64, device=device)
        self._sums = self._sums.to(device)
        order, arrived, own = self._order, self._arrived, []
        for position, _, param, _ in items:
            order = (order * _MULTIPLIER + position + 1) % _MODULUS
            arrived += param.numel()
            own.append((order, min(arrived / self._elements, 1)))
        self._next = self._count + len(own), order, arrived
        arrivals = self._count, own, self._sums, self._history(device), self._skips
        return _core.measure_gradients(parts, ranks.all_reduce if ranks else None, arrivals)

    def advance(self) -> None:
        self._count, self._order, self._arrived = self._next

    def _history(self, device: Any) -> Array | None:
        if self._group is None:
            return None
        table = self._group.get(HISTORY, [])
        if not torch.is_tensor(table) or (len(table), table.device) != (self._tensors, device):
            table = self._group[HISTORY] = as_table(table, self._tensors, device)
        return table

    def finish(self, is_complete: bool) -> Array | None:
        """The true norm, if any gradient came. A complete and finite step becomes the history."""
        if self._sums is None or self._count == 0:
            return None
        total = self._sums[self._count - 1, 1]
        if is_complete and (history := self._history(total.device)) is not None:
            shares = self._sums.clone()
            shares[:, 1].div_(total).nan_to_num_(0.0)
            torch.where(total.isfinite(), shares, history, out=history)
        return total.sqrt()
