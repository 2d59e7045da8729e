"""The optimizers of optimcore.jax beside optax's, on JAX's default device."""

import inspect
import pickle
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optimcore as oc
import optimcore.jax as oj
from jax_models import (
    OPTIMIZERS,
    assert_near,
    by_updates,
    draw,
    in_optax,
    optimizers,
    pair,
    tolerance_of,
    train,
)
from libraries import BF16, F32, F64, random_arrays

NAMES = sorted({name for name, _ in OPTIMIZERS})


@pytest.fixture(autouse=True)
def _exact_products():
    with jax.default_matmul_precision("highest"):
        yield


def assert_weights_near(found, expected, name):
    """Weights start near 1, and one that ends near 0 still has their rounding errors."""
    assert_near(found, expected, tolerance_of(name), floor=tolerance_of(name))


@optimizers
def test_both_forms_match_optax_under_scan_and_vmap(name, options):
    def trained(tx, step):
        return jax.jit(jax.vmap(partial(train, tx, step)))(draw(0, (2,)), draw(1, (2, 7)))

    ours, peer = pair(name, options)
    params, state = trained(peer, by_updates(peer))
    moments = jax.jit(jax.vmap(ours.from_optax))(state, params).moments
    for step in (ours.step, by_updates(ours)):
        found = trained(ours, step)
        assert_weights_near(found[0], params, name)
        assert_near(found[1].moments, moments, 1e-4)


@optimizers
def test_a_run_of_optax_continues(name, options):
    ours, peer = pair(name, options)
    run = jax.jit(partial(train, peer, by_updates(peer)))
    params, state = run(draw(0), draw(1, (3,)))
    found, _ = train(ours, ours.step, params, draw(2, (3,)), ours.from_optax(state, params))
    assert_near(found, run(params, draw(2, (3,)), state)[0], tolerance_of(name))


@pytest.mark.parametrize("name", NAMES)
def test_optaxs_arguments_and_precise_updates(name):
    makers = getattr(oj, name), in_optax(name)
    ours, theirs = (inspect.signature(make).parameters.values() for make in makers)
    assert [(p.name, p.default) for p in ours][:-6] == [(p.name, p.default) for p in theirs]
    with jax.enable_x64():
        params, grads = draw(0, dtype=F64), draw(1, dtype=F64)
        txs = [optax.chain(make(1e-9), optax.scale(2.0)) for make in makers]
        updates = (jax.jit(tx.update)(grads, tx.init(params), params)[0] for tx in txs)
        # optax takes some of these rules' constants in float32.
        assert_near(*updates, 1e-6 if name in ("adafactor", "muon") else 1e-9)


@optimizers
def test_every_number_can_be_injected(name, options):
    fixed = "mask", "min_dim_size_to_factor", "dtype_momentum", "ns_steps"
    static = [key for key in fixed if key in inspect.signature(in_optax(name)).parameters]
    tx = optax.inject_hyperparams(getattr(oj, name), static)(**options, max_grad_norm=10.0, seed=1)
    peer = pair(name, options)[1]
    found, expected = (
        jax.jit(partial(train, each, by_updates(each)))(draw(0), draw(1, (7,)))[0]
        for each in (tx, peer)
    )
    assert_weights_near(found, expected, name)


def test_an_injected_number_can_change_between_steps():
    tx, params = optax.inject_hyperparams(oj.adamw)(learning_rate=0.5), jnp.ones(2)
    state, update = tx.init(params), jax.jit(tx.update)
    state.hyperparams["weight_decay"] = jnp.float32(2)
    assert_near(update(params, state, params)[0], jnp.full(2, -1.5, F32))


@pytest.mark.parametrize("jit", [False, True])
def test_a_negative_schedule_is_named(jit):
    tx = oj.adam(lambda count: count - 0.5)
    update = jax.jit(tx.update) if jit else tx.update
    with jax.default_device(jax.devices("cpu")[0]):  # Numbers on a GPU are not checked.
        params = jnp.ones(2)
        with pytest.raises(Exception, match=r"lr.*-0\.5"):
            jax.block_until_ready(update(params, tx.init(params)))


@pytest.mark.parametrize(
    "tx",
    [
        oj.adamw(0.1, max_grad_norm=1.0),
        oj.adamw(0.1, weight_update="master", state_dtype="int8", ema_decay=0.9),
        oj.muon(0.1),
        oj.adafactor(0.1, 8),
    ],
    ids=["adamw", "compressed", "muon", "adafactor"],
)
def test_a_compiled_step_copies_nothing(tx):
    params = [jnp.full((8, 64), i, (F32, BF16)[i % 2]) for i in range(70)]
    grads, state = [jnp.ones_like(p) for p in params], tx.init(params)
    eager, _ = tx.step(params, state, grads)
    assert not params[0].any()
    step = jax.jit(tx.step, donate_argnums=(0, 1)).lower(params, state, grads).compile()
    assert not re.findall(r"= \w+\[(?:8,\d+|1,64)\]\S* copy\(", step.as_text())
    addresses = [x.unsafe_buffer_pointer() for x in jax.tree.leaves((params, state.moments))]
    params, state = step(params, state, grads)
    assert [
        x.unsafe_buffer_pointer() for x in jax.tree.leaves((params, state.moments))
    ] == addresses
    assert_near(params, eager, 0)


def test_none_freezes_a_leaf_and_an_empty_tree_keeps_its_moments():
    tx, params = oj.adam(0.5), {"a": jnp.ones(2), "b": jnp.ones(2)}
    moved, state = tx.step(params, tx.init(params), {"a": jnp.ones(2), "b": None})
    assert_near(moved, {"a": jnp.full(2, 0.5, F32), "b": params["b"]})
    assert not state.moments["exp_avg"]["b"].any()
    assert tx.init({}).moments == {"exp_avg": {}, "exp_avg_sq": {}}


def test_the_state_pickles_under_its_first_name():
    saved = pickle.dumps(oj.adam(0.1).init(np.ones(2, F32)))
    assert b"optimcore.jax._step" in saved
    assert pickle.loads(saved).ema is None


def test_a_step_is_right_where_xla_ignores_its_aliases(monkeypatch):
    ffi_call, tx = jax.ffi.ffi_call, oj.adam(0.1)
    inputs = draw(0), tx.step(draw(0), tx.init(draw(0)), draw(2))[1], draw(1)
    expected = tx.step(*inputs)
    monkeypatch.setattr(
        jax.ffi, "ffi_call", lambda *a, input_output_aliases, **k: ffi_call(*a, **k)
    )
    assert_near(tx.step(*inputs), expected, 0)


def test_a_schedule_that_ends_at_zero_and_an_infinite_weight():
    tx = oj.adamw(optax.linear_schedule(1e-3, 0, 1000), mask=False)
    params, grads = jnp.array([-np.inf, 1]), jnp.array([0.0, 1])
    updates, _ = jax.jit(tx.update)(grads, tx.init(params)._replace(count=1000), params)
    np.testing.assert_allclose(updates, 0, atol=1e-9)


def test_large_calls_give_results_and_errors():
    tx, params = oj.sgd(1.0), [jnp.ones(5000)] * 130
    moved, _ = jax.jit(tx.step)(params, tx.init(params), params)
    assert not any(p.any() for p in moved)
    if jax.default_backend() == "cpu":  # Numbers on a GPU are not checked.
        with pytest.raises(Exception, match="max_norm must be at least 0"):
            jax.block_until_ready(
                jax.jit(lambda c: oj.clip_by_global_norm(c).update(params, ()))(-1.0)
            )


@pytest.mark.parametrize("shapes", [[(3_000_000,)], [(1,)] * 130, [(300, 500)] * 70], ids=len)
def test_a_step_repeats_on_other_buffers_and_from_many_threads(shapes):
    """On a GPU XLA records the step as a graph. On the CPU the calls share XLA's threads."""
    tx = oj.lamb(0.1, weight_decay=0.01, max_grad_norm=1.0)
    step = jax.jit(tx.step, donate_argnums=(0, 1))

    def largest_error(seed):
        weights, grads = (random_arrays(2 * seed + k, shapes) for k in range(2))
        params = [jnp.asarray(p).copy().block_until_ready() for p in weights]
        state, right = tx.init(params), [p.astype(F64) for p in weights]
        plain = oc.LAMB(right, 0.1, max_trust_ratio=None, max_grad_norm=1.0)
        for _ in range(4):
            params, state = step(params, state, grads)
            plain.step([g.astype(F64) for g in grads])
        return max(np.abs(p - r).max() for p, r in zip(map(np.asarray, params), right, strict=True))

    with ThreadPoolExecutor(3) as pool:
        assert max(pool.map(largest_error, range(3))) < 1e-4


def test_skipping_and_bfloat16():
    tx, params = oj.adam(0.25, skip_nonfinite=True), jnp.ones(3, BF16)
    state = tx.init(params)
    for value in (np.nan, 1, np.inf):
        params, state = jax.jit(tx.step)(params, state, jnp.full(3, value, BF16))
    assert (params.tolist(), int(state.count), state.moments["exp_avg"].dtype) == (
        [0.75] * 3,
        1,
        F32,
    )


@optimizers
@pytest.mark.parametrize("stored", [{}, {"weight_update": "master", "ema_decay": 0.5}], ids=len)
def test_optax_finds_the_trees_in_the_state(name, options, stored):
    tx = getattr(oj, name)(**options, **stored)
    state = tx.init(draw(0, dtype=jnp.bfloat16))
    marked = optax.tree_utils.tree_map_params(tx, lambda _: "found", state)
    assert jax.tree.leaves(marked.moments) == ["found"] * len(jax.tree.leaves(state.moments))


@pytest.mark.parametrize("index", [1, 4, 19])
def test_a_frozen_subtree_under_a_mask(index):
    name, options = OPTIMIZERS[index]
    tx, params = getattr(oj, name)(**options), draw(0)
    moved = tx.step(params, tx.init(params), draw(1))[0]
    found = tx.step(params, tx.init(params), draw(1) | {"conv": None})[0]
    assert_near(found, moved | {"conv": params["conv"]}, 0)
