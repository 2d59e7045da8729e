"""torch.optim."""

import inspect
from typing import Any, ClassVar

import torch

from ...rules.shipped import SHIPPED
from ..library import Group, Library, Mapped, Optimizer, Row
from ..records import Declined

_USUAL = ("lr", "weight_decay", "maximize")
_ADAM = (*_USUAL, "betas", "eps")
_DECOUPLED = "decoupled_weight_decay"


def _row(rule: str, *options: str, others: tuple[str, ...] = (), **more: Any) -> Row:
    others = ("foreach", "fused", "capturable", *others)
    return Row(rule, options, {"differentiable": False}, others, **more)


class TorchOptim(Library):
    package = "torch"
    tested = ("2.11.", "2.13.")
    parts = ("_init_group",)
    rows: ClassVar = {
        "torch.optim.adam.Adam.step": _row("Adam", *_ADAM, "amsgrad", others=(_DECOUPLED,)),
        # From torch 2.6 on, it inherits Adam's.
        "torch.optim.adamw.AdamW.step": _row("AdamW", *_ADAM, "amsgrad"),
        "torch.optim.nadam.NAdam.step": _row("NAdam", *_ADAM, "momentum_decay", _DECOUPLED),
        "torch.optim.radam.RAdam.step": _row("RAdam", *_ADAM, _DECOUPLED),
        "torch.optim.sgd.SGD.step": _row(
            "SGD", *_USUAL, "momentum", "dampening", "nesterov", keys={"step": None}
        ),
        "torch.optim.adamax.Adamax.step": _row(SHIPPED["Adamax"].key, *_ADAM),
        "torch.optim.adadelta.Adadelta.step": _row(SHIPPED["Adadelta"].key, *_USUAL, "rho", "eps"),
        "torch.optim.rmsprop.RMSprop.step": _row(
            "RMSprop", *_USUAL, "alpha", "eps", "momentum", "centered"
        ),
        # The initial value is in the state that torch makes.
        "torch.optim.adagrad.Adagrad.step": _row(
            "Adagrad", *_USUAL, "lr_decay", "eps", others=("initial_accumulator_value",)
        ),
        "torch.optim._adafactor.Adafactor.step": _row(
            "Adafactor", *_USUAL, "beta2_decay", "eps", "d"
        ),
        # torch iterates in bfloat16, and we more precisely.
        "torch.optim._muon.Muon.step": _row(
            "Muon",
            *("lr", "weight_decay", "momentum", "nesterov", "eps"),
            *("ns_coefficients", "ns_steps", "adjust_lr_fn"),
            keys={"step": None},
            tolerance=0.1,
        ),
    }

    def mapped(self, row: Row, group: Group, on_gpu: bool) -> Mapped:
        mapped = super().mapped(row, group, on_gpu)
        if any(map(torch.is_tensor, group.get("betas", ()))):
            raise Declined("betas are tensors")
        if group.get("capturable") and not on_gpu:
            raise Declined("capturable is for a GPU")
        if row.rule == "Adam" and group.get(_DECOUPLED):
            return mapped._replace(rule="AdamW")
        if row.rule == "Muon":
            if not group["nesterov"] and any(p.dtype == torch.bfloat16 for p in group["params"]):
                raise Declined("without nesterov, torch normalises a bfloat16 momentum in place")
            mapped.options["use_muon"] = True
        return mapped

    def prepare_state(self, optimizer: Optimizer) -> None:
        lists = len(inspect.signature(optimizer._init_group).parameters) - 1
        for group in optimizer.param_groups:
            optimizer._init_group(group, *([] for _ in range(lists)))

    def scaling(self, optimizer: Optimizer) -> tuple[Any, Any]:
        scale, found_inf = vars(optimizer).get("grad_scale"), vars(optimizer).get("found_inf")
        if scale is None and found_inf is None:
            return None, None
        if not all(group.get("fused") for group in optimizer.param_groups):
            raise Declined("a GradScaler expects all groups to be fused")
        if found_inf is None:
            raise Declined("it has a grad_scale without a found_inf")
        return scale if scale is None else scale.reshape(()), found_inf.reshape(())

    def marks_writes(self, optimizer: Optimizer) -> bool:
        return not optimizer.param_groups[0].get("fused")
