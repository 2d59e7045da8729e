"""Muon as a torch optimizer."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch

from ..._types import Array
from ...optim import muon
from ..interop import fsdp1
from . import old_muon_groups
from .base import Optimizer
from .groups import Group
from .muon_groups import muon_groups
from .rule import KEYWORDS, Rule

_ADDED_OPTIONS = (
    "use_muon adamw_betas adamw_eps batch_axes split normuon_beta cautious_decay transposed"
)


def _misfit(param: Array, group: Group) -> str | None:
    if fsdp1.is_flat_parameter(param):
        return "is FSDP's flat parameter, which hides its matrices: use fully_shard"
    if param.is_complex() and group["use_muon"] is not False:
        return "is complex: put it in a group with use_muon=False"
    return None


def _rename_betas(groups: list[Group]) -> None:
    for group in (group for group in groups if "betas" in group):
        group["adamw_betas"] = group.pop("betas")


class Muon(Optimizer):
    """`torch.optim.Muon` for a whole model, with the options of `optimcore.Muon`.

    `params` may be the model itself, which means `muon_groups(model)`. A group's `betas` are
    taken for `adamw_betas`, and with `use_muon=False` its `eps` for `adamw_eps`.

    `replica_group` is a process group, or "world", whose ranks have the same weights and gradients,
    as under DDP. They then divide the matrices among them. DTensors need no such argument.
    """

    _rule = Rule(
        "Muon",
        keywords=KEYWORDS | {"replica_group": None},
        added_options=tuple(_ADDED_OPTIONS.split()),
        omitted={"offload": None, "transposed": False},
        misfit=_misfit,
        is_divided=lambda param, group: param.ndim > 1 and group["use_muon"] is not False,
        before_step=_rename_betas,  # They may have been set since, or come with a checkpoint.
        calls_python=True,
    )
    __init__ = muon.Muon.__init__

    def _start(self, arguments: Mapping[str, Any]) -> None:
        is_model = isinstance(params := arguments["params"], torch.nn.Module)
        super()._start({**arguments, "params": muon_groups(params) if is_model else params})

    def _assemble(self, *arguments: Any) -> None:
        super()._assemble(*arguments)
        # By position, where release 0.1's `muon_groups` put a parameter, if that was elsewhere.
        self._old_places: dict[int, old_muon_groups.Place] = {}

    def _amend(self, group: Group, given: list[str]) -> None:
        if "betas" in given and "adamw_betas" in given:
            raise ValueError("Muon: a group's betas are its adamw_betas, so give only one of them")
        _rename_betas([group])
        if muon.means_adamw_eps(group, given):
            group["adamw_eps"] = group["eps"]

    def _adopt(self, group: Group) -> None:
        self._old_places.update(old_muon_groups.places_in(group, len(self._param_ids)))
        super()._adopt(group)

    def _grouped_as(self, saved_groups: list[Group]) -> AbstractContextManager[None]:
        return old_muon_groups.regrouped(self.param_groups, self._old_places, saved_groups)
