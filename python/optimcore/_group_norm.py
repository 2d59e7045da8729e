"""Group normalisation."""

import sys
from typing import Literal

from . import _core
from ._types import Array, Number

Activation = Literal["silu"] | None


def _refuse_autograd(operation: str, **arrays: Array) -> None:
    torch = sys.modules.get("torch")
    if torch is None or not torch.is_grad_enabled():
        return
    for name, array in arrays.items():
        if isinstance(array, torch.Tensor) and array.requires_grad:
            raise ValueError(
                f"{operation}: {name} requires a gradient, and this records no autograd graph: "
                "use optimcore.torch.group_norm, or detach it"
            )


def group_norm(
    x: Array,
    num_groups: int,
    weight: Array | None = None,
    bias: Array | None = None,
    eps: Number = 1e-5,
    *,
    activation: Activation = None,
    channel_axis: int = 1,
    out: Array | None = None,
    return_stats: bool = False,
) -> Array:
    """Normalise each group of channels in each sample.

        y = activation((x - mean) / sqrt(variance + eps) * weight + bias)

    Args:
        x: Of shape `[N, C, *spatial]`. Channels-first and channels-last memory are both fast.
        num_groups: It must divide `C`.
        weight: One value for each channel, in `x`'s dtype or float32.
        bias: The same. Either may be given without the other.
        eps: Added to the biased variance.
        activation: None or "silu".
        channel_axis: -1 for a shape `[N, *spatial, C]`.
        out: Where to write `y`, which may be `x` itself. A new array has `x`'s layout.
        return_stats: Also return what `group_norm_backward` needs.

    Returns:
        `y`, or `(y, mean, rstd)`. The last two have the shape `[N, num_groups]`.

    Example:
        >>> oc.group_norm(np.array([[[1.0, 3.0], [2.0, 6.0]]]), 2, eps=0)
        array([[[-1.,  1.],
                [-1.,  1.]]])
    """
    _refuse_autograd("group_norm", x=x, weight=weight, bias=bias, out=out)
    return _core.group_norm(
        x, num_groups, weight, bias, eps, activation, channel_axis, out, return_stats
    )


def group_norm_backward(
    dy: Array,
    x: Array,
    num_groups: int,
    mean: Array,
    rstd: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    activation: Activation = None,
    channel_axis: int = 1,
) -> tuple[Array, Array | None, Array | None]:
    """The gradients of `group_norm`, given `dy`, that of its output.

    The other arguments are those of the forward call, and the statistics that it returned. It is
    fastest when `dy` has `x`'s layout.

    Returns:
        `(dx, dweight, dbias)`, with None for an absent weight or bias.

    Example:
        >>> x, bias = np.array([[[1.0, 3.0]]]), np.zeros(1)
        >>> y, mean, rstd = oc.group_norm(x, 1, bias=bias, return_stats=True)
        >>> oc.group_norm_backward(np.ones_like(y), x, 1, mean, rstd, bias=bias)
        (array([[[0., 0.]]]), None, array([2.]))
    """
    _refuse_autograd("group_norm_backward", dy=dy, x=x, weight=weight, bias=bias)
    return _core.group_norm_backward(
        dy, x, num_groups, mean, rstd, weight, bias, activation, channel_axis, True
    )
