"""Optimizer steps."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import optimcore as oc
import optimcore.torch

from .operation import Contender, Data, Operation, Tensor, norm64, probes, to_jax

LR, DECAY, EPS, LIMIT = 1e-2, 0.1, 1e-6, 1.0


def ours(rule: Any, data: Data, **options: Any) -> Contender:
    params, grads = data.params(), data.grads()
    opt = rule(params, **options)

    def call() -> list[Tensor]:
        opt.step(grads)
        return params

    return Contender(call)


def with_torch(make: Any, data: Data, clip: bool = False, compiled: bool = False) -> Contender:
    params = data.params()
    for param, grad in zip(params, data.grads(), strict=True):
        param.grad = grad
    opt = make(params)

    def call() -> list[Tensor]:
        if clip:
            torch.nn.utils.clip_grad_norm_(params, LIMIT)
        opt.step()
        return params

    if compiled:
        torch.compiler.reset()
    return Contender(torch.compile(call) if compiled else call)


def with_optax(make: Callable[[Any], Any], data: Data, clip: bool = False) -> Contender:
    import optax

    transform = make(optax)
    if clip:
        transform = optax.chain(optax.clip_by_global_norm(LIMIT), transform)
    return with_jax(transform, data)


def ours_in_jax(name: str, data: Data, by_updates: bool, **options: Any) -> Contender:
    import optimcore.jax

    return with_jax(getattr(optimcore.jax, name)(LR, **options), data, by_updates)


def jax_forms(name: str, clip: bool) -> dict[str, Callable[[Data], Contender]]:
    make = partial(
        ours_in_jax, name, eps=EPS, weight_decay=DECAY, max_grad_norm=LIMIT if clip else None
    )
    return {
        "optimcore.jax": partial(make, by_updates=False),
        "optimcore.jax-update": partial(make, by_updates=True),
    }


def with_jax(transform: Any, data: Data, by_updates: bool = True) -> Contender:
    import jax
    import optax

    params, grads = to_jax(data.params()), to_jax(data.grads())
    state = jax.jit(transform.init)(params)

    def update(params: Any, state: Any, grads: Any) -> Any:
        if not by_updates:
            return transform.step(params, state, grads)
        updates, state = transform.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    jitted: Callable[..., tuple[list[Any], Any]] = jax.jit(update, donate_argnums=(0, 1))

    def call() -> list[Any]:
        nonlocal params, state
        params, state = jitted(params, state, grads)
        return params

    return Contender(call)


def first_step(
    move: Callable[[Tensor, Tensor], Tensor], data: Data, clip: bool = False
) -> list[Tensor]:
    grads = data.grads()
    factor = min(1.0, LIMIT / float(norm64(grads))) if clip else 1.0
    pairs = zip(probes(data.params()), probes(grads), strict=True)
    return [p.double() - move(p.double(), g.double() * factor) for p, g in pairs]


def adam_direction(p: Tensor, g: Tensor) -> Tensor:
    return g / (g.abs() + EPS) + DECAY * p


def adamw(bytes_moved: float, clip: bool = False, own: Any = (), **details: Any) -> Operation:
    options: dict[str, Any] = {"lr": LR, "eps": EPS, "weight_decay": DECAY}
    peer = partial(torch.optim.AdamW, **options)
    mine: dict[str, Any] = options | dict(own) | {"max_grad_norm": LIMIT if clip else None}
    return Operation(
        bytes_moved,
        partial(first_step, lambda p, g: LR * adam_direction(p, g), clip=clip),
        {
            "optimcore": partial(ours, oc.AdamW, **mine),
            "optimcore.torch": partial(with_torch, partial(optimcore.torch.AdamW, **mine)),
            "torch-default": partial(with_torch, peer, clip=clip),
            "torch-fused": partial(with_torch, partial(peer, fused=True), clip=clip),
            "torch-compiled": partial(with_torch, peer, clip=clip, compiled=True),
            "optax": partial(
                with_optax, lambda o: o.adamw(LR, eps=EPS, weight_decay=DECAY), clip=clip
            ),
            **({} if details or own else jax_forms("adamw", clip)),
        },
        **details,
    )


def tracked_adamw() -> Operation:
    """Clipping and AdamW with `track_norms`, and beside it the same step without."""

    def make(params: list[Tensor]) -> Any:
        opt = oc.AdamW(params, lr=LR, eps=EPS, weight_decay=DECAY, max_grad_norm=LIMIT)
        opt.track_norms = True
        return opt

    plain = adamw(32, clip=True)
    contenders: dict[str, Any] = {
        "optimcore": partial(ours, make),
        "optimcore-untracked": plain.contenders["optimcore"],
    }
    return Operation(32, plain.expected, contenders)


def timm_optimizer(name: str, **options: Any) -> Callable[[Data], Contender]:
    def make(params: list[Tensor]) -> Any:
        import timm.optim

        return getattr(timm.optim, name)(params, **options)

    return partial(with_torch, make)


def lamb(bytes_moved: int, clip: bool = False) -> Operation:
    options: dict[str, Any] = {"lr": LR, "eps": EPS, "weight_decay": DECAY}
    limit = LIMIT if clip else None

    def move(p: Tensor, g: Tensor) -> Tensor:
        u = adam_direction(p, g)
        return LR * p.norm() / u.norm() * u

    return Operation(
        bytes_moved,
        partial(first_step, move, clip=clip),
        {
            "optimcore": partial(ours, oc.LAMB, max_grad_norm=limit, **options),
            "timm": timm_optimizer("Lamb", max_grad_norm=limit, **options),
            "optax": partial(
                with_optax, lambda o: o.lamb(LR, eps=EPS, weight_decay=DECAY), clip=clip
            ),
            **jax_forms("lamb", clip),
        },
    )


def lars() -> Operation:
    # Without decay the two variants take the same first step, so one check serves all three.
    options: dict[str, Any] = {"lr": 1.0, "momentum": 0.9, "weight_decay": 0}
    return Operation(
        20,
        partial(first_step, lambda p, g: LR * p.norm() / g.norm() * g),
        {
            "optimcore": partial(ours, oc.LARS, trust_coefficient=LR, **options),
            "timm": timm_optimizer("Lars", trust_coeff=LR, always_adapt=True, **options),
            "optax": partial(with_optax, lambda o: o.lars(1.0, trust_coefficient=LR)),
        },
    )


#: Each way to store a weight: its dtype, its `weight_update`, and the bytes that it and its
#: gradient move.
WEIGHTS = {
    "f32": (torch.float32, "master", 12),
    "bf16": (torch.bfloat16, "stochastic", 6),
    "bf16master": (torch.bfloat16, "master", 10),
    "f16": (torch.float16, "stochastic", 6),
    "f16master": (torch.float16, "master", 14),
}
#: The same for two moments. int8 has a 2-byte scale for every 32 values.
STATES = {"f32": ("float32", 16), "bf16": ("bfloat16", 8), "int8": ("int8", 4.25)}


#: Other packages' 8-bit AdamW: its module, its class, and what keeps it from adding a master.
EIGHT_BIT_PEERS: dict[str, tuple[str, str, dict[str, Any]]] = {
    "bitsandbytes": ("bitsandbytes.optim", "AdamW8bit", {}),
    "torchao": ("torchao.optim", "AdamW8bit", {}),
    "flashoptim": ("flashoptim", "FlashAdamW", {"master_weight_bits": None}),
}


def eight_bit_adamw(package: str, params: Any, **options: Any) -> Any:
    module, name, own = EIGHT_BIT_PEERS[package]
    params = [param.requires_grad_() for param in params]  # flashoptim skips any other.
    return getattr(importlib.import_module(module), name)(params, **options, **own)


def stored_adamw(weights: str, state: str) -> Operation:
    dtype, weight_update, weight_bytes = WEIGHTS[weights]
    state_dtype, state_bytes = STATES[state]
    own = {"state_dtype": state_dtype, "weight_update": weight_update}
    operation = adamw(weight_bytes + state_bytes, own=own, dtype=dtype, tolerance=1e-2)
    for package in EIGHT_BIT_PEERS if state == "int8" else ():
        make = partial(eight_bit_adamw, package, lr=LR, eps=EPS, weight_decay=DECAY)
        operation.contenders[package] = partial(with_torch, make)
    return operation


def adam_relative(name: str, move: Callable[[Tensor, Tensor], Tensor]) -> Operation:
    options: dict[str, Any] = {"lr": LR, "eps": EPS}
    contenders = {
        "optimcore": partial(ours, getattr(oc, name), **options),
        "optimcore.torch": partial(with_torch, partial(getattr(optimcore.torch, name), **options)),
        "torch-default": partial(with_torch, partial(getattr(torch.optim, name), **options)),
    }
    return Operation(28, partial(first_step, move), dict(contenders))


def nadam_move(p: Tensor, g: Tensor) -> Tensor:
    mu1, mu2 = (0.9 * (1 - 0.96 ** (0.004 * t) / 2) for t in (1, 2))
    return LR * (1 + 0.1 * mu2 / (1 - mu1 * mu2)) * g / (g.abs() + EPS)


def torch_rule(name: str, move: Callable[[Tensor, Tensor], Tensor], **options: Any) -> Operation:
    """One that torch has too, with a single moment."""
    peer = partial(getattr(torch.optim, name), lr=LR, **options)
    contenders = {
        "optimcore": partial(ours, getattr(oc, name), lr=LR, **options),
        "torch-default": partial(with_torch, peer),
    }
    if name == "SGD":
        contenders["torch-fused"] = partial(with_torch, partial(peer, fused=True))
        contenders["optax"] = partial(with_optax, lambda o: o.sgd(LR, **options))
    return Operation(20, partial(first_step, move), dict(contenders))


def lion() -> Operation:
    return Operation(
        20,
        partial(first_step, lambda p, g: LR * (g.sign() + DECAY * p)),
        {
            "optimcore": partial(ours, oc.Lion, lr=LR, weight_decay=DECAY),
            "timm": timm_optimizer("Lion", lr=LR, weight_decay=DECAY),
            "optax": partial(with_optax, lambda o: o.lion(LR, weight_decay=DECAY)),
        },
    )


OPERATIONS = {
    "adamw": adamw(28),
    "clip_adamw": adamw(32, clip=True),
    "clip_adamw_norms": tracked_adamw(),
    **{f"adamw_{w}_{state}": stored_adamw(w, state) for w in WEIGHTS for state in STATES},
    "adamw_ema": adamw(36, own={"ema_decay": 0.999}),
    "nadam": adam_relative("NAdam", nadam_move),
    "radam": adam_relative("RAdam", lambda p, g: LR * g),
    "sgd": torch_rule("SGD", lambda p, g: LR * g, momentum=0.9),
    "rmsprop": torch_rule("RMSprop", lambda p, g: LR * g / (g.abs() / 10 + EPS), eps=EPS),
    "adagrad": torch_rule("Adagrad", lambda p, g: LR * g / (g.abs() + EPS), eps=EPS),
    "lion": lion(),
    "lamb": lamb(28),
    "clip_lamb": lamb(32, clip=True),
    "lars": lars(),
}
