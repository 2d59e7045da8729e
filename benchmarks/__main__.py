"""Checks and times operations on the shapes of real models, beside every installed peer."""

import argparse
import json
import os
import platform
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

import torch

import optimcore as oc

from . import group_norm, trees
from .operation import OURS, Row, is_installed
from .workloads import GROUP_NORM, MODELS

#: Each operation's way of measuring, and the models that it knows.
OPERATIONS = dict.fromkeys(trees.OPERATIONS, (trees.measure, list(MODELS))) | dict.fromkeys(
    group_norm.OPERATIONS, (group_norm.measure, list(GROUP_NORM))
)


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


def show(row: Row) -> None:
    note = "" if row.is_right else f"off by {row.error:.1e}"
    if row.contender.startswith(OURS):
        note = f"floor {row.copy_gb_per_s:.0f} GB/s"
        if row.operation in group_norm.OPERATIONS:
            note += f"; {row.ms / row.copy_ms:.2f} copies"
    print(
        f"{row.operation:22} {row.model:24} {row.contender:20} {row.ms:9.4f} "
        f"{row.share_of_copy:8.0%} {row.speed_up:7.2f}x  {note}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("operations", nargs="+", choices=OPERATIONS)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument(
        "--models",
        nargs="+",
        choices=[*MODELS, *GROUP_NORM],
        help="default: all that an operation knows, and on the CPU none above gpt2",
    )
    parser.add_argument("--peers", nargs="*", choices=trees.PEERS, help="default: all installed")
    parser.add_argument("--rounds", type=int, default=7, help="the median of these is reported")
    parser.add_argument("--json", type=Path, help="also write the results here")
    args = parser.parse_args()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if args.device == "cpu":
        os.environ["JAX_PLATFORMS"] = "cpu"

    machine = describe(args.device)
    print(machine)
    print(f"{'operation':22} {'model':24} {'contender':20} {'ms':>9} {'of floor':>8} speed-up")
    rows = []
    for name in args.operations:
        measure, known = OPERATIONS[name]
        models = args.models and [model for model in args.models if model in known]
        if models == []:
            parser.error(f"{name} knows the models {', '.join(known)}")
        for row in measure(name, models, args.peers, args.device, args.rounds):
            show(row)
            rows.append(asdict(row))
            if args.json:
                args.json.write_text(json.dumps({"machine": machine, "results": rows}, indent=1))


if __name__ == "__main__":
    main()
