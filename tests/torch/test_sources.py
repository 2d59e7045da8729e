"""Adafactor, Prodigy, schedule-free AdamW and AdEMAMix beside the libraries that they follow."""

import copy
import inspect
import pickle

import bitsandbytes
import prodigyopt
import pytest
import schedulefree
import torch
import transformers
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.testing import assert_close

import optimcore as oc
import optimcore.torch as ot
import optimcore.transformers
from libraries import needs_gpu
from reference import config_id
from torch_models import through_a_file

PAIRS = {
    "Adafactor": (ot.Adafactor, torch.optim.Adafactor),
    "transformers": (optimcore.transformers.Adafactor, transformers.Adafactor),
    "Prodigy": (ot.Prodigy, prodigyopt.Prodigy),
    "schedule-free": (ot.AdamWScheduleFree, schedulefree.AdamWScheduleFree),
    "AdEMAMix": (ot.AdEMAMix, bitsandbytes.optim.AdEMAMix),
}
FIXED_RATE = {"lr": 0.01, "relative_step": False}
#: The optimizer's options, and those of its second group.
CASES = [
    ("Adafactor", {}, {"lr": 0.2, "weight_decay": 0.1}),
    ("Adafactor", {"beta2_decay": -0.4, "d": 1.3, "maximize": True}, {"eps": (0.3, 2.0)}),
    ("transformers", {}, {"weight_decay": 0.1, "beta1": 0.9}),
    ("transformers", {"warmup_init": True, "eps": (0.1, 2.0)}, {"scale_parameter": False}),
    ("transformers", FIXED_RATE | {"clip_threshold": 0.5}, {"decay_rate": -0.3, "lr": 0.1}),
    ("transformers", FIXED_RATE | {"scale_parameter": False}, {"weight_decay": 0.3}),
    ("Prodigy", {}, {"weight_decay": 0.1, "eps": 0.01}),
    ("Prodigy", {"betas": (0.0, 0.9), "d0": 1e-3, "d_coef": 0.5, "lr": 0.5}, {"slice_p": 11}),
    ("Prodigy", {"beta3": 0.9, "growth_rate": 1.1, "weight_decay": 0.01}, {"lr": 0.0}),
    ("Prodigy", {"use_bias_correction": True, "safeguard_warmup": True, "slice_p": 2}, {}),
    ("Prodigy", {"decouple": False, "weight_decay": 0.1}, {"safeguard_warmup": True}),
    ("Prodigy", {"d_coef": 2.0}, {"weight_decay": 0.1}),
    ("schedule-free", {}, {"lr": 0.1, "weight_decay": 0.1, "warmup_steps": 20.5}),
    ("schedule-free", {"betas": (0.7, 0.9), "eps": 0.01, "r": 1.0}, {"weight_lr_power": 0.0}),
    ("AdEMAMix", {}, {"lr": 0.01, "weight_decay": 0.1, "alpha": 2.0}),
    ("AdEMAMix", {"betas": (0.8, 0.9, 0.99), "t_alpha": 1e2, "t_beta3": 150}, {"eps": 0.01}),
]
ONE_EACH = [case for i, case in enumerate(CASES) if case[0] != CASES[i - 1][0]]
SHAPES = [(37, 21), (), (50,), (3, 18, 5), (4, 3, 3, 3), (5, 2, 1, 1)]
GROUP_STATE = ["d_max", "d_hat", "d_numerator", "d_denom", "k", "weight_sum", "lr_max"]


def each(cases):
    return pytest.mark.parametrize(("name", "options", "second"), cases, ids=config_id)


def dtype_for(name):
    """bitsandbytes computes in float32 whatever it is given."""
    return torch.float32 if name == "AdEMAMix" else torch.float64


def weights(dtype, device="cpu"):
    torch.manual_seed(0)
    params = [torch.randn(shape, dtype=torch.float64).to(device, dtype) for shape in SHAPES]
    params[2].zero_()
    return params


def start(cls, params, options, second):
    opt = cls([{"params": params[:3]}, {"params": params[3:], **second}], **options)
    getattr(opt, "train", lambda: None)()
    return opt


def set_gradients(params, step):
    """Of a noisy bowl. Each weight misses some steps, and the last also the first few."""
    torch.manual_seed(step)
    for i, param in enumerate(params):
        noise = torch.randn(param.shape, dtype=torch.float64).to(param)
        is_absent = step % 11 == i + 2 or (param is params[-1] and step < 5) or step == 50
        param.grad = None if is_absent else 0.1 * param + 1 + noise


def train(params, opt, steps):
    for step in steps:
        set_gradients(params, step)
        if step == 20 and opt.param_groups[0]["lr"] is not None:
            for group in opt.param_groups:
                group["lr"] *= 0.7
        opt.step()


def assert_alike(name, found, expected):
    is_exact = dtype_for(name) == torch.float64
    tolerances = {"rtol": 1e-8, "atol": 1e-14} if is_exact else {"rtol": 1e-4, "atol": 2e-5}
    assert_close(found, expected, check_device=False, check_dtype=False, **tolerances)


@pytest.mark.usefixtures("float64_by_default")
@each(CASES)
def test_hundreds_of_steps_follow_the_source(device, name, options, second):
    runs = []
    for cls, where in zip(PAIRS[name], (device, "cpu"), strict=True):
        params = weights(dtype_for(name), where)
        runs.append((params, start(cls, params, options, second)))
        train(*runs[-1], range(300))
    (params, opt), (expected, source) = runs
    assert_alike(name, params, expected)
    translated = opt._rule.translated(source.state_dict(), opt.param_groups)["state"]
    for i, param in enumerate(params):
        for key, value in opt.state[param].items():
            if key != "step" or name != "schedule-free":
                assert_alike(name, value, torch.as_tensor(translated[i][key]))
    for ours, theirs in zip(opt.param_groups, source.param_groups, strict=True):
        for key in theirs.keys() & {"d", "scheduled_lr", *GROUP_STATE}:
            assert float(ours[key]) == pytest.approx(theirs[key], 1e-8), key


@pytest.mark.usefixtures("float64_by_default")
@each(CASES)
def test_a_run_of_the_source_resumes(device, name, options, second):
    ours, theirs = PAIRS[name]
    expected = weights(dtype_for(name))
    source = start(theirs, expected, options, second)
    train(expected, source, range(8))
    getattr(source, "eval", lambda: None)()
    params = [param.to(device, copy=True) for param in expected]
    opt = start(ours, params, {}, {})
    opt.load_state_dict(through_a_file(source.state_dict()))
    for run in ((params, opt), (expected, source)):
        getattr(run[1], "train", lambda: None)()
        train(*run, range(8, 30))
    assert_alike(name, params, expected)


@pytest.mark.parametrize("name", PAIRS)
def test_it_takes_the_sources_arguments_and_defaults(name):
    ours, theirs = (inspect.signature(cls).parameters.values() for cls in PAIRS[name])
    wanted = [(a.name, a.default) for a in theirs if a.name not in ("foreach", "maximize")]
    assert [(a.name, a.default) for a in ours][: len(wanted)] == wanted


@pytest.mark.parametrize("form", ["state dict", "pickle", "copy"])
@each(ONE_EACH)
def test_its_own_run_resumes_bit_for_bit(device, name, options, second, form):
    expected = weights(torch.bfloat16, device)
    opt = start(PAIRS[name][0], expected, options, second)
    train(expected, opt, range(8))
    if form == "state dict":
        params = [param.clone() for param in expected]
        resumed = start(PAIRS[name][0], params, {}, {})
        resumed.load_state_dict(through_a_file(opt.state_dict()))
    else:
        duplicate = copy.deepcopy if form == "copy" else lambda x: pickle.loads(pickle.dumps(x))
        params, resumed = duplicate((expected, opt))
    train(params, resumed, range(8, 12)), train(expected, opt, range(8, 12))
    assert_close(params, expected, rtol=0, atol=0)
    assert resumed.state_dict()["param_groups"] == opt.state_dict()["param_groups"]


@each(ONE_EACH)
def test_a_skipped_step_changes_nothing(device, name, options, second):
    params = weights(torch.float32, device)
    opt = start(PAIRS[name][0], params, options | {"skip_nonfinite": True}, second)
    train(params, opt, range(9))
    before = copy.deepcopy((params, opt.state_dict()))
    params[0].grad[3, 3] = torch.inf
    opt.step()
    assert opt.last_step.skipped
    assert_close(
        (params, opt.state_dict()["state"]), (before[0], before[1]["state"]), rtol=0, atol=0
    )
    assert opt.state_dict()["param_groups"] == before[1]["param_groups"]


@each(ONE_EACH)
def test_another_rules_checkpoint_is_refused(name, options, second):
    params = weights(torch.float32)
    opt = start(PAIRS[name][0], params, options, second)
    for other in [torch.optim.AdamW, *(pair[1] for key, pair in PAIRS.items() if key != name)]:
        source = start(other, params, {}, {})
        train(params, source, range(2))
        with pytest.raises(ValueError, match=r"another optimizer|must|of bitsandbytes"):
            opt.load_state_dict(source.state_dict())
        assert not opt.state


@needs_gpu
@each(ONE_EACH)
def test_a_graph_replays_also_after_a_load(name, options, second):
    runs = [weights(torch.float32, "cuda") for _ in range(2)]
    captured, eager = (start(PAIRS[name][0], params, options, second) for params in runs)
    for params, opt in zip(runs, (captured, eager), strict=True):
        train(params, opt, [9])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured.step()
    for _ in range(3):
        eager.step()
    captured.load_state_dict(eager.state_dict())
    torch._foreach_copy_(*runs)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(5):
            graph.replay(), eager.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_close(*runs, rtol=0, atol=0)
    assert captured.state_dict()["param_groups"] == eager.state_dict()["param_groups"]


@needs_gpu
@each(ONE_EACH)
def test_a_model_may_move_and_span_devices(name, options, second):
    expected, params = weights(torch.float64), weights(torch.float64)
    peer, opt = (start(PAIRS[name][0], own, options, second) for own in (expected, params))
    for steps, moved in ((range(3), ()), (range(3, 6), params[1::2]), (range(6, 9), params)):
        for param in moved:
            param.grad, param.data = None, param.data.cuda()
        if name == "Prodigy" and len(moved) == 3:
            with pytest.raises(ValueError, match="needs all parameters on one device"):
                train(params, opt, steps)
            continue
        train(params, opt, steps), train(expected, peer, steps)
        for own in (opt, peer) if name == "schedule-free" else ():
            own.eval(), own.train()
    assert_close(params, expected, check_device=False)


def test_prodigys_estimate_is_a_tensor_beside_the_weights(device):
    params = weights(torch.float32, device)
    opt = ot.Prodigy(params[:3], d0=1e-4)
    d = opt.param_groups[0]["d"]
    assert (d.shape, d.device, d.item()) == ((), params[0].device, 1e-4)
    train(params, opt, range(9))
    opt.add_param_group({"params": params[3:]})
    train(params, opt, [9])
    assert opt.param_groups[1]["d"] == d > 1e-3
    opt.param_groups[0].update(d=5.0, d_max=5.0)
    train(params, opt, [10])
    assert opt.param_groups[1]["d"] >= 5


@pytest.mark.parametrize(("module", "group"), [(ot, dict), (oc, oc.Group)], ids=["ot", "plain"])
def test_prodigy_refuses_groups_that_differ_in_what_the_estimate_depends_on(module, group):
    a, b = torch.ones(1), torch.ones(1)
    groups = [{"params": a}, {"params": b, "d0": 1}] if group is dict else [a, group(b, d0=1)]
    with pytest.raises(ValueError, match="d0"):
        module.Prodigy(groups)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("Prodigy", "d", None),
        ("Prodigy", "d_max", -1.0),
        ("Prodigy", "k", torch.nan),
        ("Prodigy", "d_numerator", torch.nan),
        ("schedule-free", "lr_max", torch.nan),
        ("schedule-free", "weight_sum", None),
        ("schedule-free", "weight_sum", torch.nan),
        ("schedule-free", "z", None),
    ],
)
def test_damaged_group_state_is_refused_and_changes_nothing(name, key, value):
    params = weights(torch.float32)
    with torch.inference_mode(), torch.device("meta"):  # Neither may reach its state.
        opt = start(PAIRS[name][0], params, {}, {})
    train(params, opt, range(2))
    saved = copy.deepcopy(opt.state_dict())
    opt.load_state_dict(saved)
    holder = saved["state"][0] if key == "z" else saved["param_groups"][0]
    holder.pop(key) if value is None else holder.update({key: value})
    before = opt.state_dict()["param_groups"]
    with pytest.raises(ValueError, match=rf"\b{key}\b"):
        opt.load_state_dict(saved)
    assert opt.state_dict()["param_groups"] == before


def test_schedule_free_takes_weights_that_are_loaded_after_its_state_is_made(device):
    model = torch.nn.Linear(1, 1, bias=False, device=device)
    opt = ot.AdamWScheduleFree(model.parameters(), lr=0.5, betas=(0.9, 0))
    get_optimizer_state_dict(model, opt)
    model.weight.data.fill_(5)
    opt.eval()
    assert model.weight == 5
    opt.train()
    model.weight.grad = torch.ones_like(model.weight)
    opt.step()
    assert model.weight.item() == pytest.approx(4.5)


def test_schedule_free_evaluates_the_average_and_then_refuses_to_step(device):
    runs = []
    for cls in PAIRS["schedule-free"]:
        params = weights(torch.float64, device)
        opt = start(cls, params, {"lr": 0.1}, {"betas": (0.5, 0.9)})
        train(params, opt, range(4))
        with torch.inference_mode():
            opt.eval(), opt.eval()
        runs.append((params, opt))
    (params, opt), (expected, source) = runs
    with pytest.raises(RuntimeError, match="Call train"):
        opt.step()
    assert_close(params, expected, rtol=1e-12, atol=0)
    source.load_state_dict(through_a_file(opt.state_dict()))
    for run in runs:
        run[1].train()
        train(*run, range(4, 8))
    assert_close(params, expected)


@pytest.mark.parametrize("optim_bits", [8, 32])
def test_ademamix_resumes_an_8_bit_run(device, optim_bits):
    expected = [torch.zeros(80, 64, device=device), torch.zeros(9, device=device)]
    source = bitsandbytes.optim.AdEMAMix(expected, betas=(0.9, 0.999, 0.99), optim_bits=8)
    train(expected, source, range(5, 30))
    params = [param.clone() for param in expected]
    opt = ot.AdEMAMix(params, optim_bits=optim_bits)
    opt.load_state_dict(through_a_file(source.state_dict()))
    assert ["exp_avg_int8" in opt.state[p] for p in params] == [optim_bits == 8, False]
    start = params[0].clone()
    train(params, opt, range(30, 35)), train(expected, source, range(30, 35))
    assert (params[0] - expected[0]).norm() < 0.08 * (expected[0] - start).norm()


@pytest.mark.parametrize("state_dtype", ["bfloat16", "int8"])
def test_transformers_adafactor_compresses_its_momentum(device, state_dtype):
    options = FIXED_RATE | {"beta1": 0.9, "scale_parameter": False}
    runs = [weights(torch.float32, device) for _ in range(2)]
    for params, own in zip(runs, (state_dtype, None), strict=True):
        params[4] = params[4].contiguous(memory_format=torch.channels_last)
        train(params, PAIRS["transformers"][0](params, state_dtype=own, **options), range(10))
    assert_close(*runs, rtol=0, atol=0.01 if state_dtype == "int8" else 0.001)
    assert not torch.equal(runs[0][0], runs[1][0])


def test_transformers_schedule_reports_the_step_size():
    rates = []
    for cls in PAIRS["transformers"]:
        params = weights(torch.float64)
        opt = cls(params, warmup_init=True)
        schedule = transformers.optimization.AdafactorSchedule(opt)
        for step in range(2):
            train(params, opt, [step])
            schedule.step()
        rates.append(float(schedule.get_last_lr()[0]))
    assert rates[0] == pytest.approx(rates[1], 1e-9)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("Adafactor", {"state_dtype": "int8"}, "state_dtype has nothing to compress"),
        ("Adafactor", {"d": 0.5}, "d must be at least 1"),
        ("Adafactor", {"eps": 1e-3}, "eps must be a pair"),
        ("Adafactor", {"params": [torch.ones(2, dtype=torch.complex64)]}, "is complex"),
        ("transformers", {"state_dtype": "int8"}, "without beta1"),
        ("transformers", {"lr": 0.1}, "does not use lr"),
        ("transformers", {"relative_step": False}, "lr=None needs relative_step"),
        ("transformers", FIXED_RATE | {"warmup_init": True}, "warmup_init needs"),
        ("Prodigy", {"slice_p": 0}, "slice_p must be between"),
        ("Prodigy", {"params": [{"params": [torch.ones(1)], "d": "big"}]}, "d must be a number"),
        ("schedule-free", {"ema_decay": 0.9}, "ema_decay has no use"),
        ("schedule-free", {"betas": (0, 0.9)}, r"betas\[0\] must be above 0"),
        ("AdEMAMix", {"betas": (0.9, 0.99)}, "betas must be three numbers"),
        ("AdEMAMix", {"betas": (0, 0.9, 0.9), "t_beta3": 5}, "t_beta3 needs"),
        ("AdEMAMix", {"is_paged": True}, "is_paged must be False.*offload"),
        ("AdEMAMix", {"optim_bits": 16}, "optim_bits must be 8 or 32"),
        ("AdEMAMix", {"optim_bits": 8, "state_dtype": "bfloat16"}, "pass only one"),
    ],
    ids=str,
)
def test_what_has_no_meaning_is_refused_by_name(name, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        PAIRS[name][0](**{"params": [torch.ones(2)]} | options)
