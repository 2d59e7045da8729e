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

from . import muon
from .networks import Transformer, on_parameters
from .operation import Tensor

STEPS, BATCH, LENGTH, LR, SEEDS = 2000, 32, 128, 1e-3, 3
ADAMW = partial(optimcore.torch.AdamW, weight_decay=0.1)
TORCH = on_parameters(torch.optim.AdamW, weight_decay=0.1, fused=True, capturable=True)
BFLOAT16, INT8 = ({"weight_update": "stochastic", "state_dtype": s} for s in ("bfloat16", "int8"))
RUNS: dict[str, tuple[Any, Callable[..., Any]]] = {
    "float32, torch": (torch.float32, TORCH),
    "master weights": (torch.bfloat16, on_parameters(ADAMW)),
    "bfloat16 state": (torch.bfloat16, on_parameters(ADAMW, **BFLOAT16)),
    "int8 state": (torch.bfloat16, on_parameters(ADAMW, **INT8)),
    "bfloat16, torch": (torch.bfloat16, TORCH),
}
MUON_RUNS: dict[str, tuple[Any, Callable[..., Any]]] = {
    "float32": (torch.float32, muon.for_model(optimcore.torch.Muon)),
    "master weights": (torch.bfloat16, muon.for_model(optimcore.torch.Muon)),
    "int8 state": (torch.bfloat16, muon.for_model(optimcore.torch.Muon, **INT8)),
    "float32, torch": (torch.float32, muon.for_model(muon.TorchMuonAndAdamW)),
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


def held_out_windows(held_out: Tensor) -> Tensor:
    return windows(held_out, torch.linspace(0, len(held_out) - 2 * LENGTH, 512).long().cuda())


def rate_at(number: int) -> float:
    return LR * min(number / 100, 1 - 0.9 * number / STEPS)


def train(
    dtype: Any, make: Callable[..., Any], seed: int, text: Tensor, held_out: Tensor
) -> tuple[list[float], float]:
    """The validation loss every 100 steps, and the bytes held for each weight."""
    torch.manual_seed(seed)
    model = Transformer(256, LENGTH, 256, 4).to("cuda", dtype)
    batches = windows(text, torch.randint(len(text) - LENGTH, (STEPS, BATCH)).cuda())
    validation = held_out_windows(held_out)
    batch, lr = batches[0].clone(), torch.zeros((), device="cuda")
    opt = make(model, lr=lr)
    can_capture = not isinstance(opt, muon.TorchMuonAndAdamW)

    def step() -> None:
        model.zero_grad()
        model(batch).backward()
        optimcore.torch.clip_grad_norm_(model.parameters(), 1.0)
        if can_capture or not torch.cuda.is_current_stream_capturing():
            opt.step()

    step()  # This makes the state. At a learning rate of zero no weight moves.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    losses = []
    for number in range(1, STEPS + 1):
        batch.copy_(batches[number - 1])
        rate = rate_at(number)
        lr.fill_(rate)
        graph.replay()
        if not can_capture:
            for group in opt.param_groups:
                group["lr"] = rate
            opt.step()
        if number % 100 == 0:
            with torch.no_grad():
                losses.append(float(model(validation)))
    held = [t for p in model.parameters() for t in (p, p.grad, *opt.state[p].values())]
    return losses, sum(t.nbytes for t in held) / sum(p.numel() for p in model.parameters())


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.precision", description=__doc__)
    parser.add_argument("--json", type=Path, help="also write the curves here")
    parser.add_argument("--muon", action="store_true", help="train with Muon, and not AdamW")
    args = parser.parse_args()
    torch.set_float32_matmul_precision("high")
    torch.cuda.set_stream(torch.cuda.Stream())
    text, held_out = texts()
    curves = {}
    for name, run in (MUON_RUNS if args.muon else RUNS).items():
        results = [train(*run, seed, text, held_out) for seed in range(SEEDS)]
        curves[name] = [losses for losses, _ in results]
        finals = [losses[-1] for losses in curves[name]]
        print(
            f"{name:16} {results[0][1]:5.2f} bytes a weight,",
            f"loss {statistics.mean(finals):.4f}, seeds",
            *(f"{x:.4f}" for x in finals),
        )
    if args.json:
        args.json.write_text(json.dumps(curves))


if __name__ == "__main__":
    main()
