"""The optimizers, with optax's arguments.

Each also takes `max_grad_norm` and `skip_nonfinite`, as the classes in `optimcore` do, and returns
an `optax.GradientTransformation` that has `apply(grads, state, params) -> (params, state)` too.
"""

from typing import Any

from .._types import Number
from . import _ffi
from ._step import Optimizer, Transformation

#: optax's options that the core lacks. Only their defaults, all false, are accepted.
_LACKING = ("eps_root", "mu_dtype", "accumulator_dtype")
_MASKED: dict[str, dict[str, Any]] = {
    "mask": {"weight_decay": 0},
    "weight_decay_mask": {"weight_decay": 0},
    "trust_ratio_mask": {"adapt": "never"},
}


def _make(rule: str, arguments: dict[str, Any], **fixed: Any) -> Transformation:
    """From the `locals()` of one of the functions below."""
    options = dict(arguments)
    own = [options.pop(name) for name in ("learning_rate", "max_grad_norm", "skip_nonfinite")]
    masks = {
        name: (options.pop(name), change) for name, change in _MASKED.items() if name in options
    }
    for name in (*_LACKING, *["nesterov"] * rule.startswith("Adam")):
        value = options.pop(name, None)
        if name == "eps_root":
            _ffi.static(f"{rule.lower()}: {name}", value)
        if value is not None and value != 0:
            raise ValueError(f"{rule.lower()}: {name} is not supported, got {value!r}")
    for name, value in options.items():
        _ffi.static(f"{rule.lower()}: {name}", value)
    if "b1" in options:
        options["betas"] = options.pop("b1"), options.pop("b2")
    if "momentum" in options and not options["momentum"]:
        options.update(momentum=0, nesterov=False)
    return Optimizer(rule, own[0], options | fixed, own[1], bool(own[2]), masks).transformation()


def adam(
    learning_rate: Any,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    eps_root: float = 0.0,
    mu_dtype: Any = None,
    *,
    nesterov: bool = False,
    max_grad_norm: Number | None = None,
    skip_nonfinite: bool = False,
) -> Transformation:
    """`optax.adam`."""
    return _make("Adam", locals())


def adamw(
    learning_rate: Any,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    eps_root: float = 0.0,
    mu_dtype: Any = None,
    weight_decay: float = 1e-4,
    mask: Any = None,
    *,
    nesterov: bool = False,
    max_grad_norm: Number | None = None,
    skip_nonfinite: bool = False,
) -> Transformation:
    """`optax.adamw`."""
    return _make("AdamW", locals())


def sgd(
    learning_rate: Any,
    momentum: float | None = None,
    nesterov: bool = False,
    accumulator_dtype: Any = None,
    *,
    max_grad_norm: Number | None = None,
    skip_nonfinite: bool = False,
) -> Transformation:
    """`optax.sgd`."""
    return _make("SGD", locals())


def lamb(
    learning_rate: Any,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-6,
    eps_root: float = 0.0,
    weight_decay: float = 0.0,
    mask: Any = None,
    *,
    max_grad_norm: Number | None = None,
    skip_nonfinite: bool = False,
) -> Transformation:
    """`optax.lamb`."""
    return _make("LAMB", locals(), max_trust_ratio=None)


def lars(
    learning_rate: Any,
    weight_decay: float = 0.0,
    weight_decay_mask: Any = True,
    trust_coefficient: float = 1e-3,
    eps: float = 0.0,
    trust_ratio_mask: Any = True,
    momentum: float = 0.9,
    nesterov: bool = False,
    *,
    max_grad_norm: Number | None = None,
    skip_nonfinite: bool = False,
) -> Transformation:
    """`optax.lars`."""
    return _make("LARS", locals(), variant="optax")


def lion(
    learning_rate: Any,
    b1: float = 0.9,
    b2: float = 0.99,
    mu_dtype: Any = None,
    weight_decay: float = 1e-3,
    mask: Any = None,
    *,
    max_grad_norm: Number | None = None,
    skip_nonfinite: bool = False,
) -> Transformation:
    """`optax.lion`."""
    return _make("Lion", locals())
