"""Rules written in Python, through optimcore.torch, beside their sources and the built-in rules."""

import argparse
import gc
import importlib
import importlib.util
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import optimcore.rules as r
import optimcore.torch as ot

from .operation import Data, probes
from .steps import with_torch
from .timing import median_seconds, wait
from .workloads import MODELS


@r.rule(exp_avg=r.State(), exp_avg_sq=r.State(square=True))
def adamw(
    p: Any,
    g: Any,
    s: Any,
    t: Any,
    *,
    lr: Any,
    betas: Any = (0.9, 0.999),
    eps: Any = 1e-8,
    weight_decay: Any = 0.01,
) -> Any:
    s.exp_avg = betas[0] * s.exp_avg + (1 - betas[0]) * g
    s.exp_avg_sq = betas[1] * s.exp_avg_sq + (1 - betas[1]) * g * g
    m, v = s.exp_avg / (1 - betas[0] ** t), s.exp_avg_sq / (1 - betas[1] ** t)
    return lr * (m / (r.sqrt(v) + eps) + weight_decay * p)


@r.rule(momentum=r.State())
def muon(
    p: Any, g: Any, s: Any, t: Any, *, lr: Any, beta: Any = 0.95, weight_decay: Any = 0.1
) -> Any:
    s.momentum = beta * s.momentum + (1 - beta) * g
    scale = r.sqrt(r.maximum(p.shape[0] / p.shape[1], 1))
    return lr * scale * r.orthogonalize(beta * s.momentum + (1 - beta) * g) + lr * weight_decay * p


#: Ours, the path of its peer, and options for both.
RULES: dict[str, tuple[Any, str, dict[str, Any]]] = {
    "AdamW": (ot.from_rule(adamw), "optimcore.torch.AdamW", {}),
    "AdamW_int8": (ot.from_rule(adamw), "optimcore.torch.AdamW", {"state_dtype": "int8"}),
    "Muon": (ot.from_rule(muon), "optimcore.torch.Muon", {}),
    "Adamax": (ot.Adamax, "torch.optim.Adamax", {}),
    "Adadelta": (ot.Adadelta, "torch.optim.Adadelta", {}),
    "Adopt": (ot.Adopt, "timm.optim.Adopt", {}),
    "AdaBelief": (ot.AdaBelief, "timm.optim.AdaBelief", {}),
    "StableAdamW": (ot.StableAdamW, "optimi.StableAdamW", {}),
    "CautiousAdamW": (ot.CautiousAdamW, "timm.optim.AdamWLegacy", {"caution": True}),
    "Adan": (ot.Adan, "timm.optim.Adan", {}),
    "CAME": (ot.CAME, "came_pytorch.CAME", {}),
}


def compare(name: str, model: str, device: str, rounds: int, with_sources: bool) -> str:
    ours, path, options = RULES[name]
    shapes = MODELS[model]()
    if name == "Muon":  # It takes only the hidden layers' matrices.
        shapes = [s for s in shapes if len(s) == 2 and max(s) < 30_000 and s != (1024, 768)]
    data, classes = Data(shapes, device, torch.float32), {"rule": ours}
    module, _, cls = path.rpartition(".")
    package = module.partition(".")[0]
    if package == "optimcore" or (with_sources and importlib.util.find_spec(package)):
        classes[path] = getattr(importlib.import_module(module), cls)
        if (package, device) == ("optimi", "cpu"):  # It would use Triton there too, and fail.
            classes[path] = partial(classes[path], triton=False)

    contenders, updates, first, start = {}, [], {}, 0.0

    def timed(make: Callable[..., Any], params: Any) -> Any:
        nonlocal start
        wait(params, device)
        start = time.perf_counter()
        return make(params, lr=1e-3, **options)

    for key, own in classes.items():
        contenders[key] = with_torch(partial(timed, own), data)
        wait(contenders[key].call(), device)
        first[key] = time.perf_counter() - start
        pairs = zip(probes(contenders[key].call()), probes(data.params()), strict=True)
        updates.append(torch.cat([(new - old).flatten() for new, old in pairs]))
    tolerance = 0.1 if "state_dtype" in options else 0.02
    if not (updates[0] - updates[-1]).norm() <= tolerance * updates[0].norm():
        sys.exit(f"{name} on {model}: the updates differ")
    seconds = median_seconds(contenders, device, rounds)
    times = ", ".join(f"{key} {1e3 * value:.3f} ms" for key, value in seconds.items())
    return f"{times}; the rule's first step {first['rule']:.3f} s"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.rules", description=__doc__)
    parser.add_argument("rules", nargs="*", help=f"among {', '.join(RULES)}; default: all")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["lora", "gpt2"])
    parser.add_argument("--rounds", type=int, default=5, help="the median of these is reported")
    parser.add_argument("--no-sources", action="store_true", help="time no other library")
    args = parser.parse_args()
    for name in args.rules or RULES:
        for model in args.models:
            row = compare(name, model, args.device, args.rounds, not args.no_sources)
            print(f"{name:14} {model:9} {row}", flush=True)
            gc.collect()


if __name__ == "__main__":
    main()
