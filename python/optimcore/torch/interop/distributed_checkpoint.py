"""Recognising the calls that torch's distributed checkpoints make for their own purposes."""

import sys

from .torch_internals import callers

_MODULE = "torch.distributed.checkpoint.state_dict"


def _is_called_by(function: str) -> bool:
    places = ((frame.f_code.co_name, frame.f_globals.get("__name__")) for frame in callers())
    return _MODULE in sys.modules and (function, _MODULE) in places


def is_making_state() -> bool:
    """Whether this is the step of zeros at rate 0 by which they have an optimizer make its state.
    Counting that step would spoil the bias correction of the first real ones."""
    return _is_called_by("_init_optim_state")


def is_listing_keys_to_load() -> bool:
    """Whether they want this state dict for its keys: a full state dict can load no others."""
    return _is_called_by("_load_optim_state_dict")
