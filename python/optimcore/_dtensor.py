"""Which part of a DTensor each rank holds. Nothing here imports torch."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ._types import Array


class Shard(NamedTuple):
    """See csrc/optim/shards.h."""

    whole_shape: tuple[int, ...]
    offset: list[int]
    group_id: int
    rank: int
    ranks: int
    cut_axes: int


def sharded_axes(tensor: Array) -> tuple[int, ...]:
    """The axes of its mesh along which the ranks hold different parts."""
    shape = tensor.device_mesh.shape
    return tuple(
        i for i, p in enumerate(tensor.placements) if shape[i] > 1 and not p.is_replicate()
    )


def local_part(tensor: Array) -> tuple[Array, bool]:
    """This rank's part, and whether that is less than the whole."""
    axes = sharded_axes(tensor)
    if any(tensor.placements[axis].is_partial() for axis in axes):
        raise TypeError("it is a partial DTensor; redistribute it first")
    return tensor._local_tensor, bool(axes)


def part_at(tensor: Array, coordinate: Sequence[int]) -> list[slice]:
    """What a rank holds, by its `coordinate` on the mesh's `sharded_axes`."""
    parts = [slice(0, length) for length in tensor.shape]
    places = zip(sharded_axes(tensor), coordinate, strict=True)
    # FSDP2's strided shards divide the parts that tensor parallelism has made.
    for axis, at in sorted(places, key=lambda p: hasattr(tensor.placements[p[0]], "split_factor")):
        dim = tensor.placements[axis].dim
        start, stop = parts[dim].start, parts[dim].stop
        length = -(-(stop - start) // tensor.device_mesh.size(axis))
        parts[dim] = slice(min(start + at * length, stop), min(start + (at + 1) * length, stop))
    return parts


def describe_shard(tensor: Array) -> Shard:
    """Ranks are numbered row-major along the `sharded_axes`."""
    mesh, axes = tensor.device_mesh, sharded_axes(tensor)
    everywhere = mesh.get_coordinate() or [0] * mesh.ndim
    coordinate, sizes = [everywhere[axis] for axis in axes], [mesh.size(axis) for axis in axes]
    return Shard(
        whole_shape=tuple(tensor.shape),
        offset=[part.start for part in part_at(tensor, coordinate)],
        group_id=hash((mesh, axes)) | 1 if axes else 0,
        rank=sum(at * math.prod(sizes[i + 1 :]) for i, at in enumerate(coordinate)),
        ranks=math.prod(sizes),
        cut_axes=sum({1 << tensor.placements[axis].dim for axis in axes}),
    )
