"""The rules that are shipped in Python, in plain float64 numpy, written from their papers."""

import numpy as np


def moved(s, name, beta, sample):
    s[name] = beta * s.get(name, 0) + (1 - beta) * sample
    return s[name]


def mean(x, axis=None):
    """NaN for no elements, without a warning."""
    with np.errstate(invalid="ignore"):
        return np.sum(x, axis) / np.float64(np.size(x) if axis is None else x.shape[axis])


def masked(m, g, caution):
    agrees = m * g > 0
    return m * agrees / max(mean(agrees), 1e-3) if caution else m


def adamax(p, g, s, t, lr=2e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=0):
    g = g + weight_decay * p
    s["exp_inf"] = np.maximum(betas[1] * s.get("exp_inf", 0), np.abs(g) + eps)
    return p - lr * moved(s, "exp_avg", betas[0], g) / (1 - betas[0] ** t) / s["exp_inf"]


def adadelta(p, g, s, t, lr=1.0, rho=0.9, eps=1e-6, weight_decay=0):
    g = g + weight_decay * p
    delta = g * np.sqrt((s.get("acc_delta", 0) + eps) / (moved(s, "square_avg", rho, g**2) + eps))
    moved(s, "acc_delta", rho, delta**2)
    return p - lr * delta


def decayed(p, lr, weight_decay, corrected_weight_decay=False, max_lr_snapshot=None):
    correction = lr / (max_lr_snapshot or lr) if corrected_weight_decay else 1
    return p * (1 - lr * correction * weight_decay)


def cautiousadamw(
    p,
    g,
    s,
    t,
    lr=1e-3,
    betas=(0.9, 0.999),
    eps=1e-8,
    weight_decay=1e-2,
    amsgrad=False,
    caution=True,
    clipping_threshold=None,
    **decay,
):
    m, v = moved(s, "exp_avg", betas[0], g), moved(s, "exp_avg_sq", betas[1], g**2)
    if amsgrad:
        v = s["max_exp_avg_sq"] = np.maximum(s.get("max_exp_avg_sq", 0), v)
    root = np.sqrt(v / (1 - betas[1] ** t)) + eps
    if clipping_threshold:
        root = root * max(1, mean((g / root) ** 2) ** 0.5 / clipping_threshold)
    step = lr * masked(m, g, caution) / (1 - betas[0] ** t) / root
    return decayed(p, lr, weight_decay, **decay) - step


def adopt(
    p,
    g,
    s,
    t,
    lr=1e-3,
    betas=(0.9, 0.9999),
    eps=1e-6,
    clip_exp=0.333,
    weight_decay=0.0,
    decoupled=False,
    caution=False,
    **decay,
):
    g = g if decoupled else g + weight_decay * p
    if t == 1:
        s.update(exp_avg=0 * g, exp_avg_sq=g**2)
        return p
    limit = np.inf if clip_exp is None else (t - 1) ** clip_exp
    u = np.clip(g / np.maximum(np.sqrt(s["exp_avg_sq"]), eps), -limit, limit)
    m = moved(s, "exp_avg", betas[0], u)
    moved(s, "exp_avg_sq", betas[1], g**2)
    return decayed(p, lr, weight_decay * decoupled, **decay) - lr * masked(m, g, caution)


def adan(
    p,
    g,
    s,
    t,
    lr=1e-3,
    betas=(0.98, 0.92, 0.99),
    eps=1e-8,
    weight_decay=0.0,
    no_prox=False,
    caution=False,
):
    change, s["neg_pre_grad"] = g + s.get("neg_pre_grad", -g), -g
    m = masked(moved(s, "exp_avg", betas[0], g), g, caution) / (1 - betas[0] ** t)
    d = moved(s, "exp_avg_diff", betas[1], change) / (1 - betas[1] ** t)
    n = moved(s, "exp_avg_sq", betas[2], (g + betas[1] * change) ** 2) / (1 - betas[2] ** t)
    step = lr * (m + betas[1] * d) / (np.sqrt(n) + eps)
    return decayed(p, lr, weight_decay) - step if no_prox else (p - step) / (1 + lr * weight_decay)


def adabelief(
    p,
    g,
    s,
    t,
    lr=1e-3,
    betas=(0.9, 0.999),
    eps=1e-16,
    weight_decay=0,
    amsgrad=False,
    decoupled_decay=True,
    fixed_decay=False,
    rectify=True,
    degenerated_to_sgd=True,
):
    if decoupled_decay:
        p = decayed(p, 1 if fixed_decay else lr, weight_decay)
    else:
        g = g + weight_decay * p
    m = moved(s, "exp_avg", betas[0], g)
    v = s["exp_avg_var"] = moved(s, "exp_avg_var", betas[1], (g - m) ** 2) + eps
    if amsgrad:
        s["max_exp_avg_var"] = np.maximum(s.get("max_exp_avg_var", 0), v)
    step, unbiased = lr * m / (1 - betas[0] ** t), 1 - betas[1] ** t
    if not rectify:
        return p - step / (np.sqrt(s.get("max_exp_avg_var", v) / unbiased) + eps)
    most = 2 / (1 - betas[1]) - 1
    rho = most - 2 * t * betas[1] ** t / unbiased
    if rho < 5:
        return p - step * degenerated_to_sgd
    r = np.sqrt((rho - 4) * (rho - 2) * most / ((most - 4) * (most - 2) * rho))
    return p - step * r * np.sqrt(unbiased) / (np.sqrt(v) + eps)


def stableadamw(
    p, g, s, t, lr, betas=(0.9, 0.99), weight_decay=1e-2, eps=1e-6, decouple_lr=False, max_lr=None
):
    rates = [beta * (1 - beta ** (t - 1)) / (1 - beta**t) for beta in betas]
    m, v = moved(s, "exp_avg", rates[0], g), moved(s, "exp_avg_sq", rates[1], g**2)
    rate = lr / max(
        1, mean(g**2 / np.maximum(v, s.setdefault("eps_sq", np.float64(eps**2)))) ** 0.5
    )
    p = decayed(p, rate / (max_lr or lr) if decouple_lr else rate, weight_decay)
    return p - rate * m / (np.sqrt(v) + eps)


def came(
    p,
    g,
    s,
    t,
    lr,
    eps=(1e-30, 1e-16),
    clip_threshold=1.0,
    betas=(0.9, 0.999, 0.9999),
    weight_decay=0.0,
):
    def factored(name, beta, x):
        rows, columns = (
            moved(s, f"{name}_{k}", beta, mean(x, a)) for k, a in (("row", -1), ("col", -2))
        )
        return rows[..., None] * columns[..., None, :] / mean(rows, -1)[..., None, None]

    s["RMS"] = mean(p**2) ** 0.5
    if p.ndim < 2:
        u = g / np.sqrt(moved(s, "exp_avg_sq", betas[1], g**2 + eps[0]))
    else:
        u = g / np.sqrt(factored("exp_avg_sq", betas[1], g**2 + eps[0]))
    u = u / max(1, mean(u**2) ** 0.5 / clip_threshold)
    m = moved(s, "exp_avg", betas[0], u)
    if p.ndim >= 2:
        m = m / np.sqrt(factored("exp_avg_res", betas[2], (u - m) ** 2 + eps[1]))
    return decayed(p, lr, weight_decay) - lr * m


STATEFUL = [
    ("CAME", {"lr": 1e-4}),
    ("StableAdamW", {"lr": 0.01}),
    # With 0.9, values of few bits would give a momentum of zero, whose sign rounding decides.
    ("CautiousAdamW", {"lr": 0.01, "betas": (0.87, 0.999), "amsgrad": True}),
    ("Adopt", {"lr": 0.01}),
    ("Adan", {"lr": 0.01}),
    ("AdaBelief", {"lr": 0.01, "rectify": False, "amsgrad": True}),
    ("Adamax", {"lr": 0.01}),
    ("Adadelta", {"lr": 1.0}),
]

CORRECTED = {"corrected_weight_decay": True, "max_lr_snapshot": 0.05, "weight_decay": 0.3}
#: With those, every option at a value where it matters.
CONFIGS = [
    ("CAME", {"lr": 0.01, "eps": (0.01, 0.1), "clip_threshold": 2, "betas": (0.5, 0.7, 0.8)}),
    ("CAME", {"lr": 1e-3, "weight_decay": 0.3, "maximize": True, "ema_decay": 0.5}),
    ("StableAdamW", {"lr": 0.01, "betas": (0.5, 0.7), "eps": 0.01, "maximize": True}),
    ("StableAdamW", {"lr": 0.01, "weight_decay": 1e-4, "decouple_lr": True, "max_lr": 0.05}),
    ("CautiousAdamW", {"betas": (0.5, 0.7), "eps": 0.01, "amsgrad": True, "maximize": True}),
    ("CautiousAdamW", {"lr": 0.01, "caution": False, "clipping_threshold": 0.5} | CORRECTED),
    ("Adopt", {"betas": (0.5, 0.7), "eps": 0.1, "clip_exp": None, "weight_decay": 0.1}),
    ("Adopt", {"clip_exp": 0.1, "decoupled": True, "caution": True, "maximize": True} | CORRECTED),
    ("Adan", {"betas": (0.5, 0.6, 0.7), "eps": 0.01, "weight_decay": 0.3, "maximize": True}),
    ("Adan", {"lr": 0.01, "weight_decay": 0.3, "no_prox": True, "caution": True}),
    (
        "AdaBelief",
        {"betas": (0.5, 0.8), "eps": 0.01, "weight_decay": 0.1, "decoupled_decay": False},
    ),
    ("AdaBelief", {"weight_decay": 0.01, "fixed_decay": True, "degenerated_to_sgd": False}),
    ("AdaBelief", {"betas": (0.5, 0.7), "rectify": False, "amsgrad": True, "maximize": True}),
    ("Adamax", {"betas": (0.5, 0.7), "eps": 0.01, "weight_decay": 0.1, "maximize": True}),
    ("Adadelta", {"lr": 0.5, "rho": 0.6, "eps": 0.01, "weight_decay": 0.1, "maximize": True}),
]
