"""The arguments and the checkpoints of bitsandbytes' AdamW and AdEMAMix."""

from functools import partial
from typing import Any

import torch

from ..._types import Array
from ...state.validation import Deferred

State = dict[str, Any]

#: Its arguments that have no meaning here: each one's default, and what to do instead.
FIXED_ARGUMENTS: dict[str, tuple[Any, str]] = {
    "optim_bits": (32, "choose the moments' precision with state_dtype"),
    "args": (None, "pass each option as a keyword"),
    "is_paged": (False, "to keep the state on the host, pass offload='state'"),
    "percentile_clipping": (100, "clip with max_grad_norm"),
    "block_wise": (True, "int8 state is always in blocks"),
}
_NESTED = "__bnb_optimizer_quant_state__"
#: Its AdamW's groups have these too.
_ONLY_ADEMAMIX = ("alpha", "t_alpha", "t_beta3")
#: The elements that share a maximum: now, and before its release 0.44.
_BLOCKS = (256, 2048)


def check_fixed(owner: str, name: str, value: Any) -> None:
    default, advice = FIXED_ARGUMENTS[name]
    if value != default:
        raise ValueError(f"{owner}: {name} must be {default}, got {value!r}: {advice}")


def refuse_theirs(where: str, saved: dict[str, Any]) -> None:
    """For a checkpoint that has not been `translated`."""
    if any(state and {"state1", _NESTED} & state.keys() for state in saved["state"].values()):
        raise ValueError(
            f"{where}: this is a checkpoint of bitsandbytes. Load one of its AdamW into AdamW8bit, "
            "which takes state_dtype='float32' too, and one of its AdEMAMix into AdEMAMix"
        )


def translated(owner: str, saved: dict[str, Any], own_groups: list[State]) -> dict[str, Any]:
    """A checkpoint with torch's names, for the class `owner`, which may be from any library.

    Another class's groups take our storage, to which their moments are then re-encoded.
    """
    states = {key: own and own | own.get(_NESTED, {}) for key, own in saved["state"].items()}
    groups = saved["param_groups"]
    is_mix = owner == "AdEMAMix"
    is_theirs = any("state1" in (state or ()) for state in states.values())
    if is_theirs:
        where = f"{owner}.load_state_dict: state"
        states = {k: _state(f"{where}[{k!r}]", own, is_mix) for k, own in states.items() if own}
    if not is_mix and (is_theirs or "t_alpha" in groups[0]):
        groups = [
            {"amsgrad": False} | {k: v for k, v in group.items() if k not in _ONLY_ADEMAMIX}
            for group in groups
        ]
    storage = ("state_dtype", "weight_update")
    groups = [
        theirs if "min_8bit_size" in theirs else theirs | {name: own[name] for name in storage}
        for own, theirs in zip(own_groups, groups, strict=True)
    ]
    return saved | {"state": states, "param_groups": groups}


def _state(where: str, state: State, is_mix: bool) -> State:
    found = {"step": state.get("step"), "exp_avg_sq": _moment(where, state, 2)}
    if not is_mix:
        return found | {"exp_avg": _moment(where, state, 1)}
    stacked = [name for name in ("state1", "absmax1") if name in state]
    if any(getattr(state[name], "shape", ())[:1] != (2,) for name in stacked):
        raise ValueError(f"{where} must have the fast and the slow average, stacked in state1")
    for i, moment in enumerate(("exp_avg", "exp_avg_slow")):
        found[moment] = _moment(where, state | {name: state[name][i] for name in stacked}, 1)
    return found


def _moment(where: str, state: State, number: int) -> Array | None:
    codes, table, maxima = (state.get(f"{part}{number}") for part in ("state", "qmap", "absmax"))
    if codes is None or getattr(codes, "dtype", None) != torch.uint8:
        return codes
    counts = {(-(-codes.numel() // block),): block for block in reversed(_BLOCKS)}
    block = counts.get(tuple(getattr(maxima, "shape", ())))
    if block is None or getattr(table, "shape", None) != (256,):
        raise ValueError(
            f"{where} needs 256 values in qmap{number}, and in absmax{number} one for every "
            f"{_BLOCKS[0]} codes"
        )
    return Deferred(codes.shape, partial(_decoded, codes, table, maxima, block))


def _decoded(codes: Array, table: Array, maxima: Array, block: int, device: Any) -> Array:
    values = table.to(device, torch.float32).index_select(0, codes.to(device).flatten().int())
    values *= maxima.to(device).repeat_interleave(block)[: len(values)]
    return values.view(codes.shape)
