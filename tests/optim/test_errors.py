"""Bad input names the tensor and the cause, and moves nothing."""

import re

import numpy as np
import pytest

import optimcore as oc
from libraries import BF16, F16, F32, F64, assert_same_bits, host


def raises(error, text):
    return pytest.raises(error, match=re.escape(text))


BAD_STEPS = [
    (lambda xp, g: {"a": g}, ValueError, "AdamW: grads must have the key 'b'"),
    (lambda xp, g: {"a": g, "b": [g, g], "c": g}, ValueError, "must not have the keys {'c'}"),
    (lambda xp, g: [g, [g, g]], TypeError, "grads must be a dict, got list"),
    (lambda xp, g: None, TypeError, "grads must be a dict, got NoneType"),
    (lambda xp, g: {"a": g, "b": [g]}, ValueError, "grads['b'] must have 2 entries, got 1"),
    (lambda xp, g: {"a": g, "b": g}, TypeError, "grads['b'] must be a list or tuple"),
]
BAD_LAST_GRADS = [
    (lambda xp: xp.array([1, 2, 3]), ValueError, "must have shape (2,), got (3,)"),
    (lambda xp: xp.array([[1, 2]]), ValueError, "must have shape (2,), got (1, 2)"),
    (lambda xp: xp.array([1, 2], F64), TypeError, "must be float16 or float32, got float64"),
    (lambda xp: xp.array([1, 2], BF16), TypeError, "must be float16 or float32, got bfloat16"),
    (
        lambda xp: xp.array([1, 2], np.int32),
        TypeError,
        "must be float64, float32, float16 or bfloat16, got int32",
    ),
    (lambda xp: [1.0, 2.0], TypeError, "must be a numpy array or a DLPack tensor, got list"),
    (lambda xp: np.ones(2, ">f4"), TypeError, "must be in native byte order"),
    (lambda xp: np.ma.ones(2, F32), TypeError, "must not be a masked array"),
]
BAD_KEYWORDS = [
    ({"grad_scale": 0}, ValueError, "grad_scale must be finite and above 0, got 0"),
    ({"grad_scale": np.array(-1.0)}, ValueError, "grad_scale must be finite and above 0, got -1"),
    ({"grad_scale": np.nan}, ValueError, "grad_scale must be finite"),
    ({"grad_scale": np.ones(2)}, ValueError, "grad_scale must have shape (), got (2,)"),
    ({"grad_scale": "2"}, TypeError, "grad_scale must be a real number"),
    ({"grad_norm": -1}, ValueError, "grad_norm must be at least 0, got -1"),
]


@pytest.fixture
def setup(xp):
    """An optimizer that has taken a step, and that must be as it was when the test ends."""
    leaves = [xp.array([1, 2]), xp.array([3, 4]), xp.array([5, 6], F16)]
    opt = oc.AdamW({"a": leaves[0], "b": leaves[1:]}, max_grad_norm=1.0)
    g = xp.array([1, 1])
    opt.step({"a": g, "b": [g, g]})
    weights, state = [host(p) for p in leaves], opt.state_dict()
    yield opt, g, leaves
    assert_same_bits(leaves, weights)
    assert_same_bits(opt.state_dict(), state)


@pytest.mark.parametrize(("make", "error", "text"), BAD_STEPS)
def test_mismatched_trees(xp, setup, make, error, text):
    opt, g, _ = setup
    with raises(error, text):
        opt.step(make(xp, g))


@pytest.mark.parametrize(("make", "error", "text"), BAD_LAST_GRADS)
def test_a_bad_last_gradient(xp, setup, make, error, text):
    opt, g, _ = setup
    with raises(error, f"AdamW: grads['b'][1] {text}"):
        opt.step({"a": g, "b": [g, make(xp)]})


@pytest.mark.parametrize(("keywords", "error", "text"), BAD_KEYWORDS)
def test_bad_keywords(setup, keywords, error, text):
    opt, g, _ = setup
    with raises(error, text):
        opt.step({"a": g, "b": [g, g]}, **keywords)


def test_a_gradient_that_the_step_would_write_to(setup):
    opt, g, leaves = setup
    with raises(ValueError, "grads['b'][0] must not share memory with params['a']"):
        opt.step({"a": g, "b": [leaves[0], g]})


def test_parameters_that_share_memory(xp):
    a = xp.array([1, 2, 3, 4])
    for pair in ([a, a], [a[:3], a[2:]]):
        with raises(ValueError, "params[1] must not share memory with params[0]"):
            oc.SGD(pair)


def test_parameters_that_cannot_be_written(xp):
    with raises(ValueError, "params[0] cannot be written to: it is broadcast"):
        oc.SGD([xp.array(np.broadcast_to(np.ones(1, F32), (3,)))])
    for dtype in ("int64", "uint8", "bool", "complex64"):
        with raises(
            TypeError, f"params must be float64, float32, float16 or bfloat16, got {dtype}"
        ):
            oc.SGD(xp.array([1], np.dtype(dtype)))


def test_a_parameter_that_changes_after_construction():
    p = np.ones(4, F32)
    opt = oc.Adam([p])
    p.flags.writeable = False
    with raises(ValueError, "params[0] cannot be written to: it is read-only"):
        opt.step([np.ones(4, F32)])
    with raises(ValueError, "read-only"):
        oc.Adam([p])
    p.flags.writeable = True
    p.resize((2, 2), refcheck=False)
    with raises(ValueError, "params[0].exp_avg must have shape (2, 2), got (4,)"):
        opt.step([np.ones((2, 2), F32)])
    assert np.all(p == 1)


@pytest.mark.parametrize("params", [[], {}, [[]], oc.Group([])])
def test_no_parameters(params):
    with raises(ValueError, "params must hold at least one array"):
        oc.SGD(params)


def test_a_tree_that_contains_itself():
    tree = [np.ones(1)]
    tree.append(tree)
    for call in (oc.SGD, oc.global_norm):
        with raises(ValueError, "contains itself"):
            call(tree)


@pytest.mark.parametrize(
    ("rule", "options", "error"),
    [
        ("Adam", {"lr": np.inf}, ValueError),
        ("Adam", {"lr": np.nan}, ValueError),
        ("Adam", {"lr": None}, TypeError),
        ("Adam", {"lr": True}, TypeError),
        ("Adam", {"lr": 1j}, TypeError),
        ("Adam", {"lr": np.array(1j)}, TypeError),
        ("Adam", {"eps": -1e-8}, ValueError),
        ("Adam", {"betas": 0.9}, TypeError),
        ("Adam", {"betas": (0.9, 0.9, 0.9)}, ValueError),
        ("Adam", {"betas": (-0.1, 0.9)}, ValueError),
        ("Adam", {"amsgrad": "no"}, TypeError),
        ("AdamW", {"weight_decay": -1}, ValueError),
        ("AdamW", {"max_grad_norm": -1}, ValueError),
        ("AdamW", {"max_grad_norm": np.nan}, ValueError),
        ("AdamW", {"skip_nonfinite": None}, TypeError),
        ("SGD", {"nesterov": True}, ValueError),
        ("SGD", {"momentum": -0.1}, ValueError),
        ("SGD", {"dampening": 2}, ValueError),
        ("LAMB", {"max_trust_ratio": 0}, ValueError),
        ("LAMB", {"eps": None}, TypeError),
        ("LAMB", {"adapt": "sometimes"}, ValueError),
        ("LAMB", {"adapt": True}, TypeError),
        ("LARS", {"trust_coefficient": 0}, ValueError),
        ("LARS", {"variant": "apex"}, ValueError),
        ("LARS", {"trust_clip": True, "variant": "optax"}, ValueError),
        ("LARS", {"nesterov": True, "momentum": 0}, ValueError),
    ],
)
def test_bad_hyperparameters(rule, options, error):
    with pytest.raises(error, match=next(iter(options))):
        getattr(oc, rule)(np.ones(1), **options)
