"""Adafactor's tiles, layouts and scratch. test_rules.py covers its options."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import optimcore as oc
from layouts import guarded_view
from libraries import (
    BF16,
    DTYPES,
    F32,
    F64,
    NUMPY,
    TORCH_CUDA,
    assert_close,
    assert_same_bits,
    needs_gpu,
    random_arrays,
)
from twin import Twin

pytestmark = pytest.mark.every_isa
OPTIONS = {"lr": 0.1, "eps": (1e-12, 1e-3)}
#: Several tiles each way, thin ones, tiny ones, and columns that vectors do not divide.
SHAPES = [(300, 2500), (2, 131, 261), (5000, 8), (8, 4100), (3, 17, 2), (7, 5, 3, 3), (6, 5, 1, 1)]
SHAPES += [(1, 40), (40, 1), (9001,), (0, 40), (40, 0), (0, 20, 20)]


def uneven(seed, shapes, dtype):
    """Gradients whose rows and columns all differ in size."""
    grads = random_arrays(seed, shapes, F64)
    for grad in grads:
        for axis in range(grad.ndim):
            np.moveaxis(grad, axis, -1)[...] *= 1.5 + np.sin(np.arange(grad.shape[axis]) + axis)
    return [grad.astype(dtype) for grad in grads]


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_kind_of_tile(backend, dtype, order):
    params = [np.array(p, order=order) for p in random_arrays(0, SHAPES, dtype)]
    twin = Twin(backend, "Adafactor", OPTIONS, params)
    for step in (1, 2):
        twin.step(uneven(step, SHAPES, dtype))
    twin.check()


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_filters_get_the_same_bits_from_a_gradient_in_either_layout(backend, dtype):
    """Row-major gradients of these shapes have a loop of their own."""
    shapes, found = [(7, 5, 3, 3), (61, 23, 1, 1)], []
    for order in "CF":
        params = backend.arrays(random_arrays(0, shapes, dtype))
        opt = oc.Adafactor(params, max_grad_norm=1.0, **OPTIONS)
        for step in (1, 2):
            opt.step(
                backend.arrays([np.array(g, order=order) for g in uneven(step, shapes, dtype)])
            )
        found.append(opt.state_dict())
    for key, value in found[0].items():
        np.testing.assert_array_equal(value, found[1][key], key)


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("size", [4e19, 3e-19])
def test_a_filters_statistics_reach_the_ends_of_float32(backend, size, order):
    """The larger size overflows a square and a row's mean square, but not their moving average."""
    grad = np.zeros((2, 2, 3, 3), F32, order)
    opt = oc.Adafactor(backend.zeros(grad.shape, F32))
    opt.step(backend.array(grad))
    grad[..., 1, 2] = size
    opt.step(backend.array(grad))
    for key, axis in (("row_var", -1), ("col_var", -2)):
        exact = 2**-0.8 * np.square(grad.astype(F64)).mean(axis, keepdims=True)
        np.testing.assert_allclose(opt.state_dict()[f"params.{key}"], exact, rtol=1e-6)


def test_a_large_tensor_has_taller_tiles(backend):
    twin = Twin(backend, "Adafactor", OPTIONS, random_arrays(0, [(17_001, 500)]))
    twin.step(uneven(1, [(17_001, 500)], F32))
    twin.check()


@needs_gpu
def test_millions_of_tiny_matrices_whose_blocks_cross_from_one_tensor_to_the_next():
    shapes = [(2100, 1001, 1, 1), (5,), (0, 3), (3, 4), (700, 301, 3, 3), (900, 1700, 1, 1)]
    twin = Twin(TORCH_CUDA, "Adafactor", OPTIONS, random_arrays(0, shapes))
    twin.step(uneven(1, shapes, F32))
    twin.check()


@given(
    data=st.data(),
    shape=st.lists(st.sampled_from([1, 2, 3, 8, 17, 20]), max_size=4).map(tuple),
    dtype=st.sampled_from(DTYPES),
)
def test_any_rank_in_any_layout(backend, data, shape, dtype):
    p, g = (guarded_view(data, backend, shape, dtype, seed) for seed in (0, 1))
    twin = Twin(backend, "Adafactor", OPTIONS, [p.values.copy()])
    twin.params = [p.view]
    twin.opt = oc.Adafactor(twin.params, **OPTIONS)
    twin.step([g.values], given=[g.view])
    twin.step([np.asarray(g.values**2)])
    twin.check()
    p.check_surroundings()


@pytest.mark.parametrize("scale", [0, 1e-9, 1e-6, 1e15])
def test_zero_rows_and_extreme_gradients(backend, scale):
    twin = Twin(backend, "Adafactor", {"lr": 0.1}, random_arrays(0, [(20, 30), (4, 4), (9,)]))
    grads = random_arrays(1, [(20, 30), (4, 4), (9,)], scale=scale)
    for grad in grads:
        grad[1] = grad[..., 2] = 0
    twin.step(grads)
    twin.check()


def test_the_default_eps_is_that_of_the_arithmetic(backend):
    for dtype in DTYPES:
        p = backend.array([0], dtype)
        oc.Adafactor(p, lr=1, eps=(None, 1)).step(backend.array([2**-24], dtype))
        assert_close(p, [-1 if dtype == F64 else -0.5])


@pytest.mark.parametrize("rule", ["Adafactor", "Prodigy"])
def test_the_bits_are_the_same_at_any_thread_count(threads, rule):
    results = []
    for count in (1, 2, 5):
        threads(count)
        params = random_arrays(0, SHAPES)
        opt = getattr(oc, rule)(params)
        for step in (1, 1, 2):
            opt.step(NUMPY.arrays(random_arrays(step, SHAPES)))
        results.append([*params, *opt.state_dict().values()])
    assert_same_bits(results[0], results[1])
    assert_same_bits(results[0], results[2])


def test_state_and_scratch_are_small_beside_the_weights():
    p, g = np.ones((2, 2048, 2048), F32)
    tracemalloc.start()
    oc.Adafactor(p).step(g)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 2 * 2048 * 4 <= peak < 0.03 * p.nbytes
