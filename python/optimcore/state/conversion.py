"""Filling a slot from saved values of any encoding and layout, for numpy and torch alike."""

from typing import Protocol

from .. import _core
from .._types import Array
from .slots import Slot
from .validation import Blocks, Source


class Arrays(Protocol):
    """What a conversion needs of an array library."""

    def copy(self, target: Array, values: Array) -> None:
        """Between any floating dtypes, layouts and devices."""

    def floats_like(self, codes: Array) -> Array:
        """Uninitialised float32 values, in the same layout."""

    def in_block_order(self, source: Source, slot: Slot) -> tuple[Array, Array]:
        """Its int8 codes, laid out as their blocks run, and its scales, where `slot` lives."""


def convert(
    source: Source, slot: Slot, blocks: Blocks, target: Array, scales: Array | None, arrays: Arrays
) -> None:
    """An int8 `target` has `scales`, for these `blocks`. Values are rounded to nearest."""
    values = source.values
    if scales is not None and source.blocks == blocks:
        arrays.copy(scales, source.scales)
        return arrays.copy(target, values)
    if source.blocks is not None:
        codes, their_scales = arrays.in_block_order(source, slot)
        _core.recode(codes, their_scales, values := arrays.floats_like(codes), None, slot.square)
    if scales is None:
        return arrays.copy(target, values)
    arrays.copy(floats := arrays.floats_like(target), values)
    return _core.recode(floats, None, target, scales, slot.square)
