"""Putting our group norm into a model, fusing it with the SiLU after it, and taking it out."""

from collections import Counter
from typing import Any

import torch
from torch import nn

from ._group_norm import GroupNorm, UnfusedByHooks

#: diffusers' classes in which only a SiLU sees these norms' output: the norms, and that SiLU.
_OUTPUT_NORM = (("conv_norm_out",), "conv_act")
_DIFFUSERS_BLOCKS = {
    "diffusers.models.resnet.ResnetBlock2D": (("norm1", "norm2"), "nonlinearity"),
    "diffusers.models.unets.unet_2d.UNet2DModel": _OUTPUT_NORM,
    "diffusers.models.unets.unet_2d_condition.UNet2DConditionModel": _OUTPUT_NORM,
    "diffusers.models.autoencoders.vae.Encoder": _OUTPUT_NORM,
    "diffusers.models.autoencoders.vae.Decoder": _OUTPUT_NORM,
}


class FusedSequential(nn.Sequential):
    """Runs a group norm and the SiLU after it as one. Its layers stay as they were, because some
    models call them one by one, with other work in between."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if torch.jit.is_scripting():
            for layer in self:
                input = layer(input)
            return input
        return self._fused(input)

    @torch.jit.unused
    def _fused(self, x: torch.Tensor) -> torch.Tensor:
        layers, i = list(self._modules.values()), 0
        while i < len(layers):
            norm = layers[i]
            if i + 1 < len(layers) and _can_fuse(norm, layers[i + 1]):
                x = norm._normalize(x, "silu")
                i += 2
            else:
                x = norm(x)
                i += 1
        return x


class FusedSiLU(UnfusedByHooks):
    """In place of a block's SiLU, which its norms now apply. Time embeddings still need it."""

    is_fused = True

    def __init__(self, original: nn.SiLU) -> None:
        super().__init__()
        self.original = original

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return input if self.is_fused and input.dim() != 2 else self.original(input)


def _is_unobserved(layer: nn.Module) -> bool:
    return not (
        layer._forward_hooks
        or layer._forward_pre_hooks
        or layer._backward_hooks
        or layer._backward_pre_hooks
        or "forward" in layer.__dict__
    )


def _can_fuse(norm: Any, activation: Any) -> bool:
    if type(norm) is not GroupNorm or type(activation) is not nn.SiLU:
        return False
    return norm.activation is None and _is_unobserved(norm) and _is_unobserved(activation)


def _fuse_block(block: nn.Module, uses: Counter[int]) -> None:
    found = _DIFFUSERS_BLOCKS.get(f"{type(block).__module__}.{type(block).__name__}")
    if found is None or "forward" in vars(block):
        return
    # Any other kind of time embedding scales and shifts between the norm and the SiLU.
    if getattr(block, "time_embedding_norm", "default") not in ("default", "group"):
        return
    names, activation_name = found
    norms, activation = [getattr(block, name) for name in names], getattr(block, activation_name)
    if all(_can_fuse(norm, activation) and uses[id(norm)] == 1 for norm in norms):
        fused = FusedSiLU(activation).train(activation.training)
        for norm in norms:
            norm.activation, norm._took_activation = "silu", True
        for layer in (*norms, fused):
            layer._fused_layers = (*norms, fused)
        setattr(block, activation_name, fused)


def replace_group_norm(model: Any, fuse_activation: bool = False) -> Any:
    """Turn every `torch.nn.GroupNorm` in `model` into ours, in place, and return the model.

    Parameters, hooks and checkpoints stay as they are. Subclasses are left alone.

    Args:
        model: A `torch.nn.Module`.
        fuse_activation: Also apply the SiLU after a norm in the same pass, where that is certainly
            the same function: in a `Sequential`, and in diffusers' UNets and VAEs.
    """
    modules = list(model.modules())
    for module in modules:
        if type(module) is nn.GroupNorm:
            module.__class__ = GroupNorm
            module._was_torchs = True
    uses = Counter(id(child) for module in modules for child in module._modules.values())
    for module in modules if fuse_activation else ():
        layers = list(module._modules.values())
        if type(module) is nn.Sequential and any(map(_can_fuse, layers, layers[1:])):
            module.__class__ = FusedSequential
        _fuse_block(module, uses)
    return model


def restore_group_norm(model: Any) -> Any:
    """Undo `replace_group_norm`, in place, and return the model.

    A layer whose `activation` you set yourself stays ours, as torch's cannot apply that.
    """
    for module in list(model.modules()):
        if type(module) is FusedSequential:
            module.__class__ = nn.Sequential
        for name, child in list(module._modules.items()):
            if type(child) is FusedSiLU:
                setattr(module, name, child.original)
        vars(module).pop("_fused_layers", None)
        if vars(module).pop("_took_activation", False):
            module.activation = None
        if type(module) is GroupNorm and module.activation is None:
            module.__class__ = nn.GroupNorm
    return model
