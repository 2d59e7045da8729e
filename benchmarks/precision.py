"""Trains a small transformer on the bytes of Python's standard library, in each kind of storage.

It needs a GPU. The validation loss is on every tenth file.
"""

import argparse
import json
import statistics
import sysconfig
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

import optimcore.torch

from .networks import Transformer
from .operation import Tensor

STEPS, BATCH, LENGTH, LR, SEEDS = 2000, 32, 128, 1e-3, 3
TORCH = partial(torch.optim.AdamW, fused=True, capturable=True)
STOCHASTIC = partial(optimcore.torch.AdamW, weight_update="stochastic")
RUNS: dict[str, tuple[Any, Callable[..., Any]]] = {
    "float32, torch": (torch.float32, TORCH),
    "master weights": (torch.bfloat16, optimcore.torch.AdamW),
    "bfloat16 state": (torch.bfloat16, partial(STOCHASTIC, state_dtype="bfloat16")),
    "int8 state": (torch.bfloat16, partial(STOCHASTIC, state_dtype="int8")),
    "bfloat16, torch": (torch.bfloat16, TORCH),
}


def texts() -> list[Tensor]:
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    held_out = files[::10]
    parts = ([file for file in files if file not in held_out], held_out)
    return [
        torch.frombuffer(bytearray().join(map(Path.read_bytes, part)), dtype=torch.uint8)
        .cuda()
        .long()
        for part in parts
    ]


def windows(text: Tensor, starts: Tensor) -> Tensor:
    return text[starts[..., None] + torch.arange(LENGTH + 1, device="cuda")]


def train(name: str, seed: int, text: Tensor, held_out: Tensor) -> tuple[list[float], float]:
    """The validation loss every 100 steps, and the bytes held for each weight."""
    dtype, make = RUNS[name]
    torch.manual_seed(seed)
    model = Transformer(256, LENGTH, 256, 4).to("cuda", dtype)
    batches = windows(text, torch.randint(len(text) - LENGTH, (STEPS, BATCH)).cuda())
    validation = windows(held_out, torch.linspace(0, len(held_out) - 2 * LENGTH, 512).long().cuda())
    batch, lr = batches[0].clone(), torch.zeros((), device="cuda")
    opt = make(model.parameters(), lr=lr, weight_decay=0.1)

    def step() -> None:
        opt.zero_grad()
        model(batch).backward()
        optimcore.torch.clip_grad_norm_(model.parameters(), 1.0)
        opt.step()

    step()  # This makes the state. At a learning rate of zero no weight moves.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    losses = []
    for number in range(1, STEPS + 1):
        batch.copy_(batches[number - 1])
        lr.fill_(LR * min(number / 100, 1 - 0.9 * number / STEPS))
        graph.replay()
        if number % 100 == 0:
            with torch.no_grad():
                losses.append(float(model(validation)))
    held = [t for p in model.parameters() for t in (p, p.grad, *opt.state[p].values())]
    return losses, sum(t.nbytes for t in held) / sum(p.numel() for p in model.parameters())


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.precision", description=__doc__)
    parser.add_argument("--json", type=Path, help="also write the curves here")
    path = parser.parse_args().json
    torch.set_float32_matmul_precision("high")
    torch.cuda.set_stream(torch.cuda.Stream())
    text, held_out = texts()
    curves = {}
    for name in RUNS:
        results = [train(name, seed, text, held_out) for seed in range(SEEDS)]
        curves[name] = [losses for losses, _ in results]
        finals = [losses[-1] for losses in curves[name]]
        print(
            f"{name:16} {results[0][1]:5.2f} bytes a weight,",
            f"loss {statistics.mean(finals):.4f}, seeds",
            *(f"{x:.4f}" for x in finals),
        )
    if path:
        path.write_text(json.dumps(curves))


if __name__ == "__main__":
    main()
