"""Operations on gradients."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import optimcore as oc

from .operation import Contender, Data, Operation, norm64, to_jax


def on_grads(function: Callable[[list[Any]], list[Any]], data: Data) -> Contender:
    return Contender(partial(function, data.grads()))


def optax_norm(data: Data) -> Contender:
    import jax
    import optax

    return Contender(partial(jax.jit(lambda g: [optax.tree.norm(g)]), to_jax(data.grads())))


OPERATIONS = {
    "global_norm": Operation(
        4,
        lambda data: [norm64(data.grads())],
        {
            "optimcore": partial(on_grads, lambda g: [oc.global_norm(g)]),
            "torch-default": partial(on_grads, lambda g: [torch.nn.utils.get_total_norm(g)]),
            "optax": optax_norm,
        },
        tolerance=1e-6,
    ),
}
