"""optimi."""

from typing import ClassVar

from ...rules.shipped import SHIPPED
from ..library import LACKS_STATE, Group, Library, Mapped, Optimizer, Row
from ..records import Declined


class Optimi(Library):
    package = "optimi"
    tested = ("0.3.3",)
    parts = ("_init_group", "_init_state")
    rows: ClassVar = {
        "optimi.stableadamw.StableAdamW.step": Row(
            SHIPPED["StableAdamW"].key,
            ("lr", "eps", "weight_decay", "decouple_lr", "max_lr"),
            {"gradient_release": False},
            ("beta1", "beta2", "kahan_sum", "foreach", "triton", "setup"),
            keys={"step": None},
        )
    }

    def groups(self, optimizer: Optimizer, row: Row, on_gpu: bool) -> list[Mapped]:
        if optimizer.optimizer_accumulation:
            raise Declined("optimizer_accumulation is on")
        return super().groups(optimizer, row, on_gpu)

    def mapped(self, row: Row, group: Group, on_gpu: bool) -> Mapped:
        mapped = super().mapped(row, group, on_gpu)
        if not group["setup"]:
            raise Declined(LACKS_STATE, is_routine=True)
        if group["kahan_sum"]:
            raise Declined("it keeps 16-bit weights by Kahan summation")
        mapped.options["betas"] = group["beta1"], group["beta2"]
        return mapped._replace(steps=int(group["step"]))

    def finish(self, optimizer: Optimizer) -> None:
        for group in optimizer.param_groups:
            group["step"] += 1
