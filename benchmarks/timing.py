"""Wall-clock time of calls made back to back, so that the host's share counts."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

import optimcore as oc

from .operation import Contender

ROUND_SECONDS = 0.02


def wait(results: list[Any], device: str) -> None:
    if hasattr(results[0], "block_until_ready"):
        results[0].block_until_ready()
    if device == "cuda":
        torch.cuda.synchronize()


def _seconds(call: Callable[[], list[Any]], count: int, device: str) -> float:
    wait(call(), device)
    start = time.perf_counter()
    for _ in range(count):
        results = call()
    wait(results, device)
    return (time.perf_counter() - start) / count


def median_seconds(contenders: dict[str, Contender], device: str, rounds: int) -> dict[str, float]:
    """The contenders take turns, because the bandwidth of a shared machine drifts."""
    least = 3 if device == "cuda" else 1
    counts = {}
    for name, contender in contenders.items():
        fitting = ROUND_SECONDS / _seconds(contender.call, least, device)
        # A GPU is idle while the host prepares a round's first call, so that must be one of many.
        counts[name] = max(least, round(fitting), round(min(20, 5 * fitting)) * (device == "cuda"))
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            times[name].append(_seconds(contender.call, counts[name], device))
    return {name: statistics.median(values) for name, values in times.items()}


def memory_floors(device: str, bytes_moved: float) -> dict[str, tuple[Contender, int]]:
    """Passes that do nothing but move memory, with the bytes that each moves. The fastest counts.

    On a GPU that is a copy far larger than its cache. A CPU copies slowly, as it reads the target
    too, and its caches can hold a small model. So there the passes only read, or work in place, on
    the least memory that an operation which moves `bytes_moved` can have touched. A few cores need
    several prefetched streams to reach their limit, so our step with the least arithmetic is one.
    """
    size = 2**28 if device == "cuda" else min(2**27, int(bytes_moved) // 32 * 2)
    a, b = (torch.rand(size, device=device) for _ in range(2))
    if device == "cuda":
        return {"copy": (Contender(lambda: [b.copy_(a)]), 2 * a.nbytes)}
    weight, grad = a.chunk(2)
    sgd = oc.SGD(weight, lr=0, momentum=0.5, ema_decay=0.5)
    return {
        "stream": (Contender(lambda: [sgd.step(grad).skipped]), 7 * weight.nbytes),
        "read": (Contender(lambda: [a.sum(), b.sum()]), 2 * a.nbytes),
        "add": (Contender(lambda: [a.add_(b)]), 3 * a.nbytes),
        "negate": (Contender(lambda: [a.neg_(), b.neg_()]), 4 * a.nbytes),
    }
