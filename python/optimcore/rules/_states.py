"""Declaring a rule's state, and reading and writing it while the rule is traced."""

import copy
import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from ._graph import Domain, Graph, Node, user_line
from ._operations import sum, where
from ._value import Value, lift

#: In the core's order.
SHAPES = ("weight", "rows", "columns", "scalar")


@dataclass(frozen=True)
class State:
    """One tensor that a rule keeps for each weight.

    Args:
        shape: "weight", or one number for each of the "rows" (stored as `shape[:-1]`) or the
            "columns" (`shape[:-2] + shape[-1:]`), or a "scalar".
        init: Its value before the first step: a number, or "weight".
        square: It is never negative, which gives int8 one more bit for it.
        compress: Whether `state_dtype` applies. It never does to the smaller shapes.
    """

    shape: Literal["weight", "rows", "columns", "scalar"] = "weight"
    init: float | Literal["weight"] = 0.0
    square: bool = False
    compress: bool = True

    def __post_init__(self) -> None:
        if self.shape not in SHAPES:
            raise ValueError(f"State: shape must be one of {SHAPES}, got {self.shape!r}")
        is_number = isinstance(self.init, numbers.Real) and not math.isnan(self.init)
        if not is_number and (self.init, self.shape) != ("weight", "weight"):
            raise ValueError(
                f"State: init must be a number, or 'weight' for that shape, got {self.init!r}"
            )

    def domain(self, ndim: int) -> Domain:
        if self.shape == "weight":
            return Domain.ELEMENTS
        if self.shape == "scalar" or ndim < 2:
            return Domain.SCALAR
        return Domain.ROWS if self.shape == "rows" else Domain.COLUMNS


class StateTracer:
    """Follows what a rule does to its state."""

    def __init__(self, graph: Graph, declared: Mapping[str, State], p: Value, t: Value) -> None:
        self._graph, self._declared, self._p, self._t = graph, declared, p, t
        self._values: dict[str, Value] = {}
        self._lines: dict[str, str] = {}

    def _stored(self, name: str) -> Node:
        """What reads the state's memory. Moments and the smaller states are numbered apart."""
        graph, state = self._graph, self._declared.get(name)
        if state is None:
            problem = f"there is no state {name!r}: declare it, as in rule({name}=State())"
            raise AttributeError(graph.message(problem))
        if state.shape == "columns" and graph.ndim < 2:
            problem = f"s.{name} has columns, which a weight of rank {graph.ndim} lacks"
            raise ValueError(graph.message(f"{problem}: branch on p.ndim"))
        is_moment = state.shape == "weight"
        alike = [k for k, own in self._declared.items() if (own.shape == "weight") == is_moment]
        argument = alike.index(name), is_moment and state.square
        return Node("load_moment" if is_moment else "load", state.domain(graph.ndim), (), argument)

    def read(self, name: str) -> Value:
        if name not in self._values:
            value, init = Value(self._graph, self._stored(name)), self._declared[name].init
            # Memory starts as zeros, which the first step takes for the initial value.
            first = self._p if init == "weight" else init
            self.write(name, value if init == 0 else where(self._t == 1, first, value))
        cure = f"assign the result to s.{name}, or write x = x + y to leave the state as it is"
        self._values[name].require_not_updated(f"s.{name}", cure)
        return self._values[name]

    def write(self, name: str, given: Any) -> None:
        graph, domain = self._graph, self._stored(name).domain
        value = lift(graph, given)
        if graph.ndim == 0 and domain == Domain.SCALAR:
            value = sum(value)
        if domain.broadcast(value.domain) != domain:
            raise ValueError(
                graph.message(
                    f"s.{name} has the shape {self._declared[name].shape!r}, to which a value for "
                    f"each of the {value.domain.name.lower()} does not broadcast. Reduce it first, "
                    "as in mean(x, -1) for rows and mean(x, -2) for columns"
                )
            )
        self._values[name], self._lines[name] = copy.copy(value), user_line()
        self._values[name].updated_at = None

    def add_stores(self) -> list[int]:
        """Records a store for each state that has changed, and returns those nodes."""
        stores = []
        for name in self._values:
            value, load = self.read(name), self._stored(name)
            if self._graph.nodes[value.number] != load:
                store = load._replace(op=load.op.replace("load", "store"), inputs=(value.number,))
                stores.append(self._graph.add(store, self._lines[name]))
        return stores


class States:
    """A rule's argument `s`, whose attributes are its states. Assign to one to change it."""

    def __init__(self, tracer: StateTracer) -> None:
        vars(self)["_tracer"] = tracer

    def __getattr__(self, name: str) -> Value:
        tracer: StateTracer = self._tracer  # type: ignore[assignment]
        return tracer.read(name)

    def __setattr__(self, name: str, value: Any) -> None:
        vars(self)["_tracer"].write(name, value)
