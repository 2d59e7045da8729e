"""Prodigy as a torch optimizer."""

import math
from typing import Any, Unpack

import torch

from .._types import Array, Number
from ._optimizer import Optimizer, TorchOptions
from ._state import State


class Prodigy(Optimizer):
    """`prodigyopt.Prodigy`, with the options of `optimcore.Prodigy`. It loads its checkpoints.

    Each group's `d`, `d_max`, `d_hat`, `d_numerator`, `d_denom` and `k` are 0-d tensors on the
    parameters' device. `fsdp_in_use=True` means `shard_group="world"`, which FSDP does not need.
    """

    _rule = "Prodigy"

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
        **options: Unpack[TorchOptions],
    ) -> None:
        self._start(locals())
        if fsdp_in_use and not any(hasattr(m.param, "placements") for m in self._members()):
            self._shard_group = self._shard_group or "world"

    def _translated(self, saved: dict[str, Any]) -> dict[str, Any]:
        states = dict(saved["state"])
        for own, theirs in zip(self.param_groups, saved["param_groups"], strict=True):
            for param, key in zip(own["params"], theirs["params"], strict=True):
                if states.get(key):
                    states[key] = _as_ours(states[key], param, theirs.get("slice_p", 1))
        # Early releases of prodigyopt lack this option.
        groups = [{"slice_p": 1} | group for group in saved["param_groups"]]
        return saved | {"state": states, "param_groups": groups}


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
