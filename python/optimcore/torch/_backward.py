"""Taking gradients as backward produces them: to step at once, or to move them to the host.

docs/memory.md describes both, with what they refuse.
"""

import warnings
import weakref
from collections.abc import Callable, Sequence
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self

import torch

from .. import _core
from .._types import Array, Number
from . import _general_step, _measuring, _scaler, _shards, _sparse
from ._early_step import EarlyStep, check_clip
from ._groups import Member, path_of
from ._host_gradients import HostGradients
from ._measuring import Clip
from ._pinned import SideStreams

if TYPE_CHECKING:
    from ._optimizer import Optimizer

_ALL: "weakref.WeakSet[GradientHooks]" = weakref.WeakSet()
#: The share of all gradients' elements that may wait on the GPU for the link.
_BACKLOG_SHARE = 1 / 16
_GO_ON = "Call step() to finish this step, or the optimizer's zero_grad() to give up the rest"
_at_end_of_backward = torch.autograd.Variable._execution_engine.queue_callback


def refuse_freed(where: str, params: Sequence[Array]) -> None:
    for hooks in _ALL:
        freed = hooks.host.held.keys() | {id(m.param) for m in getattr(hooks.step, "stepped", ())}
        if not freed.isdisjoint(map(id, params)):
            raise RuntimeError(
                f"{where}: {hooks.name} has already freed these gradients. To clip them, give the "
                "optimizer max_grad_norm"
            )


def _weakly(method: Callable[[Array], None]) -> Callable[[Array], None]:
    reference = weakref.WeakMethod(method)
    return lambda param: (live := reference()) and live(param)


def _remove_all(handles: dict[int, Any]) -> None:
    for handle in handles.values():
        handle.remove()


class GradientHooks:
    """An optimizer has one once it needs it. The hooks go when the optimizer does."""

    def __init__(self, optimizer: "Optimizer") -> None:
        self._optimizer: Any = weakref.ref(optimizer)
        self._side = SideStreams()
        self.host = HostGradients(self._side)
        self.in_backward = False
        self.clip: Clip = None
        #: The step that backward has begun.
        self.step: EarlyStep | None = None
        self.scaled = _scaler.ScaledPass()
        self._members: dict[int, Member] = {}
        self._handles: dict[int, Any] = {}
        self._awaits_end = False
        weakref.finalize(self, _remove_all, self._handles)
        _ALL.add(self)

    @property
    def name(self) -> str:
        return "step_in_backward" if self.in_backward or self.step else "offload='all'"

    @property
    def is_active(self) -> bool:
        return bool(self._handles or self.step or self.host.held)

    def refresh(self) -> None:
        """Hooks the parameters that need it now, and no others."""
        optimizer = self._optimizer()
        offloads = [group.get("offload") == "all" for group in optimizer.param_groups]
        members = {
            id(member.param): member
            for member in optimizer._members()
            if member.param.requires_grad and (self.in_backward or offloads[member.group])
        }
        if members.keys() != self._members.keys():
            for key in self._members.keys() - members.keys():
                self._handles.pop(key).remove()
            hook = _weakly(self._take)
            for key in members.keys() - self._members.keys():
                self._handles[key] = members[key].param.register_post_accumulate_grad_hook(hook)
            self._elements = sum(member.param.numel() for member in members.values())
            own = sum(_shards.local(member.param).numel() for member in members.values())
            self._side.backlog = int(_BACKLOG_SHARE * own)
            self.host.keep_only(set(members))
        self._members = members

    def check_ranks(self) -> None:
        if not torch.distributed.is_initialized() or torch.distributed.get_world_size() == 1:
            return
        optimizer = self._optimizer()
        where = f"{optimizer._rule}: {self.name}"
        for member in self._members.values():
            if not _shards.is_dtensor(member.param):
                raise RuntimeError(
                    f"{where} would take the gradient of params"
                    f"{path_of(optimizer.param_groups, member.position)} before DDP or FSDP1 has "
                    "averaged it. With several ranks it needs DTensors: use fully_shard"
                )
        if self.in_backward and optimizer._shard_group and _general_step.measures(optimizer):
            raise RuntimeError(f"{where} cannot take a norm over shard_group: use offload='all'")

    def _take(self, param: Array) -> None:
        """The hook, which runs when the gradient of `param` is complete."""
        optimizer = self._optimizer()
        with optimizer._lock:
            if param.grad is None:
                return self._refuse_if_shared(param)
            steps_now = self.in_backward and not optimizer._accumulating
            if not self._awaits_end:
                self._start_pass()
            if self.step is not None:
                self._refuse_second_gradient(optimizer, param, steps_now)
            elif steps_now:
                self._start_step(optimizer)
            if (member := self._members.get(id(param))) is None:
                return None
            if self.step is not None:
                return self._guarded(self._add, optimizer, member)
            offloads = optimizer.param_groups[member.group].get("offload") == "all"
            if offloads and _shards.local(param).is_cuda and not _sparse.is_sparse(param.grad):
                self.host.store(param)
            return None

    def _start_pass(self) -> None:
        if self.step is None and not self.host.held:
            self.check_ranks()
        _at_end_of_backward(self._end_pass)
        self._awaits_end = True

    def _end_pass(self) -> None:
        self._awaits_end = False
        # Reentrant checkpointing runs a backward pass of its own inside a node of the real one.
        if torch._C._current_autograd_node() is not None:
            return
        optimizer = self._optimizer()
        with optimizer._lock:
            if self.step is not None:
                self._guarded(self.step.follow, optimizer)
                self._guarded(self.step.flush, optimizer)
                self.step.backward_has_ended = True
            self._side.join()

    def _start_step(self, optimizer: "Optimizer") -> None:
        try:
            if self.scaled.take():
                raise RuntimeError(self.scaler_refusal)
            optimizer._require_ready()
            self.refresh()
            tensors = len(optimizer._members())
            self.step = EarlyStep(optimizer, self.clip, self._side, tensors, self._elements)
        except BaseException:
            self._awaits_end = False  # This pass ends here, without its callback.
            raise

    @property
    def scaler_refusal(self) -> str:
        return (
            f"{self._optimizer()._rule}: {self.name} frees gradients before a GradScaler can "
            "unscale and check them. Train in bfloat16, which needs no scaler"
        )

    def _add(self, optimizer: "Optimizer", member: Member) -> None:
        assert self.step is not None
        self.host.restore(member.param)
        self.step.add(optimizer, member)

    def _guarded(self, work: Callable[..., None], *arguments: Any) -> None:
        try:
            work(*arguments)
        except BaseException as error:
            self.explain(error)
            raise

    def explain(self, error: BaseException) -> None:
        """Has an error in the middle of a step say how far that got."""
        if self.step is not None:
            self._side.join()
            note = f"step_in_backward: {self.step.progress(self._optimizer())}. {_GO_ON}"
            if note not in getattr(error, "__notes__", ()) and _GO_ON not in str(error):
                error.add_note(note)

    def _refuse_second_gradient(
        self, optimizer: "Optimizer", param: Array, steps_now: bool
    ) -> None:
        step, position = self.step, self._members[id(param)].position
        assert step is not None
        if step.backward_has_ended or not steps_now:
            problem = (
                "a second backward pass came before step(). Put all but the last pass inside "
                "accumulating(). If another optimizer has replaced this one, remove() the handle "
                "that step_in_backward returned"
            )
        elif position in step.arrived:
            problem = (
                f"the gradient of params{path_of(optimizer.param_groups, position)} arrived twice. "
                "Either a second backward pass came before step(), or the parameter is shared "
                "between reentrant checkpoints, which then need use_reentrant=False"
            )
        else:
            return
        if step.backward_has_ended or any(m.param is param for m in step.stepped):
            param.grad = None  # It holds only what is refused.
        self._awaits_end = False
        raise RuntimeError(self._with_progress(f"step_in_backward: {problem}"))

    def _refuse_if_shared(self, param: Array) -> None:
        if any(id(param) in other._members for other in _ALL if other is not self):
            raise RuntimeError(
                f"{self.name}: another optimizer has already taken this parameter's gradient. "
                "Delete that optimizer, or remove its step_in_backward"
            )

    def _with_progress(self, problem: str) -> str:
        optimizer = self._optimizer()
        assert self.step is not None
        return f"{optimizer._rule}.{problem}. {self.step.progress(optimizer)}. {_GO_ON}"

    def require_no_step(self, what: str) -> None:
        if self.step is not None:
            raise RuntimeError(self._with_progress(f"{what}: backward has begun a step"))

    @torch.compiler.disable
    def finish_step(self, norm: Number | None) -> None:
        """What the optimizer's `step` does."""
        optimizer = self._optimizer()
        with optimizer._lock:
            if self.is_active and _scaler.handed_over(vars(optimizer))[1] is not None:
                raise RuntimeError(self.scaler_refusal)
            was_cut_short, self._awaits_end = self._awaits_end, False
            if self.step is None:
                return self._whole_step(optimizer, norm)
            if norm is not None:
                self.require_no_step("step(grad_norm=...)")
            step = self.step
            for member in reversed(optimizer._members()):
                has_grad = member.param.grad is not None or id(member.param) in self.host.held
                if has_grad and member.position not in step.arrived:
                    self._guarded(self._add, optimizer, member)
            self._guarded(step.follow, optimizer)
            self._guarded(step.flush, optimizer)
            progress = step.progress(optimizer) if was_cut_short else ""
            self._close(optimizer, is_complete=not was_cut_short)
            if was_cut_short:
                message = f"{optimizer._rule}.step: backward ended in an error. {progress}"
                warnings.warn(message, stacklevel=2)
            if changed := step.changed(optimizer):
                raise RuntimeError(
                    f"{optimizer._rule}.step: {', '.join(changed)} changed after backward began "
                    "this step, which was taken with the earlier value. With step_in_backward, set "
                    "hyperparameters after step() or before backward()"
                )

    def _whole_step(self, optimizer: "Optimizer", norm: Number | None) -> None:
        members = optimizer._members()
        measures = _general_step.measures(optimizer) and norm is None
        with self.host.as_gradients(members, measures) as squares:
            optimizer._step(None, norm, squares=squares)
        self._side.finish()
        self.refresh()

    def _close(self, optimizer: "Optimizer", is_complete: bool) -> None:
        assert self.step is not None
        self._side.finish()
        # No gradient may be left for the call that ends the step: one set by hand comes too late.
        for member in optimizer._members():
            member.param.grad = None
        self.step.finish(optimizer, is_complete)
        self.step = None
        self.refresh()

    def zero_grad(self) -> None:
        optimizer = self._optimizer()
        with optimizer._lock:
            self._side.join()
            self._awaits_end = False
            self.host.held.clear()
            if self.step is None or not self.step.stepped:
                self.step = None
                return self.refresh()
            progress = self.step.progress(optimizer)
            self._close(optimizer, is_complete=False)
            message = (
                f"{optimizer._rule}.zero_grad came before step(). {progress}. A backward pass that "
                "is meant for another optimizer belongs inside this one's accumulating()"
            )
            return warnings.warn(message, stacklevel=3)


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
        hooks.require_no_step("step_in_backward")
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
            optimizer.param_groups[0].setdefault(_measuring.HISTORY, [])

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
