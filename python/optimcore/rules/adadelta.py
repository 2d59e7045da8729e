"""Adadelta (Zeiler)."""

from .. import rules as r


@r.rule(square_avg=r.State(square=True), acc_delta=r.State(square=True))
def adadelta(
    p: r.Value,
    g: r.Value,
    s: r.States,
    t: r.Value,
    *,
    lr: r.NonNegative = 1.0,
    rho: r.Fraction = 0.9,
    eps: r.NonNegative = 1e-6,
    weight_decay: r.NonNegative = 0,
) -> r.Value:
    """`torch.optim.Adadelta`: scales g by the size of recent steps over recent gradients'."""
    g = g + weight_decay * p
    s.square_avg = rho * s.square_avg + (1 - rho) * g * g
    delta = r.sqrt(s.acc_delta + eps) * r.rsqrt(s.square_avg + eps) * g
    s.acc_delta = rho * s.acc_delta + (1 - rho) * delta * delta
    return lr * delta
