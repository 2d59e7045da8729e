"""timm.optim."""

from typing import ClassVar

from ...rules.shipped import SHIPPED
from ..library import LACKS_STATE, Group, Library, Mapped, Optimizer, Row
from ..records import Declined

_PLAIN = {"caution": False, "corrected_weight_decay": False}
_OTHERS = ("foreach", "max_lr_snapshot")
_ADAM = ("lr", "betas", "eps", "weight_decay")
#: They take AdamW beyond the built-in rule.
_CAUTIOUS = (*_PLAIN, "clipping_threshold")


class Timm(Library):
    package = "timm"
    tested = ("1.0.32",)
    parts = ("_get_clip_grad_norm",)
    rows: ClassVar = {
        "timm.optim.lamb.Lamb.step": Row(
            "LAMB",
            ("lr", "betas", "eps", "weight_decay"),
            _PLAIN | {"bias_correction": True, "grad_averaging": True, "decoupled_decay": False},
            (*_OTHERS, "max_grad_norm", "trust_clip", "always_adapt"),
            keys={"step": None},
        ),
        "timm.optim.lars.Lars.step": Row(
            "LARS",
            ("lr", "momentum", "weight_decay", "nesterov", "eps", "trust_clip"),
            {"dampening": 0},
            (*_OTHERS, "trust_coeff", "always_adapt"),
            keys={"step": None},
        ),
        "timm.optim.lion.Lion.step": Row(
            "Lion", ("lr", "betas", "weight_decay", "maximize"), _PLAIN, _OTHERS, {"step": None}
        ),
        "timm.optim.adamw.AdamWLegacy.step": Row(
            "AdamW", (*_ADAM, "amsgrad", "maximize"), others=(*_OTHERS, *_CAUTIOUS, "capturable")
        ),
        "timm.optim.adopt.Adopt.step": Row(
            SHIPPED["Adopt"].key,
            (*_ADAM, *_PLAIN, "clip_exp", "decoupled", "maximize", "max_lr_snapshot"),
            {"differentiable": False},
            ("foreach", "capturable"),
        ),
        "timm.optim.adan.Adan.step": Row(
            SHIPPED["Adan"].key,
            (*_ADAM, "no_prox", "caution"),
            others=("foreach",),
            keys={"step": None},
        ),
        "timm.optim.adabelief.AdaBelief.step": Row(
            SHIPPED["AdaBelief"].key,
            (*_ADAM, "amsgrad", "decoupled_decay", "fixed_decay", "rectify", "degenerated_to_sgd"),
            others=("foreach", "buffer"),
            has_float32_state=True,
        ),
    }

    def mapped(self, row: Row, group: Group, on_gpu: bool) -> Mapped:
        mapped = super().mapped(row, group, on_gpu)
        if row.rule in ("LAMB", "LARS"):
            mapped.options["adapt"] = "always" if group["always_adapt"] else "decayed"
        if row.rule == "LARS":
            mapped.options["trust_coefficient"] = group["trust_coeff"]
        if row.rule == "AdamW" and any(map(group.get, _CAUTIOUS)):
            more = {name: group[name] for name in (*_CAUTIOUS, "max_lr_snapshot") if name in group}
            return Mapped(
                SHIPPED["CautiousAdamW"].key, mapped.options | {"caution": False} | more, group
            )
        if row.rule == "LAMB":
            mapped.options["max_trust_ratio"] = 1 if group["trust_clip"] else None
        elif row.rule != SHIPPED["Adan"].key:
            return mapped
        if "step" not in group:
            raise Declined(LACKS_STATE, is_routine=True)
        return mapped._replace(steps=int(group["step"]))

    def max_grad_norm(self, optimizer: Optimizer) -> float | None:
        limit: float | None = optimizer.defaults.get("max_grad_norm")
        return limit

    def finish(self, optimizer: Optimizer) -> None:
        if optimizer.defaults.keys() & {"grad_averaging", "no_prox"}:
            for group in optimizer.param_groups:
                group["step"] += 1  # Lamb and Adan count for each group.
