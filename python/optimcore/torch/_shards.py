"""Tensors that lie on several devices or ranks."""

import sys
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from .. import _core, _dtensor
from .._slots import dense_strides, summed_shape
from .._types import Array


def is_dtensor(tensor: Array) -> bool:
    return isinstance(tensor, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def local(tensor: Array) -> Array:
    return tensor._local_tensor if is_dtensor(tensor) else tensor


def as_real(tensor: Array, for_reading: bool = False) -> Array:
    """A complex tensor as a view with a last axis of two. Any other value stays as it is."""
    if not (torch.is_tensor(tensor) and tensor.is_complex()):
        return tensor
    if is_dtensor(tensor):
        raise TypeError("complex DTensors are not supported: keep a last axis of two reals instead")
    return torch.view_as_real(tensor.detach().resolve_conj() if for_reading else tensor.detach())


def sharded_axes(tensor: Array) -> tuple[int, ...]:
    return _dtensor.sharded_axes(tensor) if is_dtensor(tensor) else ()


def wrap(part: Array, like: Array, summed_axes: Collection[int] = ()) -> Array:
    """`part` as this rank's share of a tensor that is spread as `like` is, but for `summed_axes`,
    where it has length 1."""
    if not is_dtensor(like):
        return part
    from torch.distributed.tensor import DTensor, Replicate

    meta, placements = like._spec.tensor_meta._replace(dtype=part.dtype), like.placements
    if summed_axes:
        shape = torch.Size(summed_shape(like.shape, summed_axes))
        meta = meta._replace(shape=shape, stride=dense_strides(shape, range(len(shape))))
        placements = tuple(
            Replicate() if getattr(p, "dim", None) in summed_axes else p for p in placements
        )
    # The constructor, because `from_local` would move an offloaded part to the mesh's device.
    return DTensor(part, type(like._spec)(like.device_mesh, placements, meta), requires_grad=False)


def copy_into(target: Array, value: Array) -> None:
    """Between tensors of one shape, however each is spread."""
    if is_dtensor(target) and not is_dtensor(value):
        from torch.distributed.tensor import distribute_tensor

        value = distribute_tensor(value, target.device_mesh, target.placements, src_data_rank=None)
    elif is_dtensor(target):
        value = value.redistribute(target.device_mesh, target.placements)
    elif is_dtensor(value):
        value = value.full_tensor()
    local(target).detach().copy_(local(value))


def aligned_grad(param: Array) -> Array | None:
    """Its gradient, spread as it is. Tensor parallelism leaves some as partial sums."""
    grad = param.grad
    if grad is None or not is_dtensor(param):
        return grad
    if not is_dtensor(grad):
        raise TypeError("the gradient of a DTensor must be a DTensor")
    if grad.placements == param.placements:
        return grad
    return grad.redistribute(param.device_mesh, param.placements)


class Reduction:
    """Combines the core's totals, which have a row for each tensor, over the tensors' shards."""

    def __init__(self, rows: dict[tuple[Any, tuple[int, ...]], list[int]]) -> None:
        """`rows` lists, for each mesh and its sharded axes, the tensors that are spread so."""
        self._spreads = [
            (mesh.device_type, [mesh.get_group(axis) for axis in axes], _runs(chosen))
            for (mesh, axes), chosen in rows.items()
        ]

    def __call__(self, buffer: _core.Buffer, by_maximum: bool) -> None:
        totals = torch.from_dlpack(buffer)
        if by_maximum:
            totals = totals.view(torch.int64)  # As bits, NaN is the largest on every backend.
        operation = torch.distributed.ReduceOp.MAX if by_maximum else torch.distributed.ReduceOp.SUM
        for device, groups, runs in self._spreads:
            # Slices, because an index tensor would have to wait for its copy to the GPU.
            parts = [totals] if runs == [(0, len(totals))] else [totals[a:b] for a, b in runs]
            joined = (torch.cat(parts) if len(parts) > 1 else parts[0]).to(device)
            for group in groups:
                torch.distributed.all_reduce(joined, operation, group)
            if joined is not parts[0]:
                torch._foreach_copy_(parts, joined.split([len(part) for part in parts]))

    def any(self, found: Array) -> Array:
        """Above zero if `found` is on any rank that holds a shard."""
        if not torch.is_tensor(found):
            return found
        total = found
        for device, groups, _ in self._spreads:
            total = total.to(device, copy=True)
            for group in groups:
                torch.distributed.all_reduce(total, group=group)
        return total.to(found.device)


def reduction_of_rows(tensors: Mapping[int, Array | None]) -> Reduction | None:
    """For these tensors, by their rows. None if none has shards."""
    rows: dict[tuple[Any, tuple[int, ...]], list[int]] = defaultdict(list)
    for row, tensor in tensors.items():
        if tensor is not None and (axes := sharded_axes(tensor)):
            rows[tensor.device_mesh, axes].append(row)
    return Reduction(rows) if rows else None


def reduction_of(tensors: Sequence[Array | None]) -> Reduction | None:
    return reduction_of_rows(dict(enumerate(tensors)))


def _runs(rows: list[int]) -> list[tuple[int, int]]:
    present = set(rows)
    ends = (row + 1 for row in rows if row + 1 not in present)
    return list(zip((row for row in rows if row - 1 not in present), ends, strict=True))


def by_device(tensors: Sequence[Array | None]) -> dict[Any, list[Array | None]]:
    """For each device, the list with None in place of what lies elsewhere."""
    places = [None if tensor is None else local(tensor).device for tensor in tensors]
    return {
        device: [t if place == device else None for t, place in zip(tensors, places, strict=True)]
        for device in dict.fromkeys(places)
        if device is not None
    }


def total_norm(tensors: Sequence[Array | None], order: float = 2) -> Array:
    """The norm over all devices and shards, on the first tensor's device."""
    norms = []
    for some in by_device(tensors).values():
        present = [tensor for tensor in some if tensor is not None]
        norms.append(_core.global_norm(present, order, reduction_of(present)))
    return _core.global_norm([norm.to(norms[0].device) for norm in norms], order, None)
