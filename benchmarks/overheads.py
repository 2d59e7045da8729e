"""Costs that grow with the number of tensors: the host's time in a step, and JAX's to compile."""

import argparse
import time
from typing import Any

import torch

import optimcore as oc

from .operation import Contender
from .timing import median_seconds
from .workloads import bert_large


def step_seconds(count: int, device: str) -> float:
    params, grads = (list(torch.randn(count, 16, device=device)) for _ in range(2))
    opt = oc.AdamW(params, max_grad_norm=1.0)
    return median_seconds({"step": Contender(lambda: [opt.step(grads)])}, device, 5)["step"]


def compile_seconds() -> dict[str, float]:
    import jax
    import optax

    import optimcore.jax

    peer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3))

    def peer_apply(grads: Any, state: Any, params: Any) -> tuple[Any, Any]:
        updates, state = peer.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    ours = optimcore.jax.adamw(1e-3, max_grad_norm=1.0)
    params = [jax.ShapeDtypeStruct(shape, "float32") for shape in bert_large()]
    seconds = {}
    for name, tx, apply in [("optimcore.jax", ours, ours.apply), ("optax", peer, peer_apply)]:
        state = jax.eval_shape(tx.init, params)
        start = time.perf_counter()
        jax.jit(apply, donate_argnums=(1, 2)).lower(params, state, params).compile()
        seconds[name] = time.perf_counter() - start
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.overheads", description=__doc__)
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], default="cpu", help="JAX picks its own"
    )
    device = parser.parse_args().device
    for count in (10_000, 100_000):
        print(f"clip + AdamW on {count} tensors: {step_seconds(count, device) * 1e3:.1f} ms")
    for name, seconds in compile_seconds().items():
        print(f"{name} traces and compiles clip + AdamW for bert_large in {seconds:.1f} s")


if __name__ == "__main__":
    main()
