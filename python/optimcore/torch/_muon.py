"""Muon as a torch optimizer."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, Unpack

import torch

from .._interrupts import deferred_interrupts
from .._muon import AdjustLR, Coefficients, means_adamw_eps
from .._types import Number
from . import _old_muon_groups
from ._groups import Group, path_of
from ._muon_groups import muon_groups
from ._optimizer import Optimizer, TorchOptions


class Muon(Optimizer):
    """`torch.optim.Muon` for a whole model, with the options of `optimcore.Muon`.

    `params` may be the model itself, which means `muon_groups(model)`. A group's `betas` are
    taken for `adamw_betas`, and with `use_muon=False` its `eps` for `adamw_eps`.
    """

    _rule = "Muon"
    _added_options = (
        "use_muon",
        "adamw_betas",
        "adamw_eps",
        "batch_axes",
        "split",
        "normuon_beta",
        "cautious_decay",
        "transposed",
    )
    _sparse_options: ClassVar = Optimizer._sparse_options | {"transposed": False}

    def __init__(
        self,
        params: Any,
        lr: Number = 1e-3,
        weight_decay: Number = 0.1,
        momentum: Number = 0.95,
        nesterov: bool = True,
        ns_coefficients: Coefficients = (3.4445, -4.775, 2.0315),
        eps: Number = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: AdjustLR = None,
        *,
        use_muon: bool | None = None,
        adamw_betas: tuple[Number, Number] = (0.9, 0.95),
        adamw_eps: Number = 1e-8,
        batch_axes: int | None = None,
        split: int | Sequence[int] = 1,
        normuon_beta: Number | None = None,
        cautious_decay: bool = False,
        transposed: bool = False,
        **options: Unpack[TorchOptions],
    ) -> None:
        params = muon_groups(params) if isinstance(params, torch.nn.Module) else params
        self._start(locals())

    def _make_private(self, chosen: Any) -> None:
        super()._make_private(chosen)
        #: By position, where release 0.1's `muon_groups` put a parameter, if that was elsewhere.
        self._old_places: dict[int, _old_muon_groups.Place] = {}

    def _respell(self, group: Group, given: list[str]) -> None:
        if "betas" in given and "adamw_betas" in given:
            raise ValueError("Muon: a group's betas are its adamw_betas, so give only one of them")
        if "betas" in given:
            group["adamw_betas"] = group.pop("betas")
        if means_adamw_eps(group, given):
            group["adamw_eps"] = group["eps"]

    def _check_params(self, group: dict[str, Any]) -> None:
        groups, first = [*self.param_groups, group], len(self._param_ids)
        for position, param in enumerate(group["params"], first):
            if getattr(param, "_is_flat_param", False):
                problem = "is FSDP's flat parameter, which hides its matrices: use fully_shard"
            elif param.is_complex() and group["use_muon"] is not False:
                problem = "is complex: put it in a group with use_muon=False"
            else:
                continue
            raise ValueError(f"Muon: params{path_of(groups, position)} {problem}")
        self._engine.check_weights(groups, len(groups) - 1, first)
        self._old_places |= _old_muon_groups.places_in(group, first)

    @contextmanager
    def _grouped_as(self, saved_groups: list[Group]) -> Iterator[None]:
        with _old_muon_groups.regrouped(self.param_groups, self._old_places, saved_groups):
            yield

    @torch.compiler.disable
    def _step(self, *arguments: Any, **more: Any) -> None:
        for group in self.param_groups:
            if "betas" in group:  # It has been set since, or come with a checkpoint.
                group["adamw_betas"] = group.pop("betas")
        with deferred_interrupts():  # Python code may run in the middle of the step.
            super()._step(*arguments, **more)
