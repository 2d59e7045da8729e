"""AdaBelief (Zhuang et al.)."""

from .. import rules as r


@r.rule(
    exp_avg=r.State(),
    exp_avg_var=r.State(square=True),
    max_exp_avg_var=r.State(square=True, compress=False),
)
def adabelief(
    p: r.Value,
    g: r.Value,
    s: r.States,
    t: r.Value,
    *,
    lr: r.NonNegative = 1e-3,
    betas: r.Decay = (0.9, 0.999),
    eps: r.NonNegative = 1e-16,
    weight_decay: r.NonNegative = 0,
    amsgrad: bool = False,
    decoupled_decay: bool = True,
    fixed_decay: bool = False,
    rectify: bool = True,
    degenerated_to_sgd: bool = True,
) -> r.Value:
    """timm's `AdaBelief`: Adam, with the variance of g around its momentum as the second moment."""
    beta1, beta2 = betas
    if not decoupled_decay:
        g = g + weight_decay * p
    s.exp_avg = m = beta1 * s.exp_avg + (1 - beta1) * g
    s.exp_avg_var = v = beta2 * s.exp_avg_var + (1 - beta2) * (g - m) ** 2 + eps
    if amsgrad:
        s.max_exp_avg_var = r.maximum(s.max_exp_avg_var, v)
    step_size = lr / (1 - beta1**t)
    if rectify:  # As in RAdam, the variance counts only once it rests on enough samples.
        most = 2 / (1 - beta2) - 1
        n = most - 2 * t * beta2**t / (1 - beta2**t)
        squared = (1 - beta2**t) * (n - 4) / (most - 4) * (n - 2) / n * most / (most - 2)
        adaptive = step_size * r.sqrt(squared) / (r.sqrt(v) + eps)
        step = r.where(n >= 5, adaptive, step_size if degenerated_to_sgd else 0) * m
    else:
        v = s.max_exp_avg_var if amsgrad else v
        step = step_size * (m / (r.sqrt(v) * r.rsqrt(1 - beta2**t) + eps))
    return step + (1 if fixed_decay else lr) * weight_decay * p if decoupled_decay else step
