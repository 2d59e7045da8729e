"""came-pytorch."""

from typing import ClassVar

from ...rules.shipped import SHIPPED
from ..library import Library, Row


class CamePytorch(Library):
    package = "came_pytorch"
    tested = ("0.1.3",)
    parts = ("_get_options", "_rms", "_approx_sq_grad")
    state_is_like_weight = False
    rows: ClassVar = {
        "came_pytorch.CAME.CAME.step": Row(
            SHIPPED["CAME"].key, ("lr", "eps", "clip_threshold", "betas", "weight_decay")
        )
    }
