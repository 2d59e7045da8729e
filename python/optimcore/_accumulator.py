"""Adding up the gradients of micro-batches."""

import threading

from . import _core
from ._types import Number, Tree
from .optim.groups import Group, as_tree


class GradAccumulator:
    """A weighted sum of gradients, kept in float32, or in float64 for float64 parameters.

    Args:
        params: A tree that gives the sums their structure, shapes, library and device.

    Example:
        >>> total = oc.GradAccumulator(np.zeros(1))
        >>> total.add(np.array([1.0]))
        >>> total.add(np.array([0.0]), weight=9)
        >>> total.mean()
        array([0.1])
    """

    __slots__ = ("_lock", "_sums")

    def __init__(self, params: Tree) -> None:
        tree = _core.Tree(as_tree(params), "GradAccumulator: params", Group)
        self._sums = _core.Accumulator(tree)
        self._lock = threading.Lock()

    def add(self, grads: Tree, weight: Number = 1.0) -> None:
        """Add `weight * grads`. A `None` in `grads` counts as zeros."""
        with self._lock:
            self._sums.add(grads, weight)

    def sum(self) -> Tree:
        """The weighted sum, in new arrays."""
        with self._lock:
            return self._sums.result(False)

    def mean(self) -> Tree:
        """The weighted sum over the sum of the weights, in new arrays."""
        with self._lock:
            return self._sums.result(True)

    def reset(self) -> None:
        """Start again from zero."""
        with self._lock:
            self._sums.reset()
