"""Where the elements of a tensor are, when ranks share it. Nothing here imports torch."""

from typing import Any, NamedTuple

from . import _core
from ._types import Array


class Cut(NamedTuple):
    """One axis of a mesh, whose ranks divide one axis of a tensor."""

    mesh_axis: int
    ranks: int
    axis: int
    #: A strided shard takes its share of each of this many blocks, as of a fused gate and up.
    blocks: int


class Placement(NamedTuple):
    shape: tuple[int, ...]
    #: Of a DTensor.
    mesh: Any = None
    cuts: tuple[Cut, ...] = ()
    #: The axes of the mesh along which ranks hold copies.
    replica_axes: tuple[int, ...] = ()
    #: The process group that holds copies of a plain tensor.
    replica_group: Any = None
    #: Whether a wrapper has flattened it, so that `shape` is only that of this rank's piece.
    is_flat: bool = False

    @staticmethod
    def of_dtensor(tensor: Array) -> "Placement":
        mesh, cuts, replicated = tensor.device_mesh, [], []
        for i, (own, ranks) in enumerate(zip(tensor.placements, mesh.shape, strict=True)):
            if ranks > 1 and own.is_partial():
                raise TypeError("it is a partial DTensor; redistribute it first")
            if ranks > 1 and own.is_replicate():
                replicated.append(i)
            elif ranks > 1:
                cuts.append(Cut(i, ranks, own.dim, int(getattr(own, "split_factor", 1))))
        return Placement(tuple(tensor.shape), mesh, tuple(cuts), tuple(replicated))

    @property
    def shard_axes(self) -> tuple[int, ...]:
        return tuple(cut.mesh_axis for cut in self.cuts)

    @property
    def is_ambiguous(self) -> bool:
        """torch's wrappers and its checkpoints read two strided cuts of one axis differently."""
        strided = [cut.axis for cut in self.cuts if cut.blocks > 1]
        return len(strided) > len(set(strided))

    def _ranks_along(self, axes: tuple[int, ...]) -> tuple[int, int, int]:
        """An id for those ranks, ours among them in row-major order, and their number."""
        rank, size, coordinate = 0, 1, axes and self.mesh.get_coordinate()
        for axis in axes if coordinate else ():
            rank, size = rank * self.mesh.size(axis) + coordinate[axis], size * self.mesh.size(axis)
        return hash((self.mesh, axes)) | 1 if size > 1 else 0, rank, size

    def shard(self, rank: int | None = None) -> tuple[tuple[int, ...], list[Any]]:
        """The shape of that rank's part or of ours, and its blocks. Each is a block's offset in the
        part, its offset in the whole, and its shape."""
        rank = self._ranks_along(self.shard_axes)[1] if rank is None else rank
        return _core.shard_of(self.shape, [_core.MeshCut(*cut[1:]) for cut in self.cuts], rank)

    def for_core(self) -> _core.Placement:
        groups = list(map(self._ranks_along, (self.shard_axes, self.replica_axes)))
        if (copies := self.replica_group) is not None:
            groups[1] = id(copies), copies.rank(), copies.size()
        cuts = [_core.MeshCut(*cut[1:]) for cut in self.cuts]
        return _core.Placement(self.shape, cuts, *(_core.RankGroup(*own) for own in groups))


def local_part(tensor: Array) -> tuple[Array, bool]:
    """This rank's part of a DTensor, and whether that is less than the whole."""
    return tensor._local_tensor, bool(Placement.of_dtensor(tensor).cuts)
