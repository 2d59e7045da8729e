"""Write an optimizer's formula in Python, and have it run fused. docs/rules.md teaches it."""

from ._operations import (
    abs,
    atan2,
    clip,
    exp,
    log,
    max,
    maximum,
    mean,
    minimum,
    norm,
    orthogonalize,
    rms,
    rsqrt,
    sign,
    sqrt,
    sum,
    tanh,
    where,
)
from ._options import Decay, Fraction, InitialRate, NonNegative, Positive
from ._rule import Rule, rule
from ._states import State, States
from ._value import Value

__all__ = [
    "Decay",
    "Fraction",
    "InitialRate",
    "NonNegative",
    "Positive",
    "Rule",
    "State",
    "States",
    "Value",
    "abs",
    "atan2",
    "clip",
    "exp",
    "log",
    "max",
    "maximum",
    "mean",
    "minimum",
    "norm",
    "orthogonalize",
    "rms",
    "rsqrt",
    "rule",
    "sign",
    "sqrt",
    "sum",
    "tanh",
    "where",
]
