"""Norms over all shards, with their derivatives."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from .. import _core
from .._types import Array, Axis, Tree
from ..state.slots import Shape
from . import _ffi
from ._sharding import Axes, Names, Sharded, Spread, mesh_axes, own_names


def _across(order: float, norms: Array, spread: Spread) -> Array:
    """The norm of the devices' norms, in units of the largest so that no power overflows."""
    peak = jax.lax.pmax(jnp.where(jnp.isnan(norms), 0, norms), spread)
    unit = jnp.where((peak > 0) & jnp.isfinite(peak), peak, 1)
    if order == math.inf:
        return peak + jax.lax.psum(jnp.where(jnp.isnan(norms), norms, 0), spread)
    return unit * jax.lax.psum((norms / unit) ** order, spread) ** (1 / order)


def norms_of_shards(order: float, spreads: Sequence[Spread], arrays: Sequence[Array]) -> Array:
    """Each array is this device's shard of one that lies along its entry of `spreads`."""
    out = jax.ShapeDtypeStruct((len(arrays),), _ffi.wide_dtype(*arrays))
    (norms,) = _ffi.call("tensor_norms", arrays, [out], [order], scratch=_ffi.scratch_for(arrays))
    for spread in dict.fromkeys(filter(None, spreads)):
        chosen = jnp.array([other == spread for other in spreads])
        norms = jnp.where(chosen, _across(order, norms, spread), norms)
    return norms


def _local_norms(order: float, axes: Axes, *arrays: Array) -> list[Array]:
    spreads = [mesh_axes(axes, names) for names in own_names(arrays)]
    return [norms_of_shards(order, spreads, arrays)]


def _slope(x: Array, norm: Array, order: float) -> Array:
    """Of a norm along each element. It is zero at zero."""
    share = x / jnp.where(norm > 0, norm, 1)
    if order == math.inf:
        peaks = jnp.abs(x) == norm
        return jnp.sign(x) * peaks / jnp.maximum(peaks.sum(), 1)
    if order == 2:
        return share
    return jnp.where(x == 0, 0, jnp.sign(x) * jnp.abs(share) ** (order - 1))


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def tensor_norms(arrays: list[Array], order: float) -> Array:
    some = [arrays[part] for part in _ffi.calls_for(len(arrays))]
    return jnp.concatenate(
        [Sharded(_local_norms, (order,), own_names(xs), ((None,),))(*xs)[0] for xs in some]
    )


@tensor_norms.defjvp
def _tensor_norms_jvp(order: float, primals: Any, tangents: Any) -> tuple[Array, Array]:
    norms = tensor_norms(primals[0], order)
    pairs = enumerate(zip(primals[0], tangents[0], strict=True))
    return norms, jnp.stack([(_slope(x, norms[i], order) * dx).sum() for i, (x, dx) in pairs])


def global_norm(updates: Tree, ord: float = 2) -> Array:
    """The norm of all arrays together. `ord` is any number above 0, or infinity."""
    order = float(_ffi.static("global_norm: ord", ord))
    _ffi.check("tensor_norms", [0.0], [jax.ShapeDtypeStruct((1,), jnp.float64)], [order])
    arrays = _ffi.flatten("global_norm", "updates", updates).leaves
    if not arrays:
        return jnp.zeros((), jnp.float32)
    return tensor_norms([tensor_norms(arrays, order)], order)[0]


def unit_norms_of_shard(spanned: Shape, names: Names, axes: Axes, x: Array) -> list[Array]:
    out = jax.ShapeDtypeStruct(x.shape, _ffi.wide_dtype(x))
    (norms,) = _ffi.call("unitwise_norm", [x], [out], integers=_core.unit_axes(x.shape, spanned)[0])
    if spread := mesh_axes(axes, tuple(names[k] for k in spanned)):
        one_each = norms[tuple(slice(1 if k in spanned else None) for k in range(x.ndim))]
        norms = jnp.broadcast_to(_across(2, one_each, spread), x.shape)
    return [norms]


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def _unit_norms(x: Array, spanned: tuple[int, ...]) -> Array:
    names = own_names([x])
    return Sharded(unit_norms_of_shard, (spanned, *names), names, names)(x)[0]


@_unit_norms.defjvp
def _unit_norms_jvp(spanned: tuple[int, ...], primals: Any, tangents: Any) -> tuple[Array, Array]:
    norms = _unit_norms(primals[0], spanned)
    change = (_slope(primals[0], norms, 2) * tangents[0]).sum(spanned, keepdims=True)
    return norms, jnp.zeros_like(norms) + change


def unitwise_norm(x: Array, axis: Axis = None) -> Array:
    """`optimcore.unitwise_norm`."""
    x = _ffi.floating("unitwise_norm", "x", x)
    return _unit_norms(x, tuple(_core.unit_axes(x.shape, axis)[1]))
