"""Measuring an operation on the parameter shapes of each model."""

import gc
from collections.abc import Iterator

import torch

from . import adaptive, gradients, muon, steps
from .operation import OURS, Contender, Data, Row, Tensor, is_installed, probes
from .timing import median_seconds, memory_floors, wait
from .workloads import MODELS

OPERATIONS = steps.OPERATIONS | muon.OPERATIONS | adaptive.OPERATIONS | gradients.OPERATIONS
PEERS = sorted({c for operation in OPERATIONS.values() for c in operation.contenders} - {OURS})


def as_torch(result: Tensor) -> Tensor:
    return result.detach() if torch.is_tensor(result) else torch.from_dlpack(result)


def first_call_error(contender: Contender, expected: list[Tensor], device: str) -> float:
    """The largest error of any element, relative to the largest value of its tensor."""
    results = contender.call()
    wait(results, device)
    errors = [
        (as_torch(result).double() - right).abs().max() / right.abs().max()
        for result, right in zip(probes(results), probes(expected), strict=True)
    ]
    return float(torch.stack(errors).max())


def measure(
    name: str, models: list[str] | None, peers: list[str] | None, device: str, rounds: int
) -> Iterator[Row]:
    operation = OPERATIONS[name]
    chosen = [c for c in operation.contenders if c == OURS or peers is None or c in peers]
    chosen = list(filter(is_installed, chosen))
    fitting = list(MODELS)[: list(MODELS).index(operation.largest) + 1]
    for model in models or fitting[: None if device == "cuda" else 4]:
        data = Data(operation.shapes_of(model), device, operation.dtype)
        expected = operation.expected(data)
        floors = memory_floors(device, data.size * operation.bytes_moved)
        seconds: dict[str, float] = {}
        errors: dict[str, float] = {}
        # A GPU has no room for all copies of a large model, but there the host's drift is hidden.
        apart = device == "cuda" and data.size > 200e6
        for heat in [[c] for c in chosen] if apart else [chosen]:
            running = {c: operation.contenders[c](data) for c in heat}
            errors |= {c: first_call_error(running[c], expected, device) for c in heat}
            passes = {floor: made for floor, (made, _) in floors.items() if OURS in heat}
            seconds |= median_seconds(running | passes, device, rounds)
            del running
            gc.collect(1)
            torch.cuda.empty_cache()
        rates = {moved / seconds[floor]: (floor, moved) for floor, (_, moved) in floors.items()}
        fastest, copied = rates[max(rates)]
        seconds["copy"] = seconds[fastest]
        copies = data.size * operation.bytes_moved / copied
        yield from Row.of(name, model, seconds, errors, operation.tolerance, copied, copies)
