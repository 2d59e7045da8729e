"""The collectives that the core asks for, over torch's process groups.

csrc/distributed/communicator.h describes them. They use only the groups that a mesh already has.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ... import _core
from ..._placement import Placement
from ..._types import Array
from . import transfers
from .transfers import Line

#: Waits for a transfer.
Wait = Callable[[], Any]


class Parts(NamedTuple):
    """The ranks that hold the rest of a model as other tensors, such as pipeline stages."""

    group: Any
    device: Any
    #: False if a lower rank of the group adds the same totals, so that ours must be left out.
    is_counted: bool


def axis_key(mesh: Any, axis: int) -> str:
    """Sorts axes of meshes in an order that all ranks share."""
    return repr((mesh.mesh_dim_names, tuple(mesh.shape), axis))


class Communicator:
    def __init__(
        self,
        placements: Mapping[int, Placement],
        parts: Parts | None = None,
        record: Callable[..., None] = lambda *_: None,
        begin: Callable[[bytes], None] = lambda _: None,
    ) -> None:
        """`placements` has each tensor of the call, by position. `record` is `Agreement`'s."""
        self._placements, self._parts, self._record, self.begin = placements, parts, record, begin
        rows = defaultdict(list)
        for row, own in enumerate(placements.values()):
            for cut in own.cuts:
                rows[own.mesh, cut.mesh_axis].append(row)
        # For each axis of a mesh: its device, its group, and the runs of rows that it cuts.
        self._axes = [
            (mesh.device_type, mesh.get_group(axis), _runs(rows[mesh, axis]))
            for mesh, axis in sorted(rows, key=lambda key: axis_key(*key))
        ]
        self.has_shards = bool(rows)
        # FSDP1's `parts` are then pieces of the same tensors.
        self._is_flat = any(own.is_flat for own in placements.values())
        self._lines = functools.cache(lambda mesh, axes: [Line.along(mesh, k) for k in axes])

    def __len__(self) -> int:
        return len(self._placements)

    def all_reduce(self, totals: Any, by_maximum: bool = False, spans_model: bool = False) -> None:
        """Combines each row over its tensor's shards. With `spans_model` only the rows' sum counts,
        and the first row then gets that of the whole model."""
        totals = totals if torch.is_tensor(totals) else torch.from_dlpack(totals.__dlpack__())
        if by_maximum:
            totals = totals.view(torch.int64)  # As bits, NaN is the largest on every backend.
        operation = dist.ReduceOp.MAX if by_maximum else dist.ReduceOp.SUM
        for device, group, runs in self._axes:
            # Slices, because an index tensor would have to wait for its copy to the GPU.
            parts = [totals] if runs == [(0, len(self))] else [totals[a:b] for a, b in runs]
            self._reduce(parts, device, group, operation)
        if self._is_flat and not spans_model and self._parts is not None:
            self._reduce([totals], self._parts.device, self._parts.group, operation, True)
        if spans_model and self._parts is not None:
            total = totals.sum(0) if self._parts.is_counted else torch.zeros_like(totals[0])
            self._reduce([total], self._parts.device, self._parts.group, operation, True)
            totals.zero_()[0] = total

    def _reduce(
        self, parts: list[Array], device: Any, group: Any, operation: Any, spans_parts: bool = False
    ) -> None:
        joined = (torch.cat(parts) if len(parts) > 1 else parts[0]).to(device)
        dist.all_reduce(joined, operation, group)
        blank = partial(torch.zeros, joined.shape, dtype=joined.dtype, device=device)
        self._record(lambda: dist.all_reduce(blank(), operation, group), spans_parts)
        if joined is not parts[0]:
            torch._foreach_copy_(parts, joined.split([len(part) for part in parts]))

    def add_up(self, given: Sequence[tuple[int, int, _core.Buffer]], by_maximum: bool) -> None:
        """One all-reduce for each axis of a mesh along which any of these is cut."""
        sums = defaultdict(list)
        for position, axes, buffer in given:
            own = self._placements[position]
            for cut in (cut for cut in own.cuts if axes >> cut.axis & 1):
                sums[own.mesh, cut.mesh_axis].append(torch.from_dlpack(buffer))
        for (mesh, axis), parts in sums.items():
            where = mesh.device_type, mesh.get_group(axis)
            if not by_maximum:
                self._reduce(parts, *where, dist.ReduceOp.SUM)
                continue
            # Backends differ in what the maximum makes of a NaN, so that travels as a flag.
            values = torch.cat(parts)
            pairs = torch.stack([values.nan_to_num(0, math.inf, -math.inf), values.isnan()])
            self._reduce([pairs], *where, dist.ReduceOp.MAX)
            values = pairs[0].masked_fill(pairs[1] > 0, math.nan)
            torch._foreach_copy_(parts, values.split([len(part) for part in parts]))

    def all_to_all(self, position: int, send: _core.Buffer, receive: _core.Buffer) -> Wait:
        own = self._placements[position]
        lines = self._lines(own.mesh, own.shard_axes)
        return self._start(transfers.all_to_all, lines, send, receive)

    def all_gather(self, position: int, buffer: _core.Buffer, sizes: list[int]) -> Wait:
        own = self._placements[position]
        lines = self._lines(own.mesh, own.replica_axes)
        lines = lines or [Line(own.replica_group, list(range(len(sizes))))]
        return self._start(partial(transfers.all_gather, sizes=sizes), lines, buffer)

    def _start(self, collective: Callable[..., None], lines: list[Line], *given: Any) -> Wait:
        with torch.inference_mode(False):  # Another thread could not write to such a tensor.
            buffers, run = list(map(torch.from_dlpack, given)), partial(collective, lines)
        place = transfers.device_for(lines[0].group, buffers[0].device)
        blank = partial(torch.zeros, len(buffers[0]), dtype=torch.int8, device=place)
        count = len(buffers)
        self._record(lambda: run(*(blank() for _ in range(count))))
        return transfers.start(run, buffers, place)


def _runs(rows: list[int]) -> list[tuple[int, int]]:
    present = set(rows)
    ends = (row + 1 for row in rows if row + 1 not in present)
    return list(zip((row for row in rows if row - 1 not in present), ends, strict=True))
