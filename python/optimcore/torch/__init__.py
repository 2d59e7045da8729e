"""Drop-in replacements for torch's optimizers, gradient clipping and group norm."""

from ._clipping import adaptive_clip_grad_, clip_grad_norm_, clip_grad_value_
from ._group_norm import GroupNorm, group_norm, replace_group_norm
from ._optimizers import LAMB, LARS, SGD, Adagrad, Adam, AdamW, Lion, RMSprop

__all__ = [
    "LAMB",
    "LARS",
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "GroupNorm",
    "Lion",
    "RMSprop",
    "adaptive_clip_grad_",
    "clip_grad_norm_",
    "clip_grad_value_",
    "group_norm",
    "replace_group_norm",
]

# Pickles then name these by their public path, which never changes.
for _name in __all__:
    globals()[_name].__module__ = __name__
