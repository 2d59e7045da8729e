"""What all optimizers share: groups, hyperparameters, the step and checkpoints."""

import threading
from collections.abc import Collection, Iterable, Mapping
from typing import Any, ClassVar, NamedTuple

from numpy.typing import NDArray

from . import _checkpoint, _core
from ._group import Group, as_tree, assign
from ._grouping import Grouping, grouping_of
from ._interrupts import deferred_interrupts
from ._options import DEFAULTS, SHARED, gather, spell_out, upgraded
from ._types import Array, Number, Tree

_WHOLE = _core.Part.whole


class StepInfo(NamedTuple):
    """What a step found. Both are 0-d arrays on the parameters' device."""

    #: After unscaling and before clipping. None when no option needed it.
    grad_norm: Array | None
    #: Whether a non-finite gradient stopped the step.
    skipped: Array


class Optimizer:
    """The base of all optimizers. Hyperparameters are attributes, and may be set between steps."""

    # With slots, setting a misspelt hyperparameter is an error.
    __slots__ = (
        "__weakref__",
        "_born",
        "_can_grow",
        "_defaults",
        "_engine",
        "_grouping",
        "_lock",
        "_overrides",
        "_shared",
        "_tree",
    )

    _rule: ClassVar[str]

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        spell_out(cls, DEFAULTS)

    def _start(self, arguments: Mapping[str, Any]) -> None:
        """Sets the optimizer up from the arguments of its constructor."""
        values = gather(self._rule, arguments, DEFAULTS)
        params = as_tree(values.pop("params"))
        self._prepare(values, can_grow=isinstance(params, list))
        self._adopt(params)

    def _prepare(self, values: dict[str, Any], can_grow: bool) -> None:
        self._lock = threading.RLock()
        self._engine = _core.PlainOptimizer(self._rule)
        self._shared = {name: values[name] for name in SHARED}
        self._defaults = {name: value for name, value in values.items() if name not in SHARED}
        self._can_grow = can_grow
        self._grouping = Grouping([], [])
        # Each group's hyperparameters when its state was made.
        self._born: list[dict[str, Any]] = []
        # For each group, the values of its lineage.
        self._overrides: list[list[dict[str, Any]]] = []
        self._check_shared()

    def _adopt(self, params: Tree) -> None:
        tree = _core.Tree(params, f"{self._rule}: params", Group)
        grouping = grouping_of(tree)
        for lineage in grouping.lineages:
            self._check_new_group(self._resolve(lineage), lineage[-1]._values)
        self._attach(tree, grouping, [self._resolve(lineage) for lineage in grouping.lineages])

    def _check_new_group(self, values: dict[str, Any], given: Collection[str]) -> None:
        """Refuses a group that sets an option, among those `given`, which would have no effect."""

    def _attach(self, tree: _core.Tree, grouping: Grouping, born: list[dict[str, Any]]) -> None:
        """Takes on the first tree, or a list of more groups, which the core appends to that."""
        first = len(self._born)
        membership = [first + group for group in grouping.membership]
        self._engine.extend(tree, membership, born)
        if first == 0:
            self._tree = tree
        for position, lineage in enumerate(grouping.lineages, first):
            for group in lineage:
                group._owners.setdefault(self, []).append(position)
            self._overrides.append([group._values for group in lineage])
        self._grouping.lineages.extend(grouping.lineages)
        self._grouping.membership.extend(membership)
        self._born.extend(born)

    def step(
        self, grads: Tree, *, grad_scale: Number | None = None, grad_norm: Number | None = None
    ) -> StepInfo:
        """Update the parameters in place. On a GPU this does not wait for the result.

        Args:
            grads: A tree like `params`. It is only read. A `None` in it leaves those parameters
                and their state alone.
            grad_scale: Divide the gradients by this, as in loss scaling.
            grad_norm: The norm of the whole, unscaled gradient, from a caller who shards a model.
                Clipping and skipping then use it.

        Returns:
            `grad_norm` and `skipped`, as 0-d arrays.
        """
        with self._lock:
            found = self._engine.step(
                grads, self._defaults, self._overrides, self._shared, grad_scale, grad_norm, _WHOLE
            )
        return tuple.__new__(StepInfo, found)  # Its own constructor shows in a small step.

    @property
    def groups(self) -> list[Group]:
        """The groups, in tree order, after one for any parameters that are in none."""
        return [lineage[-1] for lineage in self._grouping.lineages]

    def add_group(self, group: Group) -> None:
        """Append `group` to `params`, which must be a list. Gradients then have one more entry."""
        if not isinstance(group, Group):
            raise TypeError(f"{self._rule}.add_group takes a Group, got {type(group).__name__}")
        if not self._can_grow:
            raise TypeError(f"{self._rule}.add_group needs an optimizer whose params is a list")
        with self._lock, deferred_interrupts():
            self._adopt([group])

    @property
    def step_count(self) -> Array:
        """The number of steps applied so far, as a new 0-d int64 array."""
        with self._lock:
            return self._engine.step_count()

    @property
    def ema(self) -> Tree:
        """The averages of the weights, which steps update in place, as a tree like `params`.

        It is None without `ema_decay`, and has None for the parameters of a group without it.
        """
        with self._lock:
            return self._engine.averages()

    def reset(self) -> None:
        """Clear all state and counts, and keep the weights. Their averages start again."""
        with self._lock:
            self._engine.reset()

    def state_dict(self) -> dict[str, NDArray[Any]]:
        """The state as C-contiguous numpy copies, without weights or hyperparameters."""
        with self._lock:
            return _checkpoint.save(self._engine, self._rule)

    def load_state_dict(self, d: Mapping[str, Array], convert: bool = False) -> None:
        """Copy in what `state_dict` gave. If any of it does not fit, nothing changes.

        Args:
            d: The state.
            convert: Accept state that was saved with another `state_dtype`, `weight_update`,
                layout or other options, and re-encode its moments. What it lacks starts afresh.
        """
        with self._lock:
            self._load(d, convert)

    def _load(self, state: Mapping[str, Array], convert: bool = False) -> None:
        _checkpoint.load(self._engine, self._rule, state, convert)

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_"):
            for values in (self._defaults, self._shared):
                if name in values:
                    return values[name]
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        if name in getattr(self, "_shared", ()):
            with self._lock:
                assign(self._shared, name, value, self._check_shared)
        elif name in getattr(self, "_defaults", ()):
            with self._lock:
                everyone = range(len(self._born))
                assign(self._defaults, name, value, lambda: self._check_groups(everyone))
        else:
            object.__setattr__(self, name, value)

    def _resolve(self, lineage: list[Group]) -> dict[str, Any]:
        values = dict(self._defaults)
        for group in lineage:
            values.update(group._values)
        if values["offload"] == "all":
            raise ValueError(
                f"{self._rule}: offload='all' takes gradients from torch's backward pass, so it "
                "needs optimcore.torch. Use offload='state'"
            )
        return values

    def _resolved(self, position: int) -> dict[str, Any]:
        return self._resolve(self._grouping.lineages[position])

    def _check_shared(self) -> None:
        self._engine.check_shared(self._shared)

    def _check_groups(self, positions: Iterable[int]) -> None:
        for position in positions:
            self._engine.check_group(self._resolved(position), position)

    def __getstate__(self) -> dict[str, Any]:
        with self._lock:
            return {
                "params": self._tree.unwrapped(),
                "can_grow": self._can_grow,
                "values": self._defaults | self._shared,
                "lineages": list(self._grouping.lineages),
                "membership": list(self._grouping.membership),
                "born": list(self._born),
                "state": self.state_dict(),
                "attributes": getattr(self, "__dict__", {}),
            }

    def __setstate__(self, saved: dict[str, Any]) -> None:
        values = _core.schemas[self._rule].defaults() | DEFAULTS | saved["values"]
        first = dict(values)
        for group in saved["lineages"][0]:
            first.update(group._values)
        groups = (group._values for lineage in saved["lineages"] for group in lineage)
        for options in (values, *saved["born"], *groups):
            options.update(upgraded(self._rule, options, first))
        self._prepare(values, saved["can_grow"])
        tree = _core.Tree(saved["params"], f"{self._rule}: params", Group)
        self._attach(tree, Grouping(saved["lineages"], saved["membership"]), saved["born"])
        self._load(saved["state"])
        getattr(self, "__dict__", {}).update(saved["attributes"])

    def __repr__(self) -> str:
        values = "".join(f", {k}={v!r}" for k, v in (self._defaults | self._shared).items())
        return f"{type(self).__name__}(<{len(self._grouping.membership)} arrays>{values})"
