"""Recognising the calls that torch's distributed checkpoints make for their own purposes."""

import sys
from typing import Any

_MODULE = "torch.distributed.checkpoint.state_dict"


def _is_called_by(function: str) -> bool:
    frame: Any = sys._getframe() if _MODULE in sys.modules else None
    while frame is not None:
        if (frame.f_code.co_name, frame.f_globals.get("__name__")) == (function, _MODULE):
            return True
        frame = frame.f_back
    return False


def is_making_state() -> bool:
    """Whether this is the step of zeros at rate 0 by which they have an optimizer make its state.
    Counting that step would spoil the bias correction of the first real ones."""
    return _is_called_by("_init_optim_state")


def is_listing_keys_to_load() -> bool:
    """Whether they want this state dict for its keys: a full state dict can load no others."""
    return _is_called_by("_load_optim_state_dict")
