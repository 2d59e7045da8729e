"""Per-example clipping. The batch may be sharded; an example's own axes may not."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from .._types import Array, Number, Tree
from . import _ffi
from ._sharding import Axes, Sharded


def _results(by_layer: bool, grads: Sequence[Array]) -> list[Any]:
    counts = jax.ShapeDtypeStruct((len(grads) if by_layer else 1, 2), jnp.int32)
    return [counts, *(jax.ShapeDtypeStruct(g.shape[1:], _ffi.wide_dtype(g)) for g in grads)]


def _local(by_layer: bool, uniform: bool, axes: Axes, limit: Array, *grads: Array) -> list[Array]:
    results = _ffi.call(
        "per_example_clip", [limit, *grads], _results(by_layer, grads), integers=[by_layer, uniform]
    )
    return list(jax.lax.psum(results, axes["batch"])) if axes.get("batch") else results


def _as_floating(x: Array) -> Array:
    return jnp.asarray(x, float) if jnp.issubdtype(jnp.result_type(x), jnp.integer) else x


def _clip(
    name: str, tree: Tree, limit: Number, by_layer: bool, uniform: bool
) -> tuple[Any, list[Array], Array]:
    grads, structure, paths = _ffi.flatten(name, "grads", jax.tree.map(_as_floating, tree))
    inputs, results = [_ffi.known(limit), *grads], _results(by_layer, grads)
    _ffi.check("per_example_clip", inputs, results, (), [by_layer, uniform], paths)
    whole = tuple((None,) * (g.ndim - 1) for g in grads)
    job = Sharded(
        _local,
        (by_layer, uniform),
        ((), *(("batch", *w) for w in whole)),
        ((None, None), *whole),
        (tuple(range(len(inputs))), *((0, i) for i in range(1, len(inputs)))) if by_layer else None,
    )
    counts, *sums = job(jnp.asarray(limit, float), *grads)
    return structure, sums, counts[:, 0]


def per_example_global_norm_clip(grads: Tree, l2_norm_clip: Number) -> tuple[Tree, Array]:
    """`optimcore.per_example_global_norm_clip`. The count is an int32."""
    name = "per_example_global_norm_clip"
    structure, sums, counts = _clip(name, grads, l2_norm_clip, False, True)
    return structure.unflatten(sums), counts[0]


def per_example_layer_norm_clip(
    grads: Tree, global_l2_norm_clip: Number, uniform: bool = True
) -> tuple[Tree, Tree]:
    """`optimcore.per_example_layer_norm_clip`. The counts are int32."""
    name = "per_example_layer_norm_clip"
    structure, sums, counts = _clip(name, grads, global_l2_norm_clip, True, bool(uniform))
    return structure.unflatten(sums), structure.unflatten(list(counts))
