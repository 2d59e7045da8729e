"""The layer, and putting it into a model, fusing it with the SiLU after it, and taking it out."""

from collections import Counter
from typing import Any, ClassVar, cast

import torch
from torch import nn
from torch.nn import functional

from ..._group_norm import Activation
from ..._types import Array
from .group_norm import group_norm

#: On a GPU, training on fewer elements is bound by the host, and torch's own layer costs that less.
_LEAST_TO_TRAIN = 2**22

#: diffusers' classes in which only a SiLU sees these norms' output: the norms, and that SiLU.
_OUTPUT_NORM = (("conv_norm_out",), "conv_act")
_DIFFUSERS_BLOCKS = {
    "diffusers.models.resnet.ResnetBlock2D": (("norm1", "norm2"), "nonlinearity"),
    "diffusers.models.unets.unet_2d.UNet2DModel": _OUTPUT_NORM,
    "diffusers.models.unets.unet_2d_condition.UNet2DConditionModel": _OUTPUT_NORM,
    "diffusers.models.autoencoders.vae.Encoder": _OUTPUT_NORM,
    "diffusers.models.autoencoders.vae.Decoder": _OUTPUT_NORM,
}


def _is_host_bound(x: Array, weight: Array | None) -> bool:
    """Whether torch's own layer would train faster. Where it must cast, it would not."""
    return bool(
        torch.is_grad_enabled()
        and not torch.compiler.is_compiling()
        and type(x) is torch.Tensor
        and x.is_cuda
        and x.numel() < _LEAST_TO_TRAIN
        and (weight is None or weight.dtype == x.dtype)
        and not torch.is_autocast_enabled()
        and not torch.cuda.is_current_stream_capturing()
    )


class UnfusedByHooks(torch.nn.Module):
    """A norm that has taken over a block's SiLU, or what stands for that SiLU. A hook on either
    would see other values than in the stock model, so registering one ends the fusion."""

    def _unfuse(self) -> None:
        for layer in vars(self).get("_fused_layers", ()):
            if vars(layer).pop("_took_activation", False):
                layer.activation = None
            layer.is_fused, layer._fused_layers = False, ()

    def _registering(name: Any) -> Any:
        def register(self: Any, *arguments: Any, **options: Any) -> Any:
            self._unfuse()
            return getattr(torch.nn.Module, name)(self, *arguments, **options)

        return register

    register_forward_hook = _registering("register_forward_hook")
    register_forward_pre_hook = _registering("register_forward_pre_hook")
    register_full_backward_hook = _registering("register_full_backward_hook")
    register_full_backward_pre_hook = _registering("register_full_backward_pre_hook")
    del _registering


class GroupNorm(torch.nn.GroupNorm, UnfusedByHooks):
    """`torch.nn.GroupNorm`, with `activation="silu"` to apply that in the same pass."""

    __constants__: ClassVar = [*torch.nn.GroupNorm.__constants__, "activation"]
    activation: Activation = None
    #: Its model then accepts torch's output, which on CUDA is contiguous whatever the input.
    _was_torchs = False

    def __init__(self, *args: Any, activation: Activation = None, **options: Any) -> None:
        if activation not in (None, "silu"):
            raise ValueError(f"GroupNorm: activation must be None or 'silu', got {activation!r}")
        super().__init__(*args, **options)
        self.activation = activation

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if torch.jit.is_scripting():
            y = functional.group_norm(input, self.num_groups, self.weight, self.bias, self.eps)
            return y if self.activation is None else functional.silu(y)
        return self._normalize(input, self.activation)

    @torch.jit.unused
    def _normalize(self, x: torch.Tensor, activation: str | None) -> torch.Tensor:
        arguments = x, self.num_groups, self.weight, self.bias, self.eps
        if self._was_torchs and _is_host_bound(x, self.weight):
            y = torch.group_norm(*arguments)
            return functional.silu(y) if activation else y
        return group_norm(*arguments, activation=cast(Activation, activation))

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, activation={self.activation}"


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
