"""Inside `shard_map` every function gives what plain JAX gives there."""

from functools import partial

import jax
import jax.numpy as jnp
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from optax.transforms._clipping import unitwise_norm

import optimcore.jax as oj
from jax_models import (
    CLIPS,
    OPTIMIZERS,
    assert_near,
    by_updates,
    draw,
    in_optax,
    tolerance_of,
    train,
)

pytestmark = pytest.mark.skipif(
    (jax.default_backend(), jax.device_count()) == ("cpu", 1),
    reason="there is no GPU; test_jax.py runs these on four CPU devices",
)

#: Some leaves differ between the devices along "x", and some do not.
SPECS = {"w": P("x"), "conv": {"k": P(None, None, "x"), "b": P()}, "s": P()}
#: The type of the axis "y", and whether `shard_map` covers that too.
MESHES = {
    "all": (AxisType.Auto, {"x", "y"}),
    "some-auto": (AxisType.Auto, {"x"}),
    "some-explicit": (AxisType.Explicit, {"x"}),
}


@pytest.fixture(params=MESHES)
def mapped(request):
    """Runs a function in `shard_map`, or a `wrap` of that such as its gradient."""
    kind, names = MESHES[request.param]
    mesh = jax.make_mesh((2, 2) if jax.device_count() == 4 else (1, 1), ("x", "y"), (kind,) * 2)

    def run(function, in_specs, out_specs, *inputs, wrap=lambda f: f, names=names):
        placed = jax.device_put(inputs, jax.tree.map(partial(NamedSharding, mesh), in_specs))
        local = jax.shard_map(function, in_specs=in_specs, out_specs=out_specs, axis_names=names)
        with jax.set_mesh(mesh), jax.default_matmul_precision("highest"):
            return jax.jit(wrap(local))(*placed)

    return run


def with_gradient(function):
    def both(*inputs):
        def loss(*inputs):
            return sum(jnp.sin(x).sum() for x in jax.tree.leaves(function(*inputs)))

        return function(*inputs), jax.grad(loss, range(len(inputs)))(*inputs)

    return both


@pytest.mark.parametrize(("name", "options"), [OPTIMIZERS[i] for i in (1, 3, 4, 16, 18)])
def test_steps_in_a_scan(mapped, name, options):
    def trained(tx, step, **options):
        def local(params, grads):
            start = step(params, tx.init(params), grads)
            many = jax.tree.map(lambda g: jnp.stack([jnp.sin(g), g * g]), grads)
            return train(tx, step, start[0], many, start[1])[0]

        return mapped(local, (SPECS, SPECS), SPECS, draw(0), draw(1), **options)

    ours, peer = getattr(oj, name)(**options), in_optax(name)(**options)
    right = trained(peer, by_updates(peer), names={"x", "y"})  # optax.adafactor needs all axes.
    for step in (ours.step, by_updates(ours)):
        assert_near(trained(ours, step), right, tolerance_of(name))


def test_two_steps_on_sharded_weights_with_a_gradient_between(mapped):
    def trained(tx, step):
        def local(w, x):
            state = tx.init(w)
            for _ in range(2):
                grad = jax.grad(lambda w: jax.lax.pmean(jnp.sin(w * x).sum(), "x"))(w)
                w, state = step(w, state, grad)
            return w

        return mapped(local, (P("x"), P("x")), P("x"), draw(0)["w"], draw(1)["w"])

    ours, peer = oj.sgd(0.5), optax.sgd(0.5)
    assert_near(trained(ours, ours.step), trained(peer, by_updates(peer)))


def plain_group_norm(x, groups, weight, bias):
    grouped = x.reshape(len(x), -1, groups, x.shape[-1] // groups)
    mean, variance = grouped.mean((1, 3), keepdims=True), grouped.var((1, 3), keepdims=True)
    return ((grouped - mean) / jnp.sqrt(variance + 1e-5)).reshape(x.shape) * weight + bias


def test_gradients_through_and_after_group_norm(mapped):
    def gradients(norm):
        def loss(x, weight, bias, after):
            return jax.lax.pmean(jnp.sin(norm(x, 3, weight, bias) * after).sum(), "x")

        specs, inputs = (P("x"), P(), P(), P()), (draw(0, (4,))["w"], *draw(1)["w"][:3])
        inside = mapped(jax.grad(loss, range(4)), specs, specs, *inputs)
        return inside, mapped(loss, specs, P(), *inputs, wrap=partial(jax.grad, argnums=range(4)))

    assert_near(gradients(oj.group_norm), gradients(plain_group_norm))


@pytest.mark.parametrize("name", CLIPS)
def test_clips_and_their_gradients(mapped, name):
    def run(module):
        def local(grads, params):
            clipped = getattr(module, name)(0.3).update(grads, optax.EmptyState(), params)[0]
            return jax.lax.pmean(clipped, "x") if is_joint else clipped

        is_joint = name == "clip_by_global_norm"
        out_specs = P() if is_joint else SPECS
        return mapped(local, (SPECS, SPECS), out_specs, draw(1), draw(0), wrap=with_gradient)

    assert_near(run(oj), run(optax), floor=2e-5)


def test_norms_and_their_gradients(mapped):
    def run(total, by_unit):
        def local(tree):
            return total(tree)[None], jax.tree.map(by_unit, tree)

        return mapped(local, (SPECS,), (P("x"), SPECS), draw(0), wrap=with_gradient)

    assert_near(run(oj.global_norm, oj.unitwise_norm), run(optax.tree.norm, unitwise_norm))


@pytest.mark.parametrize("name", ["per_example_global_norm_clip", "per_example_layer_norm_clip"])
def test_per_example_clips(mapped, name):
    def run(module):
        def local(grads):
            sums, counts = jax.lax.psum(getattr(module, name)(grads, 15.0), "x")
            return sums, counts

        return mapped(local, (P("x"),), P(), draw(0, (6,)))

    assert_near(run(oj), run(optax))
