"""Pretrains a small Llama on the bytes of the help topics that ship with Python.

It trains twice from the same start: with AdamW, and with Muon, which must end with the lower loss
on held-out text. One Muon serves the whole model, and clips inside its step.
"""

import argparse
import sys
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers

import optimcore.torch as ot

BATCH, LENGTH = 8, 64
CONFIG = transformers.LlamaConfig(
    vocab_size=256,
    hidden_size=96,
    intermediate_size=256,
    num_hidden_layers=2,
    num_attention_heads=3,
)


def make_optimizer(name: str, model: Any) -> Any:
    if name == "AdamW":
        return ot.AdamW(model.parameters(), lr=5e-3, betas=(0.9, 0.95), max_grad_norm=1.0)
    return ot.Muon(ot.muon_groups(model, adamw_lr=5e-3), lr=0.02, max_grad_norm=1.0)


def train(name: str, steps: int, device: str) -> float:
    """The loss on every hundredth row of the text, which is not trained on."""
    text = torch.tensor(list("\n".join(topics.values()).encode()), device=device)
    rows = text[: len(text) // LENGTH * LENGTH].view(-1, LENGTH)
    held_out, rows = rows[::100], rows[torch.arange(len(rows)) % 100 != 0]

    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(CONFIG).to(device)
    optimizer = make_optimizer(name, model)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, steps // 10, steps)
    for _ in range(steps):
        batch = rows[torch.randint(len(rows), (BATCH,))]
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    with torch.no_grad():
        return float(model(held_out, labels=held_out).loss)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    losses = {name: train(name, args.steps, args.device) for name in ("AdamW", "Muon")}
    for name, loss in losses.items():
        print(f"{name:5} held-out loss {loss:.3f}")
    if not losses["Muon"] < losses["AdamW"]:
        sys.exit("Muon should have done better.")


if __name__ == "__main__":
    main()
