"""What a file in `libraries/` says about one library's optimizers."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

from .. import _core
from .records import Declined

Optimizer = Any
Group = dict[str, Any]
LACKS_STATE: str = _core.StockOptimizer.lacks_state


class Mapped(NamedTuple):
    """One group, in the core's terms."""

    rule: str
    options: dict[str, Any]
    #: It has the parameters, and any statistics that they share.
    group: Group
    #: The steps taken so far, if the library counts them for the whole group.
    steps: int | None = None


@dataclass(frozen=True)
class Row:
    """How the `step` that one class defines maps to a rule."""

    rule: str
    #: The keys of a group that are the rule's options of the same name.
    options: tuple[str, ...]
    #: The keys that we follow only at these values.
    fixed: Mapping[str, Any] = field(default_factory=dict)
    #: Its other keys, which do not change the result, or which the library's `mapped` reads.
    others: tuple[str, ...] = ()
    #: The state's key for each slot that it names otherwise, as `StockOptimizer` takes them.
    keys: Mapping[str, Any] = field(default_factory=dict)
    #: The relative error of an update that rounding can explain.
    tolerance: float = 1e-3
    #: Set if its state is float32 in a library whose other state is like the weights.
    has_float32_state: bool = False

    @cached_property
    def known(self) -> frozenset[str]:
        return frozenset((*self.options, *self.fixed, *self.others, "differentiable"))


class Library:
    package: ClassVar[str]
    #: The starts of the versions that the tests have run against.
    tested: ClassVar[tuple[str, ...]]
    #: By the module and the qualified name of a `step`.
    rows: ClassVar[Mapping[str, Row]]
    #: The methods that `step` calls, which a subclass could override.
    parts: ClassVar[tuple[str, ...]] = ()
    #: Whether state has its weight's dtype. Otherwise it is float32.
    state_is_like_weight: ClassVar[bool] = True
    #: Checks a table of 8-bit codes, if the library has such state.
    is_usual_table: ClassVar[Any] = None

    @cached_property
    def homes(self) -> tuple[str, ...]:
        """The starts of the names of the modules whose code a stock step runs."""
        return f"{self.package}.", "torch."

    def row_for(self, optimizer: Optimizer, row: Row) -> Row:
        """For a library in which one `step` serves several rules."""
        return row

    def groups(self, optimizer: Optimizer, row: Row, on_gpu: bool) -> list[Mapped]:
        """Raises `Declined` for options that we do not follow."""
        return [self.mapped(row, group, on_gpu) for group in optimizer.param_groups]

    def mapped(self, row: Row, group: Group, on_gpu: bool) -> Mapped:
        for name, value in row.fixed.items():
            if group.get(name, value) != value:
                raise Declined(f"{name} is not {value}")
        return Mapped(row.rule, {name: group[name] for name in row.options if name in group}, group)

    def prepare_state(self, optimizer: Optimizer) -> None:
        """Has the library make or convert state as its step would, where it can do that apart."""

    def max_grad_norm(self, optimizer: Optimizer) -> float | None:
        return None

    def scaling(self, optimizer: Optimizer) -> tuple[Any, Any]:
        """What a `GradScaler` has handed over: the scale, and whether it has found an infinity."""
        return None, None

    def marks_writes(self, optimizer: Optimizer) -> bool:
        """Whether the stock step tells autograd that the weights have changed."""
        return True

    def finish(self, optimizer: Optimizer) -> None:
        """After a step of ours."""
