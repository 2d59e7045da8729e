import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gradient_reference as reference
import optimcore as oc
from gradient_reference import assert_rounded, sum_dtype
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
)

pytestmark = pytest.mark.every_isa
ORDERS = [2, 1, np.inf, 0.5, 3, 40.5]


@pytest.mark.parametrize(
    ("value", "count", "dtype", "norm"),
    [
        (300, 4, F16, 600),
        (40000, 4, F16, 80000),
        (1e20, 4, F32, 2e20),
        (1e-25, 4, F32, 2e-25),
        (2.0**-140, 4, F32, 2.0**-139),
        (0.1, 2**24, F32, 409.6),
        (1, 257**2, BF16, 257),
    ],
)
def test_no_overflow_underflow_or_drift(xp, value, count, dtype, norm):
    x = xp.array(np.full(count, value, dtype))
    assert_close(oc.global_norm(x), norm, 1e-6)
    assert_close(oc.tensor_norms([x]), [norm], 1e-6)
    assert_close(oc.unitwise_norm(x)[-1], norm, 1e-6)
    assert_close(oc.per_example_norms(x.reshape(1, -1)), [norm], 1e-6)


@pytest.mark.parametrize("value", [1e-37, 1e37])
def test_a_high_order_stays_in_range(xp, value):
    assert_close(oc.global_norm(xp.array([value] * 3), 100), value * 3**0.01, 1e-6)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_order(xp, dtype, order):
    arrays = random_arrays(0, [(100, 333), (), (0, 3), *ODD_LENGTHS], dtype)
    arrays += [arrays[0].T, np.zeros(5, dtype)]
    tree = {"a": xp.arrays(arrays[:2]), "b": (None, xp.arrays(arrays[2:]))}
    total, each = oc.global_norm(tree, order), oc.tensor_norms(tree, ord=order)
    assert isinstance(total, xp.type)
    assert_rounded(total, reference.norm(arrays, order), sum_dtype(dtype))
    assert_rounded(each, [reference.norm([a], order) for a in arrays], sum_dtype(dtype))


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("bad", [np.nan, -np.nan, -np.inf])
def test_a_bad_value_is_never_hidden(backend, order, bad):
    for position in (0, 20_000, 39_999):
        x = np.ones(40_000, F32)
        x[position] = bad
        tree = backend.arrays([[2], x, [3]])
        assert_close(oc.global_norm(tree, order), abs(bad))
        assert_close(oc.tensor_norms(tree, order), [2, abs(bad), 3])


@pytest.mark.parametrize("order", ORDERS)
def test_no_tensors(order):
    assert oc.global_norm([], order) == 0
    assert oc.tensor_norms({"a": None}, order).shape == (0,)


def test_one_float64_makes_the_result_float64(xp):
    assert host(oc.global_norm([xp.array([1], F16), xp.array([1], F64)])).dtype == F64


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_units_of_every_length_and_count(backend, dtype, axis):
    for x in random_arrays(0, MATRICES, dtype):
        norms = oc.unitwise_norm(backend.array(x), axis)
        assert_rounded(norms, reference.unit_norms(x, axis), sum_dtype(dtype), floor=10)


@given(st.data(), shapes, st.sampled_from(DTYPES))
def test_units_along_any_axes_of_any_view(xp, data, shape, dtype):
    listed = st.lists(st.integers(-len(shape), len(shape) - 1), unique_by=lambda a: a % len(shape))
    axis = data.draw(st.sampled_from([None, "rest"]) | (listed.map(tuple) if shape else st.none()))
    x = guarded_view(data, xp, shape, dtype, 0)
    assert_rounded(
        oc.unitwise_norm(x.view, axis), reference.unit_norms(x.values, axis), sum_dtype(dtype)
    )
    x.check_untouched()


def test_the_same_bits_at_any_thread_count(threads):
    grads = random_arrays(0, [(40, 30_000), (40, 700, 9), (40, 5)])
    runs = []
    for count in (1, 2, 5):
        threads(count)
        runs.append(
            [
                *(oc.global_norm(grads, order) for order in ORDERS),
                *oc.adaptive_grad_clip(grads, grads[::1], 0.5, axis=1),
                *oc.per_example_global_norm_clip(grads, 100)[0],
            ]
        )
        assert_same_bits(runs[-1], runs[0])


@pytest.mark.parametrize("order", [0, -1, np.nan, -np.inf])
def test_a_bad_order(order):
    with pytest.raises(ValueError, match="ord must be above 0"):
        oc.global_norm(np.ones(2), order)


@pytest.mark.parametrize(
    ("shape", "axis", "error", "message"),
    [
        ((2, 3), 2, ValueError, r"x has no axis 2: its shape is \(2, 3\)"),
        ((2, 3), (0, -3), ValueError, "has no axis -3"),
        ((), 0, ValueError, "has no axis 0"),
        ((2, 3), 2**70, ValueError, "has no axis"),
        ((2, 3), (1, -1), ValueError, "twice"),
        ((2, 3), "first", ValueError, "'rest'"),
        ((2, 3), 1.0, TypeError, "axis must be an integer"),
        ((2,) * 6, None, ValueError, "rank 6, so axis must be given"),
    ],
)
def test_bad_axes(shape, axis, error, message):
    with pytest.raises(error, match=message):
        oc.unitwise_norm(np.ones(shape), axis)
