"""The optimizers in plain float64 numpy, written from their definitions."""

import numpy as np

import optimcore as oc
import shipped_reference
from libraries import F32, F64
from listwise_reference import LISTWISE, for_one_weight
from muon_reference import step_matrices
from optimcore.rules.shipped import SHIPPED


def norm(*arrays):
    return np.sqrt(sum(np.sum(np.square(a.astype(F64))) for a in arrays))


def adam(p, g, s, t, lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.0, amsgrad=False):
    g = g + weight_decay * p
    m = s["exp_avg"] = betas[0] * s.get("exp_avg", 0) + (1 - betas[0]) * g
    v = s["exp_avg_sq"] = betas[1] * s.get("exp_avg_sq", 0) + (1 - betas[1]) * g**2
    if amsgrad:
        v = s["max_exp_avg_sq"] = np.maximum(s.get("max_exp_avg_sq", 0), v)
    return p - lr * (m / (1 - betas[0] ** t)) / (np.sqrt(v / (1 - betas[1] ** t)) + eps)


def adamw(p, g, s, t, lr=1e-3, weight_decay=0.01, **others):
    return adam(p * (1 - lr * weight_decay), g, s, t, lr, **others)


def with_decay(rule):
    """Gives an Adam-like rule the two kinds of weight decay."""

    def decayed(p, g, s, t, weight_decay=0.0, decoupled_weight_decay=False, **options):
        if not decoupled_weight_decay:
            return rule(p, g + weight_decay * p, s, t, **options)
        return rule(p * (1 - options["lr"] * weight_decay), g, s, t, **options)

    return decayed


@with_decay
def nadam(p, g, s, t, lr=2e-3, betas=(0.9, 0.999), eps=1e-8, momentum_decay=4e-3):
    adam(p, g, s, t, betas=betas)
    mu = betas[0] * (1 - 0.5 * 0.96 ** (np.arange(1, t + 2) * momentum_decay))
    s["mu_product"] = mu[:-1].prod()
    m = mu[-1] * s["exp_avg"] / (1 - mu.prod()) + (1 - mu[-2]) * g / (1 - s["mu_product"])
    return p - lr * m / (np.sqrt(s["exp_avg_sq"] / (1 - betas[1] ** t)) + eps)


@with_decay
def radam(p, g, s, t, lr=1e-3, betas=(0.9, 0.999), eps=1e-8):
    adam(p, g, s, t, betas=betas)
    step, most = s["exp_avg"] / (1 - betas[0] ** t), 2 / (1 - betas[1]) - 1
    rho = most - 2 * t * betas[1] ** t / (1 - betas[1] ** t)
    if rho > 5:
        r = np.sqrt((rho - 4) * (rho - 2) * most / ((most - 4) * (most - 2) * rho))
        step = step * r * np.sqrt(1 - betas[1] ** t) / (np.sqrt(s["exp_avg_sq"]) + eps)
    return p - lr * step


def ademamix(
    p, g, s, t, lr=1e-3, betas=(0.9, 0.999, 0.9999), alpha=5, t_alpha=None, t_beta3=None, **others
):
    half_lives = 1 / np.log(betas[::2])
    beta3 = np.exp(1 / np.interp(t, [0, t_beta3], half_lives)) if t_beta3 else betas[2]
    slow = s["exp_avg_slow"] = beta3 * s.get("exp_avg_slow", 0) + (1 - beta3) * g
    p = adamw(p, g, s, t, lr, betas=betas, **others)
    root = np.sqrt(s["exp_avg_sq"] / (1 - betas[1] ** t)) + others.get("eps", 1e-8)
    return p - lr * alpha * min(t / (t_alpha or t), 1) * slow / root


def adafactor(p, g, s, t, lr=1e-2, beta2_decay=-0.8, eps=(None, 1e-3), d=1.0, weight_decay=0.0):
    def moved(name, mean):
        s[name] = (1 - t**beta2_decay) * s.get(name, 0) + t**beta2_decay * mean
        return s[name]

    if p.size == 0:
        return p
    least = np.finfo(F32).eps if eps[0] is None else eps[0]
    if p.ndim < 2:
        v = moved("variance", g**2)
    else:
        r = moved("row_var", np.mean(g**2, -1, keepdims=True))
        c = moved("col_var", np.mean(g**2, -2, keepdims=True))
        v = r * c / np.maximum(r.mean(-2, keepdims=True), least)
    u = g / np.maximum(np.sqrt(v), least)
    size = min(lr, t**-0.5) * max(norm(p) / p.size**0.5, eps[1])
    return p * (1 - lr * weight_decay) - size * u / max(1, norm(u) / u.size**0.5 / d)


def transformers_adafactor(p, g, s, t, lr, eps, clip_threshold, decay_rate, beta1, **options):
    def moved(name, mean):
        s[name] = (1 - t**decay_rate) * s.get(name, 0) + t**decay_rate * mean
        return s[name]

    square = g**2 + eps[0]
    if p.ndim < 2:
        v = moved("variance", square)
    else:
        r = moved("row_var", square.mean(-1, keepdims=True))
        v = r * moved("col_var", square.mean(-2, keepdims=True)) / r.mean(-2, keepdims=True)
    if options["relative_step"]:
        lr = min(1e-6 * t if options["warmup_init"] else 1e-2, t**-0.5)
    if options["scale_parameter"]:
        lr *= max(norm(p) / p.size**0.5, eps[1])
    u = g / np.sqrt(v)
    u = lr * u / max(1, norm(u) / u.size**0.5 / clip_threshold)
    if beta1 is not None:
        u = s["exp_avg"] = beta1 * s.get("exp_avg", 0) + (1 - beta1) * u
    return p * (1 - lr * options["weight_decay"]) - u


def sgd(p, g, s, t, lr=1e-3, momentum=0.0, dampening=0.0, weight_decay=0.0, nesterov=False):
    g = g + weight_decay * p
    if momentum:
        buffer = g if t == 1 else momentum * s["momentum_buffer"] + (1 - dampening) * g
        s["momentum_buffer"] = buffer
        g = g + momentum * buffer if nesterov else buffer
    return p - lr * g


def adapts(adapt, weight_decay):
    return {"always": True, "never": False, "decayed": weight_decay != 0}[adapt]


def lamb(
    p,
    g,
    s,
    t,
    lr=1e-3,
    betas=(0.9, 0.999),
    eps=1e-6,
    weight_decay=0.01,
    max_trust_ratio=10.0,
    adapt="always",
    use_adam=True,
):
    u = -adam(0, g, s, t, 1, betas, eps)
    if not use_adam:
        del s["exp_avg_sq"]
        u = s["exp_avg"] / (1 - betas[0] ** t)
    u = u + weight_decay * p
    if adapts(adapt, weight_decay) and norm(p) and norm(u):
        u = u * min(norm(p) / norm(u), max_trust_ratio or np.inf)
    return p - lr * u


def lars(
    p,
    g,
    s,
    t,
    lr=0.1,
    momentum=0.9,
    weight_decay=1e-4,
    trust_coefficient=1e-3,
    eps=1e-8,
    nesterov=False,
    adapt="always",
    trust_clip=False,
    variant="timm",
):
    d = g + weight_decay * p
    q = 1
    if adapts(adapt, weight_decay):
        size, extra = (norm(g), weight_decay * norm(p)) if variant == "timm" else (norm(d), 0)
        if norm(p) and size:
            q = trust_coefficient * norm(p) / (size + extra + eps)
        if trust_clip:
            q = min(q / lr, 1)
    if variant == "timm":
        return sgd(p, q * d, s, t, lr, momentum, nesterov=nesterov)
    trace = s["trace"] = momentum * s.get("trace", 0) + lr * q * d
    return p - (lr * q * d + momentum * trace if nesterov else trace)


def lion(p, g, s, t, lr=1e-4, betas=(0.9, 0.99), weight_decay=0.0):
    m = s.get("exp_avg", 0)
    s["exp_avg"] = betas[1] * m + (1 - betas[1]) * g
    return p - lr * (np.sign(betas[0] * m + (1 - betas[0]) * g) + weight_decay * p)


def rmsprop(p, g, s, t, lr=1e-2, alpha=0.99, eps=1e-8, weight_decay=0, momentum=0, centered=False):
    g = g + weight_decay * p
    variance = s["square_avg"] = alpha * s.get("square_avg", 0) + (1 - alpha) * g**2
    if centered:
        s["grad_avg"] = alpha * s.get("grad_avg", 0) + (1 - alpha) * g
        variance = np.maximum(variance - s["grad_avg"] ** 2, 0)
    return sgd(p, g / (np.sqrt(variance) + eps), s, t, lr, momentum)


def adagrad(
    p, g, s, t, lr=1e-2, lr_decay=0, weight_decay=0, initial_accumulator_value=0, eps=1e-10
):
    g = g + weight_decay * p
    s["sum"] = s.get("sum", initial_accumulator_value) + g**2
    return p - lr / (1 + (t - 1) * lr_decay) * g / (np.sqrt(s["sum"]) + eps)


def muon(
    p,
    g,
    s,
    t,
    lr=1e-3,
    weight_decay=0.1,
    use_muon=None,
    adamw_betas=(0.9, 0.95),
    adamw_eps=1e-8,
    batch_axes=0,
    **others,
):
    if use_muon is False or p.ndim < batch_axes + 2:
        return adamw(p, g, s, t, lr, weight_decay, betas=adamw_betas, eps=adamw_eps)
    return step_matrices(p, g, s, lr, weight_decay, batch_axes, **others)


#: transformers' Adafactor has no plain class.
RULES = {
    name: for_one_weight(LISTWISE[name]) if name in LISTWISE else globals()[name.lower()]
    for name in oc._core.schemas
    if name != "transformers.Adafactor"
} | {name: getattr(shipped_reference, name.lower()) for name in SHIPPED}
SCHEMAS = oc._core.schemas | {name: rule.schema for name, rule in SHIPPED.items()}

#: Each rule with every piece of state that it can have.
STATEFUL = [
    ("Adam", {"lr": 0.01, "amsgrad": True}),
    ("AdamW", {"lr": 0.01}),
    ("NAdam", {"lr": 0.01}),
    ("RAdam", {"lr": 0.01}),
    ("SGD", {"lr": 0.01, "momentum": 0.9}),
    ("LAMB", {"lr": 0.01}),
    ("LARS", {"lr": 1.0, "trust_coefficient": 0.01}),
    ("Lion", {"lr": 0.01, "betas": (0.8731, 0.99)}),  # Round numbers make ties in its sign.
    ("RMSprop", {"lr": 0.001, "momentum": 0.5, "centered": True}),
    ("Adagrad", {"lr": 0.01}),
    ("Muon", {"lr": 0.01, "batch_axes": 0, "normuon_beta": 0.9}),
    ("AdEMAMix", {"lr": 0.01}),
    ("AdamWScheduleFree", {"lr": 0.01}),
    ("Adafactor", {"eps": (1e-12, 1e-3)}),
    ("Prodigy", {"d0": 0.01}),
    *shipped_reference.STATEFUL,
]

#: Those with moments that `state_dtype` applies to.
COMPRESSIBLE = [(rule, options) for rule, options in STATEFUL if rule != "Adafactor"]

#: Those whose bits do not depend on a matrix's layout.
WITHOUT_PRODUCTS = [(rule, options) for rule, options in COMPRESSIBLE if rule != "Muon"]

#: Their sums follow memory order, which float64 shows.
WITH_SUMS = ("LAMB", "LARS", "Adafactor", "Prodigy", "CAME", "StableAdamW")

#: Every option of every rule, at a value where it matters.
CONFIGS = [
    *STATEFUL,
    *shipped_reference.CONFIGS,
    ("Adam", {}),
    ("Adam", {"lr": 0.02, "betas": (0.5, 0.7), "eps": 1e-2, "weight_decay": 0.1}),
    ("Adam", {"betas": (0.0, 0.0), "eps": 1e-3, "maximize": True}),
    ("AdamW", {"lr": 0.02, "betas": (0.8, 0.6), "weight_decay": 0.3, "amsgrad": True}),
    ("AdamW", {"lr": 0.01, "maximize": True, "max_grad_norm": 0.5, "eps": 1e-3}),
    ("NAdam", {"betas": (0.5, 0.7), "eps": 0.01, "weight_decay": 0.1, "momentum_decay": 2}),
    ("NAdam", {"lr": 0.02, "weight_decay": 0.3, "decoupled_weight_decay": True, "maximize": True}),
    ("RAdam", {"betas": (0.5, 0.8), "eps": 0.01, "weight_decay": 0.1}),
    ("RAdam", {"lr": 0.02, "weight_decay": 0.3, "decoupled_weight_decay": True, "maximize": True}),
    ("SGD", {"lr": 0.1, "dampening": 0.5}),
    ("SGD", {"lr": 0.01, "momentum": 0.8, "dampening": 0.3, "weight_decay": 0.1}),
    ("SGD", {"lr": 0.01, "momentum": 0.9, "nesterov": True, "maximize": True}),
    ("SGD", {"lr": 0.5, "weight_decay": 0.01, "max_grad_norm": 2.0, "skip_nonfinite": True}),
    ("LAMB", {"lr": 0.05, "max_trust_ratio": None, "betas": (0.7, 0.8), "eps": 0.0}),
    ("LAMB", {"lr": 0.05, "max_trust_ratio": 0.5, "max_grad_norm": 1.0, "maximize": True}),
    ("LAMB", {"lr": 0.05, "use_adam": False, "betas": (0.9, 0), "adapt": "decayed"}),
    ("LAMB", {"lr": 0.05, "adapt": "decayed", "weight_decay": 0}),
    ("LAMB", {"lr": 0.05, "adapt": "never", "weight_decay": 0.2}),
    ("LARS", {"trust_coefficient": 0.02, "trust_clip": True, "weight_decay": 0.1}),
    ("LARS", {"trust_coefficient": 0.1, "nesterov": True, "eps": 0.1, "max_grad_norm": 1.0}),
    ("LARS", {"trust_coefficient": 0.1, "variant": "optax", "weight_decay": 0.1}),
    ("LARS", {"trust_coefficient": 0.1, "variant": "optax", "nesterov": True, "maximize": True}),
    ("LARS", {"momentum": 0, "adapt": "decayed", "weight_decay": 0}),
    ("LARS", {"adapt": "never", "trust_clip": True, "lr": 2.0, "momentum": 0.1}),
    ("Lion", {"lr": 0.01, "betas": (0.25, 0.8), "weight_decay": 0.3, "maximize": True}),
    ("RMSprop", {"alpha": 0.8, "eps": 0.01, "weight_decay": 0.1, "maximize": True}),
    ("Adagrad", {"lr_decay": 0.1, "weight_decay": 0.1, "initial_accumulator_value": 2, "eps": 0.1}),
    ("Adagrad", {"lr": 0.1, "maximize": True}),
    ("Muon", {"batch_axes": 1, "weight_decay": 0.5, "adamw_betas": (0.5, 0.7), "adamw_eps": 0.1}),
    ("Muon", {"batch_axes": 0, "momentum": 0.6, "nesterov": False, "eps": 5.0, "ns_steps": 3}),
    ("Muon", {"batch_axes": 0, "ns_coefficients": "polar_express", "max_grad_norm": 1.0}),
    ("Muon", {"batch_axes": 1, "split": 2, "adjust_lr_fn": "match_rms_adamw", "maximize": True}),
    ("Muon", {"batch_axes": 1, "split": (1, 3), "adjust_lr_fn": "spectral_unclamped"}),
    ("Muon", {"batch_axes": 0, "ns_coefficients": [(3, -4, 2), (2, -1.5, 0.5)], "ema_decay": 0.5}),
    ("Muon", {"batch_axes": 1, "normuon_beta": 0.5, "cautious_decay": True, "weight_decay": 0.01}),
    ("Muon", {"batch_axes": 0, "transposed": True, "normuon_beta": 0.5}),
    ("Muon", {"batch_axes": 1, "transposed": True, "adjust_lr_fn": "spectral_unclamped"}),
    ("Muon", {"lr": 0.01, "use_muon": False}),
    ("AdEMAMix", {"betas": (0.5, 0.7, 0.9), "alpha": 2, "eps": 0.01, "weight_decay": 0.3}),
    ("AdEMAMix", {"betas": (0.5, 0.9, 0.95), "t_alpha": 5, "t_beta3": 7, "maximize": True}),
    ("AdamWScheduleFree", {"betas": (0.5, 0.7), "eps": 0.01, "weight_decay": 0.3, "r": 1.5}),
    ("AdamWScheduleFree", {"warmup_steps": 5, "weight_lr_power": 0.5, "maximize": True}),
    ("AdamWScheduleFree", {"lr": 0.1, "max_grad_norm": 1.0, "skip_nonfinite": True}),
    ("Adafactor", {"lr": 0.4, "beta2_decay": -0.3, "d": 1.2, "eps": (0.05, 2.0)}),
    ("Adafactor", {"weight_decay": 0.3, "eps": (1e-12, 0), "maximize": True, "ema_decay": 0.5}),
    ("Adafactor", {"eps": (1e-4, 1e-3), "max_grad_norm": 1.0}),
    ("Prodigy", {"d0": 0.1, "lr": 0.5, "betas": (0.5, 0.8), "eps": 0.01, "weight_decay": 0.1}),
    ("Prodigy", {"d0": 0.01, "d_coef": 30, "growth_rate": 1.05, "beta3": 0.5, "slice_p": 3}),
    ("Prodigy", {"d0": 0.01, "weight_decay": 3, "decouple": False, "use_bias_correction": True}),
    ("Prodigy", {"d0": 0.01, "lr": 0.5, "d_coef": 30, "safeguard_warmup": True, "maximize": True}),
    ("Prodigy", {"d0": 0.001, "betas": (0.0, 0.9), "max_grad_norm": 1.0, "ema_decay": 0.5}),
    ("AdamW", {"lr": 0.05, "ema_decay": 0.8}),
    ("LAMB", {"lr": 0.05, "ema_decay": 0.5}),
    ("LARS", {"trust_coefficient": 0.1, "ema_decay": 0.99}),
]


def with_average(rule, options):
    return options if rule == "AdamWScheduleFree" else options | {"ema_decay": 0.5}


def config_id(value):
    return value if isinstance(value, str) else ",".join(f"{k}={v}" for k, v in value.items())
