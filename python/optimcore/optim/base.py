"""What all optimizers share: hyperparameters as attributes, the step and checkpoints."""

from collections.abc import Collection, Mapping
from typing import Any, ClassVar, NamedTuple

from numpy.typing import NDArray

from .._interrupts import deferred_interrupts
from .._types import Array, Number, Tree
from . import checkpoint
from .groups import Group, GroupTable, as_tree
from .options import DEFAULTS, gather, with_keywords

#: The attributes that a pickle does not keep as they are.
_UNSAVED = ("_table", "track_norms", "last_norms")


class StepInfo(NamedTuple):
    """What a step found. Both are 0-d arrays on the parameters' device."""

    #: After unscaling and before clipping. None when no option needed it.
    grad_norm: Array | None
    #: Whether a non-finite gradient stopped the step.
    skipped: Array


class Norms(NamedTuple):
    """L2 norms from one step, as vectors on the device with an element for each parameter."""

    #: Unscaled, and not yet clipped.
    grad: Array
    #: Of the change to the weight, before any rounding. It is 0 in a skipped step.
    update: Array
    #: After the step.
    weight: Array


class Optimizer:
    """The base of all optimizers. Hyperparameters are attributes, and may be set between steps."""

    #: Whether each step fills `last_norms`. It may be set at any time, and is not saved.
    track_norms = False
    #: None unless the last step was tracked. A parameter without a gradient has zeros.
    last_norms: Norms | None = None
    #: Its name in messages and checkpoints, and that in the core. Only a traced rule's differ.
    _rule: ClassVar[str]
    _key: ClassVar[str]
    #: Entries of its state dict that it keeps itself, as attributes with a leading underscore.
    _flags: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls: Any, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.__module__.startswith("optimcore."):
            cls._rule = cls._key = cls.__name__
            cls.__init__ = with_keywords(cls.__init__, DEFAULTS)

    def _start(self, arguments: Mapping[str, Any]) -> None:
        """Sets the optimizer up from the arguments of its constructor."""
        values = gather(self._rule, arguments, DEFAULTS)
        params = as_tree(values.pop("params"))
        self._table = GroupTable(self._key, values, can_grow=isinstance(params, list))
        self._table.add(params, self._check_new_group)

    def _check_new_group(self, values: dict[str, Any], given: Collection[str]) -> None:
        """Refuses a group that sets an option, among those `given`, which would have no effect."""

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
        table, tracks = self._table, bool(self.track_norms)
        with table.lock:
            options = table.defaults, table.overrides, table.shared
            found = table.engine.step(grads, *options, grad_scale, grad_norm, None, tracks)
            vars(self)["last_norms"] = Norms(*found[2:]) if tracks else None
        return tuple.__new__(StepInfo, found[:2])  # Its own constructor shows in a small step.

    @property
    def groups(self) -> list[Group]:
        """The groups, in tree order, after one for any parameters that are in none."""
        return [lineage[-1] for lineage in self._table.lineages]

    def add_group(self, group: Group) -> None:
        """Append `group` to `params`, which must be a list. Gradients then have one more entry."""
        if not isinstance(group, Group):
            raise TypeError(f"{self._rule}.add_group takes a Group, got {type(group).__name__}")
        if not self._table.can_grow:
            raise TypeError(f"{self._rule}.add_group needs an optimizer whose params is a list")
        with self._table.lock, deferred_interrupts():
            self._table.add([group], self._check_new_group)

    @property
    def step_count(self) -> Array:
        """The number of steps applied so far, as a new 0-d int64 array."""
        with self._table.lock:
            return self._table.engine.step_count()

    @property
    def ema(self) -> Tree:
        """The averages of the weights, which steps update in place, as a tree like `params`.

        It is None without `ema_decay`, and has None for the parameters of a group without it.
        """
        with self._table.lock:
            return self._table.engine.averages()

    def reset(self) -> None:
        """Clear all state and counts, and keep the weights. Their averages start again."""
        with self._table.lock:
            self._table.engine.reset()

    def state_dict(self) -> dict[str, NDArray[Any]]:
        """The state as C-contiguous numpy copies, without weights or hyperparameters."""
        with self._table.lock:
            flags = {name: getattr(self, f"_{name}") for name in self._flags}
            return checkpoint.save(self._table.engine, self._rule, flags)

    def load_state_dict(self, d: Mapping[str, Array], convert: bool = False) -> None:
        """Copy in what `state_dict` gave. If any of it does not fit, nothing changes.

        Args:
            d: The state.
            convert: Accept state that was saved with another `state_dtype`, `weight_update`,
                layout or other options, and re-encode its moments. What it lacks starts afresh.
        """
        with self._table.lock, deferred_interrupts():
            flags = checkpoint.load(self._table.engine, self._rule, d, convert, self._flags)
            vars(self).update({f"_{name}": value for name, value in flags.items()})

    def __getattr__(self, name: str) -> Any:
        for values in () if name.startswith("_") else (self._table.defaults, self._table.shared):
            if name in values:
                return values[name]
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        table = getattr(self, "_table", None)
        if table is not None and (name in table.defaults or name in table.shared):
            table.set(name, value)
        elif table is None or hasattr(type(self), name) or type(self).__module__ != "optimcore":
            object.__setattr__(self, name, value)
        else:
            raise AttributeError(f"{self._rule} has no hyperparameter {name!r}")

    def __getstate__(self) -> dict[str, Any]:
        own = {name: value for name, value in vars(self).items() if name not in _UNSAVED}
        with self._table.lock:
            return self._table.for_pickle() | {"state": self.state_dict(), "attributes": own}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        self._table = GroupTable.from_pickle(self._key, saved)
        Optimizer.load_state_dict(self, saved["state"])
        vars(self).update(saved["attributes"])

    def __repr__(self) -> str:
        table = self._table
        values = "".join(f", {k}={v!r}" for k, v in (table.defaults | table.shared).items())
        return f"{type(self).__name__}(<{len(table.membership)} arrays>{values})"
