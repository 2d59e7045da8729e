"""Gradients that wait on the host for their step, under `offload="all"`."""

from typing import Any

import torch

from ... import _core
from ..._types import Array
from .. import pinned
from ..clipping import squares_of
from ..dense import for_norm, is_sparse
from ..distributed.dtensor import aligned, local, wrap
from ..optim.groups import Member
from ..pinned import Pinned, SideStreams
from . import placeholder
from .placeholder import Contents, HostCopy, contents_of, placeholder_for


def can_offload(param: Array) -> bool:
    return bool(local(param).is_cuda and not is_sparse(param.grad))


class HostGradients:
    """Each has a placeholder in its parameter's `.grad`, and is gone once that is."""

    def __init__(self, side: SideStreams) -> None:
        self._side = side
        #: By a parameter's id: its last copy, whose buffer is used again, and what stands for it.
        self._last: dict[int, tuple[HostCopy, Contents]] = {}

    def keep_only(self, ids: set[int]) -> None:
        """Lets go of all other parameters' buffers."""
        for key in self._last.keys() - ids:
            del self._last[key]

    def store(self, param: Array) -> None:
        """Moves its gradient to the host, or applies to its copy there what is pending."""
        contents = earlier = contents_of(param.grad)
        if contents is None:
            grad = local(aligned(param.grad, param)).detach().resolve_conj()
            contents, waiting = Contents(), [grad]
        else:
            grad = local(param.grad)
            waiting = [x for _, x in contents.pending if torch.is_tensor(x)]
        last, former = self._last.get(id(param), (None, contents))
        buffer = _buffer_for(grad, last)
        with self._side.job(grad.device, waiting) as stored:
            if last is not None and not torch.cuda.is_current_stream_capturing():
                torch.cuda.current_stream(grad.device).wait_event(last.stored)
            if earlier is not None:
                grad = placeholder.value_of(earlier, grad)
            squares = _core.measure_gradients([for_norm(grad)], None, None)
            buffer.host.copy_(grad, non_blocking=True)
        contents.on_host = HostCopy(buffer, squares, stored)
        if former is not contents:  # Its buffer now holds another gradient.
            former.spent = placeholder.refuse
        self._last[id(param)] = contents.on_host, contents
        if earlier is None:
            param.grad = placeholder_for(param, grad.dtype, contents)

    def for_step(self, items: list[Member], measures: bool) -> Array | None:
        """Replaces placeholders in `items` by gradients that lead to the host's memory. Returns
        each one's sum of squares, if that is needed and they are on one device."""
        squares: dict[int, Array] = {}
        for position, group, param, grad in items:
            if (contents := contents_of(grad)) is not None:
                if contents.spent or contents.pending or contents.on_host is None:
                    self.store(param)
                assert contents.on_host is not None
                squares[position] = contents.on_host.squares
                mapped = wrap(contents.on_host.buffer.mapped, param)
                items[position] = Member(position, group, param, mapped)
        self._side.join()
        devices = {local(item.param).device for item in items if item.grad is not None}
        if not (measures and squares and len(devices) == 1):
            return None
        if others := [x for x in items if x.grad is not None and x.position not in squares]:
            found = squares_of([aligned(item.grad, item.param) for item in others])
            squares.update(zip((item.position for item in others), found.split(1), strict=True))
        zero = torch.zeros(1, dtype=torch.float64, device=devices.pop())
        return torch.cat([squares.get(item.position, zero) for item in items])


def _buffer_for(grad: Array, last: HostCopy | None) -> Pinned:
    def form(tensor: Array) -> tuple[Any, ...]:
        return tensor.shape, tensor.dtype, tensor.device

    if last is not None and form(last.buffer.mapped) == form(grad):
        return last.buffer
    strides = torch.empty_like(placeholder.layout_of(grad)).stride()
    return pinned.zeros(grad.shape, strides, grad.dtype, grad.device)
