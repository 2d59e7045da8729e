"""A small network for the tests of optimcore.torch."""

import io

import torch
from torch import nn
from torch.testing import assert_close

from reference import SCHEMAS

#: torch's Muon and Adafactor take only some tensors, so they have tests of their own.
SHARED_RULES = sorted((SCHEMAS.keys() & dir(torch.optim)) - {"Muon", "Adafactor"})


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
