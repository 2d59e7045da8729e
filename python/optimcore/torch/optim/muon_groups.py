"""Deciding which of a model's parameters Muon should orthogonalise."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from torch import nn

from ..._types import Array, Number
from ..interop import fsdp1
from . import old_muon_groups
from .groups import Group
from .old_muon_groups import CONVOLUTIONS

_EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)
_ATTENTION_WEIGHT = re.compile(r"(in|q|k|v)_proj_weight")
_EXPERTS = re.compile(r"expert|moe", re.IGNORECASE)
_HEAD_NAME = re.compile(r"(^|[._])(heads?|classifier|logits|score|unembed\w*)($|[._])")
_IN_NUMBERED_BLOCK = re.compile(r"(^|\.)\d+\.")

#: Each kind of parameter, in the order of the groups, and what its group sets.
_KINDS: dict[str, Group] = {
    "matrix": {"use_muon": True, "batch_axes": 0},
    "transposed matrix": {"use_muon": True, "batch_axes": 0, "transposed": True},
    "experts": {"use_muon": True, "batch_axes": 1},
    "transposed experts": {"use_muon": True, "batch_axes": 1, "transposed": True},
    "other": {"use_muon": False},
    "vector": {"use_muon": False, "weight_decay": 0.0},
}


def muon_groups(model: Any, adamw_lr: Number | None = None) -> list[Group]:
    """The parameters of `model` as groups for `Muon`.

    The weights of hidden linear maps are orthogonalised: linear layers, convolutions that mix
    channels, attention's packed projections and stacked experts. All else takes AdamW: embeddings,
    output heads and whatever is tied to those, other matrices, and vectors, which get no decay.

    Args:
        model: A `torch.nn.Module`.
        adamw_lr: The learning rate of the groups that take AdamW, if not the optimizer's own.

    Example:
        >>> from torch.nn import Embedding, Linear, Sequential
        >>> groups = ot.muon_groups(Sequential(Embedding(9, 4), Linear(4, 4), Linear(4, 9)))
        >>> [(group["use_muon"], [tuple(p.shape) for p in group["params"]]) for group in groups]
        [(True, [(4, 4)]), (False, [(9, 4), (9, 4)]), (False, [(4,), (9,)])]
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"muon_groups: model must be a torch.nn.Module, got {type(model).__name__}")
    groups = divided([{"params": list(model.parameters())}], model)
    for group in groups:
        if adamw_lr is not None and not group["use_muon"]:
            group["lr"] = adamw_lr
    return groups


def divided(groups: list[Group], model: Any) -> list[Group]:
    """Divides each group by its parameters' kinds. Matrices from outside `model` take AdamW."""
    kinds, old_kinds = _kinds(model), old_muon_groups.old_kinds(model)
    result = []
    for group in groups:
        params, members = list(group["params"]), defaultdict(list)
        for param in params:
            members[kinds.get(param, "other")].append(param)
        parts = [group | own | {"params": members[k]} for k, own in _KINDS.items() if k in members]
        old_muon_groups.mark_if_changed(parts, params, old_kinds)
        result += parts
    return result


def _kinds(model: Any) -> dict[Array, str]:
    kinds: dict[Array, str] = {}
    heads = _heads(model)
    for path, layer in model.named_modules():
        for name, param in _own_parameters(layer):
            if _is_flattened(layer, name, param):
                raise ValueError(
                    f"muon_groups: {path}.{name} has shape {tuple(param.shape)}, so a wrapper such "
                    "as ZeRO-3 or FSDP1 has taken its matrices apart. Use FSDP2's fully_shard"
                )
            kind = _kind(path, layer, name, param)
            if kinds.get(param) != "other":  # A weight that is tied to such a one stays so.
                kinds[param] = "other" if layer in heads and kind != "vector" else kind
    return kinds


def _own_parameters(layer: Any) -> Iterator[tuple[str, Array]]:
    """Those behind a parametrised tensor come under its name, as if the layer held them."""
    if not isinstance(layer, nn.utils.parametrize.ParametrizationList):
        yield from layer.named_parameters(recurse=False)
    if nn.utils.parametrize.is_parametrized(layer):
        for name, originals in layer.parametrizations.items():
            yield from ((name, param) for param in originals.parameters(recurse=False))


def _is_flattened(layer: Any, name: str, param: Array) -> bool:
    is_weight = name == "weight" and isinstance(layer, (nn.Linear, *CONVOLUTIONS, *_EMBEDDINGS))
    is_stand_in = hasattr(param, "ds_shape") or fsdp1.is_flat_parameter(param)
    return is_stand_in or (is_weight and param.ndim == 1)


def _is_conv1d_of_transformers(layer: Any) -> bool:
    """A linear layer whose weight is stored as `[in, out]`."""
    return any(cls.__name__ == "Conv1D" for cls in type(layer).__mro__) and hasattr(layer, "nf")


def _is_linear(layer: Any) -> bool:
    return hasattr(layer, "in_features") and hasattr(layer, "out_features")


def _kind(path: str, layer: Any, name: str, param: Array) -> str:
    if sum(length > 1 for length in param.shape) < 2 or name.endswith("bias"):
        return "vector"
    if param.is_complex() or isinstance(layer, _EMBEDDINGS):
        return "other"
    # The older weight_norm and spectral_norm, and pruning, add a suffix to the name.
    if name in ("weight", "weight_v", "weight_orig"):
        if isinstance(layer, CONVOLUTIONS):
            mixes_channels = layer.groups == 1 or layer.in_channels > layer.groups
            return "other" if not mixes_channels else "transposed " * layer.transposed + "matrix"
        if _is_conv1d_of_transformers(layer):
            return "transposed matrix"
        if _is_linear(layer) and param.ndim == 2:
            return "matrix"
    if _ATTENTION_WEIGHT.match(name) and param.ndim == 2:
        return "matrix"
    if "Norm" in type(layer).__name__:
        return "vector"
    counts = (getattr(layer, count, None) for count in ("num_experts", "n_experts"))
    is_named = _EXPERTS.search(f"{type(layer).__name__} {path.rpartition('.')[2]} {name}")
    if param.ndim == 3 and (is_named or len(param) in counts):
        return "transposed " * _has_transposed_experts(layer) + "experts"
    return "other"


def _has_transposed_experts(layer: Any) -> bool:
    """transformers stores some models' experts as `[experts, in, out]`."""
    if hasattr(layer, "is_transposed"):
        return bool(layer.is_transposed)
    fused, width = getattr(layer, "gate_up_proj", None), getattr(layer, "hidden_size", None)
    return isinstance(fused, nn.Parameter) and fused.shape[1] == width != fused.shape[2]


def _heads(model: Any) -> set[Any]:
    """The layers that give the model's outputs. docs/muon.md says how they are told."""
    outside_blocks = {
        path: layer
        for path, layer in model.named_modules()
        if (isinstance(layer, CONVOLUTIONS) or _widths(layer))
        and not _IN_NUMBERED_BLOCK.search(path)
    }
    # Of several layers under one such name, the last.
    named = {
        p[: m.end()]: layer for p, layer in outside_blocks.items() if (m := _HEAD_NAME.search(p))
    }
    declaring = (layer for layer in model.modules() if hasattr(layer, "get_output_embeddings"))
    declared = [head for layer in declaring if (head := layer.get_output_embeddings()) is not None]
    heads = {part for head in declared for part in head.modules()} | set(named.values())
    if declared:
        return heads
    heads |= _dead_ends(model) & set(outside_blocks.values())
    is_in_order = isinstance(model, nn.Sequential)
    return heads | set(list(outside_blocks.values())[-1:] if is_in_order or not heads else ())


def _widths(layer: Any) -> tuple[int, int] | None:
    """Of a linear layer's input and output."""
    if _is_conv1d_of_transformers(layer):
        return layer.weight.shape[0], layer.nf
    return (layer.in_features, layer.out_features) if _is_linear(layer) else None


def _dead_ends(model: Any) -> set[Any]:
    """The linear layers whose output no other layer could take, going by its width."""
    layers = list(model.modules())
    widths = {layer: found for layer in layers if (found := _widths(layer))}
    taken = {width for width, _ in widths.values()}
    for layer in layers:
        names = ("in_channels", "input_size", "embedding_dim", "embed_dim", "num_features")
        taken |= {width for name in names if isinstance(width := getattr(layer, name, None), int)}
    # Fused projections are cut in two or three, and keys and values come in pairs.
    taken |= {parts * width for width in taken for parts in (2, 3)}
    given = Counter(width for _, width in widths.values())
    words = {layer.num_embeddings for layer in layers if isinstance(layer, _EMBEDDINGS)}
    inputs = {width for width, _ in widths.values()}
    return {
        layer
        for layer, (_, width) in widths.items()
        if width in words - inputs or (width not in taken and given[width] == 1)
    }
