"""Parameter groups: finding a parameter in them, and tidying a new one."""

import warnings
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ..._types import Array

Group = dict[str, Any]


class Member(NamedTuple):
    """A parameter, with its own position among all and its group's."""

    position: int
    group: int
    param: Array
    #: What it is to be stepped by. `members_of` leaves it out.
    grad: Array | None = None


def measures(groups: list[Group]) -> bool:
    """Whether a step needs the norm of the gradients."""
    return bool(groups[0]["max_grad_norm"] is not None or groups[0]["skip_nonfinite"])


def members_of(groups: list[Group]) -> list[Member]:
    rows = [(g, param, None) for g, group in enumerate(groups) for param in group["params"]]
    # A named tuple's own constructor is three times as slow, which shows in backward.
    return [tuple.__new__(Member, (i, *row)) for i, row in enumerate(rows)]


def path_of(groups: list[Group], position: int) -> str:
    """What follows `params` in a message about that parameter: its name, or else its position."""
    index = position
    for group in groups:
        if index < len(group["params"]):
            names = group.get("param_names", ())
            return f"[{names[index]!r}]" if index < len(names) else f"[{position}]"
        index -= len(group["params"])
    return f"[{position}]"


def _plain(value: Any) -> Any:
    if value is None or type(value) in (float, int, bool, str):
        return value
    if isinstance(value, np.generic):
        return value.item()
    if torch.is_tensor(value) and value.ndim > 0 and value.numel() == 1:
        return value.view(())
    is_array = isinstance(value, np.ndarray) and value.ndim > 0
    if is_array or (isinstance(value, Sequence) and not isinstance(value, str)):
        return (list if type(value) is list else tuple)(map(_plain, value))
    return value


def tidy(rule: str, group: Group, hyperparameters: Collection[str]) -> None:
    """Drops repeated parameters, and leaves only values that `weights_only=True` loads."""
    for name in hyperparameters:
        group[name] = _plain(group[name])
    firsts = sorted({id(p): i for i, p in reversed(list(enumerate(group["params"])))}.values())
    if len(firsts) < len(group["params"]):
        warnings.warn(f"{rule}: duplicate parameters are stepped and counted once", stacklevel=3)
        for key in group.keys() & {"params", "param_names"}:
            group[key] = [group[key][i] for i in firsts]
