"""Muon for matrices and AdamW for the other leaves, as `optax.contrib.muon` has them."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Unpack

import jax
import numpy as np
from optax.contrib import MuonDimensionNumbers

from .. import _core
from .._types import Array, Number, Tree
from ..optim.muon import Coefficients
from . import _ffi
from ._arguments import Common, adam_options, first_moment, transformation, with_common
from ._call import Call, Operands, Shared
from ._leaves import Layout, Leaf, per_leaf
from ._sharding import Axes, Names, Sharded, mesh_axes
from ._step import Choice, Rule, Transformation

_STANDARD = (3.4445, -4.7750, 2.0315)
#: More would batch better, but XLA's time to compile a call is about cubic in its operands.
_MATRICES_PER_CALL = 128
_PRESETS = {
    "standard": _STANDARD,
    "dion": (
        (4.0848, -6.8946, 2.9270),
        (3.9505, -6.3029, 2.6377),
        (3.7418, -5.5913, 2.3037),
        (2.8769, -3.1427, 1.2046),
        (2.8366, -3.0525, 1.2012),
    ),
}


class _MuonCall(Call):
    """A sharded matrix is gathered and stepped on every device, which then keeps its own part."""

    has_bounded_scratch = False

    def on_shards(self, axes: Axes, shared: Shared, operands: Sequence[Operands]) -> list[Operands]:
        if not any(mesh_axes(axes, _gathered_names(leaf)) for leaf in self.leaves):
            return super().on_shards({}, shared, operands)
        # One leaf at a time, so that the whole model need never be on one device.
        results = []
        for leaf, arrays in zip(self.leaves, operands, strict=True):
            names = _gathered_names(leaf)
            whole = jax.tree.map(partial(_gather, axes, names), arrays)
            (new,) = replace(self, leaves=(leaf,)).on_shards({}, shared, [whole])
            results.append(jax.tree.map(partial(_own_part, axes, names), new))
        return results


def _gathered_names(leaf: Leaf) -> Names:
    return tuple(name if k in leaf.layout.gathered else None for k, name in enumerate(leaf.names))


def _gather(axes: Axes, names: Names, x: Array) -> Array:
    for k, name in enumerate(names):
        if spread := axes.get(name):
            x = jax.lax.all_gather(x, spread, axis=k, tiled=True)
    return x


def _own_part(axes: Axes, names: Names, x: Array) -> Array:
    for k, name in enumerate(names):
        if spread := axes.get(name):
            length = x.shape[k] // jax.lax.axis_size(spread)
            x = jax.lax.dynamic_slice_in_dim(x, jax.lax.axis_index(spread) * length, length, k)
    return x


def _choice(path: str, rank: int, numbers: MuonDimensionNumbers | None) -> Choice:
    if numbers is None:
        return Choice(rule=1)
    given = [np.atleast_1d(axes).tolist() for axes in numbers]
    inputs, outputs = ([k + rank if k < 0 else k for k in axes] for axes in given)
    batch = [k for k in range(rank) if k not in inputs + outputs]
    where = f"muon: params{path} has {rank} axes, and its {numbers}"
    if not (inputs and outputs) or sorted(batch + inputs + outputs) != list(range(rank)):
        raise ValueError(f"{where} must name different ones of them")
    if len(inputs) > 1 and len(outputs) > 1:
        raise ValueError(f"{where} must have a single axis on at least one side")
    # The core's matrix has one axis for its rows. Transposing it changes only its scale.
    rows_are_inputs = len(outputs) > 1 or (len(inputs) == 1 and inputs < outputs)
    matrix = (*inputs, *outputs) if rows_are_inputs else (*outputs, *inputs)
    changes = {"batch_axes": len(batch), "transposed": rows_are_inputs}
    return Choice(0, changes, Layout((*batch, *matrix), gathered=matrix))


def _choose(dimension_numbers: Any, params: Tree, flat: _ffi.Flat) -> list[Choice]:
    ranks = [getattr(weight, "ndim", None) for weight in flat.leaves]
    if dimension_numbers is None:
        numbers = [MuonDimensionNumbers() if rank == 2 else None for rank in ranks]
    else:
        numbers = per_leaf(
            "muon: muon_weight_dimension_numbers",
            dimension_numbers,
            params,
            flat.structure,
            lambda node: node is None or isinstance(node, MuonDimensionNumbers),
        )
    return [
        Choice() if rank is None else _choice(path, rank, each)
        for path, rank, each in zip(flat.paths, ranks, numbers, strict=True)
    ]


def _iteration(coefficients: Any, steps: int) -> dict[str, Any]:
    _ffi.static("muon: ns_steps", steps)
    if isinstance(coefficients, str):
        if coefficients not in _PRESETS:
            raise ValueError(f"muon: ns_coeffs must be numbers or one of {list(_PRESETS)}")
        coefficients = _PRESETS[coefficients]
    table = np.asarray(_ffi.static("muon: ns_coeffs", coefficients), float)
    if table.ndim != 2:
        return {"ns_coefficients": tuple(table.ravel().tolist()), "ns_steps": int(steps)}
    if len(table) > steps:
        raise ValueError(f"muon: ns_coeffs has {len(table)} steps, but ns_steps is {steps}")
    return {"ns_coefficients": tuple(map(tuple, table.tolist())), "ns_steps": len(table)}


def use_blas() -> None:
    """The CPU multiplies with the BLAS of scipy, which JAX depends on."""
    from scipy.linalg import cython_blas

    _core.xla_use_blas(*(cython_blas.__pyx_capi__[name] for name in ("sgemm", "dgemm")))


@with_common
def muon(
    learning_rate: Any,
    ns_coeffs: Any = _STANDARD,
    ns_steps: int = 5,
    beta: Number = 0.95,
    eps: Number = 1e-8,
    weight_decay: Any = 0.0,
    weight_decay_mask: Any = None,
    mu_dtype: Any = None,
    *,
    nesterov: bool = True,
    adaptive: bool = False,
    preconditioning: str = "frobenius",
    adam_b1: Number = 0.9,
    adam_b2: Number = 0.999,
    adam_eps_root: Number = 0.0,
    adam_weight_decay: Any = 0.0,
    adam_learning_rate: Any = None,
    muon_weight_dimension_numbers: Any = None,
    consistent_rms: Number | None = None,
    **common: Unpack[Common],
) -> Transformation:
    """`optax.contrib.muon`, without `adaptive` and with its default `preconditioning` only."""
    if adaptive or preconditioning != "frobenius":
        raise ValueError("muon: adaptive must be False, and preconditioning 'frobenius'")
    use_blas()
    options = _iteration(ns_coeffs, ns_steps) | first_moment("muon: mu_dtype", mu_dtype)
    options |= {"momentum": beta, "nesterov": nesterov, "eps": eps, "weight_decay": weight_decay}
    options |= {"use_muon": True, "optax.is_on": True}
    if consistent_rms is not None:
        options |= {"adjust_lr_fn": "match_rms_adamw", "optax.update_rms": consistent_rms}
    adam = {"b1": adam_b1, "b2": adam_b2, "eps": eps, "eps_root": adam_eps_root}
    adam |= {"weight_decay": adam_weight_decay, "nesterov": nesterov, "mu_dtype": mu_dtype}
    adam_rate = learning_rate if adam_learning_rate is None else adam_learning_rate
    return transformation(
        "muon",
        locals(),
        Rule("Muon", learning_rate, options, _MuonCall, _MATRICES_PER_CALL),
        Rule("AdamW", adam_rate, adam_options("muon", adam)),
        choose=partial(_choose, muon_weight_dimension_numbers),
    )


def _orthogonalize_shards(numbers: tuple[float, ...], _: Axes, *arrays: Array) -> list[Array]:
    return _ffi.call("orthogonalize", arrays, arrays, numbers)


def orthogonalize(
    tree: Tree,
    ns_steps: int = 5,
    ns_coefficients: Coefficients = _STANDARD,
    eps: float = 1e-7,
    batch_axes: int | None = None,
) -> Tree:
    """`optimcore.orthogonalize`. Only the batch axes may be sharded, and it has no derivative."""
    given = dict(ns_steps=ns_steps, ns_coefficients=ns_coefficients, eps=eps, batch_axes=batch_axes)
    for name, value in given.items():
        for number in jax.tree.leaves(value):
            _ffi.static(f"orthogonalize: {name}", number)
    _core.orthogonalize([], given)  # This checks them.
    use_blas()
    numbers = tuple(_core.schemas["Muon"].pack(given)[0])
    arrays, structure, paths = _ffi.flatten("orthogonalize", "tree", tree)
    _ffi.check("orthogonalize", arrays, arrays, numbers, (), paths)
    results = []
    for some in (arrays[part] for part in _ffi.calls_for(len(arrays), _MATRICES_PER_CALL)):
        names = tuple(
            tuple(f"t{i}x{k}" if k < (batch_axes or 0) else None for k in range(x.ndim))
            for i, x in enumerate(some)
        )
        own = tuple((i,) for i in range(len(some)))
        results += Sharded(_orthogonalize_shards, (numbers,), names, names, own)(*some)
    return structure.unflatten(results)
