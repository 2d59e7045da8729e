"""Trains a small numpy network on scikit-learn's handwritten digits (from the UCI repository)."""

import itertools
import math
import subprocess
import sys
import time
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import optimcore as oc

Array = NDArray[Any]
WIDTHS, EPOCHS, BATCH, LR, GOAL = (64, 256, 128, 10), 30, 64, 3e-3, 0.95


def forward(weights: list[Array], biases: list[Array], x: Array) -> list[Array]:
    """Every layer's input, and last the logits."""
    layers = [x]
    for w, b in zip(weights, biases, strict=True):
        z = layers[-1] @ w + b
        layers.append(z if w is weights[-1] else np.maximum(z, 0))
    return layers


def backward(
    weights: list[Array], layers: list[Array], y: Array
) -> tuple[float, list[list[Array]]]:
    """The cross-entropy, and its gradients for the weights and for the biases."""
    rows = np.arange(len(y))
    delta = np.exp(layers[-1] - layers[-1].max(axis=1, keepdims=True))
    delta /= delta.sum(axis=1, keepdims=True)
    loss = float(-np.log(delta[rows, y]).mean())
    delta[rows, y] -= 1
    delta /= len(y)
    d_weights, d_biases = [], []
    for w, x in zip(weights[::-1], layers[-2::-1], strict=True):
        d_weights.append(x.T @ delta)
        d_biases.append(delta.sum(axis=0))
        delta = (delta @ w.T) * (x > 0)
    return loss, [d_weights[::-1], d_biases[::-1]]


def main() -> None:
    subprocess.run([sys.executable, "-m", "optimcore"], check=True)
    images, labels = load_digits(return_X_y=True)
    x, x_held, y, y_held = train_test_split(
        (images / 16).astype(np.float32), labels, test_size=0.25, stratify=labels, random_state=0
    )
    rng = np.random.default_rng(0)
    sizes = list(itertools.pairwise(WIDTHS))
    weights = [rng.standard_normal(s, np.float32) * math.sqrt(2 / s[0]) for s in sizes]
    biases = [np.zeros(s[1], np.float32) for s in sizes]

    opt = oc.AdamW([weights, oc.Group(biases, weight_decay=0)], lr=LR, max_grad_norm=1.0)

    print(f"Training {sum(a.size for a in weights + biases):,} weights on the CPU")
    for epoch in range(1, EPOCHS + 1):
        opt.lr = LR * (1 + math.cos(math.pi * (epoch - 1) / EPOCHS)) / 2
        losses, seconds = [], []
        for batch in np.array_split(rng.permutation(len(x)), len(x) // BATCH):
            loss, grads = backward(weights, forward(weights, biases, x[batch]), y[batch])
            start = time.perf_counter()
            opt.step(grads)
            seconds.append(time.perf_counter() - start)
            losses.append(loss)
        accuracy = np.mean(forward(weights, biases, x_held)[-1].argmax(axis=1) == y_held)
        if epoch == 1 or epoch % 5 == 0:
            print(
                f"epoch {epoch:2}  loss {np.mean(losses):.4f}  held-out accuracy {accuracy:.1%}  "
                f"clip + AdamW {np.median(seconds) * 1e6:.0f} µs a step"
            )
    if accuracy < GOAL:
        sys.exit(f"The accuracy is below {GOAL:.0%}")


if __name__ == "__main__":
    main()
