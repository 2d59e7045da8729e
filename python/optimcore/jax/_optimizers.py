"""SGD, LARS, RMSprop and Adagrad, with optax's arguments."""

from typing import Any, Unpack

from .._types import Number
from ._arguments import Common, first_moment, is_off, transformation, with_common
from ._step import Rule, Transformation


def _momentum(momentum: Any, nesterov: bool, nesterov_name: str = "nesterov") -> dict[str, Any]:
    return {"momentum": 0} if is_off(momentum) else {"momentum": momentum, nesterov_name: nesterov}


@with_common
def sgd(
    learning_rate: Any,
    momentum: Number | None = None,
    nesterov: bool = False,
    accumulator_dtype: Any = None,
    **common: Unpack[Common],
) -> Transformation:
    """`optax.sgd`."""
    options = _momentum(momentum, nesterov)
    options |= first_moment("sgd: accumulator_dtype", accumulator_dtype)
    return transformation("sgd", locals(), Rule("SGD", learning_rate, options))


@with_common
def lars(
    learning_rate: Any,
    weight_decay: Any = 0.0,
    weight_decay_mask: Any = True,
    trust_coefficient: Number = 1e-3,
    eps: Number = 0.0,
    trust_ratio_mask: Any = True,
    momentum: Number = 0.9,
    nesterov: bool = False,
    **common: Unpack[Common],
) -> Transformation:
    """`optax.lars`."""
    options = _momentum(momentum, nesterov) | {
        "weight_decay": weight_decay,
        "trust_coefficient": trust_coefficient,
        "eps": eps,
        "variant": "optax",
    }
    return transformation("lars", locals(), Rule("LARS", learning_rate, options))


@with_common
def rmsprop(
    learning_rate: Any,
    decay: Number = 0.9,
    eps: Number = 1e-8,
    initial_scale: Number = 0.0,
    eps_in_sqrt: bool = True,
    centered: bool = False,
    momentum: Number | None = None,
    nesterov: bool = False,
    bias_correction: bool = False,
    **common: Unpack[Common],
) -> Transformation:
    """`optax.rmsprop`."""
    options = _momentum(momentum, nesterov, "optax.nesterov") | {
        "alpha": decay,
        "eps": 0 if eps_in_sqrt else eps,
        "centered": centered,
        "optax.is_on": True,
        "optax.eps_root": eps if eps_in_sqrt else 0,
        "optax.initial_scale": initial_scale,
        "optax.bias_correction": bias_correction,
    }
    return transformation("rmsprop", locals(), Rule("RMSprop", learning_rate, options))


@with_common
def adagrad(
    learning_rate: Any,
    initial_accumulator_value: Number = 0.1,
    eps: Number = 1e-7,
    **common: Unpack[Common],
) -> Transformation:
    """`optax.adagrad`."""
    options = {
        "initial_accumulator_value": initial_accumulator_value,
        "eps": 0,
        "optax.is_on": True,
        "optax.eps_root": eps,
    }
    return transformation("adagrad", locals(), Rule("Adagrad", learning_rate, options))
