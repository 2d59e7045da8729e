"""DeepSpeed's ZeRO, and any wrapper like it, which swaps an optimizer's parameters for its own.

Those are flat float32 slices of a copy of the model, and it steps them one group at a time.
"""

from collections.abc import Sequence

import torch

from ..._types import Array

CAUSE = "but a wrapper such as DeepSpeed's ZeRO has replaced them by flat slices"
RULE_REFUSAL = f"{CAUSE}. Use FSDP2, or an optimizer that works element by element, such as AdamW"
NORM_REFUSAL = (
    f"max_grad_norm and skip_nonfinite need all weights at once, {CAUSE}. Leave them off, and "
    "use the wrapper's own, such as DeepSpeed's gradient_clipping and check_grad_overflow"
)


class Originals:
    """What an optimizer's parameters were when it was given them."""

    def __init__(self) -> None:
        self._shapes: list[tuple[int, ...]] = []
        self._are_parameters = True

    def add(self, params: Sequence[Array]) -> None:
        self._shapes += (param.shape for param in params)
        self._are_parameters &= all(isinstance(param, torch.nn.Parameter) for param in params)

    def _are_copied_to(self, params: Sequence[Array]) -> bool:
        are_plain = (not isinstance(param, torch.nn.Parameter) for param in params)
        return bool(self._shapes) and self._are_parameters and all(are_plain)

    def are_flattened_to(self, params: Sequence[Array]) -> bool:
        """A DTensor of the same shape is no slice, and nor is a parameter that has grown."""
        if any(param.ndim != 1 for param in params) or self._shapes == [p.shape for p in params]:
            return False
        return self._are_copied_to(params) or min(map(len, self._shapes), default=1) > 1

    def require(self, where: str, params: Sequence[Array]) -> None:
        """For a call that must reach the model's own weights."""
        if self._are_copied_to(params) or self.are_flattened_to(params):
            raise RuntimeError(
                f"{where} needs the model's own weights, but a wrapper such as DeepSpeed has "
                "replaced them by copies. Use FSDP2"
            )
