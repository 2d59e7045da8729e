"""A convolutional network with group norm, trained with LAMB inside `jax.jit`.

The data is scikit-learn's handwritten digits (from the UCI repository).
"""

import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import optimcore.jax

STEPS, BATCH, WIDTH, GOAL = 300, 64, 16, 0.95


def initial_params(rng: np.random.Generator) -> dict[str, Any]:
    def normal(*shape: int) -> Any:
        return jnp.asarray(rng.standard_normal(shape) / np.sqrt(np.prod(shape[:-1])), jnp.float32)

    blocks = [
        {"kernel": normal(3, 3, inputs, WIDTH), "weight": jnp.ones(WIDTH), "bias": jnp.zeros(WIDTH)}
        for inputs in (1, WIDTH)
    ]
    return {"blocks": blocks, "head": normal(64 * WIDTH, 10)}


def logits(params: dict[str, Any], x: Any) -> Any:
    for block in params["blocks"]:
        x = jax.lax.conv_general_dilated(
            x, block["kernel"], (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
        )
        x = optimcore.jax.group_norm(x, 4, block["weight"], block["bias"], activation="silu")
    return x.reshape(len(x), -1) @ params["head"]


def main() -> None:
    digits = load_digits()
    images = digits.images[..., None].astype(np.float32) / 16
    x, x_test, y, y_test = train_test_split(images, digits.target, random_state=0)
    rng = np.random.default_rng(0)
    params = initial_params(rng)
    tx = optimcore.jax.lamb(optax.cosine_decay_schedule(0.03, STEPS), max_grad_norm=1.0)
    state = tx.init(params)

    def train(params: Any, state: Any, x: Any, y: Any) -> tuple[Any, Any, Any]:
        loss, grads = jax.value_and_grad(
            lambda p: optax.softmax_cross_entropy_with_integer_labels(logits(p, x), y).mean()
        )(params)
        return *tx.step(params, state, grads), loss

    step = jax.jit(train, donate_argnums=(0, 1))
    for number in range(1, STEPS + 1):
        batch = rng.choice(len(x), BATCH)
        params, state, loss = step(params, state, x[batch], y[batch])
        if number % 50 == 0:
            print(f"step {number}: loss {loss:.4f}")
    accuracy = float(np.mean(logits(params, x_test).argmax(1) == y_test))
    print(f"held-out accuracy: {accuracy:.1%}")
    if accuracy < GOAL:
        sys.exit(f"That is below {GOAL:.0%}.")


if __name__ == "__main__":
    main()
