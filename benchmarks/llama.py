"""Whole training steps of transformers' Llama, in bfloat16, clipping at 1.

It needs a GPU. The peak includes activations, and is also given in bytes for each weight. The 8B
model recomputes its activations, and the optimizers that are meant for a 24 GB card get 23 GiB.
"""

import argparse
import gc
import json
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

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


class Setting(NamedTuple):
    config: Any
    batches: list[tuple[int, int]]


LLAMA = partial(
    transformers.LlamaConfig,
    vocab_size=128256,
    num_attention_heads=32,
    num_key_value_heads=8,
    use_cache=False,
)
SETTINGS = {
    "1b": Setting(
        LLAMA(
            hidden_size=2048, intermediate_size=8192, num_hidden_layers=16, tie_word_embeddings=True
        ),
        [(1, 512), (4, 2048)],
    ),
    "8b": Setting(
        LLAMA(hidden_size=4096, intermediate_size=14336, num_hidden_layers=32), [(1, 2048)]
    ),
}
INT8 = partial(optimcore.torch.AdamW8bit, max_grad_norm=1.0)
MUON = partial(optimcore.torch.Muon, max_grad_norm=1.0)
ADAFACTOR = partial(optimcore.transformers.Adafactor, max_grad_norm=1.0, **TRAINERS_ADAFACTOR)
#: Ours clips in its own step, and torch clips for the others.
OPTIMIZERS: dict[str, Callable[..., Any] | None] = {
    "torch-none": None,
    "torch-fused": on_parameters(torch.optim.AdamW, fused=True),
    OURS: on_parameters(INT8),
    f"{OURS}-in-backward": on_parameters(INT8),
    f"{OURS}-state-in-backward": on_parameters(INT8, offload="state"),
    f"{OURS}-all": on_parameters(INT8, offload="all"),
    **{package: on_parameters(partial(eight_bit_adamw, package)) for package in EIGHT_BIT_PEERS},
    "torch-muon": muon.for_model(muon.TorchMuonAndAdamW),
    # This keeps what torch's does: bfloat16 state and no master.
    f"{OURS}-muon": muon.for_model(MUON, state_dtype="bfloat16", weight_update="stochastic"),
    f"{OURS}-muon-master": muon.for_model(MUON),
    "transformers-adafactor": on_parameters(transformers.Adafactor, **TRAINERS_ADAFACTOR),
    f"{OURS}-adafactor": on_parameters(ADAFACTOR, weight_update="stochastic"),
    f"{OURS}-adafactor-in-backward": on_parameters(ADAFACTOR, weight_update="stochastic"),
}
CAP = 23 * 2**30
FOR_24_GB = (f"{OURS}-state-in-backward", f"{OURS}-all", f"{OURS}-adafactor-in-backward")


class Result(NamedTuple):
    batch: tuple[int, int]
    ms: float
    peak_gib: float
    peak_bytes_per_weight: float

    def __str__(self) -> str:
        return "{1:7.1f} ms, peak {2:4.1f} GiB, {3:5.2f} B".format(*self)


def measure(name: str, size: str) -> list[Result]:
    capped = size == "8b" and name in FOR_24_GB
    torch.cuda.set_per_process_memory_fraction(
        CAP / torch.cuda.mem_get_info()[1] if capped else 1.0
    )
    torch.manual_seed(0)
    config, batches = SETTINGS[size]
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    if size == "8b":
        model.gradient_checkpointing_enable({"use_reentrant": False})
    params, make = list(model.parameters()), OPTIMIZERS[name]
    opt = make and make(model, lr=1e-4 if size == "1b" else 1e-5)
    if opt and name.endswith("in-backward"):
        opt.step_in_backward(clip="running")

    def step(tokens: Tensor) -> list[Tensor]:
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        if opt and not name.startswith(OURS):
            torch.nn.utils.clip_grad_norm_(params, 1.0)
        if opt:
            opt.step()
        model.zero_grad()
        return [loss.detach()]

    results = []
    for shape in batches:
        call = partial(step, torch.randint(config.vocab_size, shape, device="cuda"))
        torch.cuda.reset_peak_memory_stats()
        first, second = (float(call()[0]) for _ in range(2))
        if opt and shape == batches[0] and not second < first:
            sys.exit(f"{name}: a step took the loss from {first} to {second}")
        rounds = 7 if shape == (1, 512) else 1  # The host is the limit there, and it drifts.
        seconds = median_seconds({name: Contender(call)}, "cuda", rounds)[name]
        peak = torch.cuda.max_memory_allocated()
        weights = sum(param.numel() for param in params)
        results.append(Result(shape, seconds * 1e3, peak / 2**30, peak / weights))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.llama", description=__doc__)
    parser.add_argument("--peers", nargs="*", choices=OPTIMIZERS, help="default: all installed")
    parser.add_argument("--size", nargs="*", choices=SETTINGS, default=["1b"])
    parser.add_argument("--json", type=Path, help="also write the results here")
    args = parser.parse_args()
    saved: dict[str, Any] = {"gpu": torch.cuda.get_device_name()}
    for size in args.size:
        print(f"{size}: batches of {SETTINGS[size].batches} tokens. torch-none takes no step.")
        for name in filter(is_installed, OPTIMIZERS):
            if args.peers is None or name in (*args.peers, OURS):
                results = measure(name, size)
                print(f"{name:32}", " | ".join(map(str, results)), flush=True)
                saved.setdefault(size, {})[name] = [result._asdict() for result in results]
                if args.json:
                    args.json.write_text(json.dumps(saved, indent=1))
                gc.collect()
                torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
