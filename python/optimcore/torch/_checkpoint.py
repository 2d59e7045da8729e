"""Checkpoints in torch's format, which docs/checkpoints.md describes."""

import copy
import inspect
import re
from typing import Any

import torch

from .. import _core
from .._types import Array
from ._shards import local
from ._state import State, blank, fill

Groups = list[dict[str, Any]]
#: Any other state belongs to a subclass or a wrapper.
_OWN_KEYS = re.compile(r"master(_remainder)?|ema|scales\d|block_axes|.*_int8")


def read_groups(optimizer: Any, saved: dict[str, Any]) -> Groups:
    """The optimizer's groups with the checkpoint's values."""
    where = f"{optimizer._rule}.load_state_dict"
    if not {"state", "param_groups"} <= saved.keys():
        raise ValueError(f"{where}: the checkpoint must have 'state' and 'param_groups'")
    both = optimizer.param_groups, saved["param_groups"]
    sizes = [[len(group["params"]) for group in groups] for groups in both]
    if sizes[0] != sizes[1]:
        raise ValueError(f"{where}: the groups must have {sizes[0]} parameters, got {sizes[1]}")
    rule = next(cls for cls in type(optimizer).__mro__ if "_rule" in vars(cls))
    for name, argument in inspect.signature(rule).parameters.items():
        if argument.kind == argument.POSITIONAL_OR_KEYWORD and any(name not in g for g in both[1]):
            raise ValueError(f"{where}: this is another optimizer's checkpoint: it lacks {name}")
    return [
        own | other | optimizer._constants | {"params": own["params"]}
        for own, other in zip(*both, strict=True)
    ]


def read_states(
    rule: str, stepper: _core.Stepper, groups: Groups, saved: dict[str, Any]
) -> dict[Array, State]:
    """Each parameter's state, checked, in new tensors."""
    states = {}
    keys = [key for group in saved["param_groups"] for key in group["params"]]
    for i, (group, param) in enumerate((g, p) for g in groups for p in g["params"]):
        where = f"{rule}.load_state_dict: params[{i}]"
        if old := saved["state"].get(keys[i]):
            if rule == "Lion" and "exp_avg_sq" in old:  # Adam's groups have all of Lion's keys.
                raise ValueError(f"{where} has another optimizer's state")
            new = fill(blank(stepper, group, param, i, {}), old, where, strict=True)
            others = {k: v for k, v in old.items() if k not in new and not _OWN_KEYS.fullmatch(k)}
            states[param] = new | {key: _copy_to(value, param) for key, value in others.items()}
    return states


def _copy_to(value: Any, param: Array) -> Any:
    return value.to(param.device, copy=True) if torch.is_tensor(value) else copy.deepcopy(value)


def adopt_groups(live: Groups, loaded: Groups) -> None:
    """A tensor `lr` is filled in place, as schedulers and captured graphs hold on to it."""
    rates = [float(group["lr"]) for group in loaded]
    filled: dict[int, float] = {}
    for group, values, rate in zip(live, loaded, rates, strict=True):
        lr = group["lr"]
        if not torch.is_tensor(lr):
            lr = copy.deepcopy(values["lr"])
        elif filled.setdefault(id(lr), rate) == rate:
            lr.fill_(rate)
        else:  # An earlier group shares it, and has another rate.
            lr = torch.full_like(lr, rate)
        group.update(values, lr=lr)


def for_saving(states: list[State]) -> list[State]:
    """The same, with counts as torch's optimizers keep them: as floats on the CPU."""
    saved = [dict(state) for state in states]
    counted: dict[Any, list[State]] = {}
    for state in saved:
        step: Any = state.get("step")
        if torch.is_tensor(step) and step.dtype == torch.int64:
            counted.setdefault(step.device, []).append(state)
    for some in counted.values():
        for state, count in zip(some, torch.stack([s["step"] for s in some]).tolist(), strict=True):
            dtype = torch.float32 if count <= 2**24 else torch.float64
            state["step"] = torch.tensor(count, dtype=dtype, device="cpu")
            if count == 0 and "square_avg" not in state:
                state.pop("momentum_buffer", None)  # Its absence tells torch's SGD to start afresh.
    return saved


def reuse_memory(live: dict[Array, State], loaded: dict[Array, State]) -> None:
    """Moves `loaded` into the memory of `live` where it fits, as a captured graph needs."""
    for param, state in loaded.items():
        for key, new in state.items():
            old = live.get(param, {}).get(key)
            if torch.is_tensor(old) and _form(old) == _form(new):
                local(old).copy_(local(new))
                state[key] = old


def _form(tensor: Array) -> tuple[object, ...]:
    part = local(tensor)
    return type(tensor), part.dtype, part.device, part.shape, part.stride()
