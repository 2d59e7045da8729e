"""Sparse gradients, for which the engine is given dense stand-ins."""

from typing import NamedTuple

import torch

from ..._types import Array
from .groups import Group, Member
from .state import State


class StandIn(NamedTuple):
    """A parameter with a dense gradient, and its state."""

    item: Member
    state: State
    #: Each whole tensor with its copy of the `rows`. Empty if nothing was copied.
    copies: list[tuple[Array, Array]]
    rows: Array | None

    def write_back(self) -> None:
        for whole, some in self.copies:
            whole.index_copy_(0, self.rows, some)


def stand_in(item: Member, state: State, group: Group, needs_all_rows: bool) -> StandIn:
    """Where a zero gradient would change nothing, it has only the other rows."""
    grad, weight = item.grad, item.param.detach()
    assert grad is not None
    moves_anyway = group["weight_decay"] or group.get("momentum") or group["ema_decay"] is not None
    is_indexable = group["state_dtype"] != "int8" and not (group.get("offload") and weight.is_cuda)
    has_whole_rows = grad.is_sparse and grad.sparse_dim() == 1
    if needs_all_rows or moves_anyway or not (is_indexable and has_whole_rows):
        return StandIn(item._replace(param=weight, grad=grad.to_dense()), state, [], None)
    grad = grad.coalesce()
    rows = grad.indices()[0]
    wholes = {k: v for k, v in state.items() if torch.is_tensor(v) and v.shape == weight.shape}
    parts = {key: whole.index_select(0, rows) for key, whole in wholes.items()}
    some = weight.index_select(0, rows)
    copies = [(weight, some), *((wholes[key], parts[key]) for key in parts)]
    return StandIn(item._replace(param=some, grad=grad.values()), state | parts, copies, rows)
