"""The functions that a rule may call. The element-wise ones also take plain numbers."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .. import _core
from ._graph import Domain, Node
from ._value import Operand, Value, apply


def _elementwise(op: str, plain: Callable[..., Any], *operands: Any) -> Any:
    if any(isinstance(x, Value) for x in operands):
        return apply(op, *operands)
    return float(plain(*operands))


def sqrt(x: Operand) -> Any:
    return _elementwise("sqrt", np.sqrt, x)


def rsqrt(x: Operand) -> Any:
    """1 / sqrt(x)"""
    return _elementwise("rsqrt", lambda own: 1 / np.sqrt(own), x)


def abs(x: Operand) -> Any:
    return _elementwise("abs", np.abs, x)


def sign(x: Operand) -> Any:
    """-1, 0 or 1."""
    return _elementwise("sign", np.sign, x)


def exp(x: Operand) -> Any:
    return _elementwise("exp", np.exp, x)


def log(x: Operand) -> Any:
    return _elementwise("log", np.log, x)


def tanh(x: Operand) -> Any:
    return _elementwise("tanh", np.tanh, x)


def atan2(y: Operand, x: Operand) -> Any:
    return _elementwise("atan2", np.arctan2, y, x)


def minimum(a: Operand, b: Operand) -> Any:
    """NaN if either is."""
    return _elementwise("minimum", np.minimum, a, b)


def maximum(a: Operand, b: Operand) -> Any:
    """NaN if either is."""
    return _elementwise("maximum", np.maximum, a, b)


def clip(x: Operand, low: "Operand | None" = None, high: "Operand | None" = None) -> Any:
    """Limits `x` to the range from `low` to `high`, either of which may be left out."""
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


def where(condition: Operand, a: Operand, b: Operand) -> Any:
    """`a` where the condition holds, and `b` elsewhere, whatever the other one is there."""
    if not isinstance(condition, Value):
        return a if condition else b
    is_mask = all(getattr(x, "is_mask", isinstance(x, bool)) for x in (a, b))
    is_plain = not isinstance(a, Value) and not isinstance(b, Value)
    if condition.is_mask and is_plain and (a, b) == (1, 0):
        return Value(condition.graph, condition.graph.nodes[condition.number], is_mask)
    return apply("where", condition, a, b, is_mask=is_mask)


def _traced(name: str, x: Any) -> Value:
    if not isinstance(x, Value):
        raise TypeError(f"{name} takes a traced value, got {x!r}")
    return x


def _reduced(x: Value, axis: int | None) -> Domain:
    """The domain that is left of `x` without that axis."""
    ndim = x.ndim
    if axis is None:
        return Domain.SCALAR
    if isinstance(axis, Value) or axis not in (-1, -2):
        hint = ". For the larger of two values, use maximum" * isinstance(axis, Value | float)
        raise ValueError(x.graph.message(f"axis must be None, -1 or -2, got {axis!r}{hint}"))
    if ndim < -axis:
        problem = f"a weight of rank {ndim} has no axis {axis}: branch on p.ndim"
        raise ValueError(x.graph.message(problem))
    left = [own for own in x.domain.axes(ndim) if own != ndim + axis]
    return next(domain for domain in Domain if domain.axes(ndim) == left)


def _reduce(op: str, x: Value, axis: int | None) -> Value:
    domain = _reduced(x, axis)
    if domain == x.domain:
        return Value(x.graph, x.graph.nodes[x.number])
    return Value(x.graph, Node(op, domain, (x.number,)))


def _count(x: Value, axis: int | None) -> Value:
    return x.size if axis is None else x.shape[axis]


def sum(x: Value, axis: int | None = None) -> Value:
    """Over all axes, or along -1 or -2. Reductions keep their axes, and span shards."""
    return _reduce("sum", _traced("sum", x), axis)


def max(x: Value, axis: int | None = None) -> Value:
    """The largest element. For the larger of two values, use `maximum`."""
    return _reduce("max", _traced("max", x), axis)


def mean(x: Value, axis: int | None = None) -> Value:
    return sum(_traced("mean", x), axis) / _count(x, axis)


def _squares(x: Value, axis: int | None) -> Value:
    if _reduced(x, axis) == Domain.SCALAR != x.domain:
        return _reduce("sum_squares", x, axis)  # It neither overflows nor underflows.
    return sum(x * x, axis)


def norm(x: Value, axis: int | None = None) -> Value:
    """The L2 norm."""
    return apply("sqrt", _squares(_traced("norm", x), axis))


def rms(x: Value, axis: int | None = None) -> Value:
    """The root mean square."""
    return apply("sqrt", _squares(_traced("rms", x), axis) / _count(x, axis))


def _has_traced(value: Any) -> bool:
    return (
        any(map(_has_traced, value))
        if isinstance(value, tuple | list)
        else isinstance(value, Value)
    )


def orthogonalize(
    x: Value,
    ns_steps: int = 5,
    ns_coefficients: Any = (3.4445, -4.775, 2.0315),
    eps: float = 1e-7,
    batch_axes: int | None = None,
) -> Value:
    """`optimcore.orthogonalize`. Options that are passed on to it must be static."""
    graph = _traced("orthogonalize", x).graph
    given = dict(ns_steps=ns_steps, ns_coefficients=ns_coefficients, eps=eps, batch_axes=batch_axes)
    for name in (name for name, value in given.items() if _has_traced(value)):
        problem = f"orthogonalize needs a plain {name}: name that option in rule(static=(...))"
        raise TypeError(graph.message(problem))
    try:
        _core.schemas["Muon"].pack(given)
    except (TypeError, ValueError) as error:
        raise type(error)(graph.message(str(error).replace("Muon", "orthogonalize", 1))) from None
    if x.domain != Domain.ELEMENTS or x.ndim < 2 + (batch_axes or 0):
        problem = f"orthogonalize takes matrices of the weight's shape, whose rank is {x.ndim} here"
        raise ValueError(graph.message(f"{problem}: branch on p.ndim"))
    return Value(graph, Node("orthogonalize", Domain.ELEMENTS, (x.number,), given))
