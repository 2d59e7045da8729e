import mmap
import tempfile

import jax
import numpy as np
import optax
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import gradient_reference as reference
import optimcore as oc
from gradient_reference import assert_rounded
from layouts import MATRICES, ODD_LENGTHS, guarded_view, shapes
from libraries import (
    BF16,
    DTYPES,
    F16,
    F32,
    F64,
    assert_close,
    assert_same_bits,
    host,
    random_arrays,
    wide,
)

pytestmark = pytest.mark.every_isa
G, P = ([500, 5], [300, 3]), ([1, 2], [3, 4])


def scaled_to(limit, size, g):
    return g.astype(F64) * (limit / size if size > limit else 1)


EXPECTED = {
    "clip": lambda gs, ps, c: [np.clip(g.astype(F64), -c, c) for g in gs],
    "clip_by_global_norm": lambda gs, ps, c: [scaled_to(c, reference.norm(gs), g) for g in gs],
    "clip_by_block_rms": lambda gs, ps, c: [
        scaled_to(c, reference.norm([g]) / max(g.size, 1) ** 0.5, g) for g in gs
    ],
    "adaptive_grad_clip": lambda gs, ps, c: [
        reference.adaptive(g, p, c) for g, p in zip(gs, ps, strict=True)
    ],
}
every_clip = pytest.mark.parametrize("name", EXPECTED)


def run(name, grads, params, limit):
    arguments = (grads, params, limit) if name.startswith("adaptive") else (grads, limit)
    return getattr(oc, name)(*arguments)


def test_by_value(xp):
    assert_same_bits(oc.clip(xp.arrays(G), 1), xp.arrays([[1, 1], [1, 1]]))
    assert_close(oc.clip(xp.array([-5, 0.5, np.nan, -np.inf]), 1), [-1, 0.5, np.nan, -1])


def test_adaptive(xp):
    clipped = oc.adaptive_grad_clip(
        xp.array([[3, 0.03], [4, 0.04]]), xp.array([[6, 3], [8, 4]]), 0.1
    )
    assert_close(clipped, [[0.6, 0.03], [0.8, 0.04]])
    zero = xp.array([0, 0])
    assert_close(oc.adaptive_grad_clip(xp.array([3, 4]), zero, 1, eps=0.5), [0.3, 0.4])
    assert_close(oc.adaptive_grad_clip(xp.array([3e-8, 4e-8]), zero, 1, 1e-8), [3e-10, 4e-10])


@every_clip
def test_clipping_afresh_or_again(xp, name):
    params, again = xp.arrays(P), xp.arrays(G)
    for i in range(1, 51):
        expected = EXPECTED[name](*(list(map(np.array, x)) for x in (G, P)), 1 / i)
        run(name + "_", again, params, 1 / i)
        for clipped in (run(name, xp.arrays(G), params, 1 / i), again):
            assert_close(np.array([wide(g) for g in clipped]), expected)


@every_clip
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_both_forms_on_odd_sizes(xp, name, dtype):
    sizes = [(), (0, 4), (33, 7), (3, 4, 5, 6), *ODD_LENGTHS]
    grads, params = (random_arrays(seed, sizes, dtype) for seed in (0, 1))
    given, weights = xp.arrays(grads), xp.arrays(params)
    for limit in (1e6, np.inf):
        assert_same_bits(run(name, given, weights, limit), grads)
    clipped = run(name, given, weights, xp.array(1.0))
    assert_same_bits(given, grads)
    for actual, expected in zip(clipped, EXPECTED[name](grads, params, 1), strict=True):
        assert isinstance(actual, xp.type)
        assert_rounded(actual, expected, dtype)
    run(name + "_", given, weights, 1)
    assert_same_bits(given, clipped)
    assert_same_bits(weights, params)


@every_clip
@given(st.data(), st.lists(shapes, min_size=1, max_size=3), st.sampled_from([0, 0.5, 2]))
def test_any_views_in_place(xp, name, data, sizes, limit):
    dtypes = [data.draw(st.sampled_from(DTYPES)) for _ in sizes]
    grads, params = (
        [
            guarded_view(data, xp, shape, dtype, seed)
            for shape, dtype in zip(sizes, dtypes, strict=True)
        ]
        for seed in (0, 1)
    )
    expected = EXPECTED[name]([g.values for g in grads], [p.values for p in params], limit)
    views = [g.view for g in grads], [p.view for p in params]
    returned = run(name, *views, limit)
    run(name + "_", *views, limit)
    assert_same_bits(views[0], returned)
    for g, right, dtype in zip(grads, expected, dtypes, strict=True):
        assert_rounded(g.view, right, dtype)
        g.check_surroundings()


@pytest.mark.parametrize("axis", [0, -1, "rest"])
@pytest.mark.parametrize(
    ("grad", "weight"), [(F32, F32), (BF16, F32), (F32, F16), (F64, F64)], ids=str
)
def test_adaptive_units_of_every_length_and_count(backend, grad, weight, axis):
    grads, params = random_arrays(0, MATRICES, grad), random_arrays(1, MATRICES, weight)
    clipped = oc.adaptive_grad_clip(backend.arrays(grads), backend.arrays(params), 1, axis=axis)
    for actual, g, p in zip(clipped, grads, params, strict=True):
        assert_rounded(actual, reference.adaptive(g, p, 1, axis=axis), grad, floor=10)


@pytest.mark.parametrize("name", EXPECTED)
@pytest.mark.parametrize("limit", [0.3, 1.0, 100.0])
def test_matches_float64_optax(backend, name, limit):
    sizes = [(), (5,), (4, 3), (1, 9), (2, 3, 4), (3, 2, 4, 5), (2, 3, 2, 3, 4), (1, 1, 6, 1)]
    grads, params = (random_arrays(seed, sizes, F64) for seed in (0, 1))
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        theirs, _ = jax.jit(getattr(optax, name)(limit).update)(grads, optax.EmptyState(), params)
    for actual, expected in zip(
        run(name, backend.arrays(grads), backend.arrays(params), limit), theirs, strict=True
    ):
        assert_close(actual, expected, 1e-12)


@pytest.mark.parametrize(
    ("value", "dtype"), [(300, F16), (40000, F16), (1e20, F32), (3e38, F32), (3e38, BF16)]
)
def test_large_gradients(xp, value, dtype):
    g, ones = xp.array([value] * 4, dtype), xp.array([1] * 4, dtype)
    assert_close(oc.clip_by_global_norm(g, 1), [0.5] * 4)
    assert_close(oc.clip_by_block_rms(g, 0.5), [0.5] * 4)
    assert_close(oc.adaptive_grad_clip(g, ones, 2**-12), [2**-12] * 4)
    assert_close(oc.per_example_global_norm_clip(g.reshape(1, 4), 2**-11)[0], [2**-12] * 4)


@pytest.mark.parametrize(("order", "norm"), [(1, 7), (2, 5), (np.inf, 4), (3, 91 ** (1 / 3))])
def test_the_global_clip_takes_any_order_and_returns_the_norm(xp, order, norm):
    grads = xp.arrays([[3], None, [-4]])
    assert_close(oc.clip_by_global_norm_(grads, 1, order), norm)
    assert_close(grads[2], [-4 / norm])


@pytest.mark.parametrize("name", list(EXPECTED)[1:])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_bad_value_does_not_spread(xp, name, bad):
    assert_close(run(name, xp.array([bad, 5]), xp.array([1, 1]), 1), [bad, 5])


@every_clip
def test_gradients_within_the_limit_are_not_rewritten(name):
    # A page of a private mapping follows the file until it is first written.
    with tempfile.TemporaryFile() as file:
        file.write(np.ones(4096, F32).tobytes())
        file.flush()
        grad = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY), F32)
        run(name + "_", grad, np.ones(4096, F32), 1000)
        file.seek(0)
        file.write(bytes(4 * 4096))
        file.flush()
        assert not grad.any()


@every_clip
def test_results_keep_the_structure_the_layout_and_the_library(name):
    image = torch.ones(2, 3, 4, 5).to(memory_format=torch.channels_last)
    tree = {"b": (image, None), "a": [torch._neg_view(torch.ones(1))]}
    clipped = run(name, tree, {"a": [torch.ones(1)], "b": [image, None]}, 1e6)
    assert (list(clipped), clipped["b"][1], type(clipped["b"])) == (["b", "a"], None, tuple)
    assert clipped["b"][0].stride() == image.stride()
    assert clipped["a"][0] == -1
    frozen = jax.numpy.full((2, 3), 4.0, jax.numpy.bfloat16)
    answer = run(name, frozen, frozen, 0.5)
    assert isinstance(answer, jax.Array)
    assert_rounded(answer, EXPECTED[name]([host(frozen)], [host(frozen)], 0.5)[0], BF16)
    assert run(name, [], [], 1) == []


@every_clip
@pytest.mark.parametrize(
    ("last", "limit", "error", "message"),
    [
        (lambda first: np.ones(2), -1, ValueError, "must be at least 0, got -1"),
        (lambda first: np.ones(2), np.nan, ValueError, "must be at least 0, got nan"),
        (lambda first: np.ones(2), "1", TypeError, "must be a real number"),
        (lambda first: first, 1, ValueError, r"grads\['.'\] must not share memory with grads"),
        (lambda first: np.broadcast_to(1.0, 2), 1, ValueError, r"grads\['z'\] cannot be written"),
        (lambda first: np.ones(2, int), 1, TypeError, r"grads\['z'\] must be float64"),
    ],
)
def test_a_refused_clip_writes_nothing(name, last, limit, error, message):
    first = np.full(2, 9.0)
    params = {"a": np.ones(2), "none": None, "z": np.ones(2)}
    with pytest.raises(error, match=message):
        run(name + "_", {"a": first, "none": None, "z": last(first)}, params, limit)
    assert list(first) == [9, 9]


@pytest.mark.parametrize(
    ("params", "options", "error", "message"),
    [
        ([np.ones(2)], {}, ValueError, "params must have 2 entries, got 1"),
        ([np.ones(2), np.ones(3)], {}, ValueError, r"grads\[1\] must have shape \(3,\)"),
        ([np.ones(2), None], {}, TypeError, r"params\[1\] must be a numpy array"),
        ([np.ones(2), np.ones(())], {"axis": 0}, ValueError, r"grads\[1\] has no axis 0"),
        ([np.ones(2), np.ones(())], {"eps": -1}, ValueError, "eps must be"),
    ],
)
def test_a_refused_adaptive_clip_writes_nothing(params, options, error, message):
    grads = [np.full(2, 9.0), np.array(9.0)]
    with pytest.raises(error, match=message):
        oc.adaptive_grad_clip_(grads, params, 0.1, **options)
    assert list(grads[0]) == [9, 9]
