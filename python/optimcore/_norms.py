"""Norms of trees of arrays. Results are float32, or float64 if any input is."""

from . import _core
from ._types import Array, Axis, Number, Tree


def global_norm(tree: Tree, ord: Number = 2) -> Array:
    """The norm of all arrays in `tree` together.

    Args:
        tree: A tree of arrays. A `None` in it is left out.
        ord: Any number above 0, or infinity.

    Returns:
        A 0-d array.

    Example:
        >>> float(oc.global_norm([np.array([3.0]), np.array([4.0])]))
        5.0
    """
    return _core.global_norm(tree, ord, None)


def tensor_norms(tree: Tree, ord: Number = 2) -> Array:
    """The norm of each array in `tree`, in order, as a 1-d array. Arguments as for `global_norm`.

    Example:
        >>> oc.tensor_norms({"w": np.array([3.0, -4.0]), "b": np.array([1.0])}, ord=1)
        array([7., 1.])
    """
    return _core.tensor_norms(tree, ord, None)


def unitwise_norm(x: Array, axis: Axis = None) -> Array:
    """The L2 norm of each unit of `x`, spread over that unit.

    Args:
        x: An array.
        axis: The axes that a unit spans: an int, a tuple, or "rest" for all but the first, as
            PyTorch's layers need. With None it is the whole array if at most one axis is longer
            than 1; else axis 0 for ranks 2 and 3, and all but the last for ranks 4 and 5.

    Returns:
        A new array of `x`'s shape.

    Example:
        >>> oc.unitwise_norm(np.array([[3.0, 0.0], [4.0, 1.0]]))
        array([[5., 1.],
               [5., 1.]])
    """
    return _core.unitwise_norm(x, axis)
