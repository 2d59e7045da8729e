"""What tracing a rule records: a list of operations, each of which follows its inputs."""

import inspect
from collections import Counter
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

from .. import _core

LIMITS: dict[str, int] = _core.rule_limits
#: On tensors. It leaves a pass room for its loads and stores.
MOST_OPERATIONS = 400


class Domain(IntEnum):
    """What a value has one number for. A weight is a stack of matrices over its last two axes."""

    SCALAR = 0
    MATRICES = 1
    ROWS = 2
    COLUMNS = 3
    ELEMENTS = 4

    def broadcast(self, other: "Domain") -> "Domain":
        is_crossed = {self, other} == {Domain.ROWS, Domain.COLUMNS}
        return Domain.ELEMENTS if is_crossed else max(self, other)

    def axes(self, ndim: int) -> list[int]:
        """The weight's axes that such a value has. Along the others its length is 1."""
        lacks = [range(ndim), (ndim - 2, ndim - 1), (ndim - 1,), (ndim - 2,), ()][self]
        return [axis for axis in range(ndim) if axis not in lacks]


class Node(NamedTuple):
    op: str
    domain: Domain
    #: The numbers of earlier nodes.
    inputs: tuple[int, ...] = ()
    #: Such as a constant's value, or a state's number.
    argument: Any = None


def user_line() -> str:
    """The line of the rule that is being traced."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith(f"{__package__}._"):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""


@dataclass
class Graph:
    rule: str
    ndim: int
    nodes: list[Node] = field(default_factory=list)
    #: For each node, the line that first made it.
    lines: list[str] = field(default_factory=list)
    #: Whether the rule has looked at a shape, or at `ndim`.
    knows_shape: bool = False
    _numbers: dict[Any, int] = field(default_factory=dict)
    _counts: Counter[bool] = field(default_factory=Counter)

    def add(self, node: Node, line: str | None = None) -> int:
        """Returns its number. An operation that is repeated is recorded once."""
        key = (*node[:3], repr(node.argument))  # As -0.0 equals 0.0, and NaN nothing.
        if key not in self._numbers:
            on_tensors = node.domain != Domain.SCALAR
            most = MOST_OPERATIONS if on_tensors else LIMITS["scalars"] - LIMITS["statistics"]
            self._counts[on_tensors] += 1
            if self._counts[on_tensors] > most:
                kind = "tensors" if on_tensors else "single numbers"
                raise self.too_large(f"{most} operations on {kind}", line)
            self._numbers[key] = len(self.nodes)
            self.nodes.append(node)
            self.lines.append(line or user_line())
        return self._numbers[key]

    def message(self, problem: str, line: str | None = None) -> str:
        return f"{self.rule}, at {line or user_line()}: {problem}"

    def too_large(self, limit: str, line: str | None) -> ValueError:
        return ValueError(self.message(f"the rule is too large: the limit is {limit}", line))
