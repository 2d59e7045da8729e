"""The arithmetic of each rule."""

import inspect

import numpy as np
import pytest
import torch

import optimcore as oc
import optimcore.torch as ot
from libraries import BF16, DTYPES, F16, F32, F64, assert_close, host, random_arrays
from reference import CONFIGS, RULES, SCHEMAS, STATEFUL, config_id
from torch_models import SHARED_RULES
from twin import Twin

pytestmark = pytest.mark.every_isa

SHAPES = [(37, 5), (), (0, 3), (1000,), (3, 4, 8)]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("rule", "options"), CONFIGS, ids=config_id)
def test_matches_the_float64_reference(xp, rule, options, dtype):
    twin = Twin(xp, rule, options, random_arrays(0, SHAPES, dtype))
    for step in range(12):
        grads = random_arrays(step + 1, SHAPES, dtype, scale=0.02 if step % 3 else 1)
        if step % 4 == 0:
            grads[step // 4] = None
        twin.step(grads)
    twin.check()


@pytest.mark.usefixtures("float64_by_default")
@pytest.mark.parametrize(
    ("rule", "options"), [c for c in CONFIGS if c[0] in SHARED_RULES], ids=config_id
)
def test_matches_float64_torch_over_many_steps(backend, rule, options):
    start = random_arrays(0, SHAPES, F64)
    ours, theirs = backend.arrays(start), [torch.tensor(p) for p in start]
    opt = getattr(oc, rule)(ours, **options)
    own = {
        k: v
        for k, v in options.items()
        if k not in ("max_grad_norm", "skip_nonfinite", "ema_decay")
    }
    peer = getattr(torch.optim, rule)(theirs, foreach=False, **own)
    for step in range(200):
        grads = random_arrays(step + 1, SHAPES, F64)
        opt.step(backend.arrays(grads))
        total = np.sqrt(sum(np.sum(g**2) for g in grads))
        for p, g in zip(theirs, grads, strict=True):
            p.grad = torch.tensor(g * min(1, options.get("max_grad_norm", np.inf) / total))
        peer.step()
    saved = opt.state_dict()
    for i, p in enumerate(theirs):
        assert_close(ours[i], p.numpy(), 1e-10, floor=1e-12)
        for name, value in peer.state[p].items():
            assert_close(saved[f"params[{i}].{name}"], value.numpy(), 1e-10, floor=1e-12)


@pytest.mark.parametrize(("rule", "options"), STATEFUL, ids=config_id)
def test_every_dtype_pair_in_one_list(xp, rule, options):
    pairs = [(d, d) for d in DTYPES] + [(F32, F16), (F32, BF16), (F16, F32), (BF16, F32)]
    pairs = [(p, g, size) for p, g in pairs for size in (100, 131)]
    params = [random_arrays(i, [size], p)[0] for i, (p, _, size) in enumerate(pairs)]
    twin = Twin(xp, rule, options | {"max_grad_norm": 1.0}, params)
    for step in range(3):
        twin.step([random_arrays(step, [size], g)[0] for _, g, size in pairs], grad_scale=3.0)
    twin.check()


def test_adam_corrects_bias_once(xp):
    p = xp.array([1, 2, 3])
    oc.Adam(p, lr=0.01).step(xp.array([0.1, 0.2, 0.3]))
    assert_close(p, [0.99, 1.99, 2.99])


def test_adamw_decays_without_a_gradient(xp):
    p = xp.array(10)
    oc.AdamW(p, lr=0.01, weight_decay=0.1).step(xp.array(0))
    assert_close(p, 9.99)


@pytest.mark.parametrize(("rule", "options"), STATEFUL, ids=config_id)
def test_zero_lr_holds_still_and_a_negative_gradient_rises(xp, rule, options):
    p = xp.array([1.5, -2])
    opt = getattr(oc, rule)(p, **options | {"lr": 0})
    opt.step(xp.array([-1, -1]))
    assert host(p).tolist() == [1.5, -2]
    opt.lr = 0.5
    opt.step(xp.array([-1, -1]))
    assert np.all(host(p) > [1.5, -2])


def test_bias_correction_uses_each_parameters_own_count(xp):
    a, b = xp.array([0]), xp.array([0])
    opt = oc.Adam([a, b], lr=0.1)
    for step in range(10):
        opt.step([xp.array([1]), xp.array([1]) if step == 9 else None])
    assert_close(b, [-0.1])
    assert int(opt.step_count) == 10


def test_centred_rmsprop_stays_finite_under_a_constant_gradient(backend):
    p, g = backend.arrays(random_arrays(0, [100] * 2))
    opt = oc.RMSprop(p, centered=True)
    for _ in range(2000):
        opt.step(g)
    assert np.isfinite(host(p)).all()


def test_lion_does_not_hide_a_nan(xp):
    p = xp.array([1, 1])
    oc.Lion(p, lr=0.5).step(xp.array([np.nan, 2]))
    assert_close(p, [np.nan, 0.5])


def test_amsgrad_does_not_hide_a_nan(xp):
    opt = oc.Adam(xp.array([1] * 20), amsgrad=True)
    opt.step(xp.array([np.nan] + [1] * 19))
    assert np.isnan(opt.state_dict()["params.max_exp_avg_sq"]).tolist() == [True] + [False] * 19


REQUIRED = [("CAME", "lr"), ("StableAdamW", "lr")]
RULE_OPTIONS = [
    (rule, name)
    for rule in RULES
    for name in SCHEMAS[rule].defaults()
    if name not in ("weight_update", "state_dtype", "ema_decay", "offload")
    and name not in ("kahan_sum", "triton", "gradient_release")  # optimi's, only to be accepted.
    and (rule, name) not in REQUIRED
]


@pytest.mark.parametrize(("rule", "name"), RULE_OPTIONS)
def test_every_option_of_the_schema_matters_in_some_config(rule, name):
    def run(options):
        shapes = [(3,), (4, 4, 2, 3)]
        params = random_arrays(0, shapes, F64, scale=20)
        opt = getattr(oc, rule)(params, **options)
        for step, scale in enumerate([2, 0.01, 0.1] * 3):
            opt.step(random_arrays(step + 1, shapes, F64, scale))
        return np.concatenate(params, axis=None)

    def matters(options):
        without = {key: value for key, value in options.items() if key != name}
        without.pop("nesterov" if name == "momentum" else name, None)
        return np.abs(run(options) - run(without)).max() > 1e-9

    assert any(matters(options) for own, options in CONFIGS if own == rule and name in options)


@pytest.mark.parametrize("module", [oc, ot], ids=["plain", "ot"])
@pytest.mark.parametrize("rule", RULES)
def test_signatures_have_the_defaults_of_the_schema(module, rule):
    arguments = inspect.signature(getattr(module, rule)).parameters
    for name, default in SCHEMAS[rule].defaults().items():
        wanted = tuple(default) if isinstance(default, list) else default
        assert (rule, name) in REQUIRED or arguments[name].default == wanted, name
