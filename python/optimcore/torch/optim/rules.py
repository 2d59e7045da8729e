"""The element-wise optimizers. Most have the constructor of their namesake in `optimcore`."""

from dataclasses import replace
from functools import partial
from typing import Any, Literal, Unpack

import torch

from ..._types import Number
from ...optim import elementwise, trust_ratio
from ...optim.options import Options
from ..interop import bitsandbytes
from .base import Optimizer
from .rule import KEYWORDS, Rule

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


class Adam(Optimizer):
    """`torch.optim.Adam`, with the options of `optimcore.Adam`."""

    _rule = Rule("Adam", lambda group: "AdamW" if group["decoupled_weight_decay"] else "Adam")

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
        **options: Unpack[Options],
    ) -> None:
        self._start(locals())


_ADAMW = Rule("AdamW", constants={"decoupled_weight_decay": True})


class AdamW(Optimizer):
    """`torch.optim.AdamW`, with the options of `optimcore.AdamW`."""

    _rule = _ADAMW
    __init__ = elementwise.AdamW.__init__


class AdamW8bit(AdamW):
    """`bitsandbytes.optim.AdamW8bit`: `AdamW` with int8 state and stochastic rounding.

    Tensors with fewer than `min_8bit_size` elements keep float32 moments. `optim_bits`, `args`,
    `is_paged`, `percentile_clipping` and `block_wise` must keep their defaults. It loads
    bitsandbytes' checkpoints, and those of any AdamW.
    """

    _rule = replace(
        _ADAMW,
        keywords=KEYWORDS | {"state_dtype": "int8", "weight_update": "stochastic"},
        translated=partial(bitsandbytes.translated, "AdamW8bit"),
    )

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
        **options: Unpack[Options],
    ) -> None:
        arguments = dict(locals())
        for name in bitsandbytes.FIXED_ARGUMENTS:
            bitsandbytes.check_fixed("AdamW8bit", name, arguments.pop(name))
        self._start(arguments)


class AdEMAMix(Optimizer):
    """`bitsandbytes.optim.AdEMAMix`, with the options of `optimcore.AdEMAMix`.

    `optim_bits=8` means `state_dtype="int8"`. Tensors with fewer than `min_8bit_size` elements keep
    float32 moments, and `is_paged` must be False. It loads all of bitsandbytes' checkpoints.
    """

    _rule = Rule("AdEMAMix", translated=partial(bitsandbytes.translated, "AdEMAMix"))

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
        **options: Unpack[Options],
    ) -> None:
        arguments = dict(locals())
        bitsandbytes.check_fixed("AdEMAMix", "is_paged", arguments.pop("is_paged"))
        if arguments.pop("optim_bits") not in (8, 32):
            raise ValueError(f"AdEMAMix: optim_bits must be 8 or 32, got {optim_bits!r}")
        if optim_bits == 8 and options.setdefault("state_dtype", "int8") != "int8":
            raise ValueError("AdEMAMix: optim_bits=8 means state_dtype='int8', so pass only one")
        self._start(arguments)


class NAdam(Optimizer):
    """`torch.optim.NAdam`, with the options of `optimcore.NAdam`."""

    _rule = Rule("NAdam")
    __init__ = elementwise.NAdam.__init__


class RAdam(Optimizer):
    """`torch.optim.RAdam`, with the options of `optimcore.RAdam`."""

    _rule = Rule("RAdam")
    __init__ = elementwise.RAdam.__init__


class SGD(Optimizer):
    """`torch.optim.SGD`, with the options of `optimcore.SGD`."""

    _rule = Rule("SGD", for_sparse=lambda _: {})
    __init__ = elementwise.SGD.__init__


class LAMB(Optimizer):
    """`optimcore.LAMB` as a torch optimizer."""

    _rule = Rule("LAMB")
    __init__ = trust_ratio.LAMB.__init__


class LARS(Optimizer):
    """`optimcore.LARS` as a torch optimizer."""

    _rule = Rule("LARS")
    __init__ = trust_ratio.LARS.__init__


class Lion(Optimizer):
    """`optimcore.Lion` as a torch optimizer."""

    _rule = Rule("Lion")
    __init__ = elementwise.Lion.__init__


class RMSprop(Optimizer):
    """`torch.optim.RMSprop`, with the options of `optimcore.RMSprop`."""

    _rule = Rule("RMSprop")
    __init__ = elementwise.RMSprop.__init__


class Adagrad(Optimizer):
    """`torch.optim.Adagrad`, with the options of `optimcore.Adagrad`."""

    # Without an `eps`, rows that never had a gradient would divide zero by zero.
    _rule = Rule(
        "Adagrad", for_sparse=lambda g: {"eps": g["eps"] or torch.finfo(torch.float32).tiny}
    )
    __init__ = elementwise.Adagrad.__init__

    def share_memory(self) -> None:
        """Move the state to shared memory, for processes that train the same model."""
        with self._stepper.lock:
            self._stepper.make_state(self._stepper.members())
            for state in self.state.values():
                for tensor in state.values():
                    tensor.share_memory_()
