"""Gradient transformations from rules that are written in Python."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Unpack

from .. import rules
from .._types import Number
from ..rules._constructor import require_rule, signature_of, with_signature
from ..rules.shipped import SHIPPED
from ._arguments import Common, transformation, with_common
from ._call import Call, Operands, Shared
from ._groups import is_traced
from ._muon import use_blas
from ._sharding import Axes
from ._step import Rule, Transformation


@dataclass(frozen=True)
class _TracedCall(Call):
    has_bounded_scratch = False

    def on_shards(self, axes: Axes, shared: Shared, operands: Sequence[Operands]) -> list[Operands]:
        """A leaf that the rule needs whole has been gathered, so no sum crosses devices."""
        return self._launch(axes, shared, operands, [])


def _rule_for(rule: rules.Rule, rate: Any, options: Mapping[str, Any], **more: bool) -> Rule:
    use_blas()
    for own in rule.options:
        if own.is_static and is_traced(options.get(own.name)) and not callable(options[own.name]):
            raise TypeError(
                f"{rule.name}: {own.name} is static, so it cannot be an array. With "
                "optax.inject_hyperparams, name it in static_args"
            )
        if own.is_initial_rate and options[own.name] is None and not callable(rate):
            options = {**options, own.name: rate}
    hashable = {name: tuple(x) if isinstance(x, list) else x for name, x in options.items()}
    return Rule(rule.key, rate, hashable | {"optax.is_on": True}, _TracedCall, **more)


def from_rule(rule: rules.Rule) -> Callable[..., Transformation]:
    """The optimizer's function for one under `optimcore.rules.rule`.

    It takes `learning_rate`, then the rule's other options, and the keywords that all optimizers
    have. Its `update` needs `params`.
    """
    (lr,) = (own for own in require_rule(rule).options if own.name == "lr")
    others = [own for own in rule.options if own is not lr]

    def make(given: dict[str, Any]) -> Transformation:
        if (rate := given["learning_rate"]) is None:
            raise TypeError(f"{rule.name}: learning_rate has no default, and must be given")
        options = {own.name: given[own.name] for own in others}
        own = _rule_for(rule, rate, options, reads_weights=True)
        return transformation(rule.name, {"common": given["common"]}, own)

    signature = signature_of((), [lr._replace(name="learning_rate"), *others], "common")
    function = with_signature(rule.name, signature, make)
    function.__name__, function.__doc__ = rule.name, rule.function.__doc__
    return with_common(function)


@with_common
def adamax(
    learning_rate: Any,
    b1: Number = 0.9,
    b2: Number = 0.999,
    eps: Number = 1e-8,
    **common: Unpack[Common],
) -> Transformation:
    """`optax.adamax`."""
    options = {"betas": (b1, b2), "eps": eps}
    return transformation("adamax", locals(), _rule_for(SHIPPED["Adamax"], learning_rate, options))


@with_common
def adadelta(
    learning_rate: Any = None,
    rho: Number = 0.9,
    eps: Number = 1e-6,
    weight_decay: Any = 0.0,
    weight_decay_mask: Any = None,
    **common: Unpack[Common],
) -> Transformation:
    """`optax.adadelta`, but `learning_rate` must be given."""
    if learning_rate is None:
        raise ValueError(
            "adadelta: without a learning_rate optax's update points uphill, for a chain to "
            "negate, but ours must come last in a chain. Pass learning_rate=1.0"
        )
    options = {"rho": rho, "eps": eps, "weight_decay": weight_decay}
    rule = _rule_for(SHIPPED["Adadelta"], learning_rate, options)
    return transformation("adadelta", locals(), rule)
