"""Drop-in replacements for torch's optimizers, gradient clipping and group norm."""

from .._versions import require_recent as _require_recent

_require_recent(__name__, "torch")

from . import _optimizers
from ._adafactor import Adafactor
from ._clipping import adaptive_clip_grad_, clip_grad_norm_, clip_grad_value_
from ._distributed_checkpoint import load_distributed
from ._group_norm import GroupNorm, group_norm
from ._muon import Muon
from ._muon_groups import muon_groups
from ._optimizers import *  # noqa: F403
from ._prodigy import Prodigy
from ._replacing import replace_group_norm, restore_group_norm
from ._schedule_free import AdamWScheduleFree

__all__ = [
    "Adafactor",
    "AdamWScheduleFree",
    "GroupNorm",
    "Muon",
    "Prodigy",
    "adaptive_clip_grad_",
    "clip_grad_norm_",
    "clip_grad_value_",
    "group_norm",
    "load_distributed",
    "muon_groups",
    "replace_group_norm",
    "restore_group_norm",
]
__all__ += _optimizers.__all__

# Pickles then name these by their public path, which never changes.
for _name in __all__:
    globals()[_name].__module__ = __name__
