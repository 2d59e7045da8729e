"""Adafactor as torch and as transformers have it."""

import math
from typing import Any, Unpack

import torch

from ..._types import Array, Number
from ...optim import adaptive
from ...optim.options import Options
from .base import Optimizer
from .groups import Group
from .rule import Checkpoint, Rule
from .state import State


def _misfit(param: Array, _: Group) -> str | None:
    return "is complex, which it cannot factor" if param.is_complex() else None


def _translated(saved: Checkpoint, _: list[Group]) -> Checkpoint:
    return saved | {"state": {key: own and _as_ours(own) for key, own in saved["state"].items()}}


class Adafactor(Optimizer):
    """`torch.optim.Adafactor`, with the options of `optimcore.Adafactor`."""

    _rule = Rule("Adafactor", misfit=_misfit)
    __init__ = adaptive.Adafactor.__init__


class TransformersAdafactor(Optimizer):
    """`transformers.Adafactor`, with the keywords of `optimcore.torch`'s optimizers.

    With `v` as in `optimcore.Adafactor`, but from `g**2 + eps[0]` and with no lower bounds:

        u = g / sqrt(v)
        size = lr, or with relative_step min(1e-6 * t if warmup_init else 1e-2, 1 / sqrt(t))
        size *= max(rms(p), eps[1])    # with scale_parameter
        m = beta1 * m + (1 - beta1) * size * u / max(1, rms(u) / clip_threshold)
        p = p * (1 - size * weight_decay) - m

    Without `beta1` it keeps no `m`. It loads transformers' checkpoints.
    """

    _rule = Rule("transformers.Adafactor", misfit=_misfit, translated=_translated)

    def __init__(
        self,
        params: Any,
        lr: Number | None = None,
        eps: tuple[Number, Number] = (1e-30, 1e-3),
        clip_threshold: Number = 1.0,
        decay_rate: Number = -0.8,
        beta1: Number | None = None,
        weight_decay: Number = 0.0,
        scale_parameter: bool = True,
        relative_step: bool = True,
        warmup_init: bool = False,
        **options: Unpack[Options],
    ) -> None:
        if lr is not None and relative_step:
            raise ValueError(
                f"{self._rule.name}: relative_step=True does not use lr, so it must be None"
            )
        self._start(locals())

    @staticmethod
    def _get_lr(group: Group, state: State) -> float:
        """The last step's `size`, which transformers' `AdafactorSchedule` asks for."""
        size, t = group["lr"], max(int(state.get("step", 1)), 1)
        if group["relative_step"]:
            size = min(1e-6 * t if group["warmup_init"] else 1e-2, 1 / math.sqrt(t))
        if not group["scale_parameter"]:
            return float(size)
        # Before the first step, that schedule asks about each group's first parameter.
        first = group["params"][0].detach()
        rms = state["RMS"] if state.get("step") else first.float().square().mean().sqrt()
        return float(size * max(group["eps"][1], float(rms)))


def _as_ours(state: State) -> State:
    state = dict(state)
    for side, axis in (("row", -1), ("col", -2)):
        if torch.is_tensor(state.get(theirs := f"exp_avg_sq_{side}")) and state[theirs].ndim > 0:
            state[f"{side}_var"] = state.pop(theirs).unsqueeze(axis)
    if "exp_avg_sq" in state:
        state["variance"] = state.pop("exp_avg_sq")
    if not torch.is_tensor(state.get("RMS")):
        state.pop("RMS", None)
    return state
