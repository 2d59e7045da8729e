"""A rule's options, from its function's signature."""

import inspect
from collections.abc import Callable, Collection
from typing import Annotated, Any, NamedTuple, TypeAlias, get_origin

from ._graph import LIMITS

# Annotate an option with one of these to have other values refused. They hold for each number of
# a tuple too. Inside the rule such an option is traced, so to a type checker it is anything.
NonNegative: TypeAlias = Annotated[Any, "non_negative"]
Positive: TypeAlias = Annotated[Any, "positive"]
#: From 0 to 1.
Fraction: TypeAlias = Annotated[Any, "fraction"]
#: From 0 to below 1.
Decay: TypeAlias = Annotated[Any, "decay"]
#: If it is None, it takes the `lr` that the optimizer is made with.
InitialRate: TypeAlias = Annotated[Any, "non_negative", "initial_rate"]

#: The names that the front ends have their own use for.
_TAKEN = {
    *("params", "learning_rate", "max_grad_norm", "skip_nonfinite", "maximize", "weight_update"),
    *("state_dtype", "seed", "ema_decay", "offload", "shard_group", "replica_group", "foreach"),
    *("fused", "capturable", "differentiable", "min_8bit_size", "initial_lr", "self", "options"),
}


class Option(NamedTuple):
    name: str
    #: `inspect.Parameter.empty` if it must be given.
    default: Any
    #: The core's name for its valid values.
    range: str
    #: Even if it is a number.
    is_static: bool
    is_initial_rate: bool

    @property
    def is_required(self) -> bool:
        return self.default is inspect.Parameter.empty


def options_of(where: str, function: Callable[..., Any], static: Collection[str]) -> list[Option]:
    """All its parameters after `p, g, s, t`, with `lr` among them."""
    parameters = list(inspect.signature(function).parameters.values())
    kinds, given = [own.kind for own in parameters], parameters[4:]
    Kind = inspect.Parameter
    has_four = len(kinds) >= 4 and kinds[3] <= Kind.POSITIONAL_OR_KEYWORD
    if not has_four or {*kinds[4:]} - {Kind.POSITIONAL_OR_KEYWORD, Kind.KEYWORD_ONLY}:
        raise TypeError(f"{where}: a rule takes (p, g, s, t), and then its options by name")
    names = [own.name for own in given]
    if "lr" not in names:
        raise TypeError(f"{where}: a rule must have the option lr")
    if len(names) - 1 > LIMITS["options"]:
        raise ValueError(f"{where}: the limit is {LIMITS['options']} options beside lr")
    for name in _TAKEN.intersection(names):
        raise ValueError(f"{where}: every optimizer has {name} already, so rename that option")
    for name in set(static) - (set(names) - {"lr"}):
        raise ValueError(f"{where}: static must name its options other than lr, got {name!r}")
    return [_option(own, own.name in static) for own in given]


def _option(parameter: inspect.Parameter, is_static: bool) -> Option:
    hint = parameter.annotation
    if isinstance(hint, str):  # Under `from __future__ import annotations`.
        hint = globals().get(hint.rpartition(".")[2])
    marks = hint.__metadata__ if get_origin(hint) is Annotated else ()
    valid = marks[0] if marks and isinstance(marks[0], str) else ""
    is_static = is_static or isinstance(parameter.default, bool)
    return Option(parameter.name, parameter.default, valid, is_static, "initial_rate" in marks)
