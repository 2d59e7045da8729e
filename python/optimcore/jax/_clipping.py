"""The clipping transformations.

Each has two forms. The core's does all in one call. The other multiplies by factors made from the
core's norms: it gives the derivatives, and serves several devices.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from .. import _core
from .._types import Array, Axis, Number, Tree
from . import _ffi
from ._norms import global_norm, tensor_norms, unitwise_norm

#: Takes the limit, the gradients and the weights.
Composed = Callable[[Array, list[Array], list[Array]], list[Array]]


def _transformation(
    name: str, limit: Number, composed: Composed, eps: float | None = None, axis: Axis = None
) -> Any:
    """With `eps` it is the adaptive clip."""

    def encoded_axes(params: list[Array]) -> list[int]:
        return _core.unit_axes(params[0].shape, axis)[0] if params else [0]

    def check(grads: list[Array], params: list[Array], paths: list[str]) -> None:
        inputs = [_ffi.known(limit), *grads, *params]
        _ffi.check(name, inputs, grads, [eps or 0], encoded_axes(params), paths)

    check([], [], [])

    @jax.custom_jvp
    def fused(limit: Array, grads: list[Array], params: list[Array]) -> list[Array]:
        parts: Sequence[slice] = (
            [slice(None)] if name == "clip_by_global_norm" else list(_ffi.calls_for(len(grads)))
        )
        return [
            clipped
            for part in parts
            for clipped in _ffi.call(
                name,
                [limit, *grads[part], *params[part]],
                grads[part],
                [eps or 0],
                encoded_axes(params),
            )
        ]

    fused.defjvp(
        lambda primals, tangents: (fused(*primals), jax.jvp(composed, primals, tangents)[1])
    )

    def update(updates: Tree, state: Any, params: Tree = None) -> tuple[Tree, Any]:
        grads, structure, paths = flat = _ffi.flatten(name, "updates", updates)
        if eps is not None and params is None:
            raise ValueError(f"{name}: update needs params")
        weights = [] if eps is None else _ffi.flatten(name, "params", params, flat).leaves
        if not grads:
            return updates, state
        check(grads, weights, paths)
        form = fused if jax.device_count() == 1 else composed
        return structure.unflatten(form(jnp.asarray(limit, float), grads, weights)), state

    return optax.GradientTransformation(lambda _: optax.EmptyState(), update)


def _scaled(grad: Array, norm: Array, limit: Array, least: float = 0) -> Array:
    clips = jnp.isfinite(norm) & (norm > limit)
    factor = jnp.where(clips, limit / jnp.maximum(jnp.where(clips, norm, 1), least), 1)
    return (grad * factor).astype(grad.dtype)


def clip(max_delta: Number) -> Any:
    """`optimcore.clip`, as an `optax.GradientTransformation`."""

    def composed(limit: Array, grads: list[Array], _: list[Array]) -> list[Array]:
        return [jnp.clip(g, -limit, limit).astype(g.dtype) for g in grads]

    return _transformation("clip", max_delta, composed)


def clip_by_global_norm(max_norm: Number) -> Any:
    """`optimcore.clip_by_global_norm`. An optimizer's `max_grad_norm` does the same for less."""

    def composed(limit: Array, grads: list[Array], _: list[Array]) -> list[Array]:
        norm = global_norm(grads)
        return [_scaled(g, norm, limit) for g in grads]

    return _transformation("clip_by_global_norm", max_norm, composed)


def clip_by_block_rms(threshold: Number) -> Any:
    """`optimcore.clip_by_block_rms`, as an `optax.GradientTransformation`."""

    def composed(limit: Array, grads: list[Array], _: list[Array]) -> list[Array]:
        norms = tensor_norms(grads, 2.0)
        return [_scaled(g, norms[i], limit * math.sqrt(g.size)) for i, g in enumerate(grads)]

    return _transformation("clip_by_block_rms", threshold, composed)


def adaptive_grad_clip(clipping: Number, eps: float = 1e-3, axis: Axis = None) -> Any:
    """`optimcore.adaptive_grad_clip`, as an `optax.GradientTransformation`."""
    _ffi.static("adaptive_grad_clip: eps", eps)

    def composed(limit: Array, grads: list[Array], params: list[Array]) -> list[Array]:
        limits = (limit * jnp.maximum(unitwise_norm(p, axis), eps) for p in params)
        return [
            _scaled(g, unitwise_norm(g, axis), most, 1e-6)
            for g, most in zip(grads, limits, strict=True)
        ]

    return _transformation("adaptive_grad_clip", clipping, composed, float(eps), axis)
