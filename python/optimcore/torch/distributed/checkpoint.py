"""Loading a `torch.distributed.checkpoint` whose keys are not those of the live optimizer."""

import re
from collections import defaultdict
from typing import Any

import torch

from ..optim.base import Optimizer, grouped_as
from ..optim.groups import Group
from .dtensor import is_dtensor, local, wrap


def load_distributed(
    model: Any, optimizer: Any, checkpoint_id: Any, key: str = "optimizer"
) -> None:
    """Load the optimizer's part of a distributed checkpoint. All ranks must call this.

    `dcp.load` asks for the keys that the live optimizer has. This asks for those that were saved,
    so it also opens checkpoints of `torch.optim` and of earlier releases.

    Args:
        model: The module whose parameters `optimizer` has.
        optimizer: One of `optimcore.torch`.
        checkpoint_id: The checkpoint's folder.
        key: What `get_state_dict`'s optimizer state was saved under, with dots between levels.
    """
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint import state_dict as states

    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"load_distributed takes one of our optimizers, got {type(optimizer)}")
    entries = dcp.FileSystemReader(checkpoint_id).read_metadata().state_dict_metadata
    saved: dict[str, dict[str, dict[str, str]]] = defaultdict(lambda: defaultdict(dict))
    for entry in entries:
        if found := re.fullmatch(rf"{re.escape(key)}\.(state|param_groups)\.(.+)\.([^.]+)", entry):
            saved[found[1]][found[2]][found[3]] = entry
    if not saved["param_groups"]:
        keys = {x.split(".param_groups.")[0] for x in entries if ".param_groups." in x} or "none"
        raise ValueError(f"load_distributed: no optimizer was saved as {key!r}, but as {keys}")

    def read(part: str, live: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
        values = {
            entry: _target(entries[entry], live.get(owner, {}), name)
            for owner, names in saved[part].items()
            for name, entry in names.items()
        }
        dcp.load(values, checkpoint_id=checkpoint_id)
        return {
            o: {n: values[entry] for n, entry in names.items()} for o, names in saved[part].items()
        }

    groups = _as_list(read("param_groups", {}))
    with grouped_as(optimizer, groups):
        live = states.get_optimizer_state_dict(model, optimizer)["state"]
        state: dict[str, Any] = {name: {} for name in live} | read("state", live)
        states.set_optimizer_state_dict(model, optimizer, {"state": state, "param_groups": groups})


def _as_list(groups: dict[str, Group]) -> list[Group]:
    """A flattened checkpoint has a copy of its group for each parameter, under that one's name."""
    if all("params" in group for group in groups.values()):
        return [groups[number] for number in sorted(groups, key=int)]
    return [group | {"params": [name]} for name, group in groups.items()]


def _target(saved: Any, live: dict[str, Any], name: str) -> Any:
    """What an entry is to be loaded into. `live` is the state that its parameter has now."""
    if not hasattr(saved, "properties"):
        return None  # It is no tensor.
    dtype = saved.properties.dtype
    alike = {k: x for k, x in live.items() if torch.is_tensor(x) and x.shape == saved.size}
    if name in alike and alike[name].dtype == dtype:
        return alike[name]
    for like in filter(is_dtensor, alike.values()):
        return wrap(torch.empty_like(local(like), dtype=dtype), like)
    return torch.empty(saved.size, dtype=dtype, device="cpu")
