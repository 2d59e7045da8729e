"""The keyword options that every optimizer takes."""

import inspect
import numbers
from collections.abc import Mapping
from typing import Any, Literal, TypedDict

from . import _core
from ._types import Number


class Options(TypedDict, total=False):
    max_grad_norm: Number | None
    skip_nonfinite: bool
    maximize: bool
    weight_update: Literal["master", "stochastic", "nearest"]
    state_dtype: Literal["float32", "bfloat16", "int8"] | None
    seed: int
    ema_decay: Number | None
    offload: Literal["state", "all"] | None


DEFAULTS: dict[str, Any] = {
    "max_grad_norm": None,
    "skip_nonfinite": False,
    "maximize": False,
    "weight_update": "master",
    "state_dtype": None,
    "seed": 0,
    "ema_decay": None,
    "offload": None,
}
#: These hold for all groups.
SHARED = ("max_grad_norm", "skip_nonfinite", "seed")


def gather(owner: str, arguments: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """A constructor's `locals()` as one dict, with its `**options` checked and filled in."""
    values = {k: v for k, v in arguments.items() if k not in ("self", "options")}
    for name in arguments["options"].keys() - defaults.keys():
        raise TypeError(f"{owner}() got an unexpected keyword argument {name!r}")
    return {**values, **defaults, **arguments["options"]}


def upgraded(rule: str, saved: Mapping[str, Any], first: Mapping[str, Any]) -> dict[str, Any]:
    """What takes the place of any `saved` options that release 0.1 took and that are refused now.

    `first` has the options of the first group.
    """
    # All groups then followed the first, whatever their own values.
    changes = {k: first[k] for k in _core.schemas[rule].shared_options if k in saved and k in first}
    if isinstance(limit := saved.get("max_grad_norm"), numbers.Real) and limit == 0:
        changes["max_grad_norm"] = None
    if rule == "AdamWScheduleFree" and saved.get("weight_update") == "nearest":
        changes["weight_update"] = "stochastic"
    return changes


def spell_out(cls: type, defaults: Mapping[str, Any]) -> None:
    """Makes `help` and `inspect` show the keywords behind a constructor's `**options`."""
    init = vars(cls).get("__init__")
    if init is None or not cls.__module__.startswith(__package__):
        return
    signature = inspect.signature(init)
    *named, rest = signature.parameters.values()
    more = [inspect.Parameter(k, rest.KEYWORD_ONLY, default=v) for k, v in defaults.items()]
    init.__signature__ = signature.replace(parameters=named + more)
