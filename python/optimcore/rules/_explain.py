"""A program's passes and the memory that they move, in words."""

import math
from collections.abc import Sequence

from ._compiler import Program
from ._graph import Domain
from ._registers import OPS, Instruction

_NAMES = list(OPS)
_REDUCTIONS = {
    "sum": "the tensor",
    "sum_squares": "the tensor",
    "max": "the tensor",
    "row_sum": "rows",
    "row_max": "rows",
    "column_sum": "columns",
    "column_max": "columns",
}


def _pass(code: list[Instruction], moments: Sequence[str]) -> tuple[str, int]:
    """What it does, and how many values of the weight's size it moves."""
    reads: dict[str, None] = {}
    reduces: dict[str, None] = {}
    writes, operations = [], 0
    for i in code:
        op = _NAMES[i.op]
        operations += i.op <= OPS["where"]
        if op in ("weight", "finish", "gradient"):
            reads["g" if op == "gradient" else "p"] = None
        if op in ("load", "load_moment"):
            reads[moments[i.y] if op == "load_moment" else f"scratch {i.y}"] = None
        if op in ("store", "store_moment", "finish"):
            writes.append({"finish": "p", "store": f"scratch {i.y}"}.get(op) or moments[i.y])
        if op in _REDUCTIONS:
            reduces[_REDUCTIONS[op]] = None
    parts = {"reads": reads, "reduces over": reduces, "writes": writes}
    words = [f"{verb} {', '.join(names)}" for verb, names in parts.items() if names]
    return f"{'; '.join(words)} ({operations} operations)", len(reads) + len(writes)


def explained(name: str, program: Program, shape: Sequence[int], moments: Sequence[str]) -> str:
    lines, passes, moved = [], 0, 0
    for domain, code in program.stages:
        if code[0].op == OPS["orthogonalize"]:
            lines.append(f"  orthogonalize scratch {code[0].y}, whose bytes are not counted")
        elif domain == Domain.ELEMENTS:
            text, values = _pass(code, moments)
            passes, moved = passes + 1, moved + 4 * values
            lines.append(f"  pass {passes}: {text}")
    heading = f"{name} on {tuple(shape)}: {passes} pass{'es' * (passes > 1)}"
    total = f"  {moved} bytes an element in float32, {moved * math.prod(shape):,} bytes in all"
    return "\n".join([heading, *lines, total])
