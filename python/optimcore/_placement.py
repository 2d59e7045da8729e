"""Where the elements of a tensor are, when ranks share it. Nothing here imports torch."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ._types import Array

#: For each axis of a tensor, the runs of indices that a rank holds.
Runs = list[list[range]]


class Cut(NamedTuple):
    """One axis of a mesh, whose ranks divide one axis of a tensor."""

    mesh_axis: int
    ranks: int
    axis: int
    #: A strided shard takes its share of each of this many blocks, as of a fused gate and up.
    blocks: int


class Placement(NamedTuple):
    shape: tuple[int, ...]
    #: Of a DTensor. The ranks along its other axes than the `cuts` hold copies.
    mesh: Any = None
    cuts: tuple[Cut, ...] = ()
    #: Whether a wrapper has flattened it, so that `shape` is only that of this rank's piece.
    is_flat: bool = False

    @staticmethod
    def of_dtensor(tensor: Array) -> "Placement":
        mesh, cuts = tensor.device_mesh, []
        for i, (own, ranks) in enumerate(zip(tensor.placements, mesh.shape, strict=True)):
            if ranks > 1 and own.is_partial():
                raise TypeError("it is a partial DTensor; redistribute it first")
            if ranks > 1 and not own.is_replicate():
                cuts.append(Cut(i, ranks, own.dim, int(getattr(own, "split_factor", 1))))
        return Placement(tuple(tensor.shape), mesh, tuple(cuts))

    @property
    def coordinate(self) -> tuple[int, ...]:
        """Of this rank, along the `cuts`."""
        everywhere = self.mesh.get_coordinate()
        return tuple(everywhere[cut.mesh_axis] if everywhere else 0 for cut in self.cuts)

    @property
    def coordinates(self) -> list[tuple[int, ...]]:
        """Of all ranks that hold a part. A position in this list is a rank's number in the core."""
        return list(itertools.product(*(range(cut.ranks) for cut in self.cuts)))

    @property
    def is_ambiguous(self) -> bool:
        """torch's wrappers and its checkpoints read two strided cuts of one axis differently."""
        strided = [cut.axis for cut in self.cuts if cut.blocks > 1]
        return len(strided) > len(set(strided))

    def runs_at(self, coordinate: Sequence[int]) -> Runs:
        runs, postponed = [[range(length)] for length in self.shape], []
        for i, (cut, at) in enumerate(zip(self.cuts, coordinate, strict=True)):
            # FSDP2 uses a strided cut to say that it divides what tensor parallelism has cut.
            if (
                1
                < cut.blocks
                == math.prod(c.ranks for c in self.cuts[i + 1 :] if c.axis == cut.axis)
            ):
                postponed.append((cut, at))
                continue
            blocks = (_chunk(runs[cut.axis], cut.blocks, k) for k in range(cut.blocks))
            runs[cut.axis] = [run for block in blocks for run in _chunk(block, cut.ranks, at)]
        for cut, at in postponed:
            runs[cut.axis] = _chunk(runs[cut.axis], cut.ranks, at)
        return runs


def _chunk(runs: list[range], count: int, index: int) -> list[range]:
    """As `torch.chunk` would cut these indices."""
    length = -(-sum(map(len, runs)) // count)
    start, taken = index * length, []
    for run in runs:
        taken.append(run[max(start, 0) : max(start + length, 0)])
        start -= len(run)
    return [run for run in taken if run]


def blocks_in(runs: Runs) -> Iterator[tuple[tuple[slice, ...], tuple[slice, ...]]]:
    """For each block of a rank's part: its index in that part, and its index in the whole."""

    def along(axis: list[range]) -> Iterator[tuple[slice, slice]]:
        for run, end in zip(axis, itertools.accumulate(map(len, axis)), strict=True):
            yield slice(end - len(run), end), slice(run.start, run.stop)

    for pairs in itertools.product(*map(along, runs)):
        yield tuple(pair[0] for pair in pairs), tuple(pair[1] for pair in pairs)


def for_core(tensor: Array) -> tuple[Any, ...]:
    """The members of csrc/distributed/placement.h's `Placement`, for a DTensor."""
    own = Placement.of_dtensor(tensor)
    offset = [axis[0].start if axis else 0 for axis in own.runs_at(own.coordinate)]
    group = hash((own.mesh, *(cut.mesh_axis for cut in own.cuts))) | 1 if own.cuts else 0
    ranks, axes = own.coordinates, {1 << cut.axis for cut in own.cuts}
    return own.shape, offset, group, ranks.index(own.coordinate), len(ranks), sum(axes)


def local_part(tensor: Array) -> tuple[Array, bool]:
    """This rank's part of a DTensor, and whether that is less than the whole."""
    return tensor._local_tensor, bool(Placement.of_dtensor(tensor).cuts)
