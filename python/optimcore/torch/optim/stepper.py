"""Driving the engine for one optimizer: its state, its devices and its ranks.

Most steps are one call of the engine. That hands a step back if Python must prepare it first.
"""

import threading
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch

from ... import _core
from ..._interrupts import deferred_interrupts
from ..._types import Array
from ...optim.base import Norms, StepInfo
from ...state.slots import as_slots
from ..clipping import added_up, squares_of
from ..dense import as_real, is_sparse
from ..distributed.communicator import Communicator
from ..distributed.dtensor import is_dtensor, local
from ..distributed.ranks import Ranks
from ..interop.torch_internals import without_torch_function
from . import group_state, sparse
from .groups import Group, Member, measures, members_of, path_of
from .rule import Rule
from .state import State, StateSpec
from .unstarted import UnstartedAverages


class Call(NamedTuple):
    """The engine's arguments beside the parameters. csrc/optim/engine.h explains the last ones."""

    communicator: Communicator | None = None
    grad_scale: Any = None
    grad_norm: Any = None
    skip_if: Any = None
    squares: Any = None
    is_early: bool = False
    mode: int | None = None
    #: The number of all parameters, if their norms are wanted.
    tracked: int = 0


def _to(value: Any, device: Any) -> Any:
    return value.to(device) if torch.is_tensor(value) and value.is_cuda else value


class Stepper:
    """It reads the optimizer's `param_groups` and `state` afresh, as other code replaces them."""

    def __init__(self, optimizer: torch.optim.Optimizer, rule: Rule, ranks: Ranks) -> None:
        self._optimizer: Any = weakref.ref(optimizer)  # Hooks must not keep it alive.
        self.is_of_our_class = type(optimizer).__module__.startswith("optimcore.")
        self.rule, self.ranks, self.lock = rule, ranks, threading.RLock()
        # An engine keeps the plan of its last step, so each device and each bucket has its own.
        helpers = rule.name_for, path_of, as_real, ranks.placement_for_core
        make = partial(_core.TorchOptimizer, rule.key, *helpers)
        self._engines: dict[Any, _core.TorchOptimizer] = defaultdict(make)
        self.engine = self._engines[None]
        self.unstarted = UnstartedAverages()
        self.last_step: StepInfo | None = None
        self.last_norms: Norms | None = None
        self._norms: list[Any] = []  # From this step's calls so far, each of some parameters.
        self.track_norms = self.holds_averages = self.is_half_loaded = self.was_captured = False

    @property
    def groups(self) -> list[Group]:
        groups: list[Group] = self._optimizer().param_groups
        return groups

    @property
    def state(self) -> dict[Any, State]:
        state: dict[Any, State] = self._optimizer().state
        return state

    def members(self) -> list[Member]:
        return members_of(self.groups)

    def items(self) -> list[Member]:
        return [Member(i, g, param, param.grad) for i, g, param, _ in self.members()]

    @property
    def tracked(self) -> int:
        return sum(len(group["params"]) for group in self.groups) if self.track_norms else 0

    def check(self, groups: list[Group]) -> None:
        if any(group["differentiable"] for group in groups):
            raise ValueError(f"{self.rule.name}: differentiable=True is not supported")
        self.engine.check(groups)

    def require_ready(self) -> None:
        if self.holds_averages:
            raise RuntimeError(f"{self.rule.name}: cannot step inside swap_ema()")
        self.require_whole_state()
        if self.rule.before_step is not None:
            self.rule.before_step(self.groups)

    def require_whole_state(self) -> None:
        if self.is_half_loaded:
            raise RuntimeError(f"{self.rule.name}: load_state_dict failed midway, so load again")

    def require_model_weights(self, what: str) -> None:
        params = [member.param for member in self.members()]
        self.ranks.originals.require(f"{self.rule.name}.{what}", params)

    def spec(self, member: Member, groups: list[Group], caller: str = "") -> StateSpec:
        position, group, param, _ = member
        real = as_real(param)
        slots = self.engine.slots(groups[group], local(real), position, real.numel())
        # Finding a name takes time for each group, which only named parameters are worth.
        path = path_of(groups, position) if "param_names" in groups[group] else f"[{position}]"
        declared = partial(self.rule.schema.declared_slots, groups[group])
        where = f"{self.rule.name}{caller}: params{path}"
        return StateSpec(real, as_slots(slots), where, param.is_complex(), declared)

    @contextmanager
    def _fitted(self, members: Iterable[Member], groups: list[Group]) -> Iterator[None]:
        """Gives these parameters the state that they need now, and takes it back on an error."""
        replaced: list[tuple[Array, State | None]] = []
        state = self.state
        with deferred_interrupts(), torch.no_grad():
            try:
                for member in members:
                    old = state.get(member.param)
                    if (new := self.spec(member, groups).fitted(old or {})) is not old:
                        replaced.append((member.param, old))
                        state[member.param] = new
                yield
            except Exception:  # Any other may come after the weights have moved.
                for param, old in replaced:
                    state.pop(param) if old is None else state.update({param: old})
                raise

    def make_state(self, members: Sequence[Member]) -> None:
        """Outside a step, gives these parameters the state that one would."""
        with self.lock, torch.inference_mode(False):
            lacking = [m.param for m in members if "ema" not in self.state.get(m.param, ())]
            with self._fitted(members, self.groups):
                for param in (param for param in lacking if "ema" in self.state[param]):
                    self.unstarted.add(param, self.state[param]["ema"])

    def forget_state(self) -> None:
        """Has the next step look at all state again."""
        self._engines.clear()
        self.engine = self._engines[None]

    def step(self, call: Call, items: list[Member] | None = None) -> None:
        """A whole step, with all other ranks. `items` replace the parameters' own gradients."""
        if call.grad_norm is not None and is_dtensor(call.grad_norm):
            call = call._replace(grad_norm=call.grad_norm.full_tensor())
        with self.lock:
            groups, self._norms = self.groups, []
            if self.track_norms:
                call = call._replace(tracked=self.tracked)
            try:
                joined = self._join(groups, call) if self.ranks.matter else call
                self.require_ready()
                if self.ranks.device is None or not self._attempt(None, groups, items, joined):
                    self.ranks.follow(groups)
                    self._step_slowly(groups, items, self._join(groups, call))
            except Exception:
                self.ranks.agreement.withdraw()
                raise
            if self.ranks.matter:
                self.ranks.agreement.finish()

    def _join(self, groups: list[Group], call: Call) -> Call:
        needs_norm = measures(groups) and call.grad_norm is None
        ranks, skip_if = self.ranks.start(groups, needs_norm, self.track_norms, call.skip_if)
        return call._replace(communicator=ranks, skip_if=skip_if)

    def _step_slowly(self, groups: list[Group], items: list[Member] | None, call: Call) -> None:
        items = items or self.items()
        grads = [item.grad for item in items]
        if (aligned := self.ranks.aligned(grads)) is not grads:
            items = [item._replace(grad=grad) for item, grad in zip(items, aligned, strict=True)]
            if self.ranks.device is not None and self._attempt(None, groups, items, call):
                return
        self._prepare_and_run(None, groups, items, call)

    def run(self, lane: Any, groups: list[Group], items: list[Member], call: Call) -> None:
        """Takes only these, without a vote. Calls that repeat should have the same `lane`."""
        if not self._attempt(lane, groups, items, call):
            self._prepare_and_run(lane, groups, items, call)

    def _attempt(
        self, lane: Any, groups: list[Group], items: list[Member] | None, call: Call
    ) -> bool:
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            self.was_captured = True
        if self.unstarted and call.mode is None:
            self.unstarted.start(groups, self.state, items or self.items())
        step = self._engines[lane].step
        if self.rule.calls_python:
            step = deferred_interrupts()(step)
        if not self.ranks.has_only_dtensors:
            return self._keep(step(groups, self.state, items, None, *call), call)
        with without_torch_function():  # A DTensor has none, and looking doubles `.grad`'s cost.
            return self._keep(step(groups, self.state, items, None, *call), call)

    def _keep(self, answer: Any, call: Call) -> bool:
        if answer is None:
            return False
        if call.tracked:
            self._norms.append(answer[2:])
        if not call.is_early and call.mode is None:
            norms, self._norms = self._norms[::-1], []
            self.last_step = tuple.__new__(StepInfo, answer[:2])
            self.last_norms = Norms(*map(added_up, zip(*norms, strict=True))) if norms else None
        return True

    def _prepare_and_run(
        self, lane: Any, groups: list[Group], items: list[Member], call: Call
    ) -> None:
        stepped = [item for item in items if item.grad is not None]
        if call.mode is None:
            self.unstarted.start(groups, self.state, stepped)
        with self._fitted(stepped, groups):
            sparse_ones = (item for item in stepped if is_sparse(item.grad))
            stand_ins = {item.position: self._stand_in(item, groups) for item in sparse_ones}
            items = [stand_ins[x.position].item if x.position in stand_ins else x for x in items]
            state = self.state | {own.item.param: own.state for own in stand_ins.values()}
            devices = defaultdict(list)
            for item in (item for item in items if item.grad is not None):
                devices[local(item.param).device].append(item)
            first = next(iter(devices), None) or self._idle_device()
            group_state.fit(self.rule, groups, first)
            groups = list(groups)
            for g in {own.item.group for own in stand_ins.values()}:
                assert self.rule.for_sparse is not None
                groups[g] = groups[g] | self.rule.for_sparse(groups[g])

            def run(device: Any, some: list[Member], call: Call) -> Any:
                own = [group | {"lr": _to(group["lr"], device)} for group in groups]
                for group in own if device != first else ():  # Only one device counts the step.
                    group.update(group_state.copied(self.rule, group, device))
                anchor, moved = torch.empty(0, device=device), (_to(x, device) for x in call)
                engine = self._engines[lane if device == first else (lane, device)]
                return engine.step(own, state, some, anchor, *moved)

            if call.communicator is not None and self.ranks.device is None:
                call.communicator.begin(bytes(item.grad is not None for item in items))
            if len(devices) > 1:
                answer = self._run_on_devices(run, devices, items, call)
            else:
                answer = run(first, items, call)
            for stand_in in stand_ins.values():
                stand_in.write_back()
            self._keep(answer, call)

    def _idle_device(self) -> Any:
        devices = (local(param).device for group in self.groups for param in group["params"])
        return next((own for own in devices if own.type != "meta"), torch.device("cpu"))

    def _stand_in(self, item: Member, groups: list[Group]) -> sparse.StandIn:
        if self.rule.for_sparse is None:
            raise TypeError(
                f"{self.rule.name}: grads{path_of(groups, item.position)} is sparse, which only "
                "SGD and Adagrad take. Use one of those, or sparse=False in the layer"
            )
        return sparse.stand_in(item, self.state[item.param], groups[item.group], self.track_norms)

    def _run_on_devices(
        self, run: Any, devices: dict[Any, list[Member]], items: list[Member], call: Call
    ) -> Any:
        if self.rule.schema.needs_all_tensors:
            listed = " and ".join(map(str, devices))
            raise ValueError(f"{self.rule.name} needs all parameters on one device, got {listed}")
        if measures(self.groups) and call.grad_norm is None and call.mode is None:
            squares = squares_of([item.grad for item in items])
            if call.communicator is not None:
                call.communicator.all_reduce(squares, spans_model=True)
            scale = 1 if call.grad_scale is None else _to(call.grad_scale, squares.device)
            call = call._replace(grad_norm=squares.sum().sqrt() / scale)
        calls = {}
        for device, own in devices.items():
            ranks = call.communicator and self.ranks.for_some((x.position for x in own), True)
            calls[device] = call._replace(communicator=ranks, squares=None)
        # The first device counts the step in the groups, so it goes after all that read those.
        order = list(reversed(devices))
        for device in order[1:] if call.mode is None else ():
            # This checks all, and changes nothing.
            run(device, devices[device], calls[device]._replace(skip_if=1.0))
        *others, answer = (run(device, devices[device], calls[device]) for device in order)
        self._norms += [own[2:] for own in others if call.tracked]
        return answer
