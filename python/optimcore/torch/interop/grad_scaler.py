"""Taking over GradScaler's unscaling and skipping, where that is safe.

An optimizer that claims `_step_supports_amp_scaling` gets its gradients still scaled, with
`grad_scale` and `found_inf` as attributes, and the scaler need not wait for the GPU. But trainers
read the claim too, and then leave gradients scaled for their hooks or miss a skipped step. So we
make it only to a scaler that is about to call our own `step`.
"""

import functools
import inspect
import itertools
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from ..._types import Array
from ..distributed.dtensor import local
from .torch_internals import at_end_of_backward, callers

#: Under this key an optimizer notes a wrapper that a scaler took for the optimizer itself.
_WRAPPER = "_scaled_wrapper"


class SupportsAmpScaling:
    """The value of `_step_supports_amp_scaling`. Setting that attribute overrides it."""

    def __init__(self, own_step: Callable[..., Any], check: Callable[[Any], None]) -> None:
        """`check(optimizer)` raises if no scaler can work with it."""
        self._own_step, self._check = own_step, check

    def __get__(self, optimizer: Any, owner: type) -> bool:
        if optimizer is None:
            return False
        fused = optimizer.defaults.get("fused")
        scaler, given = _asking_scaler()
        if scaler is not None:
            self._check(optimizer)
        if scaler is not None and has_step_hooks(optimizer):
            return _claims_despite_hooks(optimizer, given)
        # A subclass with its own `unscale_`, such as FSDP's, agrees on a skip across ranks there.
        is_direct = given is optimizer and type(scaler).unscale_ is torch.amp.GradScaler.unscale_
        if is_direct and fused is not False:
            step = inspect.unwrap(optimizer.step)
            if getattr(step, "__func__", step) is self._own_step:
                return True
        if fused and (given is None or given is optimizer):
            return True
        return (fused is not False or is_direct) and _claims_for_float16(optimizer, given)


def has_step_hooks(optimizer: Any) -> bool:
    own = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    return bool(own or _global_optimizer_pre_hooks or _global_optimizer_post_hooks)


def _claims_for_float16(optimizer: Any, given: Any) -> bool:
    """A scaler would raise rather than unscale float16 gradients."""
    dtypes = (param.dtype for group in optimizer.param_groups for param in group["params"])
    if torch.float16 not in dtypes:
        return False
    if given is not None and given is not optimizer:
        vars(optimizer)[_WRAPPER] = given
    return True


def _claims_despite_hooks(optimizer: Any, given: Any) -> bool:
    """Step hooks expect unscaled gradients, so the scaler unscales them if it can."""
    if not _claims_for_float16(optimizer, given):
        return False
    if optimizer._optimizer_step_pre_hooks or _global_optimizer_pre_hooks:
        raise RuntimeError(
            "a step pre-hook would see scaled gradients, as float16 cannot hold unscaled ones. "
            "Clip with max_grad_norm and remove the hook, or keep the weights in float32"
        )
    return True


def unscale_for_post_hooks(optimizer: Any) -> None:
    """After a step that was handed scaled gradients. torch's fused optimizers do this too."""
    scale, _ = handed_over(vars(optimizer))
    assert scale is not None
    for group in optimizer.param_groups:
        for grad in (local(param.grad) for param in group["params"] if param.grad is not None):
            grad.detach().copy_(grad.float() / scale.to(grad.device))


def _asking_scaler() -> tuple[Any, Any]:
    """The GradScaler whose `step` is reading the attribute, and what that was given to step."""
    outside = itertools.islice(callers(), 1, None)
    frame = next((own for own in outside if not own.f_code.co_name.startswith("__getattr")), None)
    if frame is None or frame.f_code is not torch.amp.GradScaler.step.__code__:
        return None, None
    return frame.f_locals["self"], frame.f_locals["optimizer"]


def handed_over(attributes: Mapping[str, Any]) -> tuple[Array | None, Array | None]:
    """The `grad_scale` and `found_inf` that a scaler has set, given an optimizer's `vars`."""
    if _WRAPPER in attributes:
        attributes = {**attributes, **vars(attributes[_WRAPPER])}
    if "grad_scale" not in attributes and "found_inf" not in attributes:
        return None, None
    return _single(attributes.get("grad_scale")), _single(attributes.get("found_inf"))


def _single(number: Any) -> Any:
    return local(number).reshape(()) if torch.is_tensor(number) and number.numel() == 1 else number


class ScaledPass:
    """Tells whether the backward pass that is running came through a GradScaler's `scale`.

    Stepping in backward must know that before it moves a weight, long before the scaler's `step`.
    torch has no way to ask, so `scale` is wrapped. It does nothing more while no one is watching.
    """

    def __init__(self) -> None:
        self._is_scaled = False

    def watch(self) -> None:
        _wrap_scale(torch.amp.GradScaler)
        _WATCHING.add(self)

    def unwatch(self) -> None:
        _WATCHING.discard(self)

    def take(self) -> bool:
        """The answer, which is then forgotten."""
        is_scaled, self._is_scaled = self._is_scaled, False
        return is_scaled


_WATCHING: weakref.WeakSet[ScaledPass] = weakref.WeakSet()


def _note_scaled_pass(_: Array) -> None:
    for watcher in _WATCHING:
        watcher._is_scaled = True
        at_end_of_backward(watcher.take)


def _wrap_scale(cls: Any) -> None:
    """In this class of scaler, and in any subclass that has its own, as FSDP's does."""
    for subclass in cls.__subclasses__():
        _wrap_scale(subclass)
    original = vars(cls).get("scale")
    if original is None or hasattr(original, "notes_scaled_pass"):
        return

    @functools.wraps(original)
    def scale(self: Any, outputs: Any) -> Any:
        scaled = original(self, outputs)
        if _WATCHING and self.is_enabled():
            for output in torch.utils._pytree.tree_leaves(scaled):
                if torch.is_tensor(output) and output.requires_grad:
                    output.register_hook(_note_scaled_pass)
        return scaled

    vars(scale)["notes_scaled_pass"] = True
    cls.scale = scale
