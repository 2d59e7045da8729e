"""Norms of trees of arrays."""

from . import _core
from ._types import Array, Tree


def global_norm(tree: Tree) -> Array:
    """The L2 norm of all arrays in `tree` together."""
    return _core.global_norm(tree)
