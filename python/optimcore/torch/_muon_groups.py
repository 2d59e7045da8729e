"""Deciding which of a model's parameters Muon should orthogonalise."""

import re
from collections import defaultdict
from typing import Any

import torch

from .._types import Array, Number

_CONVOLUTION = torch.nn.modules.conv._ConvNd
_EMBEDDINGS = (torch.nn.Embedding, torch.nn.EmbeddingBag)
#: Outside the usual layers, only its name tells a table or a stack of biases from a matrix.
_TABLE_NAME = re.compile(r"embed|token|table|(^|[._])pos(ition)?s?($|[._])", re.IGNORECASE)
_IN_NUMBERED_BLOCK = re.compile(r"(^|\.)\d+\.")

#: Each kind of parameter, in the order of the groups, and what its group sets.
_KINDS: dict[str, dict[str, Any]] = {
    "matrix": {"use_muon": True, "batch_axes": 0},
    "experts": {"use_muon": True, "batch_axes": 1},
    "table": {"use_muon": False},
    "vector": {"use_muon": False, "weight_decay": 0.0},
}


def muon_groups(model: Any, adamw_lr: Number | None = None) -> list[dict[str, Any]]:
    """The parameters of `model` as groups for `Muon`.

    Hidden matrices, convolutions and stacked experts are orthogonalised. Embeddings, the output
    head and whatever is tied to those take AdamW, and so do vectors, without weight decay.

    The head is what `get_output_embeddings()` gives, as in transformers. In any other model it is
    the last linear layer or convolution that is not inside a numbered block such as `layers.3`.

    Args:
        model: A `torch.nn.Module`.
        adamw_lr: The learning rate of the groups that take AdamW, if not the optimizer's own.

    Example:
        >>> from torch.nn import Embedding, Linear, Sequential
        >>> groups = ot.muon_groups(Sequential(Embedding(9, 4), Linear(4, 4), Linear(4, 9)))
        >>> [(group["use_muon"], [tuple(p.shape) for p in group["params"]]) for group in groups]
        [(True, [(4, 4)]), (False, [(9, 4), (9, 4)]), (False, [(4,), (9,)])]
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"muon_groups: model must be a torch.nn.Module, got {type(model).__name__}")
    kinds: dict[Array, str] = {}
    for path, layer in model.named_modules():
        for name, param in layer.named_parameters(path, recurse=False):
            if kinds.get(param) != "table":
                kinds[param] = _kind(layer, name, param)
    for head in _heads(model):
        kinds.update((param, "table") for param in head.parameters() if kinds[param] != "vector")

    members = defaultdict(list)
    for param, kind in kinds.items():
        members[kind].append(param)
    groups = [{"params": members[kind], **own} for kind, own in _KINDS.items() if kind in members]
    for group in groups:
        if adamw_lr is not None and not group["use_muon"]:
            group["lr"] = adamw_lr
    return groups


def _kind(layer: Any, name: str, param: Array) -> str:
    is_vector = sum(length > 1 for length in param.shape) < 2
    if is_vector or name.endswith("bias") or "Norm" in type(layer).__name__:
        return "vector"
    if isinstance(layer, _EMBEDDINGS) or param.is_complex():
        return "table"
    if isinstance(layer, (torch.nn.Linear, _CONVOLUTION)):
        return "matrix"
    if _TABLE_NAME.search(name):
        return "table"
    # Weight normalisation moves a convolution's weight into a list of this type.
    is_stack = not isinstance(layer, torch.nn.utils.parametrize.ParametrizationList)
    return "experts" if param.ndim == 3 and is_stack else "matrix"


def _heads(model: Any) -> list[Any]:
    declaring = (layer for layer in model.modules() if hasattr(layer, "get_output_embeddings"))
    if declared := [head for layer in declaring if (head := layer.get_output_embeddings())]:
        return declared
    return [
        layer
        for path, layer in model.named_modules()
        if isinstance(layer, (torch.nn.Linear, _CONVOLUTION))
        and not _IN_NUMBERED_BLOCK.search(path)
    ][-1:]
