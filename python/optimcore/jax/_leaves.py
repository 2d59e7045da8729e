"""How each leaf of the parameters is stepped, and how its slots are shaped and sharded."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax

from .._core import state_block
from .._types import Tree
from ..state.slots import Shape, Slot
from ._groups import Group
from ._sharding import Names


def is_none(node: Any) -> bool:
    return node is None


@dataclass(frozen=True)
class Layout:
    """How a rule sees a leaf."""

    #: The order of its axes. If that is empty, the rule sees a vector.
    axes: Shape
    #: Along these axes the rule needs all of the leaf on one device.
    gathered: Shape = ()


@dataclass(frozen=True)
class Leaf:
    #: In the tree.
    position: int
    group: Group
    #: Before any sharding.
    shape: Shape
    layout: Layout
    slots: tuple[Slot, ...]
    has_16_bits: bool
    #: A traced rule that is not element-wise gets all of the leaf on each device.
    is_gathered: bool

    @staticmethod
    def of(position: int, weight: Any, group: Group, layout: Layout | None = None) -> "Leaf":
        layout = layout or Layout(tuple(range(weight.ndim)))
        seen = [weight.shape[k] for k in layout.axes] or [weight.size] * min(weight.ndim, 1)
        slots = group.slots(tuple(seen), weight.dtype.name)
        is_gathered = group.schema.is_traced and group.needs_whole_tensors
        return Leaf(
            position, group, weight.shape, layout, slots, weight.dtype.itemsize == 2, is_gathered
        )

    @property
    def rounds_stochastically(self) -> bool:
        narrow = any(slot.dtype in ("bfloat16", "int8") for slot in self.slots)
        return narrow or self.rounds_its_weight

    @property
    def rounds_its_weight(self) -> bool:
        """Its update must then lead to the weight that the core has rounded to."""
        return self.has_16_bits and self.group.get("weight_update") != "nearest"

    @property
    def names(self) -> Names:
        """Of the weight's axes. One that lies within a block of int8 state stays whole."""
        has_scales = any(slot.role == "scales" for slot in self.slots)
        last = _block_axis(self.shape) if has_scales else len(self.shape)
        if self.is_gathered:
            last = -1
        return tuple(f"t{self.position}x{k}" if k <= last else None for k in range(len(self.shape)))

    def is_factor(self, slot: Slot) -> bool:
        """Whether it is a row or column statistic, whose axes are in the order of `layout`."""
        return slot.role == "statistic" and len(self.layout.axes) >= 2

    def is_small(self, slot: Slot) -> bool:
        """Whether it is a traced rule's state that lacks some of the weight's axes, or all."""
        return slot.role == "statistic" and self.group.schema.is_traced

    def names_of(self, slot: Slot) -> Names:
        if self.is_small(slot):
            return (None,) * len(slot.shape)
        if not self.is_factor(slot):
            return self.names
        axes = enumerate(self.layout.axes)
        return tuple(None if k in slot.summed_axes else self.names[axis] for k, axis in axes)


def _block_axis(shape: Shape) -> int:
    """The last axis from which on the elements fill whole blocks, or -1."""
    return max(
        (k for k in range(len(shape)) if math.prod(shape[k:]) % state_block == 0), default=-1
    )


def scales_shape(shape: Shape) -> Shape:
    """It has the weight's rank and shards with that, so that blocks do not depend on a mesh."""
    axis = max(_block_axis(shape), 0)
    blocks = -(-math.prod(shape[axis:]) // state_block)
    return (*shape[:axis], blocks, *[1] * len(shape))[: len(shape)]


def per_leaf(
    where: str, given: Any, params: Tree, structure: Any, is_leaf: Callable[[Any], bool] = is_none
) -> list[Any]:
    """An entry for each leaf, from a prefix of the parameters' tree or a function that gives one.

    A model can be both a tree and callable. As in optax, its leaves then decide.
    """
    if structure.num_leaves == 0:  # optax's tools find the state's trees with such a placeholder.
        return []
    if callable(given) and all(map(callable, jax.tree.leaves(given))):
        given = given(params)
    entries, prefix = jax.tree.flatten(given, is_leaf)
    # `structure` has a single leaf for a part of `params` that is frozen.
    whole = jax.tree.structure(params, is_none)
    try:
        parts = prefix.flatten_up_to(whole.unflatten([0] * whole.num_leaves))
    except ValueError as error:
        raise ValueError(f"{where} must be a prefix of the tree of params") from error
    each = [x for x, part in zip(entries, parts, strict=True) for _ in jax.tree.leaves(part)]
    return list(structure.flatten_up_to(whole.unflatten(each)))
