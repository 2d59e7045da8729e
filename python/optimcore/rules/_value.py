"""Traced values, and Python's operators on them."""

import functools
import math
import numbers
from collections.abc import Callable
from typing import Any, NoReturn, TypeAlias

import numpy as np

from ._graph import Domain, Graph, Node, user_line

Operand: TypeAlias = "Value | float"
_Operator = Callable[["Value", Operand], "Value"]


def lift(graph: Graph, x: Any) -> "Value":
    """`x` as a value of this trace."""
    if isinstance(x, Value):
        if x.graph is not graph:
            raise ValueError(graph.message("this value is from another trace: keep it in a State"))
        return x
    if not isinstance(x, numbers.Real | np.bool_):
        raise TypeError(graph.message(f"expected a traced value or a number, got {x!r}"))
    node = Node("constant", Domain.SCALAR, argument=float(x))
    return Value(graph, node, is_mask=isinstance(x, bool | np.bool_))


def apply(op: str, *operands: Any, is_mask: bool = False) -> "Value":
    """An element-wise operation, at least one of whose operands is traced."""
    graph = next(x.graph for x in operands if isinstance(x, Value))
    values = [lift(graph, x) for x in operands]
    domain = functools.reduce(Domain.broadcast, (x.domain for x in values))
    result = Value(graph, Node(op, domain, tuple(x.number for x in values)), is_mask)
    result.is_from_options = all(x.is_from_options for x in values)
    return result


def _logical(op: str, *operands: Operand) -> "Value":
    graph = next(x.graph for x in operands if isinstance(x, Value))
    if not all(lift(graph, x).is_mask for x in operands):
        raise TypeError(graph.message("&, | and ~ take the results of comparisons, in brackets"))
    return apply(op, *operands, is_mask=True)


def _divide(a: Operand, b: Operand) -> "Value":
    """A tensor is multiplied by the reciprocal of a number that the options give, which is faster.
    That of a number which the tensors give could overflow."""
    if isinstance(a, Value) and a.domain != Domain.SCALAR:
        divisor = lift(a.graph, b)
        if divisor.is_from_options:
            return a * apply("divide", 1, divisor)
    return apply("divide", a, b)


def _floor_divide(a: Operand, b: Operand) -> "Value":
    return apply("floor", apply("divide", a, b))


def _power(x: Any, y: Operand) -> "Value":
    if isinstance(x, Value) and not isinstance(y, Value):
        if y in (1, 2, 3, 4):
            return x * x * (x * x) if y == 4 else math.prod([x] * (int(y) - 1), start=x)
        if y in (0.5, -0.5):
            return apply("sqrt" if y > 0 else "rsqrt", x)
        if y in (-1, -2):
            return 1 / _power(x, -y)
    return apply("power", x, y)


def _both_ways(compute: Callable[[Any, Any], "Value"]) -> tuple[_Operator, _Operator]:
    return (lambda self, other: compute(self, other)), (lambda self, other: compute(other, self))


def _in_place(compute: _Operator) -> _Operator:
    """`x += y` makes a new value, as it does for a number. The old one notes the line."""

    def operator(self: "Value", other: Operand) -> "Value":
        self.updated_at = user_line()
        return compute(self, other)

    return operator


def _comparison(op: str) -> Any:
    return lambda self, other: apply(op, self, other, is_mask=True)


class Value:
    """A tensor or a number whose value is not known while the rule is traced."""

    __array_ufunc__ = None  # numpy's scalars then leave the arithmetic to us.

    def __init__(self, graph: Graph, node: Node, is_mask: bool = False) -> None:
        self.graph, self.domain, self.is_mask = graph, node.domain, is_mask
        self.number = graph.add(node)
        #: Whether it depends only on options, constants, the count of steps and the shape.
        self.is_from_options = node.op in ("option", "lr", "constant", "count", "length")
        #: The line that applied an operator such as `+=` to it, if any did.
        self.updated_at: str | None = None

    @property
    def ndim(self) -> int:
        """The weight's rank, as a plain number. Reductions keep their axes."""
        self.graph.knows_shape = True
        return self.graph.ndim

    @property
    def shape(self) -> tuple["Value", ...]:
        """Over all shards, as traced numbers."""
        own = self.domain.axes(self.ndim)
        lengths = (Node("length", Domain.SCALAR, argument=axis) for axis in range(self.ndim))
        return tuple(
            Value(self.graph, node) if node.argument in own else lift(self.graph, 1)
            for node in lengths
        )

    @property
    def size(self) -> "Value":
        shape = self.shape
        lengths = [shape[axis] for axis in self.domain.axes(self.ndim)] or [lift(self.graph, 1)]
        return math.prod(lengths[1:], start=lengths[0])

    __add__, __radd__ = _both_ways(functools.partial(apply, "add"))
    __sub__, __rsub__ = _both_ways(functools.partial(apply, "subtract"))
    __mul__, __rmul__ = _both_ways(functools.partial(apply, "multiply"))
    __truediv__, __rtruediv__ = _both_ways(_divide)
    __floordiv__, __rfloordiv__ = _both_ways(_floor_divide)
    __mod__, __rmod__ = _both_ways(lambda a, b: a - b * _floor_divide(a, b))
    __pow__, __rpow__ = _both_ways(_power)
    __and__, __rand__ = _both_ways(functools.partial(_logical, "minimum"))
    __or__, __ror__ = _both_ways(functools.partial(_logical, "maximum"))
    __xor__, __rxor__ = _both_ways(functools.partial(_logical, "not_equal"))
    __iadd__, __isub__, __imul__ = _in_place(__add__), _in_place(__sub__), _in_place(__mul__)
    __itruediv__, __ifloordiv__ = _in_place(__truediv__), _in_place(__floordiv__)
    __imod__, __ipow__ = _in_place(__mod__), _in_place(__pow__)
    __iand__, __ior__, __ixor__ = _in_place(__and__), _in_place(__or__), _in_place(__xor__)
    __lt__, __le__ = _comparison("less"), _comparison("less_equal")
    __gt__, __ge__ = _comparison("greater"), _comparison("greater_equal")
    __eq__, __ne__ = _comparison("equal"), _comparison("not_equal")
    __hash__ = object.__hash__

    def __neg__(self) -> "Value":
        return apply("multiply", self, -1)

    def __pos__(self) -> "Value":
        return self

    def __abs__(self) -> "Value":
        return apply("abs", self)

    def __invert__(self) -> "Value":
        return _logical("equal", self, False)

    def require_not_updated(self, name: str, cure: str) -> None:
        """For the weight and the state, which `+=` would change in torch or numpy, but not here."""
        if self.updated_at is not None:
            problem = f"an operator such as += on a local name does not change {name}: {cure}"
            raise TypeError(self.graph.message(problem, self.updated_at))

    def _refuse(self, problem: str) -> NoReturn:
        static = "To use an option's value while tracing, name it in rule(static=(...))"
        raise TypeError(self.graph.message(f"{problem}. {static}"))

    def __bool__(self) -> NoReturn:
        self._refuse(
            "`if`, `and`, `or`, `min` and `max` cannot look at a traced number. Use "
            "where(condition, a, b), &, |, minimum or maximum from optimcore.rules"
        )

    def __float__(self) -> NoReturn:
        self._refuse("a traced number has no value yet. Use optimcore.rules' functions, not math's")

    __int__ = __index__ = __float__

    def __getitem__(self, _: Any) -> NoReturn:
        self._refuse("a traced value cannot be indexed or unpacked")

    def __repr__(self) -> str:
        return f"<traced {self.domain.name.lower()}>"
