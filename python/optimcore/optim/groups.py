"""Parameters with hyperparameters of their own, and an optimizer's table of those."""

import threading
from collections.abc import Callable, Collection, Iterable, Iterator, ValuesView
from contextlib import ExitStack
from typing import Any
from weakref import WeakKeyDictionary

from .. import _core
from .._types import Tree
from .old_options import upgraded
from .options import DEFAULTS, SHARED

Values = dict[str, Any]


def as_tree(params: Tree) -> Tree:
    """Collects an iterator, such as `model.parameters()`, into a list."""
    return list(params) if isinstance(params, Iterator | ValuesView) else params


def _assign(values: dict[str, Any], name: str, value: Any, check: Callable[[], None]) -> None:
    """Sets a hyperparameter, and takes that back if `check` then objects."""
    before = dict(values)
    values[name] = value
    try:
        check()
    except BaseException:
        values.clear()
        values.update(before)
        raise


class Group:
    """Part of an optimizer's `params`, with hyperparameters that override the optimizer's.

    A group may stand anywhere in the tree, also inside another group. The gradients have the same
    structure without it. Its hyperparameters are attributes, and may be set between steps.

    Args:
        tree: The parameters, available afterwards as `params`.
        **hyperparameters: Any of the optimizer's but `max_grad_norm`, `skip_nonfinite`, `seed`.

    Example:
        >>> weight, bias = np.ones((2, 2)), np.ones(2)
        >>> opt = oc.AdamW([weight, oc.Group(bias, weight_decay=0)], lr=0.1)
        >>> opt.groups[1].weight_decay, opt.groups[1].lr
        (0, 0.1)
    """

    __slots__ = ("_owners", "_params", "_values")

    def __init__(self, tree: Tree, **hyperparameters: Any) -> None:
        self.__setstate__((as_tree(tree), hyperparameters))

    @property
    def params(self) -> Tree:
        return self._params

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_"):
            if name in self._values:
                return self._values[name]
            for owner, positions in reversed(list(self._owners.items())):
                if name in (values := owner.resolve(owner.lineages[positions[0]])):
                    return values[name]
        raise AttributeError(f"this group has no hyperparameter {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        if hasattr(type(self), name):
            object.__setattr__(self, name, value)
            return
        owners = list(self._owners.items())

        def check() -> None:
            for owner, positions in owners:
                owner.check(positions)

        with ExitStack() as locks:
            for owner, _ in owners:
                locks.enter_context(owner.lock)
            _assign(self._values, name, value, check)

    def __getstate__(self) -> tuple[Tree, dict[str, Any]]:
        return self._params, self._values

    def __setstate__(self, state: tuple[Tree, dict[str, Any]]) -> None:
        self._params = state[0]
        self._values = dict(state[1])
        # For each optimizer: this group's position in it, then those of the groups inside it.
        self._owners: WeakKeyDictionary[GroupTable, list[int]] = WeakKeyDictionary()

    def __repr__(self) -> str:
        return f"Group(...{''.join(f', {k}={v!r}' for k, v in self._values.items())})"


class GroupTable:
    """An optimizer's parameters, the group of each, and the hyperparameters that apply to it.

    A group's *lineage* is the groups around it from the outermost in, and then itself.
    """

    def __init__(self, key: str, values: Values, can_grow: bool) -> None:
        self.rule, self.can_grow = _core.schema_named(key).name, can_grow
        self.lock = threading.RLock()
        self.engine = _core.PlainOptimizer(key)
        self.shared = {name: values[name] for name in SHARED}
        self.defaults = {name: value for name, value in values.items() if name not in SHARED}
        self.lineages: list[list[Group]] = []
        #: For each group, the values that its lineage sets.
        self.overrides: list[list[Values]] = []
        #: For each parameter, its innermost group's position.
        self.membership: list[int] = []
        self._born: list[Values] = []  # Each group's hyperparameters when its state was made.
        self.engine.check_shared(self.shared)

    def add(self, params: Tree, check: Callable[[Values, Collection[str]], None]) -> None:
        """Takes on the first tree, or a list to append to it. `check` is given each new group's
        hyperparameters, and the names of those that it sets itself."""
        tree = _core.Tree(params, f"{self.rule}: params", Group)
        lineages: list[list[Group]] = []
        for group, outer in tree.wrappers:
            lineages.append([*lineages[outer], group] if outer >= 0 else [group])
        membership = tree.membership
        if loose := [leaf for leaf, own in zip(tree.leaves(), membership, strict=True) if own < 0]:
            # Parameters outside any group form the first one.
            lineages, membership = [[Group(loose)], *lineages], [own + 1 for own in membership]
        born = list(map(self.resolve, lineages))
        for values, lineage in zip(born, lineages, strict=True):
            check(values, lineage[-1]._values)
        self._attach(tree, lineages, membership, born)

    def _attach(
        self, tree: _core.Tree, lineages: list[list[Group]], members: list[int], born: list[Values]
    ) -> None:
        first = len(self._born)
        membership = [first + group for group in members]
        self.engine.extend(tree, membership, born)
        if first == 0:
            self.tree = tree  # The core appends later trees to it.
        for position, lineage in enumerate(lineages, first):
            for group in lineage:
                group._owners.setdefault(self, []).append(position)
            self.overrides.append([group._values for group in lineage])
        self.lineages += lineages
        self.membership += membership
        self._born += born

    def set(self, name: str, value: Any) -> None:
        """Sets one of the optimizer's own hyperparameters, unless that is refused."""
        with self.lock:
            if name in SHARED:
                _assign(self.shared, name, value, lambda: self.engine.check_shared(self.shared))
            else:
                _assign(self.defaults, name, value, lambda: self.check(range(len(self._born))))

    def resolve(self, lineage: list[Group]) -> Values:
        values = dict(self.defaults)
        for group in lineage:
            values.update(group._values)
        if values["offload"] == "all":
            raise ValueError(
                f"{self.rule}: offload='all' takes gradients from torch's backward pass, so it "
                "needs optimcore.torch. Use offload='state'"
            )
        return values

    def check(self, positions: Iterable[int]) -> None:
        for position in positions:
            self.engine.check_group(self.resolve(self.lineages[position]), position)

    def for_pickle(self) -> Values:
        return {
            "params": self.tree.unwrapped(),
            "can_grow": self.can_grow,
            "values": self.defaults | self.shared,
            "lineages": list(self.lineages),
            "membership": list(self.membership),
            "born": list(self._born),
        }

    @staticmethod
    def from_pickle(key: str, saved: Values) -> "GroupTable":
        schema = _core.schema_named(key)
        values = schema.defaults() | DEFAULTS | saved["values"]
        first = values | {k: v for g in saved["lineages"][0] for k, v in g._values.items()}
        groups = (group._values for lineage in saved["lineages"] for group in lineage)
        for options in (values, *saved["born"], *groups):
            options.update(upgraded(schema, options, first))
        table = GroupTable(key, values, saved["can_grow"])
        tree = _core.Tree(saved["params"], f"{schema.name}: params", Group)
        table._attach(tree, saved["lineages"], saved["membership"], saved["born"])
        return table
