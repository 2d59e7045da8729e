"""Turning `step_in_backward` on and off."""

import warnings
from typing import Self

from ..optim.stepper import Stepper
from . import running_clip
from .hooks import GradientHooks
from .running_clip import Clip
from .step import check_clip


class InBackward:
    """What `step_in_backward` returns: a context manager, or a handle to keep and `remove`."""

    def __init__(
        self, optimizer: object, stepper: Stepper, hooks: GradientHooks, clip: Clip
    ) -> None:
        where = f"{stepper.rule.name}.step_in_backward"
        if clip not in (None, "running", "per_tensor"):
            raise ValueError(f"{where}: clip must be None, 'running' or 'per_tensor', got {clip!r}")
        if stepper.rule.schema.needs_all_tensors:
            raise ValueError(
                f"{where}: this rule needs all gradients before it steps any weight. Use "
                "offload='all' to free them"
            )
        check_clip(stepper, clip)
        if clip is not None and stepper.groups[0]["max_grad_norm"] is None:
            message = f"{where}: clip={clip!r} does nothing until the optimizer has a max_grad_norm"
            warnings.warn(message, stacklevel=3)
        if hooks.in_backward:
            raise RuntimeError(f"{where} is on already: remove() its handle first")
        hooks.require_no_step("step_in_backward:")
        hooks.take_over(member.param for member in stepper.members())
        hooks.given_up.clear()
        self._optimizer: object = optimizer  # It must live for as long as this is on.
        self._hooks, self._lock = hooks, stepper.lock
        hooks.in_backward, hooks.clip = True, clip
        try:
            hooks.use()
            hooks.check_ranks()
        except BaseException:
            self.remove()
            raise
        hooks.scaled.watch()
        if clip == "running":  # A distributed checkpoint loads only the keys that are there.
            stepper.groups[0].setdefault(running_clip.HISTORY, [])

    def remove(self) -> None:
        """Go back to ordinary steps. One that backward has begun still needs its `step()`."""
        if self._optimizer is None:
            return
        with self._lock:
            self._hooks.in_backward = False
            self._hooks.scaled.unwatch()
            if self._hooks.step is None:
                self._hooks.refresh()
        self._optimizer = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            self.explain(error)
        self.remove()

    def explain(self, error: BaseException) -> None:
        """Add to an error from a backward pass which parameters were already stepped."""
        self._hooks.explain(error)
