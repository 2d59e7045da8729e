"""Clipping, norms, group norm and errors in optimcore.jax, on JAX's default device."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optimcore as oc
import optimcore.jax as oj
from jax_models import CLIPS, Axes, assert_near, axes_of, draw
from libraries import F32, random_arrays
from processes import python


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


def test_a_per_layer_limit_is_reached_exactly():
    grads = [jnp.array([[0.5], [1.5], [-2], [3]]), jnp.ones((4, 3, 3, 2))]
    limit = jnp.sqrt(jnp.float32(2))
    sums, counts = oj.per_example_layer_norm_clip(grads, limit)
    assert (sums[0].tolist(), list(map(int, counts))) == ([1.5], [3, 4])
    plain, _ = oc.per_example_layer_norm_clip(list(map(np.array, grads)), float(limit))
    assert plain[0].tolist() == [1.5]


@pytest.mark.parametrize("name", ["per_example_global_norm_clip", "per_example_layer_norm_clip"])
def test_integers_in_a_per_example_clip(name):
    grads = [jnp.array([[1, 2], [0, 1], [-3, 4]]), jnp.ones((3, 2))]
    with jax.default_matmul_precision("highest"):
        assert_near(*(getattr(module, name)(grads, 2.5) for module in (oj, optax)))


def apply_to(grads, make=oj.adamw, state_of=None, **options):
    tx = make(0.1, **options)
    return tx.step(draw(0), (state_of or tx).init(draw(0)), grads)


def muon_with(matrix, kernel=None):
    return apply_to(draw(0), oj.muon, muon_weight_dimension_numbers=axes_of(matrix, kernel))


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (
            lambda _: apply_to({"w": jnp.ones((8, 12))}),
            ValueError,
            r"grads must have the structure of params, but lacks \['conv'\]\['b'\]",
        ),
        (lambda x: apply_to(draw(0) | {"x": x * 1.0}), ValueError, r"but also has \['x'\]"),
        (lambda x: apply_to((x * 1.0, draw(0))), ValueError, r"but lacks \['conv'\]\['b'\]"),
        (lambda _: apply_to(draw(0), state_of=optax.adamw(0.1)), ValueError, "from_optax converts"),
        (
            lambda _: oj.adam(0.1).step(draw(0), draw(1), oj.adam(0.1).init(draw(0))),
            ValueError,
            "got dict. It is the second argument",
        ),
        (
            lambda _: apply_to(draw(0) | {"w": jnp.ones(3)}),
            ValueError,
            r"grads\['w'\] must have shape",
        ),
        (lambda _: apply_to(draw(0) | {"s": 1}), TypeError, r"grads\['s'\] must be float64"),
        (
            lambda _: oj.adaptive_grad_clip(0.1).update(draw(0), (), draw(0) | {"w": None}),
            TypeError,
            r"params\['w'\] must be float64.*got None",
        ),
        (lambda _: apply_to(draw(0), mask={"x": True}), ValueError, "mask must be a prefix"),
        (lambda _: oj.adam(0.1, eps_root=-1), ValueError, "eps_root must be"),
        (lambda _: oj.lion(0.1, mu_dtype=jnp.float16), ValueError, "mu_dtype must be"),
        (lambda _: oj.adam(-1.0), ValueError, "lr must be"),
        (lambda _: oj.adam(0.1, max_grad_norm=-1), ValueError, "max_grad_norm must be"),
        (lambda _: oj.adam(0.1, seed=-1), ValueError, "seed must be an integer"),
        (lambda _: oj.adam(0.1, state_dtype="int4"), ValueError, "state_dtype must be"),
        (lambda _: oj.adam(0.1, b1=jnp.ones(2)), ValueError, "must be one number"),
        (lambda _: oj.muon(0.1, adaptive=True), ValueError, "adaptive must be False"),
        (lambda _: muon_with(Axes(0, 2)), ValueError, r"params\['w'\] has 2 axes"),
        (lambda _: muon_with(None, Axes((0, 1), (2, 3))), ValueError, "a single axis"),
        (lambda _: apply_to(draw(0), state_of=oj.lion(0.1)), ValueError, "optimizer's init made"),
        (
            lambda _: apply_to(draw(0), state_of=oj.adamw(0.1), state_dtype="int8"),
            ValueError,
            "optimizer's init made",
        ),
        (
            lambda _: oj.adam(0.1).from_optax(optax.lion(0.1).init(draw(0)), draw(0)),
            ValueError,
            "must hold one ScaleByAdamState",
        ),
        (
            lambda _: oj.adam(0.1).from_optax(optax.adam(0.1).init(draw(0, (2,))), draw(0)),
            ValueError,
            r"mu\['conv'\]\['b'\] must have shape",
        ),
        (lambda _: oj.adamw(0.1).update(draw(0), None), ValueError, "update needs params"),
        (lambda _: oj.lamb(0.1, b1=1.5), ValueError, "betas must be"),
        (
            lambda traced: oj.muon(0.1, ns_steps=traced),
            TypeError,
            "ns_steps must be a plain number",
        ),
        (lambda _: oj.clip(-1), ValueError, "max_delta must be at least 0"),
        (lambda _: oj.unitwise_norm(jnp.ones(3), 1), ValueError, "has no axis 1"),
        (lambda _: oj.per_example_global_norm_clip(draw(0), 1), ValueError, "must have 8 examples"),
        (lambda _: oj.group_norm(jnp.ones((1, 5)), 2), ValueError, "divide the 5 channels"),
    ],
)
def test_errors_come_while_tracing(call, error, text):
    with pytest.raises(error, match=text):
        jax.make_jaxpr(call)(0.5)


@pytest.mark.parametrize(
    ("file", "shardy"),
    [
        ("mesh_cases.py", "1"),
        ("test_shard_map.py", "1"),
        ("mesh_cases.py::test_a_sharded_batch", "0"),
    ],
)
def test_on_a_mesh_of_cpu_devices(file, shardy):
    arguments = "-m", "pytest", "-qx", "-p", "no:cacheprovider", f"tests/jax/{file}"
    devices = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    result = python(*arguments, timeout=None, JAX_USE_SHARDY_PARTITIONER=shardy, **devices)
    assert result.returncode == 0, result.stdout[-5000:]


def test_symbolic_shapes_trace():
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 4, 4"), F32)
    tx = oj.adam(0.1)
    for function in (
        lambda x: oj.group_norm(x, 2),
        lambda x: oj.clip(1.0).update(x, ())[0],
        lambda x: tx.step(x, tx.init(x), x)[0],
    ):
        assert jax.eval_shape(function, x).shape == x.shape
