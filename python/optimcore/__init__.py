"""Everything between `backward()` and the next forward pass, at the speed of memory."""

import sys as _sys

from . import _core
from ._accumulator import GradAccumulator
from ._batches import (
    batch_mean,
    per_example_global_norm_clip,
    per_example_layer_norm_clip,
    per_example_norms,
)
from ._clipping import (
    adaptive_grad_clip,
    adaptive_grad_clip_,
    clip,
    clip_,
    clip_by_block_rms,
    clip_by_block_rms_,
    clip_by_global_norm,
    clip_by_global_norm_,
)
from ._group_norm import group_norm, group_norm_backward
from ._norms import global_norm, tensor_norms, unitwise_norm
from ._orthogonalize import orthogonalize
from ._runtime import cuda_available, get_num_threads, set_num_threads
from .optim import base as _base
from .optim import elementwise as _elementwise
from .optim import traced as _traced
from .optim.adaptive import Adafactor, Prodigy
from .optim.elementwise import *  # noqa: F403
from .optim.groups import Group
from .optim.muon import Muon
from .optim.schedule_free import AdamWScheduleFree
from .optim.traced import *  # noqa: F403
from .optim.trust_ratio import LAMB, LARS

__version__: str = _core.version

__all__ = [
    "LAMB",
    "LARS",
    "Adafactor",
    "AdamWScheduleFree",
    "GradAccumulator",
    "Group",
    "Muon",
    "Prodigy",
    "__version__",
    "adaptive_grad_clip",
    "adaptive_grad_clip_",
    "batch_mean",
    "clip",
    "clip_",
    "clip_by_block_rms",
    "clip_by_block_rms_",
    "clip_by_global_norm",
    "clip_by_global_norm_",
    "cuda_available",
    "get_num_threads",
    "global_norm",
    "group_norm",
    "group_norm_backward",
    "orthogonalize",
    "per_example_global_norm_clip",
    "per_example_layer_norm_clip",
    "per_example_norms",
    "set_num_threads",
    "tensor_norms",
    "unitwise_norm",
]
__all__ += _elementwise.__all__
__all__ += _traced.__all__

# Pickles and documentation then name these by their public path, which never changes.
for _name in __all__:
    if callable(globals()[_name]):
        globals()[_name].__module__ = __name__
_sys.modules[f"{__name__}._optimizer"] = _base  # Where older pickles look for StepInfo.
