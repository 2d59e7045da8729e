"""Master weights, stochastic rounding, compressed state and the average in optimcore.jax."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optimcore as oc
import optimcore.jax as oj
from jax_models import assert_near, by_updates, draw, optimizers, pair, train
from libraries import BF16, F32, random_arrays

forms = pytest.mark.parametrize("form", [lambda tx: tx.step, by_updates], ids=["step", "update"])


@forms
@pytest.mark.parametrize(("dtype", "right"), [(BF16, 0.8984375), (np.float16, 0.89990234375)])
def test_a_master_keeps_small_steps(form, dtype, right):
    tx = oj.adamw(1e-3, weight_decay=0, weight_update="master")
    params, _ = train(tx, form(tx), jnp.ones(3, dtype), jnp.ones((100, 3), dtype))
    assert (params.dtype, params.tolist()) == (dtype, [right] * 3)


@forms
def test_stochastic_rounding_is_right_on_average_and_follows_the_seed(form):
    def trained(seed):
        tx = oj.sgd(1e-3, weight_update="stochastic", seed=seed)
        return train(tx, form(tx), jnp.ones(4096, BF16), jnp.ones((100, 4096), BF16))[0]

    assert abs(trained(None).astype(F32).mean() - 0.9) < 2e-3
    assert (trained(None) == trained(0)).all()
    assert (trained(1) != trained(0)).any()
    assert (jax.jit(trained)(7) == trained(7)).all()


@forms
@pytest.mark.parametrize("state_dtype", ["float32", "bfloat16", "int8"])
@pytest.mark.parametrize("weight_update", ["nearest", "master", "stochastic"])
def test_the_plain_class_gives_the_same_weights(form, weight_update, state_dtype):
    options = {"weight_update": weight_update, "state_dtype": state_dtype, "ema_decay": 0.75}
    options |= {"seed": 2**40 + 5, "weight_decay": 0.125}
    shapes = [(6, 64), (4, 3, 16), (7, 5), ()]
    weights = random_arrays(0, shapes, BF16) + random_arrays(1, [(40,)], F32)
    tx, params = oj.adamw(2**-6, **options), [jnp.array(w, copy=True) for w in weights]
    state, step = jax.block_until_ready(tx.init(params)), jax.jit(form(tx))
    plain = oc.AdamW(weights, 2**-6, **options)
    for seed in range(2, 5):
        grads = random_arrays(seed, shapes, BF16) + random_arrays(seed, [(40,)], F32)
        params, state = step(params, state, grads)
        plain.step(grads)
    # An update is rounded before it is added, and a GPU rounds some products otherwise.
    is_exact = jax.default_backend() == "cpu" and (
        form is not by_updates or weight_update == "master"
    )
    assert_near(params[:4], weights[:4], 0 if is_exact else 1e-2)
    assert_near(params[4], weights[4], 1e-6 if is_exact else 1e-3)
    assert_near(state.ema, plain.ema, 1e-6 if is_exact else 1e-2)


@optimizers
def test_every_rule_follows_optax_in_bfloat16_with_int8_state(name, options):
    has_moments = name not in ("sgd", "adafactor") or "momentum" in options
    takes_int8 = has_moments and not options.get("centered")
    stored = {"weight_update": "master", "state_dtype": "int8" if takes_int8 else "float32"}
    tx, peer = getattr(oj, name)(**options, **stored, max_grad_norm=10.0), pair(name, options)[1]
    inputs = draw(0, dtype=BF16), draw(1, (3,), BF16)
    wide = jax.tree.map(lambda x: x.astype(F32), inputs)
    right = jax.jit(partial(train, peer, by_updates(peer)))(*wide)[0]
    found = jax.jit(partial(train, tx, tx.step))(*inputs)[0]
    assert_near(found, jax.tree.map(lambda x: x.astype(BF16), right), 3e-2)


@pytest.mark.parametrize("dtype", [BF16, F32])
def test_mu_dtype(dtype):
    ours, peer = oj.adam(0.01, mu_dtype=dtype), optax.adam(0.01, mu_dtype=dtype)
    params, state = train(ours, ours.step, draw(0), draw(1, (3,)))
    right, (kept, _) = train(peer, by_updates(peer), draw(0), draw(1, (3,)))
    assert_near(params, right, 1e-3)
    assert_near(state.moments, {"exp_avg": kept.mu, "exp_avg_sq": kept.nu}, 2e-2)


def test_optaxs_state_is_compressed_as_it_is_taken_over():
    peer, tx = optax.adam(0.01), oj.adam(0.01, state_dtype=jnp.int8, ema_decay=0.5)
    params, kept = train(peer, by_updates(peer), draw(0), draw(1, (5,)))
    state = tx.from_optax(kept, params)
    assert (int(state.count), state.moments["exp_avg"]["w"].dtype) == (5, np.int8)
    assert_near(state.ema, params, 0)
    moved = tx.step(params, state, draw(2))[0], by_updates(peer)(params, kept, draw(2))[0]
    assert_near(*(jax.tree.map(jnp.subtract, new, params) for new in moved), 5e-2)


def test_a_skipped_update_is_zero():
    tx = oj.adam(0.1, skip_nonfinite=True, ema_decay=0.5)
    state = tx.step(draw(0), tx.init(draw(0)), draw(1))[1]
    found = jax.jit(tx.update)(draw(2) | {"s": jnp.nan}, state, draw(0))
    assert_near(found, (jax.tree.map(jnp.zeros_like, draw(0)), state), 0)
