"""optimcore inside Hugging Face's Trainer."""

import contextlib
import inspect
import math
from collections import defaultdict
from typing import Any, TypeVar

import torch
import transformers
from accelerate.optimizer import AcceleratedOptimizer

from . import _core
from . import torch as _optimizers
from ._types import Array
from ._versions import require_recent
from .torch._adafactor import TransformersAdafactor as Adafactor
from .torch._backward import InBackward
from .torch._measuring import Clip
from .torch._optimizer import Optimizer

require_recent(__name__, "transformers")

__all__ = ["Adafactor", "attach"]

# Pickles then name it by its public path, which never changes.
Adafactor.__module__, Adafactor.__name__, Adafactor.__qualname__ = __name__, *["Adafactor"] * 2

_Trainer = TypeVar("_Trainer", bound=transformers.Trainer)
_CLIPPING_METHODS = ("_clip_grad_norm", "_get_grad_norm")
#: Under these, each rank has whole gradients or DTensors, and calls the optimizer's own `step`.
_PLAIN_DISTRIBUTIONS = ("NO", "MULTI_CPU", "MULTI_GPU")


def attach(
    trainer: _Trainer,
    optimizer: str | type = "AdamW",
    *,
    in_backward: bool = False,
    clip: Clip = None,
    **options: Any,
) -> _Trainer:
    """Have `trainer` train with one of optimcore's optimizers, and return it.

    The learning rate, betas, epsilon, decay groups and `max_grad_norm` come from the trainer's
    arguments. Clipping moves into the optimizer's step, which also gives the logged `grad_norm`.
    Under DeepSpeed and FSDP1, and in a subclass that clips in its own way, the trainer still clips.
    For Muon, `muon_groups` divides the trainer's groups further.

    Args:
        trainer: A `transformers.Trainer` or any subclass, which has no optimizer yet.
        optimizer: A class of `optimcore.torch`, or its name. But "Adafactor" is this module's, with
            `scale_parameter` and `relative_step` off, as the trainer's own is.
        in_backward: Step during the last backward pass of each step, and free the gradients.
        clip: How that applies `max_grad_norm`: "running" or "per_tensor".
        **options: More arguments for that class, such as `state_dtype` or `offload`.
    """
    named = vars(_optimizers) | {"Adafactor": Adafactor}
    cls: Any = named.get(optimizer) if isinstance(optimizer, str) else optimizer
    if not (isinstance(cls, type) and issubclass(cls, Optimizer)):
        raise ValueError(
            f"attach: {optimizer!r} is not an optimizer of optimcore.torch. Name a class, such as "
            "'AdamW8bit'"
        )
    if trainer.optimizer is not None:
        raise ValueError("attach: the trainer already has an optimizer. Attach before training")
    if "weight_decay" in options:
        raise ValueError("attach: set weight_decay in the trainer's arguments, as its groups do")
    schema = _core.schemas[cls._rule]
    if trainer.is_deepspeed_enabled and (schema.needs_whole_tensors or schema.needs_all_tensors):
        raise ValueError(f"attach: {cls._rule} needs whole tensors, which DeepSpeed flattens")
    # Bad options are refused now, and not once training starts.
    trial = cls([torch.zeros(1)], **_hyperparameters(cls, trainer.args) | options)
    clipping = _ClipInStep(trainer, options)
    frees_gradients = in_backward or options.get("offload") == "all"
    if frees_gradients:
        _check_can_free_gradients(trainer)
    if in_backward:
        clipping.adopt(trial).max_grad_norm = clipping.limit()
        trial.step_in_backward(clip).remove()
    elif clip is not None:
        raise ValueError("attach: clip is for in_backward=True. Without that, clipping is exact")

    _undo_earlier_call(trainer)

    class Deferred(torch.optim.Optimizer):
        """It reads the trainer's arguments only when training starts, as a search changes them."""

        def __new__(_, groups: list[dict[str, Any]]) -> Any:
            if issubclass(cls, _optimizers.Muon):
                groups = _divided_for_muon(groups, trainer.model)
            return clipping.adopt(cls(groups, **_hyperparameters(cls, trainer.args) | options))

    trainer.optimizer_cls_and_kwargs = Deferred, {}
    if _can_take_over_clipping(trainer):
        clipping.install()
    if frees_gradients:
        _FreeInBackward(trainer, clipping, in_backward, clip).install()
    return trainer


def _is_ours(method: Any) -> bool:
    return isinstance(getattr(method, "__self__", None), _ClipInStep | _FreeInBackward)


def _undo_earlier_call(trainer: Any) -> None:
    trainer.remove_callback(_ClipInStep)
    trainer.remove_callback(_FreeInBackward)
    for name in (*_CLIPPING_METHODS, "training_step"):
        if _is_ours(vars(trainer).get(name)):
            delattr(trainer, name)


def _check_can_free_gradients(trainer: Any) -> None:
    if not hasattr(transformers.Trainer, "_clip_grad_norm"):
        problem = "the Trainer must read them to clip before transformers 5.3. Upgrade it"
    elif not _can_take_over_clipping(trainer):
        problem = "this trainer reads the gradients itself, as under DeepSpeed and FSDP1"
    elif trainer.accelerator.scaler is not None:
        problem = "fp16's GradScaler must see them. Use bf16"
    elif trainer.args.world_size > 1 and not trainer.is_fsdp_enabled:
        problem = "DDP averages them only afterwards. Use FSDP2"
    else:
        return
    raise ValueError(f"attach: in_backward and offload='all' free gradients early, but {problem}")


def _hyperparameters(cls: Any, args: Any) -> dict[str, Any]:
    """Adam's epsilon goes only where its betas do, as with the trainer's own optimizers."""
    if issubclass(cls, Adafactor):
        return {"lr": args.learning_rate, "scale_parameter": False, "relative_step": False}
    defaults = _core.schemas[cls._rule].defaults()
    names = set(defaults)
    arguments = inspect.signature(cls).parameters
    if not any(argument.kind == argument.VAR_KEYWORD for argument in arguments.values()):
        names &= arguments.keys()
    betas = (args.adam_beta1, args.adam_beta2, *defaults.get("betas", ())[2:])
    adam = {"betas": betas, "eps": args.adam_epsilon}
    prefix = "adamw_" if "adamw_betas" in names else ""
    taken = {prefix + name: value for name, value in adam.items() if prefix + name in names}
    return {"lr": args.learning_rate, **(taken if f"{prefix}betas" in names else {})}


def _divided_for_muon(groups: list[dict[str, Any]], model: Any) -> list[dict[str, Any]]:
    """Divides each of the trainer's groups as `muon_groups` does."""
    kinds = [*_optimizers.muon_groups(model), {"params": []}]  # The last is for outsiders.
    kind_of = {param: k for k, kind in enumerate(kinds) for param in kind["params"]}
    divided = []
    for group in groups:
        members = defaultdict(list)
        for param in group["params"]:
            members[kind_of.get(param, -1)].append(param)
        divided += [group | kinds[k] | {"params": members[k]} for k in sorted(members)]
    return divided


def _can_take_over_clipping(trainer: Any) -> bool:
    for name in _CLIPPING_METHODS:
        method = getattr(trainer, name, None)
        if _is_ours(method):
            continue
        if (
            method is None
            or getattr(method, "__func__", None) is not vars(transformers.Trainer)[name]
        ):
            return False
    if trainer.is_fsdp_enabled:
        return bool(trainer.accelerator.is_fsdp2)
    is_plain = trainer.accelerator.distributed_type.value in _PLAIN_DISTRIBUTIONS
    return is_plain and not transformers.utils.is_sagemaker_mp_enabled()


class _ClipInStep(transformers.TrainerCallback):
    """Stands in for the trainer's two passes over the gradients."""

    def __init__(self, trainer: Any, options: dict[str, Any]) -> None:
        self._trainer, self._options = trainer, options
        self._made: Optimizer | None = None
        self._own_limit: float | None = None
        self._norm: Array | None = None

    def install(self) -> None:
        trainer = self._trainer
        self._clip, self._measure = trainer._clip_grad_norm, trainer._get_grad_norm
        trainer._clip_grad_norm, trainer._get_grad_norm = self.clip, self.norm
        trainer.add_callback(self)

    def adopt(self, optimizer: Optimizer) -> Optimizer:
        self._made, self._own_limit = optimizer, optimizer.max_grad_norm
        return optimizer

    def optimizer(self) -> Optimizer | None:
        """None if a subclass or the user has put another in its place, or around it."""
        found = self._trainer.optimizer
        while isinstance(found, AcceleratedOptimizer):
            found = found.optimizer
        return self._made if found is self._made else None

    def limit(self) -> float:
        """Infinity for none, because the trainer logs a norm even then."""
        trainers = 0 if "max_grad_norm" in self._options else self._trainer.args.max_grad_norm
        return min(trainers if trainers > 0 else math.inf, self._own_limit or math.inf)

    def set_limit(self, optimizer: Optimizer) -> None:
        if optimizer.max_grad_norm != self.limit():  # A checkpoint may have brought another.
            optimizer.max_grad_norm = self.limit()

    def clip(self, model: Any) -> Array | None:
        return self._clip(model) if self.optimizer() is None else None

    def norm(self, model: Any, grad_norm: Array | None = None) -> Array:
        """The trainer asks before the step but logs after it, so this is filled in later."""
        if (optimizer := self.optimizer()) is None:
            return self._measure(model, grad_norm)
        self.set_limit(optimizer)
        self._trainer.accelerator.unscale_gradients()  # Callbacks expect that, under float16.
        optimizer.last_step = None
        self._norm = torch.full((), math.nan, device="cpu")
        return self._norm

    def on_optimizer_step(self, *_: Any, **__: Any) -> None:
        optimizer = self.optimizer()
        # After an overflow GradScaler does not call the step at all.
        if self._norm is not None and optimizer is not None and optimizer.last_step is not None:
            self._norm.data = optimizer.last_step.grad_norm


class _FreeInBackward(transformers.TrainerCallback):
    """Has the optimizer take gradients during the trainer's backward passes."""

    def __init__(self, trainer: Any, clipping: _ClipInStep, steps: bool, clip: Clip) -> None:
        self._trainer, self._clipping, self._steps, self._clip = trainer, clipping, steps, clip
        self._handle: InBackward | None = None

    def install(self) -> None:
        self._training_step = self._trainer.training_step
        self._trainer.training_step = self.training_step
        self._trainer.add_callback(self)

    def _optimizer(self) -> Optimizer:
        if (optimizer := self._clipping.optimizer()) is None:
            raise RuntimeError(
                "attach: in_backward and offload='all' need the trainer to step the attached "
                "optimizer itself, but another has taken its place"
            )
        return optimizer

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.on_train_end()
        optimizer = self._optimizer()
        optimizer.zero_grad()  # The trainer clears only the model's, after an error in a last run.
        self._clipping.set_limit(optimizer)
        if self._steps:
            self._handle = optimizer.step_in_backward(self._clip)

    def on_train_end(self, *_: Any, **__: Any) -> None:
        if self._handle is not None:
            self._handle.remove()

    def training_step(self, *arguments: Any, **options: Any) -> Any:
        optimizer = self._optimizer()
        self._clipping.set_limit(optimizer)
        is_last = self._trainer.accelerator.sync_gradients
        try:
            with contextlib.nullcontext() if is_last else optimizer.accumulating():
                return self._training_step(*arguments, **options)
        except BaseException as error:
            optimizer._gradient_hooks().explain(error)
            raise
