"""One call that steps some leaves' shards, as csrc/bindings/xla/step.cpp reads it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from .._types import Array
from . import _ffi
from ._groups import Group
from ._leaves import Leaf
from ._sharding import Axes, Names, Sharded, Spread, mesh_axes

#: One of a step's collectives: how many sums a leaf has in it, and the mesh axes that they span.
Sums = tuple[int, Spread]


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
    #: On shards, the core pauses once it has reached this many of its collectives.
    pauses: ClassVar[tuple[int, ...]] = (1,)
    #: Whether `scratch_for` is enough for this rule.
    has_bounded_scratch: ClassVar[bool] = True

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
        inputs += (None,), (None,), ()  # For what is `shared`.
        flat, structure = jax.tree.flatten((operands, shared))
        job = Sharded(Call._on_flat_shards, (self, structure), (*inputs,), (*outputs,), (*sources,))
        return self._results(job(*flat))

    def _on_flat_shards(self, structure: Any, axes: Axes, *arrays: Array) -> list[Array]:
        operands, shared = structure.unflatten(arrays)
        return list(jax.tree.leaves(self.on_shards(axes, shared, operands)))

    def _results(self, arrays: Sequence[Array], updates: Sequence[Array] = ()) -> list[Operands]:
        """From each leaf's weight and slots in turn, or only its slots if there are `updates`."""
        rest = iter(arrays)
        weights = iter(updates) if updates else rest
        return [Operands(next(weights), [next(rest) for _ in leaf.slots]) for leaf in self.leaves]

    def sums_of(self, axes: Axes, leaf: Leaf, shard: Array) -> list[Sums]:
        """For a rule that needs whole tensors. Most need only two norms of each."""
        return [(2, mesh_axes(axes, leaf.names))]

    def on_shards(self, axes: Axes, shared: Shared, operands: Sequence[Operands]) -> list[Operands]:
        if not self.groups[0].needs_whole_tensors:
            return self._launch(axes, shared, operands, [])
        grads = [x.grad for x in operands]
        sums = [self.sums_of(axes, *pair) for pair in zip(self.leaves, grads, strict=True)]
        alike: dict[tuple[Spread, ...], list[int]] = {}
        for i, own in enumerate(sums):
            alike.setdefault(tuple(spread for _, spread in own), []).append(i)
        results: dict[int, Operands] = {}
        for spreads, chosen in alike.items():
            sizes = (sum(sums[i][k][0] for i in chosen) for k in range(len(spreads)))
            together = list(zip(sizes, spreads, strict=True)) if any(spreads) else []
            call = replace(self, leaves=tuple(self.leaves[i] for i in chosen))
            found = call._launch(axes, shared, [operands[i] for i in chosen], together)
            results.update(zip(chosen, found, strict=True))
        return [results[i] for i in range(len(operands))]

    def _launch(
        self, axes: Axes, shared: Shared, operands: Sequence[Operands], sums: list[Sums]
    ) -> list[Operands]:
        """No call from XLA can wait for other devices, so `sums` cross between several calls, as
        csrc/distributed/relay.h describes."""
        grads, size = [x.grad for x in operands], len(operands)
        starts = [_first_index(axes, leaf) for leaf in self.leaves]
        words = jnp.zeros(size, jnp.uint32)
        if any(start is not None for start in starts):
            words = jnp.stack([jnp.uint32(0) if start is None else start for start in starts])
        inputs = [shared.numbers, jnp.concatenate([shared.seed, words]), *self._read(operands)]
        counts = jnp.tile(jnp.stack([shared.count, jnp.zeros_like(shared.count)]), (size, 1))
        buffers = [jnp.zeros((count, 2), _ffi.wide_dtype(*grads)) for count, _ in sums]
        updates, written = self._updates(operands), self._written(operands)
        are_shards = [bool(sums) or start is not None for start in starts]
        for known, wanted in pairwise((0, *(self.pauses if sums else ()), 0)):
            results = _ffi.call(
                self.groups[0].rule,
                inputs,
                updates,
                *self._attributes((len(sums), known, wanted), are_shards),
                in_place=[counts, *buffers, *written],
                scratch=_ffi.scratch_for(grads) if self.has_bounded_scratch and not sums else 0,
            )
            in_place = results[len(updates) + 1 :]
            buffers, written = in_place[: len(sums)], in_place[len(sums) :]
            for k in range(known, wanted):
                buffers[k] = jax.lax.psum(buffers[k], sums[k][1])
        return self._results(written, results[: len(updates)])

    def check(self, numbers: list[float], operands: Sequence[Operands], paths: list[str]) -> None:
        """Raises now what the call would raise when it runs."""
        size = len(operands)
        words = jax.ShapeDtypeStruct((2 + size,), jnp.float32)
        counts = jax.ShapeDtypeStruct((size, 2), jnp.int32)
        _ffi.check(
            self.groups[0].rule,
            [numbers, words, *self._read(operands)],
            [*self._updates(operands), counts, *self._written(operands)],
            *self._attributes((0, 0, 0), [False] * size),
            paths,
        )

    def _read(self, operands: Sequence[Operands]) -> list[Array]:
        return [a for x in operands for a in (x.grad, x.weight)[: 1 + self.writes_updates]]

    def _updates(self, operands: Sequence[Operands]) -> list[Any]:
        return [x.weight for x in operands if self.writes_updates]

    def _written(self, operands: Sequence[Operands]) -> list[Array]:
        return [a for x in operands for a in (x.weight, *x.slots)[self.writes_updates :]]

    def _attributes(
        self, relay: tuple[int, int, int], are_shards: list[bool]
    ) -> tuple[list[float], list[int]]:
        packed = [group.packed() for group in self.groups]
        traced = [(g, *places) for g, (_, own) in enumerate(packed) for places in own]
        integers = [*relay, self.writes_updates, self.measures, self.skips, len(traced)]
        integers += [*(n for triple in traced for n in triple), len(self.leaves)]
        for leaf, is_shard in zip(self.leaves, are_shards, strict=True):
            axes = leaf.layout.axes
            whole = ([leaf.shape[k] for k in axes] or [math.prod(leaf.shape)]) if is_shard else []
            integers += leaf.position, self.groups.index(leaf.group), len(axes), *axes
            integers += len(whole), *whole
        return [number for numbers, _ in packed for number in numbers], integers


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
