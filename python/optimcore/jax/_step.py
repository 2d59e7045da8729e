"""A rule of the core as a gradient transformation."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from .. import _core
from .._slots import as_slots
from .._types import Array, Number, Tree
from . import _ffi
from ._norms import global_norm
from ._sharding import Axes, Sharded, combine_rows, mesh_axes, own_names

_WHOLE, _FIRST, _SECOND = range(3)
#: `update` takes a step this much too long, so that the weight's own rounding is not in the result.
_STRETCH = 2.0**24


class State(NamedTuple):
    #: The steps applied so far.
    count: Array
    #: A tree like the parameters for each moment, under the name that the core gives it.
    moments: dict[str, Tree]


class Transformation(optax.GradientTransformationExtraArgs):
    #: `apply(grads, state, params) -> (params, state)`, in place where they are donated.
    apply: Callable[[Tree, State, Tree], tuple[Tree, State]]


@dataclass(frozen=True)
class _Rule:
    name: str
    numbers: tuple[float, ...]
    flags: tuple[bool, bool]
    needs_whole_tensors: bool


def _local_step(
    rule: _Rule, membership: tuple[int, ...], axes: Axes, *arrays: Array
) -> list[Array]:
    """The arrays are the weights, the moments, the gradients, lr, the norm and the count."""
    count = len(membership)
    *tensors, lr, norm, steps = arrays
    written, grads = tensors[:-count], tensors[-count:]
    counts = jnp.tile(jnp.stack([steps, jnp.zeros_like(steps)]), (count, 1))
    spreads = [mesh_axes(axes, names) for names in own_names(grads)]
    in_parts = rule.needs_whole_tensors and any(spreads)
    sums = jnp.zeros((count * in_parts, 2), _ffi.wide_dtype(*grads))
    for part in (_FIRST, _SECOND) if in_parts else (_WHOLE,):
        integers = [part, *rule.flags, *membership]
        _, sums, *written = _ffi.call(
            rule.name,
            [lr, norm, *grads],
            [counts, sums, *written],
            rule.numbers,
            integers,
            in_place=True,
            scratch=0 if in_parts else _ffi.scratch_for(grads),
        )
        if part == _FIRST:
            sums = combine_rows(sums, spreads, jax.lax.psum)
    return written


def _flags(where: str, mask: Any, params: Tree) -> list[bool]:
    """One for each leaf, from None, a function of the parameters, or a prefix of their tree."""
    tree = True if mask is None else mask(params) if callable(mask) else mask
    try:
        return [bool(flag) for flag in jax.tree.leaves(jax.tree.broadcast(tree, params))]
    except ValueError as error:
        raise ValueError(f"{where} must be a prefix of the tree of params") from error


class Optimizer:
    """`masks` pairs each mask's name and value with what changes where it is false."""

    def __init__(
        self,
        name: str,
        learning_rate: Any,
        options: dict[str, Any],
        max_grad_norm: Number | None,
        skip_nonfinite: bool,
        masks: dict[str, tuple[Any, dict[str, Any]]],
    ) -> None:
        self._where, self._learning_rate, self._masks = name.lower(), learning_rate, masks
        limit = math.inf if max_grad_norm is None else max_grad_norm
        _ffi.static(f"{self._where}: max_grad_norm", limit)
        # A group's number has a bit for each mask that leaves it out.
        groups = [options | {"weight_update": "nearest"}]
        for _, change in masks.values():
            groups += [group | change for group in groups]
        schema = _core.schemas[name]
        numbers = [float(limit), *(number for group in groups for number in schema.pack(group))]
        slots = as_slots(schema.slots(options, (), "float32"))
        self._moments = [slot.name for slot in slots if slot.role == "moment"]
        self._measures, self._skips = max_grad_norm is not None or skip_nonfinite, skip_nonfinite
        flags = self._measures, skip_nonfinite
        self._rule = _Rule(name, tuple(numbers), flags, schema.needs_whole_tensors)
        self._needs_params = schema.needs_whole_tensors or options.get("weight_decay", 0) != 0
        self._check(0.0 if callable(learning_rate) else learning_rate, [], [], [], [])

    def _check(
        self, lr: Number, grads: list[Array], written: list[Array], groups: list[int], paths: Any
    ) -> None:
        counts = jax.ShapeDtypeStruct((len(grads), 2), jnp.int32)
        rule, inputs = self._rule, [_ffi.known(lr), 0.0, *grads]
        integers = [_WHOLE, *rule.flags, *groups]
        _ffi.check(rule.name, inputs, [counts, 0.0, *written], rule.numbers, integers, paths)

    def transformation(self) -> Transformation:
        made = Transformation(self.init, self.update)
        made.apply = self.apply
        return made

    def init(self, params: Tree) -> State:
        weights, structure, _ = _ffi.flatten(self._where, "params", params)
        moments = {
            name: structure.unflatten([jnp.zeros_like(p, _ffi.wide_dtype(p)) for p in weights])
            for name in self._moments
        }
        return State(jnp.zeros((), jnp.int32), moments)

    def apply(self, grads: Tree, state: State, params: Tree) -> tuple[Tree, State]:
        return self._step(grads, state, params, 1)

    def update(
        self, updates: Tree, state: State, params: Tree = None, **_: Any
    ) -> tuple[Tree, State]:
        if params is None and self._needs_params:
            raise ValueError(f"{self._where}: update needs params")
        given = updates if params is None else params
        weights, structure = _ffi.flatten(self._where, "params", given)[:2]
        wide = structure.unflatten(
            [
                (p if self._needs_params else jnp.zeros_like(p)).astype(_ffi.wide_dtype(p))
                for p in weights
            ]
        )
        moved, state = self._step(updates, _with_trace_times(state, _STRETCH), wide, _STRETCH)
        steps = jax.tree.map(
            lambda new, old, p: jnp.where(new == old, 0, (new - old) / _STRETCH).astype(p.dtype),
            moved,
            wide,
            structure.unflatten(weights),
        )
        return steps, _with_trace_times(state, 1 / _STRETCH)

    def _step(self, grads: Tree, state: State, params: Tree, stretch: float) -> tuple[Tree, State]:
        where = self._where
        weights, structure, paths = flat = _ffi.flatten(where, "params", params)
        gradients = _ffi.flatten(where, "grads", grads, flat).leaves
        if not isinstance(state, State) or state.moments.keys() != set(self._moments):
            raise ValueError(f"{where}: the state must be one that this optimizer's init made")
        written = [weights] + [
            _ffi.flatten(where, f"state.moments[{name!r}]", state.moments[name], flat).leaves
            for name in self._moments
        ]
        membership = [0] * len(weights)
        for bit, (name, (mask, _)) in enumerate(self._masks.items()):
            flags = _flags(f"{where}: {name}", mask, params)
            membership = [
                group | (not flag) << bit for group, flag in zip(membership, flags, strict=True)
            ]

        count = jnp.asarray(state.count, jnp.int32)
        rate = self._learning_rate(count) if callable(self._learning_rate) else self._learning_rate
        # A schedule that decays to zero can miss it by its own rounding.
        rate = jnp.where((rate < 0) & (rate > -1e-5), 0, rate)
        self._check(rate, gradients, [x for kind in written for x in kind], membership, paths)
        lr = jnp.asarray(rate, float) * stretch
        norm = global_norm(gradients) if self._measures else jnp.zeros((), jnp.float32)
        for part in _ffi.calls_for(len(weights)):
            names, size = own_names(weights[part]), len(weights[part])
            job = Sharded(
                _local_step,
                (self._rule, tuple(membership[part])),
                (*names * (len(written) + 1), (), (), ()),
                names * len(written),
            )
            results = job(
                *(x for kind in written for x in kind[part]), *gradients[part], lr, norm, count
            )
            for k, kind in enumerate(written):
                kind[part] = results[k * size : (k + 1) * size]

        counted = optax.safe_increment(count)
        moved, *moments = map(structure.unflatten, written)
        return moved, State(
            jnp.where(jnp.isfinite(norm), counted, count) if self._skips else counted,
            dict(zip(self._moments, moments, strict=True)),
        )


def _with_trace_times(state: State, factor: float) -> State:
    """LARS's trace has the learning rate in it, and so must stretch with that."""
    if "trace" not in getattr(state, "moments", ()):
        return state
    return state._replace(
        moments={"trace": jax.tree.map(lambda x: x * factor, state.moments["trace"])}
    )
