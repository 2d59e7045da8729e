"""Adafactor, Prodigy, schedule-free AdamW and AdEMAMix, each beside the library that it follows."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import optimcore as oc

from .operation import OURS, Operation, Tensor
from .steps import EPS, LR, first_step, ours, with_torch

#: As the Hugging Face Trainer sets it.
TRAINERS_ADAFACTOR: dict[str, Any] = {"scale_parameter": False, "relative_step": False}


def by_path(path: str, params: Any, **options: Any) -> Any:
    """Makes an optimizer whose package may not be installed until it is asked for."""
    module, _, name = path.rpartition(".")
    opt = getattr(importlib.import_module(module), name)(params, **options)
    getattr(opt, "train", lambda: None)()
    return opt


def beside(
    source: str, bytes_moved: int, move: Callable[[Tensor, Tensor], Tensor], **options: Any
) -> Operation:
    def torch_form(path: str) -> Any:
        return partial(with_torch, partial(by_path, path, **options))

    package, name = source.partition(".")[0], source.rpartition(".")[2]
    contenders = {
        OURS: partial(ours, getattr(oc, name), **options),
        "optimcore.torch": torch_form(f"optimcore.torch.{name}"),
    }
    if package == "transformers":
        contenders = {OURS: torch_form(f"optimcore.{source}")}
    contenders["torch-default" if package == "torch" else package] = torch_form(source)
    return Operation(bytes_moved, partial(first_step, move), contenders)


def rms(x: Tensor) -> Tensor:
    return x.square().mean().sqrt()


def adafactor_direction(g: Tensor) -> Tensor:
    v = g.square()
    if g.ndim > 1:
        v = v.mean(-1, True) * v.mean(-2, True) / v.mean((-2, -1), True).clamp(min=1e-30)
    u = g / v.sqrt().clamp(min=1e-15)
    return u / rms(u).clamp(min=1)


def sign(g: Tensor, eps: float = EPS) -> Tensor:
    return g / (g.abs() + eps)


OPERATIONS = {
    "adafactor": beside(
        "torch.optim.Adafactor",
        24,
        lambda p, g: 0.5 * rms(p) * adafactor_direction(g),
        lr=0.5,
        eps=(1e-15, 1e-3),
    ),
    "adafactor_transformers": beside(
        "transformers.Adafactor",
        20,
        lambda p, g: LR * adafactor_direction(g),
        lr=LR,
        **TRAINERS_ADAFACTOR,
    ),
    "prodigy": beside(
        "prodigyopt.Prodigy",
        48,
        lambda p, g: LR * 10**0.5 * sign(g, EPS * 1000**0.5),
        d0=LR,
        eps=EPS,
    ),
    "schedule_free": beside(
        "schedulefree.AdamWScheduleFree", 28, lambda p, g: LR * sign(g), lr=LR, eps=EPS
    ),
    "ademamix": beside(
        "bitsandbytes.optim.AdEMAMix",
        36,
        lambda p, g: LR * (1.0005 * sign(g) + 0.01 * p),
        lr=LR,
        eps=EPS,
    ),
}
