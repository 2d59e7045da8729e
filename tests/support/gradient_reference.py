"""Norms and clipping in plain float64 numpy, written from their definitions."""

import numpy as np

from libraries import BF16, F16, F32, F64, host, wide


def norm(arrays, order=2):
    sizes = np.abs(np.concatenate([np.zeros(1), *(a.astype(F64).ravel() for a in arrays)]))
    peak = sizes.max()
    if order == np.inf or peak == 0:
        return peak
    return peak * np.sum((sizes / peak) ** order) ** (1 / order)


def unit_norms(x, axis=None):
    if axis == "rest":
        axis = tuple(range(1 if x.ndim > 1 else 0, x.ndim))
    elif axis is None and x.squeeze().ndim > 1:
        axis = 0 if x.ndim < 4 else tuple(range(x.ndim - 1))
    squares = np.sum(x.astype(F64) ** 2, axis, keepdims=True)
    return np.broadcast_to(np.sqrt(squares), x.shape)


def adaptive(g, p, clipping, eps=1e-3, axis=None):
    size, limit = unit_norms(g, axis), clipping * np.maximum(unit_norms(p, axis), eps)
    return g.astype(F64) * np.where(size > limit, limit / np.maximum(size, 1e-6), 1)


def example_norms(grads):
    return np.sqrt(sum(np.sum(g.astype(F64) ** 2, tuple(range(1, g.ndim))) for g in grads))


def clip_examples(grads, limit):
    factors = np.minimum(1, limit / np.maximum(example_norms(grads), 1e-300))
    return [np.tensordot(factors, g.astype(F64), 1) for g in grads], np.sum(factors.astype(F32) < 1)


def sum_dtype(dtype):
    return F64 if dtype == F64 else F32


def assert_rounded(actual, expected, dtype, floor=0.0):
    """`actual` has this dtype, and is `expected` to about its last place."""
    assert (host(actual).dtype, host(actual).shape) == (dtype, np.shape(expected))
    tolerance = {F64: 1e-13, F32: 5e-7, F16: 5e-4, BF16: 4e-3}[dtype]
    least = 4e-8 if dtype == F16 else 0
    np.testing.assert_allclose(wide(actual), expected, tolerance, tolerance * floor + least)
