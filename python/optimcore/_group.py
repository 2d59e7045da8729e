"""Parameters with hyperparameters of their own."""

from collections.abc import Callable, Iterator, ValuesView
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from ._types import Tree

if TYPE_CHECKING:
    from ._optimizer import Optimizer


def as_tree(params: Tree) -> Tree:
    """Collects an iterator, such as `model.parameters()`, into a list."""
    return list(params) if isinstance(params, Iterator | ValuesView) else params


def assign(values: dict[str, Any], name: str, value: Any, check: Callable[[], None]) -> None:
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
                if name in (values := owner._resolved(positions[0])):
                    return values[name]
        raise AttributeError(f"this group has no hyperparameter {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        if hasattr(type(self), name):
            object.__setattr__(self, name, value)
            return
        owners = list(self._owners.items())

        def check() -> None:
            for owner, positions in owners:
                owner._check_groups(positions)

        with ExitStack() as locks:
            for owner, _ in owners:
                locks.enter_context(owner._lock)
            assign(self._values, name, value, check)

    def __getstate__(self) -> tuple[Tree, dict[str, Any]]:
        return self._params, self._values

    def __setstate__(self, state: tuple[Tree, dict[str, Any]]) -> None:
        self._params = state[0]
        self._values = dict(state[1])
        # For each optimizer: this group's position in it, then those of the groups inside it.
        self._owners: WeakKeyDictionary[Optimizer, list[int]] = WeakKeyDictionary()

    def __repr__(self) -> str:
        return f"Group(...{''.join(f', {k}={v!r}' for k, v in self._values.items())})"
