"""Running a function on each device's own shards, which XLA would gather for a plain call."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import NamedSharding, PartitionSpec

from .._types import Array

#: A name for each axis of an array. Axes of one name are sharded alike, and None stays whole.
Names = tuple[str | None, ...]
#: The mesh axes that something is sharded over.
Spread = tuple[str, ...]
#: Those of each name.
Axes = dict[str | None, Spread]


def own_names(arrays: Sequence[Array]) -> tuple[Names, ...]:
    return tuple(tuple(f"t{i}x{k}" for k in range(x.ndim)) for i, x in enumerate(arrays))


def mesh_axes(axes: Axes, names: Names) -> Spread:
    return tuple(axis for name in names for axis in axes.get(name, ()))


# JAX has renamed both of these since 0.7.
_mark_varying = partial(jax.lax.pcast, to="varying") if hasattr(jax.lax, "pcast") else jax.lax.pvary


def _varying_axes(kind: Any) -> frozenset[str]:
    return frozenset(
        kind.manual_axis_type.varying if hasattr(kind, "manual_axis_type") else kind.vma
    )


def varying(x: Array, *others: Array) -> Array:
    """Inside `shard_map`, marks `x` as differing between devices wherever one of `others` does.

    JAX takes a result of the core to be the same on all devices, and would sum its gradient so.
    """
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return x
    own, *theirs = (_varying_axes(jax.typeof(array)) for array in (x, *others))
    return _mark_varying(x, tuple(sorted(frozenset().union(*theirs) - own)))


@dataclass(frozen=True)
class Sharded:
    """`local(*settings, axes, *shards)` gives the shards of the results, as a list."""

    local: Callable[..., list[Array]]
    settings: tuple[Any, ...]
    inputs: tuple[Names, ...]
    outputs: tuple[Names, ...]
    #: For each result, the numbers of the inputs that it depends on. By default that is all.
    sources: tuple[tuple[int, ...], ...] | None = None

    def __call__(self, *arrays: Array) -> list[Array]:
        mesh = jax.sharding.get_abstract_mesh()
        # Inside `shard_map` JAX tells no partitioning rule about auto axes, so XLA gathers those.
        if jax.device_count() == 1 or (mesh.manual_axes and not mesh.explicit_axes):
            results = self.on_shards({}, *arrays)
        else:
            results = _run(self, *arrays)
        sources = self.sources or [range(len(arrays))] * len(results)
        return [
            varying(result, *(arrays[i] for i in some))
            for result, some in zip(results, sources, strict=True)
        ]

    def on_shards(self, axes: Axes, *arrays: Array) -> list[Array]:
        return self.local(*self.settings, axes, *arrays)

    def plan(self, mesh: Any, arrays: Sequence[Any]) -> tuple[Any, list[Any], tuple[Any, ...]]:
        """The function for shards, and the specs of its results and inputs. Early inputs lead."""
        axes: Axes = {}
        lengths: dict[str | None, int] = {}  # What divides every axis of a name.
        for names, array in zip(self.inputs, arrays, strict=True):
            for name, length in zip(names, array.shape, strict=True):
                lengths[name] = math.gcd(length, lengths.get(name, 0))
        for names, array in zip(self.inputs, arrays, strict=True):
            spec = [*getattr(array.sharding, "spec", ()), *[None] * len(names)]
            for name, entry in zip(names, spec, strict=False):
                listed = () if entry is None else (entry,) if isinstance(entry, str) else entry
                spread = tuple(axis for axis in listed if mesh.shape[axis] > 1)
                # The padding of uneven shards would be counted.
                shards = math.prod(mesh.shape[axis] for axis in spread)
                possible = name is not None and lengths[name] % shards == 0
                axes.setdefault(name, spread if possible else ())
                if spread and not possible:
                    warnings.warn(
                        f"optimcore.jax gathers an array of shape {array.shape}: this operation "
                        f"cannot take it sharded as {array.sharding.spec}",
                        stacklevel=1,
                    )

        def specs(many: tuple[Names, ...]) -> list[Any]:
            return [PartitionSpec(*(axes.get(name) or None for name in names)) for names in many]

        return partial(self.on_shards, axes), specs(self.outputs), tuple(specs(self.inputs))

    def rule(self) -> str:
        whole = (f"w{i}" for i in range(10**9))
        sides = (
            [" ".join(n or next(whole) for n in names) for names in side]
            for side in (self.inputs, self.outputs)
        )
        return " -> ".join(map(", ".join, sides))


@partial(jax.jit, static_argnums=0)
def _run(job: Sharded, *arrays: Array) -> Any:
    types = list(map(jax.typeof, arrays))
    explicit = [t.sharding.mesh for t in types if t.sharding.mesh.explicit_axes]
    if explicit:
        mesh = explicit[0]
        if mesh.auto_axes:
            raise ValueError("optimcore.jax cannot take a mesh with both explicit and auto axes")
        local, out_specs, in_specs = job.plan(mesh, types)
        placed = [
            jax.sharding.reshard(x, NamedSharding(mesh, s))
            for x, s in zip(arrays, in_specs, strict=True)
        ]
        return jax.shard_map(
            local, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
        )(*placed)

    def partition(mesh: Any, shapes: Any, _: Any) -> Any:
        if mesh.empty:
            raise ValueError("optimcore.jax needs shardings with a mesh, such as NamedSharding")
        local, *specs = job.plan(mesh, shapes)
        return mesh, local, *jax.tree.map(partial(NamedSharding, mesh), specs)

    function = custom_partitioning(lambda *xs: job.on_shards({}, *xs))
    function.def_partition(
        partition,
        infer_sharding_from_operands=lambda *given: partition(*given)[2],  # Where Shardy is off.
        sharding_rule=job.rule(),
    )
    return jax.custom_batching.sequential_vmap(lambda *xs: function(*xs))(*arrays)
