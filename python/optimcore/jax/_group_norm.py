"""Group norm and its gradient. The batch may be sharded."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from .._group_norm import Activation
from .._types import Array
from . import _ffi
from ._sharding import Axes, Names, Sharded, varying

_STATISTIC: Names = ("batch", None)


class _Settings(NamedTuple):
    eps: float
    groups: int
    silu: bool
    channel_axis: int


def _forward_call(settings: _Settings, x: Array, *affine: Array) -> tuple[Any, ...]:
    shape = (*x.shape[:1], max(settings.groups, 0))
    statistic = jax.ShapeDtypeStruct(shape, _ffi.wide_dtype(x))
    return "group_norm", [x, *affine], [x, statistic, statistic], settings[:1], settings[1:]


def _local_forward(settings: _Settings, _: Axes, *arrays: Array) -> list[Array]:
    return _ffi.call(*_forward_call(settings, *arrays))


def _local_backward(settings: _Settings, axes: Axes, *arrays: Array) -> list[Array]:
    dx, *affine = _ffi.call("group_norm_backward", arrays, arrays[:3], settings[:1], settings[1:])
    return [dx, *(jax.lax.psum(affine, axes["batch"]) if axes.get("batch") else affine)]


def _names(x: Array) -> tuple[Names, ...]:
    """Of the input, the weight and the bias."""
    return ("batch", *[None] * (x.ndim - 1)), (None,), (None,)


def _forward(settings: _Settings, *arrays: Array) -> tuple[Array, Any]:
    names = _names(arrays[0])
    y, *statistics = Sharded(
        _local_forward, (settings,), names, (names[0], _STATISTIC, _STATISTIC)
    )(*arrays)
    return y, (arrays, statistics)


def _backward(settings: _Settings, saved: Any, dy: Array) -> tuple[Array, ...]:
    names = _names(dy)
    job = Sharded(_local_backward, (settings,), (*names, names[0], _STATISTIC, _STATISTIC), names)
    return tuple(job(*saved[0], dy, *saved[1]))


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _group_norm(settings: _Settings, x: Array, weight: Array, bias: Array) -> Array:
    return _forward(settings, x, weight, bias)[0]


_group_norm.defvjp(_forward, _backward)


def group_norm(
    x: Array,
    num_groups: int,
    weight: Array | None = None,
    bias: Array | None = None,
    eps: float = 1e-5,
    *,
    activation: Activation = None,
    channel_axis: int = -1,
) -> Array:
    """`optimcore.group_norm`, with the channels last unless told otherwise.

    It has a first derivative, in reverse mode.
    """
    x = _ffi.floating("group_norm", "x", x)
    if activation not in (None, "silu"):
        raise ValueError(f"group_norm: activation must be None or 'silu', got {activation!r}")
    eps = float(_ffi.static("group_norm: eps", eps))
    settings = _Settings(eps, num_groups, activation == "silu", channel_axis)
    channels = x.shape[channel_axis:][:1]
    affine = [
        jnp.full(channels, usual) if given is None else _ffi.floating("group_norm", name, given)
        for name, given, usual in (("weight", weight, 1.0), ("bias", bias, 0.0))
    ]
    arrays = x, *(value.astype(_ffi.wide_dtype(x)) for value in affine)
    _ffi.check(*_forward_call(settings, *arrays))
    # Outside the custom derivative, so that JAX sums the gradient of what the devices share.
    return _group_norm(settings, *(varying(array, *arrays) for array in arrays))
