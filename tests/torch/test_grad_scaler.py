"""GradScaler on our optimizers, and on the things that people wrap around them."""

import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

import optimcore.torch as ot
from torch_models import network, same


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


class Forwarding:
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)


class Mixin:
    def step(self):
        """It puts its own gradient in place, which it takes to be unscaled."""
        for p in self.param_groups[0]["params"]:
            p.grad = p.grad.clamp(-1e3, 1e3)
        super().step()


class Mixed(Mixin, ot.SGD):
    pass


def scaled_step(opt, param, scale=65536.0, gradient=1.0):
    scaler = torch.amp.GradScaler(param.device.type, init_scale=scale)
    scaler.scale(gradient * param.float().sum()).backward()
    scaler.step(opt)
    return param.item()


@pytest.mark.parametrize(
    "make",
    [
        lambda *a, **k: Forwarding(ot.SGD(*a, **k)),
        lambda *a, **k: Forwarding(Forwarding(ot.SGD(*a, fused=True, **k))),
        Mixed,
    ],
    ids=["wrapper", "fused in wrappers", "mixin"],
)
def test_wrappers_and_mixins_step_by_the_true_gradient(device, make):
    p = nn.Parameter(torch.zeros(1, device=device))
    assert scaled_step(make([p], lr=0.1), p) == pytest.approx(-0.1)


@pytest.mark.parametrize("wrap", [lambda opt: opt, Forwarding], ids=["bare", "wrapped"])
@pytest.mark.parametrize(("gradient", "moved"), [(1, -0.5), (torch.inf, 0)])
def test_float16_gradients_are_unscaled_in_the_step(device, wrap, gradient, moved):
    p = nn.Parameter(torch.zeros(1, device=device, dtype=torch.float16))
    assert scaled_step(wrap(ot.SGD([p], lr=0.5)), p, 1024.0, gradient) == moved


def test_float16_still_steps_with_fused_false_and_twice_behind_a_wrapper():
    class Twice(Forwarding):
        def step(self):
            self.inner.step(), self.inner.step()

    a, b = (nn.Parameter(torch.zeros(1, dtype=torch.float16)) for _ in range(2))
    unfused = ot.SGD([a], lr=0.5, fused=False)
    assert not unfused._step_supports_amp_scaling
    assert scaled_step(unfused, a, 1024.0) == -0.5
    assert scaled_step(Twice(ot.SGD([b], lr=0.5)), b, 1024.0) == -1


@pytest.mark.parametrize(
    ("fused", "to_others", "to_a_scaler"),
    [(None, False, True), (False, False, False), (True, True, True)],
)
def test_only_a_scaler_hears_that_the_step_unscales(fused, to_others, to_a_scaler):
    p = nn.Parameter(torch.zeros(1))
    opt = ot.SGD([p], lr=1, fused=fused)
    torch.optim.lr_scheduler.StepLR(opt, 1)  # It wraps `step`.
    assert opt._step_supports_amp_scaling == to_others
    assert scaled_step(opt, p, 8.0) == -1
    assert p.grad == (8 if to_a_scaler else 1)


def test_the_scale_and_the_overflow_may_have_one_axis(device):
    p = torch.zeros(1, device=device)
    p.grad, opt = torch.full_like(p, 8), ot.SGD([p], lr=1)
    for found in (0, 1):
        opt.grad_scale, opt.found_inf = torch.tensor([[8.0], [found]], device=device)
        opt.step()
    assert p == -1


@pytest.mark.parametrize("scope", ["optimizer", "global"])
@pytest.mark.parametrize("rule", [ot.SGD, torch.optim.SGD])
def test_step_hooks_see_unscaled_gradients(device, rule, scope):
    p = nn.Parameter(torch.zeros(1, device=device))
    opt, seen = rule([p], lr=1), []

    def clip(*_):
        seen.append(nn.utils.clip_grad_norm_(p, 0.5).item())

    register = (
        opt.register_step_pre_hook if scope == "optimizer" else register_optimizer_step_pre_hook
    )
    with register(clip):
        assert scaled_step(opt, p) == pytest.approx(-0.5, 1e-5)
    assert seen == [1]


def test_with_float16_a_pre_hook_is_refused_and_a_post_hook_sees_unscaled_gradients(device):
    p = nn.Parameter(torch.zeros(1, device=device, dtype=torch.float16))
    opt, seen = ot.SGD([p], lr=1), []
    with opt.register_step_pre_hook(print), pytest.raises(RuntimeError, match="max_grad_norm"):
        scaled_step(opt, p, 8.0)
    opt.zero_grad()
    opt.register_step_post_hook(lambda *_: seen.append(p.grad.item()))
    assert (scaled_step(opt, p, 8.0), seen) == (-1, [1])
