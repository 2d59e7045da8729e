"""The arguments and the checkpoints of bitsandbytes' AdamW."""

from functools import partial
from typing import Any

import torch

from .._types import Array
from ._state import Deferred, State

#: Its arguments that have no meaning here: each one's default, and what to do instead.
FIXED_ARGUMENTS: dict[str, tuple[Any, str]] = {
    "optim_bits": (32, "choose the moments' precision with state_dtype"),
    "args": (None, "pass each option as a keyword"),
    "is_paged": (False, "the state stays on its parameter's device"),
    "percentile_clipping": (100, "clip with max_grad_norm"),
    "block_wise": (True, "int8 state is always in blocks"),
}
_NESTED = "__bnb_optimizer_quant_state__"
_MOMENTS = {"1": "exp_avg", "2": "exp_avg_sq"}
#: Its groups have these for AdEMAMix's sake.
_UNUSED = ("alpha", "t_alpha", "t_beta3")
#: The elements that share a maximum: now, and before its release 0.44.
_BLOCKS = (256, 2048)


def translated(saved: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint with torch's names. Any that is not from bitsandbytes comes back as it is."""
    states = {key: state | state.get(_NESTED, {}) for key, state in saved["state"].items() if state}
    groups = saved["param_groups"]
    if not any("state1" in state for state in states.values()) and "t_alpha" not in groups[0]:
        return saved
    return saved | {
        "state": {key: _state(key, state) for key, state in states.items()},
        "param_groups": [
            {"amsgrad": False} | {k: v for k, v in group.items() if k not in _UNUSED}
            for group in groups
        ],
    }


def _state(key: Any, state: State) -> State:
    found = {"step": state.get("step")}
    for number, name in _MOMENTS.items():
        codes, table, maxima = (state.get(part + number) for part in ("state", "qmap", "absmax"))
        found[name] = codes
        if codes is None or getattr(codes, "dtype", None) != torch.uint8:
            continue
        counts = {(-(-codes.numel() // block),): block for block in reversed(_BLOCKS)}
        block = counts.get(tuple(getattr(maxima, "shape", ())))
        if block is None or getattr(table, "shape", None) != (256,):
            raise ValueError(
                f"AdamW8bit.load_state_dict: state[{key!r}] needs 256 values in qmap{number}, "
                f"and in absmax{number} one for every {_BLOCKS[0]} codes"
            )
        found[name] = Deferred(codes.shape, partial(_decoded, codes, table, maxima, block))
    return found


def _decoded(codes: Array, table: Array, maxima: Array, block: int, device: Any) -> Array:
    values = table.to(device, torch.float32).index_select(0, codes.to(device).flatten().int())
    values *= maxima.to(device).repeat_interleave(block)[: len(values)]
    return values.view(codes.shape)
