"""optimcore.jax with its defaults, inside optax's wrappers and under its tools."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optimcore.jax as oj
from jax_models import assert_near, by_updates, draw, optimizers, train
from libraries import BF16, F32

WRAPPERS = {
    "alone": lambda tx: tx,
    "chain": lambda tx: optax.chain(optax.clip(5.0), tx),
    "apply_if_finite": lambda tx: optax.apply_if_finite(tx, 3),
    "MultiSteps": lambda tx: optax.MultiSteps(tx, 2),
    "masked": lambda tx: optax.masked(tx, True),
}


@pytest.mark.parametrize("dtype", [BF16, np.float16], ids=["bfloat16", "float16"])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_16_bit_weights_learn_by_default(wrapper, dtype):
    tx = WRAPPERS[wrapper](oj.adamw(1e-3, weight_decay=0))
    grads = jnp.ones((200 if wrapper == "MultiSteps" else 100, 4096), dtype)
    params, _ = train(tx, by_updates(tx), grads[0], grads)
    assert params.dtype == dtype
    assert params.astype(F32).mean() == pytest.approx(0.9, abs=2e-3)


def test_the_default_adds_no_leaf_and_needs_params_only_for_16_bits():
    tx, half = oj.adam(0.1), draw(0, dtype=BF16)
    assert tx.init(half).moments.keys() == {"exp_avg", "exp_avg_sq"}
    with pytest.raises(ValueError, match="needs params, to round 16-bit weights"):
        tx.update(half, tx.init(half))
    assert_near(
        tx.update(draw(1), tx.init(draw(0)))[0], tx.update(draw(1), tx.init(draw(0)), draw(0))[0]
    )


def test_hyperparameters_that_are_injected_in_16_bits_are_refused_while_tracing():
    params = draw(0, dtype=BF16)
    tx = optax.inject_hyperparams(oj.adamw)(1e-3)
    with pytest.raises((TypeError, ValueError), match="hyperparam_dtype"):
        jax.eval_shape(lambda p: tx.update(p, tx.init(p), p), params)
    tx, plain = optax.inject_hyperparams(oj.adamw, hyperparam_dtype=F32)(0.1), oj.adamw(0.1)
    found, right = (jax.jit(x.update)(params, x.init(params), params)[0] for x in (tx, plain))
    assert_near(found, right, 0.1)


@optimizers
@pytest.mark.parametrize("storage", [{}, {"weight_update": "master", "ema_decay": 0.9}], ids=str)
def test_init_takes_shapes_and_the_state_maps_as_the_parameters_do(name, options, storage):
    tx = getattr(oj, name)(**options, **storage)
    params = draw(0) | {"w": draw(0, dtype=BF16)["w"]}
    state = tx.init(params)
    described = partial(jax.tree.map, lambda x: (x.shape, x.dtype))
    assert described(tx.init(jax.eval_shape(lambda: params))) == described(state)
    labels = jax.tree.map(lambda x: f"rank {x.ndim}", params)
    mapped = optax.tree_map_params(
        tx,
        lambda x, label: label if x is None else f"{label} {x.ndim}",
        state,
        labels,
        transform_non_params=lambda _: None,
        # As with optax's Muon, each leaf is missing from one rule's trees.
        is_leaf=(lambda x: x is None) if name == "muon" else None,
    )
    assert set(jax.tree.leaves(mapped)) <= {f"rank {n}{m}" for n in range(5) for m in ("", f" {n}")}
    assert len(jax.tree.leaves(mapped)) >= len(jax.tree.leaves(state.moments))


def test_muon_has_calls_of_bounded_size_however_many_matrices_it_has():
    """XLA's time for one call grows with the cube of its aliased operands."""
    tx, most = oj.muon(0.1), []
    for count in (200, 600):
        params = [jax.ShapeDtypeStruct((4, 8), F32)] * count
        text = jax.jit(tx.step).lower(params, jax.eval_shape(tx.init, params), params).as_text()
        most.append(max(line.count("output_operand_alias<") for line in text.splitlines()))
    assert most[0] == most[1] > 0
