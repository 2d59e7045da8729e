"""optimcore.jax beside optax, on JAX's default device."""

import inspect
import tempfile
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optimcore as oc
import optimcore.jax as oj
from jax_models import CLIPS, OPTIMIZERS, assert_near, by_updates, draw, optimizers, pair, train
from libraries import BF16, F32, F64, random_arrays
from processes import python


@optimizers
def test_both_forms_match_optax_under_scan_and_vmap(name, options):
    ours, peer = pair(name, options)
    inputs = draw(0, (2,)), draw(1, (2, 5))
    expected = jax.jit(jax.vmap(lambda *x: train(peer, by_updates(peer), *x)))(*inputs)
    for apply in (ours.apply, by_updates(ours)):
        assert_near(jax.jit(jax.vmap(lambda *x, f=apply: train(ours, f, *x)))(*inputs), expected)


@pytest.mark.parametrize("name", sorted({name for name, _ in OPTIMIZERS}))
def test_optaxs_arguments_and_precise_updates(name):
    ours, theirs = (inspect.signature(getattr(m, name)).parameters.values() for m in (oj, optax))
    assert [(p.name, p.default) for p in ours][:-2] == [(p.name, p.default) for p in theirs]
    with jax.enable_x64():
        params, grads = draw(0, dtype=F64), draw(1, dtype=F64)
        txs = [optax.chain(getattr(m, name)(1e-9), optax.scale(2.0)) for m in (oj, optax)]
        assert_near(*(jax.jit(tx.update)(grads, tx.init(params), params)[0] for tx in txs), 1e-9)


def test_donated_buffers_are_stepped_in_place_and_others_are_not():
    tx, params = oj.adam(0.1), [jnp.full(100, float(i)) for i in range(130)]
    grads, state = [jnp.ones(100)] * 130, tx.init(params)
    eager, _ = tx.apply(grads, state, params)
    assert not params[0].any()
    addresses = [p.unsafe_buffer_pointer() for p in params]
    step = jax.jit(tx.apply, donate_argnums=(1, 2)).lower(grads, state, params).compile()
    params, state = jax.jit(lambda p, s, g: tx.apply(g, s, p), donate_argnums=(0, 1))(
        params, state, grads
    )
    assert [p.unsafe_buffer_pointer() for p in params] == addresses
    assert step.memory_analysis().alias_size_in_bytes >= 3 * 130 * 400
    assert_near(params, eager)
    assert_near(params, [jnp.full(100, i - 0.1, F32) for i in range(130)])


def test_a_step_is_right_where_xla_ignores_its_aliases(monkeypatch):
    ffi_call, tx = jax.ffi.ffi_call, oj.adam(0.1)
    inputs = draw(1), tx.apply(draw(2), tx.init(draw(0)), draw(0))[1], draw(0)
    expected = tx.apply(*inputs)
    monkeypatch.setattr(
        jax.ffi, "ffi_call", lambda *a, input_output_aliases, **k: ffi_call(*a, **k)
    )
    assert_near(tx.apply(*inputs), expected, 0)


def test_a_schedule_that_ends_at_zero_and_an_infinite_weight():
    tx = oj.adamw(optax.linear_schedule(1e-3, 0, 1000), mask=False)
    params, grads = jnp.array([-np.inf, 1]), jnp.array([0.0, 1])
    updates, _ = jax.jit(tx.update)(grads, tx.init(params)._replace(count=1000), params)
    np.testing.assert_allclose(updates, 0, atol=1e-9)


def test_injected_hyperparameters():
    def update(tx):
        return jax.jit(tx.update)(jnp.ones(2), tx.init(jnp.ones(2)))[0]

    static = ("b1", "b2", "eps", "eps_root")
    assert_near(update(optax.inject_hyperparams(oj.adam, static)(0.5)), jnp.full(2, -0.5, F32))
    with pytest.raises(TypeError, match="list it in static_args"):
        update(optax.inject_hyperparams(oj.adam)(0.5))


def test_large_calls_give_results_and_errors():
    tx, params = oj.sgd(1.0), [jnp.ones(5000)] * 130
    moved, _ = jax.jit(tx.apply)(params, tx.init(params), params)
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
    step = jax.jit(tx.apply, donate_argnums=(1, 2))

    def largest_error(seed):
        weights, grads = (random_arrays(2 * seed + k, shapes) for k in range(2))
        params = [jnp.asarray(p).copy().block_until_ready() for p in weights]
        state, right = tx.init(params), [p.astype(F64) for p in weights]
        plain = oc.LAMB(right, 0.1, max_trust_ratio=None, max_grad_norm=1.0)
        for _ in range(4):
            params, state = step(grads, state, params)
            plain.step([g.astype(F64) for g in grads])
        return max(np.abs(p - r).max() for p, r in zip(map(np.asarray, params), right, strict=True))

    with ThreadPoolExecutor(3) as pool:
        assert max(pool.map(largest_error, range(3))) < 1e-4


def test_skipping_and_bfloat16():
    tx, params = oj.adam(0.25, skip_nonfinite=True), jnp.ones(3, BF16)
    state = tx.init(params)
    for value in (np.nan, 1, np.inf):
        params, state = jax.jit(tx.apply)(jnp.full(3, value, BF16), state, params)
    assert (params.tolist(), int(state.count), state.moments["exp_avg"].dtype) == (
        [0.75] * 3,
        1,
        F32,
    )


def test_orbax_saves_the_state():
    checkpoints = pytest.importorskip("orbax.checkpoint")
    tx = oj.lamb(0.1)
    _, state = tx.apply(draw(1), tx.init(draw(0)), draw(0))
    with tempfile.TemporaryDirectory() as folder, checkpoints.StandardCheckpointer() as saver:
        saver.save(f"{folder}/state", state)
        saver.wait_until_finished()
        assert_near(saver.restore(f"{folder}/state", tx.init(draw(0))), state, 0)


@pytest.mark.parametrize("name", CLIPS)
def test_clipping_with_traced_limits_and_its_derivatives(name):
    def run(module):
        def clipped(limit, grads, params):
            return getattr(module, name)(limit).update(grads, optax.EmptyState(), params)[0]

        def loss(*inputs):
            return sum(jnp.sin(x).sum() for x in jax.tree.leaves(clipped(*inputs)))

        def both(limit):
            return clipped(limit, draw(1), draw(0)), jax.grad(loss, (0, 1, 2))(
                limit, draw(1), draw(0)
            )

        return jax.jit(jax.vmap(both))(jnp.array([0.3, 100.0]))

    assert_near(run(oj), run(optax), floor=2e-5)


def test_norms_and_per_example_clipping():
    from optax.transforms._clipping import unitwise_norm

    grads = draw(0, (6,))
    assert_near(jax.jit(jax.vmap(oj.global_norm))(grads), jax.vmap(optax.tree.norm)(grads))
    assert_near(oj.global_norm(grads, 1), optax.tree.norm(grads, 1))
    assert_near(jax.tree.map(oj.unitwise_norm, grads), jax.tree.map(unitwise_norm, grads))
    for name, *options in [
        ("per_example_global_norm_clip",),
        ("per_example_layer_norm_clip", False),
    ]:
        clips = [getattr(m, name) for m in (oj, optax)]
        # optax sums by a matrix product, which a GPU may otherwise take in ten bits.
        with jax.default_matmul_precision("highest"):
            results = [
                jax.jit(jax.vmap(lambda c, f=f, o=options: f(grads, c, *o)))(jnp.array([5.0, 17.0]))
                for f in clips
            ]
        assert_near(*results)


@pytest.mark.parametrize("channel_axis", [-1, 1])
def test_group_norm_and_its_gradient(channel_axis):
    x, dy, weight, bias = random_arrays(0, [(3, 2, 6, 5, 6)] * 2 + [6] * 2)
    options = {"activation": "silu", "channel_axis": channel_axis}

    def ours(x, dy):
        y, pull = jax.vjp(
            lambda *inputs: oj.group_norm(inputs[0], 2, *inputs[1:], **options), x, weight, bias
        )
        return y, *pull(dy)

    results = jax.jit(jax.vmap(ours))(x, dy)
    y, *statistics = oc.group_norm(x[2], 2, weight, bias, return_stats=True, **options)
    expected = y, *oc.group_norm_backward(dy[2], x[2], 2, *statistics, weight, bias, **options)
    assert_near(tuple(r[2] for r in results), expected)


def apply_to(grads, **options):
    tx = oj.adamw(0.1, **options)
    return tx.apply(grads, tx.init(draw(0)), draw(0))


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda _: apply_to({"w": jnp.ones((8, 12))}), ValueError, "grads must have the structure"),
        (
            lambda _: apply_to(draw(0) | {"w": jnp.ones(3)}),
            ValueError,
            r"grads\['w'\] must have shape",
        ),
        (lambda _: apply_to(draw(0) | {"s": 1}), TypeError, r"grads\['s'\] must be float64"),
        (lambda _: apply_to(draw(0), mask={"x": True}), ValueError, "mask must be a prefix"),
        (lambda _: oj.adam(0.1, eps_root=1e-8), ValueError, "eps_root is not supported"),
        (lambda _: oj.adamw(0.1, nesterov=True), ValueError, "nesterov is not supported"),
        (lambda _: oj.lion(0.1, mu_dtype=BF16), ValueError, "mu_dtype is not supported"),
        (lambda _: oj.lamb(0.1, b1=1.5), ValueError, "betas must be"),
        (lambda traced: oj.adam(0.1, b1=traced), TypeError, "b1 must be a plain number"),
        (lambda _: oj.clip(-1), ValueError, "max_delta must be at least 0"),
        (lambda _: oj.unitwise_norm(jnp.ones(3), 1), ValueError, "has no axis 1"),
        (lambda _: oj.per_example_global_norm_clip(draw(0), 1), ValueError, "must have 8 examples"),
        (lambda _: oj.group_norm(jnp.ones((1, 5)), 2), ValueError, "divide the 5 channels"),
    ],
)
def test_errors_come_while_tracing(call, error, text):
    with pytest.raises(error, match=text):
        jax.make_jaxpr(call)(0.5)


def test_on_a_mesh_of_cpu_devices():
    result = python(
        "-m",
        "pytest",
        "-qx",
        "-p",
        "no:cacheprovider",
        "tests/jax/mesh_cases.py",
        JAX_PLATFORMS="cpu",
        JAX_NUM_CPU_DEVICES="4",
    )
    assert result.returncode == 0, result.stdout[-5000:]


def test_symbolic_shapes_trace():
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 4, 4"), F32)
    for function in (lambda x: oj.group_norm(x, 2), lambda x: oj.clip(1.0).update(x, ())[0]):
        assert jax.eval_shape(function, x).shape == x.shape
