"""The numbers that a rule keeps for each group, such as an estimate of the step size.

They are 0-d float64 tensors in `param_groups`, which steps change in place, and plain numbers in a
state dict. A user may put a number in the place of one.
"""

import numbers
from typing import Any

import torch

from ...state.slots import Slot, as_slots
from ...state.validation import check_group_statistic, read_count
from ..distributed.dtensor import local
from .groups import Group
from .rule import Rule


def _slots(rule: Rule, group: Group) -> list[Slot]:
    return as_slots(rule.schema.group_slots(group)) if rule.schema.has_group_state else []


def initial(rule: Rule, group: Group) -> dict[str, float]:
    return {slot.name: slot.initial for slot in _slots(rule, group)}


def check(where: str, rule: Rule, group: Group) -> None:
    for slot in (slot for slot in _slots(rule, group) if slot.name in group):
        name, value = slot.name, group[slot.name]
        if not (isinstance(value, numbers.Real) or (torch.is_tensor(value) and value.ndim == 0)):
            raise TypeError(f"{where}: a group's {name} must be a number, got {value!r}")
        if slot.role == "count":
            read_count(f"{where}: a group's {name}", value)
        check_group_statistic(f"{where}: a group's {name}", slot, value)


def check_saved(where: str, rule: Rule, group: Group) -> None:
    for slot in _slots(rule, group):
        if slot.name not in group and not slot.optional:
            raise ValueError(f"{where}: a group lacks {slot.name}")
    check(where, rule, group)


def start(rule: Rule, group: Group) -> None:
    """Gives a new group its state, beside its first parameter."""
    check(rule.name, rule, group)
    group.update(initial(rule, group) | group)
    for param in group["params"][:1]:
        if not param.is_meta:
            group.update(copied(rule, group, local(param).device))


@torch.inference_mode(False)  # A load could not fill an inference tensor.
def copied(rule: Rule, group: Group, device: Any) -> dict[str, Any]:
    return {
        name: torch.as_tensor(group.get(name, value), dtype=torch.float64, device=device).clone()
        for name, value in initial(rule, group).items()
    }


def fit(rule: Rule, groups: list[Group], device: Any) -> None:
    """Makes tensors on `device` of any values that are not."""
    for group in groups if rule.schema.has_group_state else ():
        values: list[Any] = [group.get(name) for name in initial(rule, group)]
        if all(
            torch.is_tensor(v) and (v.dtype, v.device) == (torch.float64, device) for v in values
        ):
            continue
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(f"{rule.name}: take one step before capturing a graph")
        check(rule.name, rule, group)
        group.update(copied(rule, group, device))


def as_numbers(rule: Rule, group: Group) -> dict[str, float]:
    slots = (slot for slot in _slots(rule, group) if slot.name in group)
    return {s.name: (int if s.role == "count" else float)(group[s.name]) for s in slots}


def refilled(rule: Rule, live: Group, loaded: Group) -> dict[str, Any]:
    """The loaded values, in any live tensors, as captured graphs hold on to those."""
    return {
        name: live[name].fill_(value) if torch.is_tensor(live.get(name)) else value
        for name, value in as_numbers(rule, loaded).items()
    }
