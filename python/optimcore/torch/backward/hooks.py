"""Taking gradients as backward produces them: to step at once, or to move them to the host.

docs/memory.md describes both, with what they refuse.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import torch

from ..._types import Array
from ..distributed.dtensor import aligned, is_dtensor, local
from ..interop import fsdp2, grad_scaler, torch_internals
from ..optim.groups import Group, Member, measures, path_of
from ..optim.stepper import Call, Stepper
from ..pinned import SideStreams
from . import host_gradients
from .placeholder import Contents, contents_of, placeholder_for, refuse, restore
from .running_clip import Clip
from .step import EarlyStep

_IN_USE: "weakref.WeakSet[GradientHooks]" = weakref.WeakSet()
#: The share of all gradients' elements that may wait on the GPU for the link.
_BACKLOG_SHARE = 1 / 16
_GO_ON = "Call step() to finish this step, or the optimizer's zero_grad() to give up the rest"


class GroupWithOffload(dict[str, Any]):
    def __iter__(self) -> Iterator[str]:
        """A state dict does not carry `offload`, but torch's flattened distributed checkpoints look
        up every key that they find by iterating over a live group."""
        return (key for key in self.keys() if key != "offload")

    def __setitem__(self, key: str, value: Any) -> None:
        """accelerate puts FSDP2's parameters in, which need hooks before their first pass."""
        super().__setitem__(key, value)
        for hooks in list(_IN_USE) if key == "params" else ():
            hooks.refresh_if_it_has(self)


def _weakly(method: Callable[[Any], None]) -> Callable[[Any], None]:
    """A function that does not keep the method's object alive, and that compiled autograd does not
    trace. torch's way to say that costs 10 µs a call, so it is used only while tracing."""
    owner, function = weakref.ref(method.__self__), method.__func__  # type: ignore[attr-defined]
    untraced, is_tracing = torch.compiler.disable(function), torch.compiler.is_dynamo_compiling
    return lambda x: (live := owner()) and (untraced if is_tracing() else function)(live, x)


@dataclass(slots=True)
class _Hooked:
    member: Member
    handle: Any
    #: It stands for each of the parameter's stepped gradients, which have this `layout`.
    placeholder: Array = None
    layout: Any = None


def _unhook_all(hooked: dict[int, _Hooked]) -> None:
    for own in hooked.values():
        own.handle.remove()
        if contents_of(own.member.param.grad) is not None:
            own.member.param.grad = None


class GradientHooks:
    """The hooks and placeholders go when their optimizer does. It knows parameters by id."""

    def __init__(self, stepper: Stepper) -> None:
        self._stepper, self._side = stepper, SideStreams()
        self._host = host_gradients.HostGradients(self._side)
        #: False until `step_in_backward` or `offload="all"` is first asked for.
        self.is_used = self.in_backward = False
        self.clip: Clip = None
        #: The step that backward has begun.
        self.step: EarlyStep | None = None
        self.scaled = grad_scaler.ScaledPass()
        #: Those that a newer optimizer has taken over.
        self.given_up: set[int] = set()
        self._hooked: dict[int, _Hooked] = {}
        self._hook, self._spent = _weakly(self._take), _weakly(self._refuse_addition)
        self._last_stepped: list[tuple[Array, Array]] = []
        self._pass, self._elements = -1, 0  # autograd's number for the last pass, and ours in all.
        self._held: fsdp2.HeldGradients | None = None
        self._awaits_end = self._ranks_are_checked = self._accumulates = False

    @property
    def _where(self) -> str:
        name = "step_in_backward" if self.in_backward or self.step else "offload='all'"
        return f"{self._stepper.rule.name}: {name}"

    def use(self) -> None:
        if not self.is_used:
            self.is_used = True
            weakref.finalize(self, _unhook_all, self._hooked).atexit = False
            _IN_USE.add(self)
        self.refresh()

    def adopt(self, group: Group) -> None:
        if self.is_used or group.get("offload") == "all":
            self.use()

    def take_over(self, params: Iterable[Array]) -> None:
        """Has all other optimizers leave the gradients of these parameters alone from now on."""
        others = [hooks for hooks in _IN_USE if hooks is not self]
        ids = set(map(id, params)) if others else set()
        for hooks in (hooks for hooks in others if not ids.isdisjoint(hooks._hooked)):
            with hooks._stepper.lock:
                hooks.require_no_step("step(): another optimizer wants these parameters, but")
                hooks.given_up |= ids & hooks._hooked.keys()
                hooks.refresh()

    def refresh_if_it_has(self, group: Group) -> None:
        if self.step is None and any(own is group for own in self._stepper.groups):
            self.refresh()

    def refresh(self) -> list[Member]:
        """Hooks the parameters that need it now, and gives any other its own gradient back.
        Returns all of them."""
        wanted = [self.in_backward or own.get("offload") == "all" for own in self._stepper.groups]
        every = self._stepper.members() if self.is_used else []
        members = {id(m.param): m for m in every if wanted[m.group] and m.param.requires_grad}
        for key in self.given_up:
            members.pop(key, None)
        if members.keys() != self._hooked.keys():
            for key in self._hooked.keys() - members.keys():
                restore(self._hooked[key].member.param)
                self._hooked.pop(key).handle.remove()
            for key in members.keys() - self._hooked.keys():
                handle = members[key].param.register_post_accumulate_grad_hook(self._hook)
                self._hooked[key] = _Hooked(members[key], handle)
            self._elements = sum(member.param.numel() for member in members.values())
            own = sum(local(member.param).numel() for member in members.values())
            self._side.backlog = int(_BACKLOG_SHARE * own)
            self._host.keep_only(set(members))
        for key, member in members.items():  # Its position may have changed.
            self._hooked[key].member = member
        self._ranks_are_checked = False
        return every

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        before, self._accumulates = self._accumulates, True
        try:
            yield
        finally:
            self._accumulates = before

    def check_ranks(self) -> None:
        if not torch.distributed.is_initialized() or torch.distributed.get_world_size() == 1:
            return
        stepper = self._stepper
        for member in (x.member for x in self._hooked.values() if not is_dtensor(x.member.param)):
            raise RuntimeError(
                f"{self._where} would take the gradient of params"
                f"{path_of(stepper.groups, member.position)} before DDP or FSDP1 has averaged it. "
                "With several ranks it needs DTensors: use fully_shard"
            )
        if self.in_backward and stepper.ranks.shard_group and measures(stepper.groups):
            raise RuntimeError(
                f"{self._where} cannot take a norm over shard_group: use offload='all'"
            )
        self._held = self._held or fsdp2.HeldGradients()

    def require_no_scaler(self) -> None:
        if self._hooked or self.step:
            raise RuntimeError(
                f"{self._where} frees gradients before a GradScaler can unscale and check them. "
                "Train in bfloat16, which needs no scaler"
            )

    def _take(self, param: Array) -> None:
        """The hook, which runs when the gradient of `param` is complete."""
        with self._stepper.lock:
            if (grad := param.grad) is None:
                return
            steps_now = self.in_backward and not self._accumulates
            if self.step is None and steps_now:
                self._start_step()
            elif not self._ranks_are_checked:
                self.check_ranks()
                self._ranks_are_checked = True
            own, step = self._hooked.get(id(param)), self.step
            if own and step:
                is_late = step.backward_has_ended or own.member.position in step.arrived
                if is_late or not steps_now:
                    self._refuse_second_gradient(own.member, is_late)
            if torch_internals.backward_pass() != self._pass:
                self._follow_pass()
            if own is None:
                return
            if type(grad) is not torch.Tensor and is_dtensor(grad):
                fsdp2.wait_for_offloaded(grad)
                if self._held is not None:
                    self._held.release()
            if step is not None:
                self._add(step, own, grad)
            elif self._offloads(own.member):
                self._host.store(param)
            else:
                restore(param)

    def _offloads(self, member: Member) -> bool:
        offload = self._stepper.groups[member.group].get("offload")
        return offload == "all" and host_gradients.can_offload(member.param)

    def _follow_pass(self) -> None:
        """Asks to be told when this backward pass ends. Compiled autograd never tells, and a
        pipeline schedule runs hooks outside any pass: `step()` then does what is left."""
        self._pass = torch_internals.backward_pass()
        self._awaits_end = self._pass != -1 and not torch_internals.in_compiled_autograd()
        if self._awaits_end:
            torch_internals.at_end_of_backward(self._end_pass)

    def _end_pass(self) -> None:
        self._awaits_end, self._pass = False, -1
        if torch_internals.is_nested_backward():
            return
        with self._stepper.lock:
            if self.step is not None:
                self._awaits_end = True  # Until the last bucket is stepped.
                self._flush(self.step)
                self._awaits_end, self.step.backward_has_ended = False, True
            self._side.join()

    def _start_step(self) -> None:
        if self.scaled.take():
            self.require_no_scaler()
        self._stepper.require_ready()
        members = self.refresh()
        self.check_ranks()
        self._ranks_are_checked = True
        if any(hasattr(own.member.param, "grad_sample") for own in self._hooked.values()):
            raise RuntimeError(
                f"{self._where} would step by the raw gradients, before Opacus has clipped them "
                "and added its noise. Train without step_in_backward"
            )
        self.step = EarlyStep(self._stepper, members, self.clip, self._side, self._elements)

    def _add(self, step: EarlyStep, own: _Hooked, grad: Array) -> None:
        position, group, param, _ = own.member
        try:
            if type(part := grad) is not torch.Tensor:
                restore(param)
                part = local(grad := aligned(param.grad, param))
            if (layout := (grad.shape, grad.dtype, part.device)) != own.layout:
                contents = Contents(spent=partial(self._spent, position))
                own.placeholder, own.layout = placeholder_for(param, grad.dtype, contents), layout
            step.add(
                tuple.__new__(Member, (position, group, param, grad)), layout[2], own.placeholder
            )
        except BaseException as error:
            self.explain(error)
            raise

    def _flush(self, step: EarlyStep) -> None:
        try:
            step.follow()
            step.flush()
        except BaseException as error:
            self.explain(error)
            raise

    def explain(self, error: BaseException) -> None:
        """Has an error in the middle of a step say how far that got."""
        if self.step is not None:
            self._side.join()
            self.step.is_explained = True
            note = f"step_in_backward: {self.step.progress()}. {_GO_ON}"
            if note not in getattr(error, "__notes__", ()) and _GO_ON not in str(error):
                error.add_note(note)

    def _refuse_second_gradient(self, member: Member, is_late: bool) -> None:
        position, _, param, _ = member
        if (contents := contents_of(param.grad)) is not None:
            contents.pending.clear()
        elif is_late:
            param.grad = None  # It holds only what is refused.
        self._refuse_addition(position)

    def _refuse_addition(self, position: int) -> None:
        if self.step is None:
            refuse()
        elif self.step.backward_has_ended or self._accumulates:
            self._fail(
                "step_in_backward: a second backward pass came before step(). Put all but the last "
                "pass, and any that is meant for another optimizer, inside accumulating()"
            )
        self._fail(
            f"step_in_backward: the gradient of params{path_of(self._stepper.groups, position)} "
            "arrived twice. Either a second backward pass came before step(), which belongs inside "
            "accumulating(), or the parameter is shared between reentrant checkpoints, which then "
            "need use_reentrant=False"
        )

    def _fail(self, problem: str) -> NoReturn:
        assert self.step is not None
        self.step.is_explained = True
        raise RuntimeError(f"{self._stepper.rule.name}.{problem}. {self.step.progress()}. {_GO_ON}")

    def require_no_step(self, what: str) -> None:
        if self.step is not None:
            self._fail(f"{what} backward has begun a step")

    def finish_step(self, call: Call) -> None:
        """What the optimizer's `step` does."""
        stepper = self._stepper
        with stepper.lock:
            if call.skip_if is not None:
                self.require_no_scaler()
            if (step := self.step) is None:
                return self._whole_step(call)
            if call.grad_norm is not None:
                self.require_no_step("step(grad_norm=...):")
            for member in reversed(step.members):
                if member.position not in step.arrived and member.param.grad is not None:
                    own = self._hooked.get(id(member.param)) or _Hooked(member, None)
                    self._add(step, own, member.param.grad)
            self._flush(step)
            if touched := self._close(step, is_complete=not self._awaits_end):
                raise RuntimeError(
                    f"{stepper.rule.name}.step: the gradient of params"
                    f"{path_of(stepper.groups, touched[0])} was replaced or cleared after backward "
                    f"had stepped by it. {step.progress()}. Under step_in_backward, change a "
                    "gradient in a hook from its parameter's register_hook, and put a pass that is "
                    "not to step inside accumulating()"
                )
            if changed := step.changed():
                raise RuntimeError(
                    f"{stepper.rule.name}.step: {', '.join(changed)} changed after backward began "
                    "this step, which was taken with the earlier value. With step_in_backward, set "
                    "hyperparameters after step() or before backward()"
                )

    def _whole_step(self, call: Call) -> None:
        members = self._stepper.members()
        for member in (m for m in members if m.param.grad is not None and not self._offloads(m)):
            restore(member.param)
        needs_norm = measures(self._stepper.groups) and call.grad_norm is None
        items = self._stepper.items()
        squares = self._host.for_step(items, needs_norm or self._stepper.track_norms)
        self._stepper.step(call._replace(squares=squares), items)
        self._side.finish()
        self.refresh()

    def _close(self, step: EarlyStep, is_complete: bool) -> list[int]:
        """Ends the step that backward began, and clears all gradients. Gives the positions of the
        parameters whose placeholders were no longer as we had left them."""
        self._side.finish()
        touched = []
        for position, (param, placeholder) in step.arrived.items():
            if param.grad is not placeholder or local(placeholder).contents.was_zeroed:
                touched.append(position)
                if own := self._hooked.get(id(param)):
                    own.layout = None
        for member in step.members:
            member.param.grad = None
        if step.stepped:
            step.finish(is_complete)
        self._last_stepped = list(step.arrived.values())
        self.step, self._awaits_end = None, False
        if not self.in_backward:  # Otherwise the next step will.
            self.refresh()
        return touched

    def zero_grad(self, set_to_none: bool) -> None:
        """Comes before torch's own."""
        with self._stepper.lock:
            self._side.join()
            self.refresh() if (step := self.step) is None else self._close(step, is_complete=False)
            for param, stepped in () if set_to_none else self._last_stepped:
                if param.grad is None and id(param) in self._hooked:
                    param.grad = placeholder_for(param, stepped.dtype, Contents())
            self._last_stepped = []
            if step is not None and step.stepped and not step.is_explained:
                raise RuntimeError(
                    f"{self._stepper.rule.name}.zero_grad came before step(), but cannot take back "
                    f"what step_in_backward has done. {step.progress()}. The rest of that step is "
                    "given up, and training can go on. A backward pass that is meant for another "
                    "optimizer belongs inside this one's accumulating()"
                )
