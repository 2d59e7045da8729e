"""Taking DTensors apart, and putting them together."""

import operator
import sys
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch

from ..._placement import Placement
from ..._types import Array
from ...state.slots import dense_strides, summed_shape

_PLAIN = (torch.Tensor, torch.nn.Parameter)


def is_dtensor(tensor: Array) -> bool:
    return type(tensor) not in _PLAIN and isinstance(
        tensor, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())
    )


def local(tensor: Array) -> Array:
    return tensor._local_tensor if is_dtensor(tensor) else tensor


def wrap(part: Array, like: Array, summed_axes: Collection[int] = ()) -> Array:
    """Makes `part` this rank's share of a tensor that is sharded as `like` is, except that it has
    length 1 along `summed_axes`, or lacks one that is negative."""
    if not is_dtensor(like):
        return part
    from torch.distributed.tensor import DTensor

    meta, placements = like._spec.tensor_meta._replace(dtype=part.dtype), like.placements
    if summed_axes:
        shape = torch.Size(summed_shape(like.shape, summed_axes))
        meta = meta._replace(shape=shape, stride=dense_strides(shape, range(len(shape))))
        placements = tuple(_summed(p, like.ndim, summed_axes) for p in placements)
    # The constructor, because `from_local` would move an offloaded part to the mesh's device.
    return DTensor(part, type(like._spec)(like.device_mesh, placements, meta), requires_grad=False)


def _summed(placement: Any, ndim: int, axes: Collection[int]) -> Any:
    from torch.distributed.tensor import Replicate

    axis = getattr(placement, "dim", None)
    if axis is None or axis in axes or axis - ndim in axes:
        return placement if axis is None else Replicate()
    if not any(ndim + own < axis for own in axes if own < 0):
        return placement
    strided = {"split_factor": placement.split_factor} if hasattr(placement, "split_factor") else {}
    return type(placement)(axis - 1, **strided)


def copy_into(target: Array, value: Array) -> None:
    """Copies between tensors of one shape, however each is sharded."""
    part = local(target).detach()
    if is_dtensor(target) and not is_dtensor(value):
        for *offsets, shape in Placement.of_dtensor(target).shard()[1]:
            here, there = (tuple(map(slice, at, map(operator.add, at, shape))) for at in offsets)
            part[here].copy_(value[there])
    elif is_dtensor(target):
        part.copy_(local(value.redistribute(target.device_mesh, target.placements)))
    else:
        part.copy_(value.full_tensor() if is_dtensor(value) else value)


def is_aligned(grad: Array | None, param: Array) -> bool:
    """Whether `grad` is sharded as `param` is. Tensor parallelism leaves some as partial sums."""
    if grad is None or not is_dtensor(param):
        return True
    if not is_dtensor(grad):
        raise TypeError("the gradient of a DTensor must be a DTensor")
    return bool(grad.placements == param.placements)


def aligned(grad: Array | None, param: Array) -> Array:
    if grad is None or is_aligned(grad, param):
        return grad
    return grad.redistribute(param.device_mesh, param.placements)


def spec_of(tensor: Array) -> int | None:
    """It changes whenever a tensor's sharding may have."""
    return id(tensor._spec) if is_dtensor(tensor) else None


def dummy_alignment(grad: Array, param: Array) -> Callable[[], Array]:
    """A function that runs the collectives of `aligned` again, without keeping `grad` alive."""
    part, spec, cls = local(grad), grad._spec, type(grad)
    blank = partial(torch.zeros, part.shape, dtype=part.dtype, device=part.device)
    return lambda: aligned(cls(blank(), spec, requires_grad=False), param)
