"""Fine-tunes distilgpt2 on the help topics that ship with Python, with 8-bit and float32 AdamW.

It downloads the model. The held-out loss is on every tenth window of the text.
"""

import argparse
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any

import bitsandbytes
import torch
import transformers

import optimcore.torch

from .operation import Tensor

MODEL, LENGTH, LR = "distilbert/distilgpt2", 64, 1e-4
RUNS: dict[str, Callable[..., Any]] = {
    "torch AdamW": torch.optim.AdamW,
    "optimcore AdamW8bit": optimcore.torch.AdamW8bit,
    "bitsandbytes AdamW8bit": bitsandbytes.optim.AdamW8bit,
}


def windows(device: str) -> tuple[Tensor, Tensor]:
    tokens = transformers.AutoTokenizer.from_pretrained(MODEL)("\n".join(topics.values()))[
        "input_ids"
    ]
    rows = torch.tensor(tokens[: len(tokens) // LENGTH * LENGTH], device=device).view(-1, LENGTH)
    is_held_out = torch.arange(len(rows), device=device) % 10 == 0
    return rows[~is_held_out], rows[is_held_out]


@torch.no_grad()
def loss_on(model: Any, rows: Tensor) -> float:
    model.eval()
    return sum(float(model(x, labels=x).loss) * len(x) for x in rows.split(8)) / len(rows)


def tuned(name: str, rows: Tensor, steps: int, batch: int) -> Any:
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL).to(rows.device).train()
    opt = RUNS[name](model.parameters(), lr=LR)
    schedule = transformers.get_linear_schedule_with_warmup(opt, steps // 10, steps)
    for chosen in torch.randint(len(rows), (steps, batch)):
        model(rows[chosen], labels=rows[chosen]).loss.backward()
        optimcore.torch.clip_grad_norm_(model.parameters(), 1.0)
        opt.step()
        schedule.step()
        opt.zero_grad()
    return model


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.finetuning", description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--batch", type=int, default=2)
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    rows, held_out = windows(args.device)
    start = transformers.AutoModelForCausalLM.from_pretrained(MODEL).to(args.device)
    print(f"{'not tuned':24} {loss_on(start, held_out):.4f}", flush=True)
    for name in RUNS:
        model = tuned(name, rows, args.steps, args.batch)
        print(f"{name:24} {loss_on(model, held_out):.4f}", flush=True)


if __name__ == "__main__":
    main()
