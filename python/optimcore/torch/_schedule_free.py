"""Schedule-free AdamW as a torch optimizer."""

from typing import Any, Unpack

import torch

from .. import _core
from .._schedule_free import REFUSAL
from .._types import Number
from . import _general_step
from ._optimizer import Optimizer, TorchOptions, on_the_optimizer
from .interop.weight_caches import drop_cached_weights


class AdamWScheduleFree(Optimizer):
    """`schedulefree.AdamWScheduleFree`, with the options of `optimcore.AdamWScheduleFree`.

    It loads its checkpoints. Each group's `k`, `weight_sum`, `lr_max` and `scheduled_lr` are 0-d
    tensors on the parameters' device.
    """

    _rule = "AdamWScheduleFree"

    def __init__(
        self,
        params: Any,
        lr: Number = 2.5e-3,
        betas: tuple[Number, Number] = (0.9, 0.999),
        eps: Number = 1e-8,
        weight_decay: Number = 0.0,
        warmup_steps: Number = 0,
        r: Number = 0.0,
        weight_lr_power: Number = 2.0,
        **options: Unpack[TorchOptions],
    ) -> None:
        self._start(locals())

    def _check_params(self, group: dict[str, Any]) -> None:
        groups = [*self.param_groups, group]
        self._engine.check_weights(groups, len(groups) - 1, len(self._param_ids))

    @on_the_optimizer
    def add_param_group(self, param_group: dict[str, Any]) -> None:
        with self._lock:
            train_mode = all(group["train_mode"] for group in self.param_groups[:1])
            super().add_param_group(param_group)
            self.param_groups[-1]["train_mode"] = train_mode

    def train(self) -> None:
        """Have the parameters hold the point at which gradients are to be taken."""
        self._switch(True)

    def eval(self) -> None:
        """Have the parameters hold the average, which is the trained model."""
        self._switch(False)

    @on_the_optimizer
    @torch.compiler.disable
    def _switch(self, train_mode: bool) -> None:
        with self._lock:
            groups = self.param_groups
            if all(group["train_mode"] == train_mode for group in groups):
                return
            self._require_between_steps("train" if train_mode else "eval")
            # Until a step has had a rate above 0, both points are the weights as they are.
            moves = [g["train_mode"] != train_mode and float(g["lr_max"]) > 0 for g in groups]
            members = [m for m in self._members() if moves[m.group] and self.state.get(m.param)]
            drop_cached_weights(member.param for member in members)
            # Validation loops run in inference mode, whose tensors a later step could not change.
            with torch.inference_mode(False), self._fitted_state(members):
                part = _core.Part.to_train if train_mode else _core.Part.to_eval
                _general_step.switch(self, members, part)
                for group in groups:
                    group["train_mode"] = train_mode

    def _require_ready(self) -> None:
        if not all(group["train_mode"] for group in self.param_groups):
            raise RuntimeError(REFUSAL)
        super()._require_ready()
