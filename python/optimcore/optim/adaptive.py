"""Optimizers that choose their own step sizes, for arrays of any library."""

import math
from typing import Unpack

from .._types import Number, Tree
from .base import Optimizer
from .options import Options


class Adafactor(Optimizer):
    """Adafactor, as `torch.optim.Adafactor` computes it. It keeps next to no state.

    Over the last two axes, `r` and `c` are running means of `g**2` for each row and each column,
    and `v = r * c / max(mean(r), eps[0])`. For a vector `v` is the running mean itself.

        u = g / max(sqrt(v), eps[0])
        size = min(lr, 1 / sqrt(t)) * max(rms(p), eps[1])
        p = p * (1 - lr * weight_decay) - size * u / max(1, rms(u) / d)

    Args:
        beta2_decay: Step `t` has the share `t**beta2_decay` in those means.
        eps: A first value of None means float32's epsilon, or float64's for such weights.
        d: The largest root mean square of `u`.

    The other arguments are those of `Adam`, but there are no moments for `state_dtype`.

    Example:
        >>> p = np.ones((2, 2))
        >>> _ = oc.Adafactor(p, lr=0.1).step(np.array([[1.0, 2.0], [-3.0, 6.0]]))
        >>> p.round(4).tolist()
        [[0.9, 0.9], [1.1, 0.9]]
    """

    def __init__(
        self,
        params: Tree,
        lr: Number = 1e-2,
        beta2_decay: Number = -0.8,
        eps: tuple[Number | None, Number] = (None, 1e-3),
        d: Number = 1.0,
        weight_decay: Number = 0.0,
        **options: Unpack[Options],
    ) -> None:
        self._start(locals())


class Prodigy(Optimizer):
    """Adam that estimates its step size `d` from all weights together, as prodigyopt computes it.

        m = beta1 * m + (1 - beta1) * d * g
        v = beta2 * v + (1 - beta2) * (d * g)**2
        s = beta3 * s + lr * d**2 / d0 * g
        n = beta3 * n + lr * d**2 / d0 * dot(g, p0 - p)    # p0 is the initial weight
        d_next = max(d, d_coef * n / sum(abs(s)))
        p -= lr * d * (m / (sqrt(v) + d_next * eps) + weight_decay * p)

    Args:
        lr: A factor on `d`, to leave at 1 or to schedule. It must be the same in all groups, or 0.
        beta3: None means `sqrt(betas[1])`.
        decouple: If False, the decay is added to the gradient.
        use_bias_correction: Multiply `lr` by Adam's correction.
        safeguard_warmup: Leave `lr` out of `s`, so that a warm-up does not inflate `d`.
        d0: The first `d`.
        d_coef: A factor on the estimate.
        growth_rate: The most that `d` grows by in a step, after its first rise.
        slice_p: Keep `s` and `p0` for only every `slice_p`-th element of row-major weights.

    The other arguments are those of `Adam`. All groups must have the same `betas`, `beta3`,
    `decouple`, `use_bias_correction`, `d0`, `d_coef` and `growth_rate`.

    Example:
        >>> p = np.zeros(1)
        >>> opt = oc.Prodigy(p)
        >>> for _ in range(300):
        ...     _ = opt.step(p - 1000)
        >>> p.round(-1)
        array([1000.])
    """

    def __init__(
        self,
        params: Tree,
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
        *,
        slice_p: int = 1,
        **options: Unpack[Options],
    ) -> None:
        self._start(locals())
