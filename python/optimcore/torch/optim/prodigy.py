"""Prodigy as a torch optimizer."""

import math
from typing import Any, Unpack

import torch

from ..._types import Array, Number
from ...optim.options import Options
from ..distributed.dtensor import is_dtensor
from .base import Optimizer
from .groups import Group
from .rule import Checkpoint, Rule
from .state import State


def _translated(saved: Checkpoint, live: list[Group]) -> Checkpoint:
    states = dict(saved["state"])
    for own, theirs in zip(live, saved["param_groups"], strict=True):
        for param, key in zip(own["params"], theirs["params"], strict=True):
            if states.get(key):
                states[key] = _as_ours(states[key], param, theirs.get("slice_p", 1))
    # Early releases of prodigyopt lack this option.
    groups = [{"slice_p": 1} | group for group in saved["param_groups"]]
    return saved | {"state": states, "param_groups": groups}


class Prodigy(Optimizer):
    """`prodigyopt.Prodigy`, with the options of `optimcore.Prodigy`. It loads its checkpoints.

    Each group's `d`, `d_max`, `d_hat`, `d_numerator`, `d_denom` and `k` are 0-d tensors on the
    parameters' device. `fsdp_in_use=True` means `shard_group="world"`, which FSDP does not need.
    """

    _rule = Rule("Prodigy", translated=_translated)

    def __init__(
        self,
        params: Any,
        lr: Number = 1.0,
        betas: tuple[Number, Number] = (0.9, 0.999),
        beta3: Number | None = None,
        eps: Number = 1e-8,
        weight_decay: Number = 0.0,
        decouple: bool = True,
        use_bias_correction: bool = False,
        safeguard_warmup: bool = False,
        d0: Number = 1e-6,
        d_coef: Number = 1.0,
        growth_rate: Number = math.inf,
        fsdp_in_use: bool = False,
        slice_p: int = 1,
        **options: Unpack[Options],
    ) -> None:
        self._start(locals())
        ranks, members = self._stepper.ranks, self._stepper.members()
        if fsdp_in_use and not any(is_dtensor(member.param) for member in members):
            ranks.shard_group = ranks.shard_group or "world"


def _as_ours(state: State, param: Array, slice_p: int) -> State:
    """prodigyopt flattens `s` and `p0`, and keeps a lone zero for a `p0` of zeros."""
    s, p0 = state.get("s"), state.get("p0")
    if s is None or p0 is None or not (torch.is_tensor(s) and torch.is_tensor(p0)):
        return state
    if p0.ndim == 0:
        p0 = p0.expand(s.shape)
    if slice_p == 1 and s.shape == p0.shape == (param.numel(),) and param.ndim != 1:
        s, p0 = s.reshape(param.shape), p0.reshape(param.shape)
    return state | {"s": s, "p0": p0}
