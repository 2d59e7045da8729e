"""Schedule-free AdamW as a torch optimizer."""

import torch

from ..._interrupts import deferred_interrupts
from ...optim import schedule_free
from ..interop.weight_caches import drop_cached_weights
from .base import Optimizer
from .groups import Group
from .rule import Rule
from .stepper import Call


def _require_train_mode(groups: list[Group]) -> None:
    if not all(group["train_mode"] for group in groups):
        raise RuntimeError(schedule_free.REFUSAL)


class AdamWScheduleFree(Optimizer):
    """`schedulefree.AdamWScheduleFree`, with the options of `optimcore.AdamWScheduleFree`.

    It loads its checkpoints. Each group's `k`, `weight_sum`, `lr_max` and `scheduled_lr` are 0-d
    tensors on the parameters' device.
    """

    # With any `misfit`, the core checks each new weight's dtype.
    _rule = Rule("AdamWScheduleFree", misfit=lambda *_: None, before_step=_require_train_mode)
    __init__ = schedule_free.AdamWScheduleFree.__init__

    def _amend(self, group: Group, given: list[str]) -> None:
        group["train_mode"] = all(first["train_mode"] for first in self.param_groups[:1])

    def train(self) -> None:
        """Have the parameters hold the point at which gradients are to be taken."""
        self._switch(True)

    def eval(self) -> None:
        """Have the parameters hold the average, which is the trained model."""
        self._switch(False)

    @torch.compiler.disable
    def _switch(self, train_mode: bool) -> None:
        stepper, groups, what = self._stepper, self.param_groups, "train" if train_mode else "eval"
        with stepper.lock:
            if all(group["train_mode"] == train_mode for group in groups):
                return
            self._hooks.require_no_step(f"{what}:")
            stepper.require_whole_state()
            stepper.require_model_weights(what)
            # Until a step has had a rate above 0, both points are the weights as they are.
            moves = [g["train_mode"] != train_mode and float(g["lr_max"]) > 0 for g in groups]
            members = [m for m in stepper.members() if moves[m.group] and self.state.get(m.param)]
            drop_cached_weights([member.param for member in stepper.members()])
            items = [member._replace(grad=member.param) for member in members]
            # Validation loops run in inference mode, whose tensors a later step could not change.
            with torch.inference_mode(False), deferred_interrupts():
                stepper.run("mode", groups, items, Call(mode=schedule_free.MODES[train_mode]))
                for group in groups:
                    group["train_mode"] = train_mode
