"""Dividing a trace into stages, as csrc/optim/program/program.h describes them.

A reduction over the elements ends a pass over the weights, so what needs its result waits for the
next pass. That computes again whatever else it needs. Between two passes, stages over the smaller
domains prepare what the next one broadcasts.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

from ._graph import Domain, Node

#: Their results come from memory, in a later stage than their inputs.
BREAKS = ("sum", "sum_squares", "max", "orthogonalize")
_AFTER_ALL = 10**6


class Time(NamedTuple):
    #: Over the weights, before this.
    passes: int
    #: Of reductions over smaller domains, since the last of those.
    rounds: int


class StageKey(NamedTuple):
    """Stages run in the order of their keys."""

    time: Time
    domain: Domain


class Schedule(NamedTuple):
    nodes: dict[int, Node]
    #: For each stage, the nodes whose results it must leave in memory.
    stages: dict[StageKey, list[int]]


def reachable(nodes: dict[int, Node], roots: Iterable[int]) -> set[int]:
    found = set(roots)
    for number in reversed(nodes):
        if number in found:
            found.update(nodes[number].inputs)
    return found


def _fused(nodes: dict[int, Node]) -> dict[int, Node]:
    """Joins a product and the one sum that uses it. All passes then round it alike."""
    uses = Counter(own for node in nodes.values() for own in node.inputs)
    fused = dict(nodes)
    for number, node in nodes.items():
        if node.op != "add" or node.domain == Domain.SCALAR:
            continue
        for product, other in (node.inputs, node.inputs[::-1]):
            if nodes[product][:2] == ("multiply", node.domain) and uses[product] == 1:
                fused[number] = Node(
                    "multiply_add", node.domain, (*fused.pop(product).inputs, other)
                )
                break
    return fused


def _key(time: Time, domain: Domain) -> StageKey:
    return StageKey(Time(time.passes, _AFTER_ALL) if domain == Domain.ELEMENTS else time, domain)


def _times(nodes: dict[int, Node], late: Collection[int], last_pass: int) -> dict[int, Time]:
    """When each node is known. The `late` reductions are taken in the last pass."""
    times: dict[int, Time] = {}
    for number, node in nodes.items():
        time = max((times[own] for own in node.inputs), default=Time(0, 0))
        if number in late:
            time = Time(max(time.passes, last_pass) + 1, 0)
        elif node.op in BREAKS:
            is_pass = nodes[node.inputs[0]].domain == Domain.ELEMENTS
            time = Time(time.passes + 1, 0) if is_pass else Time(time.passes, time.rounds + 1)
        times[number] = time
    return times


def _late_reductions(nodes: dict[int, Node]) -> set[int]:
    """The whole reductions that no pass needs, such as one that is only kept as a state."""
    needed = reachable(nodes, (k for k, node in nodes.items() if node.domain == Domain.ELEMENTS))
    return {
        number
        for number, node in nodes.items()
        if node.op in BREAKS and node.domain == Domain.SCALAR and number not in needed
        if nodes[node.inputs[0]].domain == Domain.ELEMENTS
    }


def schedule(traced: list[Node], outputs: Collection[int]) -> Schedule:
    """`outputs` are the stores and the step."""
    nodes = dict(enumerate(traced))
    nodes = _fused({number: nodes[number] for number in sorted(reachable(nodes, outputs))})
    late = _late_reductions(nodes)
    times = _times(nodes, late, 0)
    last_pass = max(
        times[number].passes - (number in late)
        for number, node in nodes.items()
        if node.domain == Domain.ELEMENTS
        or any(nodes[k].domain == Domain.ELEMENTS for k in node.inputs)
    )
    times = _times(nodes, late, last_pass)

    stages: dict[StageKey, list[int]] = defaultdict(list)
    shared = {
        own
        for node in nodes.values()
        for own in node.inputs
        if node.op not in BREAKS and nodes[own].domain != node.domain
    }
    for number, node in nodes.items():
        time = times[number]
        if node.op in BREAKS:
            (source,) = node.inputs
            start = Time(time.passes - 1, 0) if time.rounds == 0 else times[source]
            stages[_key(start, nodes[source].domain)].append(number)
        if node.domain == Domain.SCALAR:
            stages[_key(time, node.domain)].append(number)
        elif node.op in ("finish", "store_moment"):
            stages[_key(Time(last_pass, 0), node.domain)].append(number)
        elif node.op == "store":  # Until the end, stages may need the old value.
            stages[_key(Time(last_pass + 1, _AFTER_ALL), node.domain)].append(number)
        elif number in shared and node.op not in (*BREAKS, "load"):
            stages[_key(time, node.domain)].append(number)
    return Schedule(nodes, dict(sorted(stages.items())))
