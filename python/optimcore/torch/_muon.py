"""Muon as a torch optimizer."""

from collections.abc import Sequence
from typing import Any, Unpack

import torch

from .._interrupts import deferred_interrupts
from .._muon import AdjustLR, Coefficients
from .._types import Number
from ._groups import path_of
from ._optimizer import Optimizer, TorchOptions


class Muon(Optimizer):
    """`torch.optim.Muon` for a whole model, with the options of `optimcore.Muon`.

    `muon_groups(model)` gives the usual `params`.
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
    )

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
        **options: Unpack[TorchOptions],
    ) -> None:
        self._start(locals())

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
        self._engine.check_shapes(groups, len(groups) - 1, first)

    @torch.compiler.disable
    def _step(self, *arguments: Any, **more: Any) -> None:
        with deferred_interrupts():  # Python code may run in the middle of the step.
            super()._step(*arguments, **more)
