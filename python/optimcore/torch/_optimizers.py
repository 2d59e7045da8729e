"""The optimizers. Their formulas and options are those of the classes in `optimcore`."""

from typing import Any, ClassVar, Literal, Unpack

import torch

from .._types import Number
from ._optimizer import KEYWORDS, Optimizer, TorchOptions
from .interop import bitsandbytes

__all__ = [
    "LAMB",
    "LARS",
    "SGD",
    "AdEMAMix",
    "Adagrad",
    "Adam",
    "AdamW",
    "AdamW8bit",
    "Lion",
    "NAdam",
    "RAdam",
    "RMSprop",
]

Pair = tuple[Number, Number]
Adapt = Literal["always", "decayed", "never"]


class Adam(Optimizer):
    """`torch.optim.Adam`, with the options of `optimcore.Adam`."""

    _rule = "Adam"

    def __init__(
        self,
        params: Any,
        lr: Number = 1e-3,
        betas: Pair = (0.9, 0.999),
        eps: Number = 1e-8,
        weight_decay: Number = 0.0,
        amsgrad: bool = False,
        *,
        decoupled_weight_decay: bool = False,
        **options: Unpack[TorchOptions],
    ) -> None:
        self._start(locals())

    @staticmethod
    def _rule_of(group: dict[str, Any]) -> str:
        return "AdamW" if group["decoupled_weight_decay"] else "Adam"


class AdamW(Optimizer):
    """`torch.optim.AdamW`, with the options of `optimcore.AdamW`."""

    _rule = "AdamW"
    _constants: ClassVar = {"decoupled_weight_decay": True}

    def __init__(
        self,
        params: Any,
        lr: Number = 1e-3,
        betas: Pair = (0.9, 0.999),
        eps: Number = 1e-8,
        weight_decay: Number = 0.01,
        amsgrad: bool = False,
        **options: Unpack[TorchOptions],
    ) -> None:
        self._start(locals())


class AdamW8bit(AdamW):
    """`bitsandbytes.optim.AdamW8bit`: `AdamW` with int8 state and stochastic rounding.

    Tensors with fewer than `min_8bit_size` elements keep float32 moments. `optim_bits`, `args`,
    `is_paged`, `percentile_clipping` and `block_wise` must keep their defaults. It loads
    bitsandbytes' checkpoints, and those of any AdamW.
    """

    _keywords: ClassVar = KEYWORDS | {"state_dtype": "int8", "weight_update": "stochastic"}

    def __init__(
        self,
        params: Any,
        lr: Number = 1e-3,
        betas: Pair = (0.9, 0.999),
        eps: Number = 1e-8,
        weight_decay: Number = 0.01,
        amsgrad: bool = False,
        optim_bits: int = 32,
        args: None = None,
        min_8bit_size: int = 4096,
        is_paged: bool = False,
        *,
        percentile_clipping: int = 100,
        block_wise: bool = True,
        **options: Unpack[TorchOptions],
    ) -> None:
        arguments = dict(locals())
        for name in bitsandbytes.FIXED_ARGUMENTS:
            bitsandbytes.check_fixed("AdamW8bit", name, arguments.pop(name))
        self._start(arguments)

    def _translated(self, saved: dict[str, Any]) -> dict[str, Any]:
        return bitsandbytes.translated("AdamW8bit", saved, self.param_groups)


class AdEMAMix(Optimizer):
    """`bitsandbytes.optim.AdEMAMix`, with the options of `optimcore.AdEMAMix`.

    `optim_bits=8` means `state_dtype="int8"`. Tensors with fewer than `min_8bit_size` elements keep
    float32 moments, and `is_paged` must be False. It loads all of bitsandbytes' checkpoints.
    """

    _rule = "AdEMAMix"

    def __init__(
        self,
        params: Any,
        lr: Number = 1e-3,
        betas: tuple[Number, Number, Number] = (0.9, 0.999, 0.9999),
        alpha: Number = 5.0,
        t_alpha: Number | None = None,
        t_beta3: Number | None = None,
        eps: Number = 1e-8,
        weight_decay: Number = 0.01,
        optim_bits: Literal[8, 32] = 32,
        min_8bit_size: int = 4096,
        is_paged: bool = False,
        **options: Unpack[TorchOptions],
    ) -> None:
        arguments = dict(locals())
        bitsandbytes.check_fixed(self._rule, "is_paged", arguments.pop("is_paged"))
        if arguments.pop("optim_bits") not in (8, 32):
            raise ValueError(f"AdEMAMix: optim_bits must be 8 or 32, got {optim_bits!r}")
        if optim_bits == 8 and options.setdefault("state_dtype", "int8") != "int8":
            raise ValueError("AdEMAMix: optim_bits=8 means state_dtype='int8', so pass only one")
        self._start(arguments)

    def _translated(self, saved: dict[str, Any]) -> dict[str, Any]:
        return bitsandbytes.translated(self._rule, saved, self.param_groups)


class NAdam(Optimizer):
    """`torch.optim.NAdam`, with the options of `optimcore.NAdam`."""

    _rule = "NAdam"

    def __init__(
        self,
        params: Any,
        lr: Number = 2e-3,
        betas: Pair = (0.9, 0.999),
        eps: Number = 1e-8,
        weight_decay: Number = 0.0,
        momentum_decay: Number = 4e-3,
        decoupled_weight_decay: bool = False,
        **options: Unpack[TorchOptions],
    ) -> None:
        self._start(locals())


class RAdam(Optimizer):
    """`torch.optim.RAdam`, with the options of `optimcore.RAdam`."""

    _rule = "RAdam"

    def __init__(
        self,
        params: Any,
        lr: Number = 1e-3,
        betas: Pair = (0.9, 0.999),
        eps: Number = 1e-8,
        weight_decay: Number = 0.0,
        decoupled_weight_decay: bool = False,
        **options: Unpack[TorchOptions],
    ) -> None:
        self._start(locals())


class SGD(Optimizer):
    """`torch.optim.SGD`, with the options of `optimcore.SGD`."""

    _rule = "SGD"

    def __init__(
        self,
        params: Any,
        lr: Number = 1e-3,
        momentum: Number = 0.0,
        dampening: Number = 0.0,
        weight_decay: Number = 0.0,
        nesterov: bool = False,
        **options: Unpack[TorchOptions],
    ) -> None:
        self._start(locals())

    @staticmethod
    def _for_sparse(group: dict[str, Any]) -> dict[str, Any]:
        return {}


class LAMB(Optimizer):
    """`optimcore.LAMB` as a torch optimizer."""

    _rule = "LAMB"

    def __init__(
        self,
        params: Any,
        lr: Number = 1e-3,
        betas: Pair = (0.9, 0.999),
        eps: Number = 1e-6,
        weight_decay: Number = 0.01,
        max_trust_ratio: Number | None = 10.0,
        adapt: Adapt = "always",
        use_adam: bool = True,
        **options: Unpack[TorchOptions],
    ) -> None:
        self._start(locals())


class LARS(Optimizer):
    """`optimcore.LARS` as a torch optimizer."""

    _rule = "LARS"

    def __init__(
        self,
        params: Any,
        lr: Number = 0.1,
        momentum: Number = 0.9,
        weight_decay: Number = 1e-4,
        trust_coefficient: Number = 1e-3,
        eps: Number = 1e-8,
        nesterov: bool = False,
        adapt: Adapt = "always",
        trust_clip: bool = False,
        variant: Literal["timm", "optax"] = "timm",
        **options: Unpack[TorchOptions],
    ) -> None:
        self._start(locals())


class Lion(Optimizer):
    """`optimcore.Lion` as a torch optimizer."""

    _rule = "Lion"

    def __init__(
        self,
        params: Any,
        lr: Number = 1e-4,
        betas: Pair = (0.9, 0.99),
        weight_decay: Number = 0.0,
        **options: Unpack[TorchOptions],
    ) -> None:
        self._start(locals())


class RMSprop(Optimizer):
    """`torch.optim.RMSprop`, with the options of `optimcore.RMSprop`."""

    _rule = "RMSprop"

    def __init__(
        self,
        params: Any,
        lr: Number = 1e-2,
        alpha: Number = 0.99,
        eps: Number = 1e-8,
        weight_decay: Number = 0.0,
        momentum: Number = 0.0,
        centered: bool = False,
        **options: Unpack[TorchOptions],
    ) -> None:
        self._start(locals())


class Adagrad(Optimizer):
    """`torch.optim.Adagrad`, with the options of `optimcore.Adagrad`."""

    _rule = "Adagrad"

    def __init__(
        self,
        params: Any,
        lr: Number = 1e-2,
        lr_decay: Number = 0.0,
        weight_decay: Number = 0.0,
        initial_accumulator_value: Number = 0.0,
        eps: Number = 1e-10,
        **options: Unpack[TorchOptions],
    ) -> None:
        self._start(locals())

    @staticmethod
    def _for_sparse(group: dict[str, Any]) -> dict[str, Any]:
        """Without an `eps`, elements that never had a gradient would divide zero by zero."""
        return {"eps": group["eps"] or torch.finfo(torch.float32).tiny}

    def share_memory(self) -> None:
        """Move the state to shared memory, for processes that train the same model."""
        with self._lock:
            self._make_state(self._members())
            for state in self.state.values():
                for tensor in state.values():
                    tensor.share_memory_()
