"""What all the torch optimizers share."""

import functools
import threading
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, NamedTuple

import torch
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from .. import _core
from .._interrupts import deferred_interrupts
from .._optimizer import StepInfo
from .._options import DEFAULTS, SHARED, Options, gather, spell_out
from .._slots import as_slots
from .._types import Array
from . import _checkpoint, _shards
from ._state import State, StateSpec


class TorchOptions(Options, total=False):
    foreach: bool | None
    fused: bool | None
    capturable: bool
    differentiable: bool


_DEFAULTS = DEFAULTS | {
    "foreach": None,
    "fused": None,
    "capturable": False,
    "differentiable": False,
}


class Member(NamedTuple):
    """A parameter, with its own position among all and its group's."""

    position: int
    group: int
    param: Array


class Optimizer(torch.optim.Optimizer):
    _rule: ClassVar[str]
    #: A function that names a group's rule, where that depends on the group.
    _rule_of: ClassVar[Any] = None
    #: What torch has in every group of this optimizer.
    _constants: ClassVar[dict[str, Any]] = {}
    state: dict[Any, Any]
    param_groups: list[dict[str, Any]]
    # GradScaler then hands over `grad_scale` and `found_inf`, and does not wait for the GPU.
    _step_supports_amp_scaling = True

    def __init_subclass__(cls) -> None:
        spell_out(cls, _DEFAULTS)
        if "step" in vars(cls) and "_step_supports_amp_scaling" not in vars(cls):
            cls._step_supports_amp_scaling = False  # Its own code may expect unscaled gradients.

    def _start(self, arguments: Mapping[str, Any]) -> None:
        """Sets the optimizer up from the arguments of its constructor."""
        defaults = gather(self._rule, arguments, _DEFAULTS) | self._constants
        self._make_private(chosen=arguments["options"])
        torch.optim.Optimizer.__init__(self, defaults.pop("params"), defaults)

    def _make_private(self, chosen: Iterable[str]) -> None:
        self._lock = threading.RLock()
        self._engine = _core.TorchOptimizer(self._rule, type(self)._rule_of)
        # For parameters that span devices, as one engine serves one device.
        self._device_engines: dict[Any, _core.TorchOptimizer] = {}
        # The options that the user has set, which no checkpoint should replace unnoticed.
        self._chosen = set(chosen)
        self._param_ids = {id(p) for g in vars(self).get("param_groups", ()) for p in g["params"]}
        self._swapped = self._captured = self._half_loaded = False
        #: The last step's `grad_norm` and `skipped`.
        self.last_step: StepInfo | None = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_lock" not in vars(self):
            self._make_private(k for k, v in DEFAULTS.items() if self.defaults.get(k, v) != v)

    def __getattr__(self, name: str) -> Any:
        if name in SHARED and self.__dict__.get("param_groups"):
            return self.param_groups[0][name]
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in SHARED or not self.__dict__.get("param_groups"):
            return object.__setattr__(self, name, value)
        self._check([group | {name: value} for group in self.param_groups])
        for values in (self.defaults, *self.param_groups):
            values[name] = value
        self._chosen.add(name)

    def _check(self, groups: list[dict[str, Any]]) -> None:
        if any(group["differentiable"] for group in groups):
            raise ValueError(f"{self._rule}: differentiable=True is not supported")
        self._engine.check(groups)

    def _members(self) -> list[Member]:
        pairs = ((g, p) for g, group in enumerate(self.param_groups) for p in group["params"])
        return [Member(i, g, param) for i, (g, param) in enumerate(pairs)]

    def _spec(self, member: Member, groups: list[dict[str, Any]], caller: str = "") -> StateSpec:
        position, group, param = member
        slots = as_slots(self._engine.slots(groups[group], _shards.local(param), position))
        return StateSpec(param, slots, f"{self._rule}{caller}: params[{position}]")

    def _completed(self, group: dict[str, Any], earlier: list[dict[str, Any]]) -> dict[str, Any]:
        """Has torch check a new group against the `earlier` ones, and fill in its defaults."""
        live, self.param_groups = self.param_groups, list(earlier)
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*duplicate parameters")
                super().add_param_group(group)
            return self.param_groups[-1]
        finally:
            self.param_groups = live

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        given = list(param_group) if isinstance(param_group, dict) else []
        with self._lock:
            # torch looks through all earlier parameters for a repeat, so it is shown them only if
            # there may be one. Adding many groups would otherwise take quadratic time.
            group = self._completed(
                param_group, [g | {"params": []} for g in self.param_groups[:1]]
            )
            if not self._param_ids.isdisjoint(map(id, group["params"])):
                self._completed(group, self.param_groups)
            self._check_new(group)
            self.param_groups.append(group)
            self._param_ids.update(map(id, group["params"]))
            self._chosen.update(given)

    def _check_new(self, group: dict[str, Any]) -> None:
        if torch.is_tensor(group["lr"]) and group["lr"].ndim > 0 and group["lr"].numel() == 1:
            group["lr"] = group["lr"].view(())
        # With the first, which is enough to compare what all groups share.
        self._check([*self.param_groups[:1], group])
        for param in group["params"]:
            if param.is_complex():
                raise TypeError(f"{self._rule}: complex parameters are not supported")
        firsts = sorted({id(p): i for i, p in reversed(list(enumerate(group["params"])))}.values())
        if len(firsts) < len(group["params"]):
            message = f"{self._rule}: duplicate parameters are stepped and counted once"
            warnings.warn(message, stacklevel=3)
            for key in group.keys() & {"params", "param_names"}:
                group[key] = [group[key][i] for i in firsts]

    @staticmethod
    def profile_hook_step(func: Callable[..., Any]) -> Callable[..., Any]:
        """torch's wrapper around `step` costs more than a small step, so it runs only if needed."""
        wrapped = torch.optim.Optimizer.profile_hook_step(func)

        @functools.wraps(func)
        def step(self: Optimizer, *args: Any, **options: Any) -> Any:
            watched = (
                self._optimizer_step_pre_hooks
                or self._optimizer_step_post_hooks
                or _global_optimizer_pre_hooks
                or _global_optimizer_post_hooks
                or torch.compiler.is_compiling()
                or torch.autograd._profiler_enabled()
            )
            return (wrapped if watched else func)(self, *args, **options)

        return step

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient, and return what `closure` returns."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._step()
        return loss

    @torch.compiler.disable
    def _step(self, members: Sequence[Member] | None = None) -> None:
        """Steps all parameters, or only the `members`, at a cost that grows with those alone."""
        own = self.__dict__
        scale, found = own.get("grad_scale"), own.get("found_inf")
        if found is not None and torch.is_tensor(found):
            found = _shards.local(found).reshape(())
        with self._lock:
            if self._swapped:
                raise RuntimeError(f"{self._rule}: cannot step inside swap_ema()")
            self._require_whole_state()
            if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
                self._captured = True
            answer = self._engine.step(
                self.param_groups, self.state, members, False, scale, None, found
            )
            if answer is None:
                self._fit_and_step(members or self._members(), scale, found)
            else:
                own["last_step"] = StepInfo(*answer)

    def _require_whole_state(self) -> None:
        if self._half_loaded:
            raise RuntimeError(f"{self._rule}: load_state_dict failed midway, so load again")

    def _fit_and_step(self, members: Sequence[Member], scale: Any, found: Any) -> None:
        """For a step that may need new state, or whose tensors span devices."""
        stepped = [member for member in members if member.param.grad is not None]
        devices = defaultdict(list)
        for member in stepped:
            devices[_shards.local(member.param).device].append(member)
        with self._fitted_state(stepped):
            if len(devices) > 1:
                answer = self._step_devices(devices, scale, found)
            elif devices:
                answer = self._step_device(self._engine, *devices, members, scale, None, found)
            else:
                answer = torch.zeros(()) if self._measures() else None, torch.tensor(False)
            self.last_step = StepInfo(*answer)

    def _measures(self) -> bool:
        return bool(self.max_grad_norm is not None or self.skip_nonfinite)

    def _step_device(
        self, engine: _core.TorchOptimizer, device: Any, members: Sequence[Member], *numbers: Any
    ) -> Any:
        """The `numbers` are the gradients' scale, their norm, and whether to skip."""
        groups = [group | {"lr": _to(group["lr"], device)} for group in self.param_groups]
        return engine.step(groups, self.state, members, True, *(_to(x, device) for x in numbers))

    def _step_devices(self, devices: dict[Any, list[Member]], scale: Any, found: Any) -> Any:
        params = [member.param for members in devices.values() for member in members]
        norm = None
        if self._measures():
            norm = _shards.total_norm(list(map(_shards.aligned_grad, params)))
            norm = norm if scale is None else norm / scale.to(norm.device)
        if reduction := _shards.reduction_of(params):
            found = reduction.any(found)

        def run(device: Any, skip: Any) -> Any:
            if device not in self._device_engines:
                self._device_engines[device] = _core.TorchOptimizer(self._rule, type(self)._rule_of)
            engine = self._device_engines[device]
            return self._step_device(engine, device, devices[device], scale, norm, skip)

        for device in list(devices)[1:]:
            run(device, 1.0)  # A step that is skipped checks all, and changes nothing.
        answers = [run(device, found) for device in devices]
        return answers[0]

    @contextmanager
    def _fitted_state(self, members: Iterable[Member]) -> Iterator[None]:
        """Gives these parameters the state that they need now, and takes it back on an error."""
        replaced: list[tuple[Array, State | None]] = []
        with deferred_interrupts(), torch.no_grad():
            try:
                for member in members:
                    old = self.state.get(member.param)
                    new = self._spec(member, self.param_groups).fitted(old or {})
                    if new is not old:
                        replaced.append((member.param, old))
                        self.state[member.param] = new
                yield
            except Exception:  # Any other may come after the weights have moved.
                for param, old in replaced:
                    self.state.pop(param) if old is None else self.state.update({param: old})
                raise

    @property
    def ema(self) -> list[Array | None] | None:
        """Each parameter's average, or None in a group without `ema_decay`. None if all are."""
        members = self._members()
        averaged = [
            member
            for member in members
            if self.param_groups[member.group]["ema_decay"] is not None
            and member.param.is_floating_point()
        ]
        if not averaged:
            return None
        with self._lock, self._fitted_state(averaged):
            found = {i: self.state[param]["ema"] for i, _, param in averaged}
            return [found.get(i) for i in range(len(members))]

    @contextmanager
    def swap_ema(self) -> Iterator[None]:
        """Has the parameters hold their averages for a while, and then their own bits again."""
        averages = self.ema
        if averages is None or self._swapped:
            raise RuntimeError(f"{self._rule}.swap_ema needs ema_decay, and does not nest")
        pairs = [
            (member.param, average)
            for member, average in zip(self._members(), averages, strict=True)
            if average is not None
        ]
        params = [param for param, _ in pairs]
        kept = [param.detach().clone() for param in params]

        def hold(values: list[Array], swapped: bool) -> None:
            with deferred_interrupts():
                self._swapped = True
                for param, value in zip(params, values, strict=True):
                    param.detach().copy_(value)
                self._swapped = swapped

        try:
            try:
                hold([average for _, average in pairs], True)
                yield
            finally:
                hold(kept, False)
        finally:
            if self._swapped:  # An interrupt came just before they were deferred.
                hold(kept, False)

    def state_dict(self) -> dict[str, Any]:
        """As torch's optimizers give it: the moments are the live tensors, not copies."""
        with self._lock, deferred_interrupts():
            self._require_whole_state()
            live = self.state
            self.state = defaultdict(dict, _checkpoint.for_saving(self))
            try:
                return dict(super().state_dict())
            finally:
                self.state = live

    def load_state_dict(self, state_dict: dict[str, Any], convert: bool = False) -> None:
        """Copy in our state or a torch optimizer's. If any of it does not fit, nothing changes.

        Args:
            state_dict: Its options replace ours, and those that it lacks keep their values.
            convert: Keep `state_dtype`, `weight_update` and optimcore's other options as they are,
                and re-encode the moments for those and for the parameters' layout.
        """
        saved = dict(state_dict)
        for hook in self._optimizer_load_state_dict_pre_hooks.values():
            saved = hook(self, saved) or saved
        with self._lock, deferred_interrupts(), torch.no_grad():
            _checkpoint.load(self, saved, convert)
        for hook in self._optimizer_load_state_dict_post_hooks.values():
            hook(self)


def _to(value: Any, device: Any) -> Any:
    return value.to(device) if torch.is_tensor(value) and value.is_cuda else value
