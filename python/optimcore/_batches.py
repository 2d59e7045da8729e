"""Gradients with an example along axis 0. Sums of 16-bit gradients are float32."""

from . import _core
from ._types import Array, Number, Tree


def per_example_norms(grads: Tree) -> Array:
    """Each example's L2 norm over the whole tree, as a 1-d array.

    Example:
        >>> oc.per_example_norms([np.array([3.0, 0.0]), np.array([[4.0], [1.0]])])
        array([5., 1.])
    """
    return _core.per_example_norms(grads)


def per_example_global_norm_clip(grads: Tree, l2_norm_clip: Number) -> tuple[Tree, Array]:
    """Scale each example down to a norm of at most `l2_norm_clip`, and add them up.

    An example with a NaN or an infinity adds nothing and counts as clipped, so no example moves
    the sum by more than the limit. Adding noise is left to the caller.

    Returns:
        The sums, and how many examples were clipped, as a 0-d int64. The count is not private.

    Example:
        >>> oc.per_example_global_norm_clip(np.array([[3.0, 4.0], [0.1, 0.0]]), 1)
        (array([0.7, 0.8]), array(1))
    """
    return _core.per_example_global_norm_clip(grads, l2_norm_clip)


def per_example_layer_norm_clip(
    grads: Tree, global_l2_norm_clip: Number, uniform: bool = True
) -> tuple[Tree, Tree]:
    """As `per_example_global_norm_clip`, with a limit for each array.

    Args:
        grads: A tree of arrays, the layers.
        global_l2_norm_clip: `C`, which the layers' limits together keep each example within.
        uniform: Whether a layer's limit is `C * sqrt(1 / layers)`, or else
            `C * sqrt(its size / the total size)`.

    Returns:
        The sums, and a tree of counts.

    Example:
        >>> oc.per_example_layer_norm_clip([np.array([3.0, 0.5])] * 4, 2)[0][0]
        array(1.5)
    """
    return _core.per_example_layer_norm_clip(grads, global_l2_norm_clip, uniform)


def batch_mean(grads: Tree) -> Tree:
    """The mean over axis 0, which has one length, above 0, in all arrays.

    Example:
        >>> oc.batch_mean({"w": np.array([[1.0, 2.0], [3.0, 6.0]])})
        {'w': array([2., 4.])}
    """
    return _core.batch_mean(grads)
