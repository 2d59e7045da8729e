"""Muon's iteration by itself."""

from . import _core
from ._types import Number, Tree
from .optim.muon import Coefficients


def orthogonalize(
    tree: Tree,
    ns_steps: int = 5,
    ns_coefficients: Coefficients = (3.4445, -4.775, 2.0315),
    eps: Number = 1e-7,
    batch_axes: int | None = None,
) -> Tree:
    """Bring the singular values of each matrix near 1, as `Muon` does, and apply no scale.

    Args:
        tree: A tree of arrays that hold matrices. A `None` stays one, and a vector is refused.

    The other arguments are those of `Muon`.

    Returns:
        A tree of new arrays, with the inputs' shapes and dtypes.

    Example:
        >>> oc.orthogonalize(np.diag([1.0, 10.0])).diagonal().round(1)
        array([0.7, 0.7])
    """
    given = dict(ns_steps=ns_steps, ns_coefficients=ns_coefficients, eps=eps, batch_axes=batch_axes)
    return _core.orthogonalize(tree, given)
