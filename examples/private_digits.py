"""DP-SGD on scikit-learn's handwritten digits (from the UCI repository).

Each step samples a batch, clips every example's gradient in micro-batches, adds noise to the sum
and steps. Working out the privacy that this buys is an accountant's job, and real use needs a
cryptographic source of noise.
"""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import optimcore as oc

Array = NDArray[Any]
STEPS, BATCH, MICRO_BATCH, LIMIT, NOISE, GOAL = 200, 256, 64, 1.0, 3.0, 0.88


def example_gradients(params: dict[str, Array], x: Array, y: Array) -> dict[str, Array]:
    """The gradient of each example's cross-entropy, for a linear classifier."""
    logits = x @ params["weight"] + params["bias"]
    delta = np.exp(logits - logits.max(axis=1, keepdims=True))
    delta /= delta.sum(axis=1, keepdims=True)
    delta[np.arange(len(y)), y] -= 1
    return {"weight": x[:, :, None] * delta[:, None, :], "bias": delta}


def main() -> None:
    images, labels = load_digits(return_X_y=True)
    x, x_held, y, y_held = train_test_split(
        (images / 8 - 0.6).astype(np.float32), labels, stratify=labels, random_state=0
    )
    rng = np.random.default_rng(0)
    params = {"weight": np.zeros((64, 10), np.float32), "bias": np.zeros(10, np.float32)}
    opt = oc.SGD(params, lr=0.1, momentum=0.9)
    total = oc.GradAccumulator(params)

    for step in range(1, STEPS + 1):
        batch = np.flatnonzero(rng.random(len(x)) < BATCH / len(x))
        total.reset()
        for start in range(0, len(batch), MICRO_BATCH):
            rows = batch[start : start + MICRO_BATCH]
            grads = example_gradients(params, x[rows], y[rows])
            total.add(oc.per_example_global_norm_clip(grads, LIMIT)[0])
        noise = {name: rng.standard_normal(p.shape, np.float32) for name, p in params.items()}
        total.add(noise, weight=NOISE * LIMIT)
        # By the expected size of a batch: the true size is private.
        opt.step(total.sum(), grad_scale=BATCH)

        if step % 50 == 0:
            accuracy = np.mean((x_held @ params["weight"] + params["bias"]).argmax(1) == y_held)
            print(f"step {step:3}  held-out accuracy {accuracy:.1%}")
    if accuracy < GOAL:
        sys.exit(f"The accuracy is below {GOAL:.0%}")


if __name__ == "__main__":
    main()
