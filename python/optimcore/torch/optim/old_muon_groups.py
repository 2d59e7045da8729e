"""Opening checkpoints of release 0.1, whose `muon_groups` divided some models differently.

A checkpoint lists parameters only by their positions, so it needs the groups that it was saved
with. Where today's differ, `muon_groups` gives each the key `transposed`, which 0.1 never saved.
"""

import gc
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from ..._types import Array
from .groups import Group, members_of

CONVOLUTIONS = (
    nn.Conv1d,
    nn.Conv2d,
    nn.Conv3d,
    nn.ConvTranspose1d,
    nn.ConvTranspose2d,
    nn.ConvTranspose3d,
)
_LAYERS = (nn.Linear, *CONVOLUTIONS)
_TABLE_NAME = re.compile(r"embed|token|table|(^|[._])pos(ition)?s?($|[._])", re.IGNORECASE)
_MATRIX, _EXPERTS, _TABLE, _VECTOR = range(4)


class Place(NamedTuple):
    #: Stands for the list of parameters that was divided.
    source: object
    #: The group's number among those of that list, and the parameter's in that list.
    kind: int
    order: int


#: For the parameters of groups that differ from the old ones, until an optimizer is given those.
_PLACES = WeakIdKeyDictionary()


def old_kinds(model: Any) -> dict[Array, int]:
    kinds: dict[Array, int] = {}
    for path, layer in model.named_modules():
        for name, param in layer.named_parameters(path, recurse=False):
            if kinds.get(param) != _TABLE:
                kinds[param] = _old_kind(layer, name, param)
    declaring = (layer for layer in model.modules() if hasattr(layer, "get_output_embeddings"))
    heads = [head for layer in declaring if (head := layer.get_output_embeddings())] or [
        layer
        for path, layer in model.named_modules()
        if isinstance(layer, _LAYERS) and not re.search(r"(^|\.)\d+\.", path)
    ][-1:]
    for head in heads:
        kinds.update((param, _TABLE) for param in head.parameters() if kinds[param] != _VECTOR)
    return kinds


def _old_kind(layer: Any, name: str, param: Array) -> int:
    is_vector = sum(length > 1 for length in param.shape) < 2
    if is_vector or name.endswith("bias") or "Norm" in type(layer).__name__:
        return _VECTOR
    if isinstance(layer, (nn.Embedding, nn.EmbeddingBag)) or param.is_complex():
        return _TABLE
    if isinstance(layer, _LAYERS):
        return _MATRIX
    if _TABLE_NAME.search(name):
        return _TABLE
    is_stack = not isinstance(layer, nn.utils.parametrize.ParametrizationList)
    return _EXPERTS if param.ndim == 3 and is_stack else _MATRIX


def mark_if_changed(groups: list[Group], params: list[Array], kinds: dict[Array, int]) -> None:
    """`groups` are what `params` have been divided into, and `kinds` are from `old_kinds`."""
    source = object()
    places = {id(p): Place(source, kinds.get(p, -1), i) for i, p in enumerate(params)}
    old = sorted(place[1:] for place in places.values())
    new = [places[id(param)][1:] for group in groups for param in group["params"]]
    sizes = [sum(kind == k for kind, _ in old) for k in sorted({kind for kind, _ in old})]
    same_sizes = sizes == [len(group["params"]) for group in groups]
    if old == new and same_sizes and not any("transposed" in group for group in groups):
        return
    for group in groups:
        group.setdefault("transposed", False)
        _PLACES.update({param: places[id(param)] for param in group["params"]})


def places_in(group: Group, first_position: int) -> dict[int, Place]:
    params = enumerate(group["params"] if "transposed" in group else (), first_position)
    return {position: _PLACES[param] for position, param in params if param in _PLACES}


@contextmanager
def regrouped(groups: list[Group], places: dict[int, Place], saved: list[Group]) -> Iterator[None]:
    """Turns `groups` into the old ones if the `saved` ones are, and back on an error."""
    is_marked = [any("transposed" in group for group in some) for some in (groups, saved)]
    if places and is_marked == [False, True]:
        raise ValueError(
            "Muon.load_state_dict: this optimizer has taken the groups of a checkpoint of release "
            "0.1, which this checkpoint does not have. Load it into a new optimizer"
        )
    if places and any("lr" not in group for group in saved):  # A partial load has not matched it.
        raise ValueError(
            "Muon.load_state_dict: the checkpoint has other groups. Load a distributed checkpoint "
            "of an earlier release with optimcore.torch.load_distributed"
        )
    if not (places and is_marked == [True, False] and all("use_muon" in g for g in saved)):
        yield
        return
    new, (old, origins) = list(groups), _old_groups(groups, places)
    sizes = [[len(group["params"]) for group in some] for some in (old, saved)]
    # A flattened distributed checkpoint has a group for each parameter.
    if sizes[1] in (sizes[0], [1] * sum(sizes[0])):
        groups[:] = old
    try:
        yield
    except BaseException:
        groups[:] = new
        raise
    if len(groups) != len(new):
        _resize_schedulers(groups, origins)


def _old_groups(groups: list[Group], places: dict[int, Place]) -> tuple[list[Group], list[int]]:
    """With the number of a group in `groups` that each takes its options from."""
    firsts: dict[Any, int] = {}
    members = defaultdict(list)
    names = [name for group in groups for name in group.get("param_names", ())]
    for member in members_of(groups):
        source, kind, order = places.get(member.position, (member.group, 0, member.position))
        members[firsts.setdefault(source, member.position), kind].append((order, member))
    old, origins = [], []
    for key in sorted(members):
        own = [member for _, member in sorted(members[key], key=lambda pair: pair[0])]
        origin = groups[own[0].group]
        group = type(origin)(origin.items(), params=[member.param for member in own])
        group.pop("transposed", None)
        group.update({"param_names": [names[member.position] for member in own]} if names else {})
        old.append(group)
        origins.append(own[0].group)
    return old, origins


def _resize_schedulers(groups: list[Group], origins: list[int]) -> None:
    """These have a function for each group, which their own checkpoints do not bring."""
    schedulers = torch.optim.lr_scheduler
    for found in gc.get_objects():
        is_scheduler = issubclass(type(found), (schedulers.LambdaLR, schedulers.MultiplicativeLR))
        if is_scheduler and found.optimizer.param_groups is groups:
            found.lr_lambdas = [found.lr_lambdas[g] for g in origins]
            found.base_lrs = [found.base_lrs[g] for g in origins]
