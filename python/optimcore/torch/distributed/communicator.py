"""The collectives that the core asks for, over torch's process groups.

csrc/distributed/communicator.h describes them. They use only the groups that a mesh already has.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ... import _core
from ..._placement import Placement, blocks_in
from ..._types import Array

#: Each has the members of the core's `Transfer`.
Transfers = Sequence[tuple[int, int, int, _core.Buffer, _core.Buffer | None, bool]]


class Parts(NamedTuple):
    """The ranks that hold the rest of a model as other tensors, such as pipeline stages."""

    group: Any
    device: Any
    #: False if a lower rank of the group adds the same totals, so that ours must be left out.
    is_counted: bool


class _Message(NamedTuple):
    #: Coordinates along a placement's cuts.
    source: tuple[int, ...]
    target: tuple[int, ...]
    shape: tuple[int, ...]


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
        #: Above 0 once the ranks have voted to skip the step.
        self.skip: Any = None

    def __len__(self) -> int:
        return len(self._placements)

    def all_reduce(self, totals: Any, by_maximum: bool = False, spans_model: bool = False) -> None:
        """Combines each row over its tensor's shards. With `spans_model` only the rows' sum counts,
        and the first row then gets that of the whole model."""
        totals = torch.from_dlpack(totals) if isinstance(totals, _core.Buffer) else totals
        if by_maximum:
            totals = totals.view(torch.int64)  # As bits, NaN is the largest on every backend.
        operation = dist.ReduceOp.MAX if by_maximum else dist.ReduceOp.SUM
        for device, group, runs in self._axes:
            # Slices, because an index tensor would have to wait for its copy to the GPU.
            parts = [totals] if runs == [(0, len(self))] else [totals[a:b] for a, b in runs]
            self._reduce(parts, device, group, operation)
        if spans_model and self._parts is not None:
            total = totals.sum(0) if self._parts.is_counted else torch.zeros_like(totals[0])
            self._reduce(
                [total], self._parts.device, self._parts.group, operation, spans_parts=True
            )
            totals.zero_()[0] = total

    def _reduce(
        self, parts: list[Array], device: Any, group: Any, operation: Any, spans_parts: bool = False
    ) -> None:
        joined = (torch.cat(parts) if len(parts) > 1 else parts[0]).to(device)
        dist.all_reduce(joined, operation, group)
        blank = partial(torch.zeros, joined.shape, dtype=joined.dtype, device=device)
        self._record(lambda: dist.all_reduce(blank(), operation, group), spans_parts)
        if joined is not parts[0]:
            _copy(zip(parts, joined.split([len(part) for part in parts]), strict=True))

    def sum(self, transfers: Transfers) -> None:
        """One all-reduce for each axis of a mesh along which any of these is cut."""
        sums = defaultdict(list)
        for position, _, axes, buffer, *_ in transfers:
            own = self._placements[position]
            for cut in (cut for cut in own.cuts if axes >> cut.axis & 1):
                sums[own.mesh, cut.mesh_axis].append(torch.from_dlpack(buffer))
        for (mesh, axis), parts in sums.items():
            self._reduce(parts, mesh.device_type, mesh.get_group(axis), dist.ReduceOp.SUM)

    def gather(self, transfers: Transfers, scatters: bool = False) -> None:
        """All these parameters are cut over the same ranks."""
        first = self._placements[transfers[0][0]]
        us, everyone = first.coordinate, first.coordinates
        # For each dtype: each message, with the blocks that it comes from and goes to on this rank.
        batches: dict[Any, list[tuple[_Message, Any, Any]]] = defaultdict(list)
        for position, owner, axes, local_buffer, whole_buffer, _ in transfers:
            own, local = self._placements[position], torch.from_dlpack(local_buffer)
            whole = None if whole_buffer is None else torch.from_dlpack(whole_buffer)
            # With one cut, no message passes through a third rank.
            for peer in everyone if whole is not None or len(us) > 1 else [us]:
                runs = own.runs_at(peer)
                runs = [r if axes >> k & 1 else [range(local.shape[k])] for k, r in enumerate(runs)]
                shape = tuple(sum(map(len, axis)) for axis in runs)
                ends = (everyone[owner], peer) if scatters else (peer, everyone[owner])
                blocks = None if whole is None else [(at, whole[to]) for at, to in blocks_in(runs)]
                part = [((), local)] if peer == us else None
                sides = (blocks, part) if scatters else (part, blocks)
                batches[local.dtype].append((_Message(*ends, shape), *sides))
        for dtype, batch in batches.items():
            messages, sources, targets = zip(*batch, strict=True)
            held = {i: blocks for i, blocks in enumerate(sources) if blocks is not None}
            for hop in range(len(us)):
                held = self._hop(first, hop, messages, held, dtype)
            _copy((to, got[at]) for i, ((_, got),) in held.items() for at, to in targets[i])

    def scatter(self, transfers: Transfers) -> None:
        skip = self.skip
        state = [torch.from_dlpack(own[3]) for own in transfers if own[5] and skip is not None]
        before = [part.clone() for part in state]
        self.gather(transfers, scatters=True)
        for part, old in zip(state, before, strict=True):  # A rank may have sent dummy data.
            torch.where(skip.to(part.device) > 0, old, part, out=part)

    def _hop(
        self, placement: Placement, hop: int, messages: Sequence[_Message], held: Any, dtype: Any
    ) -> dict[int, Any]:
        """One all-to-all, which takes each message to its target's coordinate along cut number
        `hop`. `held` has the blocks of those that are here, by number, and so has the result."""
        us, mesh, axis = placement.coordinate, placement.mesh, placement.cuts[hop].mesh_axis
        group = mesh.get_group(axis)
        line = [slice(None) if k == axis else at for k, at in enumerate(mesh.get_coordinate())]
        peers = [dist.get_group_rank(group, rank) for rank in mesh.mesh[tuple(line)].tolist()]
        sent = sorted((peers[messages[i].target[hop]], i) for i in held)
        received = sorted(
            (peers[source[hop]], i)
            for i, (source, target, _) in enumerate(messages)
            if target[: hop + 1] + source[hop + 1 :] == us
        )
        blank = partial(torch.empty, dtype=dtype, device=mesh.device_type)

        def packed(listed: list[tuple[int, int]]) -> tuple[Array, list[int], dict[int, Array]]:
            sizes, each = [0] * len(peers), [math.prod(messages[i].shape) for _, i in listed]
            for (peer, _), size in zip(listed, each, strict=True):
                sizes[peer] += size
            buffer = blank(sum(sizes))
            flat = buffer.split(each) if each else ()
            views = {i: x.view(messages[i].shape) for (_, i), x in zip(listed, flat, strict=True)}
            return buffer, sizes, views

        (out, out_sizes, views), (into, into_sizes, arrived) = packed(sent), packed(received)
        _copy((views[i][at], block) for i, blocks in held.items() for at, block in blocks)
        run = partial(
            dist.all_to_all_single,
            output_split_sizes=into_sizes,
            input_split_sizes=out_sizes,
            group=group,
        )
        run(into, out)
        self._record(lambda: run(blank(sum(into_sizes)), blank(sum(out_sizes))))
        return {i: [((), view)] for i, view in arrived.items()}


def _runs(rows: list[int]) -> list[tuple[int, int]]:
    present = set(rows)
    ends = (row + 1 for row in rows if row + 1 not in present)
    return list(zip((row for row in rows if row - 1 not in present), ends, strict=True))


def _copy(pairs: Iterable[tuple[Array, Array]]) -> None:
    """Each pair has a target, and then its source."""
    if lists := list(map(list, zip(*pairs, strict=True))):
        torch._foreach_copy_(*lists)
