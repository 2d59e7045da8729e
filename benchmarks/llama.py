"""Whole training steps of transformers' Llama with llama_1b's shapes, in bfloat16, clipping at 1.

It needs a GPU. The peak is in bytes for each weight, activations included.
"""

import argparse
import gc
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers

import optimcore.torch
import optimcore.transformers

from . import muon
from .adaptive import TRAINERS_ADAFACTOR
from .networks import on_parameters
from .operation import OURS, Contender, Tensor, is_installed
from .steps import EIGHT_BIT_PEERS, eight_bit_adamw
from .timing import median_seconds

CONFIG = transformers.LlamaConfig(
    vocab_size=128256,
    hidden_size=2048,
    intermediate_size=8192,
    num_hidden_layers=16,
    num_attention_heads=32,
    num_key_value_heads=8,
    tie_word_embeddings=True,
    use_cache=False,
)
BATCHES = [(1, 512), (4, 2048)]
MUON = partial(optimcore.torch.Muon, max_grad_norm=1.0)
ADAFACTOR = partial(optimcore.transformers.Adafactor, max_grad_norm=1.0, **TRAINERS_ADAFACTOR)
#: Ours clips in its own step, and torch clips for the others.
OPTIMIZERS: dict[str, Callable[..., Any] | None] = {
    "torch-none": None,
    "torch-fused": on_parameters(torch.optim.AdamW, fused=True),
    OURS: on_parameters(optimcore.torch.AdamW8bit, max_grad_norm=1.0),
    **{package: on_parameters(partial(eight_bit_adamw, package)) for package in EIGHT_BIT_PEERS},
    "torch-muon": muon.for_model(muon.TorchMuonAndAdamW),
    # This keeps what torch's does: bfloat16 state and no master.
    f"{OURS}-muon": muon.for_model(MUON, state_dtype="bfloat16", weight_update="stochastic"),
    f"{OURS}-muon-master": muon.for_model(MUON),
    "transformers-adafactor": on_parameters(transformers.Adafactor, **TRAINERS_ADAFACTOR),
    f"{OURS}-adafactor": on_parameters(ADAFACTOR, weight_update="stochastic"),
}


def measure(name: str) -> str:
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(CONFIG, dtype=torch.bfloat16)
    params, make = list(model.parameters()), OPTIMIZERS[name]
    opt = make and make(model, lr=1e-4)

    def step(tokens: Tensor) -> list[Tensor]:
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        if opt and not name.startswith(OURS):
            torch.nn.utils.clip_grad_norm_(params, 1.0)
        if opt:
            opt.step()
        model.zero_grad()
        return [loss.detach()]

    cells = []
    for shape in BATCHES:
        call = partial(step, torch.randint(CONFIG.vocab_size, shape, device="cuda"))
        first, second = (float(call()[0]) for _ in range(2))
        if opt and shape == BATCHES[0] and not second < first:
            sys.exit(f"{name}: a step took the loss from {first} to {second}")
        torch.cuda.reset_peak_memory_stats()
        seconds = median_seconds({name: Contender(call)}, "cuda", 5)[name]
        peak = torch.cuda.max_memory_allocated() / sum(param.numel() for param in params)
        cells.append(f"{seconds * 1e3:7.1f} ms, peak {peak:4.1f}")
    return " | ".join(cells)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.llama", description=__doc__)
    parser.add_argument("--peers", nargs="*", choices=OPTIMIZERS, help="default: all installed")
    peers = parser.parse_args().peers
    print(f"Batches of {BATCHES} tokens. torch-none is the forward and backward passes alone.")
    for name in filter(is_installed, OPTIMIZERS):
        if peers is None or name in (*peers, OURS):
            print(f"{name:22} {measure(name)}", flush=True)
            gc.collect()


if __name__ == "__main__":
    main()
