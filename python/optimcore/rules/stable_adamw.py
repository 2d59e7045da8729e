"""StableAdamW (Wortsman et al.)."""

from .. import rules as r


@r.rule(exp_avg=r.State(), exp_avg_sq=r.State(square=True), eps_sq=r.State("scalar"))
def stable_adamw(
    p: r.Value,
    g: r.Value,
    s: r.States,
    t: r.Value,
    *,
    lr: r.NonNegative,
    betas: r.Decay = (0.9, 0.99),
    weight_decay: r.NonNegative = 1e-2,
    eps: r.NonNegative = 1e-6,
    decouple_lr: bool = False,
    max_lr: r.InitialRate = None,
    kahan_sum: bool | None = None,
    triton: bool | None = None,
    gradient_release: bool = False,
) -> r.Value:
    """optimi's `StableAdamW`: AdamW, with Adafactor's clip on each tensor's learning rate.

    `kahan_sum` and `triton` have no effect: `weight_update` says how 16-bit weights are kept.
    """
    if gradient_release:
        raise ValueError("StableAdamW: in place of gradient_release, call step_in_backward()")
    # These rates keep both averages free of bias.
    beta1, beta2 = ((beta - beta**t) / (1 - beta**t) for beta in betas)
    s.exp_avg = beta1 * s.exp_avg + (1 - beta1) * g
    s.exp_avg_sq = beta2 * s.exp_avg_sq + (1 - beta2) * g * g
    s.eps_sq = r.where(t == 1, eps * eps, s.eps_sq)
    lr = lr / r.maximum(r.sqrt(r.mean(g * g / r.maximum(s.exp_avg_sq, s.eps_sq))), 1)
    decay = weight_decay * (lr / max_lr if decouple_lr else lr)
    return lr * (s.exp_avg / (r.sqrt(s.exp_avg_sq) + eps)) + decay * p
