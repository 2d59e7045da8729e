"""Optimizers that wrap ours and pass no attributes on: accelerate's, and ZeRO.

`wrapper.max_grad_norm = 1` would only set an attribute that nothing reads. So their classes get
properties that reach an optimizer of ours, and are plain attributes around any other.
"""

import sys
from typing import Any

from ...optim.options import SHARED

_NAMES = (*SHARED, "last_step", "step_in_backward", "accumulating", "ema", "swap_ema")
#: ZeRO's optimizer has only some of the wrapper's parameters, so its norms are not the wrapper's.
_WITH_NORMS = (*_NAMES, "track_norms", "last_norms")
#: Each wrapper's module, its class, the attribute that holds the optimizer, and what it passes on.
_WRAPPERS = (
    ("accelerate.optimizer", "AcceleratedOptimizer", "optimizer", _WITH_NORMS),
    ("torch.distributed.optim", "ZeroRedundancyOptimizer", "optim", _NAMES),
)


class _Forwarded:
    def __init__(self, name: str, inner: str, ours: type) -> None:
        self._name, self._inner, self._ours = name, inner, ours

    def _target(self, wrapper: Any) -> Any:
        inner = vars(wrapper).get(self._inner)
        forwards = isinstance(getattr(type(inner), self._name, None), _Forwarded)
        return inner if forwards or isinstance(inner, self._ours) else None

    def __get__(self, wrapper: Any, _: type) -> Any:
        if wrapper is None:
            return self
        if (target := self._target(wrapper)) is not None:
            return getattr(target, self._name)
        if self._name not in vars(wrapper):
            raise AttributeError(f"{type(wrapper).__name__} has no attribute {self._name!r}")
        return vars(wrapper)[self._name]

    def __set__(self, wrapper: Any, value: Any) -> None:
        if (target := self._target(wrapper)) is None:
            vars(wrapper)[self._name] = value
            return
        setattr(target, self._name, value)
        # ZeRO has groups of its own, which it copies to the optimizer's at each step.
        for group in wrapper.param_groups if self._name in SHARED else ():
            group[self._name] = value


def forward_attributes(ours: type) -> None:
    """Gives the properties to the wrappers that have been imported."""
    for module, name, inner, attributes in _WRAPPERS:
        cls = getattr(sys.modules.get(module), name, None)
        for attribute in attributes if cls is not None else ():
            if not hasattr(cls, attribute):
                setattr(cls, attribute, _Forwarded(attribute, inner, ours))
