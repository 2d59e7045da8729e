"""optimcore inside Hugging Face's Trainer."""

import ast
import contextlib
import copy
import inspect
import math
import re
from typing import Any, TypeVar

import torch
import transformers
from accelerate.optimizer import AcceleratedOptimizer

from . import torch as _optimizers
from ._types import Array
from ._versions import require_recent
from .torch.backward import running_clip
from .torch.backward.handle import InBackward
from .torch.backward.running_clip import Clip
from .torch.distributed.dtensor import is_dtensor
from .torch.interop.accelerate import is_ddp_on_one_node
from .torch.optim.adafactor import TransformersAdafactor as Adafactor
from .torch.optim.base import Optimizer, rule_of
from .torch.optim.muon_groups import divided

require_recent(__name__, "transformers")

__all__ = ["Adafactor", "attach"]

# Pickles then name it by its public path, which never changes.
Adafactor.__module__, Adafactor.__name__, Adafactor.__qualname__ = __name__, *["Adafactor"] * 2

_Trainer = TypeVar("_Trainer", bound=transformers.Trainer)
#: Under these, each rank has whole gradients or DTensors, and calls the optimizer's own `step`.
_PLAIN_DISTRIBUTIONS = ("NO", "MULTI_CPU", "MULTI_GPU")
#: Among an optimizer's keywords, the trainer takes any of these for its groups, the last first.
_GROUP_KEYS = ("params", "model", "optimizer_dict")
#: Any less is a rate that was meant for Adam.
_LEAST_PRODIGY_RATE = 0.01


def attach(
    trainer: _Trainer,
    optimizer: str | type = "AdamW",
    *,
    in_backward: bool = False,
    clip: Clip = None,
    **options: Any,
) -> _Trainer:
    """Have `trainer` train with one of optimcore's optimizers, and return it.

    The learning rate, betas, epsilon, groups, `optim_args` and `max_grad_norm` come from the
    trainer. Clipping moves into the optimizer's step, which also gives the logged `grad_norm`.
    Under DeepSpeed and FSDP1, and in a subclass that clips in its own way, the trainer still clips.
    For Muon, `muon_groups` divides the trainer's groups further, and under DDP on one node the
    ranks divide the matrices.

    Args:
        trainer: A `transformers.Trainer` or any subclass, which has no optimizer yet.
        optimizer: A class of `optimcore.torch`, or its name. But "Adafactor" is this module's, with
            `scale_parameter` and `relative_step` off, as the trainer's own is.
        in_backward: Step during the last backward pass of each step, and free the gradients.
        clip: How that applies `max_grad_norm`: "running" or "per_tensor".
        **options: More arguments for that class, such as `state_dtype` or `offload`.
    """
    cls = _class_of(optimizer)
    if trainer.optimizer is not None:
        raise ValueError("attach: the trainer already has an optimizer. Attach before training")
    options = _optim_args(cls, trainer.args) | options
    _check_rule(trainer, cls, options)
    trial = trial_of(cls, trainer.args, options)
    attached = _Attached(trainer, options)
    frees_gradients = in_backward or options.get("offload") == "all"
    if frees_gradients:
        _check_can_free_gradients(trainer, in_backward)
    if in_backward:
        attached.set_limit(attached.adopt(trial))
        trial.step_in_backward(clip).remove()
    elif clip is not None:
        raise ValueError("attach: clip is for in_backward=True. Without that, clipping is exact")

    for callback in [x for x in trainer.callback_handler.callbacks if isinstance(x, _Patch)]:
        callback.undo()  # Of an earlier call.
    given = getattr(trainer.optimizer_cls_and_kwargs, "given", trainer.optimizer_cls_and_kwargs)

    class Deferred(torch.optim.Optimizer):
        """It reads the trainer's arguments only when training starts, as a search changes them."""

        def __new__(_, groups: Any) -> Any:
            keywords = _hyperparameters(cls, trainer.args) | _from_trainer(trainer, given) | options
            groups = list(keywords.pop("params", groups))
            if issubclass(cls, _optimizers.Muon):
                are_groups = all(isinstance(group, dict) for group in groups)
                groups = divided(groups if are_groups else [{"params": groups}], trainer.model)
                if _takes(cls, "replica_group") and is_ddp_on_one_node(trainer):
                    keywords.setdefault("replica_group", "world")
            made = attached.adopt(cls(groups, **keywords))
            if clip == "running":  # A distributed checkpoint loads only the keys that are there.
                made.param_groups[0][running_clip.HISTORY] = []
            return made

    trainer.optimizer_cls_and_kwargs = _Choice((Deferred, {}))
    trainer.optimizer_cls_and_kwargs.given = given
    _TakesEffect(attached)
    if _can_take_over_clipping(trainer):
        _ClipInStep(attached)
    if frees_gradients:
        _FreeInBackward(attached, in_backward, clip)
    if issubclass(cls, _optimizers.AdamWScheduleFree):
        _SavesTheAverage(attached)
    return trainer


def _class_of(optimizer: str | type) -> Any:
    named = vars(_optimizers) | {"Adafactor": Adafactor}
    cls = named.get(optimizer) if isinstance(optimizer, str) else optimizer
    if not (isinstance(cls, type) and issubclass(cls, Optimizer)):
        raise ValueError(
            f"attach: {optimizer!r} is not an optimizer of optimcore.torch. Name a class, such as "
            "'AdamW8bit'"
        )
    return cls


def trial_of(optimizer: str | type, args: Any, options: dict[str, Any]) -> Any:
    """One for a dummy weight, so that bad options are refused before training starts."""
    if "weight_decay" in options:
        raise ValueError("attach: set weight_decay in the trainer's arguments, as its groups do")
    cls = _class_of(optimizer)
    return cls([torch.zeros(1)], **_hyperparameters(cls, args) | options)


class _Choice(tuple[Any, ...]):
    """The trainer's `optimizer_cls_and_kwargs`, which remembers those that the user had `given`."""

    given: Any = None


def _optim_args(cls: Any, args: Any) -> dict[str, Any]:
    """The trainer's `optim_args`, such as "momentum=0.9, nesterov=True", as keywords."""
    options = {}
    for entry in filter(str.strip, re.split(r",(?=\s*(?:\w+\s*=|$))", args.optim_args or "")):
        name, has_value, text = (part.strip() for part in entry.partition("="))
        if not has_value:
            raise ValueError(f"attach: optim_args must be like 'a=1, b=2', got {args.optim_args!r}")
        try:
            options[name] = ast.literal_eval(text.title() if text.isalpha() else text)
        except (ValueError, SyntaxError):
            options[name] = math.inf if text == "inf" else text
    # The trainer's own AdEMAMix takes its betas one by one.
    betas = _hyperparameters(cls, args).get("betas", ())
    if any(f"beta{k}" in options for k in range(1, len(betas) + 1)) and len(betas) == 3:
        options["betas"] = tuple(options.pop(f"beta{k}", b) for k, b in enumerate(betas, 1))
    return options


def _from_trainer(trainer: Any, given: Any) -> dict[str, Any]:
    """The `params` and `lr` that the user or a subclass would give the trainer's optimizer."""
    choose = trainer.get_optimizer_cls_and_kwargs
    if given is None and choose is transformers.Trainer.get_optimizer_cls_and_kwargs:
        return {}
    args = copy.copy(trainer.args)  # With an optimizer that needs nothing installed.
    args.optim, args.optim_args = type(args.optim)("adamw_torch"), None
    keywords = (given or choose(args, trainer.model))[1]
    names = dict.fromkeys(_GROUP_KEYS, "params") | {"lr": "lr"}
    return {ours: keywords[theirs] for theirs, ours in names.items() if theirs in keywords}


def _check_rule(trainer: Any, cls: Any, options: dict[str, Any]) -> None:
    schema = rule_of(cls).schema
    if trainer.is_deepspeed_enabled and (
        schema.needs_whole_tensors(options) or schema.has_group_state
    ):
        raise ValueError(
            f"attach: {rule_of(cls).name} needs the weights themselves, which DeepSpeed flattens"
        )
    if options.get("relative_step"):
        raise ValueError(
            "attach: with relative_step Adafactor sets its own rate, which the trainer's scheduler "
            "cannot drive. Pass Trainer(optimizers=(adafactor, AdafactorSchedule(adafactor)))"
        )
    rate = trainer.args.learning_rate
    if issubclass(cls, _optimizers.Prodigy) and "lr" not in options and rate < _LEAST_PRODIGY_RATE:
        raise ValueError(
            f"attach: Prodigy multiplies its own estimate by the learning rate, so at {rate} it "
            f"would hardly learn. Set learning_rate=1, or pass lr={rate} here if you mean it"
        )


def _check_can_free_gradients(trainer: Any, in_backward: bool) -> None:
    is_sharded = all(is_dtensor(p) for p in trainer.model.parameters() if p.requires_grad)
    if not hasattr(transformers.Trainer, "_clip_grad_norm"):
        problem = "the Trainer must read them to clip before transformers 5.3. Upgrade it"
    elif not _can_take_over_clipping(trainer):
        problem = "this trainer reads the gradients itself, as under DeepSpeed and FSDP1"
    elif trainer.accelerator.scaler is not None:
        problem = "fp16's GradScaler must see them. Use bf16"
    elif trainer.args.world_size > 1 and not (trainer.is_fsdp_enabled or is_sharded):
        problem = "DDP averages them only afterwards. Use FSDP2"
    elif in_backward and trainer.args.auto_find_batch_size:
        problem = "auto_find_batch_size would retry a step that is half taken. Turn that off"
    else:
        return
    raise ValueError(f"attach: in_backward and offload='all' free gradients early, but {problem}")


def _takes(cls: Any, keyword: str) -> bool:
    arguments = inspect.signature(cls).parameters
    return keyword in arguments or any(own.kind == own.VAR_KEYWORD for own in arguments.values())


def _hyperparameters(cls: Any, args: Any) -> dict[str, Any]:
    """Adam's epsilon goes only where its betas do, as with the trainer's own optimizers."""
    if issubclass(cls, Adafactor):
        return {"lr": args.learning_rate, "scale_parameter": False, "relative_step": False}
    defaults = rule_of(cls).schema.defaults()
    names = {name for name in defaults if _takes(cls, name)}
    betas = (args.adam_beta1, args.adam_beta2, *defaults.get("betas", ())[2:])
    adam = {"betas": betas, "eps": args.adam_epsilon}
    prefix = "adamw_" if "adamw_betas" in names else ""
    taken = {prefix + name: value for name, value in adam.items() if prefix + name in names}
    return {"lr": args.learning_rate, **(taken if f"{prefix}betas" in names else {})}


def _can_take_over_clipping(trainer: Any) -> bool:
    for name in _ClipInStep.replaces:
        function = getattr(getattr(trainer, name, None), "__func__", ...)
        if function not in (
            getattr(cls, name, None) for cls in (transformers.Trainer, _ClipInStep)
        ):
            return False
    if trainer.is_fsdp_enabled:
        return bool(trainer.accelerator.is_fsdp2)
    is_plain = trainer.accelerator.distributed_type.value in _PLAIN_DISTRIBUTIONS
    return is_plain and not transformers.utils.is_sagemaker_mp_enabled()


class _Attached:
    """The optimizer that `attach` makes for a trainer, and the limit that it is to clip to."""

    def __init__(self, trainer: Any, options: dict[str, Any]) -> None:
        self.trainer, self._has_own_limit = trainer, "max_grad_norm" in options
        self.made: Any = None

    def adopt(self, optimizer: Optimizer) -> Optimizer:
        self.made, self._limit = optimizer, optimizer.max_grad_norm or math.inf
        return optimizer

    def optimizer(self) -> Optimizer | None:
        """None if a subclass or the user has put another in its place, or around it."""
        found = self.trainer.optimizer
        while isinstance(found, AcceleratedOptimizer):
            found = found.optimizer
        return self.made if found is self.made else None

    def set_limit(self, optimizer: Optimizer) -> Optimizer:
        """Infinity stands for none, because the trainer logs a norm even then."""
        trainers = 0 if self._has_own_limit else self.trainer.args.max_grad_norm
        limit = min(trainers if trainers > 0 else math.inf, self._limit)
        if optimizer.max_grad_norm != limit:  # A checkpoint may have brought another.
            optimizer.max_grad_norm = limit
        return optimizer


class _Patch(transformers.TrainerCallback):
    """A callback that installs itself, and stands in for the trainer's methods that it names."""

    replaces: tuple[str, ...] = ()

    def __init__(self, attached: _Attached) -> None:
        self._attached, self._trainer = attached, attached.trainer
        self._theirs = {name: getattr(self._trainer, name) for name in self.replaces}
        vars(self._trainer).update({name: getattr(self, name) for name in self.replaces})
        self._trainer.add_callback(self)

    def undo(self) -> None:
        self._trainer.remove_callback(self)
        for name in self.replaces:
            if getattr(self._trainer, name) == getattr(self, name):
                delattr(self._trainer, name)


class _TakesEffect(_Patch):
    """Refuses to train unless the trainer's optimizer is the attached one, or wraps it."""

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        found = [self._trainer.optimizer]
        for _depth in range(4):
            if any(x is self._attached.made is not None for x in found):
                return
            inner = (x for wrapper in found for x in vars(wrapper).values())
            found = [x for x in inner if hasattr(x, "step") and hasattr(x, "__dict__")]
        raise RuntimeError(
            "attach: this trainer has made another optimizer, and would not use the attached "
            "one. If its create_optimizer is overridden, build one of optimcore.torch there. "
            'Under DeepSpeed, delete the "optimizer" block from the config'
        )


class _ClipInStep(_Patch):
    """Stands in for the trainer's two passes over the gradients."""

    replaces = ("_clip_grad_norm", "_get_grad_norm")
    _norm: Array | None = None

    def _clip_grad_norm(self, model: Any) -> Array | None:
        return None if self._attached.optimizer() else self._theirs["_clip_grad_norm"](model)

    def _get_grad_norm(self, model: Any, grad_norm: Array | None = None) -> Array:
        """The trainer asks before the step but logs after it, so this is filled in later."""
        if (optimizer := self._attached.optimizer()) is None:
            return self._theirs["_get_grad_norm"](model, grad_norm)
        self._trainer.accelerator.unscale_gradients()  # Callbacks expect that, under float16.
        self._attached.set_limit(optimizer).last_step = None
        self._norm = torch.full((), math.nan, device="cpu")
        return self._norm

    def on_optimizer_step(self, *_: Any, **__: Any) -> None:
        optimizer = self._attached.optimizer()
        # After an overflow GradScaler does not call the step at all.
        if self._norm is not None and optimizer is not None and optimizer.last_step is not None:
            self._norm.data = optimizer.last_step.grad_norm


class _FreeInBackward(_Patch):
    """Has the optimizer take gradients during the trainer's backward passes."""

    replaces = ("training_step",)
    _handle: InBackward | None = None

    def __init__(self, attached: _Attached, steps: bool, clip: Clip) -> None:
        super().__init__(attached)
        self._steps, self._clip = steps, clip

    def _optimizer(self) -> Optimizer:
        if (optimizer := self._attached.optimizer()) is None:
            raise RuntimeError(
                "attach: in_backward and offload='all' need the trainer to step the attached "
                "optimizer itself, but another has taken its place"
            )
        return self._attached.set_limit(optimizer)

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.on_train_end()
        _check_can_free_gradients(self._trainer, self._steps)
        optimizer = self._optimizer()
        optimizer.zero_grad()  # The trainer clears only the model's, after an error in a last run.
        self._handle = optimizer.step_in_backward(self._clip) if self._steps else None

    def on_train_end(self, *_: Any, **__: Any) -> None:
        if self._handle is not None:
            self._handle.remove()

    def training_step(self, *arguments: Any, **options: Any) -> Any:
        optimizer, is_last = self._optimizer(), self._trainer.accelerator.sync_gradients
        try:
            with contextlib.nullcontext() if is_last else optimizer.accumulating():
                return self._theirs["training_step"](*arguments, **options)
        except BaseException as error:
            if self._handle is not None:
                self._handle.explain(error)
            raise


class _SavesTheAverage(_Patch):
    """Has a schedule-free model hold its average when it is saved, and when training ends."""

    replaces = ("save_model",)

    def save_model(self, *arguments: Any, **options: Any) -> Any:
        self.on_epoch_end()
        return self._theirs["save_model"](*arguments, **options)

    def on_epoch_end(self, *_: Any, **__: Any) -> None:
        """The end of training would be too late: the trainer may have loaded its best model."""
        if self._attached.made is not None:
            self._attached.made.eval()

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._attached.made.train()
