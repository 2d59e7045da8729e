"""Tensors are freed with their last reference, without waiting for the garbage collector."""

import gc
import weakref

import pytest
import torch

import optimcore as oc
import optimcore.torch as ot
from reference import CONFIGS

#: One configuration of each rule.
RULES = dict(CONFIGS)


@pytest.fixture(autouse=True)
def no_collector():
    gc.disable()
    yield
    gc.enable()


def ordinary(opt, loss):
    loss.backward()
    opt.step()


def tracked(opt, loss):
    opt.track_norms = True
    ordinary(opt, loss)


def scaled(opt, loss):
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(loss).backward()
    scaler.step(opt)


def survivors_of(make, step):
    """Trains for two steps, and names what is still alive afterwards."""
    weight = torch.ones(8, 8, requires_grad=True)
    opt, held = make(weight), {"weight": weakref.ref(weight)}
    for count in range(2):
        loss = weight.square().sum()
        step(opt, loss)
        held[f"loss {count}"] = weakref.ref(loss)
    held["optimizer"] = weakref.ref(opt)
    del weight, opt, loss
    return [name for name, reference in held.items() if reference() is not None]


def assert_all_is_freed(make, step):
    survivors_of(make, step)  # A module that is imported meanwhile may hold on to its importers.
    assert survivors_of(make, step) == []


@pytest.mark.parametrize("step", [ordinary, tracked, scaled])
@pytest.mark.parametrize("rule", RULES)
def test_after_steps(rule, step):
    def make(weight):
        return getattr(ot, rule)([weight], **RULES[rule])

    assert_all_is_freed(make, step)


@pytest.mark.parametrize("clip", [None, "running"])
def test_after_steps_in_backward(clip):
    def make(weight):
        opt = ot.AdamW([weight], max_grad_norm=clip and 1.0)
        opt.step_in_backward(clip)
        return opt

    assert_all_is_freed(make, ordinary)


@pytest.mark.parametrize("rule", RULES)
def test_after_steps_of_the_plain_interface(rule):
    def make(weight):
        return getattr(oc, rule)(weight, **RULES[rule])

    def step(opt, _):
        opt.step(torch.ones(8, 8))

    assert_all_is_freed(make, step)
