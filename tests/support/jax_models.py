"""Trees, optimizers and comparisons for the tests of optimcore.jax."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optimcore.jax as oj
from libraries import F32, F64, random_arrays

SHAPES = {"w": (8, 12), "conv": {"k": (2, 3, 4, 8), "b": (8,)}, "s": ()}
MASK = {"w": True, "conv": False, "s": True}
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


def by_updates(tx):
    def apply(grads, state, params):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return apply


def train(tx, apply, params, many_grads):
    return jax.lax.scan(
        lambda c, g: (apply(g, c[1], c[0]), None), (params, tx.init(params)), many_grads
    )[0][0]


def pair(name, options):
    peer = optax.chain(optax.clip_by_global_norm(10.0), getattr(optax, name)(**options))
    return getattr(oj, name)(**options, max_grad_norm=10.0), peer
