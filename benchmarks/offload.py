"""Clip + step on llama_1b in bfloat16, with the state in pinned host memory.

It needs a GPU. The floor is the time to copy the state's bytes both ways at once.
"""

import argparse
import gc
import sys
from functools import partial
from pathlib import Path
from typing import Any

import torch

import optimcore.torch as ot

from .operation import Contender, Data, probes
from .timing import median_seconds
from .workloads import llama_1b

ROUNDED: dict[str, Any] = {"weight_update": "stochastic"}
RUNS: dict[str, Any] = {
    "AdamW, float32 and master": ot.AdamW,
    "AdamW, bfloat16": partial(ot.AdamW, state_dtype="bfloat16", **ROUNDED),
    "AdamW, int8": partial(ot.AdamW, state_dtype="int8", **ROUNDED),
    "LAMB, bfloat16": partial(ot.LAMB, state_dtype="bfloat16", **ROUNDED),
    "Muon, bfloat16": partial(ot.Muon, state_dtype="bfloat16", **ROUNDED),
}


def seconds_per_byte() -> float:
    hosts = [torch.zeros(2**28, dtype=torch.uint8).pin_memory() for _ in range(2)]
    gpus, streams = [host.cuda() for host in hosts], [torch.cuda.Stream() for _ in hosts]

    def both_ways() -> list[Any]:
        for stream, to, source in zip(
            streams, (gpus[0], hosts[1]), (hosts[0], gpus[1]), strict=True
        ):
            with torch.cuda.stream(stream):
                to.copy_(source, non_blocking=True)
        return gpus

    return median_seconds({"link": Contender(both_ways)}, "cuda", 5)["link"] / 2**28


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096


def measure(name: str, link: float) -> str:
    data = Data(llama_1b(), "cuda", torch.bfloat16)

    def first_step(offload: str | None) -> tuple[Any, list[Any]]:
        params = data.params()
        for param, grad in zip(params, data.grads(), strict=True):
            param.grad = grad
        opt = RUNS[name](params, max_grad_norm=1.0, offload=offload)
        opt.step()
        return opt, params

    expected = probes(first_step(None)[1])
    before = resident_bytes()
    opt, params = first_step("state")
    pinned = resident_bytes() - before
    if not all(map(torch.equal, probes(params), expected)):
        sys.exit(f"{name}: offloading changed the result")
    size = sum(x.nbytes for state in opt.state.values() for x in state.values() if x.is_cpu)
    seconds = median_seconds({name: Contender(lambda: opt.step() or params)}, "cuda", 1)[name]
    times = f"{seconds * 1e3:6.1f} ms, floor {size * link * 1e3:6.1f} ms"
    return f"{times}, state {size / 2**30:5.2f} GiB, host memory {pinned / size:.3f} times that"


def main() -> None:
    argparse.ArgumentParser(prog="python -m benchmarks.offload", description=__doc__).parse_args()
    link = seconds_per_byte()
    print(f"The link moves {1e-9 / link:.1f} GB/s each way at once.")
    for name in RUNS:
        print(f"{name:26} {measure(name, link)}", flush=True)
        gc.collect()


if __name__ == "__main__":
    main()
