"""Unscaling, clipping and skipping inside the step."""

import numpy as np
import pytest

import optimcore as oc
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
from reference import STATEFUL, config_id

pytestmark = pytest.mark.every_isa


def test_results_are_0d_arrays_of_the_callers_library(xp):
    opt = oc.SGD([xp.array([0, 0])], max_grad_norm=1.0)
    info = opt.step([xp.array([3, 4])])
    for result, dtype in [(info.grad_norm, F32), (info.skipped, bool), (opt.step_count, np.int64)]:
        assert isinstance(result, xp.type)
        assert (host(result).shape, host(result).dtype) == ((), dtype)
    opt.step([xp.array([6, 8])])
    assert (float(info.grad_norm), bool(info.skipped)) == (5, False)


def test_no_norm_unless_an_option_needs_it(xp):
    info = oc.SGD(xp.array([0])).step(xp.array([np.nan]), grad_scale=2.0, grad_norm=1.0)
    assert info.grad_norm is None
    assert not info.skipped


def test_the_norm_is_float64_if_any_input_is(xp):
    opt = oc.SGD([xp.array([0]), xp.array([0], F64)], skip_nonfinite=True)
    assert host(opt.step([xp.array([3]), xp.array([4], F64)]).grad_norm).dtype == F64


def test_gradients_within_the_limit_are_used_bit_for_bit(xp):
    (g,) = random_arrays(0, [1000])
    p = xp.array(np.zeros_like(g))
    oc.SGD(p, lr=1, max_grad_norm=float(np.linalg.norm(g.astype(F64))) * (1 + 1e-12)).step(
        xp.array(g)
    )
    assert_same_bits(p, -g)


@pytest.mark.parametrize(
    ("value", "dtype"), [(300, F16), (40000, F16), (1e20, F32), (3e38, F32), (3e38, BF16)]
)
def test_clips_gradients_whose_squares_overflow(xp, value, dtype):
    p = xp.array([0] * 4)
    info = oc.SGD(p, lr=1, max_grad_norm=1, skip_nonfinite=True).step(xp.array([value] * 4, dtype))
    assert not info.skipped
    assert_close(p, [-0.5] * 4, 1e-6)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_clipping_does_not_spread_a_bad_value(xp, bad):
    p = xp.array([0, 0])
    info = oc.SGD(p, lr=1, max_grad_norm=1).step(xp.array([bad, 7]))
    np.testing.assert_equal(host(p), [-bad, -7])
    np.testing.assert_equal(float(info.grad_norm), bad)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("rule", "options"), STATEFUL, ids=config_id)
def test_a_skipped_step_changes_nothing(backend, rule, options, dtype, bad):
    shapes = [(50,), (20001,)]
    params = backend.arrays(random_arrays(0, shapes, dtype))
    opt = getattr(oc, rule)(params, **options, skip_nonfinite=True)
    grads = random_arrays(1, shapes, dtype)
    assert not opt.step(backend.arrays(grads)).skipped
    weights, state = [host(p) for p in params], opt.state_dict()
    grads[1][-1] = bad
    assert opt.step(backend.arrays(grads)).skipped
    assert_same_bits(params, weights)
    assert_same_bits(opt.state_dict(), state)


def test_the_first_applied_step_fills_the_momentum_buffer(xp):
    p = xp.array([0])
    opt = oc.SGD(p, lr=1, momentum=0.9, dampening=0.5, skip_nonfinite=True)
    opt.step(xp.array([np.inf]))
    opt.step(xp.array([1]))
    assert (host(p).tolist(), int(opt.step_count)) == ([-1], 1)


@pytest.mark.parametrize("dtype", [None, *DTYPES], ids=str)
def test_scalars_may_be_numbers_or_arrays(xp, dtype):
    def scalar(value):
        return value if dtype is None else xp.array(value, dtype)

    p = xp.array([0, 0])
    opt = oc.SGD(p, lr=scalar(0.5), weight_decay=scalar(0), max_grad_norm=scalar(2.5))
    info = opt.step(xp.array([24, 32]), grad_scale=scalar(8))
    assert float(info.grad_norm) == 5
    assert_close(p, [-0.75, -1])
    info = opt.step(xp.array([24, 32]), grad_scale=scalar(8), grad_norm=scalar(10))
    assert float(info.grad_norm) == 10
    assert_close(p, [-1.125, -1.5])


def test_array_hyperparameters_are_read_at_every_step(xp):
    p, lr, decay = xp.array([1]), xp.array(1), xp.array(0)
    opt = oc.SGD(p, lr=lr, weight_decay=decay)
    xp.assign(lr, 0.5)
    xp.assign(decay, 1)
    opt.step(xp.array([3]))
    assert_close(p, [-1])


def test_integer_and_host_scalars_serve_any_device(xp):
    p = xp.array([0])
    oc.SGD(p, lr=xp.array(np.array(2))).step(xp.array([4]), grad_scale=np.float32(4))
    assert_close(p, [-2])


def test_a_given_norm_decides_skipping(xp):
    p = xp.array([0])
    opt = oc.SGD(p, lr=1, skip_nonfinite=True)
    for norm in (np.nan, np.inf, xp.array(np.nan)):
        assert opt.step(xp.array([1]), grad_norm=norm).skipped
    assert host(p).tolist() == [0]


def test_a_step_without_any_gradient(xp):
    opt = oc.AdamW([xp.array([1])], max_grad_norm=1)
    assert float(opt.step([None]).grad_norm) == 0
    assert opt.state_dict()["params[0].step"] == 0


@pytest.mark.parametrize(("rule", "options"), STATEFUL, ids=config_id)
def test_results_do_not_depend_on_the_thread_count(backend, threads, rule, options):
    shapes = [(700, 1001), (5,), (70000,)]

    def run(count):
        threads(count)
        params = backend.arrays(random_arrays(0, shapes))
        opt = getattr(oc, rule)(params, **options, max_grad_norm=1.0)
        infos = [opt.step(backend.arrays(random_arrays(step, shapes))) for step in (1, 2)]
        return [*params, *(info.grad_norm for info in infos), *opt.state_dict().values()]

    alone = run(1)
    assert_same_bits(run(2), alone)
    assert_same_bits(run(7), alone)


def test_what_is_kept_between_steps_follows_every_change(backend):
    params = backend.arrays([np.zeros((4, 4), F32)] * 2)
    opt = oc.SGD(params, lr=1)
    values = np.arange(16, dtype=F32).reshape(4, 4)
    kept = [backend.arrays(pair) for pair in [(values, values), (2 * values, values)]]
    kept += [backend.arrays(pair) for pair in [(values.T, None), (values, values)]]
    for step, grads in enumerate(kept):
        opt.lr = step + 1
        opt.step(grads)
    with pytest.raises(ValueError, match="must not share memory"):
        opt.step(params[::-1])
    opt.step(kept[0])
    assert_close(params[0], -13 * values - 3 * values.T)
    assert_close(params[1], -11 * values)
