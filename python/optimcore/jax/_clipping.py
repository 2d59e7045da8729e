"""The clipping transformations.

Each has two forms. The fused one is a single call into the core. The composed one multiplies by
factors made from the core's norms: it gives the derivatives, and serves sharded gradients.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from .. import _core
from .._types import Array, Axis, Number, Tree
from ..state.slots import Shape
from . import _ffi
from ._norms import global_norm, norms_of_shards, unit_norms_of_shard, unitwise_norm
from ._sharding import Axes, Sharded, mesh_axes, own_names


class _Norms(NamedTuple):
    """How the composed form measures whole gradients, whether it is given those or shards."""

    each: Callable[[Sequence[Array]], Sequence[Array]]
    total: Callable[[Sequence[Array]], Array]
    #: Takes a leaf's number, the axes that a unit spans, and that leaf's gradient or weight.
    units: Callable[[int, Shape, Array], Array]


_OF_WHOLE = _Norms(
    lambda grads: [*map(global_norm, grads)], global_norm, lambda _, axes, x: unitwise_norm(x, axes)
)


def _of_shards(axes: Axes, shards: Sequence[Array]) -> _Norms:
    names = own_names(shards)
    each = partial(norms_of_shards, 2.0, [mesh_axes(axes, leaf) for leaf in names])
    return _Norms(
        each,
        lambda grads: norms_of_shards(2.0, [()], [each(grads)])[0],
        lambda i, spanned, x: unit_norms_of_shard(spanned, names[i], axes, x)[0],
    )


def scaled(grad: Array, norm: Array, limit: Array, least: float = 0) -> Array:
    """`grad` scaled down from `norm` to `limit`."""
    clips = jnp.isfinite(norm) & (norm > limit)
    factor = jnp.where(clips, limit / jnp.maximum(jnp.where(clips, norm, 1), least), 1)
    return (grad * factor).astype(grad.dtype)


@dataclass(frozen=True)
class _Clip:
    """One call. Its arrays are the limit, the gradients and, for the adaptive clip, the weights."""

    name: str
    #: Of the whole gradients.
    shapes: tuple[Shape, ...]
    eps: float | None
    axis: Axis

    def attributes(self) -> tuple[list[float], list[int]]:
        has_units = self.eps is not None and self.shapes
        return [self.eps or 0], _core.unit_axes(self.shapes[0], self.axis)[0] if has_units else [0]

    def composed(self, norms: _Norms, limit: Array, *arrays: Array) -> list[Array]:
        grads, params = arrays[: len(self.shapes)], arrays[len(self.shapes) :]
        if self.name == "clip":
            return [jnp.clip(g, -limit, limit).astype(g.dtype) for g in grads]
        if self.name == "clip_by_global_norm":
            norm = norms.total(grads)
            return [scaled(g, norm, limit) for g in grads]
        if self.name == "clip_by_block_rms":
            each, roots = norms.each(grads), [math.prod(shape) ** 0.5 for shape in self.shapes]
            return [scaled(g, each[i], limit * roots[i]) for i, g in enumerate(grads)]
        clipped = []
        for i, shape in enumerate(self.shapes):
            units = partial(norms.units, i, tuple(_core.unit_axes(shape, self.axis)[1]))
            most = limit * jnp.maximum(units(params[i]), self.eps or 0)
            clipped.append(scaled(grads[i], units(grads[i]), most, 1e-6))
        return clipped

    def on_shards(self, axes: Axes, limit: Array, *arrays: Array) -> list[Array]:
        grads = arrays[: len(self.shapes)]
        if any(axes.values()) and self.name != "clip":
            return self.composed(_of_shards(axes, grads), limit, *arrays)
        return _ffi.call(self.name, [limit, *arrays], grads, *self.attributes())


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _clipped(clip: _Clip, limit: Array, *arrays: Array) -> list[Array]:
    count = len(clip.shapes)
    names = own_names(arrays[:count])
    own = tuple((0, *range(1 + i, 1 + len(arrays), count)) for i in range(count))
    sources = None if clip.name == "clip_by_global_norm" else own
    inputs = ((), *names * (len(arrays) // count))
    return Sharded(_Clip.on_shards, (clip,), inputs, names, sources)(limit, *arrays)


@_clipped.defjvp
def _clipped_jvp(clip: _Clip, primals: Any, tangents: Any) -> tuple[list[Array], list[Array]]:
    composed = partial(clip.composed, _OF_WHOLE)
    return _clipped(clip, *primals), jax.jvp(composed, primals, tangents)[1]


def _transformation(name: str, limit: Number, eps: float | None = None, axis: Axis = None) -> Any:
    """With `eps` it is the adaptive clip."""

    def call_for(grads: list[Array]) -> _Clip:
        return _Clip(name, tuple(g.shape for g in grads), eps, axis)

    def check(grads: list[Array], params: list[Array], paths: list[str]) -> None:
        inputs = [_ffi.known(limit), *grads, *params]
        _ffi.check(name, inputs, grads, *call_for(grads).attributes(), paths)

    check([], [], [])

    def update(updates: Tree, state: Any, params: Tree = None) -> tuple[Tree, Any]:
        grads, structure, paths = flat = _ffi.flatten(name, "updates", updates)
        if eps is not None and params is None:
            raise ValueError(f"{name}: update needs params")
        weights = [] if eps is None else flat.weights_for(name, params)[1].leaves
        if not grads:
            return updates, state
        check(grads, weights, paths)
        most = len(grads) if name == "clip_by_global_norm" else _ffi.TENSORS_PER_CALL
        clipped = []
        for part in _ffi.calls_for(len(grads), most):
            some = grads[part]
            clipped += _clipped(call_for(some), jnp.asarray(limit, float), *some, *weights[part])
        return structure.unflatten(clipped), state

    return optax.GradientTransformation(lambda _: optax.EmptyState(), update)


def clip(max_delta: Number) -> Any:
    """`optimcore.clip`, as an `optax.GradientTransformation`."""
    return _transformation("clip", max_delta)


def clip_by_global_norm(max_norm: Number) -> Any:
    """`optimcore.clip_by_global_norm`. An optimizer's `max_grad_norm` does the same for less."""
    return _transformation("clip_by_global_norm", max_norm)


def clip_by_block_rms(threshold: Number) -> Any:
    """`optimcore.clip_by_block_rms`, as an `optax.GradientTransformation`."""
    return _transformation("clip_by_block_rms", threshold)


def adaptive_grad_clip(clipping: Number, eps: float = 1e-3, axis: Axis = None) -> Any:
    """`optimcore.adaptive_grad_clip`, as an `optax.GradientTransformation`."""
    _ffi.static("adaptive_grad_clip: eps", eps)
    axis = tuple(axis) if isinstance(axis, list) else axis  # It must be hashable.
    return _transformation("adaptive_grad_clip", clipping, float(eps), axis)
