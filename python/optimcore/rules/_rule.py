"""Defining a rule, and tracing it when the core asks for a program."""

import functools
import hashlib
import inspect
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from .. import _core
from ._compiler import Program, compiled
from ._explain import explained
from ._graph import LIMITS, Domain, Graph, Node
from ._options import Option, options_of
from ._states import SHAPES, State, States, StateTracer
from ._value import Value, lift

#: What the common options keep beside a rule's own state.
_TAKEN_STATES = re.compile(r"_.*|step|master(_remainder)?|ema|scales\d|block_axes|.*_int8")
_NOT_TENSORS = (
    "A rule's arguments are traced values, which have no methods, and which torch and numpy do not "
    "accept. Use Python's operators and the functions of optimcore.rules, such as sqrt(x) and "
    "where(condition, a, b). p.size and p.shape[i] give sizes, and s.name = x sets a state."
)
#: Tells apart the rules of one process that have the same name and code.
_SERIALS: dict[str, "itertools.count[int]"] = defaultdict(itertools.count)


class Rule:
    """What `rule` makes of a function. `from_rule` turns it into an optimizer."""

    def __init__(
        self,
        function: Callable[..., Any],
        states: Mapping[str, State],
        static: Collection[str] = (),
        name: str | None = None,
    ) -> None:
        if not inspect.isfunction(function):
            raise TypeError(f"rule must decorate a function, got {function!r}")
        functools.update_wrapper(self, function)  # type: ignore[arg-type]
        self.function, self.states, self.static = function, dict(states), tuple(static)
        self.name = name or function.__name__
        self._line = f"{function.__code__.co_filename}:{function.__code__.co_firstlineno}"
        where = f"{self.name}, at {self._line}"
        self.options = options_of(where, function, self.static)
        _check_states(where, self.states)
        digest = hashlib.sha256(function.__code__.co_code).hexdigest()[:12]
        #: Its name in the core, which a compiled JAX program holds.
        self.key = f"{self.name}@{digest}.{next(_SERIALS[self.name + digest])}"
        self.schema = self._define()

    def renamed(self, name: str) -> "Rule":
        return Rule(self.function, self.states, self.static, name)

    def completed(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """An optimizer's options, with each `InitialRate` filled in."""
        unset = [
            own.name for own in self.options if own.is_initial_rate and values[own.name] is None
        ]
        return {**values, **{name: float(values["lr"]) for name in unset}}

    def explain(self, shape: Sequence[int], **options: Any) -> str:
        """The passes that a step takes over a weight of this shape, and the bytes they move."""
        defaults = self.schema.defaults()
        for name in options.keys() - {own.name for own in self.options}:
            raise TypeError(f"{self.name}.explain() got an unexpected keyword argument {name!r}")
        values = self.completed(defaults | options)
        given = [
            _core.option_for_tracing(self.name, x.name, values[x.name], x.is_static)
            for x in self._others
        ]
        moments = [name for name, state in self.states.items() if state.shape == "weight"]
        return explained(self.name, self.program(given, len(shape)), shape, moments)

    def program(self, given: Sequence[tuple[bool, Any]], ndim: int) -> Program:
        """Traces the function. Each option but `lr` comes with whether it is static."""
        graph = Graph(self.name, ndim)
        p, g = (Value(graph, Node(op, Domain.ELEMENTS)) for op in ("weight", "gradient"))
        t, lr = (Value(graph, Node(op, Domain.SCALAR)) for op in ("count", "lr"))

        def traced(k: int, value: Any) -> Any:
            if not isinstance(value, list):
                return Value(graph, Node("option", Domain.SCALAR, (), (k, 0)))
            places = range(len(value))
            return tuple(Value(graph, Node("option", Domain.SCALAR, (), (k, j))) for j in places)

        options = {
            own.name: value if is_static else traced(k, value)
            for k, (own, (is_static, value)) in enumerate(zip(self._others, given, strict=True))
        }
        states = StateTracer(graph, self.states, p, t)
        try:
            step = self.function(p, g, States(states), t, lr=lr, **options)
        except (TypeError, AttributeError) as error:
            if re.search(r"\b(Value|States)\b", str(error)):  # Python's or another library's words.
                error.add_note(_NOT_TENSORS)
            raise
        p.require_not_updated("p", "add the change to what the rule returns, which is subtracted")
        if not isinstance(step, Value | int | float):
            problem = f"a rule must return what to subtract from p, got {step!r}"
            raise TypeError(graph.message(problem, self._line))
        finish = Node("finish", Domain.ELEMENTS, (lift(graph, step).number,))
        outputs = [*states.add_stores(), graph.add(finish, self._line)]
        small = [state.domain(ndim) for state in self.states.values() if state.shape != "weight"]
        return compiled(graph, outputs, small)

    @property
    def _others(self) -> list[Option]:
        return [own for own in self.options if own.name != "lr"]

    def _define(self) -> _core.Schema:
        lr = next(own.default for own in self.options if own.name == "lr")
        options = [
            (own.name, 0.5 if own.is_required else own.default, own.range, own.is_static)
            for own in self._others
        ]
        states = [
            (
                name,
                SHAPES.index(own.shape),
                0 if own.init == "weight" else own.init,
                own.square,
                own.compress,
            )
            for name, own in self.states.items()
        ]
        rate = lr if isinstance(lr, int | float) else 1.0
        return _core.define_rule(self.name, self.key, rate, options, states, self.program)

    def __reduce__(self) -> str:
        """A pickle names the function's import path, and holds no code."""
        return self.function.__qualname__

    def __repr__(self) -> str:
        return f"<rule {self.name}>"


def _check_states(where: str, states: Mapping[str, Any]) -> None:
    for name, state in states.items():
        if not isinstance(state, State):
            raise TypeError(f"{where}: {name} must be a State, got {state!r}")
        if _TAKEN_STATES.fullmatch(name):
            raise ValueError(f"{where}: optimcore has its own use for {name!r}: rename that state")
    moments = sum(state.shape == "weight" for state in states.values())
    if moments > LIMITS["moments"] or len(states) - moments > LIMITS["statistics"]:
        raise ValueError(
            f"{where}: the rule is too large: the limit is {LIMITS['moments']} states of the "
            f"weight's shape, and {LIMITS['statistics']} of the others"
        )


def rule(*bare: Any, static: Collection[str] = (), **states: State) -> Any:
    """Decorates `function(p, g, s, t, *, lr, ...)`, which returns what to subtract from `p`.

    Args:
        static: Options to trace the function again for, whenever their value changes, so that
            Python can look at them. Bools, strings and None always are.
        **states: What `s` holds for each weight.

    Example:
        >>> import optimcore.rules as r
        >>> @r.rule(velocity=r.State())
        ... def signum(p, g, s, t, *, lr=0.1, beta=0.9):
        ...     s.velocity = beta * s.velocity + (1 - beta) * g
        ...     return lr * r.sign(s.velocity)
        >>> p = np.ones(2)
        >>> _ = oc.from_rule(signum)(p).step(np.array([3.0, -4.0]))
        >>> p
        array([0.9, 1.1])
    """
    static = (static,) if isinstance(static, str) else static
    make = functools.partial(Rule, states=states, static=static)
    return make(*bare) if bare else make
