"""Adafactor, as optax has it."""

import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from .._types import Array, Number, Tree
from . import _ffi
from ._arguments import first_moment, is_off, mapped, transformation
from ._call import Call, Operands, Shared
from ._clipping import scaled
from ._groups import LIMIT, LR, NORM, Group
from ._leaves import Layout, Leaf
from ._sharding import Axes, mesh_axes
from ._step import Choice, Rule, Transformation


class _AdafactorCall(Call):
    """The core steps whole leaves.

    A shard's step needs sums from other devices twice, and no call from XLA can wait for those. So
    XLA finds the step of a sharded leaf, and the core's SGD applies it.
    """

    @property
    def has_bounded_scratch(self) -> bool:
        return False

    def on_shards(self, axes: Axes, shared: Shared, operands: Sequence[Operands]) -> list[Operands]:
        pairs = list(zip(self.leaves, operands, strict=True))
        whole = {leaf: arrays for leaf, arrays in pairs if not mesh_axes(axes, leaf.names)}
        call = Call.on_shards
        done = iter(
            call(replace(self, leaves=(*whole,)), {}, shared, [*whole.values()]) if whole else ()
        )
        return [
            next(done) if leaf in whole else self._shard(axes, shared, leaf, x) for leaf, x in pairs
        ]

    def _shard(self, axes: Axes, shared: Shared, leaf: Leaf, arrays: Operands) -> Operands:
        slots = {slot.name: x for slot, x in zip(leaf.slots, arrays.slots, strict=True)}
        step, statistics = _step_of_shard(axes, shared, leaf, arrays, slots)
        is_taken = jnp.isfinite(shared.numbers[NORM]) if self.skips else True
        slots |= {name: jnp.where(is_taken, x, slots[name]) for name, x in statistics.items()}
        plain = shared._replace(numbers=shared.numbers.at[LR].set(1).at[LIMIT].set(math.inf))

        def sgd(weight: Array, grad: Array, writes_updates: bool, *options: str) -> Array:
            """With those of the leaf's options, and on the slots that they need."""
            own = {name: value for name, value in leaf.group.options if name in options}
            group = Group("SGD", (("weight_update", "nearest"),)).changed(own)
            as_sgd = replace(Leaf.of(leaf.position, weight, group), shape=leaf.shape)
            names = [slot.name.replace("momentum_buffer", "exp_avg") for slot in as_sgd.slots]
            call = Call((group,), (as_sgd,), writes_updates, self.measures, self.skips)
            (new,) = call.on_shards(
                axes, plain, [Operands(weight, [slots[n] for n in names], grad)]
            )
            slots.update(zip(names, new.slots, strict=True))
            return new.weight

        if (momentum := leaf.group.get("momentum", shared.numbers)) is not None:
            share = ((1 - momentum) * step).astype(step.dtype)
            step = -sgd(step, share, True, "momentum", "state_dtype", "optax.mu_dtype")
        options = "weight_decay", "weight_update", "ema_decay"
        moved = sgd(arrays.weight, step, self.writes_updates, *options)
        return Operands(moved, [slots[slot.name] for slot in leaf.slots])


def _step_of_shard(
    axes: Axes, shared: Shared, leaf: Leaf, arrays: Operands, slots: dict[str, Array]
) -> tuple[Array, dict[str, Array]]:
    """The step before momentum and decay, and the new statistics. See optim/rules/adafactor.h."""
    numbers, dtype = shared.numbers, _ffi.wide_dtype(arrays.weight)
    option = partial(leaf.group.get, numbers=numbers)
    order = leaf.layout.axes or tuple(range(len(leaf.shape)))

    def mean(x: Array, *along: int) -> Array:
        """Over all shards, of an array whose axes are in `order`."""
        spread = mesh_axes(axes, tuple(leaf.names[order[k]] for k in along))
        return jax.lax.pmean(x.mean(along, keepdims=True), spread)

    def rms(x: Array) -> Array:
        return jnp.sqrt(mean(x * x, *range(x.ndim)))

    def moved(name: str, square: Array) -> Array:
        take = (shared.count + 1.0 - option("decay_offset")) ** option("decay_rate")
        return ((1 - take) * slots[name] + take * (square + option("eps"))).astype(dtype)

    g = scaled(arrays.grad.astype(dtype), numbers[NORM], numbers[LIMIT]).transpose(order)
    if "variance" in slots:
        new = {"variance": moved("variance", g * g)}
        u = g * jax.lax.rsqrt(new["variance"])
    else:
        rows, columns = moved("row_var", mean(g * g, -1)), moved("col_var", mean(g * g, -2))
        new = {"row_var": rows, "col_var": columns}
        u = g * jax.lax.rsqrt(rows / mean(rows, -2)) * jax.lax.rsqrt(columns)
    size = numbers[LR] / jnp.maximum(rms(u) / option("clipping_threshold"), 1)
    if (least := option("least_weight_rms")) is not None:
        size *= jnp.maximum(rms(arrays.weight.astype(dtype).transpose(order)), least)
    return (size * u).astype(dtype).transpose([*map(order.index, range(len(order)))]), new


def _choose(least_length: float, _: Tree, flat: _ffi.Flat) -> list[Choice]:
    """The two longest axes are factored, if both are long enough."""

    def choice(shape: Sequence[int]) -> Choice:
        by_length = sorted(range(len(shape)), key=shape.__getitem__)
        if len(shape) < 2:
            return Choice()
        if shape[by_length[-2]] < least_length:
            return Choice(layout=Layout(()))
        return Choice(layout=Layout((*sorted(by_length[:-2]), *sorted(by_length[-2:]))))

    return [choice(getattr(weight, "shape", ())) for weight in flat.leaves]


def adafactor(
    learning_rate: Any = None,
    min_dim_size_to_factor: int = 128,
    decay_rate: Number = 0.8,
    decay_offset: Number = 0,
    multiply_by_parameter_scale: bool = True,
    clipping_threshold: Number | None = 1.0,
    momentum: Number | None = None,
    dtype_momentum: Any = jnp.float32,
    weight_decay_rate: Any = None,
    eps: Number = 1e-30,
    factored: bool = True,
    weight_decay_mask: Any = None,
    *,
    max_grad_norm: Number | None = None,
    skip_nonfinite: bool = False,
    weight_update: str = "stochastic",
    state_dtype: Any = "float32",
    seed: int | None = None,
    ema_decay: Number | None = None,
) -> Transformation:
    """`optax.adafactor`."""
    _ffi.static("adafactor: min_dim_size_to_factor", min_dim_size_to_factor)
    options = {
        "decay_rate": mapped(operator.neg, decay_rate),
        "decay_offset": decay_offset,
        "eps": eps,
        "clipping_threshold": math.inf if clipping_threshold is None else clipping_threshold,
        "least_weight_rms": 1e-3 if multiply_by_parameter_scale else None,
        "momentum": None if is_off(momentum) else momentum,
        "weight_decay": 0 if weight_decay_rate is None else weight_decay_rate,
    }
    if jnp.dtype(dtype_momentum) != jnp.float32:  # The default leaves it to `state_dtype`.
        options |= first_moment("adafactor: dtype_momentum", dtype_momentum)
    rate = 1.0 if learning_rate is None else learning_rate
    return transformation(
        "adafactor",
        locals(),
        Rule("optax.Adafactor", rate, options, _AdafactorCall),
        choose=partial(_choose, min_dim_size_to_factor if factored else math.inf),
    )
