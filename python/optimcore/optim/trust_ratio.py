"""Optimizers that scale each tensor's step by a ratio of its norms."""

from typing import Literal, Unpack

from .._types import Number, Tree
from .base import Optimizer
from .options import Options


class LAMB(Optimizer):
    """Adam's direction, scaled for each tensor by the ratio of two norms.

        u = m_hat / (sqrt(v_hat) + eps) + weight_decay * p
        p -= lr * min(norm(p) / norm(u), max_trust_ratio) * u    # 1 if either norm is 0

    Args:
        max_trust_ratio: The cap on the ratio. With None this is `optax.lamb`.
        adapt: Which tensors take the ratio: "always", "never", or "decayed" for those with
            weight decay, as in apex and timm.
        use_adam: If false, `u = m_hat + weight_decay * p`, and no second moment is kept.

    The moments and the other arguments are those of `Adam`.

    Example:
        >>> p = np.array([30.0, 40.0])
        >>> _ = oc.LAMB(p, lr=0.01, weight_decay=0, max_trust_ratio=None).step(np.ones(2))
        >>> p.round(3)
        array([29.646, 39.646])
    """

    def __init__(
        self,
        params: Tree,
        lr: Number = 1e-3,
        betas: tuple[Number, Number] = (0.9, 0.999),
        eps: Number = 1e-6,
        weight_decay: Number = 0.01,
        max_trust_ratio: Number | None = 10.0,
        adapt: Literal["always", "decayed", "never"] = "always",
        use_adam: bool = True,
        **options: Unpack[Options],
    ) -> None:
        self._start(locals())


class LARS(Optimizer):
    """SGD with momentum, scaled for each tensor by the ratio of two norms.

    With `d = g + weight_decay * p`, and `q = 1` if either norm is 0:

        timm:   q = trust_coefficient * norm(p) / (norm(g) + weight_decay * norm(p) + eps)
                buffer = momentum * buffer + q * d;  p -= lr * buffer
        optax:  q = trust_coefficient * norm(p) / (norm(d) + eps)
                buffer = momentum * buffer + lr * q * d;  p -= buffer

    Args:
        trust_coefficient: The share of its own norm that a weight moves by, at `lr=1`.
        adapt: Which tensors take `q`, as in `LAMB`.
        trust_clip: Use `min(q / lr, 1)`, as LARC does. Only for the "timm" variant.
        variant: Whose formula to follow.

    The other arguments are those of `SGD`.

    Example:
        >>> p = np.array([3.0, 4.0])
        >>> _ = oc.LARS(p, lr=1, weight_decay=0.1, trust_coefficient=0.01).step(np.array([4.0, -3]))
        >>> p.round(4)
        array([2.9609, 4.0236])
    """

    def __init__(
        self,
        params: Tree,
        lr: Number = 0.1,
        momentum: Number = 0.9,
        weight_decay: Number = 1e-4,
        trust_coefficient: Number = 1e-3,
        eps: Number = 1e-8,
        nesterov: bool = False,
        adapt: Literal["always", "decayed", "never"] = "always",
        trust_clip: bool = False,
        variant: Literal["timm", "optax"] = "timm",
        **options: Unpack[Options],
    ) -> None:
        self._start(locals())
