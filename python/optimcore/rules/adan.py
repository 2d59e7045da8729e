"""Adan (Xie et al.)."""

from .. import rules as r
from .timm_parts import cautious


@r.rule(
    exp_avg=r.State(),
    exp_avg_sq=r.State(square=True),
    exp_avg_diff=r.State(),
    neg_pre_grad=r.State(),
)
def adan(
    p: r.Value,
    g: r.Value,
    s: r.States,
    t: r.Value,
    *,
    lr: r.NonNegative = 1e-3,
    betas: r.Decay = (0.98, 0.92, 0.99),
    eps: r.NonNegative = 1e-8,
    weight_decay: r.NonNegative = 0.0,
    no_prox: bool = False,
    caution: bool = False,
) -> r.Value:
    """timm's `Adan`: Nesterov's momentum, from an average of the gradient's changes."""
    beta1, beta2, beta3 = betas
    change = r.where(t == 1, 0, g + s.neg_pre_grad)
    s.neg_pre_grad = -g
    s.exp_avg = beta1 * s.exp_avg + (1 - beta1) * g
    s.exp_avg_diff = beta2 * s.exp_avg_diff + (1 - beta2) * change
    s.exp_avg_sq = beta3 * s.exp_avg_sq + (1 - beta3) * (g + beta2 * change) ** 2
    m = cautious(s.exp_avg, g) if caution else s.exp_avg
    direction = lr / (1 - beta1**t) * m + lr * beta2 / (1 - beta2**t) * s.exp_avg_diff
    step = direction / (r.sqrt(s.exp_avg_sq) * r.rsqrt(1 - beta3**t) + eps) + lr * weight_decay * p
    return step if no_prox else step * (1 / (1 + lr * weight_decay))
