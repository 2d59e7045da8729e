import copy
import pickle
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch

import optimcore as oc
import released
from libraries import BF16, DTYPES, F16, F32, F64, NUMPY, assert_same_bits, host, random_arrays
from reference import STATEFUL, WITH_SUMS, config_id

FIXTURES = Path(__file__).parent / "fixtures"
SHAPES = [(2, 3, 4, 5), (), (0,), (33,)]


def run(xp, opt, dtype, steps):
    for step in steps:
        opt.step(xp.arrays(random_arrays(step, SHAPES, dtype)))


def channels_last(array):
    return array.transpose(0, 2, 3, 1).copy().transpose(0, 3, 1, 2) if array.ndim == 4 else array


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("rule", "options"), STATEFUL, ids=config_id)
def test_resumes_bit_for_bit_on_another_layout(xp, rule, options, dtype):
    params = xp.arrays(random_arrays(99, SHAPES, dtype))
    a = getattr(oc, rule)(params, **options)
    run(xp, a, dtype, range(3))
    # Muon's products follow memory order too, and CAME keeps a sum in float64.
    shows_order = rule in ("Muon", "CAME") or (rule in WITH_SUMS and dtype == F64)
    relayout = np.array if shows_order else channels_last
    resumed = xp.arrays([relayout(host(p)) for p in params])
    b = getattr(oc, rule)(resumed, **options)
    saved = a.state_dict()
    b.load_state_dict(saved)
    run(xp, b, dtype, range(3, 6))
    assert_same_bits(a.state_dict(), saved)
    run(xp, a, dtype, range(3, 6))
    assert_same_bits(resumed, params)
    assert_same_bits(b.state_dict(), a.state_dict())
    assert saved["step_count"] == 3


def through_npz(state, path):
    np.savez(path, **state)
    with np.load(path) as archive:
        return dict(archive)


def through_safetensors(state, path):
    safetensors.numpy.save_file(state, path)
    return safetensors.torch.load_file(path)


@pytest.mark.parametrize("through", [through_npz, through_safetensors])
def test_files_keep_dtypes_and_bits(xp, tmp_path, through):
    def make():
        return oc.AdamW(xp.arrays(map(channels_last, random_arrays(99, SHAPES, BF16))))

    a, b = make(), make()
    run(xp, a, BF16, range(2))
    saved = a.state_dict()
    assert all(type(v) is np.ndarray and v.flags.c_contiguous for v in saved.values())
    b.load_state_dict(through(saved, tmp_path / "state.npz"))
    assert_same_bits(b.state_dict(), saved)


def test_paths_do_not_collide():
    a, b, c, d = (np.zeros(1) for _ in range(4))
    assert len(oc.SGD({"x.y": a, "x": {"y": b}, 0: c, "0": d}).state_dict()) == 3 + 4


@pytest.mark.parametrize(
    ("change", "error", "text"),
    [
        ({"params[3].exp_avg_sq": np.zeros(1, F32)}, ValueError, "must have shape"),
        ({"params[3].exp_avg_sq": np.zeros(33, F16)}, TypeError, "must be float32"),
        ({"params[3].exp_avg_sq": "zeros"}, TypeError, "must be an array"),
        ({"params[3].exp_avg_sq": None}, ValueError, "lacks"),
        ({"params[3].step": np.array(-1)}, ValueError, "count of steps"),
        ({"params[4].step": np.array(1)}, ValueError, "unexpected"),
        ({"format_version": np.array(2)}, ValueError, "format_version"),
        ({"format_version": None}, ValueError, "lacks"),
        ({"rule": np.frombuffer(b"Adam", np.uint8)}, ValueError, "must be 'AdamW', got 'Adam'"),
    ],
)
def test_a_refused_checkpoint_leaves_the_state_intact(backend, change, error, text):
    opt = oc.AdamW(backend.arrays(random_arrays(99, SHAPES)))
    damaged = {k: v for k, v in (opt.state_dict() | change).items() if v is not None}
    run(backend, opt, F32, range(2))
    before = opt.state_dict()
    with pytest.raises(error, match=text):
        opt.load_state_dict(damaged)
    assert_same_bits(opt.state_dict(), before)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_whole_and_independent(xp, clone):
    params, grads = (xp.arrays(random_arrays(seed, [5, 7])) for seed in (0, 1))
    opt = oc.SGD([params[0], oc.Group(params[1], lr=0.5)], momentum=0.9, max_grad_norm=0.1)
    opt.step(grads)
    opt.groups[0].momentum = 0
    other_params, other = clone((params, opt))
    before = [host(p) for p in params]
    other.step(grads)
    assert_same_bits(params, before)
    opt.step(grads)
    assert_same_bits(other_params, params)
    assert_same_bits(other.state_dict(), opt.state_dict())
    other.groups[1].lr = 0.25
    other.add_group(oc.Group(xp.array([1])))
    assert [g.lr for g in opt.groups] == [1e-3, 0.5]
    assert [g.lr for g in other.groups] == [1e-3, 0.25, 1e-3]


def fixture_run(rule, options):
    """What the saved fixtures were made from: one weight of each dtype, after three steps."""
    params = {d.name: np.linspace(-1, 1, 6).reshape(2, 3).astype(d) for d in DTYPES}
    opt = getattr(oc, rule)(params, **options)
    for _ in range(3):
        opt.step({name: np.full(p.shape, 0.5, p.dtype) for name, p in params.items()})
    return opt


SAVED = [(rule, rule, options) for rule, options in STATEFUL if rule in released.RUNS] + [
    (dtype, "AdamW", {"state_dtype": dtype, "weight_update": "stochastic", "ema_decay": 0.9})
    for dtype in ("bfloat16", "int8")
]


@pytest.mark.parametrize(("name", "rule", "options"), SAVED, ids=[name for name, *_ in SAVED])
def test_format_1_still_loads(name, rule, options):
    opt = fixture_run(rule, options)
    expected = opt.state_dict()
    opt.reset()
    with np.load(FIXTURES / f"format1_{name}.npz") as saved:
        opt.load_state_dict(saved)
        assert_same_bits(opt.state_dict(), dict(saved))
        for key, value in expected.items():
            if value.dtype != np.int16:  # A remainder magnifies the last bit of rounding.
                is_rounded = "state_dtype" in options and value.ndim > 0  # By other noise than now.
                one_code = is_rounded and value.dtype == np.int8
                np.testing.assert_allclose(
                    saved[key], value, 0.03 if is_rounded else 1e-5, one_code
                )


def test_a_format_1_pickle_still_loads():
    params, opt = pickle.loads((FIXTURES / "format1.pickle").read_bytes())
    assert (int(opt.step_count), opt.max_grad_norm, opt.groups[1].lr) == (1, 5.0, 2.0)
    opt.step(NUMPY.arrays([[6], [8]]))
    np.testing.assert_allclose(params, [[-3 - 4.5], [-8 - 12]])
