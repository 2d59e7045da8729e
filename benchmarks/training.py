"""Whole training steps under bfloat16 autocast: ours against torch's clipping and fused AdamW."""

import argparse
import sys
from collections.abc import Callable
from typing import Any

import torch

import optimcore.torch

from .networks import Transformer, UNet, with_lora
from .operation import Contender, Tensor
from .timing import median_seconds

MODELS: dict[str, Callable[[], tuple[Any, Tensor]]] = {
    "gpt2": lambda: (Transformer(), torch.randint(50257, (8, 513))),
    "lora": lambda: (with_lora(Transformer()), torch.randint(50257, (8, 513))),
    "unet": lambda: (UNet(), torch.randn(16, 4, 64, 64)),
}


def contender(name: str, device: str, ours: bool) -> Contender:
    torch.manual_seed(0)
    with torch.device(device):
        model, batch = MODELS[name]()
    params = [p for p in model.parameters() if p.requires_grad]
    if ours:
        optimcore.torch.replace_group_norm(model)
    opt = (
        optimcore.torch.AdamW(params, 1e-4, max_grad_norm=1.0)
        if ours
        else torch.optim.AdamW(params, 1e-4, fused=True)
    )

    def step() -> list[Tensor]:
        with torch.autocast(device, torch.bfloat16):
            loss = model(batch)
        loss.backward()
        if not ours:
            torch.nn.utils.clip_grad_norm_(params, 1.0)
        opt.step()
        opt.zero_grad()
        return [loss.detach()]

    return Contender(step)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.training", description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    device = parser.parse_args().device
    print("model  torch ms  optimcore ms")
    for name in MODELS:
        runs = {"torch": contender(name, device, False), "ours": contender(name, device, True)}
        losses = [[float(run.call()[0]) for _ in range(3)][-1] for run in runs.values()]
        if not abs(losses[1] / losses[0] - 1) < 0.01:
            sys.exit(f"{name}: the losses after three steps differ: {losses}")
        seconds = median_seconds(runs, device, 31)
        print(f"{name:5} {seconds['torch'] * 1e3:9.2f} {seconds['ours'] * 1e3:13.2f}")


if __name__ == "__main__":
    main()
