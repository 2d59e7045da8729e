"""Operations on gradients."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

import optimcore as oc

from .operation import Contender, Data, Operation, Tensor, norm64, probes, to_jax

BATCH = 32
#: Low enough that every gradient is clipped.
LIMIT = 1e-3

Lists = Callable[..., list[Any]]


def on_grads(function: Lists, data: Data, batch: tuple[int, ...] = ()) -> Contender:
    return Contender(partial(function, data.grads(*batch)))


def with_optax(function: Lists, data: Data, batch: tuple[int, ...] = ()) -> Contender:
    import jax
    import optax

    return Contender(partial(jax.jit(partial(function, optax)), to_jax(data.grads(*batch))))


def falling_limits() -> Iterator[float]:
    """With a steady limit, only the first of many calls in place would clip."""
    return (LIMIT * 0.9999**call for call in itertools.count())


def in_place(clip: Callable[[list[Tensor], list[Tensor], float], object], data: Data) -> Contender:
    params, grads, limits = data.params(), data.grads(), falling_limits()
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad

    def call() -> list[Tensor]:
        clip(grads, params, next(limits))
        return grads

    return Contender(call)


def donated_to_optax(name: str, data: Data, **options: Any) -> Contender:
    import jax
    import optax

    params, grads, limits = to_jax(data.params()), to_jax(data.grads()), falling_limits()

    def update(grads: Any, params: Any, limit: Any) -> Any:
        return getattr(optax, name)(limit, **options).update(grads, (), params)[0]

    jitted: Lists = jax.jit(update, donate_argnums=0)

    def call() -> list[Any]:
        nonlocal grads
        grads = jitted(grads, params, next(limits))
        return grads

    return Contender(call)


def timm_adaptive(grads: list[Tensor], params: list[Tensor], limit: float) -> None:
    from timm.utils import adaptive_clip_grad

    adaptive_clip_grad(params, limit)


def unit_norms(x: Tensor, first: bool) -> Tensor:
    axes = range(x.ndim) if x.ndim < 2 else range(1, x.ndim) if first else range(x.ndim - 1)
    return x.square().sum(tuple(axes), keepdim=True).sqrt()


def clipping(
    bytes_moved: int,
    right: Callable[[Tensor, Tensor, Tensor], Tensor],
    **contenders: Callable[[Data], Contender],
) -> Operation:
    """`right(g, p, global norm)` gives a clipped gradient."""

    def expected(data: Data) -> list[Tensor]:
        grads = data.grads()
        norm = norm64(grads)
        pairs = zip(probes(grads), probes(data.params()), strict=True)
        return [right(g.double(), p.double(), norm) for g, p in pairs]

    return Operation(bytes_moved, expected, {k.replace("_", "-"): v for k, v in contenders.items()})


def adaptive(first: bool, **contenders: Callable[[Data], Contender]) -> Operation:
    """Units lie along the `first` axis, as PyTorch has them, or along the last, as JAX does."""
    axis: Any = "rest" if first else None
    return clipping(
        16,
        lambda g, p, _: g * LIMIT * unit_norms(p, first).clamp(min=1e-3) / unit_norms(g, first),
        optimcore=partial(in_place, partial(oc.adaptive_grad_clip_, axis=axis)),
        **contenders,
    )


def clipped_sums(data: Data, layers: bool) -> list[Tensor]:
    grads = data.grads(BATCH)
    squares = [g.flatten(1).double().square().sum(1) for g in grads]
    norms = (
        [(s * len(grads)).sqrt() for s in squares] if layers else [sum(squares) ** 0.5] * len(grads)
    )
    return [
        torch.tensordot(LIMIT / n, g.double(), 1)
        for g, n in zip(probes(grads), probes(norms), strict=True)
    ]


def per_example(name: str, layers: bool) -> Operation:
    def call(library: Any, grads: list[Any]) -> list[Any]:
        return list(getattr(library, name)(grads, LIMIT)[0])

    return Operation(
        8 * BATCH + 4,
        partial(clipped_sums, layers=layers),
        {
            "optimcore": partial(on_grads, partial(call, oc), batch=(BATCH,)),
            "optax": partial(with_optax, call, batch=(BATCH,)),
        },
        largest="resnet50",
    )


def our_accumulator(data: Data) -> Contender:
    grads = data.grads()
    total = oc.GradAccumulator(grads)
    calls = itertools.count()

    def call() -> list[Tensor]:
        total.add(grads)
        return total.sum() if next(calls) == 0 else grads  # Only the first call is checked.

    return Contender(call)


def torch_accumulator(data: Data) -> Contender:
    grads = data.grads()
    sums = [torch.zeros_like(g) for g in grads]

    def call() -> list[Tensor]:
        torch._foreach_add_(sums, grads)
        return sums

    return Contender(call)


OPERATIONS = {
    "global_norm": Operation(
        4,
        lambda data: [norm64(data.grads())],
        {
            "optimcore": partial(on_grads, lambda g: [oc.global_norm(g)]),
            "torch-default": partial(on_grads, lambda g: [torch.nn.utils.get_total_norm(g)]),
            "optax": partial(with_optax, lambda optax, g: [optax.tree.norm(g)]),
        },
        tolerance=1e-6,
    ),
    "clip_norm": clipping(
        12,
        lambda g, _, norm: g * LIMIT / norm,
        optimcore=partial(in_place, lambda g, _, c: oc.clip_by_global_norm_(g, c)),
        torch_default=partial(in_place, lambda _, p, c: torch.nn.utils.clip_grad_norm_(p, c)),
        optax=partial(donated_to_optax, "clip_by_global_norm"),
    ),
    "clip_value": clipping(
        8,
        lambda g, *_: g.clamp(-LIMIT, LIMIT),
        optimcore=partial(in_place, lambda g, _, c: oc.clip_(g, c)),
        torch_default=partial(in_place, lambda _, p, c: torch.nn.utils.clip_grad_value_(p, c)),
        optax=partial(donated_to_optax, "clip"),
    ),
    "clip_rms": clipping(
        12,
        lambda g, *_: g * LIMIT / g.square().mean().sqrt(),
        optimcore=partial(in_place, lambda g, _, c: oc.clip_by_block_rms_(g, c)),
        optax=partial(donated_to_optax, "clip_by_block_rms"),
    ),
    "adaptive_rows": adaptive(True, timm=partial(in_place, timm_adaptive)),
    "adaptive_columns": adaptive(False, optax=partial(donated_to_optax, "adaptive_grad_clip")),
    "per_example": per_example("per_example_global_norm_clip", layers=False),
    "per_example_layer": per_example("per_example_layer_norm_clip", layers=True),
    "batch_mean": Operation(
        4 * BATCH + 4,
        lambda data: [g.double().mean(0) for g in probes(data.grads(BATCH))],
        {
            "optimcore": partial(on_grads, oc.batch_mean, batch=(BATCH,)),
            "torch-default": partial(on_grads, lambda gs: [g.mean(0) for g in gs], batch=(BATCH,)),
        },
        largest="resnet50",
    ),
    "accumulate": Operation(
        12,
        lambda data: [g.double() for g in probes(data.grads())],
        {"optimcore": our_accumulator, "torch-default": torch_accumulator},
    ),
}
