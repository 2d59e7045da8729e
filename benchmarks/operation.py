"""What a benchmarked operation is made of."""

import importlib.util
import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch

from .workloads import MODELS, Shape

Tensor: TypeAlias = Any
OURS = "optimcore"


@dataclass(frozen=True)
class Data:
    """Seeded random inputs. Every contender draws its own equal copy."""

    shapes: list[Shape]
    device: str
    dtype: Any

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes))

    def params(self) -> list[Tensor]:
        return self._draw(0, 0.02, ())

    def grads(self, *batch: int) -> list[Tensor]:
        return self._draw(1, 0.01, batch)

    def _draw(self, seed: int, scale: float, batch: Shape) -> list[Tensor]:
        source = torch.Generator(self.device).manual_seed(seed)
        blanks = (torch.empty(batch + s, dtype=self.dtype, device=self.device) for s in self.shapes)
        return [blank.normal_(0, scale, generator=source) for blank in blanks]


def probes(tensors: list[Any]) -> list[Any]:
    """The tensors whose results are checked: the first three and the last three."""
    return tensors[:3] + tensors[-3:]


@dataclass(frozen=True)
class Contender:
    #: One call, which returns the tensors that hold its result.
    call: Callable[[], list[Any]]


@dataclass(frozen=True)
class Operation:
    #: The least that must move between memory and the processor for each weight.
    bytes_moved: float
    #: The first call's results, or at least their `probes`, in float64.
    expected: Callable[[Data], list[Tensor]]
    #: Ours comes first. A peer's name starts with the package that it needs.
    contenders: dict[str, Callable[[Data], Contender]]
    dtype: Any = field(default_factory=lambda: torch.float32)
    #: Relative to the largest expected value.
    tolerance: float = 1e-4
    #: The last model that it is run on unless one is asked for.
    largest: str = "llama_1b"
    #: The shapes that it takes from the model of this name.
    shapes_of: Callable[[str], list[Shape]] = lambda model: MODELS[model]()


@dataclass(frozen=True)
class Row:
    """One contender's result."""

    operation: str
    model: str
    contender: str
    ms: float
    share_of_copy: float
    #: How many times faster optimcore is.
    speed_up: float
    copy_ms: float
    copy_gb_per_s: float
    error: float
    is_right: bool

    @classmethod
    def of(
        cls,
        operation: str,
        model: str,
        seconds: dict[str, float],
        errors: dict[str, float],
        tolerance: float,
        copied_bytes: int,
        copies: float,
    ) -> Iterator["Row"]:
        """`seconds` includes a "copy", and the operation must move `copies` times its bytes."""
        if not errors[OURS] <= tolerance:
            sys.exit(f"{operation} on {model} is wrong: relative error {errors[OURS]:.3g}")
        for contender, error in errors.items():
            taken, copy = seconds[contender], seconds["copy"]
            yield cls(
                operation,
                model,
                contender,
                ms=taken * 1e3,
                share_of_copy=copies * copy / taken,
                speed_up=taken / seconds[OURS],
                copy_ms=copy * 1e3,
                copy_gb_per_s=copied_bytes / copy / 1e9,
                error=error,
                is_right=error <= tolerance,
            )


def is_installed(contender: str) -> bool:
    package = "optax" if "jax" in contender.partition(".")[2] else contender.partition("-")[0]
    return importlib.util.find_spec(package) is not None


def to_jax(tensors: list[Tensor]) -> list[Any]:
    import jax

    return [
        jax.numpy.array(jax.dlpack.from_dlpack(t), copy=True).block_until_ready() for t in tensors
    ]


def norm64(tensors: list[Tensor]) -> Tensor:
    return sum(t.double().square().sum() for t in tensors) ** 0.5
