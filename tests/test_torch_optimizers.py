"""optimcore.torch's optimizers and clipping, beside torch's own."""

import copy
import inspect
import io
import pickle

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.testing import assert_close

import optimcore as oc
import optimcore.torch as ot
from libraries import needs_gpu
from reference import CONFIGS, config_id

SHARED_RULES = ["Adam", "AdamW", "SGD", "RMSprop", "Adagrad"]


def network(device="cpu", dtype=torch.float64):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 40), nn.Tanh(), nn.Linear(40, 3)).to(device, dtype)


def backward(model, step):
    first = next(model.parameters())
    x = torch.randn(8, 5, generator=torch.Generator().manual_seed(step)).to(first)
    model.zero_grad()
    loss = model(x).square().sum()
    loss.backward()
    return loss


def train(model, opt, steps):
    for step in steps:
        backward(model, step)
        opt.step()


def same(a, b, **tolerances):
    assert_close(list(a.parameters()), list(b.parameters()), **tolerances or {"rtol": 0, "atol": 0})


def near(a, b):
    same(a, b, rtol=1e-9, atol=1e-11)


def stateful(module, rule, model, **options):
    momentum = {"momentum": 0.9} if rule in ("SGD", "RMSprop") else {}
    dampening = {"dampening": 0.5} if rule == "SGD" else {}
    return getattr(module, rule)(model.parameters(), lr=0.01, **momentum, **dampening, **options)


def through_a_file(checkpoint):
    file = io.BytesIO()
    torch.save(checkpoint, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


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


def test_a_parameter_listed_twice_counts_once():
    p = nn.Parameter(torch.zeros(2))
    p.grad = torch.tensor([3.0, 4.0])
    with pytest.warns(UserWarning, match="duplicate"):
        opt = ot.SGD([p, p], lr=1, max_grad_norm=10)
    opt.step()
    assert (p.tolist(), opt.last_step.grad_norm) == ([-3, -4], 5)
    assert ot.clip_grad_norm_([p, p], 10) == 5


def test_refusals_change_nothing():
    dense, sparse = nn.Parameter(torch.ones(3)), nn.Embedding(4, 2, sparse=True)
    (dense.sum() + sparse(torch.tensor([1])).sum()).backward()
    opt = ot.AdamW([dense, sparse.weight])
    with pytest.raises(TypeError, match=r"grads\[1\] cannot be read as a dense array"):
        opt.step()
    assert (dense.tolist(), dict(opt.state)) == ([1, 1, 1], {})
    with pytest.raises(TypeError, match="complex"):
        opt.add_param_group({"params": torch.zeros(1, dtype=torch.complex64)})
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


@pytest.mark.parametrize("unscale", [False, True])
def test_grad_scaler(device, unscale):
    ours, theirs = network(device, torch.float32), network(device, torch.float32)
    opt, peer = (
        ot.AdamW(ours.parameters(), lr=0.01, eps=0.1),
        torch.optim.AdamW(theirs.parameters(), lr=0.01, eps=0.1),
    )
    for model, optimizer in ((ours, opt), (theirs, peer)):
        scaler = torch.amp.GradScaler(device, init_scale=1024)
        for step in range(5):
            model.zero_grad()
            loss = model(torch.full((5,), step, device=device).float()).square().sum()
            scaler.scale(loss * (torch.inf if step == 2 else 1)).backward()
            if unscale:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_value_(model.parameters(), 1)
            if device == "cuda" and optimizer is opt:
                torch.cuda.set_sync_debug_mode("error")
            scaler.step(optimizer)
            if device == "cuda":
                torch.cuda.set_sync_debug_mode("default")
            scaler.update()
        assert scaler.get_scale() == 512
    same(ours, theirs, rtol=1e-5, atol=1e-6)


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


@pytest.mark.parametrize("rule", SHARED_RULES)
def test_checkpoints_go_to_torch_and_back(device, rule):
    model, expected = network(device), network(device)
    train(expected, stateful(torch.optim, rule, expected), range(8))
    opt = stateful(torch.optim, rule, model)
    train(model, opt, range(2))
    for i, (module, options) in enumerate(
        [(ot, {"max_grad_norm": 1e9}), (torch.optim, {}), (ot, {})], 1
    ):
        saved, opt = through_a_file(opt.state_dict()), stateful(module, rule, model, **options)
        opt.load_state_dict(saved)
        train(model, opt, range(2 * i, 2 * i + 2))
    assert opt.max_grad_norm == 1e9
    near(model, expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("state_dtype", [None, "bfloat16", "int8"])
def test_a_checkpoint_keeps_dtypes_and_bits_and_shares_nothing(device, dtype, state_dtype):
    a = network(device, dtype)
    first = ot.AdamW(a.parameters(), state_dtype=state_dtype, ema_decay=0.9)
    train(a, first, range(3))
    before = through_a_file(first.state_dict())
    b = copy.deepcopy(a)
    second = ot.AdamW(b.parameters())
    second.load_state_dict(first.state_dict())
    train(b, second, range(3, 5))
    assert_close(first.state_dict()["state"], before["state"], rtol=0, atol=0)
    train(a, first, range(3, 5))
    assert_close(second.state_dict()["state"], first.state_dict()["state"], rtol=0, atol=0)
    same(a, b)


def test_a_refused_checkpoint_leaves_all_intact():
    model = network()
    opt = ot.AdamW(model.parameters())
    train(model, opt, [0])
    before = through_a_file(opt.state_dict())
    for change, text in [
        ({"exp_avg": torch.zeros(1)}, "must have shape"),
        ({"exp_avg_sq": None}, "missing"),
        ({"step": -1}, "count"),
    ]:
        damaged = through_a_file(before)
        damaged["state"][0]["exp_avg"] += 1
        damaged["state"][3].update(change)
        damaged["param_groups"][0]["lr"] = 5
        with pytest.raises(ValueError, match=text):
            opt.load_state_dict(damaged)
    with pytest.raises(ValueError, match="another optimizer"):
        opt.load_state_dict(torch.optim.SGD(model.parameters()).state_dict())
    assert_close(opt.state_dict()["state"], before["state"])
    assert opt.state_dict()["param_groups"] == before["param_groups"]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_independent_and_still_clips(device, clone):
    model = network(device)
    opt = ot.LAMB(model.parameters(), max_grad_norm=0.1)
    train(model, opt, [0])
    other_model, other = clone((model, opt))
    train(other_model, other, [1])
    train(model, opt, [1])
    same(model, other_model)
    assert other.last_step.grad_norm > 0.1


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


def test_clipping(device):
    ours, theirs = network(device), network(device)

    def compare(clip_ours, clip_theirs):
        backward(ours, 0), backward(theirs, 0)
        assert_close(clip_ours(ours.parameters()), clip_theirs(theirs.parameters()))
        assert_close(*([p.grad for p in m.parameters()] for m in (ours, theirs)), rtol=1e-5, atol=0)

    for order in (2, 1, "inf", 2.5):
        compare(
            lambda p, o=order: ot.clip_grad_norm_(p, 0.1, o),
            lambda p, o=order: nn.utils.clip_grad_norm_(p, 0.1, o),
        )
    compare(lambda p: ot.clip_grad_value_(p, 0.1), lambda p: nn.utils.clip_grad_value_(p, 0.1))
    params = list(theirs.parameters())
    compare(
        ot.adaptive_clip_grad_,
        lambda _: oc.adaptive_grad_clip_([p.grad for p in params], params, 0.01, axis="rest"),
    )
    assert ot.clip_grad_norm_([], 1) == 0
    ours[0].bias.grad[0] = torch.nan
    with pytest.raises(RuntimeError, match="non-finite"):
        ot.clip_grad_norm_(ours.parameters(), 1, error_if_nonfinite=True)
