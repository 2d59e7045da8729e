"""Wall-clock time of calls made back to back, so that the host's share counts."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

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


def plain_copy(device: str) -> tuple[Contender, int]:
    """A copy far larger than any cache, and the bytes that it reads and writes."""
    source = torch.rand(2**28 if device == "cuda" else 2**27, device=device)
    target = torch.zeros_like(source)
    return Contender(lambda: [target.copy_(source)]), 2 * source.nbytes
