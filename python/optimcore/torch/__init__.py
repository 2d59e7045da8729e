"""Drop-in replacements for torch's optimizers, gradient clipping and group norm."""

from .._versions import require_recent as _require_recent

_require_recent(__name__, "torch")

import sys as _sys

from .backward import hooks as _hooks
from .clipping import adaptive_clip_grad_, clip_grad_norm_, clip_grad_value_
from .distributed.checkpoint import load_distributed
from .nn import layers as _layers
from .nn.group_norm import group_norm
from .nn.layers import GroupNorm, replace_group_norm, restore_group_norm
from .optim import rules as _rules
from .optim import traced as _traced
from .optim.adafactor import Adafactor
from .optim.muon import Muon
from .optim.muon_groups import muon_groups
from .optim.prodigy import Prodigy
from .optim.rules import *  # noqa: F403
from .optim.schedule_free import AdamWScheduleFree
from .optim.traced import *  # noqa: F403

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
__all__ += _rules.__all__
__all__ += _traced.__all__

# Pickles then name these by their public path, which never changes.
for _name in __all__:
    globals()[_name].__module__ = __name__
# Where older pickles look for the classes that are not public.
_sys.modules.update({f"{__name__}._groups": _hooks, f"{__name__}._replacing": _layers})
