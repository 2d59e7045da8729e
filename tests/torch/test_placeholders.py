"""What other code meets in `.grad` once `step_in_backward` or `offload="all"` has taken it."""

import copy
import warnings

import opacus
import pytest
import torch
from torch import nn
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

import optimcore as oc
import optimcore.torch as ot
from language_model import assert_same_run, make, train
from libraries import needs_gpu
from torch_models import network, same, through_a_file


@pytest.fixture(
    params=[
        ("in backward", "cpu"),
        pytest.param(("in backward", "cuda"), marks=needs_gpu),
        pytest.param(("all", "cuda"), marks=needs_gpu),
    ],
    ids=" ".join,
)
def taken(request):
    """A weight of 0 whose gradient of 100 has been taken by SGD at a rate of 1, with that SGD."""
    mode, device = request.param
    param = nn.Parameter(torch.zeros(2, 3, device=device))
    opt = ot.SGD([param], lr=1, offload="all" if mode == "all" else None)
    if mode == "in backward":
        opt.step_in_backward()
    (100 * param).sum().backward()
    return param, opt


def test_it_looks_like_the_gradient(taken):
    param, _ = taken
    grad = param.grad
    assert (grad.shape, grad.dtype, grad.device) == (param.shape, param.dtype, param.device)
    assert "its optimizer has taken" in repr(grad)


USES = {
    "clip_grad_norm_": lambda p: nn.utils.clip_grad_norm_(p, 1),
    "with foreach": lambda p: nn.utils.clip_grad_norm_(p, 1, foreach=False),
    "clip_grad_value_": lambda p: nn.utils.clip_grad_value_(p, 1),
    "our clip": lambda p: ot.clip_grad_norm_(p, 1),
    "our norm": lambda p: oc.global_norm([p.grad]),
    "a norm to log": lambda p: p.grad.data.norm(),
    "scaling": lambda p: p.grad.div_(p.detach()),
    "adding noise": lambda p: p.grad.add_(torch.ones_like(p)),
    "a copy": lambda p: p.grad.detach().cpu().clone(),
    "torch's optimizer": lambda p: torch.optim.SGD([p], lr=1).step(),
    "a plain optimizer": lambda p: oc.SGD(p.detach(), lr=1).step(p.grad),
}


@pytest.mark.parametrize("use", USES)
def test_any_use_of_it_is_refused_with_the_cure(taken, use):
    param, opt = taken
    with pytest.raises((RuntimeError, TypeError), match=r"max_grad_norm.*accumulating\(\)"):
        USES[use](param)
    opt.step()
    assert (param == -100).all()


@pytest.mark.parametrize("kind", [torch.amp.GradScaler, ShardedGradScaler])
def test_no_scaler_goes_on(taken, kind):
    param, opt = taken
    scaler = kind(param.device.type)
    scaler.scale(torch.ones((), device=param.device))
    for call in (scaler.unscale_, scaler.step):
        with pytest.raises(RuntimeError, match="GradScaler"):
            call(opt)


@pytest.mark.parametrize("replace", [torch.ones_like, lambda _: None], ids=["ones", "None"])
def test_a_gradient_that_is_put_in_its_place_is_used_or_refused(taken, replace):
    param, opt = taken
    param.grad = replace(param)
    if opt.param_groups[0].get("offload"):
        opt.step()
        assert (param == (0 if param.grad is None else -1)).all()
    else:
        with pytest.raises(RuntimeError, match=r"replaced or cleared.*1 of 1 parameters"):
            opt.step()
        assert (param == -100).all()


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("through", ["model", "optimizer"])
def test_a_batch_is_dropped_and_zeros_step_as_without_offloading(device, through, set_to_none):
    runs = [make(device=device, max_grad_norm=0.5, offload=offload) for offload in ("all", None)]
    for model, opt in runs:
        clear = (model if through == "model" else opt).zero_grad
        model(10).backward()
        clear(set_to_none)
        for step in range(4):  # One layer has no gradient in odd steps.
            model(step).backward()
            opt.step()
            clear(set_to_none)
    assert_same_run(*runs)


def test_gradients_on_the_host_outlive_a_step_and_are_scaled_as_others_do(device):
    runs = [make(device=device, offload=offload) for offload in ("all", None)]
    for model, opt in runs:
        for step in range(3):
            model(step).backward()
            model.embedding.weight.grad.div_(3)
            opt.step()
    assert_same_run(*runs)


def test_zeros_step_in_backward_as_they_do_afterwards(device):
    runs = [make(device=device) for _ in range(2)]
    runs[0][1].step_in_backward()
    for model, opt in runs:
        for step in range(4):
            model(step).backward()
            opt.step()
            opt.zero_grad(set_to_none=False)
    assert_same_run(*runs)


def test_zero_grad_cannot_drop_a_batch_that_backward_has_stepped_by(device):
    model, opt = make(device=device)
    with opt.step_in_backward():
        model(0).backward()
        with pytest.raises(RuntimeError, match=r"cannot take back.*15 of 15 parameters"):
            opt.zero_grad()
        train(model, opt, [1])


def private(model, opt):
    data = torch.utils.data.TensorDataset(torch.ones(8, 5))
    return opacus.PrivacyEngine().make_private(
        module=model,
        optimizer=opt,
        data_loader=torch.utils.data.DataLoader(data, 8),
        noise_multiplier=0.0,
        max_grad_norm=0.01,
        poisson_sampling=False,
    )[:2]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("before", [True, False], ids=["before Opacus", "after Opacus"])
def test_stepping_in_backward_under_opacus_is_refused_before_a_weight_moves(device, before):
    model = network(device, torch.float32)
    opt = ot.SGD(model.parameters(), lr=1)
    if before:
        opt.step_in_backward()
    wrapped, _ = private(model, opt)
    if not before:
        opt.step_in_backward()
    with pytest.raises(RuntimeError, match="before Opacus has clipped"):
        wrapped(torch.ones(8, 5, device=device)).sum().backward()
    same(model, network(device, torch.float32))


@pytest.mark.filterwarnings("ignore")
def test_offloading_under_opacus_steps_by_the_private_gradient(device):
    models = [network(device, torch.float32) for _ in range(2)]
    for model, cls, options in zip(
        models, (ot.SGD, torch.optim.SGD), ({"offload": "all"}, {}), strict=True
    ):
        wrapped, opt = private(model, cls(model.parameters(), lr=1, **options))
        for _ in range(2):
            wrapped(torch.ones(8, 5, device=device)).sum().backward()
            opt.step()
            opt.zero_grad()
    same(*models, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("new_in_backward", [False, True])
@pytest.mark.parametrize("offload", [None, "all"])
def test_a_newer_optimizer_takes_the_parameters_over(device, offload, new_in_backward):
    param = nn.Parameter(torch.zeros(1, device=device))
    old = ot.SGD([param], lr=100, offload=offload)
    if offload is None:
        old.step_in_backward()
    _scheduler = torch.optim.lr_scheduler.StepLR(old, 1)
    new = ot.SGD([param], lr=1)
    if new_in_backward:
        new.step_in_backward()
    param.sum().backward()
    new.step()
    assert param == -1


def test_a_hook_that_comes_after_ours_sees_no_gradient(device):
    model, opt = make(device=device)
    seen = []
    with opt.step_in_backward():
        for param in model.parameters():
            param.register_post_accumulate_grad_hook(lambda p: seen.append(type(p.grad).__name__))
        train(model, opt, [0])
    assert seen == ["Placeholder"] * 15


def test_overlapping_parameters_are_refused_whichever_buckets_they_fall_in(device):
    memory = torch.zeros(150, device=device)
    params = [nn.Parameter(memory[:100]), nn.Parameter(memory[50:])]
    opt = ot.SGD(params, lr=1)
    with opt.step_in_backward(), pytest.raises(ValueError, match="share memory"):
        (params[0].sum() + params[1].sum()).backward()
    assert not memory.any()


def test_a_step_after_an_error_in_an_accumulating_pass_is_silent(device):
    def fail(_):
        raise OverflowError

    expected, (model, opt) = make(device=device), make(device=device)
    train(*expected, [1])
    with opt.step_in_backward(), warnings.catch_warnings(action="error"):
        failure = model.blocks[0][1].weight.register_hook(fail)
        with pytest.raises(OverflowError), opt.accumulating():
            model(0).backward()
        failure.remove()
        model.zero_grad()
        train(model, opt, [1])
    assert_same_run((model, opt), expected)


def test_a_running_clip_under_compiled_autograd():
    runs = []
    for compiled in (False, True):
        model = network(dtype=torch.float32)
        opt = ot.SGD(model.parameters(), lr=0.1, max_grad_norm=0.1)
        with opt.step_in_backward("running"):
            for step in range(3):
                loss = model(torch.full((2, 5), step + 1.0)).square().sum()
                if compiled:
                    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
                        loss.backward()
                else:
                    loss.backward()
                opt.step()
                opt.zero_grad()
        assert any(opt.state_dict()["param_groups"][0]["clip_history"])
        runs.append(model)
    same(*runs, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("turned_on", [False, True])
def test_a_running_clip_resumes_from_a_full_state_dict(device, turned_on):
    full = states.StateDictOptions(full_state_dict=True)
    expected, resumed = (make(device=device, max_grad_norm=0.01) for _ in range(2))
    with expected[1].step_in_backward("running"):
        train(*expected, [0, 2])
        weights, saved = copy.deepcopy(states.get_state_dict(*expected, options=full))
        train(*expected, [4])
    if turned_on:
        resumed[1].step_in_backward("running")
    states.set_state_dict(
        *resumed, model_state_dict=weights, optim_state_dict=through_a_file(saved), options=full
    )
    if not turned_on:
        resumed[1].step_in_backward("running")
    train(*resumed, [4])
    same(resumed[0], expected[0])
