"""Schedule-free AdamW, for arrays of any library."""

import sys
from typing import Unpack

from .._interrupts import deferred_interrupts
from .._types import Number, Tree
from .base import Optimizer, StepInfo
from .options import Options

REFUSAL = "AdamWScheduleFree: cannot step after eval(). Call train() first"
#: The core's `Mode`, by whether it is for training.
MODES = {True: 0, False: 1}


class AdamWScheduleFree(Optimizer):
    """AdamW that averages its iterates and needs no schedule, as schedulefree computes it.

        z -= lr * (g / (sqrt(v_hat) + eps) + weight_decay * y)
        x = the average of all z so far, weighted by t**r * max(lr so far)**weight_lr_power
        y = beta1 * x + (1 - beta1) * z

    The parameters hold `y` at first and after `train()`. Call `eval()`, which has them hold `x`,
    before you evaluate the model or save it for use.

    Args:
        warmup_steps: The learning rate rises linearly over this many steps.

    The other arguments are those of `Adam`, but for `ema_decay`, and for
    `weight_update="nearest"` on 16-bit weights.

    Example:
        >>> p = np.zeros(1)
        >>> opt = oc.AdamWScheduleFree(p, lr=1)
        >>> for _ in range(3):
        ...     _ = opt.step(np.ones(1))
        >>> opt.eval()
        >>> p.round(4)  # The mean of -1, -2 and -3.
        array([-2.])
    """

    _flags = ("train_mode",)
    _train_mode = True

    def __init__(
        self,
        params: Tree,
        lr: Number = 2.5e-3,
        betas: tuple[Number, Number] = (0.9, 0.999),
        eps: Number = 1e-8,
        weight_decay: Number = 0.0,
        warmup_steps: Number = 0,
        r: Number = 0.0,
        weight_lr_power: Number = 2.0,
        **options: Unpack[Options],
    ) -> None:
        self._start(locals())

    def train(self) -> None:
        """Have the parameters hold the point at which gradients are to be taken."""
        self._switch(True)

    def eval(self) -> None:
        """Have the parameters hold the average, which is the trained model."""
        self._switch(False)

    def _switch(self, train_mode: bool) -> None:
        table, mode = self._table, MODES[train_mode]
        with table.lock, deferred_interrupts():
            if train_mode == self._train_mode:
                return
            weights = table.tree.unwrapped()
            table.engine.step(weights, table.defaults, table.overrides, {}, None, None, mode, False)
            self._train_mode = train_mode
            if torch := sys.modules.get("torch"):  # It keeps casts of the weights.
                torch.clear_autocast_cache()

    def step(
        self, grads: Tree, *, grad_scale: Number | None = None, grad_norm: Number | None = None
    ) -> StepInfo:
        with self._table.lock:
            if not self._train_mode:
                raise RuntimeError(REFUSAL)
            return super().step(grads, grad_scale=grad_scale, grad_norm=grad_norm)

    def reset(self) -> None:
        with self._table.lock, deferred_interrupts():
            super().reset()
            self._train_mode = True
