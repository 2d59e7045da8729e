"""Counts the float64 instructions of each operation, conversions included, with Nsight Compute.

Consumer GPUs run those at 1/64 of float32's rate. The count is for each element of a 4,096²
bfloat16 tensor, or of a convolution's weight of that size. It takes an instruction as 32 operations
however few of a warp's threads run it.
"""

import argparse
import csv
import itertools
import re
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial

import torch

import optimcore as oc

SIDE = 4096
_FLOAT64 = re.compile(r"\b(D(ADD|MUL|FMA|SETP|MNMX)|(F2F|F2I|I2F|FRND)\S*\.F64|MUFU\.R..64H)\b")
#: The profile has a kernel with this in its name after each operation.
_SEPARATOR = "spin_kernel"


def operations() -> Iterator[tuple[str, Callable[[], object]]]:
    weight, grad = torch.randn(2, SIDE, SIDE, dtype=torch.bfloat16, device="cuda")
    yield "norm", partial(oc.global_norm, grad)
    yield "clip + AdamW", partial(oc.AdamW(weight, max_grad_norm=1.0).step, grad)
    for rule in (oc.Adafactor, oc.Prodigy, oc.LAMB, oc.Muon):
        yield rule.__name__, partial(rule(weight).step, grad)
    for side in (1, 3):
        filters = torch.randn(2, SIDE // side, SIDE // side, side, side).to(weight)
        yield f"Adafactor {side}x{side}", partial(oc.Adafactor(filters[0]).step, filters[1])
    yield "group norm", partial(oc.group_norm, grad.view(16, 256, 64, 64), 32, activation="silu")


def run_under_profiler() -> None:
    for name, call in operations():
        call()
        torch.cuda.synchronize()
        with torch.cuda.profiler.profile():
            call()
            torch.cuda._sleep(1)
            torch.cuda.synchronize()
        print("operation:", name, file=sys.stderr)


def counts_in(report: str) -> Iterator[int]:
    """The float64 instructions of each operation, from ncu's tables of machine code."""
    total = 0
    # ncu prints some tables twice in a row.
    for table, _ in itertools.groupby(report.split('"Kernel Name",')[1:]):
        (name, *_), _header, *rows = csv.reader(table.splitlines())
        total += sum(int(row[2]) for row in rows if len(row) == 3 and _FLOAT64.search(row[1]))
        if _SEPARATOR in name:
            yield total
            total = 0


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.doubles", description=__doc__)
    parser.add_argument("--profiled", action="store_true", help=argparse.SUPPRESS)
    if parser.parse_args().profiled:
        return run_under_profiler()
    ncu = "ncu --csv --page source --print-source sass --metrics inst_executed"
    ncu += " --profile-from-start off --clock-control none --cache-control none"
    command = [*ncu.split(), sys.executable, "-m", "benchmarks.doubles", "--profiled"]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode != 0:
        sys.exit(result.stdout[-2000:] + result.stderr)
    names = re.findall(r"^operation: (.*)", result.stderr, re.MULTILINE)
    print(torch.cuda.get_device_name())
    for name, count in zip(names, counts_in(result.stdout), strict=True):
        print(f"{name:14} {32 * count / SIDE**2:6.3f}")


if __name__ == "__main__":
    main()
