"""Pretrains a small Llama on the bytes of the help topics that ship with Python.

It trains twice from the same start: with AdamW, and with Muon, which must end with the lower loss
on held-out text. One Muon serves the whole model, and clips inside its step.

Under `torchrun --nproc-per-node 2 examples/pretrain.py` the ranks share each batch, and Muon
divides its matrices among them.
"""

import argparse
import os
import sys
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.distributed as dist
import transformers

import optimcore.torch as ot

BATCH, LENGTH, LOG_EVERY = 8, 64, 50
RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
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
    groups = ot.muon_groups(model, adamw_lr=5e-3)
    return ot.Muon(groups, lr=0.02, max_grad_norm=1.0, replica_group="world")


def log(name: str, step: int, model: Any, optimizer: Any) -> None:
    """The size of the whole update, and of the one that is largest beside its weight."""
    names = {param: path for path, param in model.named_parameters()}
    params = [param for group in optimizer.param_groups for param in group["params"]]
    norms = optimizer.last_norms
    ratio, index = (norms.update / norms.weight).max(0)
    print(
        f"{name:5} step {step:4}: update norm {norms.update.norm():.4f}, and at most "
        f"{ratio:.4f} of a weight's, in {names[params[index]]}"
    )


def train(name: str, steps: int, device: str) -> float:
    """The loss on every hundredth row of the text, which is not trained on."""
    text = torch.tensor(list("\n".join(topics.values()).encode()), device=device)
    rows = text[: len(text) // LENGTH * LENGTH].view(-1, LENGTH)
    held_out, rows = rows[::100], rows[torch.arange(len(rows)) % 100 != 0]

    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(CONFIG).to(device)
    optimizer = make_optimizer(name, model)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, steps // 10, steps)
    wrapped = torch.nn.parallel.DistributedDataParallel(model) if RANKS > 1 else model
    for step in range(1, steps + 1):
        batch = rows[torch.randint(len(rows), (RANKS, -(-BATCH // RANKS)))[RANK]]
        wrapped(batch, labels=batch).loss.backward()
        optimizer.track_norms = RANK == 0 and step % LOG_EVERY == 0
        optimizer.step()
        if optimizer.track_norms:
            log(name, step, model, optimizer)
        schedule.step()
        optimizer.zero_grad()
    with torch.no_grad():
        return float(model(held_out, labels=held_out).loss)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    if RANKS > 1:
        if args.device == "cuda":
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("nccl" if args.device == "cuda" else "gloo")
    losses = {name: train(name, args.steps, args.device) for name in ("AdamW", "Muon")}
    if RANKS > 1:
        dist.destroy_process_group()
    for name, loss in losses.items() if RANK == 0 else ():
        print(f"{name:5} held-out loss {loss:.3f}")
    if not losses["Muon"] < losses["AdamW"]:
        sys.exit("Muon should have done better.")


if __name__ == "__main__":
    main()
