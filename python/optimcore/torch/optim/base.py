"""torch's `Optimizer` protocol. The work is done by the objects that an optimizer holds."""

import functools
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from types import SimpleNamespace
from typing import Any, ClassVar

import torch

from ... import _core
from ..._interrupts import deferred_interrupts
from ..._types import Array, Number
from ...optim.base import Norms, StepInfo
from ...optim.old_options import upgraded
from ...optim.options import DEFAULTS, SHARED, gather, with_keywords
from ..backward.handle import InBackward
from ..backward.hooks import GradientHooks, GroupWithOffload
from ..backward.running_clip import Clip
from ..distributed.placement import RankGroup, checked_group
from ..distributed.ranks import Ranks
from ..interop import distributed_checkpoint, grad_scaler, wrappers, zero
from ..interop.torch_internals import is_profiling
from . import averages, checkpoint, group_state
from .groups import Group, path_of, tidy
from .rule import Rule
from .stepper import Call, Stepper

_OF_STEPPER = ("last_step", "track_norms", "last_norms")


@functools.cache
def _option_names(key: str) -> set[str]:
    """Of this rule, and of all built-in ones, whose options a torch class may also have."""
    schemas = (_core.schema_named(key), *_core.schemas.values())
    return set(SHARED).union(*(schema.defaults() for schema in schemas))


class Optimizer(torch.optim.Optimizer):
    """Lightning's wrapper is a subclass that forwards reads but not writes, so no method but a
    constructor may set an attribute."""

    _rule: ClassVar[Rule]
    state: dict[Any, Any]
    param_groups: list[Group]
    #: The last step's `grad_norm` and `skipped`.
    last_step: StepInfo | None
    #: Whether each step fills `last_norms`. It may be set at any time, and is not saved.
    track_norms: bool
    #: Each parameter's norms over all its shards, or None unless the last step was tracked.
    last_norms: Norms | None

    def __init_subclass__(cls: Any, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.__module__.startswith("optimcore."):
            cls.__init__ = with_keywords(cls.__init__, cls._rule.keywords)
        if "step" in vars(cls) and "_step_supports_amp_scaling" not in vars(cls):
            cls._step_supports_amp_scaling = False  # Its own code may expect unscaled gradients.

    def _start(self, arguments: Mapping[str, Any]) -> None:
        """Sets the optimizer up from the arguments of its constructor."""
        rule = self._rule
        defaults = gather(rule.name, arguments, rule.keywords) | dict(rule.constants)
        for name in (name for name, usual in rule.omitted.items() if defaults[name] is usual):
            del defaults[name]
        shards, replicas = (
            checked_group(rule.name, name, defaults.pop(name, None))
            for name in ("shard_group", "replica_group")
        )
        self._assemble(arguments["options"], shards or zero.enclosing_group(), replicas)
        torch.optim.Optimizer.__init__(self, defaults.pop("params"), defaults)

    def _assemble(
        self, chosen: Iterable[str], shards: RankGroup = None, replicas: RankGroup = None
    ) -> None:
        wrappers.forward_attributes(Optimizer)
        self._stepper = Stepper(self, self._rule, Ranks(self._rule, shards, replicas))
        self._hooks = GradientHooks(self._stepper)
        # The options that the user has set, which no checkpoint should replace unnoticed.
        self._chosen = set(chosen)
        self._param_ids: set[int] = set()

    def _adopt(self, group: Group) -> None:
        self._param_ids.update(map(id, group["params"]))
        self._stepper.ranks.originals.add(group["params"])
        self._hooks.adopt(group)

    def __getstate__(self) -> dict[str, Any]:
        averages.prepare_to_save(self._stepper, "a copy")
        return dict(super().__getstate__())

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_stepper" not in vars(self):
            first = dict(self.param_groups[0])
            for values in (self.defaults, *self.param_groups):
                values.update(upgraded(self._rule.schema, values, first))
            self._assemble(k for k, v in DEFAULTS.items() if self.defaults.get(k, v) != v)
            for group in self.param_groups:
                self._adopt(group)

    def __getattr__(self, name: str) -> Any:
        if name in _OF_STEPPER:
            return getattr(self._stepper, name)
        if name in SHARED and self.__dict__.get("param_groups"):
            return self.param_groups[0][name]
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        groups = (
            getattr(self, "param_groups", None) if name in _option_names(self._rule.key) else None
        )
        if name in _OF_STEPPER:
            with self._stepper.lock:
                setattr(self._stepper, name, value)
        elif groups and name in SHARED:
            self._stepper.check([group | {name: value} for group in groups])
            for values in (self.defaults, *groups):
                values[name] = value
            self._chosen.add(name)
        # A subclass may have its own use for such a name.
        elif groups and name in (*self.defaults, "offload") and self._stepper.is_of_our_class:
            raise AttributeError(
                f"{self._rule.name}: setting .{name} has no effect. Set it in each of param_groups"
            )
        else:
            object.__setattr__(self, name, value)

    def _completed(self, group: Group, earlier: list[Group]) -> Group:
        """Has torch check a new group against the `earlier` ones, and fill in its defaults."""
        trial = SimpleNamespace(defaults=self.defaults, param_groups=list(earlier))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*duplicate parameters")
            torch.optim.Optimizer.add_param_group(trial, group)
        return group

    def _amend(self, group: Group, given: list[str]) -> None:
        """Changes a new group before it is checked. The user has set the `given` keys."""

    def add_param_group(self, param_group: Group) -> None:
        rule, earlier = self._rule, self.param_groups
        given = list(param_group) if isinstance(param_group, dict) else []
        with self._stepper.lock:
            self._hooks.require_no_step("add_param_group:")
            # torch looks through all earlier parameters for a repeat, so it is shown them only if
            # there may be one. Adding many groups would otherwise take quadratic time.
            group = self._completed(param_group, [g | {"params": []} for g in earlier[:1]])
            if not self._param_ids.isdisjoint(map(id, group["params"])):
                self._completed(group, earlier)
            self._amend(group, given)
            tidy(rule.name, group, self.defaults)
            # With the first, which is enough to compare what all groups share.
            self._stepper.check([*earlier[:1], group])
            if rule.misfit is not None:
                groups, first = [*earlier, group], len(self._param_ids)
                for i, param in enumerate(group["params"], first):
                    if problem := rule.misfit(param, group):
                        raise ValueError(f"{rule.name}: params{path_of(groups, i)} {problem}")
                self._stepper.engine.check_weights(groups, len(earlier), first)
            group_state.start(rule, group)
            self._hooks.take_over(group["params"])
            earlier.append(GroupWithOffload(group) if "offload" in group else group)
            self._chosen.update(given)
            self._adopt(earlier[-1])

    @staticmethod
    def profile_hook_step(func: Callable[..., Any]) -> Callable[..., Any]:
        """torch's wrapper around `step` costs more than a small step, so it runs only if needed."""
        wrapped = torch.optim.Optimizer.profile_hook_step(func)

        @functools.wraps(func)
        def step(self: Optimizer, *args: Any, **options: Any) -> Any:
            watched = grad_scaler.has_step_hooks(self) or torch.compiler.is_compiling()
            return (wrapped if watched or is_profiling() else func)(self, *args, **options)

        return step

    def step(
        self, closure: Callable[[], Any] | None = None, *, grad_norm: Number | None = None
    ) -> Any:
        """Update every parameter that has a gradient, and return what `closure` returns.

        Args:
            closure: Computes the loss and the gradients first.
            grad_norm: The unscaled norm to clip and skip by, in place of that of our own
                gradients. With it, several optimizers can share one clip.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._step(grad_norm)
        return loss

    @torch.compiler.disable
    def _step(self, grad_norm: Number | None) -> None:
        stepper = self._stepper
        scale, found_inf = grad_scaler.handed_over(vars(self))
        if stepper.last_step is None and distributed_checkpoint.is_making_state():
            stepper.make_state([m for m in stepper.members() if m.param.grad is not None])
        elif self._hooks.is_used:
            self._hooks.finish_step(Call(None, scale, grad_norm, found_inf))
        else:
            stepper.step(Call(None, scale, grad_norm, found_inf))
        if scale is not None and grad_scaler.has_step_hooks(self):
            grad_scaler.unscale_for_post_hooks(self)

    _step_supports_amp_scaling: Any = grad_scaler.SupportsAmpScaling(
        step, lambda self: self._hooks.require_no_scaler()
    )

    def zero_grad(self, set_to_none: bool = True) -> None:
        """As torch's. It also ends a step that backward began."""
        if self._hooks.is_used:
            self._hooks.zero_grad(set_to_none)
        super().zero_grad(set_to_none)

    def step_in_backward(self, clip: Clip = None) -> InBackward:
        """From now on, step each parameter as soon as its gradient is complete, and free that.

        The training loop stays as it is: `step()` ends the step that backward began. With nothing
        to clip, the results are those of ordinary steps, bit for bit.

        Args:
            clip: How to apply `max_grad_norm`, as the global norm is not known in time. "running"
                estimates it from the gradients so far and the last step's. "per_tensor" limits
                each gradient by itself.

        Returns:
            A context manager, or a handle to keep and `remove()`.
        """
        with self._stepper.lock:
            return InBackward(self, self._stepper, self._hooks, clip)

    def accumulating(self) -> AbstractContextManager[None]:
        """Inside this, a backward pass only accumulates, even under `step_in_backward`."""
        return self._hooks.accumulating()

    @property
    def ema(self) -> list[Array | None] | None:
        """Each parameter's average, or None in a group without `ema_decay`. None if all are."""
        self._hooks.require_no_step("ema:")
        return averages.of(self._stepper)

    def swap_ema(self) -> AbstractContextManager[None]:
        """Has the parameters hold their averages for a while, and then their own bits again."""
        self._hooks.require_no_step("swap_ema:")
        return averages.swapped_in(self._stepper)

    def state_dict(self) -> dict[str, Any]:
        """As torch's optimizers give it: the moments are the live tensors, not copies."""
        wrappers.forward_attributes(Optimizer)  # accelerate's wrapper starts with this call.
        for hook in self._optimizer_state_dict_pre_hooks.values():
            hook(self)
        with self._stepper.lock, deferred_interrupts():
            self._hooks.require_no_step("state_dict:")
            saved = checkpoint.save(self._stepper)
        for hook in self._optimizer_state_dict_post_hooks.values():
            saved = hook(self, saved) or saved
        return saved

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
        with self._stepper.lock, deferred_interrupts(), torch.no_grad():
            self._hooks.require_no_step("load_state_dict:")
            with self._grouped_as(saved.get("param_groups", [])):
                checkpoint.load(self._stepper, saved, convert, self._chosen)
            self.defaults.update({name: self.param_groups[0][name] for name in SHARED})
            self._hooks.refresh()
        for hook in self._optimizer_load_state_dict_post_hooks.values():
            hook(self)

    def _grouped_as(self, saved_groups: list[Group]) -> AbstractContextManager[None]:
        """Regroups the parameters for a checkpoint, and takes that back on an error."""
        return nullcontext()


def rule_of(cls: type[Optimizer]) -> Rule:
    return cls._rule


def grouped_as(optimizer: Optimizer, saved_groups: list[Group]) -> AbstractContextManager[None]:
    return optimizer._grouped_as(saved_groups)
