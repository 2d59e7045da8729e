"""optimcore inside Hugging Face's Trainer."""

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
from .torch._adafactor import TransformersAdafactor as Adafactor
from .torch._optimizer import Optimizer

__all__ = ["Adafactor", "attach"]

# Pickles then name it by its public path, which never changes.
Adafactor.__module__, Adafactor.__name__, Adafactor.__qualname__ = __name__, *["Adafactor"] * 2

_Trainer = TypeVar("_Trainer", bound=transformers.Trainer)
_CLIPPING_METHODS = ("_clip_grad_norm", "_get_grad_norm")
#: Under these, each rank has whole gradients or DTensors, and calls the optimizer's own `step`.
_PLAIN_DISTRIBUTIONS = ("NO", "MULTI_CPU", "MULTI_GPU")


def attach(trainer: _Trainer, optimizer: str | type = "AdamW", **options: Any) -> _Trainer:
    """Have `trainer` train with one of optimcore's optimizers, and return it.

    The learning rate, betas, epsilon, decay groups and `max_grad_norm` come from the trainer's
    arguments. Clipping moves into the optimizer's step, which also gives the logged `grad_norm`.
    Under DeepSpeed and FSDP1, and in a subclass that clips in its own way, the trainer still clips.
    For Muon, `muon_groups` divides the trainer's groups further.

    Args:
        trainer: A `transformers.Trainer` or any subclass, which has no optimizer yet.
        optimizer: A class of `optimcore.torch`, or its name. But "Adafactor" is this module's, with
            `scale_parameter` and `relative_step` off, as the trainer's own is.
        **options: More arguments for that class, such as `state_dtype`.
    """
    named = vars(_optimizers) | {"Adafactor": Adafactor}
    cls: Any = named.get(optimizer) if isinstance(optimizer, str) else optimizer
    if not (isinstance(cls, type) and issubclass(cls, Optimizer)):
        raise ValueError(f"attach: {optimizer!r} is not an optimizer of optimcore.torch")
    if trainer.optimizer is not None:
        raise ValueError("attach: the trainer already has an optimizer. Attach before training")
    if "weight_decay" in options:
        raise ValueError("attach: set weight_decay in the trainer's arguments, as its groups do")
    schema = _core.schemas[cls._rule]
    if trainer.is_deepspeed_enabled and (schema.needs_whole_tensors or schema.needs_all_tensors):
        raise ValueError(f"attach: {cls._rule} needs whole tensors, which DeepSpeed flattens")
    # Bad options are refused now, and not once training starts.
    cls([torch.zeros(1)], **_hyperparameters(cls, trainer.args) | options)

    trainer.remove_callback(_ClipInStep)
    for name in _CLIPPING_METHODS:  # Those of an earlier call.
        if isinstance(getattr(vars(trainer).get(name), "__self__", None), _ClipInStep):
            delattr(trainer, name)
    clipping = _ClipInStep(trainer, options)

    class Deferred(torch.optim.Optimizer):
        """It reads the trainer's arguments only when training starts, as a search changes them."""

        def __new__(_, groups: list[dict[str, Any]]) -> Any:
            if issubclass(cls, _optimizers.Muon):
                groups = _divided_for_muon(groups, trainer.model)
            return clipping.adopt(cls(groups, **_hyperparameters(cls, trainer.args) | options))

    trainer.optimizer_cls_and_kwargs = Deferred, {}
    if _can_take_over_clipping(trainer):
        clipping.install()
    return trainer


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

    def _optimizer(self) -> Optimizer | None:
        """None if a subclass or the user has put another in its place, or around it."""
        found = self._trainer.optimizer
        while isinstance(found, AcceleratedOptimizer):
            found = found.optimizer
        return self._made if found is self._made else None

    def _limit(self) -> float:
        """Infinity for none, because the trainer logs a norm even then."""
        trainers = 0 if "max_grad_norm" in self._options else self._trainer.args.max_grad_norm
        return min(trainers if trainers > 0 else math.inf, self._own_limit or math.inf)

    def clip(self, model: Any) -> Array | None:
        return self._clip(model) if self._optimizer() is None else None

    def norm(self, model: Any, grad_norm: Array | None = None) -> Array:
        """The trainer asks before the step but logs after it, so this is filled in later."""
        if (optimizer := self._optimizer()) is None:
            return self._measure(model, grad_norm)
        if optimizer.max_grad_norm != self._limit():  # A checkpoint may have brought another.
            optimizer.max_grad_norm = self._limit()
        self._trainer.accelerator.unscale_gradients()  # Callbacks expect that, under float16.
        optimizer.last_step = None
        self._norm = torch.full((), math.nan, device="cpu")
        return self._norm

    def on_optimizer_step(self, *_: Any, **__: Any) -> None:
        optimizer = self._optimizer()
        # After an overflow GradScaler does not call the step at all.
        if self._norm is not None and optimizer is not None and optimizer.last_step is not None:
            self._norm.data = optimizer.last_step.grad_norm
