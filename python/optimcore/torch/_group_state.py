"""The numbers that a rule keeps for each group, such as Prodigy's `d`.

They are 0-d float64 tensors in `param_groups`, which steps change in place, and plain numbers in a
state dict. A user may put a number in the place of one.
"""

import numbers
from typing import Any

import torch

from .. import _core
from .._saved_state import check_group_statistic, read_count
from .._slots import Slot, as_slots
from ._groups import Group
from ._shards import local


def _slots(rule: str, group: Group) -> list[Slot]:
    schema = _core.schemas[rule]
    return as_slots(schema.group_slots(group)) if schema.has_group_state else []


def initial(rule: str, group: Group) -> dict[str, float]:
    return {slot.name: slot.initial for slot in _slots(rule, group)}


def check(where: str, rule: str, group: Group) -> None:
    for slot in (slot for slot in _slots(rule, group) if slot.name in group):
        name, value = slot.name, group[slot.name]
        if not (isinstance(value, numbers.Real) or (torch.is_tensor(value) and value.ndim == 0)):
            raise TypeError(f"{where}: a group's {name} must be a number, got {value!r}")
        if name == "k":
            read_count(f"{where}: a group's k", value)
        check_group_statistic(f"{where}: a group's {name}", slot, value)


def check_saved(where: str, rule: str, group: Group) -> None:
    for slot in _slots(rule, group):
        if slot.name not in group and not slot.optional:
            raise ValueError(f"{where}: a group lacks {slot.name}")
    check(where, rule, group)


def start(rule: str, group: Group) -> None:
    """Gives a new group its state, beside its first parameter."""
    check(rule, rule, group)
    group.update(initial(rule, group) | group)
    for param in group["params"][:1]:
        if not param.is_meta:
            group.update(copied(rule, group, local(param).device))


@torch.inference_mode(False)  # A load could not fill an inference tensor.
def copied(rule: str, group: Group, device: Any) -> dict[str, Any]:
    return {
        name: torch.as_tensor(group.get(name, value), dtype=torch.float64, device=device).clone()
        for name, value in initial(rule, group).items()
    }


def fit(rule: str, groups: list[Group], device: Any) -> None:
    """Makes tensors on `device` of any values that are not."""
    for group in groups:
        values: list[Any] = [group.get(name) for name in initial(rule, group)]
        if all(
            torch.is_tensor(v) and (v.dtype, v.device) == (torch.float64, device) for v in values
        ):
            continue
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(f"{rule}: take one step before capturing a graph")
        check(rule, rule, group)
        group.update(copied(rule, group, device))


def as_numbers(rule: str, group: Group) -> dict[str, float]:
    """`k` counts steps."""
    names = initial(rule, group).keys() & group.keys()
    return {name: (int if name == "k" else float)(group[name]) for name in names}


def refilled(rule: str, live: Group, loaded: Group) -> dict[str, Any]:
    """The loaded values, in any live tensors, as captured graphs hold on to those."""
    return {
        name: live[name].fill_(value) if torch.is_tensor(live.get(name)) else value
        for name, value in as_numbers(rule, loaded).items()
    }
