"""The optimizers, clipping and group norm inside `jax.jit`, under optax's names."""

from ._batches import per_example_global_norm_clip, per_example_layer_norm_clip
from ._clipping import adaptive_grad_clip, clip, clip_by_block_rms, clip_by_global_norm
from ._group_norm import group_norm
from ._norms import global_norm, unitwise_norm
from ._optimizers import adam, adamw, lamb, lars, lion, sgd

__all__ = [
    "adam",
    "adamw",
    "adaptive_grad_clip",
    "clip",
    "clip_by_block_rms",
    "clip_by_global_norm",
    "global_norm",
    "group_norm",
    "lamb",
    "lars",
    "lion",
    "per_example_global_norm_clip",
    "per_example_layer_norm_clip",
    "sgd",
    "unitwise_norm",
]
