"""Calls into the core, as csrc/bindings/xla describes them, and the checks that come first."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .. import _core
from .._types import Array, Number, Tree

if not hasattr(_core, "xla_handler"):
    raise ImportError("this optimcore was built without jaxlib, so it has no JAX support")

# With the version, so that a compilation cache never serves another release's calls.
_TARGETS = {False: f"optimcore_{_core.version}", True: f"optimcore_{_core.version}_replayable"}
_FLOATS = ("float64", "float32", "float16", "bfloat16")
#: XLA's time to compile a call grows faster than the number of its operands.
_TENSORS_PER_CALL = 64


@functools.cache
def _register() -> None:
    jax.devices()  # A handler that is refused before the backends start would break them.
    for platform in ("cpu", "CUDA"):
        for replayable, target in _TARGETS.items():
            handler = _core.xla_handler(platform == "CUDA", replayable)
            jax.ffi.register_ffi_target(target, handler, platform)


def scratch_for(tensors: Sequence[Array]) -> int:
    """Bytes that hold the tables and partial sums of a step or a norm, with room to spare."""
    return 4096 + sum(1024 + x.size // 256 for x in tensors)


def call(
    operation: str,
    inputs: Sequence[Array],
    outputs: Sequence[Any],
    numbers: Sequence[float] = (),
    integers: Sequence[int] = (),
    in_place: bool = False,
    scratch: int = 0,
) -> list[Array]:
    """`outputs` have shapes and dtypes. `in_place` passes them last, as arrays to write over.

    A call that brings its `scratch` can be part of a CUDA graph, and then costs the host nothing.
    """
    _register()
    results = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in outputs]
    if scratch:
        results.append(jax.ShapeDtypeStruct((scratch,), np.uint8))
    run = jax.ffi.ffi_call(
        _TARGETS[scratch > 0],
        results,
        vmap_method="sequential",
        input_output_aliases={len(inputs) + i: i for i in range(len(outputs)) if in_place},
    )
    return list(
        run(
            *inputs,
            *outputs if in_place else (),
            operation=operation,
            numbers=np.array(numbers or [0], np.float64),
            integers=np.array(integers or [0], np.int64),
        )[: len(outputs)]
    )


def batches(count: int) -> Iterator[slice]:
    return (slice(i, i + _TENSORS_PER_CALL) for i in range(0, count, _TENSORS_PER_CALL))


def wide_dtype(*arrays: Array) -> Any:
    """What these are computed in."""
    return np.dtype(np.float64 if any(x.dtype == np.float64 for x in arrays) else np.float32)


def floating(where: str, value: Array) -> Array:
    array = jnp.asarray(value)
    if array.dtype.name not in _FLOATS:
        raise TypeError(f"{where} must be float64, float32, float16 or bfloat16, got {array.dtype}")
    return array


def flatten(where: str, tree: Tree) -> tuple[list[Array], Any]:
    leaves, structure = jax.tree.flatten_with_path(tree)
    return [floating(where + jax.tree_util.keystr(path), x) for path, x in leaves], structure


def matching(where: str, tree: Tree, like: Sequence[Array], structure: Any) -> list[Array]:
    """The leaves of a tree that must have this structure, and the shapes of `like`."""
    leaves, own = flatten(where, tree)
    if own != structure:
        raise ValueError(f"{where} must have the structure {structure}, got {own}")
    for (path, _), x, other in zip(jax.tree.leaves_with_path(tree), leaves, like, strict=True):
        name = where + jax.tree_util.keystr(path)
        if x.shape != other.shape:
            raise ValueError(f"{name} must have shape {other.shape}, got {x.shape}")
        if x.dtype != other.dtype and {x.itemsize, other.itemsize} != {2, 4}:
            raise TypeError(f"{name} must be {other.dtype}, got {x.dtype}")
    return leaves


def static(where: str, value: Number) -> Any:
    if isinstance(value, jax.core.Tracer) or callable(value):
        raise TypeError(
            f"{where} must be a plain number, not traced or a schedule; "
            "with optax.inject_hyperparams, list it in static_args"
        )
    return value


def non_negative(where: str, value: Number) -> Array:
    """As a 0-d array. A traced one can be checked only when it runs, and only on the CPU."""
    if np.shape(value) != ():
        raise ValueError(f"{where} must be a single number, got shape {np.shape(value)}")
    if not isinstance(value, jax.core.Tracer) and not float(value) >= 0:
        raise ValueError(f"{where} must be at least 0, got {value}")
    return jnp.asarray(value, float)
