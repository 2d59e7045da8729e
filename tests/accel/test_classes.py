"""Each covered class, through each of its options, with and without optimcore.accel."""

import pickle
import re

import pytest
import torch

import stock_optimizers as stock
from processes import python
from stock_optimizers import accelerated, assert_near, counts, form_of, params_of

pytestmark = pytest.mark.filterwarnings("ignore")

USUAL = [{"lr": 0.03}, {"weight_decay": 0.3}]
TORCH = [
    *USUAL,
    {"maximize": True},
    {"foreach": True},
    {"lr": torch.tensor(0.03), "foreach": False},
]
MOMENTS = [{"betas": (0.5, 0.8)}, {"eps": 0.1}]
DECOUPLED = [{"weight_decay": 0.3, "decoupled_weight_decay": True}]
ADAM = [*TORCH, *MOMENTS, {"amsgrad": True, "betas": (0.5, 0.5)}, {"fused": True}]
TIMM = [{"caution": True}, {"corrected_weight_decay": True, "weight_decay": 0.3}]
BITS = [*USUAL, {"min_8bit_size": 5000}]
#: Each class, the options that it always gets, and those to try one after the other.
TABLE = {
    "torch.optim.Adam": ({}, [*ADAM, *DECOUPLED, {"capturable": True}]),
    "torch.optim.AdamW": ({}, ADAM),
    "torch.optim.NAdam": (
        {},
        [*TORCH, *MOMENTS, *DECOUPLED, {"momentum_decay": 0.5}, {"capturable": True}],
    ),
    "torch.optim.RAdam": ({"betas": (0.9, 0.99)}, [*TORCH, *MOMENTS, *DECOUPLED]),
    "torch.optim.SGD": (
        {"lr": 0.01, "momentum": 0.9},
        [*TORCH, {"momentum": 0}, {"dampening": 0.5}, {"nesterov": True}, {"fused": True}],
    ),
    "torch.optim.RMSprop": (
        {},
        [*TORCH, {"alpha": 0.5}, {"eps": 0.1}, {"momentum": 0.9}, {"centered": True}],
    ),
    "torch.optim.Adagrad": (
        {},
        [*TORCH, {"lr_decay": 0.5}, {"eps": 0.1}, {"initial_accumulator_value": 2.0}],
    ),
    "torch.optim.Adafactor": ({}, [*TORCH, {"beta2_decay": -0.3}, {"eps": (0.5, 2.0)}, {"d": 1.2}]),
    "torch.optim.Muon": (
        {"lr": 0.01},
        [
            *USUAL,
            *({"momentum": 0.5}, {"nesterov": False}, {"ns_steps": 2}, {"eps": 1e3}),
            *({"ns_coefficients": (1.5, -0.5, 0.0)}, {"adjust_lr_fn": "match_rms_adamw"}),
        ],
    ),
    "transformers.Adafactor": (
        {"lr": 0.01, "relative_step": False},
        [
            *USUAL,
            *({"lr": None, "relative_step": True, "warmup_init": on} for on in (False, True)),
            *({"scale_parameter": False}, {"beta1": 0.9}, {"eps": (0.1, 2.0)}),
            *({"clip_threshold": 0.5}, {"decay_rate": -0.3}),
        ],
    ),
    "prodigyopt.Prodigy": (
        {"d0": 1e-2},
        [
            *MOMENTS,
            *({"lr": 0.5}, {"betas": (0.0, 0.9)}, {"beta3": 0.5}, {"slice_p": 3}, {"d_coef": 2.0}),
            *({"weight_decay": 0.3, "decouple": on} for on in (False, True)),
            *({"use_bias_correction": True}, {"safeguard_warmup": True}, {"growth_rate": 1.1}),
        ],
    ),
    "schedulefree.AdamWScheduleFree": (
        {},
        [
            *USUAL,
            *MOMENTS,
            {"warmup_steps": 4},
            {"r": 1.0},
            {"foreach": False},
            {"warmup_steps": 9, "weight_lr_power": 1.0},
        ],
    ),
    "timm.optim.Lamb": (
        {},
        [
            *(*USUAL, *MOMENTS, {"max_grad_norm": None}, {"trust_clip": True}),
            *({"weight_decay": 0, "always_adapt": on} for on in (False, True)),
        ],
    ),
    "timm.optim.Lars": (
        {"weight_decay": 0.1, "momentum": 0.9, "trust_coeff": 0.01},
        [
            *(*USUAL, {"momentum": 0}, {"nesterov": True}, {"eps": 0.5}),
            {"trust_clip": True, "lr": 0.02},
            *({"weight_decay": 0, "always_adapt": on, "lr": 0.1} for on in (False, True)),
        ],
    ),
    "timm.optim.Lion": ({"lr": 0.01}, [*USUAL, MOMENTS[0], {"maximize": True}]),
    "timm.optim.AdamWLegacy": (
        {},
        [
            *USUAL,
            *MOMENTS,
            *TIMM,
            {"amsgrad": True},
            {"maximize": True},
            {"clipping_threshold": 0.5},
        ],
    ),
    "timm.optim.Adopt": (
        {"decoupled": True},
        [*USUAL, *MOMENTS, *TIMM, {"clip_exp": None}, {"decoupled": False, "weight_decay": 0.3}],
    ),
    "timm.optim.Adan": (
        {},
        [
            *USUAL,
            TIMM[0],
            {"betas": (0.5, 0.6, 0.7)},
            {"eps": 0.1},
            {"weight_decay": 0.3, "no_prox": True},
        ],
    ),
    "timm.optim.AdaBelief": (
        {"betas": (0.9, 0.99)},
        [
            *(*USUAL, *MOMENTS, {"rectify": False, "amsgrad": True}, {"degenerated_to_sgd": False}),
            *(
                {"weight_decay": 0.01, key: key == "fixed_decay"}
                for key in ("fixed_decay", "decoupled_decay")
            ),
        ],
    ),
    "torch.optim.Adamax": ({}, [*TORCH, *MOMENTS]),
    "torch.optim.Adadelta": ({}, [*TORCH, {"rho": 0.5}, {"eps": 0.1}]),
    "came_pytorch.CAME": (
        {"lr": 1e-4},
        [*USUAL, {"betas": (0.5, 0.7, 0.8)}, {"eps": (0.1, 0.01)}, {"clip_threshold": 2.0}],
    ),
    "optimi.StableAdamW": (
        {"lr": 0.01},
        [*USUAL, *MOMENTS, {"triton": False}, {"decouple_lr": True, "max_lr": 0.1}],
    ),
    **{
        f"bitsandbytes.optim.{name}{bits}bit": row
        for bits in (8, 32)
        for name, row in {
            "Adam": ({}, [*BITS, *MOMENTS]),
            "AdamW": ({}, [*BITS, *MOMENTS]),
            "PagedAdamW": ({}, []),
            "Lion": ({"lr": 0.01}, [*BITS, MOMENTS[0]]),
            "SGD": ({"lr": 0.01, "momentum": 0.9}, [*BITS, {"momentum": 0.5}]),
            "RMSprop": ({}, [*BITS, {"alpha": 0.5}, {"eps": 0.1}]),
            "Adagrad": ({}, [*BITS, {"eps": 0.1}]),
            "AdEMAMix": (
                {},
                [*BITS, {"betas": (0.5, 0.8, 0.9)}, {"alpha": 1.0}, {"t_alpha": 4}, {"t_beta3": 4}],
            ),
        }.items()
    },
    "bitsandbytes.optim.AdamW": ({}, [{"optim_bits": 8}]),
}
CASES = [
    pytest.param(path, usual | changes, id=f"{path}-{changes}")
    for path, (usual, tried) in TABLE.items()
    for changes in ({}, *tried)
]
#: These make their state inside the first step, which is then the stock's.
MAKE_STATE_INLINE = ("transformers", "prodigyopt", "schedulefree", "timm", "SGD", "came", "optimi")
NOT_IN_BITS = [path for path in TABLE if "bitsandbytes" not in path]
STEPS = 7


def pair_of(path, options, device, monkeypatch, dtype=torch.float32):
    shapes = stock.SHAPES
    if path.endswith("Muon"):
        shapes = [(64, 80), (67, 63), (8, 24)]
    elif path.endswith("AdEMAMix8bit"):
        shapes = [shapes[0], *shapes[2:]]
    if device == "cpu" and options.get("capturable"):
        pytest.skip("there is no GPU to capture on")
    cls = stock.class_at(path, monkeypatch)
    return [stock.build(cls, stock.weights(shapes, device, dtype), **options) for _ in range(2)]


def assert_same_step(ours, theirs, before, tolerance):
    assert form_of(ours.state_dict()) == form_of(theirs.state_dict())
    for found, expected, old in zip(params_of(ours), params_of(theirs), before, strict=True):
        rounding = 3 * torch.finfo(old.dtype).eps * float(expected.detach().abs().max())
        assert_near(found.double() - old, expected.double() - old, tolerance, rounding)
        for key, value in theirs.state.get(expected, {}).items():
            own = ours.state[found][key]
            if getattr(value, "dtype", None) == torch.uint8:
                # Its CPU code rounds to steps of 3e-5 first, and the least levels are finer.
                levels = theirs.state[expected][key.replace("state", "qmap")]
                apart = (levels[own.int()] - levels[value.int()]).abs() > 1e-4 * own.is_cpu
                assert ((own.int() - value.int()).abs() * apart).max() <= 1
            elif value is None:
                assert own is None
            elif key != "RMS" or theirs.defaults.get("scale_parameter", True):
                assert_near(own, value, max(2e-5, 4 * torch.finfo(old.dtype).eps), 1e-7)
    for found, expected in zip(ours.param_groups, theirs.param_groups, strict=True):
        for key in expected.keys() - theirs.defaults.keys() - {"params"} | {"d", "k", "lr_max"}:
            assert_near(found.get(key, 0), expected.get(key, 0), max(tolerance, 1e-4))


@pytest.mark.parametrize(("path", "options"), CASES)
def test_a_run_can_switch_at_any_step(path, options, device, monkeypatch):
    """Ours takes each step from the stock's checkpoint, and the stock the next from ours."""
    if device == "cuda" and path.endswith(("RMSprop8bit", "Adagrad8bit")):
        options = options | {"weight_decay": 0}  # test_fallbacks.py has the rest.
    ours, theirs = pair_of(path, options, device, monkeypatch)
    for step in range(STEPS):
        before = [param.detach().clone() for param in params_of(theirs)]
        stock.train(theirs, [step])
        with accelerated():
            stock.train(ours, [step])
        is_inline = any(part in path for part in MAKE_STATE_INLINE)
        assert counts() == (1, 0) or (step == 0 and is_inline and counts() == (0, 1))
        assert_same_step(ours, theirs, before, 0.15 if path.endswith("Muon") else 1e-4)
        stock.copy_run(*((ours, theirs) if step % 2 else (theirs, ours)))


@pytest.mark.parametrize(
    ("path", "dtype"),
    [(path, torch.bfloat16) for path in TABLE] + [(path, torch.float64) for path in NOT_IN_BITS],
    ids=str,
)
def test_other_dtypes(path, dtype, device, monkeypatch):
    ours, theirs = pair_of(path, TABLE[path][0], device, monkeypatch, dtype)
    if device == "cuda" and re.search(r"(SGD|RMSprop|Adagrad)\d+bit", path):
        with accelerated(strict=False), pytest.raises(ValueError, match="not supported"):
            stock.train(ours, [0])  # As without us.
        return
    stock.train(theirs, range(2))
    stock.copy_run(theirs, ours)
    before = [param.detach().clone() for param in params_of(theirs)]
    stock.train(theirs, [2])
    with accelerated(strict=False):
        stock.train(ours, [2])
    # These have bfloat16 statistics, CAME since it was loaded, or else Kahan summation.
    is_left = dtype == torch.bfloat16 and path.endswith(("optim.Adafactor", "CAME", "StableAdamW"))
    assert counts() == ((0, 1) if is_left else (1, 0))
    tolerance = 0.15 if path.endswith("Muon") else 0.03 if dtype == torch.bfloat16 else 1e-6
    if path.startswith("optimi") and device == "cuda":  # Its Triton kernels compute in float32.
        tolerance = max(tolerance, 1e-4)
    assert_same_step(ours, theirs, before, tolerance)


@pytest.mark.parametrize("path", NOT_IN_BITS)
def test_a_long_run_with_a_schedule_hooks_and_missing_gradients(path, device, monkeypatch):
    def run(opt):
        calls = []
        opt.register_step_pre_hook(lambda *_: calls.append("before"))
        opt.register_step_post_hook(lambda *_: calls.append("after"))
        schedule = torch.optim.lr_scheduler.LambdaLR(opt, lambda step: min(step / 3, 1))
        for step in range(12):

            def closure(step=step):
                stock.give_gradients(opt, step)
                if step in (0, 1, 5):
                    params_of(opt)[1].grad = None
                calls.append(torch.is_grad_enabled())
                return step

            assert opt.step(closure) == step
            schedule.step()
        return calls

    ours, theirs = pair_of(path, TABLE[path][0], device, monkeypatch)
    before = [param.detach().clone() for param in params_of(theirs)]
    expected = run(theirs)
    with accelerated():
        assert run(ours) == expected
    assert counts()[0] >= 9
    assert_same_step(ours, theirs, before, 0.15 if path.endswith("Muon") else 1e-3)


@pytest.mark.parametrize(
    "path", ["torch.optim.AdamW", "bitsandbytes.optim.AdamW8bit", "torch.optim.SGD"]
)
def test_bfloat16_weights_do_not_stall_and_copies_round_alike(path, device):
    params = [torch.ones(8192, dtype=torch.bfloat16, device=device) for _ in range(2)]
    opt = stock.class_at(path)(params, lr=1e-3, weight_decay=0)
    with accelerated():
        for _ in range(100):
            for param in params:
                param.grad = torch.ones_like(param)
            opt.step()
    assert float(params[0].float().mean()) == pytest.approx(0.9, abs=0.002)
    assert torch.equal(*params)


@pytest.mark.parametrize("name", ["AdamW", "SGD"])
def test_a_fused_step_under_a_grad_scaler(name, device):
    def run():
        opt = stock.build(getattr(torch.optim, name), stock.weights(device=device), fused=True)
        scaler, left = torch.amp.GradScaler(device, 4.0), []
        for step in range(4):
            stock.give_gradients(opt, step)
            scaler.scale(torch.ones((), device=device))
            params_of(opt)[2].grad[0] = torch.inf if step == 1 else 1
            scaler.step(opt)
            scaler.update()
            left.append([param.grad.clone() for param in params_of(opt)])
        return params_of(opt), opt.state_dict()["state"], left, scaler.get_scale()

    expected = run()
    with accelerated():
        torch.testing.assert_close(run(), expected)
    assert counts() == (4, 0)


def test_the_object_stays_the_stock_one():
    step = torch.optim.Adam.step
    with accelerated():
        opt = stock.build(torch.optim.AdamW, stock.weights())
        stock.train(opt, range(2))
        opt.state[params_of(opt)[0]]["step"].fill_(100)
        opt.state[params_of(opt)[1]]["exp_avg"] = torch.zeros(stock.SHAPES[1])
        again = pickle.loads(saved := pickle.dumps(opt))
        stock.train(opt, [2])
    assert b"optimcore" not in saved
    assert (type(opt), torch.optim.Adam.step) == (torch.optim.AdamW, step)
    before = [param.detach().clone() for param in params_of(again)]
    stock.train(again, [2])
    assert counts() == (3, 0)
    assert_same_step(opt, again, before, 1e-4)


@pytest.mark.parametrize(
    "path", ["torch.optim.AdamW", "prodigyopt.Prodigy", "bitsandbytes.optim.AdamW8bit"]
)
def test_channels_last(path, device):
    options = {"d0": 0.01} if "Prodigy" in path else {}
    made = [stock.weights([(32, 16, 3, 3), (4, 3, 2, 2)], device) for _ in range(2)]
    for param in (*made[0], *made[1]):
        param.data = param.data.to(memory_format=torch.channels_last)
    ours, theirs = (stock.build(stock.class_at(path), params, **options) for params in made)
    for opt in (ours, theirs):
        stock.train(opt, [0])
    before = [param.detach().clone() for param in params_of(theirs)]
    stock.train(theirs, [1])
    with accelerated(strict=False):
        stock.train(ours, [1])
    # On the CPU bitsandbytes' state keeps that layout, though its blocks run along the rows.
    assert counts() == ((0, 1) if "8bit" in path and device == "cpu" else (1, 0))
    assert_same_step(ours, theirs, before, 1e-4)


def test_pytorchs_own_table(device):
    """In a process of its own, as torch's test helpers change global settings."""
    cases = ["tests/accel/torchs_table_cases.py", "-k", f"{device}-"]
    result = python("-m", "pytest", "-q", "-p", "no:cacheprovider", *cases)
    assert result.returncode == 0, result.stdout[-5000:]
