"""In float64 numpy, the rules whose groups have state.

Each steps the weights `p` that have gradients `g`. Those two and `s`, which has each weight's
state, are indexed alike.
"""

import numpy as np


def adamwschedulefree(
    p,
    g,
    s,
    group,
    lr=2.5e-3,
    betas=(0.9, 0.999),
    eps=1e-8,
    weight_decay=0.0,
    warmup_steps=0,
    r=0.0,
    weight_lr_power=2.0,
):
    """As in the paper, by way of the average `x`."""
    k = group["k"] = group.get("k", 0) + 1
    lr = group["scheduled_lr"] = lr * min(k / max(warmup_steps, 1), 1)
    group["lr_max"] = max(group.get("lr_max", 0), lr)
    weight = k**r * group["lr_max"] ** weight_lr_power
    group["weight_sum"] = group.get("weight_sum", 0) + weight
    share = weight and weight / group["weight_sum"]
    for i in g:
        z = s[i].get("z", p[i])
        x = (p[i] - (1 - betas[0]) * z) / betas[0]
        v = s[i]["exp_avg_sq"] = betas[1] * s[i].get("exp_avg_sq", 0) + (1 - betas[1]) * g[i] ** 2
        u = g[i] / (np.sqrt(v / (1 - betas[1] ** k)) + eps) + weight_decay * p[i]
        z = s[i]["z"] = z - lr * u
        p[i] = betas[0] * (x + share * (z - x)) + (1 - betas[0]) * z


def prodigy(
    p,
    g,
    s,
    group,
    lr=1.0,
    betas=(0.9, 0.999),
    beta3=None,
    eps=1e-8,
    weight_decay=0.0,
    decouple=True,
    use_bias_correction=False,
    safeguard_warmup=False,
    d0=1e-6,
    d_coef=1.0,
    growth_rate=np.inf,
    slice_p=1,
    each=None,
):
    """`each` has every weight's options, if its group has its own."""
    common = {"eps": eps, "weight_decay": weight_decay, "slice_p": slice_p}
    each = each or dict.fromkeys(g, common | {"safeguard_warmup": safeguard_warmup})

    def sampled(x):
        return x.reshape(-1)[::slice_p] if slice_p > 1 else x

    beta3 = np.sqrt(betas[1]) if beta3 is None else beta3
    d, k = group.get("d", d0), group.get("k", 0) + 1
    if use_bias_correction:
        lr *= np.sqrt(1 - betas[1] ** k) / (1 - betas[0] ** k)
    numerator, denominator, m = beta3 * group.get("d_numerator", 0), 0, {}
    for i in g:
        weight_decay, slice_p = each[i]["weight_decay"], each[i]["slice_p"]
        safeguard_warmup = each[i]["safeguard_warmup"]
        own, grad = s[i], g[i] + (0 if decouple else weight_decay) * p[i]
        m[i] = betas[0] * own.get("exp_avg", 0) + (1 - betas[0]) * d * grad
        own.update({"exp_avg": m[i]} if betas[0] else {})
        own["exp_avg_sq"] = betas[1] * own.get("exp_avg_sq", 0) + (1 - betas[1]) * (d * grad) ** 2
        own["s"] = beta3 * own.get("s", 0) + d**2 / d0 * lr ** (not safeguard_warmup) * sampled(
            grad
        )
        start = own.setdefault("p0", sampled(p[i]))
        numerator += d**2 / d0 * lr * np.sum(sampled(grad) * (start - sampled(p[i])))
        denominator += np.sum(np.abs(own["s"]))
    if denominator == 0:
        return
    d_hat = d_coef * numerator / denominator
    d_max = max(group.get("d_max", d0), d_hat)
    new = min(d_max, growth_rate * (max(d, d_hat) if d == d0 else d))
    group.update(d=new, d_max=d_max, d_hat=d_hat, d_numerator=numerator, d_denom=denominator, k=k)
    for i in g:
        eps, weight_decay = each[i]["eps"], each[i]["weight_decay"]
        u = m[i] * (1 if betas[0] else new / d) / (np.sqrt(s[i]["exp_avg_sq"]) + new * eps)
        p[i] = p[i] - d * lr * (u + decouple * weight_decay * p[i])


LISTWISE = {"AdamWScheduleFree": adamwschedulefree, "Prodigy": prodigy}


def for_one_weight(rule):
    """In the form of the other rules. The weight's state then has the group's too."""

    def step(p, g, s, t, **options):
        rule(weights := [p], {0: g}, [s], s, **options)
        return weights[0]

    return step
