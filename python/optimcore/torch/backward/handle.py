"""Turning `step_in_backward` on and off."""

import warnings
from types import TracebackType
from typing import TYPE_CHECKING, Self

from ... import _core
from . import running_clip
from .hooks import take_over
from .running_clip import Clip
from .step import check_clip

if TYPE_CHECKING:
    from .._optimizer import Optimizer


class InBackward:
    """What `step_in_backward` returns: a context manager, or a handle to keep and `remove`."""

    def __init__(self, optimizer: "Optimizer", clip: Clip) -> None:
        where = f"{optimizer._rule}.step_in_backward"
        if clip not in (None, "running", "per_tensor"):
            raise ValueError(f"{where}: clip must be None, 'running' or 'per_tensor', got {clip!r}")
        if _core.schemas[optimizer._rule].needs_all_tensors:
            raise ValueError(
                f"{where}: this rule needs all gradients before it steps any weight. Use "
                "offload='all' to free them"
            )
        check_clip(optimizer, clip)
        if clip is not None and optimizer.max_grad_norm is None:
            message = f"{where}: clip={clip!r} does nothing until the optimizer has a max_grad_norm"
            warnings.warn(message, stacklevel=3)
        hooks = optimizer._gradient_hooks()
        if hooks.in_backward:
            raise RuntimeError(f"{where} is on already: remove() its handle first")
        hooks.require_no_step("step_in_backward:")
        take_over((member.param for member in optimizer._members()), hooks)
        hooks.given_up.clear()
        self._optimizer: Optimizer | None = optimizer
        self._hooks = hooks
        hooks.in_backward, hooks.clip = True, clip
        try:
            hooks.refresh()
            hooks.check_ranks()
        except BaseException:
            self.remove()
            raise
        hooks.scaled.watch()
        if clip == "running":  # A distributed checkpoint loads only the keys that are there.
            optimizer.param_groups[0].setdefault(running_clip.HISTORY, [])

    def remove(self) -> None:
        """Go back to ordinary steps. One that backward has begun still needs its `step()`."""
        if self._optimizer is None:
            return
        with self._optimizer._lock:
            self._hooks.in_backward = False
            self._hooks.scaled.unwatch()
            if self._hooks.step is None:
                self._hooks.refresh()
        self._optimizer = None

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is not None and self._optimizer is not None:
            self._hooks.explain(error)
        self.remove()
