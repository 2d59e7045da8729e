"""Taking one step of a stock optimizer, or declining it."""

import threading
from typing import Any

import torch

from .. import _core
from .._interrupts import deferred_interrupts
from .._libraries import Torch
from .._types import Array
from .library import LACKS_STATE, Library, Mapped, Optimizer, Row
from .patches import require_kernels
from .records import Declined

_Adapter = _core.StockOptimizer


def device_of(optimizer: Optimizer) -> Any:
    """That of the first parameter with a gradient."""
    for group in optimizer.param_groups:
        for param in group["params"]:
            if param.grad is not None:
                require_kernels(param.device)
                return param.device
    raise Declined("no parameter had a gradient", is_routine=True)


class Driver:
    """Serves one optimizer, and keeps nothing that its checkpoints would need."""

    def __init__(self, library: Library, row: Row) -> None:
        self._library, self._row, self._lock = library, row, threading.Lock()
        self._words: Array | None = None

    def step(self, optimizer: Optimizer, device: Any) -> None:
        """Raises `Declined` with nothing changed, but for state that the stock would make too."""
        library, on_gpu = self._library, device.type == "cuda"
        groups = library.groups(optimizer, self._row, on_gpu)
        is_captured = on_gpu and torch.cuda.is_current_stream_capturing()
        if is_captured and not all(own.group.get("capturable", True) for own in groups):
            raise Declined("a CUDA graph is being captured without capturable=True")
        scale, found_inf = library.scaling(optimizer)
        limit, marks_writes = library.max_grad_norm(optimizer), library.marks_writes(optimizer)
        with self._lock:
            self._fit(groups, device, is_captured)
            rest = optimizer.state, self._words, scale, found_inf, limit, marks_writes, is_captured
            reason = self._attempt(groups, rest)
            if reason is not None:
                self._prepare_state(optimizer)
                reason = self._attempt(library.groups(optimizer, self._row, on_gpu), rest)
        if reason is not None:
            raise Declined(reason, is_routine=reason == LACKS_STATE)
        library.finish(optimizer)
        if scale is not None:  # A fused step leaves its gradients unscaled, unless it is skipped.
            factor = torch.where(found_inf != 0, 1, scale.double().reciprocal()).to(device)
            _core.scale([param.grad for own in groups for param in own.group["params"]], factor)

    def _fit(self, groups: list[Mapped], device: Any, is_captured: bool) -> None:
        params = sum(len(own.group["params"]) for own in groups)
        size = _Adapter.group_words * len(groups) + _Adapter.parameter_words * params
        if self._words is not None and (self._words.numel(), self._words.device) == (size, device):
            return
        if is_captured:
            raise Declined("a CUDA graph is being captured before any other step")
        # Where the library keeps no count these are ours. State exists by then, so none is 0.
        self._words = torch.ones(size, dtype=torch.int64, device=device)
        library = self._library
        self._adapter = _Adapter(
            dict(self._row.keys),
            library.state_is_like_weight and not self._row.has_float32_state,
            library.is_usual_table,
            Torch.placement,
        )
        # Muon's products run Python code on the CPU, where Ctrl-C would leave the step half done.
        calls_python = self._row.rule == "Muon" and device.type == "cpu"
        step = self._adapter.step
        self._step = deferred_interrupts()(step) if calls_python else step

    def _attempt(self, groups: list[Mapped], rest: tuple[Any, ...]) -> str | None:
        try:
            reason: str | None = self._step(groups, *rest)
        except (TypeError, ValueError, torch.OutOfMemoryError) as error:
            return str(error).removeprefix("the step: ").partition("\n")[0]
        return reason

    def _prepare_state(self, optimizer: Optimizer) -> None:
        try:
            with torch.no_grad():
                self._library.prepare_state(optimizer)
        except Exception as error:  # The stock step raises it again, from its own frames.
            raise Declined(f"making its state fails: {error}", is_routine=True) from None
