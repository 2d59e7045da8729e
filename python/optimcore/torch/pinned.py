"""Tensors in pinned host memory, and the streams that move them while backward goes on."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from .. import _core
from .._types import Array


class Pinned(NamedTuple):
    """The same memory as a CPU tensor, and as a tensor of the GPU whose kernels can reach it."""

    host: Array
    mapped: Array


def zeros(shape: Sequence[int], strides: Sequence[int], dtype: Any, gpu: Any) -> Pinned:
    """The strides must be dense. Raises MemoryError if the host cannot pin that much."""
    if dtype.is_complex:
        pairs = zeros((*shape, 2), (*(2 * s for s in strides), 1), dtype.to_real(), gpu)
        return Pinned(*map(torch.view_as_complex, pairs))
    name = str(dtype).removeprefix("torch.")
    return Pinned(*map(torch.from_dlpack, _core.pinned_zeros(shape, strides, name, gpu.index)))


class _Job(NamedTuple):
    done: Any
    #: The stream that made the gradients, and will use their memory again.
    origin: Any
    grads: Sequence[Array]
    elements: int


class SideStreams:
    """Runs work that waits for the link beside backward, and holds its gradients until it is done.

    Two streams take turns, so that one job's upload overlaps another's download. The link is often
    slower than backward, which is then held back: gradients would otherwise pile up on the GPU.
    """

    def __init__(self) -> None:
        #: How many elements of gradient may wait, beside the newest job's.
        self.backlog = 0
        self._streams: dict[Any, deque[Any]] = {}
        self._jobs: deque[_Job] = deque()
        self._unfinished: set[Any] = set()

    @contextmanager
    def job(self, device: Any, grads: Sequence[Array]) -> Iterator[Any]:
        """Makes a side stream current, after the work so far. Gives the event of the job's end."""
        if device not in self._streams:
            # Its kernels are short, and the link is idle while they wait for their turn.
            self._streams[device] = deque(torch.cuda.Stream(device, priority=-1) for _ in range(2))
        self._streams[device].rotate()
        stream, origin = self._streams[device][0], torch.cuda.current_stream(device)
        stream.wait_stream(origin)
        job = _Job(torch.cuda.Event(), origin, grads, sum(grad.numel() for grad in grads))
        try:
            with torch.cuda.stream(stream):
                yield job.done
        finally:
            job.done.record(stream)
            while sum(earlier.elements for earlier in self._jobs) > self.backlog:
                self._release_oldest()
            self._jobs.append(job)
            self._unfinished.add(stream)

    def _release_oldest(self) -> None:
        job = self._jobs.popleft()
        job.origin.wait_event(job.done)

    def join(self) -> None:
        """Has the current streams wait for all jobs."""
        while self._jobs:
            self._release_oldest()
        for stream in self._unfinished:
            torch.cuda.current_stream(stream.device).wait_stream(stream)

    def finish(self) -> None:
        """Has the host wait for them too, unless they are only being captured."""
        self.join()
        while self._unfinished:
            stream = self._unfinished.pop()
            if not torch.cuda.is_current_stream_capturing():
                stream.synchronize()
