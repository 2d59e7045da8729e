"""JAX's time to trace and compile clip + AdamW for bert_large, beside optax's."""

import time
from typing import Any

import jax
import optax

import optimcore.jax

from .workloads import bert_large


def compile_seconds() -> dict[str, float]:
    peer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3))

    def peer_step(params: Any, state: Any, grads: Any) -> tuple[Any, Any]:
        updates, state = peer.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    ours = optimcore.jax.adamw(1e-3, max_grad_norm=1.0)
    params = [jax.ShapeDtypeStruct(shape, "float32") for shape in bert_large()]
    seconds = {}
    for name, tx, step in [("optimcore.jax", ours, ours.step), ("optax", peer, peer_step)]:
        state = jax.eval_shape(tx.init, params)
        start = time.perf_counter()
        jax.jit(step, donate_argnums=(0, 1)).lower(params, state, params).compile()
        seconds[name] = time.perf_counter() - start
    return seconds


if __name__ == "__main__":
    for name, seconds in compile_seconds().items():
        print(f"{name}: {seconds:.1f} s")
