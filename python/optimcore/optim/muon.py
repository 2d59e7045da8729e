"""Muon, for arrays of any library."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal, Unpack

from .. import _core
from .._interrupts import deferred_interrupts
from .._types import Number, Tree
from .base import Optimizer, StepInfo
from .options import Options

Coefficients = Sequence[float] | Sequence[Sequence[float]] | Literal["polar_express"]
AdjustLR = Literal["original", "match_rms_adamw", "spectral_unclamped"] | None


def means_adamw_eps(values: Mapping[str, Any], given: Collection[str]) -> bool:
    """Whether a group that takes AdamW has been given an `eps`, as Muon's reference spells that.

    A group without its own `use_muon` has it from the constructor, and so its `eps` too.
    """
    if values["use_muon"] is not False or "adamw_eps" in given:
        return False
    usual = _core.schemas["Muon"].defaults()
    is_only_eps = values["eps"] != usual["eps"] and values["adamw_eps"] == usual["adamw_eps"]
    return "eps" in given or ("use_muon" not in given and is_only_eps)


class Muon(Optimizer):
    """Orthogonalised momentum for matrices, as in `torch.optim.Muon`, and AdamW for all else.

        m = momentum * m + (1 - momentum) * g
        x = momentum * m + (1 - momentum) * g    # m without nesterov
        x /= max(norm(x), eps)
        A = x @ x.T;  x = a * x + (b * A + c * A @ A) @ x    # ns_steps times
        p = p * (1 - lr * weight_decay) - lr * s * x

    Args:
        ns_coefficients: `(a, b, c)`, or one such for each step, or "polar_express". The last two
            set the number of steps.
        adjust_lr_fn: `s` is `sqrt(max(1, rows / columns))` for None or "original",
            `0.2 * sqrt(max(rows, columns))` for "match_rms_adamw", which suits AdamW's learning
            rates, and `sqrt(rows / columns)` for "spectral_unclamped".
        use_muon: With None, arrays that hold no matrix take AdamW, with the same `lr` and
            `weight_decay`. False sends all to AdamW, and True refuses what holds no matrix.
        adamw_betas: AdamW's `betas`.
        adamw_eps: AdamW's `eps`.
        batch_axes: This many leading axes index separate matrices. The next is the rows, and the
            rest are the columns. None means 0, but refuses arrays of rank 3 as ambiguous.
        split: Cuts the rows into this many equal matrices, or into matrices of the listed sizes.
        normuon_beta: Turns on NorMuon, which divides each row of `x` by the root of its running
            mean square, and then restores the norm of `x`. This is that mean's decay rate.
        cautious_decay: Decay a matrix's weight only where `p * x >= 0`.
        transposed: The weights are stored as `[in, out]`, so `s`, `split` and NorMuon swap rows
            and columns.

    The other arguments are those of `Adam`.

    Example:
        >>> p = np.zeros((2, 2))
        >>> _ = oc.Muon(p, lr=1).step(np.diag([1.0, 10.0]))
        >>> p.diagonal().round(1)  # Both directions move alike.
        array([-0.7, -0.7])
    """

    def __init__(
        self,
        params: Tree,
        lr: Number = 1e-3,
        weight_decay: Number = 0.1,
        momentum: Number = 0.95,
        nesterov: bool = True,
        ns_coefficients: Coefficients = (3.4445, -4.775, 2.0315),
        eps: Number = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: AdjustLR = None,
        *,
        use_muon: bool | None = None,
        adamw_betas: tuple[Number, Number] = (0.9, 0.95),
        adamw_eps: Number = 1e-8,
        batch_axes: int | None = None,
        split: int | Sequence[int] = 1,
        normuon_beta: Number | None = None,
        cautious_decay: bool = False,
        transposed: bool = False,
        **options: Unpack[Options],
    ) -> None:
        self._start(locals())

    def _check_new_group(self, values: dict[str, Any], given: Collection[str]) -> None:
        if means_adamw_eps(values, given):
            raise ValueError("Muon: with use_muon=False, eps has no effect. Set adamw_eps")

    def step(
        self, grads: Tree, *, grad_scale: Number | None = None, grad_norm: Number | None = None
    ) -> StepInfo:
        with deferred_interrupts():  # On the CPU, Python code runs in the middle of the step.
            return super().step(grads, grad_scale=grad_scale, grad_norm=grad_norm)
