"""Giving the values of one pass their registers (csrc/optim/program/instruction.h)."""

import math
from collections import defaultdict
from itertools import count
from typing import NamedTuple

from .. import _core
from ._graph import LIMITS, Graph

_OPERANDS: dict[str, int] = _core.rule_operands
FIRST_SCALAR, LAST, NOWHERE = _OPERANDS["first_scalar"], _OPERANDS["last"], _OPERANDS["nowhere"]
OPS = {name: number for number, name in enumerate(_core.rule_ops)}
#: Each operation with its two operands the other way round.
_SWAPPED = {"subtract": "subtract_from", "divide": "divide_into"}
_SWAPPED |= {"less": "greater", "less_equal": "greater_equal"}
_SWAPPED |= {second: first for first, second in _SWAPPED.items()}
_SWAPPED |= {op: op for op in ("add", "multiply", "minimum", "maximum", "equal", "not_equal")}
#: The registers that hold each reduction's running value.
_HELD = {"sum": 1, "sum_squares": 1, "max": 1, "column_max": 1, "column_sum": 2}


class Instruction(NamedTuple):
    op: int
    to: int = NOWHERE
    x: int = LAST
    y: int = 0
    z: int = 0


class Scalar(NamedTuple):
    """An operand that is the same for the whole tensor."""

    number: int


class Step(NamedTuple):
    """An instruction whose operands are still nodes."""

    op: str
    #: The node that it computes, or None for a store or a reduction.
    result: int | None
    operands: tuple[int | Scalar, ...]
    line: str
    #: Its y and z, if it is no arithmetic.
    numbers: tuple[int, ...] = ()


def _with_first(step: Step, last: int | Scalar | None) -> Step:
    """Makes the last result the first operand where that can be done, as it needs no register."""
    if last not in step.operands[1:] or step.operands[0] == last:
        return step
    if step.op in _SWAPPED:
        return step._replace(op=_SWAPPED[step.op], operands=step.operands[::-1])
    if step.op != "multiply_add":
        return step
    a, b, addend = step.operands
    if b == last:
        return step._replace(operands=(b, a, addend))
    return step._replace(op="add_product", operands=(addend, a, b))


def allocate(graph: Graph, steps: list[Step]) -> list[Instruction]:
    ordered: list[tuple[Step, bool]] = []
    #: For each value, the steps that read it from a register.
    readers: dict[int | Scalar, list[int]] = defaultdict(list)
    last: int | Scalar | None = None
    for k, given in enumerate(steps):
        step = _with_first(given, last)
        takes_last = step.operands[:1] == (last,)
        ordered.append((step, takes_last))
        for operand in step.operands[takes_last:]:
            readers[operand].append(k)
        last = step.operands[0] if step.result is None else step.result

    first_free = sum(_HELD.get(step.op, 0) for step in steps)
    scalars = sum(
        isinstance(own, Scalar) for own in {own for step in steps for own in step.operands}
    )
    available = LIMITS["registers"] - math.ceil(scalars / LIMITS["scalars_in_register"])
    next_held = 0
    registers: dict[int | Scalar, int] = {}
    code = []
    for k, (step, takes_last) in enumerate(ordered):
        operands = [
            FIRST_SCALAR + own.number if isinstance(own, Scalar) else registers.get(own, LAST)
            for own in step.operands
        ]
        operands[:1] = [LAST] if takes_last or not operands else operands[:1]
        registers = {own: register for own, register in registers.items() if readers[own][-1] > k}
        to = NOWHERE
        if step.result is not None and readers[step.result]:
            to = next(own for own in count(first_free) if own not in registers.values())
            registers[step.result] = to
        if first_free > available or NOWHERE != to >= available:
            raise graph.too_large(f"{available} values in use at once", step.line)
        held = (next_held,) if step.op in _HELD else ()
        next_held += _HELD.get(step.op, 0)
        code.append(Instruction(OPS[step.op], to, *operands, *step.numbers, *held))
    return code
