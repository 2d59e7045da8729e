"""What all the torch optimizers share."""

import functools
import threading
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, ClassVar, TypeVar, cast

import torch

from .. import _core
from .._interrupts import deferred_interrupts
from .._optimizer import StepInfo
from .._options import DEFAULTS, SHARED, Options, gather, spell_out, upgraded
from .._slots import as_slots
from .._types import Array, Number
from . import _averages, _checkpoint, _general_step, _group_state, _ranks, _shards, _sparse
from ._general_step import Arguments
from ._groups import GroupWithOffload, Member, members_of, path_of, tidy
from ._state import State, StateSpec
from .backward.handle import InBackward
from .backward.hooks import GradientHooks, take_over
from .backward.running_clip import Clip
from .interop import callers, grad_scaler, wrappers


class TorchOptions(Options, total=False):
    shard_group: _ranks.ShardGroup
    foreach: bool | None
    fused: bool | None
    capturable: bool
    differentiable: bool


KEYWORDS = DEFAULTS | {
    "shard_group": None,
    "foreach": None,
    "fused": None,
    "capturable": False,
    "differentiable": False,
}


_OPTION_NAMES = {name for schema in _core.schemas.values() for name in schema.defaults()}


def _is_public(cls: type) -> bool:
    return cls.__module__.startswith("optimcore.")


_Method = TypeVar("_Method", bound=Callable[..., Any])


def on_the_optimizer(method: _Method) -> _Method:
    """Lightning's wrapper is a subclass of the optimizer that forwards reads, but not writes. So a
    method that is called on it must run on the optimizer itself."""

    @functools.wraps(method)
    def forwarded(self: "Optimizer", *arguments: Any, **options: Any) -> Any:
        return method(self._itself(), *arguments, **options)

    return cast(_Method, forwarded)


class Optimizer(torch.optim.Optimizer):
    _rule: ClassVar[str]
    #: A function that names a group's rule, where that depends on the group.
    _rule_of: ClassVar[Any] = None
    #: What torch has in every group of this optimizer.
    _constants: ClassVar[dict[str, Any]] = {}
    #: The keywords that all optimizers take, with this one's defaults.
    _keywords: ClassVar[dict[str, Any]] = KEYWORDS
    #: The rule's hyperparameters that its namesake in another library lacks.
    _added_options: ClassVar[tuple[str, ...]] = ()
    #: Groups have these keys only where they are not at their defaults, because a distributed
    #: checkpoint cannot load into an optimizer that has more keys than were saved.
    _sparse_options: ClassVar[dict[str, Any]] = {"offload": None}
    #: What changes in a group when a sparse gradient is made dense. None refuses those.
    _for_sparse: ClassVar[Callable[[dict[str, Any]], dict[str, Any]] | None] = None
    state: dict[Any, Any]
    param_groups: list[dict[str, Any]]

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        spell_out(cls, cls._keywords)
        if "step" in vars(cls) and "_step_supports_amp_scaling" not in vars(cls):
            cls._step_supports_amp_scaling = False  # Its own code may expect unscaled gradients.

    def _start(self, arguments: Mapping[str, Any]) -> None:
        """Sets the optimizer up from the arguments of its constructor."""
        defaults = gather(self._rule, arguments, self._keywords) | self._constants
        shard_group = defaults.pop("shard_group")
        for name, usual in self._sparse_options.items():
            if defaults[name] is usual:
                del defaults[name]
        _ranks.check_group(self._rule, shard_group)
        self._make_private(chosen=arguments["options"])
        self._shard_group = shard_group or _ranks.group_of_enclosing_zero()
        torch.optim.Optimizer.__init__(self, defaults.pop("params"), defaults)

    def _make_private(self, chosen: Iterable[str]) -> None:
        wrappers.forward_attributes(Optimizer)
        self._itself = weakref.ref(self)
        self._lock = threading.RLock()
        self._engine = self._new_engine()
        # For parameters that span devices, as one engine serves one device.
        self._device_engines: dict[Any, _core.TorchOptimizer] = {}
        # The options that the user has set, which no checkpoint should replace unnoticed.
        self._chosen = set(chosen)
        self._param_ids = {id(p) for g in vars(self).get("param_groups", ()) for p in g["params"]}
        self._shard_group = None
        # Found at the first step, as a model may be wrapped after its optimizer is made.
        self._fsdp_groups: set[Any] | None = None
        self._swapped = self._captured = self._half_loaded = self._accumulating = False
        self._hooks: GradientHooks | None = None
        self._unstarted = _averages.UnstartedAverages()
        #: The last step's `grad_norm` and `skipped`.
        self.last_step: StepInfo | None = None

    def _new_engine(self) -> _core.TorchOptimizer:
        return _core.TorchOptimizer(self._rule, type(self)._rule_of)

    def __getstate__(self) -> dict[str, Any]:
        self._require_own_weights("a copy")
        self._unstarted.follow_weights(self, self._members())
        return dict(super().__getstate__())

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_lock" not in vars(self):
            first = dict(self.param_groups[0])
            for values in (self.defaults, *self.param_groups):
                values.update(upgraded(self._rule, values, first))
            self._make_private(k for k, v in DEFAULTS.items() if self.defaults.get(k, v) != v)
            if any(group.get("offload") == "all" for group in self.param_groups):
                self._gradient_hooks().refresh()

    def __getattr__(self, name: str) -> Any:
        if name in SHARED and self.__dict__.get("param_groups"):
            return self.param_groups[0][name]
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        # `_itself` leads through a wrapper, and is missing until the optimizer has been set up.
        is_option = name in SHARED or name in _OPTION_NAMES
        real = getattr(self, "_itself", lambda: None)() if is_option else None
        groups = vars(real).get("param_groups") if real is not None else None
        if groups and name in SHARED:
            real._check([group | {name: value} for group in groups])
            for values in (real.defaults, *groups):
                values[name] = value
            real._chosen.add(name)
        # A subclass may have its own use for such a name.
        elif groups and name in (*real.defaults, "offload") and _is_public(type(real)):
            raise AttributeError(
                f"{self._rule}: setting .{name} has no effect. Set it in each of param_groups"
            )
        else:
            object.__setattr__(self, name, value)

    def _check(self, groups: list[dict[str, Any]]) -> None:
        if any(group["differentiable"] for group in groups):
            raise ValueError(f"{self._rule}: differentiable=True is not supported")
        self._engine.check(groups)

    def _check_params(self, group: dict[str, Any]) -> None:
        """Refuses the parameters of a valid new group, if the rule cannot take them."""

    def _respell(self, group: dict[str, Any], given: list[str]) -> None:
        """Renames those of a new group's `given` keys that another library spells differently."""

    def _gradient_hooks(self) -> GradientHooks:
        self._hooks = self._hooks or GradientHooks(self)
        return self._hooks

    def _members(self) -> list[Member]:
        return members_of(self.param_groups)

    def _spec(self, member: Member, groups: list[dict[str, Any]], caller: str = "") -> StateSpec:
        position, group, param = member
        real = _shards.as_real(param)
        slots = self._engine.slots(groups[group], _shards.local(real), position, real.numel())

        # Finding a name takes time for each group, which only named parameters are worth.
        path = path_of(groups, position) if "param_names" in groups[group] else f"[{position}]"
        where = f"{self._rule}{caller}: params{path}"
        declared = functools.partial(_core.schemas[self._rule].declared_slots, groups[group])
        return StateSpec(real, as_slots(slots), where, param.is_complex(), declared)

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

    @on_the_optimizer
    def add_param_group(self, param_group: dict[str, Any]) -> None:
        given = list(param_group) if isinstance(param_group, dict) else []
        with self._lock:
            if self._hooks is not None:
                self._hooks.require_no_step("add_param_group:")
            # torch looks through all earlier parameters for a repeat, so it is shown them only if
            # there may be one. Adding many groups would otherwise take quadratic time.
            group = self._completed(
                param_group, [g | {"params": []} for g in self.param_groups[:1]]
            )
            if not self._param_ids.isdisjoint(map(id, group["params"])):
                self._completed(group, self.param_groups)
            self._respell(group, given)
            tidy(self._rule, group, self.defaults)
            # With the first, which is enough to compare what all groups share.
            self._check([*self.param_groups[:1], group])
            self._check_params(group)
            take_over(group["params"], self._hooks)
            _group_state.start(self._rule, group)
            self.param_groups.append(GroupWithOffload(group) if "offload" in group else group)
            self._param_ids.update(map(id, group["params"]))
            self._chosen.update(given)
            self._fsdp_groups = None
            if self._hooks is not None or group.get("offload") == "all":
                self._gradient_hooks().refresh()

    @staticmethod
    def profile_hook_step(func: Callable[..., Any]) -> Callable[..., Any]:
        """torch's wrapper around `step` costs more than a small step, so it runs only if needed."""
        wrapped = torch.optim.Optimizer.profile_hook_step(func)

        @functools.wraps(func)
        def step(self: Optimizer, *args: Any, **options: Any) -> Any:
            watched = (
                grad_scaler.has_step_hooks(self)
                or torch.compiler.is_compiling()
                or torch.autograd._profiler_enabled()
            )
            return (wrapped if watched else func)(self, *args, **options)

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
        if self.last_step is None and callers.is_making_state():
            self._make_state([m for m in self._members() if m.param.grad is not None])
        elif self._hooks is None:
            self._step(None, grad_norm)
        else:
            self._hooks.finish_step(grad_norm)
        return loss

    _step_supports_amp_scaling: Any = grad_scaler.SupportsAmpScaling(step)

    @on_the_optimizer
    def zero_grad(self, set_to_none: bool = True) -> None:
        """As torch's. It also ends a step that backward began."""
        if self._hooks is not None:
            self._hooks.zero_grad(set_to_none)
        super().zero_grad(set_to_none)

    @on_the_optimizer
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
        with self._lock:
            return InBackward(self, clip)

    @on_the_optimizer
    @contextmanager
    def accumulating(self) -> Iterator[None]:
        """Inside this, a backward pass only accumulates, even under `step_in_backward`."""
        before, self._accumulating = self._accumulating, True
        try:
            yield
        finally:
            self._accumulating = before

    @torch.compiler.disable
    def _step(
        self, members: Sequence[Member] | None = None, norm: Number | None = None, **more: Any
    ) -> None:
        """Steps all parameters, or only the `members`, at a cost that grows with those alone.
        `more` are further `Arguments`."""
        own = self.__dict__
        scale, found = grad_scaler.handed_over(own)
        if norm is not None and _shards.is_dtensor(norm):
            norm = cast(Any, norm).full_tensor()
        with self._lock:
            self._require_ready()
            if self._unstarted:
                self._unstarted.start(self, members or self._members())
            if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
                own["_captured"] = True
            given = Arguments(scale, norm, found, **more)
            if self._shard_group or self._fsdp_groups is None or self._fsdp_groups:
                given = self._across_ranks(members, given)
            try:
                answer = self._engine.step(self.param_groups, self.state, members, False, *given)
            except TypeError:
                grads = (member.param.grad for member in members or self._members())
                if not any(grad is not None and _sparse.is_sparse(grad) for grad in grads):
                    raise
                answer = None
            if answer is None:
                _general_step.fit_and_step(self, members or self._members(), given)
            elif answer[1] is not None:  # An early part has no answer.
                own["last_step"] = StepInfo(*answer)
            if scale is not None and grad_scaler.has_step_hooks(self):
                grad_scaler.unscale_for_post_hooks(self)

    def _across_ranks(self, members: Sequence[Member] | None, given: Arguments) -> Arguments:
        """Adds the part of any ranks that hold other parameters, or other flat shards of these."""
        if self._fsdp_groups is None:
            self._fsdp_groups = _ranks.fsdp_groups([member.param for member in self._members()])
        schema = _core.schemas[self._rule]
        if self._fsdp_groups and schema.needs_whole_tensors:
            raise ValueError(
                f"{self._rule} needs whole tensors, but FSDP has cut these into flat shards: use "
                "FSDP2's fully_shard"
            )
        needs_norm = _general_step.measures(self) and given.grad_norm is None
        group = self._shard_group
        if group is None and (needs_norm or schema.needs_all_tensors):
            group = _ranks.only_group(self._rule, self._fsdp_groups)
        if schema.needs_all_tensors:
            given = given._replace(shard_group=group)
        if group is None or (not needs_norm and given.skip_if is None):
            return given
        return _general_step.across_ranks(self, members or self._members(), given, group)

    def _require_ready(self) -> None:
        """To take a step."""
        if self._swapped:
            raise RuntimeError(f"{self._rule}: cannot step inside swap_ema()")
        self._require_whole_state()

    def _require_between_steps(self, what: str) -> None:
        self._require_whole_state()
        if self._hooks is not None:
            self._hooks.require_no_step(f"{what}:")

    def _require_own_weights(self, what: str) -> None:
        if self._swapped:
            raise RuntimeError(
                f"{self._rule}: {what} is refused inside swap_ema(), as training would resume from "
                "the averages. Save or load a run outside it; only the model is to be saved inside"
            )

    def _require_whole_state(self) -> None:
        if self._half_loaded:
            raise RuntimeError(f"{self._rule}: load_state_dict failed midway, so load again")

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

    def _make_state(self, members: Sequence[Member]) -> None:
        """Outside a step, gives these parameters the state that one would."""
        with self._lock, torch.inference_mode(False):
            lacking = [m.param for m in members if "ema" not in self.state.get(m.param, ())]
            with self._fitted_state(members):
                for param in lacking:
                    if "ema" in self.state[param]:
                        self._unstarted.add(param, self.state[param]["ema"])

    @property
    @on_the_optimizer
    def ema(self) -> list[Array | None] | None:
        """Each parameter's average, or None in a group without `ema_decay`. None if all are."""
        return _averages.of(self)

    @on_the_optimizer
    def swap_ema(self) -> AbstractContextManager[None]:
        """Has the parameters hold their averages for a while, and then their own bits again."""
        return _averages.swapped_in(self)

    @on_the_optimizer
    def state_dict(self) -> dict[str, Any]:
        """As torch's optimizers give it: the moments are the live tensors, not copies."""
        with self._lock, deferred_interrupts():
            wrappers.forward_attributes(Optimizer)  # accelerate's wrapper starts with this call.
            self._require_between_steps("state_dict")
            self._require_own_weights("state_dict")
            self._make_state(_checkpoint.incomplete(self))
            self._unstarted.follow_weights(self, self._members())
            live = self.state
            self.state = defaultdict(dict, _checkpoint.for_saving(self))
            try:
                saved = dict(super().state_dict())
            finally:
                self.state = live
            _checkpoint.groups_for_saving(self._rule, saved.get("param_groups", []))
            return saved

    @on_the_optimizer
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
            if self._hooks is not None:
                self._hooks.require_no_step("load_state_dict:")
            self._require_own_weights("load_state_dict")
            with self._grouped_as(saved.get("param_groups", [])):
                _checkpoint.load(self, saved, convert)
            if self._hooks is not None:
                self._hooks.refresh()
        for hook in self._optimizer_load_state_dict_post_hooks.values():
            hook(self)

    def _grouped_as(self, saved_groups: list[dict[str, Any]]) -> AbstractContextManager[None]:
        """Regroups the parameters for a checkpoint, and takes that back on an error."""
        return nullcontext()

    def _translated(self, saved: dict[str, Any]) -> dict[str, Any]:
        """A checkpoint in torch's own terms, for an optimizer that reads another library's."""
        return saved
