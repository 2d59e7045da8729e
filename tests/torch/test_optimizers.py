"""optimcore.torch's optimizers and clipping, beside torch's own."""

import copy
import inspect

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from torch import nn
from torch.optim import lr_scheduler
from torch.optim import optimizer as hooks
from torch.testing import assert_close

import optimcore as oc
import optimcore.torch as ot
from libraries import needs_gpu
from reference import CONFIGS, config_id
from torch_models import SHARED_RULES, backward, near, network, same, through_a_file, train


@pytest.mark.parametrize(("rule", "options"), CONFIGS, ids=config_id)
def test_it_gives_the_bits_of_the_plain_interface(device, rule, options):
    a, b = network(device, torch.bfloat16), network(device, torch.bfloat16)
    ours, plain = (
        getattr(ot, rule)(a.parameters(), **options),
        getattr(oc, rule)(b.parameters(), **options),
    )
    for step in range(3):
        train(a, ours, [step])
        backward(b, step)
        assert_close(ours.last_step, plain.step([p.grad for p in b.parameters()]))
    same(a, b)
    assert_close(ours.ema, plain.ema)


@pytest.mark.parametrize("rule", SHARED_RULES)
def test_it_takes_all_of_torchs_arguments(rule):
    ours = inspect.signature(getattr(ot, rule)).parameters
    for name, theirs in inspect.signature(getattr(torch.optim, rule)).parameters.items():
        assert name == "foreach" or ours[name].default == theirs.default


SCHEDULES = [
    lambda o: lr_scheduler.OneCycleLR(o, 0.1, total_steps=20),
    lambda o: lr_scheduler.CyclicLR(o, 0.01, 0.1, 3),
    lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 4),
    lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o), lr_scheduler.StepLR(o, 2)], [4]
    ),
    lambda o: lr_scheduler.LambdaLR(o, lambda t: 1 / (1 + t)),
]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("tensor_lr", [False, True])
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_groups_schedulers_and_late_gradients(device, schedule, tensor_lr):
    models = []
    for module in (ot, torch.optim):
        model = network(device)
        lr = torch.tensor(0.01, dtype=torch.float64) if tensor_lr else 0.01
        opt = module.Adam(
            model[0].named_parameters(),
            lr=lr,
            weight_decay=0.1,
            decoupled_weight_decay=True,
            foreach=False,
        )
        opt.add_param_group(
            {"params": list(model[2].named_parameters()), "eps": 0.1, "label": "head"}
        )
        scheduler = schedule(opt)
        for step in range(10):
            backward(model, step)
            model[2].bias.grad = None
            if step < 4:
                model[0].weight.grad = None
            opt.step()
            scheduler.step()
        assert model[2].bias not in opt.state
        models.append(model)
    near(*models)


def test_closures_hooks_and_empty_groups():
    model, calls = network(), []
    opt = ot.SGD([{"params": []}, {"params": model.parameters()}])
    opt.register_step_pre_hook(lambda *_: calls.append("pre"))
    opt.register_step_post_hook(lambda *_: calls.append("post"))
    assert opt.step() is None
    loss = backward(network(), 0)
    with torch.no_grad():
        assert opt.step(lambda: backward(model, 0)) == loss
    assert calls == ["pre", "post"] * 2
    assert not opt.last_step.skipped


@pytest.mark.parametrize("when", ["pre", "post"])
@pytest.mark.parametrize("everywhere", [False, True])
def test_any_hook_fires_alone(when, everywhere):
    opt, calls = ot.SGD(network().parameters()), []
    register = (
        getattr(hooks, f"register_optimizer_step_{when}_hook")
        if everywhere
        else getattr(opt, f"register_step_{when}_hook")
    )
    with register(lambda *given: calls.append(given)):
        opt.step(closure=None)
    opt.step()
    assert calls == [(opt, (opt,), {"closure": None})]


def test_the_profiler_sees_a_step():
    opt = ot.SGD(network().parameters())
    with torch.autograd.profiler.profile() as profile:
        opt.step()
    assert "Optimizer.step#SGD.step" in [event.name for event in profile.function_events]


def test_adagrad_shares_its_state_between_processes():
    p = torch.zeros(2)
    opt = ot.Adagrad([p], lr=1, initial_accumulator_value=9)
    opt.share_memory()
    p.grad = torch.full((2,), 4.0)
    opt.step()
    assert all(tensor.is_shared() for tensor in opt.state[p].values())
    assert_close(p, torch.full((2,), -0.8))


def test_a_parameter_listed_twice_counts_once():
    p = nn.Parameter(torch.zeros(2))
    p.grad = torch.tensor([3.0, 4.0])
    with pytest.warns(UserWarning, match="duplicate"):
        opt = ot.SGD([p, p], lr=1, max_grad_norm=10)
    opt.step()
    assert (p.tolist(), opt.last_step.grad_norm) == ([-3, -4], 5)
    assert ot.clip_grad_norm_([p, p], 10) == 5


def test_a_parameter_in_two_groups_is_refused_even_after_a_copy():
    opt = copy.deepcopy(ot.SGD([{"params": torch.zeros(1)}, {"params": torch.zeros(1)}]))
    (repeated,) = opt.param_groups[1]["params"]
    with pytest.raises(ValueError, match="more than one parameter group"):
        opt.add_param_group({"params": repeated})
    opt.param_groups.pop()
    opt.add_param_group({"params": repeated})
    assert len(opt.param_groups) == 2


def test_refusals_change_nothing():
    dense, sparse = nn.Parameter(torch.ones(3)), nn.Embedding(4, 2, sparse=True)
    (dense.sum() + sparse(torch.tensor([1])).sum()).backward()
    opt = ot.AdamW([dense, sparse.weight])
    with pytest.raises(TypeError, match=r"grads\[1\] is sparse"):
        opt.step()
    assert (dense.tolist(), dict(opt.state)) == ([1, 1, 1], {})
    with pytest.raises(ValueError, match="same max_grad_norm"):
        opt.add_param_group({"params": torch.zeros(1), "max_grad_norm": 1})
    with pytest.raises(ValueError, match="max_grad_norm must be"):
        opt.max_grad_norm = -1
    assert (len(opt.param_groups), opt.max_grad_norm) == (1, None)
    with pytest.raises(ValueError, match="differentiable"):
        ot.SGD([dense], differentiable=True)
    with pytest.raises(ValueError, match="lr must be"):
        ot.SGD([dense], lr=-1)


def test_a_step_spoils_the_old_graph(device):
    model = network(device)
    loss = model(torch.ones(5).to(model[0].bias)).sum()
    train(model, ot.SGD(model.parameters()), [0])
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_state_follows_a_model_that_moves(device):
    moved, still = network(dtype=torch.float32), network(device)
    opts = [ot.Adam(m.parameters(), lr=0.01) for m in (moved, still)]
    for steps in (range(2), range(2, 4)):
        for model, opt in zip((moved, still), opts, strict=True):
            train(model, opt, steps)
        moved.to(device, torch.float64)
    same(moved, still, rtol=1e-4, atol=1e-6)


@needs_gpu
def test_a_model_spread_over_the_cpu_and_a_gpu():
    results = []
    for second in ("cuda", "cpu"):
        params = [nn.Parameter(torch.ones(2, device=d)) for d in ("cpu", second)]
        opt = ot.AdamW(params, lr=0.1, eps=1, max_grad_norm=1, skip_nonfinite=True)
        for values in ((3, 4), (1, torch.inf), (30, 1)):
            for p, value in zip(params, values, strict=True):
                p.grad = torch.full_like(p, value)
            opt.step()
        norm = ot.clip_grad_norm_(params, 2)
        results.append([norm, *params, *(p.grad for p in params)])
    assert_close(*results, check_device=False)


@needs_gpu
def test_a_whole_training_step_replays_in_a_graph():
    x = torch.randn(8, 5, device="cuda")
    models = []
    for captured in (True, False):
        model, lr = network("cuda", torch.float32), torch.tensor(0.01, device="cuda")
        opt = ot.AdamW(
            model.parameters(), lr=lr, max_grad_norm=1, state_dtype="int8", ema_decay=0.9
        )

        def step(model=model, opt=opt):
            opt.zero_grad()
            model(x).square().sum().backward()
            opt.step()

        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            step()
        torch.cuda.synchronize()
        if captured:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                step()
        for i in range(10):
            lr.fill_(0.01 / (i + 1))
            graph.replay() if captured else step()
        models.append(model)
    same(*models)


def test_a_step_from_compiled_code():
    a, b = network(), network()
    opt = ot.AdamW(a.parameters(), max_grad_norm=1)
    compiled = torch.compile(lambda: opt.step(), backend="aot_eager")
    for step in range(3):
        backward(a, step)
        compiled()
    train(b, ot.AdamW(b.parameters(), max_grad_norm=1), range(3))
    same(a, b)


def test_swapping_in_the_average(device):
    p = nn.Parameter(torch.ones(2, dtype=torch.bfloat16, device=device))
    opt = ot.SGD([p], lr=1, ema_decay=0.75)
    assert opt.ema[0].tolist() == [1, 1]
    p.grad = torch.ones_like(p)
    opt.step()
    with opt.swap_ema():
        assert p.tolist() == [0.75, 0.75]
        with pytest.raises(RuntimeError, match="inside swap_ema"):
            opt.step()
    assert (p.tolist(), opt.ema[0].tolist()) == ([0, 0], [0.75, 0.75])


def test_a_schedule_may_end_a_rounding_below_zero():
    p = nn.Parameter(torch.ones(1))
    p.grad, opt = torch.ones(1), ot.SGD([p], lr=torch.tensor([0.5]))
    opt.step()
    opt.param_groups[0]["lr"] = -1e-18
    opt.step()
    assert p == 0.5


def test_momentum_that_starts_late_or_after_a_skip_is_undampened():
    p = nn.Parameter(torch.zeros(1))
    p.grad, late = torch.ones(1), ot.SGD([p], lr=1, dampening=0.5)
    late.step()
    late.param_groups[0]["momentum"] = 0.9
    late.step()
    skipped, peer = ot.SGD([p], 1, 0.9, 0.5, skip_nonfinite=True), torch.optim.SGD([p])
    p.grad.fill_(torch.inf)
    skipped.step()
    peer.load_state_dict(skipped.state_dict())
    p.grad.fill_(1)
    peer.step()
    assert p == -3


def test_a_subclass_sees_unscaled_gradients_and_keeps_its_own_state():
    class Recording(ot.SGD):
        def __init__(self, params):
            self.seed = "its own"
            super().__init__(params, lr=1)
            self.defaults["extra"] = 1

        def step(self):
            for p in self.param_groups[0]["params"]:
                self.state[p]["seen"] = p.grad.clone()
            super().step()

    p, scaler = nn.Parameter(torch.zeros(())), torch.amp.GradScaler("cpu")
    opt, other = Recording([p]), Recording([p])
    scaler.scale(2 * p).backward()
    scaler.step(opt)
    other.load_state_dict(opt.state_dict())
    assert (p, other.state[p]["seen"]) == (-2, 2)


def test_a_frozen_integer_parameter_has_no_average():
    frozen = nn.Parameter(torch.ones(1, dtype=torch.int8), requires_grad=False)
    assert ot.SGD([frozen, nn.Parameter(torch.ones(1))], ema_decay=0.5).ema == [None, 1]


def test_a_linear_one_cycle_carries_on_past_its_end_as_in_torch(device):
    models = [network(device), network(device)]
    for module, model in zip((ot, torch.optim), models, strict=True):
        opt = module.AdamW(model.parameters())
        schedule = lr_scheduler.OneCycleLR(opt, 0.01, total_steps=10, anneal_strategy="linear")
        for step in range(10):
            train(model, opt, [step])
            schedule.step()
        opt.load_state_dict(opt.state_dict())
        assert opt.param_groups[0]["lr"] < -1e-4
        train(model, opt, [10])
    near(*models)


def test_setting_a_groups_hyperparameter_on_the_optimizer_says_what_to_do():
    opt = ot.AdamW([torch.zeros(1)])
    for name in ("lr", "weight_decay", "ema_decay", "offload"):
        with pytest.raises(AttributeError, match=f"{name} has no effect. Set it in each of param_"):
            setattr(opt, name, 0.5)


def test_a_limit_of_zero_is_refused_wherever_it_is_given():
    param = torch.zeros(1)
    param.grad, opt = torch.ones(1), ot.AdamW([param])
    for refused in (
        lambda: setattr(oc.SGD(param), "max_grad_norm", 0),
        lambda: ot.AdamW([torch.zeros(1)], max_grad_norm=0),
        lambda: oc.AdamW([torch.zeros(1)], max_grad_norm=0.0),
        lambda: setattr(opt, "max_grad_norm", torch.tensor(0.0)),
        lambda: opt.param_groups[0].update(max_grad_norm=0) or opt.step(),
    ):
        with pytest.raises(ValueError, match=r"max_grad_norm.*None"):
            refused()


def test_a_second_base_class_hears_of_its_subclass():
    class Configurable:
        def __init_subclass__(cls, label=None, **options):
            super().__init_subclass__(**options)
            cls.label = label

    class Mine(ot.AdamW, Configurable, label="mine"):
        pass

    assert Mine([torch.zeros(1)]).label == "mine"


@pytest.mark.parametrize(
    "betas",
    [
        OmegaConf.create([0.5, 0.75]),
        np.array([0.5, 0.75]),
        [torch.tensor([0.5]), torch.tensor([0.75])],
    ],
    ids=["OmegaConf", "numpy", "tensors"],
)
def test_hyperparameters_from_other_libraries_step_and_load_safely(betas):
    models = [network(), network()]
    opt = ot.Adam(models[0].parameters(), lr=np.float32(0.25), betas=betas)
    opt.load_state_dict(through_a_file(opt.state_dict()))
    train(models[0], opt, range(2))
    train(models[1], ot.Adam(models[1].parameters(), lr=0.25, betas=(0.5, 0.75)), range(2))
    same(*models)


def test_errors_give_a_parameters_name():
    model = nn.ModuleDict({"dense": nn.Linear(1, 1), "table": nn.Embedding(4, 2, sparse=True)})
    model["table"](torch.tensor([1])).sum().backward()
    opt = ot.AdamW(model.named_parameters())
    with pytest.raises(TypeError, match=r"grads\['table.weight'\] is sparse"):
        opt.step()
    model["table"].weight.grad = model["table"].weight.detach()[:1].expand(4, 2)
    with pytest.raises(ValueError, match=r"grads\['table.weight'\] must not share"):
        opt.step()
