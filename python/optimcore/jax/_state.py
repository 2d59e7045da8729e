"""An optimizer's state: made afresh, or from optax's."""

import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from .._types import Array, Tree
from ..state.slots import Slot, summed_shape
from . import _ffi
from ._leaves import Leaf, scales_shape
from ._sharding import Axes, Sharded


class State(NamedTuple):
    #: The steps applied so far.
    count: Array
    #: A tree like the parameters for each slot, under the name that the core gives it. A leaf
    #: without that slot has a `filler`, or None where no leaf of its rule could need the slot.
    moments: dict[str, Tree]

    @property
    def ema(self) -> Tree:
        """The average of the weights, or None without `ema_decay`."""
        return self.moments.get("ema")


# Pickles name the class by this module.
State.__module__ = "optimcore.jax._step"

#: Gives the value of a leaf's moment or statistic, or None for zeros.
Source = Callable[[Leaf, Slot], Array | None]


def _local_encode(square: bool, _: Axes, values: Array) -> list[Array]:
    codes = jax.ShapeDtypeStruct(values.shape, jnp.int8)
    scales = jax.ShapeDtypeStruct(scales_shape(values.shape), jnp.int16)
    return _ffi.call("encode", [values], [codes, scales], integers=[square])


def _zeros(leaf: Leaf, slot: Slot, weight: Array, dtype: Any) -> Array:
    """They are sharded as the weight is."""
    if leaf.is_small(slot):
        return jnp.zeros(
            summed_shape(leaf.shape, slot.summed_axes) if slot.follows_weight else (), dtype
        )
    zeros = jnp.zeros_like(weight, dtype)
    if not leaf.is_factor(slot):
        return zeros
    return zeros.transpose(leaf.layout.axes).sum(slot.summed_axes, keepdims=True)


def filler(weight: Any) -> Array:
    """Stands for a slot that a leaf does without, as optax's tools need an array for each leaf."""
    return jnp.zeros((1,) * weight.ndim, jnp.float32)


def first_slots(leaf: Leaf, weight: Array, source: Source) -> dict[str, Array]:
    """For an abstract weight, the slots that start as its copy stay abstract."""
    slots, given_weight = {}, weight
    if is_abstract := isinstance(weight, jax.ShapeDtypeStruct):
        weight = jnp.zeros(weight.shape, weight.dtype, device=weight.sharding)
    for slot in leaf.slots:
        if slot.name in ("master", "ema") and is_abstract:
            slots[slot.name] = given_weight.update(dtype=slot.dtype)
        elif slot.name in ("master", "ema"):
            slots[slot.name] = jnp.array(weight, slot.dtype, copy=True)
        elif slot.role != "scales":
            dtype = jnp.float32 if slot.dtype == "int8" else slot.dtype
            given = None if slot.role == "master" else source(leaf, slot)
            value = _zeros(leaf, slot, weight, dtype)
            slots[slot.name] = value = value if given is None else value + given.astype(dtype)
            if slot.dtype == "int8":
                job = Sharded(_local_encode, (slot.square,), (leaf.names,), (leaf.names,) * 2)
                slots[slot.name], slots[slot.scales] = job(value)
    return slots


#: Where optax keeps a slot: a pattern for the name of the class, its field, and a sign.
_IN_OPTAX: dict[tuple[str, str], tuple[str, str, int]] = {
    **{
        (rule, slot): ("ScaleByAdamState", field, 1)
        for rule in ("Adam", "AdamW", "RAdam", "LAMB")
        for slot, field in (("exp_avg", "mu"), ("exp_avg_sq", "nu"))
    },
    ("Adamax", "exp_avg"): ("ScaleByAdamState", "mu", 1),
    ("Adamax", "exp_inf"): ("ScaleByAdamState", "nu", 1),
    ("Adadelta", "square_avg"): ("ScaleByAdaDeltaState", "e_g", 1),
    ("Adadelta", "acc_delta"): ("ScaleByAdaDeltaState", "e_x", 1),
    ("Lion", "exp_avg"): ("ScaleByLionState", "mu", 1),
    ("SGD", "momentum_buffer"): ("TraceState", "trace", 1),
    ("LARS", "trace"): ("TraceState", "trace", -1),
    ("Adagrad", "sum"): ("ScaleByRssState", "sum_of_squares", 1),
    ("RMSprop", "square_avg"): ("ScaleByR(ms|StdDev).*State", "nu", 1),
    ("RMSprop", "grad_avg"): ("ScaleByRStdDev.*State", "mu", 1),
    ("RMSprop", "momentum_buffer"): ("TraceState", "trace", -1),
    ("Muon", "momentum_buffer"): ("MuonState", "mu", 1),
    ("optax.Adafactor", "exp_avg"): ("EmaState", "ema", 1),
    ("optax.Adafactor", "variance"): ("FactoredState", "v", 1),
    ("optax.Adafactor", "row_var"): ("FactoredState", "v_row", 1),
    ("optax.Adafactor", "col_var"): ("FactoredState", "v_col", 1),
}


def _records(tree: Tree) -> Iterator[Any]:
    """optax's named tuples, however they are chained and wrapped."""

    def is_record(node: Any) -> bool:
        return hasattr(node, "_fields") and type(node).__module__.startswith("optax")

    for node in filter(is_record, jax.tree.leaves(tree, is_record)):
        yield node
        yield from _records(tuple(node))


class OptaxState:
    """A `Source` that reads the state of an optax optimizer."""

    def __init__(self, where: str, state: Tree, params: _ffi.Flat) -> None:
        self._where, self._params = f"{where}: optax_state", params
        self._records = list(_records(state))
        if not self._records:
            raise TypeError(f"{self._where} must be the state of an optax optimizer")
        self._used: list[Any] = []
        self._fields: dict[tuple[str, str], list[Any]] = {}

    @property
    def count(self) -> Array:
        """The rule's own if it has one, or else that of a schedule."""
        counts = [x.count for x in self._used + self._records if "count" in x._fields]
        return jnp.array(counts[0] if counts else 0, jnp.int32)

    def _field(self, pattern: str, field: str) -> list[Any]:
        if (pattern, field) not in self._fields:
            found = [x for x in self._records if re.fullmatch(pattern, type(x).__name__)]
            if len(found) != 1:
                raise ValueError(f"{self._where} must hold one {pattern}, but has {len(found)}")
            self._used += found
            tree = getattr(found[0], field)
            self._fields[pattern, field] = self._params.matching(f"{self._where}'s {field}", tree)
        return self._fields[pattern, field]

    def __call__(self, leaf: Leaf, slot: Slot) -> Array:
        if (key := (leaf.group.schema.name, slot.name)) not in _IN_OPTAX:
            raise ValueError(f"{self._where} has no place for {slot.name}: start from init")
        pattern, field, sign = _IN_OPTAX[key]
        shape, axes = leaf.shape, leaf.layout.axes
        if leaf.is_factor(slot):
            summed, kept = (axes[-1], axes[-2]) if slot.name == "row_var" else axes[-2:]
            # optax's `v_row` is the mean along the longer axis, or the later of two equal ones.
            field = "v_row" if (shape[summed], summed) > (shape[kept], kept) else "v_col"
            shape = shape[:summed] + shape[summed + 1 :]
        value = self._field(pattern, field)[leaf.position]
        if getattr(value, "shape", None) != shape:
            raise ValueError(
                f"{self._where}'s {field}{self._params.paths[leaf.position]} must have shape "
                f"{shape}, got {getattr(value, 'shape', value)}"
            )
        if leaf.is_factor(slot):
            value = jnp.expand_dims(value, summed).transpose(axes)
        return sign * jnp.asarray(value)
