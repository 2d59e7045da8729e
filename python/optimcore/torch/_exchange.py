"""What rules need of other ranks' shards: whole matrices for Muon, and sums for Adafactor."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from .. import _core
from .._dtensor import part_at, sharded_axes
from .._types import Array


class Transfer(NamedTuple):
    """See csrc/optim/shards.h."""

    param: Array
    owner: int
    axes: int
    local: _core.Buffer
    whole: _core.Buffer | None


class _Peers(NamedTuple):
    """The ranks that share a tensor, in their process group's order."""

    group: Any
    #: Each one's number as an owner, and its coordinate on the mesh's sharded axes.
    places: list[tuple[int, tuple[int, ...]]]


@functools.cache
def _group_of(world: Any, ranks: tuple[int, ...]) -> Any:
    """A mesh has a group for each of its axes, but none for several."""
    return dist.new_group(list(ranks), use_local_synchronization=True)


def _peers(param: Array) -> _Peers:
    mesh, axes = param.device_mesh, sharded_axes(param)
    ours = mesh.get_coordinate()
    grid = mesh.mesh[tuple(slice(None) if axis in axes else at for axis, at in enumerate(ours))]
    ranks = grid.flatten().tolist()
    group = (
        mesh.get_group(axes[0])
        if len(axes) == 1
        else _group_of(dist.group.WORLD, tuple(sorted(ranks)))
    )
    places = enumerate(itertools.product(*map(range, grid.shape)))
    return _Peers(group, sorted(places, key=lambda p: dist.get_group_rank(group, ranks[p[0]])))


def exchange(described: Sequence[tuple[Any, ...]], is_gather: bool) -> None:
    """One all-to-all for each dtype. All the parameters are spread over the same ranks."""
    transfers = list(map(Transfer._make, described))
    peers, device = _peers(transfers[0].param), transfers[0].param.device_mesh.device_type
    # For each dtype and each peer: our parts of its tensors, and its parts of ours.
    parts: dict[Any, tuple[list[list[Array]], list[list[Array]]]] = defaultdict(
        lambda: ([[] for _ in peers.places], [[] for _ in peers.places])
    )
    for param, owner, axes, local_buffer, whole_buffer in transfers:
        local = torch.from_dlpack(local_buffer)
        whole = None if whole_buffer is None else torch.from_dlpack(whole_buffer)
        ours, theirs = parts[local.dtype]
        for peer, (number, coordinate) in enumerate(peers.places):
            if number == owner:
                ours[peer].append(local)
            if whole is not None:
                part = enumerate(part_at(param, coordinate))
                theirs[peer].append(whole[*(s if axes >> k & 1 else slice(None) for k, s in part)])
    for dtype, (ours, theirs) in parts.items():
        sources, targets = (ours, theirs) if is_gather else (theirs, ours)
        sent, sent_sizes, sent_views = _packed(sources, dtype, device)
        received, received_sizes, received_views = _packed(targets, dtype, device)
        _copy(sent_views, list(itertools.chain(*sources)))
        dist.all_to_all_single(received, sent, received_sizes, sent_sizes, peers.group)
        _copy(list(itertools.chain(*targets)), received_views)


def add_up(described: Sequence[tuple[Any, ...]]) -> None:
    """One all-reduce for each axis of a mesh along which any of these is cut."""
    sums = defaultdict(list)
    for param, _, axes, buffer, _ in described:
        for mesh_axis in sharded_axes(param):
            if axes >> param.placements[mesh_axis].dim & 1:
                sums[param.device_mesh, mesh_axis].append(torch.from_dlpack(buffer))
    for (mesh, mesh_axis), parts in sums.items():
        joined = torch.cat(parts).to(mesh.device_type)
        dist.all_reduce(joined, group=mesh.get_group(mesh_axis))
        _copy(parts, list(joined.split([len(part) for part in parts])))


def _packed(
    lists: list[list[Array]], dtype: Any, device: str
) -> tuple[Array, list[int], list[Array]]:
    """A buffer for all of these tensors, each list's size in it, and a view for each tensor."""
    sizes = [sum(tensor.numel() for tensor in tensors) for tensors in lists]
    buffer = torch.empty(sum(sizes), dtype=dtype, device=device)
    shapes = [tensor.shape for tensor in itertools.chain(*lists)]
    flat = buffer.split(list(map(math.prod, shapes))) if shapes else ()
    return buffer, sizes, [part.view(shape) for part, shape in zip(flat, shapes, strict=True)]


def _copy(targets: list[Array], sources: list[Array]) -> None:
    if targets:
        torch._foreach_copy_(targets, sources)
