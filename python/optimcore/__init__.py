"""Everything between `backward()` and the next forward pass, at the speed of memory."""

from . import _core, _optimizers
from ._accumulator import GradAccumulator
from ._adaptive import Adafactor, Prodigy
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
from ._group import Group
from ._group_norm import group_norm, group_norm_backward
from ._muon import Muon
from ._norms import global_norm, tensor_norms, unitwise_norm
from ._optimizers import *  # noqa: F403
from ._runtime import cuda_available, get_num_threads, set_num_threads
from ._schedule_free import AdamWScheduleFree
from ._trust_ratio import LAMB, LARS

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
    "per_example_global_norm_clip",
    "per_example_layer_norm_clip",
    "per_example_norms",
    "set_num_threads",
    "tensor_norms",
    "unitwise_norm",
]
__all__ += _optimizers.__all__

# Pickles and documentation then name these by their public path, which never changes.
for _name in __all__:
    if callable(globals()[_name]):
        globals()[_name].__module__ = __name__
