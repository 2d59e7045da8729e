"""CAME (Luo et al.)."""

from .. import rules as r


def inverse_root(rows: r.Value, columns: r.Value) -> r.Value:
    """Of the matrix of rank one that has these means along its rows and its columns."""
    return r.rsqrt(rows / r.mean(rows, -2)) * r.rsqrt(columns)


@r.rule(
    exp_avg=r.State(),
    exp_avg_sq=r.State(square=True),
    exp_avg_sq_row=r.State("rows"),
    exp_avg_sq_col=r.State("columns"),
    exp_avg_res_row=r.State("rows"),
    exp_avg_res_col=r.State("columns"),
    RMS=r.State("scalar"),
)
def came(
    p: r.Value,
    g: r.Value,
    s: r.States,
    t: r.Value,
    *,
    lr: r.NonNegative = None,
    eps: r.NonNegative = (1e-30, 1e-16),
    clip_threshold: r.Positive = 1.0,
    betas: r.Fraction = (0.9, 0.999, 0.9999),
    weight_decay: r.NonNegative = 0.0,
) -> r.Value:
    """came-pytorch's `CAME`: Adafactor, slowed down where its update strays from the momentum."""
    beta1, beta2, beta3 = betas
    s.RMS = r.rms(p)  # The source reports it.
    if p.ndim < 2:
        s.exp_avg_sq = beta2 * s.exp_avg_sq + (1 - beta2) * (g * g + eps[0])
        u = g * r.rsqrt(s.exp_avg_sq)
    else:
        s.exp_avg_sq_row = beta2 * s.exp_avg_sq_row + (1 - beta2) * (r.mean(g * g, -1) + eps[0])
        s.exp_avg_sq_col = beta2 * s.exp_avg_sq_col + (1 - beta2) * (r.mean(g * g, -2) + eps[0])
        u = g * inverse_root(s.exp_avg_sq_row, s.exp_avg_sq_col)
    u = u * (1 / r.maximum(r.rms(u) / clip_threshold, 1))
    s.exp_avg = m = beta1 * s.exp_avg + (1 - beta1) * u
    if p.ndim >= 2:
        strays = (u - m) ** 2
        s.exp_avg_res_row = beta3 * s.exp_avg_res_row + (1 - beta3) * (r.mean(strays, -1) + eps[1])
        s.exp_avg_res_col = beta3 * s.exp_avg_res_col + (1 - beta3) * (r.mean(strays, -2) + eps[1])
        m = m * inverse_root(s.exp_avg_res_row, s.exp_avg_res_col)
    return lr * m + lr * weight_decay * p
