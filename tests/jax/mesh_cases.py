"""What test_jax.py runs in a process with four CPU devices."""

from functools import partial

import jax
import jax.numpy as jnp
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import optimcore.jax as oj
from jax_models import CLIPS, OPTIMIZERS, assert_near, by_updates, draw, pair
from libraries import BF16, random_arrays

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


@pytest.mark.parametrize(
    ("name", "options"), [OPTIMIZERS[i] for i in (1, 4, 5, 12, *range(15, 21))]
)
def test_steps(mesh, name, options):
    def two_steps(tx, first, second, params, grads):
        return second(*first(params, tx.init(params), grads), jax.tree.map(jnp.sin, grads))

    ours, peer = pair(name, options)
    inputs = place(mesh, draw(0)), place(mesh, draw(1))
    steps = partial(two_steps, ours, ours.step, by_updates(ours))
    moved, state = (
        jax.jit(steps)(*inputs) if name == "muon" else run_without_gathering(steps, *inputs)
    )
    right, kept = jax.jit(partial(two_steps, peer, *[by_updates(peer)] * 2))(draw(0), draw(1))
    assert_near((moved, state.moments), (right, ours.from_optax(kept, right).moments))
    assert moved["w"].sharding.is_equivalent_to(inputs[0]["w"].sharding, 2)


@pytest.mark.parametrize(
    "make",
    [oj.adamw, oj.muon, partial(oj.adafactor, momentum=0.9)],
    ids=["adamw", "muon", "adafactor"],
)
def test_compressed_state_is_sharded_and_has_the_same_bits(mesh, make):
    tx = make(0.01, weight_update="stochastic", state_dtype="int8", skip_nonfinite=True)
    shapes, specs = [(8, 128), (16, 3, 8), (5,)], [P("x", "y"), P("x"), P()]
    weights, grads = ([*map(jnp.asarray, random_arrays(k, shapes, BF16))] for k in range(2))
    params = place(mesh, weights, specs)
    inputs = params, tx.init(params), place(mesh, grads, specs)
    found = (
        jax.jit(tx.step)(*inputs) if make is oj.muon else run_without_gathering(tx.step, *inputs)
    )
    right = jax.jit(tx.step)(weights, tx.init(weights), grads)
    if make in (oj.adamw, oj.muon):
        assert_near(found, right, 0)
    assert_near(found[0], right[0], 1e-2)
    for tree in (*inputs[1].moments.values(), *found[1].moments.values()):
        is_unused = tree[0] is None or tree[0].size == 1
        assert is_unused or tree[0].sharding.is_equivalent_to(params[0].sharding, 2)
    nans = [g * jnp.nan for g in inputs[2]]
    assert_near(jax.jit(tx.step)(*found, nans), found, 0)


def test_adafactor_moves_the_statistics_of_3_by_3_filters_once_in_a_sharded_step(mesh):
    def two_steps(tx, step, params, grads):
        return step(*step(params, tx.init(params), grads), jax.tree.map(jnp.sin, grads))[0]

    ours, peer = oj.adafactor(0.1, 3), optax.adafactor(0.1, 3)
    inputs = [[*map(jnp.asarray, random_arrays(k, [(2, 3, 3), (8, 6)]))] for k in range(2)]
    placed = (place(mesh, tree, [P("x"), P("x", "y")]) for tree in inputs)
    found = run_without_gathering(partial(two_steps, ours, ours.step), *placed)
    assert_near(found, two_steps(peer, by_updates(peer), *inputs))


def test_a_clip_on_one_of_several_devices_is_one_call():
    clip = jax.jit(lambda grads: oj.clip_by_global_norm(1.0).update(grads, ())[0])
    text = clip.lower(draw(0)).compile().as_text()
    assert text.count("custom-call(") == 1
    assert "multiply" not in text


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


def test_outside_jit_and_under_vmap(mesh):
    assert_near(oj.global_norm(place(mesh, draw(0))), optax.tree.norm(draw(0)))
    assert_near(jax.vmap(oj.global_norm)(draw(0, (3,))), jax.vmap(optax.tree.norm)(draw(0, (3,))))


def test_orthogonalizing_a_sharded_stack(mesh):
    (stack,) = random_arrays(0, [(4, 6, 10)])
    run = partial(oj.orthogonalize, batch_axes=1)
    assert_near(run_without_gathering(run, place(mesh, stack, P(("x", "y")))), run(stack), 1e-5)
