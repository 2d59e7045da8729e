"""Trees, optimizers and comparisons for the tests of optimcore.jax."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax.contrib import MuonDimensionNumbers as Axes

import optimcore.jax as oj
from libraries import F32, F64, random_arrays

SHAPES = {"w": (8, 12), "conv": {"k": (2, 3, 4, 8), "b": (8,)}, "s": ()}
MASK = {"w": True, "conv": False, "s": True}


def axes_of(matrix, kernel):
    return {"w": matrix, "conv": {"k": kernel, "b": None}, "s": None}


OPTIMIZERS = [
    ("adam", {"learning_rate": 0.01, "b1": 0.8, "eps": 1e-3}),
    (
        "adamw",
        {"learning_rate": optax.linear_schedule(0.1, 0.01, 3), "weight_decay": 0.1, "mask": MASK},
    ),
    ("sgd", {"learning_rate": 0.1}),
    ("sgd", {"learning_rate": 0.1, "momentum": 0.9, "nesterov": True}),
    (
        "lamb",
        {
            "learning_rate": 0.01,
            "weight_decay": 0.1,
            "mask": lambda p: jax.tree.map(lambda x: x.ndim > 1, p),
        },
    ),
    (
        "lars",
        {
            "learning_rate": optax.linear_schedule(2, 1, 3),
            "weight_decay": 0.1,
            "trust_ratio_mask": MASK,
            "nesterov": True,
        },
    ),
    ("lion", {"learning_rate": 0.01}),
    ("nadam", {"learning_rate": 0.01, "eps_root": 1e-2}),
    ("nadamw", {"learning_rate": 0.01, "weight_decay": optax.linear_schedule(1, 0.1, 3)}),
    ("lamb", {"learning_rate": 0.01, "eps_root": 1e-2}),
    ("radam", {"learning_rate": 0.01, "b2": 0.9, "eps": 1e-2, "threshold": 4.2, "nesterov": True}),
    ("rmsprop", {"learning_rate": 0.01, "eps": 1e-2, "initial_scale": 0.5}),
    (
        "rmsprop",
        {
            "learning_rate": optax.linear_schedule(0.1, 0.01, 3),
            "eps": 0.1,
            "eps_in_sqrt": False,
            "centered": True,
            "momentum": 0.8,
            "nesterov": True,
        },
    ),
    ("rmsprop", {"learning_rate": 0.01, "bias_correction": True}),
    ("adagrad", {"learning_rate": 0.1, "eps": 1e-2}),
    ("adafactor", {}),
    (
        "adafactor",
        {
            "learning_rate": 0.1,
            "min_dim_size_to_factor": 4,
            "clipping_threshold": 0.5,
            "momentum": 0.8,
            "weight_decay_rate": 0.1,
            "weight_decay_mask": MASK,
        },
    ),
    (
        "adafactor",
        {
            "learning_rate": 0.1,
            "min_dim_size_to_factor": 2,
            "decay_offset": -3,
            "multiply_by_parameter_scale": False,
            "clipping_threshold": None,
        },
    ),
    ("muon", {"learning_rate": 0.02, "weight_decay": 0.1, "adam_weight_decay": 0.2}),
    (
        "muon",
        {
            "learning_rate": 0.02,
            "ns_coeffs": "dion",
            "nesterov": False,
            "adam_learning_rate": 0.01,
            "consistent_rms": 0.3,
            "weight_decay": 0.5,
            "weight_decay_mask": MASK,
            "muon_weight_dimension_numbers": axes_of(Axes(1, 0), Axes((0, 1, 2), 3)),
        },
    ),
    (
        "muon",
        {
            "learning_rate": 0.02,
            "muon_weight_dimension_numbers": axes_of(Axes(1, 0), Axes(-1, (0, 2))),
        },
    ),
]
CLIPS = ["clip", "clip_by_global_norm", "clip_by_block_rms", "adaptive_grad_clip"]
optimizers = pytest.mark.parametrize(
    ("name", "options"), OPTIMIZERS, ids=[n for n, _ in OPTIMIZERS]
)


def draw(seed, batch=(), dtype=F32):
    shapes, structure = jax.tree.flatten(SHAPES, is_leaf=lambda x: isinstance(x, tuple))
    return structure.unflatten(
        map(jnp.asarray, random_arrays(seed, [batch + s for s in shapes], dtype))
    )


def assert_near(actual, expected, tolerance=2e-5, floor=None):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        b = np.asarray(b, F64)
        np.testing.assert_allclose(
            np.asarray(a, F64), b, tolerance, floor or tolerance * np.abs(b).max()
        )


def tolerance_of(name):
    """On a GPU Muon iterates in bfloat16."""
    return 5e-3 if name == "muon" and jax.default_backend() != "cpu" else 2e-5


def by_updates(tx):
    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return step


def train(tx, step, params, many_grads, state=None):
    start = params, tx.init(params) if state is None else state
    return jax.lax.scan(lambda carry, grads: (step(*carry, grads), None), start, many_grads)[0]


def in_optax(name):
    return optax.contrib.muon if name == "muon" else getattr(optax, name)


def pair(name, options):
    peer = optax.chain(optax.clip_by_global_norm(10.0), in_optax(name)(**options))
    return getattr(oj, name)(**options, max_grad_norm=10.0), peer
