"""Group norm, forward and with backward, in both layouts.

On a GPU the figure is device time: a graph replays calls over inputs that rotate past the L2
cache. On the CPU it is the wall-clock time of the call.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import torch

import optimcore as oc

from .operation import OURS, Contender, Row, Tensor
from .timing import median_seconds
from .workloads import GROUP_NORM

GROUPS = 32
ROTATED_BYTES = 256 << 20
PEERS = ["torch-default", "torch-compiled"]
#: The activation, and the dtype on a GPU. The CPU takes float32.
OPERATIONS: dict[str, tuple[Any, str]] = {
    "group_norm": ("silu", "bfloat16"),
    "group_norm_plain": (None, "bfloat16"),
    "group_norm_float32": ("silu", "float32"),
}

#: Takes `x`, weight, bias, and `dy` or None. Returns `y`, and with `dy` the three gradients.
Run = Callable[[Tensor, Tensor, Tensor, Tensor | None], list[Tensor]]


def ours(activation: Any, out: Tensor | None = None) -> Run:
    def run(x: Tensor, weight: Tensor, bias: Tensor, dy: Tensor | None) -> list[Tensor]:
        if dy is None:
            return [oc.group_norm(x, GROUPS, weight, bias, activation=activation, out=out)]
        y, *stats = oc.group_norm(x, GROUPS, weight, bias, activation=activation, return_stats=True)
        gradients = oc.group_norm_backward(
            dy, x, GROUPS, stats[0], stats[1], weight, bias, activation=activation
        )
        return [y, *gradients]

    return run


def with_torch(activation: Any, compiled: bool = False) -> Run:
    def plain(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        y = torch.nn.functional.group_norm(x, GROUPS, weight, bias)
        return torch.nn.functional.silu(y) if activation else y

    if compiled:
        torch.compiler.reset()
    forward = torch.compile(plain, dynamic=False) if compiled else plain

    def run(x: Tensor, weight: Tensor, bias: Tensor, dy: Tensor | None) -> list[Tensor]:
        if dy is None:
            return [forward(x, weight, bias)]
        inputs = [t.detach().requires_grad_() for t in (x, weight, bias)]
        y = forward(*inputs)
        return [y.detach(), *torch.autograd.grad(y, inputs, dy)]

    return run


@dataclass
class Inputs:
    xs: list[Tensor]
    dys: list[Tensor | None]
    weight: Tensor
    bias: Tensor

    def error_of(self, run: Run, expected: list[Tensor]) -> float:
        results = run(self.xs[0], self.weight, self.bias, self.dys[0])
        pairs = zip(results, expected, strict=False)
        return max(float((got - right).abs().max() / right.abs().max()) for got, right in pairs)

    def timed(self, run: Run) -> Contender:
        def call() -> list[Tensor]:
            pairs = zip(self.xs, self.dys, strict=True)
            return [t for x, dy in pairs for t in run(x, self.weight, self.bias, dy)]

        if not self.weight.is_cuda:
            return Contender(call)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            results = call()
        return Contender(lambda: graph.replay() or results)


def draw(shape: tuple[int, ...], layout: str, dtype: Any, device: str) -> Inputs:
    torch.manual_seed(0)
    order = torch.channels_last if layout == "nhwc" else torch.contiguous_format
    blank = torch.empty(shape, dtype=dtype, device=device, memory_format=order)
    count = max(2, ROTATED_BYTES // blank.nbytes) if device == "cuda" else 1
    xs, dys = ([torch.randn_like(blank) for _ in range(count)] for _ in range(2))
    weight, bias = torch.randn(2, shape[1], dtype=dtype, device=device)
    return Inputs(xs, dys, weight, bias)


def measure(
    name: str, models: list[str] | None, peers: list[str] | None, device: str, rounds: int
) -> Iterator[Row]:
    activation, on_gpu = OPERATIONS[name]
    dtype = getattr(torch, on_gpu if device == "cuda" else "float32")
    tolerance = 1e-4 if dtype == torch.float32 else 1e-2
    for model, layout in product(models or GROUP_NORM, ["nchw", "nhwc"]):
        both = draw(GROUP_NORM[model], layout, dtype, device)
        x, forward = both.xs[0], Inputs(both.xs, [None] * len(both.xs), both.weight, both.bias)
        first: list[Any] = [x, both.weight, both.bias, both.dys[0]]
        expected = with_torch(activation)(*(t.double().contiguous() for t in first))
        targets = {id(t): torch.zeros_like(t) for t in both.xs}
        copy = forward.timed(partial(lambda to, x, *_: [to[id(x)].copy_(x)], targets))
        for direction, inputs, copies in [("forward", forward, 1.0), ("both", both, 2.5)]:
            runs = {OURS: ours(activation)}
            if device == "cpu" and direction == "forward":
                runs[f"{OURS}-out"] = ours(activation, targets[id(x)])
            for peer in PEERS if peers is None else [p for p in PEERS if p in peers]:
                runs[peer] = with_torch(activation, compiled=peer == "torch-compiled")
            errors = {c: inputs.error_of(run, expected) for c, run in runs.items()}
            timed = {c: inputs.timed(run) for c, run in runs.items()}
            totals = median_seconds(timed | {"copy": copy}, device, rounds)
            seconds = {c: total / len(both.xs) for c, total in totals.items()}
            cell = f"{model} {layout} {direction}"
            yield from Row.of(name, cell, seconds, errors, tolerance, 2 * x.nbytes, copies)
