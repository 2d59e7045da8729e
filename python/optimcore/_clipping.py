"""Clipping. Each kind returns new arrays, or with a trailing underscore works in place.

A `None` among the gradients stays one. Gradients within the limit keep their bits, and in place
are not rewritten. A norm that is not finite leaves its gradients as they are.
"""

from . import _core
from ._types import Array, Axis, Number, Tree


def clip(grads: Tree, max_delta: Number) -> Tree:
    """Bring every element between `-max_delta` and `max_delta`. A NaN stays one.

    Example:
        >>> oc.clip(np.array([-5.0, 0.5]), 1)
        array([-1. ,  0.5])
    """
    return _core.clip(grads, max_delta, False)


def clip_(grads: Tree, max_delta: Number) -> None:
    """`clip`, in place."""
    _core.clip(grads, max_delta, True)


def clip_by_global_norm(grads: Tree, max_norm: Number, ord: Number = 2) -> Tree:
    """Scale all gradients by `min(1, max_norm / global_norm(grads, ord))`.

    Before an optimizer's step, its `max_grad_norm` does the same for less.

    Example:
        >>> oc.clip_by_global_norm([np.array([3.0]), np.array([4.0])], 2.5)
        [array([1.5]), array([2.])]
    """
    return _core.clip_by_global_norm(grads, max_norm, ord, False, None)


def clip_by_global_norm_(grads: Tree, max_norm: Number, ord: Number = 2) -> Array:
    """`clip_by_global_norm`, in place. Returns the norm before, as a 0-d array."""
    return _core.clip_by_global_norm(grads, max_norm, ord, True, None)


def clip_by_block_rms(grads: Tree, threshold: Number) -> Tree:
    """Scale each gradient by `min(1, threshold / its root mean square)`.

    Example:
        >>> oc.clip_by_block_rms([np.array([4.0, -4.0]), np.array([0.5])], 1)
        [array([ 1., -1.]), array([0.5])]
    """
    return _core.clip_by_block_rms(grads, threshold, False)


def clip_by_block_rms_(grads: Tree, threshold: Number) -> None:
    """`clip_by_block_rms`, in place."""
    _core.clip_by_block_rms(grads, threshold, True)


def adaptive_grad_clip(
    grads: Tree, params: Tree, clipping: Number, eps: Number = 1e-3, axis: Axis = None
) -> Tree:
    """Clip each unit of a gradient by the size of its weights.

        limit = clipping * max(norm(p), eps)
        g *= limit / max(norm(g), 1e-6)    # where norm(g) > limit

    Args:
        grads: A tree of arrays.
        params: A tree of the same structure and shapes. It is only read.
        clipping: The largest ratio of a unit's gradient norm to its weight norm.
        eps: The least that a weight norm counts as, so that zero weights can grow.
        axis: The axes that a unit spans, as in `unitwise_norm`.

    Example:
        >>> g, p = np.array([[3, 0.03], [4, 0.04]]), np.array([[6.0, 3], [8, 4]])
        >>> oc.adaptive_grad_clip(g, p, 0.1)
        array([[0.6 , 0.03],
               [0.8 , 0.04]])
    """
    return _core.adaptive_grad_clip(grads, params, clipping, eps, axis, False)


def adaptive_grad_clip_(
    grads: Tree, params: Tree, clipping: Number, eps: Number = 1e-3, axis: Axis = None
) -> None:
    """`adaptive_grad_clip`, in place."""
    _core.adaptive_grad_clip(grads, params, clipping, eps, axis, True)
