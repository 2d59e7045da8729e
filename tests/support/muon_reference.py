"""Muon in plain float64 numpy, written from its definition."""

import numpy as np

QUINTIC = (3.4445, -4.775, 2.0315)
POLAR_EXPRESS = np.array(
    [
        (8.287212, -23.595887, 17.300387),
        (4.107059, -2.947850, 0.544843),
        (3.948691, -2.908902, 0.551819),
        (3.318420, -2.488488, 0.510049),
        (2.300652, -1.668904, 0.418807),
    ]
) / 1.05 ** np.array([1, 3, 5])


def orthogonalised(x, ns_coefficients=QUINTIC, ns_steps=5, eps=1e-7):
    steps = POLAR_EXPRESS if isinstance(ns_coefficients, str) else np.array(ns_coefficients)
    is_tall = x.shape[0] > x.shape[1]
    x = (x.T if is_tall else x) / (max(np.linalg.norm(x), eps) or 1)
    for a, b, c in [steps] * ns_steps if steps.ndim == 1 else steps:
        gram = x @ x.T
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x.T if is_tall else x


def lr_factor(adjust_lr_fn, rows, columns):
    return {
        "original": np.sqrt(max(1, rows / columns)),
        "match_rms_adamw": 0.2 * np.sqrt(max(rows, columns)),
        "spectral_unclamped": np.sqrt(rows / columns),
    }[adjust_lr_fn or "original"]


def step_matrices(
    p,
    g,
    s,
    lr,
    weight_decay,
    batch_axes,
    momentum=0.95,
    nesterov=True,
    adjust_lr_fn=None,
    split=1,
    normuon_beta=None,
    cautious_decay=False,
    transposed=False,
    **iteration,
):
    if transposed:
        options = momentum, nesterov, adjust_lr_fn, split, normuon_beta, cautious_decay
        return _step_transposes(p, g, s, lr, weight_decay, batch_axes, *options, **iteration)
    m = s["momentum_buffer"] = momentum * s.get("momentum_buffer", 0) + (1 - momentum) * g
    per_row = p.shape[: batch_axes + 1] + (1,) * (p.ndim - batch_axes - 1)
    if normuon_beta is not None:
        s["second_momentum_buffer"] = np.array(s.get("second_momentum_buffer", np.zeros(per_row)))
    if p.size == 0:
        return p
    direction = momentum * m + (1 - momentum) * g if nesterov else m
    rows = p.shape[batch_axes]
    ends = np.cumsum([rows // split] * split if isinstance(split, int) else split)
    update = np.zeros(p.shape)
    for index in np.ndindex(p.shape[:batch_axes]):
        for start, end in zip([0, *ends], ends, strict=False):
            box = (*index, slice(start, end))
            x = orthogonalised(direction[box].reshape(end - start, -1), **iteration)
            if normuon_beta is not None:
                v = s["second_momentum_buffer"][box]
                v += (1 - normuon_beta) * (np.mean(x**2, axis=1).reshape(v.shape) - v)
                scaled = x / (np.sqrt(v.reshape(-1, 1)) + 1e-8)
                x = scaled * np.linalg.norm(x) / (np.linalg.norm(scaled) or 1)
            update[box] = lr_factor(adjust_lr_fn, *x.shape) * x.reshape(update[box].shape)
    decays = p * update >= 0 if cautious_decay else 1
    return p * (1 - lr * weight_decay * decays) - lr * update


def _step_transposes(p, g, s, lr, weight_decay, batch_axes, *options, **iteration):
    """Steps the matrices that have each weight's flattened columns as their rows."""
    batch, columns = p.shape[:batch_axes], p.shape[batch_axes + 1 :]
    if not isinstance(options[3], int):
        options = (
            *options[:3],
            [n * np.prod(columns[1:], dtype=int) for n in options[3]],
            *options[4:],
        )

    def there(x):
        return x.reshape(*batch, x.shape[batch_axes], np.prod(columns, dtype=int)).swapaxes(-1, -2)

    def back(x):
        return x.swapaxes(-1, -2).reshape(*batch, x.shape[-1], *columns)

    own = {name: there(value) for name, value in s.items() if "momentum" in name}
    new = step_matrices(
        there(p), there(g), own, lr, weight_decay, batch_axes, *options, **iteration
    )
    s.update({name: back(value) for name, value in own.items()})
    return back(new)
