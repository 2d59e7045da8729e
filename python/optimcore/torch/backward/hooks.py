"""Taking gradients as backward produces them: to step at once, or to move them to the host.

docs/memory.md describes both, with what they refuse.
"""

import sys
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from ..._types import Array, Number
from .. import _general_step, _shards
from .._groups import Member, path_of
from .._pinned import SideStreams
from ..interop import grad_scaler
from . import host_gradients
from .placeholder import Contents, contents_of, placeholder_for, refuse, restore
from .running_clip import Clip
from .step import EarlyStep

if TYPE_CHECKING:
    from .._optimizer import Optimizer

_ALL: "weakref.WeakSet[GradientHooks]" = weakref.WeakSet()
#: The share of all gradients' elements that may wait on the GPU for the link.
_BACKLOG_SHARE = 1 / 16
_GO_ON = "Call step() to finish this step, or the optimizer's zero_grad() to give up the rest"
_at_end_of_backward = torch.autograd.Variable._execution_engine.queue_callback


def take_over(params: Iterable[Array], own: "GradientHooks | None") -> None:
    """Has all other optimizers leave the gradients of these parameters alone from now on."""
    others = [hooks for hooks in _ALL if hooks is not own]
    ids = set(map(id, params)) if others else set()
    for hooks in others:
        hooks.give_up(ids)


def _weakly(method: Callable[..., None]) -> Callable[..., None]:
    reference = weakref.WeakMethod(method)
    return lambda *arguments: (live := reference()) and live(*arguments)


def _unhook_all(hooked: dict[int, tuple[Array, Any]]) -> None:
    for param, handle in hooked.values():
        handle.remove()
        if contents_of(param.grad) is not None:
            param.grad = None


class GradientHooks:
    """An optimizer has one once it needs it. The hooks and placeholders go when that does.

    Parameters are known by their ids.
    """

    def __init__(self, optimizer: "Optimizer") -> None:
        self._optimizer: Any = weakref.ref(optimizer)
        self._side = SideStreams()
        self._host = host_gradients.HostGradients(self._side)
        self.in_backward = False
        self.clip: Clip = None
        #: The step that backward has begun.
        self.step: EarlyStep | None = None
        self.scaled = grad_scaler.ScaledPass()
        #: Those that a newer optimizer has taken over.
        self.given_up: set[int] = set()
        self._members: dict[int, Member] = {}
        self._hooked: dict[int, tuple[Array, Any]] = {}  # With their hooks' handles.
        self._placeholders: dict[int, tuple[Any, Array]] = {}  # For stepped gradients, by layout.
        self._last_stepped: list[tuple[Array, Array]] = []
        self._pass = -1  # autograd's number for the backward pass that was seen last.
        self._awaits_end = self._ranks_are_checked = False
        weakref.finalize(self, _unhook_all, self._hooked).atexit = False
        _ALL.add(self)

    @property
    def name(self) -> str:
        return "step_in_backward" if self.in_backward or self.step else "offload='all'"

    @property
    def is_active(self) -> bool:
        return bool(self._hooked or self.step)

    def refresh(self) -> None:
        """Hooks the parameters that need it now. Any other gets its own gradient back."""
        optimizer = self._optimizer()
        offloads = [group.get("offload") == "all" for group in optimizer.param_groups]
        members = {
            id(member.param): member
            for member in optimizer._members()
            if member.param.requires_grad and (self.in_backward or offloads[member.group])
        }
        for key in self.given_up:
            members.pop(key, None)
        if members.keys() != self._members.keys():
            for key in self._members.keys() - members.keys():
                restore(self._hooked[key][0])
                self._hooked.pop(key)[1].remove()
                self._placeholders.pop(key, None)
                del self._members[key]
            # Compiled autograd would otherwise try to trace it.
            hook = torch.compiler.disable(_weakly(self._take))
            for key in members.keys() - self._members.keys():
                param = members[key].param
                self._hooked[key] = param, param.register_post_accumulate_grad_hook(hook)
            self._elements = sum(member.param.numel() for member in members.values())
            own = sum(_shards.local(member.param).numel() for member in members.values())
            self._side.backlog = int(_BACKLOG_SHARE * own)
            self._host.keep_only(set(members))
        self._members, self._ranks_are_checked = members, False

    def give_up(self, ids: set[int]) -> None:
        optimizer = self._optimizer()
        if optimizer is None or ids.isdisjoint(self._members):
            return
        with optimizer._lock:
            self.require_no_step("step(): another optimizer wants these parameters, but")
            self.given_up |= ids & self._members.keys()
            self.refresh()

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
                return
            steps_now = self.in_backward and not optimizer._accumulating
            if self.step is not None:
                self._refuse_second_gradient(param, steps_now)
            if not self._ranks_are_checked:
                self.check_ranks()
                self._ranks_are_checked = True
            if self.step is None and steps_now:
                self._start_step(optimizer)
            self._follow_pass()
            if (member := self._members.get(id(param))) is None:
                return
            if self.step is not None:
                self._guarded(self._add, optimizer, member)
            elif self._offloads(optimizer, member):
                self._host.store(param)
            else:
                restore(param)

    @staticmethod
    def _offloads(optimizer: "Optimizer", member: Member) -> bool:
        offload = optimizer.param_groups[member.group].get("offload")
        return offload == "all" and host_gradients.can_offload(member.param)

    def _follow_pass(self) -> None:
        """Asks to be told when this backward pass ends. Compiled autograd never tells, and a
        pipeline schedule runs hooks outside any pass: `step()` then does what is left."""
        now = torch._C._current_graph_task_id()
        if now != self._pass:
            self._pass = now
            self._awaits_end = now != -1 and not _in_compiled_autograd()
            if self._awaits_end:
                _at_end_of_backward(self._end_pass)

    def _end_pass(self) -> None:
        self._awaits_end, self._pass = False, -1
        # Reentrant checkpointing runs a backward pass of its own inside a node of the real one.
        if torch._C._current_autograd_node() is not None:
            return
        optimizer = self._optimizer()
        with optimizer._lock:
            if self.step is not None:
                self._awaits_end = True  # Until the last bucket is stepped.
                self._guarded(self.step.follow, optimizer)
                self._guarded(self.step.flush, optimizer)
                self._awaits_end, self.step.backward_has_ended = False, True
            self._side.join()

    def _start_step(self, optimizer: "Optimizer") -> None:
        if self.scaled.take():
            raise RuntimeError(self.scaler_refusal)
        optimizer._require_ready()
        self.refresh()
        if any(hasattr(member.param, "grad_sample") for member in self._members.values()):
            raise RuntimeError(
                f"{optimizer._rule}: step_in_backward would step by the raw gradients, before "
                "Opacus has clipped them and added its noise. Train without step_in_backward"
            )
        tensors = len(optimizer._members())
        self.step = EarlyStep(optimizer, self.clip, self._side, tensors, self._elements)

    @property
    def scaler_refusal(self) -> str:
        return (
            f"{self._optimizer()._rule}: {self.name} frees gradients before a GradScaler can "
            "unscale and check them. Train in bfloat16, which needs no scaler"
        )

    def _add(self, optimizer: "Optimizer", member: Member) -> None:
        assert self.step is not None
        param = member.param
        restore(param)
        layout = param.shape, param.grad.dtype, param.device
        made_for, placeholder = self._placeholders.get(id(param), (None, None))
        if made_for != layout:
            contents = Contents(spent=partial(_weakly(self._refuse_addition), member.position))
            placeholder = placeholder_for(param, layout[1], contents)
            self._placeholders[id(param)] = layout, placeholder
        self.step.add(optimizer, member, placeholder)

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
            self.step.is_explained = True
            note = f"step_in_backward: {self.step.progress(self._optimizer())}. {_GO_ON}"
            if note not in getattr(error, "__notes__", ()) and _GO_ON not in str(error):
                error.add_note(note)

    def _refuse_second_gradient(self, param: Array, steps_now: bool) -> None:
        step, position = self.step, self._members[id(param)].position
        assert step is not None
        if steps_now and not step.backward_has_ended and position not in step.arrived:
            return
        if (contents := contents_of(param.grad)) is not None:
            contents.added.clear()
        elif step.backward_has_ended or position in step.arrived:
            param.grad = None  # It holds only what is refused.
        self._refuse_addition(position)

    def _refuse_addition(self, position: int) -> None:
        optimizer = self._optimizer()
        if self.step is None:
            refuse()
        elif self.step.backward_has_ended or optimizer._accumulating:
            self._fail(
                "step_in_backward: a second backward pass came before step(). Put all but the last "
                "pass, and any that is meant for another optimizer, inside accumulating()"
            )
        self._fail(
            f"step_in_backward: the gradient of params{path_of(optimizer.param_groups, position)} "
            "arrived twice. Either a second backward pass came before step(), which belongs inside "
            "accumulating(), or the parameter is shared between reentrant checkpoints, which then "
            "need use_reentrant=False"
        )

    def _fail(self, problem: str) -> NoReturn:
        optimizer = self._optimizer()
        assert self.step is not None
        self.step.is_explained = True
        raise RuntimeError(
            f"{optimizer._rule}.{problem}. {self.step.progress(optimizer)}. {_GO_ON}"
        )

    def require_no_step(self, what: str) -> None:
        if self.step is not None:
            self._fail(f"{what} backward has begun a step")

    @torch.compiler.disable
    def finish_step(self, norm: Number | None) -> None:
        """What the optimizer's `step` does."""
        optimizer = self._optimizer()
        with optimizer._lock:
            if self.is_active and grad_scaler.handed_over(vars(optimizer))[1] is not None:
                raise RuntimeError(self.scaler_refusal)
            if self.step is None:
                return self._whole_step(optimizer, norm)
            if norm is not None:
                self.require_no_step("step(grad_norm=...):")
            step, touched = self.step, self._touched(self.step)
            for member in reversed(optimizer._members()):
                if member.position not in step.arrived and member.param.grad is not None:
                    self._guarded(self._add, optimizer, member)
            self._guarded(step.follow, optimizer)
            self._guarded(step.flush, optimizer)
            self._close(optimizer, is_complete=not self._awaits_end)
            if touched:
                raise RuntimeError(
                    f"{optimizer._rule}.step: the gradient of params"
                    f"{path_of(optimizer.param_groups, touched[0])} was replaced or cleared after "
                    f"backward had stepped by it. {step.progress(optimizer)}. Under "
                    "step_in_backward, change a gradient in a hook from its parameter's "
                    "register_hook, and put a pass that is not to step inside accumulating()"
                )
            if changed := step.changed(optimizer):
                raise RuntimeError(
                    f"{optimizer._rule}.step: {', '.join(changed)} changed after backward began "
                    "this step, which was taken with the earlier value. With step_in_backward, set "
                    "hyperparameters after step() or before backward()"
                )

    def _touched(self, step: EarlyStep) -> list[int]:
        """The positions of the parameters whose placeholders are no longer as we left them."""
        return [
            position
            for position, (param, placeholder) in step.arrived.items()
            if param.grad is not placeholder or _shards.local(placeholder).contents.was_zeroed
        ]

    def _whole_step(self, optimizer: "Optimizer", norm: Number | None) -> None:
        members = optimizer._members()
        for member in members:
            if member.param.grad is not None and not self._offloads(optimizer, member):
                restore(member.param)
        measures = _general_step.measures(optimizer) and norm is None
        with self._host.as_gradients([member.param for member in members], measures) as squares:
            optimizer._step(None, norm, squares=squares)
        self._side.finish()
        self.refresh()

    def _close(self, optimizer: "Optimizer", is_complete: bool) -> None:
        """Ends the step that backward began, and clears all gradients."""
        step = self.step
        assert step is not None
        self._side.finish()
        for position in self._touched(step):
            self._placeholders.pop(id(step.arrived[position][0]), None)
        for member in optimizer._members():
            member.param.grad = None
        if step.stepped:
            step.finish(optimizer, is_complete)
        self._last_stepped = list(step.arrived.values())
        self.step, self._awaits_end = None, False
        self.refresh()

    def zero_grad(self, set_to_none: bool) -> None:
        """Comes before torch's own."""
        optimizer = self._optimizer()
        with optimizer._lock:
            self._side.join()
            step = self.step
            self.refresh() if step is None else self._close(optimizer, is_complete=False)
            for param, stepped in () if set_to_none else self._last_stepped:
                if param.grad is None and id(param) in self._members:
                    param.grad = placeholder_for(param, stepped.dtype, Contents())
            self._last_stepped = []
            if step is not None and step.stepped and not step.is_explained:
                raise RuntimeError(
                    f"{optimizer._rule}.zero_grad came before step(), but cannot take back what "
                    f"step_in_backward has done. {step.progress(optimizer)}. The rest of that step "
                    "is given up, and training can go on. A backward pass that is meant for "
                    "another optimizer belongs inside this one's accumulating()"
                )


def _in_compiled_autograd() -> bool:
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    return bool(getattr(module, "in_compiled_autograd_region", False))
