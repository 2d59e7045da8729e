"""What all the torch optimizers share."""

import functools
import threading
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar

import torch
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from .. import _core
from .._optimizer import StepInfo
from .._options import DEFAULTS, SHARED, Options, gather, spell_out
from .._types import Array
from . import _checkpoint, _shards, _state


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


class Optimizer(torch.optim.Optimizer):
    _rule: ClassVar[str]
    #: What torch has in every group of this optimizer.
    _constants: ClassVar[dict[str, Any]] = {}
    state: dict[Any, Any]
    # GradScaler then hands over `grad_scale` and `found_inf`, and does not wait for the GPU.
    _step_supports_amp_scaling = True

    def __init_subclass__(cls) -> None:
        spell_out(cls, _DEFAULTS)
        if "step" in vars(cls) and "_step_supports_amp_scaling" not in vars(cls):
            cls._step_supports_amp_scaling = False  # Its own code may expect unscaled gradients.

    def _start(self, arguments: Mapping[str, Any]) -> None:
        """Sets the optimizer up from the arguments of its constructor."""
        defaults = gather(self._rule, arguments, _DEFAULTS) | self._constants
        self._make_private()
        torch.optim.Optimizer.__init__(self, defaults.pop("params"), defaults)

    def _make_private(self) -> None:
        self._lock = threading.RLock()
        self._steppers: dict[tuple[str, object], _core.Stepper] = {}
        self._swapped = self._captured = False
        #: The last step's `grad_norm` and `skipped`.
        self.last_step: StepInfo | None = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_lock" not in vars(self):
            self._make_private()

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

    def _rule_of(self, groups: list[dict[str, Any]]) -> str:
        return self._rule

    def _stepper(self, groups: list[dict[str, Any]], device: object = None) -> _core.Stepper:
        key = (self._rule_of(groups), device)
        if key not in self._steppers:
            self._steppers[key] = _core.Stepper(key[0])
        return self._steppers[key]

    def _check(self, groups: list[dict[str, Any]]) -> None:
        if any(group["differentiable"] for group in groups):
            raise ValueError(f"{self._rule}: differentiable=True is not supported")
        _core.Stepper(self._rule_of(groups)).check(groups)

    def _members(self) -> list[tuple[dict[str, Any], Array]]:
        return [(group, param) for group in self.param_groups for param in group["params"]]

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*duplicate parameters")
            super().add_param_group(param_group)
        group = self.param_groups.pop()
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
            warnings.warn(message, stacklevel=2)
            for key in group.keys() & {"params", "param_names"}:
                group[key] = [group[key][i] for i in firsts]
        self.param_groups.append(group)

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
    def _step(self) -> None:
        own = self.__dict__
        scale, found = own.get("grad_scale"), own.get("found_inf")
        with self._lock:
            if self._swapped:
                raise RuntimeError(f"{self._rule}: cannot step inside swap_ema()")
            if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
                self._captured = True
            groups = self.param_groups
            answer = self._stepper(groups).step(groups, self.state, None, scale, None, found, None)
            own["last_step"] = StepInfo(*(answer or self._step_generally(scale, found)))

    @torch.no_grad()
    def _step_generally(self, scale: Array | None, found: Array | None) -> tuple[Array, Array]:
        """For a step that needs new state, or spans devices or ranks."""
        members = self._members()
        grads = [_shards.aligned_grad(param) for _, param in members]
        stepped = [i for i, grad in enumerate(grads) if grad is not None]
        measures = self.max_grad_norm is not None or self.skip_nonfinite
        if not stepped:
            return torch.zeros(()) if measures else None, torch.tensor(False)
        lists = _shards.by_device(grads)
        norm = None
        if measures and len(lists) > 1:
            norm = _shards.total_norm(grads)
            norm = norm if scale is None else norm / scale.to(norm.device)
        if torch.is_tensor(found):
            found = _agreed(_shards.local(found).reshape(()), [g for g in grads if g is not None])

        def run(device: Any, skip: Array | None, shards: bool) -> Any:
            scalars = [_to(x, device) for x in (scale, norm, skip)]
            groups = [g | {"lr": _to(g["lr"], device)} for g in self.param_groups]
            hook = _shards.reduce_hook(lists[device]) if shards else None
            return self._stepper(groups, device).step(
                groups, self.state, lists[device], scalars[0], scalars[1], scalars[2], hook
            )

        with self._fitted_state(members, stepped):
            for device in list(lists)[1:]:
                run(device, 1.0, False)  # A step that is skipped checks all, and changes nothing.
            answers = [run(device, found, True) for device in lists]
        written = [members[i][1] for i in stepped]
        for param in filter(_shards.is_dtensor, written):
            torch.autograd.graph.increment_version(param)
        return answers[0][0], answers[0][1]

    @contextmanager
    def _fitted_state(
        self, members: list[tuple[dict[str, Any], Array]], positions: list[int]
    ) -> Iterator[None]:
        """Gives these parameters the state that they need now, and takes it back on an error."""
        stepper = self._stepper(self.param_groups)
        before = dict(self.state)
        try:
            for i in positions:
                group, param = members[i]
                old = before.get(param, {})
                new = _state.blank(stepper, group, param, i, old)
                if any(old.get(key) is not new[key] for key in new):
                    self.state[param] = old | _state.fill(
                        new, old, f"{self._rule}: params[{i}]", strict=False
                    )
            yield
        except BaseException:
            self.state.clear()
            self.state.update(before)
            raise

    @property
    def ema(self) -> list[Array | None] | None:
        """Each parameter's average, or None in a group without `ema_decay`. None if all are."""
        members = self._members()
        averaged = [
            i
            for i, (group, param) in enumerate(members)
            if group["ema_decay"] is not None and param.is_floating_point()
        ]
        if not averaged:
            return None
        with self._lock, torch.no_grad(), self._fitted_state(members, averaged):
            found = {i: self.state[members[i][1]]["ema"] for i in averaged}
            return [found.get(i) for i in range(len(members))]

    @contextmanager
    def swap_ema(self) -> Iterator[None]:
        """Has the parameters hold their averages for a while, and then their own bits again."""
        averages = self.ema
        if averages is None or self._swapped:
            raise RuntimeError(f"{self._rule}.swap_ema needs ema_decay, and does not nest")
        pairs = [
            (p, e) for (_, p), e in zip(self._members(), averages, strict=True) if e is not None
        ]
        kept = [param.detach().clone() for param, _ in pairs]
        self._swapped = True
        try:
            for param, average in pairs:
                param.detach().copy_(average)
            yield
        finally:
            for (param, _), own in zip(pairs, kept, strict=True):
                param.detach().copy_(own)
            self._swapped = False

    def state_dict(self) -> dict[str, Any]:
        """As torch's optimizers give it: the moments are the live tensors, not copies."""
        with self._lock:
            live = self.state
            self.state = defaultdict(
                dict, zip(live, _checkpoint.for_saving(list(live.values())), strict=True)
            )
            try:
                return dict(super().state_dict())
            finally:
                self.state = live

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copy in our state or a torch optimizer's. If any of it does not fit, nothing changes.

        Options that the checkpoint lacks keep their values.
        """
        saved = dict(state_dict)
        for hook in self._optimizer_load_state_dict_pre_hooks.values():
            saved = hook(self, saved) or saved
        with self._lock, torch.no_grad():
            groups = _checkpoint.read_groups(self, saved)
            self._check(groups)
            states = _checkpoint.read_states(self._rule, self._stepper(groups), groups, saved)
            _checkpoint.adopt_groups(self.param_groups, groups)
            self.defaults.update({name: groups[0][name] for name in SHARED})
            if self._captured:
                _checkpoint.reuse_memory(self.state, states)
            self.state.clear()
            self.state.update(states)
        for hook in self._optimizer_load_state_dict_post_hooks.values():
            hook(self)


def _to(value: Any, device: Any) -> Any:
    return value.to(device) if torch.is_tensor(value) and value.is_cuda else value


def _agreed(found: Array, grads: list[Array]) -> Array:
    """Whether GradScaler found a bad gradient on any rank that holds a shard."""
    spreads = {(g.device_mesh, axis): None for g in grads for axis in _shards.sharded_axes(g)}
    for mesh, axis in spreads:
        found = found.to(mesh.device_type, copy=True)
        torch.distributed.all_reduce(found, group=mesh.get_group(axis))
    return found
