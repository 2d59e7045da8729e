"""From optax's arguments to the core's options."""

from collections.abc import Callable
from typing import Any, TypedDict, TypeVar, cast

import jax.numpy as jnp

from .._types import Number
from ..optim.options import gather, with_keywords
from ._groups import is_traced
from ._step import Chooser, Optimizer, Rule, Transformation

_Maker = TypeVar("_Maker", bound=Callable[..., Transformation])


class Common(TypedDict, total=False):
    """The keywords that every optimizer takes."""

    max_grad_norm: Number | None
    skip_nonfinite: bool
    weight_update: str
    state_dtype: Any
    seed: int | None
    ema_decay: Number | None


_DEFAULTS: dict[str, Any] = dict.fromkeys(Common.__annotations__)
_DEFAULTS |= {"skip_nonfinite": False, "weight_update": "stochastic", "state_dtype": "float32"}


def with_common(make: _Maker) -> _Maker:
    """`optax.inject_hyperparams` must find those keywords in the function's signature."""
    return cast(_Maker, with_keywords(make, _DEFAULTS))


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """`function` of a number, an array or a schedule's values."""
    return (lambda count: function(value(count))) if callable(value) else function(value)


def is_off(value: Any) -> bool:
    """Whether a momentum is None, or a constant 0."""
    return not is_traced(value) and not value


def first_moment(where: str, dtype: Any) -> dict[str, str]:
    """The option for a `mu_dtype`. The state of float64 weights is float64 whatever that says."""
    if dtype is None:
        return {}
    name = jnp.dtype(dtype).name
    if name not in ("float64", "float32", "bfloat16"):
        raise ValueError(f"{where} must be None, float32 or bfloat16, got {name}")
    return {"optax.mu_dtype": "bfloat16" if name == "bfloat16" else "float32"}


def adam_options(where: str, given: dict[str, Any]) -> dict[str, Any]:
    """From those arguments of Adam's that `given` has."""
    options = {"betas": (given["b1"], given["b2"])}
    options |= {name: given[name] for name in ("eps", "weight_decay") if name in given}
    options |= {f"optax.{name}": given[name] for name in ("eps_root", "nesterov") if name in given}
    return options | first_moment(f"{where}: mu_dtype", given.get("mu_dtype"))


def transformation(
    where: str, given: dict[str, Any], *rules: Rule, choose: Chooser | None = None
) -> Transformation:
    """`given` is the `locals()` of an optimizer's function, for the arguments that all share."""
    given = gather(where, given | {"options": given["common"]}, _DEFAULTS)
    optimizer = Optimizer(where, given, rules, choose)
    made = Transformation(optimizer.init, optimizer.update)
    made.step, made.from_optax = optimizer.step, optimizer.from_optax
    return made
