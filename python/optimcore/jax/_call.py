"""One call that steps some leaves' shards, as csrc/bindings/xla/step.cpp reads it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from .._types import Array
from . import _ffi
from ._groups import Group
from ._leaves import Leaf
from ._sharding import Axes, Names, Sharded, combine_rows, mesh_axes

_WHOLE, _FIRST, _SECOND = range(3)


class Shared(NamedTuple):
    """What every leaf's step depends on."""

    #: The vector that `Traced` options point into.
    numbers: Array
    #: Two uint32 words.
    seed: Array
    count: Array


class Operands(NamedTuple):
    """One leaf's arrays. A result has the new weight or the update as `weight`, and no `grad`."""

    weight: Array
    slots: Sequence[Array]
    grad: Array = None


@dataclass(frozen=True)
class Call:
    """The leaves of `groups` all follow one rule."""

    groups: tuple[Group, ...]
    leaves: tuple[Leaf, ...]
    writes_updates: bool
    measures: bool
    skips: bool

    def __call__(self, shared: Shared, operands: Sequence[Operands]) -> list[Operands]:
        inputs: list[Names] = []
        outputs: list[Names] = []
        sources: list[tuple[int, ...]] = []
        for leaf in self.leaves:
            names = leaf.names, *map(leaf.names_of, leaf.slots)
            own = range(len(inputs), len(inputs) + len(names) + 1)
            sources += [(*own, -3, -2, -1)] * len(names)
            inputs += *names, leaf.names
            outputs += names
        job = Sharded(
            type(self)._on_flat_shards,
            (self,),
            (*inputs, (None,), (None,), ()),
            tuple(outputs),
            tuple(sources),
        )
        flat = [x for weight, slots, grad in operands for x in (weight, *slots, grad)]
        return self._regrouped(job(*flat, *shared), has_grads=False)

    def _regrouped(self, arrays: Sequence[Array], has_grads: bool) -> list[Operands]:
        rest = iter(arrays)
        return [
            Operands(
                next(rest), [next(rest) for _ in leaf.slots], next(rest) if has_grads else None
            )
            for leaf in self.leaves
        ]

    def _on_flat_shards(self, axes: Axes, *arrays: Array) -> list[Array]:
        operands = self._regrouped(arrays, has_grads=True)
        results = self.on_shards(axes, Shared(*arrays[-3:]), operands)
        return [x for weight, slots, _ in results for x in (weight, *slots)]

    @property
    def has_bounded_scratch(self) -> bool:
        """Whether `scratch_for` is enough for this rule."""
        return True

    def on_shards(self, axes: Axes, shared: Shared, operands: Sequence[Operands]) -> list[Operands]:
        grads, size = [x.grad for x in operands], len(operands)
        spreads = [mesh_axes(axes, leaf.names) for leaf in self.leaves]
        in_parts = self.groups[0].schema.needs_whole_tensors and any(spreads)
        starts = [_first_index(axes, leaf) for leaf in self.leaves]
        words = jnp.zeros(size, jnp.uint32)
        if any(start is not None for start in starts):
            words = jnp.stack([jnp.uint32(0) if start is None else start for start in starts])
        inputs = [shared.numbers, jnp.concatenate([shared.seed, words]), *self._read(operands)]
        counts = jnp.tile(jnp.stack([shared.count, jnp.zeros_like(shared.count)]), (size, 1))
        sums = jnp.zeros((size * in_parts, 2), _ffi.wide_dtype(*grads))
        updates, written = self._updates(operands), self._written(operands)
        replayable = self.has_bounded_scratch and not in_parts
        for part in (_FIRST, _SECOND) if in_parts else (_WHOLE,):
            results = _ffi.call(
                self.groups[0].rule,
                inputs,
                updates,
                *self._attributes(part, [start is not None for start in starts]),
                in_place=[counts, sums, *written],
                scratch=_ffi.scratch_for(grads) if replayable else 0,
            )
            _, sums, *written = results[len(updates) :]
            if part == _FIRST:
                sums = combine_rows(sums, spreads, jax.lax.psum)
        rest, moved = iter(written), iter(results)
        return [
            Operands(next(moved if self.writes_updates else rest), [next(rest) for _ in leaf.slots])
            for leaf in self.leaves
        ]

    def check(self, numbers: list[float], operands: Sequence[Operands], paths: list[str]) -> None:
        """Raises now what the call would raise when it runs."""
        size = len(operands)
        words, sums = (jax.ShapeDtypeStruct(s, jnp.float32) for s in ((2 + size,), (0, 2)))
        counts = jax.ShapeDtypeStruct((size, 2), jnp.int32)
        _ffi.check(
            self.groups[0].rule,
            [numbers, words, *self._read(operands)],
            [*self._updates(operands), counts, sums, *self._written(operands)],
            *self._attributes(_WHOLE, [False] * size),
            paths,
        )

    def _read(self, operands: Sequence[Operands]) -> list[Array]:
        return [a for x in operands for a in (x.grad, x.weight)[: 1 + self.writes_updates]]

    def _updates(self, operands: Sequence[Operands]) -> list[Any]:
        return [x.weight for x in operands if self.writes_updates]

    def _written(self, operands: Sequence[Operands]) -> list[Array]:
        return [a for x in operands for a in (x.weight, *x.slots)[self.writes_updates :]]

    def _attributes(self, part: int, are_shards: list[bool]) -> tuple[list[float], list[int]]:
        traced = [(g, *places) for g, group in enumerate(self.groups) for places in group.traced()]
        integers = [part, self.writes_updates, self.measures, self.skips, len(traced)]
        integers += [*(n for triple in traced for n in triple), len(self.leaves)]
        for leaf, is_shard in zip(self.leaves, are_shards, strict=True):
            axes = leaf.layout.axes
            whole = [leaf.shape[k] for k in axes if is_shard]
            integers += leaf.position, self.groups.index(leaf.group), len(axes), *axes
            integers += len(whole), *whole
        return [number for group in self.groups for number in group.packed()], integers


def _first_index(axes: Axes, leaf: Leaf) -> Array | None:
    """Of this device's shard in the whole leaf, modulo 2^32, if its rounding noise needs that."""
    if not (leaf.rounds_stochastically and mesh_axes(axes, leaf.names)):
        return None
    first = jnp.uint32(0)
    for k, name in enumerate(leaf.names):
        if spread := axes.get(name):
            apart = math.prod(leaf.shape[k:]) // jax.lax.axis_size(spread)
            first += jax.lax.axis_index(spread).astype(jnp.uint32) * jnp.uint32(apart % 2**32)
    return first
