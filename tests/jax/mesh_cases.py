"""What test_jax.py runs in a process with four CPU devices."""

import jax
import jax.numpy as jnp
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import optimcore.jax as oj
from jax_models import CLIPS, OPTIMIZERS, assert_near, by_updates, draw, pair

SPECS = {"w": P("x", "y"), "conv": {"k": P(None, None, ("x", "y")), "b": P("y")}, "s": P()}


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def mesh(request):
    return jax.make_mesh((2, 2), ("x", "y"), (request.param,) * 2)


def place(mesh, tree, specs=SPECS):
    return jax.device_put(tree, jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs))


def run_without_gathering(function, *inputs):
    compiled = jax.jit(function).lower(*inputs).compile()
    assert "all-gather" not in compiled.as_text()
    return compiled(*inputs)


@pytest.mark.parametrize(("name", "options"), [OPTIMIZERS[i] for i in (1, 4, 5)])
def test_steps(mesh, name, options):
    def two_steps(tx, apply, params, grads):
        params, state = apply(grads, tx.init(params), params)
        return apply(jax.tree.map(jnp.sin, grads), state, params)[0]

    ours, peer = pair(name, options)
    inputs = place(mesh, draw(0)), place(mesh, draw(1))
    moved = run_without_gathering(lambda *x: two_steps(ours, ours.apply, *x), *inputs)
    assert_near(moved, jax.jit(lambda *x: two_steps(peer, by_updates(peer), *x))(draw(0), draw(1)))
    assert moved["w"].sharding.is_equivalent_to(inputs[0]["w"].sharding, 2)


@pytest.mark.parametrize("name", CLIPS)
def test_clips(mesh, name):
    def clipped(module):
        return lambda g, p: getattr(module, name)(0.3).update(g, optax.EmptyState(), p)[0]

    result = run_without_gathering(clipped(oj), place(mesh, draw(1)), place(mesh, draw(0)))
    assert_near(result, jax.jit(clipped(optax))(draw(1), draw(0)))


def test_a_sharded_batch(mesh):
    x, weight = draw(0, (4,))["w"], draw(1)["w"][0]

    def work(x, weight):
        loss = lambda x, w: jnp.sin(oj.group_norm(x, 3, w)).sum()  # noqa: E731
        return jax.grad(loss, (0, 1))(x, weight), oj.per_example_global_norm_clip(x, 9.5)

    assert_near(run_without_gathering(work, place(mesh, x, P("x")), weight), work(x, weight))
    with pytest.warns(UserWarning, match="gathers"):
        assert_near(oj.group_norm(place(mesh, x, P(None, "x")), 3), oj.group_norm(x, 3))


def test_outside_jit_under_vmap_and_inside_shard_map(mesh):
    tree = draw(0)
    assert_near(oj.global_norm(place(mesh, tree)), optax.tree.norm(tree))
    assert_near(jax.vmap(oj.global_norm)(draw(0, (3,))), jax.vmap(optax.tree.norm)(draw(0, (3,))))
    tx = oj.sgd(1.0)
    local = jax.shard_map(
        lambda p: tx.apply(p / 2, tx.init(p), p)[0], mesh=mesh, in_specs=P("x"), out_specs=P("x")
    )
    assert_near(jax.jit(local)(place(mesh, tree["w"], P("x"))), tree["w"] / 2)
