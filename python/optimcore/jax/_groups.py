"""Hyperparameters as a call takes them: constants in its attributes, and the rest in a vector."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from typing import Any

import jax
import jax.numpy as jnp

from .. import _core
from .._types import Array, Number
from ..state.slots import Shape, Slot, as_slots
from . import _ffi

#: The places of the numbers that lead the vector.
LR, NORM, LIMIT = range(3)


@dataclass(frozen=True)
class Traced:
    """Stands for the entry of the vector at `index`."""

    index: int


def is_traced(value: Any) -> bool:
    """Any JAX array counts, so that `init` and a jitted `update` agree about the state."""
    return isinstance(value, jax.Array) or callable(value)


@dataclass(frozen=True)
class Group:
    """A rule of the core and its options, under the core's names."""

    rule: str
    options: tuple[tuple[str, Any], ...]

    def changed(self, changes: Mapping[str, Any]) -> "Group":
        return Group(self.rule, tuple((dict(self.options) | dict(changes)).items()))

    def get(self, name: str, numbers: Array = None) -> Any:
        value = dict(self.options).get(name)
        return numbers[value.index] if isinstance(value, Traced) and numbers is not None else value

    @property
    def schema(self) -> _core.Schema:
        return _core.schema_named(self.rule)

    @property
    def needs_whole_tensors(self) -> bool:
        return self.schema.needs_whole_tensors(self._values())

    def _values(self) -> dict[str, Any]:
        """A traced number's placeholder is valid, and switches on all that its value could."""

        def constant(name: str, value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(constant(name, part) for part in value)
            if not isinstance(value, Traced):
                return value
            return 0.5 if self.schema.is_traced else {"eps": 0.0, "decay_rate": -0.5}.get(name, 0.5)

        return {name: constant(name, value) for name, value in self.options}

    def packed(self) -> tuple[list[float], list[tuple[int, int]]]:
        """Its options as numbers, and each traced one's place among those and in the vector."""
        numbers, places = self.schema.pack(self._values())
        return numbers, [
            (places[name] + k, part.index)
            for name, value in self.options
            for k, part in enumerate(value if isinstance(value, tuple) else (value,))
            if isinstance(part, Traced)
        ]

    def slots(self, shape: Shape, dtype: str) -> tuple[Slot, ...]:
        """All but the count. No slot's presence depends on a length that is symbolic."""
        lengths = [n if isinstance(n, int) else 2 for n in shape]
        return tuple(as_slots(self.schema.slots(self._values(), lengths, dtype))[1:])

    def slot_names(self) -> list[str]:
        """Those of 16-bit vectors and matrices, which have all that a built-in rule may need."""
        names: dict[str, None] = {}
        for shape, dtype in product([(2,), (2, 2)], ["bfloat16", "float16"]):
            # A traced rule need not be for these ranks. Its errors come with the real weights.
            with suppress(*(ValueError, TypeError) * self.schema.is_traced):
                names |= dict.fromkeys(slot.name for slot in self.slots(shape, dtype))
        return list(names)


class Hyperparameters:
    """A `Group` with the arrays and schedules that its `Traced` options stand for."""

    def __init__(
        self, rule: str, learning_rate: Any, limit: Number | None, options: Mapping[str, Any]
    ) -> None:
        self._sources = [learning_rate, 0.0, math.inf if limit is None else limit]

        def marked(value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(map(marked, value))
            if not is_traced(value):
                return value
            self._sources.append(value)
            return Traced(len(self._sources) - 1)

        self.group = Group(rule, tuple((name, marked(x)) for name, x in options.items()))

    def at(self, count: Array) -> list[Number]:
        """The vector's entries for the step after `count` others, but for the norm."""

        def value(source: Any) -> Number:
            if not is_traced(source):
                return source
            number = source(count) if callable(source) else source
            # A schedule that decays to zero can miss it by its own rounding.
            return jnp.where((number < 0) & (number > -1e-5), 0, number)

        return list(map(value, self._sources))

    def _check_precision(self, where: str, index: int, number: Any) -> None:
        """bfloat16 has the range and enough digits for a rate, a limit or a decay of weights."""
        dtype = getattr(number, "dtype", jnp.dtype(float))
        is_coarse = index in (LR, LIMIT) or self.group.get("weight_decay") == Traced(index)
        if dtype == jnp.float16 or (dtype == jnp.bfloat16 and not is_coarse):
            raise TypeError(
                f"{where}: a hyperparameter is {dtype}, but 16 bits round 0.999 to 1 or 1e-8 to 0. "
                "Use float32: with optax.inject_hyperparams, pass hyperparam_dtype=jnp.float32"
            )

    def known(self, where: str, numbers: list[Number] | None = None) -> list[float]:
        """For a dry run. What is not known yet is replaced by a number that is valid there."""
        valid = {LR: 0.0, LIMIT: 1.0}
        if (
            isinstance(rate := self.group.get("decay_rate"), Traced)
            and not self.group.schema.is_traced
        ):
            valid[rate.index] = -0.5
        found = []
        for index, number in enumerate(self._sources if numbers is None else numbers):
            self._check_precision(where, index, number)
            value = None if callable(number) else _ffi.known(number)
            if getattr(value, "ndim", 0) != 0:
                shape = jnp.shape(number)
                raise ValueError(f"{where}: a hyperparameter must be one number, got shape {shape}")
            found.append(value if isinstance(value, float) else valid.get(index, 0.5))
        return found
