"""State and gradients on the host give the same bits as on the GPU."""

import copy
import io
import os
import pickle

import numpy as np
import pytest
import torch
from torch.distributed.checkpoint import state_dict as states
from torch.testing import assert_close

import optimcore as oc
import optimcore.torch as ot
from language_model import EXACT, RULES, assert_same_run, make, train
from libraries import CUPY, NUMPY, TORCH_CUDA, host, needs_gpu
from torch_models import same, through_a_file

INT8 = {"dtype": torch.bfloat16, "weight_update": "stochastic", "state_dtype": "int8"}
#: Its embedding goes through the staging buffers, and the rest is read in place.
LARGE = {"width": 72, "words": 4001}


def large_state(opt):
    adafactors = ("variance", "exp_avg_sq") if "Adafactor" in type(opt).__name__ else ()
    return [
        value
        for param, state in opt.state.items()
        for key, value in state.items()
        if torch.is_tensor(value) and value.shape == param.shape and key not in adafactors
    ]


@pytest.mark.parametrize("offload", ["state", "all"])
@pytest.mark.parametrize("options", [{"dtype": torch.bfloat16}, INT8], ids=["master", "int8"])
@pytest.mark.parametrize("rule", sorted(RULES))
def test_every_rule_gives_the_same_bits_and_clips_exactly(device, rule, options, offload):
    shape = LARGE if device == "cuda" else None
    common = options | {"max_grad_norm": 0.5, "shape": shape}
    expected, run = make(rule, device, **common), make(rule, device, offload=offload, **common)
    assert_close(train(*run, range(3), passes=2), train(*expected, range(3), passes=2), **EXACT)
    assert_same_run(run, expected)
    assert all(x.is_cpu and (device == "cpu" or x.is_pinned()) for x in large_state(run[1]))


@needs_gpu
@pytest.mark.parametrize("offload", ["state", "all"])
@pytest.mark.parametrize("rule", sorted(RULES.keys() - {"Prodigy"}))
def test_together_with_stepping_in_backward(rule, offload):
    expected, run = (make(rule, "cuda", shape=LARGE, offload=o, **INT8) for o in (None, offload))
    train(*expected, range(3), passes=2)
    with run[1].step_in_backward():
        train(*run, range(3), passes=2)
    assert_same_run(run, expected)


@needs_gpu
@pytest.mark.parametrize("state_dtype", ["float32", "bfloat16", "int8"])
@pytest.mark.parametrize(
    ("dtype", "weight_update"),
    [(torch.float64, "master"), (torch.float16, "master"), (torch.bfloat16, "stochastic")],
)
def test_tensors_of_many_pieces_and_of_every_layout(dtype, weight_update, state_dtype):
    def run(offload):
        torch.manual_seed(0)
        shapes = [2**24 + 2**20, 2**23 + 77, (700, 800), (600, 1000), 5, 0]
        params = [torch.randn(shape, dtype=dtype, device="cuda") for shape in shapes]
        params[2:4] = params[2].T, params[3][:, ::2]
        storage = {"weight_update": weight_update, "state_dtype": state_dtype, "ema_decay": 0.5}
        opt = ot.NAdam(params, 0.1, offload=offload, skip_nonfinite=True, **storage)
        for param in params:
            param.requires_grad_()
        for scale in (1, torch.nan, 2):
            sum((param * torch.randn_like(param)).sum() * scale for param in params).backward()
            opt.step()
            # No wait comes between the step and this read on the host.
            averages = [average.clone() for average in opt.ema]
            opt.zero_grad()
        return params, averages, opt.state_dict()["state"], opt.last_step.grad_norm

    expected = run(None)
    for offload in ("state", "all"):
        assert_close(run(offload), expected, **EXACT)


def test_checkpoints_move_between_the_two_and_do_not_carry_the_option(device):
    expected = make("AdamW", device, shape=LARGE, ema_decay=0.9, **INT8)
    train(*expected, range(4))
    saved = None
    for step, offload in enumerate(["state", None, "all", "state"]):
        model, opt = make("AdamW", device, shape=LARGE, ema_decay=0.9, offload=offload, **INT8)
        if saved:
            model.load_state_dict(saved[0])
            opt.load_state_dict(saved[1])
        assert [group.get("offload") for group in opt.param_groups] == [offload] * 2
        assert all(x.is_cuda == (device == "cuda" and not offload) for x in large_state(opt))
        train(model, opt, [step])
        saved = through_a_file([model.state_dict(), opt.state_dict()])
        assert all("offload" not in group for group in saved[1]["param_groups"])
    assert_same_run((model, opt), expected)
    with opt.swap_ema(), expected[1].swap_ema():
        same(model, expected[0])
    assert_same_run((model, opt), expected)


def test_by_group_in_copies_and_switched_in_mid_run(device):
    expected, run = (make("AdamW", device, shape=LARGE, max_grad_norm=0.5) for _ in range(2))
    groups = [
        group | {"offload": o} for group, o in zip(run[1].param_groups, ["all", None], strict=True)
    ]
    run = run[0], ot.AdamW(groups)
    train(*expected, range(5))
    train(*run, [0])
    run = copy.deepcopy(run)
    train(*run, [1])
    places = [run[1].state[g["params"][0]]["exp_avg"].device.type for g in run[1].param_groups]
    assert places == ["cpu", device]
    for state in run[1].state.values():  # Memory that is not pinned is replaced.
        state["exp_avg"] = state["exp_avg"].clone().clone()
    train(*run, [2])
    for step, offload in ((3, "state"), (4, None)):
        for group in run[1].param_groups:
            group["offload"] = offload
        train(*run, [step])
    assert_same_run(run, expected)
    assert all(x.device.type == device for x in large_state(run[1]))


def test_a_flattened_distributed_checkpoint_loads():
    (model, opt), resumed = make(offload="state"), make(offload="state")
    train(model, opt, [0])
    options = states.StateDictOptions(flatten_optimizer_state_dict=True)
    saved = states.get_optimizer_state_dict(model, opt, options=options)
    states.set_optimizer_state_dict(*resumed, saved, options=options)
    assert_close(resumed[1].state_dict()["state"], opt.state_dict()["state"])


@pytest.mark.parametrize(
    "xp",
    [NUMPY, *(pytest.param(x, marks=needs_gpu) for x in (TORCH_CUDA, CUPY))],
    ids=lambda x: x.name,
)
def test_the_plain_classes(xp):
    rng = np.random.default_rng(0)
    values = [rng.normal(size=shape).astype("float32") for shape in [(700, 900), 33, (5, 4)]]

    def start(offload):
        first, second, third = params = xp.arrays(values)
        tree = [first, second, oc.Group(third, offload=None)]
        return params, oc.AdamW(tree, state_dtype="int8", ema_decay=0.5, offload=offload)

    def outcome(params, opt):
        for _ in range(2):
            opt.step(xp.arrays(values))
        return [*map(host, opt.ema), *map(host, params), *opt.state_dict().values()]

    expected, run = start(None), start("state")
    np.testing.assert_equal(outcome(*run), outcome(*expected))
    assert all(np.from_dlpack(average).size for average in run[1].ema[:2])  # They are on the host.
    for _, opt in (run, expected):
        opt.reset()
    np.testing.assert_equal(outcome(*run), outcome(*expected))
    run[1].load_state_dict(expected[1].state_dict())
    np.testing.assert_equal(outcome(*run), outcome(*expected))
    assert pickle.loads(pickle.dumps(run[1])).offload == "state"
    with pytest.raises(ValueError, match="offload cannot change"):
        run[1].offload = None
    with pytest.raises(ValueError, match=r"needs optimcore\.torch"):
        oc.SGD(xp.arrays(values), offload="all")
    with pytest.raises(ValueError, match="offload must be"):
        oc.SGD(xp.arrays(values), offload="cpu")


def test_a_grad_scaler_is_refused_with_gradients_on_the_host(device):
    model, opt = make(device=device, offload="all")
    scaler = torch.amp.GradScaler(device)
    scaler.scale(model(0)).backward()
    with pytest.raises(RuntimeError, match="offload='all' frees gradients before a GradScaler"):
        scaler.step(opt)


@needs_gpu
def test_gradients_on_the_host_survive_a_step_that_is_refused():
    expected, (model, opt) = make(device="cuda"), make(device="cuda", offload="all")
    train(*expected, [1])
    model(1).backward()
    opt.param_groups[0]["lr"] = -1
    with pytest.raises(ValueError, match="lr"):
        opt.step()
    opt.param_groups[0]["lr"] = 1e-3
    opt.step()
    assert_same_run((model, opt), expected)


@needs_gpu
def test_the_gpu_never_holds_the_state_and_another_stream_sees_all_of_a_step():
    params = [torch.zeros(2**23, device="cuda") for _ in range(12)]
    for param in params:
        param.grad = torch.ones_like(param)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    opt, file = ot.SGD(params, 1.0, 0.5, offload="state"), io.BytesIO()
    opt.step()
    saved = opt.state_dict()
    opt.step()
    assert saved["state"][11]["momentum_buffer"][-1] == 1.5
    with torch.cuda.stream(torch.cuda.Stream()):
        assert params[-1][-1] == -2.5
    torch.save(saved, file)
    file.seek(0)
    opt.load_state_dict(torch.load(file))
    assert torch.cuda.max_memory_allocated() - before < 70 * 2**20


@needs_gpu
def test_running_out_of_pinned_memory_changes_nothing(monkeypatch):
    def too_much(shape, strides, dtype, gpu):
        return (
            zeros((2**42,), (1,), dtype, gpu)
            if tuple(shape) == (50, 24)
            else zeros(shape, strides, dtype, gpu)
        )

    zeros = ot.pinned.zeros
    expected, (model, opt) = make(device="cuda"), make(device="cuda", offload="state")
    train(*expected, [0])
    model(0).backward()
    with monkeypatch.context() as patch:
        patch.setattr(ot.pinned, "zeros", too_much)
        with pytest.raises(MemoryError, match="out of pinned host memory"):
            opt.step()
    assert not opt.state
    opt.step()
    assert_same_run((model, opt), expected)


@needs_gpu
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_does_not_part_the_host_from_the_gpu():
    expected, run = (make(device="cuda", shape=LARGE, offload=o) for o in (None, "all"))
    train(*expected, range(2))
    train(*run, [0])
    if (child := os.fork()) == 0:
        os._exit(0)
    for value in large_state(run[1]):
        value.mul_(1)
    os.waitpid(child, 0)
    train(*run, [1])
    assert_same_run(run, expected)
