"""Complex and sparse tensors, as the dense, real ones that the core reads."""

import torch

from .._types import Array
from .distributed.dtensor import is_dtensor, local


def as_real(tensor: Array, is_only_read: bool = False) -> Array:
    """A complex tensor as a view with a last axis of two. Any other value stays as it is."""
    if not (torch.is_tensor(tensor) and tensor.is_complex()):
        return tensor
    if is_dtensor(tensor):
        raise TypeError("complex DTensors are not supported: keep a last axis of two reals instead")
    return torch.view_as_real(tensor.detach().resolve_conj() if is_only_read else tensor.detach())


def is_sparse(grad: Array | None) -> bool:
    return grad is not None and grad.layout is not torch.strided


def for_norm(grad: Array) -> Array:
    """A dense, real tensor with the norm of this rank's part of `grad`."""
    if type(grad) is torch.Tensor and grad.layout is torch.strided and not grad.is_complex():
        return grad
    part = local(grad)
    part = part.to_sparse_coo().coalesce().values() if is_sparse(part) else part
    return as_real(part, is_only_read=True) if part.is_complex() else part
