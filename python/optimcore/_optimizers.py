"""The optimizers: each names a rule of the core and gives its defaults."""

from ._optimizer import Optimizer
from ._types import Number, Tree


class Adam(Optimizer):
    """Adam, as `torch.optim.Adam` computes it.

        g += weight_decay * p
        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g**2
        p -= lr * m_hat / (sqrt(v_hat) + eps)

    Args:
        params: A tree of arrays, which steps change in place. It may hold `Group`s.
        lr: The learning rate. A 0-d array is read at each step, where it lives.
        betas: The decay rates of the two moments.
        eps: Added to the denominator.
        weight_decay: The L2 penalty.
        amsgrad: Divide by the largest `v` so far.
        max_grad_norm: Clip by the L2 norm of all gradients, inside the step.
        skip_nonfinite: Change nothing in a step with a NaN or infinite gradient.
        maximize: Ascend.

    Example:
        >>> p = np.array([1.0, 2.0])
        >>> _ = oc.Adam(p, lr=0.01).step(np.array([0.1, -0.2]))
        >>> p.round(4)
        array([0.99, 2.01])
    """

    __slots__ = ()
    _rule = "Adam"
    _fixed = ("amsgrad",)

    def __init__(
        self,
        params: Tree,
        lr: Number = 1e-3,
        betas: tuple[Number, Number] = (0.9, 0.999),
        eps: Number = 1e-8,
        weight_decay: Number = 0.0,
        amsgrad: bool = False,
        *,
        max_grad_norm: Number | None = None,
        skip_nonfinite: bool = False,
        maximize: bool = False,
    ) -> None:
        self._start(locals())


class AdamW(Optimizer):
    """Adam with decoupled weight decay, as `torch.optim.AdamW` computes it.

        p -= lr * (m_hat / (sqrt(v_hat) + eps) + weight_decay * p)

    The moments and the arguments are those of `Adam`.

    Example:
        >>> params = {"w": np.ones(2, np.float32)}
        >>> opt = oc.AdamW(params, lr=0.1, max_grad_norm=1.0)
        >>> float(opt.step({"w": np.array([3, 4], np.float32)}).grad_norm)
        5.0
    """

    __slots__ = ()
    _rule = "AdamW"
    _fixed = ("amsgrad",)

    def __init__(
        self,
        params: Tree,
        lr: Number = 1e-3,
        betas: tuple[Number, Number] = (0.9, 0.999),
        eps: Number = 1e-8,
        weight_decay: Number = 0.01,
        amsgrad: bool = False,
        *,
        max_grad_norm: Number | None = None,
        skip_nonfinite: bool = False,
        maximize: bool = False,
    ) -> None:
        self._start(locals())


class SGD(Optimizer):
    """Stochastic gradient descent, as `torch.optim.SGD` computes it.

        g += weight_decay * p
        buffer = momentum * buffer + (1 - dampening) * g    # just g in the first step
        p -= lr * (g + momentum * buffer if nesterov else buffer)

    Args:
        momentum: With 0, no state is kept and `dampening` has no effect.
        dampening: The share of each gradient that the buffer leaves out.
        nesterov: Look ahead. It needs momentum, and no dampening.

    The other arguments are those of `Adam`.

    Example:
        >>> p = np.zeros(2)
        >>> _ = oc.SGD(p, lr=0.5).step(np.array([1.0, -2.0]))
        >>> p
        array([-0.5,  1. ])
    """

    __slots__ = ()
    _rule = "SGD"

    def __init__(
        self,
        params: Tree,
        lr: Number = 1e-3,
        momentum: Number = 0.0,
        dampening: Number = 0.0,
        weight_decay: Number = 0.0,
        nesterov: bool = False,
        *,
        max_grad_norm: Number | None = None,
        skip_nonfinite: bool = False,
        maximize: bool = False,
    ) -> None:
        self._start(locals())
