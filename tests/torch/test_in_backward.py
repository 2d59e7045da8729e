"""`step_in_backward` gives the ordinary step's bits, and each unsafe use is refused."""

import copy
import gc
import weakref

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import optimcore.torch as ot
from language_model import RULES, assert_same_run, make, train
from libraries import needs_gpu
from torch_models import same, through_a_file

STOCHASTIC = {"dtype": torch.bfloat16, "weight_update": "stochastic", "state_dtype": "int8"}


@pytest.mark.parametrize("options", [{}, STOCHASTIC], ids=["float32", "stochastic"])
@pytest.mark.parametrize("rule", sorted(RULES.keys() - {"Prodigy"}))
def test_every_rule_gives_the_ordinary_bits(device, rule, options):
    expected, run = (make(rule, device, **options) for _ in range(2))
    train(*expected, range(4), passes=2)
    with run[1].step_in_backward():
        train(*run, range(4), passes=2)
    assert_same_run(run, expected)


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("passes", [1, 3])
def test_checkpointing_accumulation_a_scheduler_and_a_resume(device, reentrant, passes):
    def start():
        model, opt = make("AdamW", device, shape={"reentrant": reentrant}, **STOCHASTIC)
        return model, opt, torch.optim.lr_scheduler.OneCycleLR(opt, 0.1, total_steps=10)

    expected, first, resumed = start(), start(), start()
    train(*expected[:2], range(6), passes, expected[2])
    with first[1].step_in_backward():
        train(*first[:2], range(3), passes, first[2])
        saved = through_a_file([part.state_dict() for part in first])
    handle = resumed[1].step_in_backward()
    for part, state in zip(resumed, saved, strict=True):
        part.load_state_dict(state)
    train(*resumed[:2], range(3, 5), passes, resumed[2])
    handle.remove()
    train(*resumed[:2], [5], passes, resumed[2])
    assert_same_run(resumed[:2], expected[:2])


def test_gradients_are_freed_while_backward_still_runs(device):
    layers = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(8))).to(device)
    grads, alive = [], []
    for layer in layers:
        layer.weight.register_post_accumulate_grad_hook(lambda p: grads.append(weakref.ref(p.grad)))
    opt = ot.AdamW(layers.parameters())
    layers[0].weight.register_hook(lambda _: alive.extend(ref() is not None for ref in grads))
    with opt.step_in_backward():
        layers(torch.ones(2, 64, device=device)).sum().backward()
        assert alive == [False] * 7
        assert not any(type(p.grad) is torch.Tensor for p in layers.parameters())


@pytest.mark.parametrize(
    "kind", ["complex", "sparse", "frozen at first", "added group", "closure", "set by hand"]
)
def test_other_kinds_of_parameter_and_loop(device, kind):
    def run(in_backward):
        torch.manual_seed(0)
        dtype = torch.complex64 if kind == "complex" else torch.float32
        table, bias = (torch.randn(s, dtype=dtype).to(device).requires_grad_() for s in [(9, 4), 4])
        bias.requires_grad_(kind not in ("frozen at first", "set by hand"))
        params = [table] if kind == "added group" else [table, bias]
        opt = ot.SGD(params, 0.1, 0.9, max_grad_norm=1e9)
        handle = in_backward and opt.step_in_backward("running")

        def backward():
            rows = torch.tensor([1, 5], device=device)
            picked = table[rows] if kind != "sparse" else torch.embedding(table, rows, sparse=True)
            (picked + bias).abs().square().sum().backward()

        for step in range(3):
            if step == 1 and kind == "frozen at first":
                bias.requires_grad_()
            if step == 1 and kind == "added group":
                opt.add_param_group({"params": [bias]})
            if kind != "closure":
                backward()
            if kind == "set by hand":
                bias.grad = torch.ones_like(bias)
            opt.step(backward if kind == "closure" else None)
            table.grad = bias.grad = None
        assert handle or not in_backward
        return table, bias, opt.last_step.grad_norm

    assert_close(run(True), run(False), rtol=1e-6, atol=0)


def test_a_step_may_end_outside_the_block_and_hooks_die_with_their_optimizer():
    expected, (model, opt) = make(), make()
    train(*expected, [0])
    with opt.step_in_backward():
        model(0).backward()
    opt.step()
    assert_same_run((model, opt), expected)
    opt.step_in_backward()
    del opt
    gc.collect()
    model(0).backward()
    assert all(p.grad is not None for p in model.parameters())


@needs_gpu
def test_a_model_that_spans_devices_and_streams():
    def run(in_backward):
        torch.manual_seed(0)
        layers = [torch.nn.Linear(32, 32).to(device) for device in ("cpu", "cuda", "cuda")]
        params = [p for layer in layers for p in layer.parameters()]
        opt, other = ot.AdamWScheduleFree(params, max_grad_norm=1e9), torch.cuda.Stream()
        _handle = in_backward and opt.step_in_backward("running")
        for _ in range(3):
            x = layers[1](layers[0](torch.ones(4, 32)).cuda())
            other.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(other):
                loss = layers[2](x).square().sum()
            torch.cuda.current_stream().wait_stream(other)
            loss.backward()
            opt.step()
            opt.zero_grad()
        return params, float(opt.last_step.grad_norm), float(opt.param_groups[0]["k"])

    assert_close(run(True), run(False), rtol=1e-6, atol=0)


def test_what_cannot_work_is_refused_at_once():
    with pytest.raises(ValueError, match="needs all gradients"):
        make("Prodigy")[1].step_in_backward()
    model, opt = make(max_grad_norm=1)
    with pytest.raises(ValueError, match="needs clip='running' or clip='per_tensor'"):
        opt.step_in_backward()
    with pytest.raises(ValueError, match="clip must be None"):
        opt.step_in_backward("global")
    opt.max_grad_norm = None
    with pytest.warns(UserWarning, match="does nothing until the optimizer has a max_grad_norm"):
        opt.step_in_backward("running").remove()
    with opt.step_in_backward():
        with pytest.raises(RuntimeError, match="is on already"):
            opt.step_in_backward()
        opt.max_grad_norm = 1
        with pytest.raises(ValueError, match="needs clip="):
            model(0).backward()
    same(model, make()[0])


def test_a_second_backward_pass_is_refused_and_the_first_can_be_finished(device):
    expected, (model, opt) = make(device=device), make(device=device)
    train(*expected, [1, 2])
    with opt.step_in_backward():
        model(1).backward()
        with pytest.raises(RuntimeError, match=r"second backward pass.*13 of 15 parameters"):
            model(0).backward()
        with opt.accumulating(), pytest.raises(RuntimeError, match="second backward pass"):
            model(1).backward()
        for refused in (opt.state_dict, lambda: opt.step(grad_norm=1.0)):
            with pytest.raises(RuntimeError, match="backward has begun a step"):
                refused()
        with pytest.raises(RuntimeError, match="backward has begun a step"):
            opt.load_state_dict(expected[1].state_dict())
        for clip in (ot.clip_grad_norm_, ot.clip_grad_value_, ot.adaptive_clip_grad_):
            with pytest.raises((RuntimeError, TypeError), match=r"freed.*max_grad_norm"):
                clip(model.parameters(), 1.0)
        opt.step()
        train(model, opt, [2])
    assert_same_run((model, opt), expected)


def test_a_weight_shared_between_reentrant_checkpoints_is_refused():
    layer = torch.nn.Linear(3, 3, bias=False)
    opt, x = ot.SGD(layer.named_parameters()), torch.ones(3, requires_grad=True)
    for _ in range(2):
        x = checkpoint(layer, x, use_reentrant=True)
    with opt.step_in_backward(), pytest.raises(RuntimeError, match=r"\['weight'\] arrived twice"):
        x.sum().backward()


@pytest.mark.parametrize("as_tensor", [False, True])
def test_a_hyperparameter_that_changes_before_step_is_reported(as_tensor):
    expected, (model, opt) = make(lr=0.25), make(lr=torch.tensor(0.25) if as_tensor else 0.25)
    train(*expected, [0])
    with opt.step_in_backward():
        model(0).backward()
        opt.param_groups[1]["lr"] *= 2
        with pytest.raises(RuntimeError, match="lr changed after backward began"):
            opt.step()
        same(model, expected[0])
        train(model, opt, [1])


def test_a_grad_scaler_is_refused_before_any_weight_moves(device):
    model, opt = make(device=device)
    scaler = torch.amp.GradScaler(device)
    with opt.step_in_backward():
        with pytest.raises(RuntimeError, match="GradScaler"):
            scaler.scale(model(0)).backward()
        with pytest.raises(RuntimeError, match="GradScaler"):
            scaler.step(opt)
        same(model, make(device=device)[0])
        opt.zero_grad()
        # One that is off, or that serves another model, is no obstacle.
        scaler.scale(make(device=device)[0](0)).backward()
        off = torch.amp.GradScaler(device, enabled=False)
        off.scale(model(0)).backward()
        off.step(opt)
    expected = make(device=device)
    train(*expected, [0])
    assert_same_run((model, opt), expected)


def fail_at_the_first_block(model):
    def fail(_):
        raise OverflowError

    return model.blocks[0][1].weight.register_hook(fail)


@pytest.mark.parametrize("recover", ["step", "zero_grad"])
def test_an_error_in_backward_says_what_was_stepped_and_training_goes_on(device, recover):
    (stepped, ordinary), (model, opt) = make(device=device), make(device=device)
    before = copy.deepcopy(model)
    train(stepped, ordinary, [0])
    failure = fail_at_the_first_block(model)
    with pytest.raises(OverflowError, match="already been stepped: params"), opt.step_in_backward():
        model(0).backward()
    failure.remove()
    getattr(opt, recover)()
    same(model.blocks[2][1], stepped.blocks[2][1])
    same(model.embedding, before.embedding)
    with opt.step_in_backward():
        train(model, opt, [0])
    counts = [int(opt.state[layer.weight]["step"]) for layer in (model.embedding, model.sometimes)]
    assert counts == [1, 2]


def test_a_bucket_that_fails_is_stepped_once_the_cause_is_gone(monkeypatch):
    expected, (model, opt) = make(max_grad_norm=0.1), make(max_grad_norm=0.1)
    with expected[1].step_in_backward("running"):
        train(*expected, [0])
    allocate = ot.optim.state.StateSpec._allocate

    def no_room_for_the_embedding(spec, shape, *rest):
        if shape == (50, 24):
            raise MemoryError
        return allocate(spec, shape, *rest)

    with opt.step_in_backward("running"):
        with monkeypatch.context() as patch:
            patch.setattr(ot.optim.state.StateSpec, "_allocate", no_room_for_the_embedding)
            with pytest.raises(MemoryError, match="already been stepped"):
                model(0).backward()
        opt.step()
    same(model, expected[0])
    assert opt.last_step.grad_norm == expected[1].last_step.grad_norm
