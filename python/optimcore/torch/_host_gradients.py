"""Gradients that wait on the host for their step, under `offload="all"`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from .._types import Array
from . import _pinned, _shards
from ._groups import Member
from ._measuring import squares_of
from ._pinned import Pinned, SideStreams


class _Held(NamedTuple):
    #: The sum of squares of this rank's part, taken while that was on the GPU.
    squares: Array
    #: The event of its arrival on the host.
    stored: Any


class HostGradients:
    """Parameters are known by their ids."""

    def __init__(self, side: SideStreams) -> None:
        self._side = side
        self._buffers: dict[int, Pinned] = {}  # They are kept from step to step.
        self.held: dict[int, _Held] = {}

    def keep_only(self, ids: set[int]) -> None:
        """Frees the buffers of all other parameters, unless they hold a gradient."""
        for key in self._buffers.keys() - ids - self.held.keys():
            del self._buffers[key]

    def store(self, param: Array) -> None:
        """Adds its gradient to what is on the host, and frees it."""
        grad = _shards.local(_shards.aligned_grad(param)).detach().resolve_conj()
        key = id(param)
        if key not in self.held:
            self._fit_buffer(key, grad)
        host = self._buffers[key].host
        with self._side.job(grad.device, [grad]) as stored:
            if key in self.held:
                grad.add_(self._uploaded(key, grad.device))
            squares = squares_of([grad])
            host.copy_(grad, non_blocking=True)
        self.held[key] = _Held(squares, stored)
        param.grad = None

    def _fit_buffer(self, key: int, grad: Array) -> None:
        def form(tensor: Array) -> tuple[Any, ...]:
            return tensor.shape, tensor.dtype, tensor.device

        if key not in self._buffers or form(self._buffers[key].mapped) != form(grad):
            strides = torch.empty_like(grad, device="meta").stride()
            self._buffers[key] = _pinned.zeros(grad.shape, strides, grad.dtype, grad.device)

    def _uploaded(self, key: int, device: Any) -> Array:
        torch.cuda.current_stream(device).wait_event(self.held[key].stored)
        return self._buffers[key].host.to(device, non_blocking=True)

    def restore(self, param: Array) -> None:
        """Brings what is held for it back, and adds that to any gradient that it has."""
        if id(param) not in self.held:
            return
        earlier = self._uploaded(id(param), _shards.local(param).device)
        if param.grad is None:
            param.grad = _shards.wrap(earlier, param)
        else:
            param.grad = _shards.aligned_grad(param)
            _shards.local(param.grad).detach().add_(earlier)
        del self.held[id(param)]

    @contextmanager
    def as_gradients(self, members: Sequence[Member], measures: bool) -> Iterator[Array | None]:
        """Has the parameters' `grad` lead to the host for a step, after which they are cleared.

        Gives the sum of squares for each member, if that is needed and they are on one device.
        """
        params = [member.param for member in members if id(member.param) in self.held]
        for param in params:
            if param.grad is not None:  # It has been set by hand.
                self.store(param)
        self._side.join()
        squares = self._squares(members) if measures and params else None
        try:
            for param in params:
                param.grad = _shards.wrap(self._buffers[id(param)].mapped, param)
            yield squares
            self.held.clear()
        finally:
            for param in params:
                param.grad = None

    def _squares(self, members: Sequence[Member]) -> Array | None:
        params = [member.param for member in members]
        found = {key: held.squares for key, held in self.held.items()}
        others = [param for param in params if param.grad is not None]
        devices = {_shards.local(x).device for x in (*found.values(), *others)}
        if len(devices) > 1:
            return None
        if others:
            squares = squares_of([_shards.aligned_grad(param) for param in others])
            found.update(zip(map(id, others), squares.split(1), strict=True))
        zero = torch.zeros(1, dtype=torch.float64, device=devices.pop())
        return torch.cat([found.get(id(param), zero) for param in params])
