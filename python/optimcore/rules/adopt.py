"""ADOPT (Taniguchi et al.)."""

from .. import rules as r
from .timm_parts import cautious, decay_rate


@r.rule(exp_avg=r.State(), exp_avg_sq=r.State(square=True))
def adopt(
    p: r.Value,
    g: r.Value,
    s: r.States,
    t: r.Value,
    *,
    lr: r.NonNegative = 1e-3,
    betas: r.Decay = (0.9, 0.9999),
    eps: r.NonNegative = 1e-6,
    clip_exp: r.NonNegative = 0.333,
    weight_decay: r.NonNegative = 0.0,
    decoupled: bool = False,
    corrected_weight_decay: bool = False,
    caution: bool = False,
    max_lr_snapshot: r.InitialRate = None,
) -> r.Value:
    """timm's `Adopt`: normalises g by the last step's second moment, and then takes its momentum.

    The first step only sets the second moment.
    """
    beta1, beta2 = betas
    if not decoupled:
        g = g + weight_decay * p
    normalised = g / r.maximum(r.sqrt(s.exp_avg_sq), eps)
    if clip_exp is not None:
        limit = (t - 1) ** clip_exp
        normalised = r.clip(normalised, -limit, limit)
    s.exp_avg = r.where(t == 1, 0, beta1 * s.exp_avg + (1 - beta1) * normalised)
    s.exp_avg_sq = beta2 * s.exp_avg_sq + r.where(t == 1, 1, 1 - beta2) * g * g
    step = lr * (cautious(s.exp_avg, g) if caution else s.exp_avg)
    if not decoupled:
        return step
    return (
        step + (t > 1) * decay_rate(lr, corrected_weight_decay, max_lr_snapshot) * weight_decay * p
    )
