"""Adafactor, as optax has it."""

import math
import operator
from collections.abc import Sequence
from functools import partial
from typing import Any, Unpack

import jax.numpy as jnp

from .._types import Array, Number, Tree
from . import _ffi
from ._arguments import Common, first_moment, is_off, mapped, transformation, with_common
from ._call import Call, Sums
from ._leaves import Layout, Leaf
from ._sharding import Axes, mesh_axes
from ._step import Choice, Rule, Transformation


class _AdafactorCall(Call):
    pauses = (2, 3, 4)
    has_bounded_scratch = False

    def sums_of(self, axes: Axes, leaf: Leaf, shard: Array) -> list[Sums]:
        """Of each column, of each row, of each matrix's rows, and the two norms."""
        norms = super().sums_of(axes, leaf, shard)
        if len(leaf.layout.axes) < 2:
            return [(0, ()), (0, ()), (0, ()), *norms]
        *_, rows, columns = (shard.shape[k] for k in leaf.layout.axes)
        *_, down, across = (mesh_axes(axes, (leaf.names[k],)) for k in leaf.layout.axes)
        matrices = math.prod(shard.shape[k] for k in leaf.layout.axes[:-2])
        return [(matrices * columns, down), (matrices * rows, across), (matrices, down), *norms]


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


@with_common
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
    **common: Unpack[Common],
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
