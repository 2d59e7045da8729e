"""Sums are within 1e-6 of the exact ones, on data made to defeat float32."""

import numpy as np
import pytest

import optimcore as oc
from libraries import BF16, F32, F64, host

SHAPE = (264, 1032)
BOUND = 1e-6


def adversaries():
    rng = np.random.default_rng(0)
    noise = rng.standard_normal(SHAPE)
    index = np.arange(noise.size).reshape(SHAPE)
    rows, columns = np.indices(SHAPE)
    yield "constant", np.full(SHAPE, 0.1)
    # Each small square is just under, or just over, half of what float32 resolves beside a 1.
    for name, share in (("lost", 0.99), ("doubled", 1.01)):
        small = np.sqrt(share * 2.0**-24)
        yield f"{name} in rows", np.where(columns % 256 == 0, 1, small)
        yield f"{name} in columns", np.where(rows < 8, 1, small)
        yield f"{name} in threads", np.where(index % 16384 < 1024, 1, small)
    yield "growing", 2.0 ** (index % 16384 / 400 - 20)
    yield "heavy tails", rng.standard_cauchy(SHAPE)
    yield "mostly zeros", noise * (rng.random(SHAPE) < 0.01)
    yield "squares underflow", noise * 1e-24
    yield "squares are subnormal", noise * 1e-21
    yield "squares overflow", noise * 1e19
    yield "sums overflow", noise * 3e18
    yield "each row its own scale", noise * 10.0 ** (rows % 50 - 32)
    yield "each column its own scale", noise * 10.0 ** (columns % 50 - 32)


ADVERSARIES = dict(adversaries())
pytestmark = [
    pytest.mark.parametrize("dtype", [F32, BF16], ids=str),
    pytest.mark.parametrize("name", ADVERSARIES),
]


def assert_bounded(actual, exact, bound=BOUND):
    np.testing.assert_allclose(host(actual).astype(F64), exact, rtol=bound, atol=0)


def test_norms(backend, name, dtype):
    x = ADVERSARIES[name].astype(dtype)
    exact, given = x.astype(F64), backend.array(x)
    for order in (1, 2, np.inf):
        assert_bounded(
            oc.global_norm(given, order), np.linalg.norm(exact.ravel(), order), BOUND / 2
        )
    for axis in (0, 1):
        norms = np.sqrt(np.square(exact).sum(axis, keepdims=True))
        assert_bounded(oc.unitwise_norm(given, axis), np.broadcast_to(norms, SHAPE), BOUND / 2)


def test_tracked_norms(backend, name, dtype):
    x = ADVERSARIES[name].astype(dtype)
    opt = oc.SGD(backend.zeros(SHAPE, F32), lr=1)
    opt.track_norms = True
    opt.step(backend.array(x))
    for norms in opt.last_norms:
        assert_bounded(norms, [np.linalg.norm(x.astype(F64))], BOUND / 2)


def cut_into_filters(x, side):
    """A convolution's weight, each filter of which is a square of `x`."""
    down, across = np.array(x.shape) // side
    return x[: down * side, : across * side].reshape(down, side, across, side).swapaxes(1, 2)


@pytest.mark.parametrize("order", ["C", "F"])
def test_adafactors_statistics(backend, name, dtype, order):
    whole = ADVERSARIES[name].astype(dtype)
    # They are stored in float32, so the gradient is unscaled into its range.
    scale = 2.0 ** np.round(np.log2(np.abs(whole.astype(F64)).max())) / 2**50
    for x in (whole, *(cut_into_filters(whole[:48], side) for side in (1, 3, 16))):
        opt = oc.Adafactor(backend.zeros(x.shape, F32))
        opt.step(backend.array(np.array(x, order=order)), grad_scale=scale)
        saved, squares = opt.state_dict(), np.square(x.astype(F64) / scale)
        for key, axis in (("row_var", -1), ("col_var", -2)):
            exact = squares.mean(axis, keepdims=True)
            np.testing.assert_allclose(saved[f"params.{key}"], exact, rtol=BOUND, atol=1e-37)
