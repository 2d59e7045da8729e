"""The keyword options that every optimizer takes."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypedDict

from .._types import Number


class Options(TypedDict, total=False):
    max_grad_norm: Number | None
    skip_nonfinite: bool
    maximize: bool
    weight_update: Literal["master", "stochastic", "nearest"]
    state_dtype: Literal["float32", "bfloat16", "int8"] | None
    seed: int
    ema_decay: Number | None
    offload: Literal["state", "all"] | None
    # Only `optimcore.torch` takes the rest.
    shard_group: Any
    replica_group: Any
    foreach: bool | None
    fused: bool | None
    capturable: bool
    differentiable: bool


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


def with_keywords(init: Callable[..., Any], defaults: Mapping[str, Any]) -> Callable[..., Any]:
    """A copy of a function for which `help` and `inspect` list the keywords in `**options`."""
    signature = inspect.signature(inspect.unwrap(init))
    *named, rest = signature.parameters.values()
    more = [inspect.Parameter(k, rest.KEYWORD_ONLY, default=v) for k, v in defaults.items()]
    copy = functools.wraps(init)(lambda *arguments, **options: init(*arguments, **options))
    vars(copy)["__signature__"] = signature.replace(parameters=named + more)
    return copy
