"""Turning a trace into a program for the core's interpreter."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from ._graph import LIMITS, Domain, Graph
from ._registers import FIRST_SCALAR, LAST, OPS, Instruction, Scalar, Step, allocate
from ._schedule import BREAKS, schedule

_LOADS_OF_ELEMENTS = {
    Domain.ROWS: "load_by_row",
    Domain.COLUMNS: "load_by_column",
    Domain.MATRICES: "load_by_matrix",
}


@dataclass
class Program:
    """As csrc/optim/program/program.h has it."""

    #: The domain of each. The first are the smaller states.
    arrays: list[Domain]
    knows_shape: bool
    stages: list[tuple[Domain, list[Instruction]]] = field(default_factory=list)
    constants: list[float] = field(default_factory=list)
    iterations: list[dict[str, Any]] = field(default_factory=list)


class _Compiler:
    def __init__(self, graph: Graph, outputs: Collection[int], states: Sequence[Domain]) -> None:
        self._graph = graph
        self._nodes, self._stages = schedule(graph.nodes, outputs)
        unused = [Domain.SCALAR] * (LIMITS["statistics"] - len(states))
        self._program = Program([*states, *unused], graph.knows_shape)
        # By node: its number among the scalars, among the totals, and its array.
        self._scalars: dict[int, int] = {}
        self._totals: dict[int, int] = {}
        self._arrays: dict[int, int] = {
            k: own.argument[0] for k, own in self._nodes.items() if own.op == "load"
        }
        #: The longest chain of operations that leads to each.
        self._depths: dict[int, int] = {}
        for number, node in self._nodes.items():
            inputs = (own for own in node.inputs if self._nodes[own].domain == node.domain)
            self._depths[number] = 1 + max(map(self._depths.__getitem__, inputs), default=0)

    def run(self) -> Program:
        stages = self._program.stages
        for (_, domain), results in self._stages.items():
            if domain == Domain.SCALAR:
                stages.append((domain, list(map(self._scalar, results))))
                continue
            stages.append((domain, self._pass(domain, results)))
            for number in (k for k in results if self._nodes[k].op == "orthogonalize"):
                which = len(self._program.iterations)
                self._program.iterations.append(self._nodes[number].argument)
                iterate = Instruction(OPS["orthogonalize"], y=self._arrays[number], z=which)
                stages.append((domain, [iterate]))
        return self._program

    def _scalar(self, number: int) -> Instruction:
        node = self._nodes[number]
        self._scalars[number] = len(self._scalars)
        if node.op in BREAKS:
            return Instruction(OPS["total"], y=self._totals[number])
        numbers = node.argument if isinstance(node.argument, tuple) else (node.argument or 0,)
        if node.op == "constant":
            numbers = (len(self._program.constants),)
            self._program.constants.append(node.argument)
        operands = [FIRST_SCALAR + self._scalars[own] for own in node.inputs] or [LAST]
        return Instruction(OPS[node.op], 0, *[*operands, *numbers][:3])

    def _pass(self, domain: Domain, results: list[int]) -> list[Instruction]:
        steps: list[Step] = []
        done: set[int] = set()
        # Stores come after the values that need no other, and the weight moves last.
        results = sorted(results, key=lambda k: (self._nodes[k].op == "finish", self._depths[k]))
        sources = [self._nodes[k].inputs[0] if self._is_sink(k) else k for k in results]
        needed = set(self._in_order(sources, domain, set()))
        for number, source in zip(results, sources, strict=True):
            # A state's old value is read before its new one is written.
            node = self._nodes[number]
            load = (node.op.replace("store", "load"), domain, (), node.argument)
            old = [k for k in needed if self._nodes[k] == load and k != number]
            steps += (self._step(k, domain) for k in self._in_order([*old, source], domain, done))
            steps += self._sink(number, source, domain)
        for most, what, counted in (
            (LIMITS["instructions"], "instructions", steps),
            (LIMITS["reductions"], "reductions", [s for s in steps if s.op.endswith(BREAKS)]),
        ):
            if len(counted) > most:
                raise self._graph.too_large(f"{most} {what} in one pass", counted[most].line)
        return allocate(self._graph, steps)

    def _is_sink(self, number: int) -> bool:
        return self._nodes[number].op in (*BREAKS, "store", "store_moment", "finish")

    def _is_loaded(self, number: int, domain: Domain) -> bool:
        node = self._nodes[number]
        return node.domain != domain or node.op in (*BREAKS, "load")

    def _in_order(self, roots: list[int], domain: Domain, done: set[int]) -> Iterator[int]:
        """What a pass computes for these, depth first. Long chains go first, to spare registers."""
        stack = [(root, False) for root in reversed(roots)]
        while stack:
            number, is_ready = stack.pop()
            if number in done or self._nodes[number].domain == Domain.SCALAR:
                continue
            if is_ready or self._is_loaded(number, domain):
                done.add(number)
                yield number
                continue
            inputs = sorted(self._nodes[number].inputs, key=self._depths.__getitem__)
            stack += [(number, True), *((own, False) for own in inputs)]

    def _operand(self, number: int) -> int | Scalar:
        is_scalar = self._nodes[number].domain == Domain.SCALAR
        return Scalar(self._scalars[number]) if is_scalar else number

    def _step(self, number: int, domain: Domain) -> Step:
        node, line = self._nodes[number], self._graph.lines[number]
        if not self._is_loaded(number, domain):
            return Step(
                node.op, number, tuple(map(self._operand, node.inputs)), line, node.argument or ()
            )
        op = "load"
        if node.domain != domain:
            # To a pass over rows or columns, each matrix of the weight is a row.
            op = _LOADS_OF_ELEMENTS[node.domain] if domain == Domain.ELEMENTS else "load_by_row"
        return Step(op, number, (), line, (self._arrays[number],))

    def _sink(self, number: int, source: int, domain: Domain) -> Iterator[Step]:
        """What leaves a result in memory."""
        node, line, operand = self._nodes[number], self._graph.lines[number], self._operand(source)
        if isinstance(operand, Scalar):  # It is spread over the lanes, as a value of its own.
            yield Step("copy", -number, (operand,), line)
            operand = -number
        op, numbers = node.op, node.argument or ()
        if op in BREAKS and node.domain == Domain.SCALAR:
            numbers = (self._totals.setdefault(number, len(self._totals)),)
        elif op in ("sum", "max"):
            op = f"column_{op}" if node.domain == Domain.COLUMNS else f"row_{op}"
            numbers = (self._new_array(number),)
        elif op not in ("store", "store_moment", "finish"):
            op, numbers = "store", (self._new_array(number),)
        yield Step(op, None, (operand,), line, numbers)

    def _new_array(self, number: int) -> int:
        arrays = self._program.arrays
        if len(arrays) == LIMITS["arrays"]:
            limit = (
                f"{LIMITS['arrays'] - LIMITS['statistics']} values that one stage leaves another"
            )
            raise self._graph.too_large(limit, self._graph.lines[number])
        self._arrays[number] = len(arrays)
        arrays.append(self._nodes[number].domain)
        return self._arrays[number]


def compiled(graph: Graph, outputs: Collection[int], states: Sequence[Domain]) -> Program:
    """`outputs` are the stores and the step, and `states` the domains of the smaller states."""
    return _Compiler(graph, outputs, states).run()
