"""One parameter's state: making it, keeping it fit for its parameter, and filling it."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from ..._types import Array
from ...state import validation
from ...state.conversion import convert
from ...state.slots import Shape, Slot, dense_strides, summed_shape
from ...state.validation import Blocks, Deferred, Source, Tolerance, blocks_of
from .. import pinned
from ..dense import as_real
from ..distributed.dtensor import copy_into, is_dtensor, local, wrap
from ..distributed.placement import placement_of

State = dict[str, Any]
_ANYTHING = Tolerance(may_lack=lambda _: True, casts=True, recodes=True, reblocks=True)


@dataclass(frozen=True)
class StateSpec:
    """The state that `param` needs now. The slots describe this rank's part of it."""

    param: Array
    slots: list[Slot]
    #: How messages name the parameter.
    where: str
    #: `param` is then a real view. The state is complex, as torch's, where its dtype allows.
    is_complex: bool
    #: Gives the schema's `declared_slots` for its group.
    declared: Callable[[], dict[str, tuple[bool, bool]]]

    def fitted(self, state: State) -> State:
        """`state` itself if it suits the parameter. Otherwise a new dict, with what it can use."""
        stale = self._stale(state)
        real = self._as_real(state)
        if not stale and self._is_complete(real):
            return state
        others = {key: value for key, value in self.others(state).items() if key not in stale}
        return self.filled(self.sources(real, _ANYTHING), real) | others

    def _stale(self, state: State) -> set[str]:
        """The keys of what steps no longer follow, and would be wrong if it came back into use.
        float16's master is not among them, as a step checks that against its weight."""
        names = {slot.name for slot in self.slots}
        unused = {key for key in state if str(key).removesuffix("_int8") not in names}
        tied = {name for name, (_, is_tied) in self.declared().items() if is_tied} if unused else ()
        return {k for k in unused if str(k).removesuffix("_int8") in (*tied, "master_remainder")}

    def sources(self, state: Mapping[str, Any], tolerance: Tolerance) -> dict[str, Source]:
        """Checks `state`, and finds in it what each slot is to hold."""
        is_shard = is_dtensor(self.param)
        whole = [
            slot._replace(shape=summed_shape(self.param.shape, slot.summed_axes))
            if is_shard and slot.follows_weight
            else slot
            for slot in self.slots
        ]
        saved = self._by_name(self._as_real(state))
        return validation.find_sources(self.where, whole, self._blocks, saved, tolerance)

    def others(self, state: Mapping[str, Any]) -> State:
        """What no slot replaces: a subclass's own state, and that of options which are off."""
        replaced = {key for s in self.slots for key in (s.name, f"{s.name}_int8", s.scales)}
        others = {key: value for key, value in state.items() if key not in replaced}
        if self._has_blocks() or not any(str(key).endswith("_int8") for key in others):
            others.pop("block_axes", None)
        return others

    def filled(self, sources: dict[str, Source], live: State, overwrite: bool = False) -> State:
        """New state from `sources`. Sources that are suitable tensors of `live` are kept as they
        are. With `overwrite`, the others are copied into its memory wherever that fits."""
        state: State = {}
        live = self._as_real(live)
        for k, slot in enumerate(self.slots):
            if slot.role == "scales":
                continue
            source = sources.get(slot.name)
            parts = self.slots[k : k + 1 + (slot.dtype == "int8")]  # Codes, and then their scales.
            if source is not None and self._is_live(source, slot, live):
                state.update((part.key, live[part.key]) for part in parts)
                continue
            for part in parts:
                old = live.get(part.key)
                state[part.key] = old if overwrite and self._fits(old, part) else self._empty(part)
            self._fill(slot, source, *(state[part.key] for part in parts))
        if self._has_blocks():
            state["block_axes"] = torch.tensor(self._blocks.axes, dtype=torch.int64, device="cpu")
        for slot in self.slots if self.is_complex else ():
            if slot.follows_weight and slot.dtype in ("float32", "float64"):
                state[slot.key] = torch.view_as_complex(state[slot.key])
        return state

    def _as_real(self, state: Mapping[str, Any]) -> State:
        return {key: as_real(x) for key, x in state.items()} if self.is_complex else {**state}

    @property
    def is_offloaded(self) -> bool:
        return any(slot.is_offloaded for slot in self.slots)

    def _has_blocks(self) -> bool:
        return any(slot.role == "scales" for slot in self.slots)

    @cached_property
    def _blocks(self) -> Blocks:
        """A DTensor's scales have a row for each shard, padded to the largest. Their shape spells
        the sharding out, so that no other sharding can load them."""
        param = self.param
        blocks = blocks_of(param.shape, param.stride())
        if not is_dtensor(param):
            return blocks
        own = placement_of(param)
        rows, ones = math.prod(c.ranks for c in own.cuts), [1] * sum(c.axis for c in own.cuts)
        row = blocks_of(own.shard(0)[0], param.stride()).scales_shape
        return blocks._replace(scales_shape=(rows, *ones, *row))

    def _by_name(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """The entries that could serve the slots, with int8 codes under their moments' names."""
        saved = {"block_axes": self._tensor(state, "block_axes")}
        for slot in self.slots:
            if slot.role == "count":
                saved[slot.name] = state.get(slot.name)
                continue
            codes = f"{slot.name}_int8"
            is_coded = codes in state and (slot.key == codes or slot.name not in state)
            key = codes if is_coded else slot.name
            if (value := self._tensor(state, key)) is None:
                continue
            if (value.dtype == torch.int8) != is_coded:
                wanted = torch.int8 if is_coded else slot.dtype
                raise TypeError(f"{self.where}.{key} must be {wanted}, got {value.dtype}")
            if is_coded:
                saved[slot.scales] = self._tensor(state, slot.scales)
            # A master's remainder that a torch optimizer has cast is void.
            if (slot.role, slot.dtype) != ("master", "int16") or not value.dtype.is_floating_point:
                saved[slot.name] = value
        return saved

    def _tensor(self, state: Mapping[str, Any], key: str) -> Array | None:
        value = state.get(key)
        if value is None or isinstance(value, Deferred):
            return value
        if not torch.is_tensor(value):
            raise TypeError(f"{self.where}.{key} must be a tensor, got {type(value).__name__}")
        if value.is_meta:
            raise TypeError(f"{self.where}.{key} must be a tensor that has values")
        if value.layout != torch.strided:  # torch's SGD keeps sparse momentum so.
            return Deferred(value.shape, lambda device: value.to(device).to_dense(), value.dtype)
        return value

    def _suits(self, tensor: Any, slot: Slot) -> bool:
        if not torch.is_tensor(tensor) or tensor.dtype != getattr(torch, slot.dtype):
            return False
        part = local(tensor)
        if slot.is_offloaded:
            return bool(part.is_cpu and (part.numel() == 0 or part.is_pinned()))
        return bool(part.device == local(self.param).device)

    def _is_complete(self, state: State) -> bool:
        if not all(self._suits(state.get(slot.key), slot) for slot in self.slots):
            return False
        axes: Any = state.get("block_axes")
        return not self._has_blocks() or (
            torch.is_tensor(axes) and axes.tolist() == self._blocks.axes
        )

    def _is_live(self, source: Source, slot: Slot, live: State) -> bool:
        old = live.get(slot.key)
        if source.values is not old or not self._suits(old, slot):
            return False
        return source.blocks is None or (
            source.blocks == self._blocks and source.scales is live.get(slot.scales)
        )

    def _fits(self, tensor: Any, slot: Slot) -> bool:
        if not self._suits(tensor, slot):
            return False
        if slot.role == "scales":
            return bool(tensor.shape == self._blocks.scales_shape)
        return (local(tensor).shape, local(tensor).stride()) == (slot.shape, slot.strides)

    def _empty(self, slot: Slot) -> Array:
        device = local(self.param).device
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                f"{self.where} has no state yet, and a graph would clear it at every replay: take "
                "one step before capturing"
            )
        if slot.role == "scales":
            return self._new_scales(slot.is_offloaded)
        new = self._allocate(slot.shape, slot.strides, slot.dtype, slot.is_offloaded)
        return wrap(new, self.param, slot.summed_axes) if slot.follows_weight else new

    def _allocate(self, shape: Shape, strides: Shape, name: str, is_offloaded: bool) -> Array:
        device, dtype = local(self.param).device, getattr(torch, name)
        if is_offloaded:
            return pinned.zeros(shape, strides, dtype, device).host
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    def _new_scales(self, is_offloaded: bool = False) -> Array:
        param, shape = self.param, self._blocks.scales_shape
        own = (1, *shape[1:]) if is_dtensor(param) else shape
        strides = dense_strides(own, range(len(own)))
        scales = self._allocate(own, strides, "int16", is_offloaded).zero_()
        if not is_dtensor(param):
            return scales
        from torch.distributed.tensor import DTensor, Replicate, Shard

        mesh, axes = param.device_mesh, placement_of(param).shard_axes
        placements = [Shard(0) if axis in axes else Replicate() for axis in range(mesh.ndim)]
        return wrap(scales, DTensor.from_local(scales, mesh, placements, run_check=False))

    def _fill(
        self, slot: Slot, source: Source | None, target: Array, scales: Array | None = None
    ) -> None:
        if source is None and slot.role == "average":
            local(target).copy_(local(self.param))
        elif source is None:
            # The core takes zeros for the initial value, but torch's own optimizers would not.
            local(target).fill_(slot.initial if scales is None else 0)
            if scales is not None:
                local(scales).zero_()
        elif slot.role == "count":
            target.fill_(validation.read_count(f"{self.where}.{slot.name}", source.values))
        else:
            if isinstance(source.values, Deferred):
                source = Source(source.values.make(local(self.param).device))
            convert(source, slot, self._blocks, target, scales, self)

    # What `convert` needs.

    copy = staticmethod(copy_into)

    def floats_like(self, codes: Array) -> Array:
        return wrap(torch.empty_like(local(codes), dtype=torch.float32), codes)

    def in_block_order(self, source: Source, slot: Slot) -> tuple[Array, Array]:
        assert source.blocks is not None
        device = local(self.param).device
        if source.blocks.scales_shape == self._blocks.scales_shape:
            like, shape, scales = self.param, slot.shape, self._new_scales()
        else:  # Its blocks run through the whole tensor, of which this rank has a shard.
            like, shape = None, tuple(self.param.shape)
            scales = torch.empty(source.blocks.scales_shape, dtype=torch.int16, device=device)
        strides = dense_strides(shape, source.blocks.axes)
        codes = wrap(torch.empty_strided(shape, strides, dtype=torch.int8, device=device), like)
        copy_into(codes, source.values)
        copy_into(scales, source.scales)
        return codes, scales
