"""Stochastic rounding, compressed state and the weight average."""

import copy
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import optimcore as oc
from compressed_state import check_steps, moments_of
from layouts import ODD_LENGTHS, guarded_view, shapes
from libraries import (
    BF16,
    DTYPES,
    F16,
    F32,
    F64,
    assert_same_bits,
    host,
    random_arrays,
    wide,
)
from reference import COMPRESSIBLE, STATEFUL, WITHOUT_PRODUCTS, with_average

pytestmark = pytest.mark.every_isa
compressed_states = pytest.mark.parametrize("state_dtype", ["bfloat16", "int8"])
halves = pytest.mark.parametrize("dtype", [F16, BF16], ids=str)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("rule", "options", "state_dtype"),
    [(*case, None) for case in STATEFUL]
    + [(*case, dtype) for case in COMPRESSIBLE for dtype in ("bfloat16", "int8")],
    ids=str,
)
def test_every_rule_is_one_rounding_from_float64(backend, rule, options, state_dtype, dtype):
    storage = {"state_dtype": state_dtype, "weight_update": "stochastic"}
    for size in (100, 1057):

        def draw(seed, size=size):
            return backend.array(random_arrays(seed, [size], dtype)[0])

        check_steps(rule, options, storage, draw(0), draw)


@compressed_states
def test_every_length(backend, state_dtype):
    for size in [0, *ODD_LENGTHS]:

        def draw(seed, size=size):
            return backend.array(random_arrays(seed, [size], BF16)[0])

        check_steps(
            "AdamW",
            {"lr": 0.1},
            {"state_dtype": state_dtype, "weight_update": "nearest"},
            draw(0),
            draw,
        )


@given(
    data=st.data(),
    shape=shapes,
    dtype=st.sampled_from(DTYPES),
    case=st.sampled_from(WITHOUT_PRODUCTS),
    state_dtype=st.sampled_from(["bfloat16", "int8"]),
)
def test_any_layout(backend, data, shape, dtype, case, state_dtype):
    p, g = (guarded_view(data, backend, shape, dtype, seed) for seed in (0, 1))
    storage = {"state_dtype": state_dtype, "weight_update": "stochastic"}
    check_steps(*case, with_average(case[0], storage), p.view, lambda _: g.view)
    p.check_surroundings()
    g.check_untouched()


@pytest.mark.parametrize(
    ("dtype", "start", "move"), [(BF16, 1, 1e-3), (F16, -1, 1e-4), (F16, 2**-20, -1e-8)], ids=str
)
def test_stochastic_weights_are_unbiased_and_independent(backend, dtype, start, move):
    params = backend.arrays([np.full(2**16, start, dtype)] * 2)
    # Only equal values share noise, so the second tensor's moves differ a little.
    moves = np.full(2**16, move), move * np.random.default_rng(0).uniform(0.5, 1.5, 2**16)
    oc.SGD(params, lr=1, weight_update="stochastic").step(
        backend.arrays([m.astype(F32) for m in moves])
    )
    a, b = (start - wide(p) for p in params)
    assert len(np.unique(a)) == 2
    assert abs(a.mean() / move - 1) < 0.05
    for other in (b, np.roll(a, 1), np.roll(a, 2), np.roll(a, 32)):
        assert abs(np.corrcoef(a, other)[0, 1]) < 0.03


@compressed_states
@pytest.mark.parametrize("rule", ["AdamW", "LAMB", "Muon"])
def test_copies_of_a_weight_round_alike_wherever_they_are_listed(backend, rule, state_dtype):
    sizes, runs = [(64, 96), 5000, (7, 3)], []
    for order in ([0, 1, 2], [2, 0, 1, 0]):

        def draw(seed, order=order):
            return backend.arrays([random_arrays(seed, sizes, BF16)[i] for i in order])

        params = draw(0)
        opt = getattr(oc, rule)(params, 0.01, state_dtype=state_dtype, weight_update="stochastic")
        for step in range(1, 4):
            opt.step(draw(step))
        runs.append(params)
    assert_same_bits(runs[1], [runs[0][i] for i in order])


def noisy_run(backend, rule, steps, curvature, **options):
    """The weights after that many steps on a quadratic bowl, under gradient noise of size 1."""
    noise = random_arrays(0, [(101, 4096)])[0]
    p, noise, curvature = backend.arrays([np.ones(4096, F32), noise, curvature.astype(F32)])
    opt = getattr(oc, rule)(p, weight_decay=0, **options)
    for row, sign in np.random.default_rng(1).integers([101, 2], size=(steps, 2)).tolist():
        opt.step(curvature * p + (2 * sign - 1) * noise[row])
    return p, opt


def test_ademamix_with_int8_state_reaches_the_loss_of_float32(backend):
    curvature = np.logspace(-2, 1, 4096)
    np.random.default_rng(0).shuffle(curvature)
    runs = (
        noisy_run(backend, "AdEMAMix", 12_000, curvature, state_dtype=x) for x in ("int8", None)
    )
    compressed, exact = (np.sum(curvature * wide(p) ** 2) for p, _ in runs)
    assert compressed / exact == pytest.approx(1, abs=0.1)


@pytest.mark.filterwarnings("error")
def test_amsgrad_with_int8_state_takes_the_steps_of_float32(backend):
    sizes = []
    for state_dtype in ("int8", None):
        p, opt = noisy_run(
            backend, "Adam", 30_000, np.zeros(4096), amsgrad=True, state_dtype=state_dtype
        )
        before = wide(p)
        for _ in range(50):
            opt.step(backend.array(np.ones(4096, F32)))
        sizes.append(np.mean(before - wide(p)))
    assert sizes[0] / sizes[1] == pytest.approx(1, abs=0.05)


@halves
def test_schedule_free_refuses_to_round_16_bit_weights_to_nearest(dtype):
    with pytest.raises(ValueError, match=r"nearest.*stochastic"):
        oc.AdamWScheduleFree(np.zeros(4, dtype), weight_update="nearest")


def test_small_updates_accumulate_only_stochastically(backend):
    drifting, stuck, g = (backend.array([1] * 1024, BF16) for _ in range(3))
    opt = oc.Adam(
        [oc.Group(drifting, weight_update="stochastic"), stuck], lr=1e-4, weight_update="nearest"
    )
    for _ in range(1000):
        opt.step([g, g])
    assert abs(wide(drifting).mean() - 0.9) < 0.003
    assert np.all(wide(stuck) == 1)
    assert not any("master" in key for key in opt.state_dict())


@halves
@pytest.mark.parametrize("weight_update", ["stochastic", "nearest"])
def test_rounding_leaves_every_exact_value_alone(backend, dtype, weight_update):
    every = np.arange(2**16).astype(np.uint16).view(dtype)
    if dtype == BF16:
        every[(every.view(np.uint16) & 0x7F80) == 0] = 0  # A step may flush float32's subnormals.
    p = backend.array(every)
    oc.SGD(p, lr=0, weight_update=weight_update).step(backend.array(np.zeros_like(every)))
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(wide(p), every.astype(F64))


@pytest.mark.parametrize("state_dtype", ["float32", "bfloat16", "int8"])
def test_second_moments_decay_beside_a_large_one(backend, state_dtype):
    opt = oc.Adam(backend.array([1] * 2048, BF16), lr=1e-4, state_dtype=state_dtype)
    for grad, mean in (([1] * 2048, 0.632), (([1] + [0] * 31) * 64, 0.232)):
        grad = backend.array(grad, BF16)
        for _ in range(1000):
            opt.step(grad)
        moments = moments_of(opt.state_dict(), "Adam")[0]["exp_avg_sq"].reshape(64, 32)
        assert abs(moments[:, 1:].mean() - mean) < 0.01


def test_int8_survives_an_outlier_a_zero_block_and_a_ragged_end(backend):
    grad = np.array([1e3] + [1e-4] * 31 + [0] * 32 + [1e-4] * 7, F32)
    p = backend.array(np.zeros_like(grad))
    opt = oc.Adam(p, lr=1e-3, state_dtype="int8")
    for step in range(200):
        before = wide(p)
        opt.step(backend.array(grad if step % 50 < 5 else np.minimum(grad, 1e-4)))
        assert np.abs(wide(p) - before).max() < 3e-3
        state, _ = moments_of(opt.state_dict(), "Adam")
        assert np.all((state["exp_avg_sq"] > 0) | (state["exp_avg"] == 0))
    assert not host(p)[32:64].any()


@compressed_states
def test_compressed_state_keeps_a_nan_and_does_not_spread_it(backend, state_dtype):
    p = backend.array([1] * 40)
    opt = oc.Adam(p, state_dtype=state_dtype)
    for first in ([np.nan, np.inf], [1, 1]):
        opt.step(backend.array(first + [1] * 38))
    for values in (wide(p), *moments_of(opt.state_dict(), "Adam")[0].values()):
        assert np.isfinite(values).tolist() == [False] * 2 + [True] * 38


@compressed_states
@pytest.mark.parametrize("rule", ["AdamW", "LAMB"])
def test_replicas_agree_across_threads_and_resumes(backend, threads, rule, state_dtype):
    def run(count, resume_at, seed=7):
        threads(count)
        params = backend.arrays(random_arrays(0, [100_003, (5, 7)], BF16))
        options = {
            "state_dtype": state_dtype,
            "weight_update": "stochastic",
            "seed": seed,
            "ema_decay": 0.9,
        }
        opt = getattr(oc, rule)(params, **options)
        for step in range(4):
            if step == resume_at:
                saved, opt = opt.state_dict(), getattr(oc, rule)(params, **options)
                opt.load_state_dict(saved)
            opt.step(backend.arrays(random_arrays(step + 1, [100_003, (5, 7)], BF16)))
        return params + list(opt.state_dict().values())

    first = run(1, None)
    assert_same_bits(run(3, 2), first)
    assert host(run(1, None, seed=8)[0]).tobytes() != host(first[0]).tobytes()


@pytest.mark.parametrize("shape", [(6, 8, 3, 3), (4, 5, 7, 3)])
def test_noise_follows_the_logical_index(backend, shape):
    start, grad = random_arrays(0, [shape] * 2, BF16)
    results = []
    for arrange in (
        np.ascontiguousarray,
        np.asfortranarray,
        lambda a: a.swapaxes(1, 3).copy().swapaxes(1, 3),
    ):
        p = backend.array(arrange(start))
        opt = oc.Adam(p, state_dtype="bfloat16", weight_update="stochastic")
        opt.step(backend.array(arrange(grad)))
        results.append([p, *opt.state_dict().values()])
        assert_same_bits(results[-1], results[0])


def test_int8_state_is_refused_on_another_layout(backend):
    (start,) = random_arrays(0, [(40, 40)])
    saved = oc.Adam(backend.array(start), state_dtype="int8").state_dict()
    with pytest.raises(ValueError, match="needs its own layout"):
        oc.Adam(backend.array(start.T), state_dtype="int8").load_state_dict(saved)


@pytest.mark.parametrize(("state_dtype", "most"), [(None, 14), ("bfloat16", 8), ("int8", 6.125)])
def test_bytes_for_each_weight(state_dtype, most):
    tracemalloc.start()
    p, g = np.zeros((2, 2**22), BF16)
    oc.AdamW(
        p, state_dtype=state_dtype, weight_update="stochastic" if state_dtype else "master"
    ).step(g)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert most <= peak / p.size < most + 0.02


def test_the_average(xp):
    params = {"a": xp.array([1, 2], BF16), "b": xp.array([4], F64), "c": xp.array([0])}
    tree = params | {"c": oc.Group(params["c"], ema_decay=None)}
    opt = oc.SGD(tree, lr=1, ema_decay=0.75, skip_nonfinite=True)
    average = opt.ema
    assert isinstance(average["a"], xp.type)
    assert average["c"] is None
    for value in (1, np.nan):
        opt.step({"a": xp.array([value, 2**-10]), "b": None, "c": xp.array([1])})
    assert_same_bits(
        [average["a"], average["b"]], [np.array([0.75, 2 - 2**-12], F32), np.array([4.0])]
    )
    assert_same_bits(copy.deepcopy(opt).ema["a"], average["a"])
    opt.reset()
    assert host(average["a"]).tolist() == [0, 2]
    assert oc.SGD(params).ema is None


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("state_dtype", "int4", ValueError),
        ("weight_update", None, TypeError),
        ("ema_decay", 1.5, ValueError),
        ("seed", -1, ValueError),
        ("seed", 0.5, TypeError),
        ("state_type", "int8", TypeError),
    ],
)
def test_bad_options(name, value, error):
    with pytest.raises(error, match=name):
        oc.Adam(np.zeros(1), **{name: value})


def test_options_that_need_other_state_cannot_be_set():
    opt = oc.Adam(np.zeros(1))
    for name, value in [("state_dtype", "int8"), ("weight_update", "nearest"), ("ema_decay", 0.9)]:
        with pytest.raises(ValueError, match="state"):
            setattr(opt, name, value)
    with pytest.raises(ValueError, match="too coarse"):
        oc.RMSprop(np.zeros(1), centered=True, state_dtype="int8")
