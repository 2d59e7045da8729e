"""Checks and times operations on the shapes of real models, beside every installed peer."""

import argparse
import gc
import json
import os
import platform
import sys
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path

import torch

import optimcore as oc

from . import gradients, steps
from .operation import Contender, Data, Operation, Tensor, is_installed, probes
from .timing import median_seconds, plain_copy, wait
from .workloads import MODELS

OPERATIONS = steps.OPERATIONS | gradients.OPERATIONS
OURS = "optimcore"


@dataclass(frozen=True)
class Row:
    operation: str
    model: str
    contender: str
    ms: float
    share_of_copy: float
    #: How many times faster optimcore is.
    speed_up: float
    copy_gb_per_s: float
    error: float


def first_call_error(contender: Contender, expected: list[Tensor], device: str) -> float:
    """The largest error of any element, relative to the largest value of its tensor."""
    results = contender.call()
    wait(results, device)
    errors = [
        (torch.from_dlpack(result).double() - right).abs().max() / right.abs().max()
        for result, right in zip(probes(results), probes(expected), strict=True)
    ]
    return float(torch.stack(errors).max())


def measure(name: str, model: str, peers: list[str] | None, device: str, rounds: int) -> list[Row]:
    operation: Operation = OPERATIONS[name]
    data = Data(MODELS[model](), device, operation.dtype)
    expected = operation.expected(data)
    chosen = [c for c in operation.contenders if c == OURS or peers is None or c in peers]
    chosen = list(filter(is_installed, chosen))
    copy, copied = plain_copy(device)
    seconds: dict[str, float] = {}
    errors: dict[str, float] = {}
    # A GPU is steady, and has no room for all contenders at once.
    for heat in [[c] for c in chosen] if device == "cuda" else [chosen]:
        running = {c: operation.contenders[c](data) for c in heat}
        errors |= {c: first_call_error(running[c], expected, device) for c in heat}
        if not errors[OURS] <= operation.tolerance:
            sys.exit(f"{name} on {model} is wrong: relative error {errors[OURS]:.3g}")
        seconds |= median_seconds(
            running | ({"copy": copy} if OURS in heat else {}), device, rounds
        )
        del running
        gc.collect(1)
        torch.cuda.empty_cache()
    bandwidth = copied / seconds["copy"]
    floor = data.size * operation.bytes_moved / bandwidth
    return [
        Row(
            name,
            model,
            c,
            seconds[c] * 1e3,
            floor / seconds[c],
            seconds[c] / seconds[OURS],
            bandwidth / 1e9,
            errors[c],
        )
        for c in chosen
    ]


def describe(device: str) -> dict[str, object]:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = [line.partition(": ")[2] for line in lines if line.startswith("model name")]
    return {
        "gpu": torch.cuda.get_device_name() if device == "cuda" else None,
        "cpu": names[0] if names else platform.machine(),
        "threads": oc.get_num_threads(),
        "versions": {p: version(p) for p in ("torch", "jax", "optax", "timm") if is_installed(p)},
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("operations", nargs="+", choices=OPERATIONS)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument(
        "--models", nargs="+", choices=MODELS, help="default: on the CPU, up to gpt2"
    )
    known = sorted({c for operation in OPERATIONS.values() for c in operation.contenders} - {OURS})
    parser.add_argument("--peers", nargs="*", choices=known, help="default: all that are installed")
    parser.add_argument("--rounds", type=int, default=7, help="the median of these is reported")
    parser.add_argument("--json", type=Path, help="also write the results here")
    args = parser.parse_args()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if args.device == "cpu":
        os.environ["JAX_PLATFORMS"] = "cpu"

    machine = describe(args.device)
    print(machine)
    print(
        f"{'operation':18} {'model':10} {'contender':14} {'ms':>9} {'of copy':>8} {'speed-up':>8}"
    )
    rows: list[Row] = []
    for name in args.operations:
        fitting = list(MODELS)[: list(MODELS).index(OPERATIONS[name].largest) + 1]
        for model in args.models or fitting[: None if args.device == "cuda" else 4]:
            for row in measure(name, model, args.peers, args.device, args.rounds):
                rows.append(row)
                note = f"copy {row.copy_gb_per_s:.0f} GB/s" if row.contender == OURS else ""
                if not row.error <= OPERATIONS[name].tolerance:
                    note = f"off by {row.error:.1e}"
                print(
                    f"{name:18} {model:10} {row.contender:14} {row.ms:9.4f} "
                    f"{row.share_of_copy:8.0%} {row.speed_up:7.2f}x  {note}",
                    flush=True,
                )
            if args.json:
                results = {"machine": machine, "results": [asdict(row) for row in rows]}
                args.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
