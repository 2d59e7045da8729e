"""Adamax (Kingma and Ba, section 7)."""

from .. import rules as r


@r.rule(exp_avg=r.State(), exp_inf=r.State(square=True))
def adamax(
    p: r.Value,
    g: r.Value,
    s: r.States,
    t: r.Value,
    *,
    lr: r.NonNegative = 2e-3,
    betas: r.Decay = (0.9, 0.999),
    eps: r.NonNegative = 1e-8,
    weight_decay: r.NonNegative = 0,
) -> r.Value:
    """`torch.optim.Adamax`: Adam with a decaying maximum of |g| in place of the second moment."""
    beta1, beta2 = betas
    g = g + weight_decay * p
    s.exp_avg = beta1 * s.exp_avg + (1 - beta1) * g
    s.exp_inf = r.maximum(beta2 * s.exp_inf, abs(g) + eps)
    return lr / (1 - beta1**t) * (s.exp_avg / s.exp_inf)
