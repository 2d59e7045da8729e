"""What stands in `.grad` for a gradient that an optimizer has taken.

To all other code `None` means "no gradient", so clipping would quietly clip nothing. A placeholder
has the gradient's shape, dtype and device but no memory, and arithmetic on it raises.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ..._types import Array
from ..distributed.dtensor import local, wrap
from ..interop import torch_internals
from ..pinned import Pinned

_ATEN = torch.ops.aten
_SCALINGS = (_ATEN.mul_.Tensor, _ATEN.div_.Tensor, _ATEN.mul_.Scalar, _ATEN.div_.Scalar)
_CURE = (
    "To clip, give the optimizer max_grad_norm, and read last_step.grad_norm for the norm. Put a "
    "backward pass that is not meant to step inside that optimizer's accumulating(). Train in "
    "bfloat16, as a GradScaler must see the gradients"
)


class HostCopy(NamedTuple):
    buffer: Pinned
    #: The sum of squares of this rank's part, taken while that was on the GPU.
    squares: Array
    #: The event of its arrival on the host.
    stored: Any


@dataclass(eq=False)
class Contents:
    """What a placeholder and its detached aliases stand for."""

    #: Without one the gradient is zero, unless it is spent.
    on_host: HostCopy | None = None
    #: The operations in place that are yet to be applied to it, each with its other operand.
    pending: list[tuple[Any, Array | float]] = field(default_factory=list)
    #: Set once the gradient is gone for good. It raises the error for adding to it.
    spent: Callable[[], None] | None = None
    was_zeroed: bool = False


def refuse(what: str = "this gradient is used") -> None:
    raise RuntimeError(
        f"{what}, but an optimizer has already freed it, under step_in_backward or offload='all'. "
        f"{_CURE}"
    )


class Placeholder(torch.Tensor):
    contents: Contents
    #: The core's message for any call that is given one.
    optimcore_refusal = f"has been freed by step_in_backward or offload='all'. {_CURE}"
    __torch_function__ = torch_internals.NO_TORCH_FUNCTION

    @staticmethod
    def __new__(cls: Any, like: Array, dtype: Any, contents: Contents) -> Any:
        made = cls._make_wrapper_subclass(
            cls, like.shape, strides=like.stride(), dtype=dtype, device=like.device
        )
        made.contents = contents
        return made

    def __repr__(self, **_: Any) -> str:
        return f"<a gradient of shape {tuple(self.shape)}, which its optimizer has taken>"

    @classmethod
    def __torch_dispatch__(cls, operation: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        first: Any = args[0] if args else None
        if operation in (_ATEN.detach.default, _ATEN.alias.default):
            return Placeholder(first, first.dtype, first.contents)
        if operation is _ATEN.zero_.default:
            first.contents.on_host, first.contents.was_zeroed = None, True
            first.contents.pending.clear()
            return first
        if operation is torch_internals.ZERO_EACH:
            for tensor in first:
                tensor.zero_()
            return None
        is_in_place = isinstance(first, cls) and len(args) == 2 and not kwargs
        adds = is_in_place and operation is _ATEN.add_.Tensor and torch.is_tensor(args[1])
        # A pipeline schedule divides gradients by its number of micro-batches.
        scales = is_in_place and operation in _SCALINGS and isinstance(args[1], int | float)
        if not ((adds and _is_accumulating()) or (scales and first.contents.spent is None)):
            return refuse(f"{operation} is given a gradient")
        if first.contents.spent is not None:
            first.contents.spent()
        first.contents.pending.append((operation, args[1]))
        return first


def _is_accumulating() -> bool:
    """Whether the caller is autograd, or FSDP2, which pipeline schedules run outside backward."""
    modules = (frame.f_globals.get("__name__", "") for frame in torch_internals.callers())
    return torch_internals.backward_pass() != -1 or any("fsdp" in name for name in modules)


def placeholder_for(param: Array, dtype: Any, contents: Contents) -> Array:
    """It is a DTensor if `param` is one."""
    return wrap(Placeholder(local(param), dtype, contents), param)


def contents_of(grad: Array | None) -> Contents | None:
    """None unless `grad` is a placeholder."""
    if grad is None or type(grad) is torch.Tensor:
        return None
    part = local(grad)
    return part.contents if isinstance(part, Placeholder) else None


def restore(param: Array) -> None:
    """Replaces any placeholder in `param.grad` by the gradient that it stands for."""
    if (contents := contents_of(param.grad)) is not None:
        param.grad = wrap(value_of(contents, local(param.grad)), param)
        contents.spent = refuse


def value_of(contents: Contents, placeholder: Array) -> Array:
    """This rank's part of the gradient, as a new tensor on its device."""
    if contents.spent is not None:
        refuse()
    device = placeholder.device
    if contents.on_host is None:
        value = torch.empty_like(layout_of(placeholder), device=device).zero_()
    else:
        torch.cuda.current_stream(device).wait_event(contents.on_host.stored)
        value = contents.on_host.buffer.host.to(device, non_blocking=True, copy=True)
    for operation, operand in contents.pending:
        operation(value, operand.detach() if isinstance(operand, torch.Tensor) else operand)
    contents.pending.clear()
    return value


def layout_of(like: Array) -> Array:
    """A tensor without memory whose `empty_like` is dense, in the axis order of `like`."""
    return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device="meta")
