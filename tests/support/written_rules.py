"""Rules that are not shipped, and numpy in float64 as a second way to run any rule's function."""

import types

import numpy as np

import optimcore.rules as r


def _reduction(plain):
    def reduce(x, axis=None):
        with np.errstate(invalid="ignore"):
            return plain(np.asarray(x, float), axis=axis, keepdims=True)

    return reduce


def _mean(x, axis, keepdims):
    return np.sum(x, axis, keepdims=keepdims) / np.float64(
        x.size if axis is None else x.shape[axis]
    )


NUMPY_OPERATIONS = types.SimpleNamespace(
    **{name: getattr(np, name) for name in ("sqrt", "abs", "sign", "exp", "log", "tanh", "where")},
    minimum=np.minimum,
    maximum=np.maximum,
    clip=np.clip,
    atan2=np.arctan2,
    rsqrt=lambda x: 1 / np.sqrt(x),
    sum=_reduction(np.sum),
    mean=_reduction(_mean),
    max=_reduction(lambda x, **how: np.max(x, initial=-np.inf, **how)),
    norm=_reduction(lambda x, **how: np.sqrt(np.sum(x * x, **how))),
    rms=_reduction(lambda x, **how: np.sqrt(_mean(x * x, **how))),
)


class NumpyStates:
    """`s` for one weight. The values keep their axes, and `stored` gives them as the core does."""

    def __init__(self, declared, p):
        ones = {
            "weight": (),
            "rows": (p.ndim - 1,),
            "columns": (p.ndim - 2,),
            "scalar": range(p.ndim),
        }
        axes = {name: tuple(k for k in ones[own.shape] if k >= 0) for name, own in declared.items()}
        vars(self).update(declared=declared, start=p.copy(), axes=axes, values={})

    def __getattr__(self, name):
        if name not in self.values:
            init = self.declared[name].init
            setattr(self, name, self.start if init == "weight" else init)
        return self.values[name]

    def __setattr__(self, name, value):
        shape = [1 if k in self.axes[name] else n for k, n in enumerate(self.start.shape)]
        self.values[name] = np.broadcast_to(np.asarray(value, float), shape)

    def stored(self):
        return {name: value.squeeze(self.axes[name]) for name, value in self.values.items()}


@r.rule(exp_avg=r.State(), exp_avg_sq=r.State(square=True))
def adamw(p, g, s, t, *, lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.01):
    s.exp_avg = betas[0] * s.exp_avg + (1 - betas[0]) * g
    s.exp_avg_sq = betas[1] * s.exp_avg_sq + (1 - betas[1]) * g * g
    m, v = s.exp_avg / (1 - betas[0] ** t), s.exp_avg_sq / (1 - betas[1] ** t)
    return lr * (m / (r.sqrt(v) + eps) + weight_decay * p)


@r.rule(momentum_buffer=r.State(), static=("ns_steps",))
def muon(p, g, s, t, *, lr=0.02, momentum=0.95, ns_steps=5):
    s.momentum_buffer = momentum * s.momentum_buffer + (1 - momentum) * g
    if p.ndim < 2:
        return lr * s.momentum_buffer
    return lr * r.orthogonalize(s.momentum_buffer, ns_steps)


EVERY_SHAPE = {
    "anchor": r.State(init="weight"),
    "rows": r.State("rows", init=0.5),
    "columns": r.State("columns"),
    "peak": r.State("scalar", init=-1.0),
}


def every_reduction_with(r, p, g, s, t, lr):
    s.anchor = 0.9 * s.anchor + 0.1 * p
    s.peak = r.maximum(s.peak, r.max(g))
    u = g / (1 + r.abs(s.peak)) + (p - s.anchor) * r.norm(g) / p.size
    if p.ndim >= 2:
        s.rows = 0.5 * s.rows + r.max(g, -1) + r.rms(g, -1)
        s.columns = 0.5 * s.columns + 0.5 * r.mean(g, -2) + r.max(-g, -2)
        u = u + r.tanh(s.rows - r.max(s.rows, -2)) * r.tanh(s.columns / r.norm(s.columns, -1))
        u = u + r.mean(s.rows) - r.max(s.columns) + r.sum(r.mean(s.rows, -2)) / p.shape[0]
    return lr * u


@r.rule(**EVERY_SHAPE)
def every_reduction(p, g, s, t, *, lr=0.01):
    return every_reduction_with(r, p, g, s, t, lr)
