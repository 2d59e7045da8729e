"""`orthogonalize`, beside the float64 reference."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import optimcore as oc
from libraries import BF16, DTYPES, F16, F32, F64, NUMPY, assert_close, host, random_arrays, wide
from muon_reference import orthogonalised


def expected_of(x, batch_axes=None, **options):
    x, batch = wide(x), batch_axes or 0
    stack = x.reshape(np.prod(x.shape[:batch], dtype=int), x.shape[batch], -1)
    return np.array([orthogonalised(matrix, **options) for matrix in stack]).reshape(x.shape)


def check(xp, arrays, **options):
    inputs = xp.arrays(arrays)
    for x, given_, found in zip(arrays, inputs, oc.orthogonalize(inputs, **options), strict=True):
        assert isinstance(found, xp.type)
        assert (host(found).dtype, host(given_).tobytes()) == (x.dtype, x.tobytes())
        error = {F64: 1e-10, F32: 1e-2 if xp.on_gpu else 1e-4, F16: 1e-2, BF16: 1e-2}[x.dtype]
        assert_close(found, expected_of(x, **options), 0, error)


@pytest.mark.every_isa
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_matrices_of_any_shape_and_layout(xp, dtype):
    arrays = random_arrays(
        0, [(30, 41), (300, 20), (1, 9), (8, 3, 2, 2), (50, 70), (21, 90)], dtype
    )
    check(xp, [*arrays[:4], arrays[4].T, arrays[5][:, ::2]])


@pytest.mark.parametrize(
    "options",
    [
        {"ns_steps": 0},
        {"ns_steps": 17},
        {"ns_steps": 3, "ns_coefficients": (1.5, -0.5, 0)},
        {"ns_coefficients": "polar_express"},
        {"eps": 1e3},
    ],
    ids=str,
)
def test_options(backend, options):
    check(backend, random_arrays(0, [(3, 12, 40), (2, 30, 4, 2)]), batch_axes=1, **options)


@given(st.integers(1, 20), st.integers(1, 20), st.integers(-3, 30), st.integers(0, 99))
def test_any_size_of_matrix_and_of_values(rows, columns, exponent, seed):
    check(NUMPY, random_arrays(seed, [(rows, columns)], F64, 10.0**exponent))


def test_a_tree_keeps_its_structure_and_a_nan_stays_in_its_matrix(backend):
    stack = np.stack([np.eye(4, dtype=F32), np.full((4, 4), np.nan, F32), np.zeros((4, 4), F32)])
    tree = {"stack": backend.array(stack), "rest": (None, backend.array(np.zeros((2, 0, 3), F32)))}
    found = oc.orthogonalize(tree, batch_axes=1)
    assert (found["rest"][0], found["rest"][1].shape) == (None, (2, 0, 3))
    assert_close(found["stack"], expected_of(stack, 1), 0, 1e-2)
    assert oc.orthogonalize([]) == []


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((5,), {}, r"tree\['w'\] has shape \(5,\), which holds no matrix"),
        ((5, 5), {"batch_axes": 1}, "holds no matrix"),
        ((2, 3, 4), {}, "ambiguous: set batch_axes"),
        ((3, 3), {"ns_steps": -1}, "ns_steps must be"),
        ((3, 3), {"eps": -1}, "eps must be"),
    ],
)
def test_refusals(shape, options, message):
    with pytest.raises(ValueError, match=f"orthogonalize: .*{message}"):
        oc.orthogonalize({"w": np.ones(shape)}, **options)
