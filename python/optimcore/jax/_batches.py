"""Per-example clipping. The batch may be sharded; an example's own axes may not."""

from typing import Any

import jax
import jax.numpy as jnp

from .._types import Array, Number, Tree
from . import _ffi
from ._sharding import Axes, Sharded


def _local(by_layer: bool, uniform: bool, axes: Axes, limit: Array, *grads: Array) -> list[Array]:
    counts = jax.ShapeDtypeStruct((len(grads) if by_layer else 1, 2), jnp.int32)
    sums = [jax.ShapeDtypeStruct(g.shape[1:], _ffi.wide_dtype(g)) for g in grads]
    results = _ffi.call(
        "per_example_clip", [limit, *grads], [counts, *sums], integers=[by_layer, uniform]
    )
    return list(jax.lax.psum(results, axes["batch"])) if axes.get("batch") else results


def _clip(
    name: str, tree: Tree, limit: Array, by_layer: bool, uniform: bool
) -> tuple[Any, list[Array], Array]:
    grads, structure = _ffi.flatten(f"{name}: grads", tree)
    if len({g.shape[:1] for g in grads}) != 1 or grads[0].ndim == 0:
        raise ValueError(
            f"{name}: grads must have one batch size along axis 0, "
            f"got the shapes {[g.shape for g in grads]}"
        )
    whole = tuple((None,) * (g.ndim - 1) for g in grads)
    job = Sharded(
        _local, (by_layer, uniform), ((), *(("batch", *w) for w in whole)), ((None, None), *whole)
    )
    counts, *sums = job(limit, *grads)
    return structure, sums, counts[:, 0]


def per_example_global_norm_clip(grads: Tree, l2_norm_clip: Number) -> tuple[Tree, Array]:
    """`optimcore.per_example_global_norm_clip`. The count is an int32."""
    name = "per_example_global_norm_clip"
    structure, sums, counts = _clip(
        name, grads, _ffi.non_negative(f"{name}: l2_norm_clip", l2_norm_clip), False, True
    )
    return structure.unflatten(sums), counts[0]


def per_example_layer_norm_clip(
    grads: Tree, global_l2_norm_clip: Number, uniform: bool = True
) -> tuple[Tree, Tree]:
    """`optimcore.per_example_layer_norm_clip`. The counts are int32."""
    name = "per_example_layer_norm_clip"
    limit = _ffi.non_negative(f"{name}: global_l2_norm_clip", global_l2_norm_clip)
    structure, sums, counts = _clip(name, grads, limit, True, bool(uniform))
    return structure.unflatten(sums), structure.unflatten(list(counts))
