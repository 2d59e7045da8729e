"""The optimizers, clipping and group norm inside `jax.jit`, under optax's names."""

from .._versions import require_recent as _require_recent

_require_recent(__name__, "jax", "optax")

from ._adafactor import adafactor
from ._adam import adam, adamw, lamb, lion, nadam, nadamw, radam
from ._batches import per_example_global_norm_clip, per_example_layer_norm_clip
from ._clipping import adaptive_grad_clip, clip, clip_by_block_rms, clip_by_global_norm
from ._group_norm import group_norm
from ._muon import muon, orthogonalize
from ._norms import global_norm, unitwise_norm
from ._optimizers import adagrad, lars, rmsprop, sgd
from ._traced import adadelta, adamax, from_rule

__all__ = [
    "adadelta",
    "adafactor",
    "adagrad",
    "adam",
    "adamax",
    "adamw",
    "adaptive_grad_clip",
    "clip",
    "clip_by_block_rms",
    "clip_by_global_norm",
    "from_rule",
    "global_norm",
    "group_norm",
    "lamb",
    "lars",
    "lion",
    "muon",
    "nadam",
    "nadamw",
    "orthogonalize",
    "per_example_global_norm_clip",
    "per_example_layer_norm_clip",
    "radam",
    "rmsprop",
    "sgd",
    "unitwise_norm",
]
