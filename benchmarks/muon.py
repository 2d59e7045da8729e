"""Muon's step, on every matrix of a model but its embeddings and its head."""

import importlib
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import optimcore as oc
import optimcore.torch

from .operation import Contender, Data, Operation, Tensor, probes
from .steps import ours, timm_optimizer, with_jax, with_torch
from .workloads import MODELS, Shape

#: With a rate this large, an error in the direction shows in the weights.
OPTIONS: dict[str, Any] = {"lr": 1.0, "weight_decay": 0.1, "momentum": 0.95, "nesterov": True}
#: Where the others lie among a model's matrices.
_HIDDEN = {
    "resnet50": slice(-1),
    "gpt2": slice(2, None),
    "bert_large": slice(3, None),
    "llama_1b": slice(1, None),
}


def hidden_matrices(model: str) -> list[Shape]:
    """Convolutions are flattened, as torch's Muon needs."""
    matrices: list[Shape] = [(s[0], math.prod(s[1:])) for s in MODELS[model]() if len(s) > 1]
    return matrices[_HIDDEN.get(model, slice(None))]


def orthogonalized(matrix: Tensor) -> Tensor:
    is_tall = matrix.shape[0] > matrix.shape[1]
    x = (matrix.T if is_tall else matrix) / matrix.norm()
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
    return x.T if is_tall else x


def direction(gradient: Tensor) -> Tensor:
    return math.sqrt(max(1, gradient.shape[0] / gradient.shape[1])) * orthogonalized(gradient)


def first_step(data: Data) -> list[Tensor]:
    pairs = zip(probes(data.params()), probes(data.grads()), strict=True)
    return [0.9 * p.double() - direction(g.double()) for p, g in pairs]


def in_jax(module: str, by_updates: bool, data: Data) -> Contender:
    import optax

    transform = importlib.import_module(module).muon(
        OPTIONS["lr"],
        weight_decay=OPTIONS["weight_decay"],
        # The matrices are torch's, whose rows are outputs.
        muon_weight_dimension_numbers=optax.contrib.MuonDimensionNumbers(1, 0),
    )
    return with_jax(transform, data, by_updates)


OPERATIONS = {
    "muon": Operation(
        32,
        first_step,
        {
            "optimcore": partial(ours, oc.Muon, **OPTIONS),
            "optimcore.torch": partial(with_torch, partial(optimcore.torch.Muon, **OPTIONS)),
            "torch-default": partial(with_torch, partial(torch.optim.Muon, **OPTIONS)),
            "timm": timm_optimizer("Muon", adjust_lr_fn="original", **OPTIONS),
            "optax": partial(in_jax, "optax.contrib", True),
            "optimcore.jax": partial(in_jax, "optimcore.jax", False),
            "optimcore.jax-update": partial(in_jax, "optimcore.jax", True),
        },
        tolerance=2e-2,
        shapes_of=hidden_matrices,
    ),
    "orthogonalize": Operation(
        12,
        lambda data: [orthogonalized(g.double()) for g in probes(data.grads())],
        {"optimcore": lambda data: Contender(partial(oc.orthogonalize, data.grads()))},
        tolerance=2e-2,
        shapes_of=hidden_matrices,
    ),
}


class TorchMuonAndAdamW:
    """The two optimizers that a whole model needs in torch, for the groups of `muon_groups`."""

    def __init__(self, groups: list[dict[str, Any]], lr: float, **options: Any) -> None:
        matrices, others = ([g for g in groups if g["use_muon"] is use] for use in (True, False))
        self.parts = [
            torch.optim.Muon(matrices, lr, weight_decay=0.1, **options),
            torch.optim.AdamW(others, lr, betas=(0.9, 0.95), weight_decay=0.1, fused=True),
        ]
        self.param_groups = [group for part in self.parts for group in part.param_groups]

    @property
    def state(self) -> dict[Tensor, dict[str, Tensor]]:
        return {**self.parts[0].state, **self.parts[1].state}

    def step(self) -> None:
        for part in self.parts:
            part.step()


def for_model(make: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """A maker of a Muon for a model, at learning rates that suit AdamW."""
    return lambda model, lr: make(
        optimcore.torch.muon_groups(model), lr, adjust_lr_fn="match_rms_adamw", **options
    )
