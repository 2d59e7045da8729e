"""Gradients that wait on the host for their step, under `offload="all"`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from ..._types import Array
from .. import _pinned, _shards, _sparse
from .._pinned import Pinned, SideStreams
from .placeholder import (
    Contents,
    HostCopy,
    contents_of,
    layout_of,
    placeholder_for,
    refuse,
    value_of,
)
from .running_clip import squares_of


def can_offload(param: Array) -> bool:
    return bool(_shards.local(param).is_cuda and not _sparse.is_sparse(param.grad))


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
        """Moves its gradient to the host, or adds to its copy there what backward has added."""
        contents = earlier = contents_of(param.grad)
        if contents is None:
            grad = _shards.local(_shards.aligned_grad(param)).detach().resolve_conj()
            contents, waiting = Contents(), [grad]
        else:
            grad, waiting = _shards.local(param.grad), list(contents.added)
        last, former = self._last.get(id(param), (None, contents))
        buffer = _buffer_for(grad, last)
        with self._side.job(grad.device, waiting) as stored:
            if last is not None and not torch.cuda.is_current_stream_capturing():
                torch.cuda.current_stream(grad.device).wait_event(last.stored)
            if earlier is not None:
                grad = value_of(earlier, grad)
            squares = squares_of([grad])
            buffer.host.copy_(grad, non_blocking=True)
        contents.on_host = HostCopy(buffer, squares, stored)
        if former is not contents:  # Its buffer now holds another gradient.
            former.spent = refuse
        self._last[id(param)] = contents.on_host, contents
        if earlier is None:
            param.grad = placeholder_for(param, grad.dtype, contents)

    @contextmanager
    def as_gradients(self, params: Sequence[Array], measures: bool) -> Iterator[Array | None]:
        """For one step, has `.grad` lead to the host's memory wherever it has a placeholder.

        Gives each parameter's sum of squares, if that is needed and they are on one device.
        """
        copies: dict[int, HostCopy] = {}
        for param in params:
            if (contents := contents_of(param.grad)) is not None:
                if contents.spent or contents.added or contents.on_host is None:
                    self.store(param)
                assert contents.on_host is not None
                copies[id(param)] = contents.on_host
        self._side.join()
        squares = _all_squares(params, copies) if measures and copies else None
        placeholders = [(param, param.grad) for param in params if id(param) in copies]
        try:
            for param, _ in placeholders:
                param.grad = _shards.wrap(copies[id(param)].buffer.mapped, param)
            yield squares
        finally:
            for param, placeholder in placeholders:
                param.grad = placeholder


def _buffer_for(grad: Array, last: HostCopy | None) -> Pinned:
    def form(tensor: Array) -> tuple[Any, ...]:
        return tensor.shape, tensor.dtype, tensor.device

    if last is not None and form(last.buffer.mapped) == form(grad):
        return last.buffer
    strides = torch.empty_like(layout_of(grad)).stride()
    return _pinned.zeros(grad.shape, strides, grad.dtype, grad.device)


def _all_squares(params: Sequence[Array], copies: dict[int, HostCopy]) -> Array | None:
    found = {key: copy.squares for key, copy in copies.items()}
    others = [param for param in params if param.grad is not None and id(param) not in copies]
    devices = {_shards.local(x).device for x in (*found.values(), *others)}
    if len(devices) > 1:
        return None
    if others:
        squares = squares_of([_shards.aligned_grad(param) for param in others])
        found.update(zip(map(id, others), squares.split(1), strict=True))
    zero = torch.zeros(1, dtype=torch.float64, device=devices.pop())
    return torch.cat([found.get(id(param), zero) for param in params])
