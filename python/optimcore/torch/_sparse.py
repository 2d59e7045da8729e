"""Sparse gradients, for which the engine is given dense stand-ins."""

from typing import NamedTuple

import torch

from .._types import Array
from ._state import State


def is_sparse(grad: Array) -> bool:
    return bool(grad.layout != torch.strided)


def values_of(grad: Array) -> Array:
    """A dense tensor with the same norm."""
    return grad.to_sparse_coo().coalesce().values() if is_sparse(grad) else grad


class StandIn(NamedTuple):
    """A parameter with a dense gradient, and its state."""

    param: Array
    state: State
    #: Each whole tensor with its copy of the `rows`. Empty if nothing was copied.
    copies: list[tuple[Array, Array]]
    rows: Array | None

    def write_back(self) -> None:
        for whole, some in self.copies:
            whole.index_copy_(0, self.rows, some)


def stand_in(param: Array, state: State, rows_suffice: bool) -> StandIn:
    """With `rows_suffice` a zero gradient changes nothing, so only the other rows are taken."""
    grad, weight = param.grad, param.detach()
    if not (rows_suffice and grad.is_sparse and grad.sparse_dim() == 1):
        weight.grad = grad.to_dense()
        return StandIn(weight, state, [], None)
    grad = grad.coalesce()
    rows = grad.indices()[0]
    wholes = {k: v for k, v in state.items() if torch.is_tensor(v) and v.shape == param.shape}
    parts = {key: whole.index_select(0, rows) for key, whole in wholes.items()}
    some = weight.index_select(0, rows)
    some.grad = grad.values()
    copies = [(weight, some), *((wholes[key], parts[key]) for key in parts)]
    return StandIn(some, state | parts, copies, rows)
