"""Checking one parameter's saved state against its slots, for numpy and torch alike."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .. import _core
from .._types import Array
from .slots import Shape, Slot, axis_order

_FLOATS = ("float64", "float32", "float16", "bfloat16")
_ENCODINGS = (*_FLOATS, "int8")


class Blocks(NamedTuple):
    """How an int8 moment is cut into the blocks that share a scale."""

    axes: list[int]
    scales_shape: Shape


def blocks_of(shape: Shape, strides: Shape) -> Blocks:
    return Blocks(axis_order(shape, strides), (-(-math.prod(shape) // _core.state_block),))


class Source(NamedTuple):
    """What a slot is filled from. Only int8 codes have scales and blocks."""

    values: Array
    scales: Array | None = None
    blocks: Blocks | None = None


@dataclass(frozen=True)
class Deferred:
    """Saved values that are made only when their turn comes, on the device that `make` is given."""

    shape: Shape
    make: Callable[[Any], Array]
    dtype: Any = "float32"


@dataclass(frozen=True)
class Tolerance:
    """How far saved state may differ from its slots."""

    may_lack: Callable[[Slot], bool]
    #: Whether one floating dtype may stand for another, and int32 for int16.
    casts: bool
    #: Whether a moment may have another encoding.
    recodes: bool
    #: Whether int8 may have other blocks.
    reblocks: bool


class BFloat16Bits(np.ndarray[Any, Any]):
    """An int16 array that holds the bits of bfloat16 values, which numpy has no dtype for."""


def dtype_name(array: Array) -> str:
    if isinstance(array, BFloat16Bits):
        return "bfloat16"
    return str(getattr(array.dtype, "name", array.dtype)).removeprefix("torch.")


def read_count(name: str, value: Any) -> int:
    count = value.item() if math.prod(getattr(value, "shape", [0])) == 1 else value
    if not isinstance(count, int | float) or not 0 <= count < 2**62 or count % 1:
        raise ValueError(f"{name} must be a count of steps, got {value!r}")
    return int(count)


def check_array(name: str, array: Array, shape: Shape, *dtypes: str) -> None:
    """The first of `dtypes` is the usual one."""
    if tuple(array.shape) != shape:
        raise ValueError(f"{name} must have shape {shape}, got {tuple(array.shape)}")
    if dtype_name(array) not in dtypes:
        raise TypeError(f"{name} must be {dtypes[0]}, got {dtype_name(array)}")


def find_sources(
    where: str, slots: list[Slot], blocks: Blocks, saved: Mapping[str, Array], tolerance: Tolerance
) -> dict[str, Source]:
    """The source of each slot that has one, by name. Any other takes its initial value.

    Scales come with their moment. The count is found but not read, as it may be on a GPU.
    """
    sources = {}
    for slot in slots:
        if slot.role == "scales":
            continue
        if (values := saved.get(slot.name)) is None:
            if not tolerance.may_lack(slot) and not _is_unstarted(slot, saved.get(slots[0].name)):
                cure = ". To start it afresh, load with convert=True" * slot.optional
                raise ValueError(f"{where}.{slot.name} is missing{cure}")
            continue
        if slot.role != "count":
            _check_values(f"{where}.{slot.name}", values, slot, tolerance)
        sources[slot.name] = Source(values)
        if slot.role == "moment" and dtype_name(values) == "int8":
            sources[slot.name] = _with_scales(where, slot, blocks, values, saved, tolerance)

    count = slots[0].name
    own = [slot for slot in slots if slot.role in ("moment", "statistic")]
    if any(slot.is_tied_to_count and slot.name not in sources for slot in own):
        restarted = {count, *(slot.name for slot in own)}
        return {name: source for name, source in sources.items() if name not in restarted}
    for slot in slots:
        if slot.from_first_step and slot.name in sources:
            sources.setdefault(count, Source(1))  # torch's SGD keeps no count.
        elif slot.from_first_step:
            sources.pop(count, None)
    return sources


def _is_unstarted(slot: Slot, count: Any) -> bool:
    return slot.from_first_step and count is not None and bool(count == 0)


def check_group_statistic(name: str, slot: Slot, value: Any) -> None:
    if not math.isfinite(value) or (slot.square and value < 0):
        valid = "finite and at least 0" if slot.square else "finite"
        raise ValueError(f"{name} must be {valid}, got {float(value)}")


def _check_values(name: str, values: Array, slot: Slot, tolerance: Tolerance) -> None:
    dtypes, found = [slot.dtype], dtype_name(values)
    if tolerance.casts and slot.dtype in _FLOATS:
        dtypes += _FLOATS
    if tolerance.casts and slot.dtype == "int16":
        dtypes.append("int32")
    if slot.role == "moment":
        if tolerance.recodes:
            dtypes += _ENCODINGS
        elif found not in (*dtypes, slot.asked_dtype) and found in _ENCODINGS:
            raise TypeError(
                f"{name} must be {slot.dtype}, got {found}: load with convert=True to re-encode it"
            )
        dtypes.append(slot.asked_dtype)  # Earlier releases compressed some slots that far.
    check_array(name, values, slot.shape, *dtypes)


def _with_scales(
    where: str,
    slot: Slot,
    blocks: Blocks,
    codes: Array,
    saved: Mapping[str, Array],
    tolerance: Tolerance,
) -> Source:
    scales, axes = saved.get(slot.scales), saved.get("block_axes")
    if scales is None or axes is None:
        raise ValueError(f"{where}.{'block_axes' if axes is None else slot.scales} is missing")
    found = Blocks(axes.tolist(), tuple(scales.shape))
    is_order = axes.ndim == 1 and sorted(found.axes) == sorted(blocks.axes)
    if found.axes != blocks.axes and not (tolerance.reblocks and is_order):
        raise ValueError(
            f"{where}.block_axes must be {blocks.axes}, got {found.axes}: int8 state needs its own "
            "layout, or convert=True"
        )
    unsharded = blocks_of(slot.shape, slot.shape).scales_shape
    shape = unsharded if tolerance.reblocks and scales.ndim == 1 else blocks.scales_shape
    check_array(f"{where}.{slot.scales}", scales, shape, "int16", *["int32"] * tolerance.casts)
    return Source(codes, scales, found._replace(axes=list(map(int, found.axes))))
