"""The Adam family, with optax's arguments."""

from functools import partial
from typing import Any, Unpack

from .._types import Number
from ._arguments import Common, adam_options, transformation, with_common
from ._step import Rule, Transformation


def _make(
    rule: str, given: dict[str, Any], options: dict[str, Any] | None = None
) -> Transformation:
    options = adam_options(rule.lower(), given) | (options or {})
    return transformation(rule.lower(), given, Rule(rule, given["learning_rate"], options))


@with_common
def adam(
    learning_rate: Any,
    b1: Number = 0.9,
    b2: Number = 0.999,
    eps: Number = 1e-8,
    eps_root: Number = 0.0,
    mu_dtype: Any = None,
    *,
    nesterov: bool = False,
    **common: Unpack[Common],
) -> Transformation:
    """`optax.adam`."""
    return _make("Adam", locals())


@with_common
def adamw(
    learning_rate: Any,
    b1: Number = 0.9,
    b2: Number = 0.999,
    eps: Number = 1e-8,
    eps_root: Number = 0.0,
    mu_dtype: Any = None,
    weight_decay: Any = 1e-4,
    mask: Any = None,
    *,
    nesterov: bool = False,
    **common: Unpack[Common],
) -> Transformation:
    """`optax.adamw`."""
    return _make("AdamW", locals())


nadam = partial(adam, nesterov=True)
nadam.__doc__ = "`optax.nadam`."
nadamw = partial(adamw, nesterov=True)
nadamw.__doc__ = "`optax.nadamw`."


@with_common
def radam(
    learning_rate: Any,
    b1: Number = 0.9,
    b2: Number = 0.999,
    eps: Number = 1e-8,
    eps_root: Number = 0.0,
    threshold: Number = 5.0,
    *,
    nesterov: bool = False,
    **common: Unpack[Common],
) -> Transformation:
    """`optax.radam`."""
    return _make("RAdam", locals(), {"optax.is_on": True, "optax.threshold": threshold})


@with_common
def lamb(
    learning_rate: Any,
    b1: Number = 0.9,
    b2: Number = 0.999,
    eps: Number = 1e-6,
    eps_root: Number = 0.0,
    weight_decay: Any = 0.0,
    mask: Any = None,
    **common: Unpack[Common],
) -> Transformation:
    """`optax.lamb`."""
    return _make("LAMB", locals(), {"max_trust_ratio": None})


@with_common
def lion(
    learning_rate: Any,
    b1: Number = 0.9,
    b2: Number = 0.99,
    mu_dtype: Any = None,
    weight_decay: Any = 1e-3,
    mask: Any = None,
    **common: Unpack[Common],
) -> Transformation:
    """`optax.lion`."""
    return _make("Lion", locals())
