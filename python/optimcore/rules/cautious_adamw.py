"""Cautious AdamW (Liang et al.)."""

from .. import rules as r
from .timm_parts import cautious, decay_rate


@r.rule(
    exp_avg=r.State(),
    exp_avg_sq=r.State(square=True),
    max_exp_avg_sq=r.State(square=True, compress=False),
)
def cautious_adamw(
    p: r.Value,
    g: r.Value,
    s: r.States,
    t: r.Value,
    *,
    lr: r.NonNegative = 1e-3,
    betas: r.Decay = (0.9, 0.999),
    eps: r.NonNegative = 1e-8,
    weight_decay: r.NonNegative = 1e-2,
    amsgrad: bool = False,
    caution: bool = True,
    corrected_weight_decay: bool = False,
    clipping_threshold: r.Positive = None,
    max_lr_snapshot: r.InitialRate = None,
) -> r.Value:
    """timm's `AdamWLegacy(caution=True)`: AdamW, only where its step and the gradient agree."""
    beta1, beta2 = betas
    s.exp_avg = beta1 * s.exp_avg + (1 - beta1) * g
    s.exp_avg_sq = v = beta2 * s.exp_avg_sq + (1 - beta2) * g * g
    if amsgrad:
        s.max_exp_avg_sq = v = r.maximum(s.max_exp_avg_sq, v)
    denominator = r.sqrt(v) * r.rsqrt(1 - beta2**t) + eps
    step_size = lr / (1 - beta1**t)
    if clipping_threshold is not None:
        step_size /= r.maximum(r.rms(g / denominator) / clipping_threshold, 1)
    m = cautious(s.exp_avg, g) if caution else s.exp_avg
    decay = decay_rate(lr, corrected_weight_decay, max_lr_snapshot) * weight_decay
    return step_size * (m / denominator) + decay * p
