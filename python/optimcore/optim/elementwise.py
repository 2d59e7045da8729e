"""The element-wise optimizers: each names a rule of the core and gives its defaults."""

from typing import Unpack

from .._types import Number, Tree
from .base import Optimizer
from .options import Options

__all__ = [
    "SGD",
    "AdEMAMix",
    "Adagrad",
    "Adam",
    "AdamW",
    "Lion",
    "NAdam",
    "RAdam",
    "RMSprop",
]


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
        weight_update: For 16-bit weights: "master" follows the float32 trajectory, and
            "stochastic" and "nearest" store nothing extra and round that way.
        state_dtype: "bfloat16" or "int8" for compressed moments, rounded without bias.
        seed: For the noise of stochastic rounding.
        ema_decay: Also keep a running average of the weights, as `ema`.

    Example:
        >>> p = np.array([1.0, 2.0])
        >>> _ = oc.Adam(p, lr=0.01).step(np.array([0.1, -0.2]))
        >>> p.round(4)
        array([0.99, 2.01])
    """

    def __init__(
        self,
        params: Tree,
        lr: Number = 1e-3,
        betas: tuple[Number, Number] = (0.9, 0.999),
        eps: Number = 1e-8,
        weight_decay: Number = 0.0,
        amsgrad: bool = False,
        **options: Unpack[Options],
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

    def __init__(
        self,
        params: Tree,
        lr: Number = 1e-3,
        betas: tuple[Number, Number] = (0.9, 0.999),
        eps: Number = 1e-8,
        weight_decay: Number = 0.01,
        amsgrad: bool = False,
        **options: Unpack[Options],
    ) -> None:
        self._start(locals())


class AdEMAMix(Optimizer):
    """AdamW with a second, slow average of the gradient, as bitsandbytes computes it.

        slow = beta3 * slow + (1 - beta3) * g
        p -= lr * ((m_hat + alpha * slow) / (sqrt(v_hat) + eps) + weight_decay * p)

    Args:
        betas: Adam's two, and `beta3`.
        t_alpha: `alpha` rises linearly from 0 over this many steps.
        t_beta3: The slow average's half-life rises linearly from `m`'s over this many steps.

    The other arguments are those of `Adam`.

    Example:
        >>> p = np.zeros(1)
        >>> _ = oc.AdEMAMix(p, lr=0.1, betas=(0.9, 0.999, 0.99)).step(np.ones(1))
        >>> p.round(4)
        array([-0.105])
    """

    def __init__(
        self,
        params: Tree,
        lr: Number = 1e-3,
        betas: tuple[Number, Number, Number] = (0.9, 0.999, 0.9999),
        alpha: Number = 5.0,
        t_alpha: Number | None = None,
        t_beta3: Number | None = None,
        eps: Number = 1e-8,
        weight_decay: Number = 0.01,
        **options: Unpack[Options],
    ) -> None:
        self._start(locals())


class NAdam(Optimizer):
    """Adam with Nesterov momentum, as `torch.optim.NAdam` computes it.

        mu[t] = beta1 * (1 - 0.96 ** (t * momentum_decay) / 2)
        m_hat = mu[t+1] * m / (1 - prod(mu[:t+1])) + (1 - mu[t]) * g / (1 - prod(mu[:t]))
        p -= lr * m_hat / (sqrt(v_hat) + eps)

    Args:
        momentum_decay: How fast `mu` rises from half of `beta1`.
        decoupled_weight_decay: Decay the weights as `AdamW` does.

    The moments and the other arguments are those of `Adam`.

    Example:
        >>> p = np.zeros(1)
        >>> _ = oc.NAdam(p, lr=0.1).step(np.ones(1))
        >>> p.round(4)
        array([-0.1056])
    """

    def __init__(
        self,
        params: Tree,
        lr: Number = 2e-3,
        betas: tuple[Number, Number] = (0.9, 0.999),
        eps: Number = 1e-8,
        weight_decay: Number = 0.0,
        momentum_decay: Number = 4e-3,
        decoupled_weight_decay: bool = False,
        **options: Unpack[Options],
    ) -> None:
        self._start(locals())


class RAdam(Optimizer):
    """Adam with a warm-up of its own, as `torch.optim.RAdam` computes it.

    With `rho` the number of gradients that `v` in effect averages, and `r(rho)` rising to 1:

        p -= lr * r * m_hat * sqrt(1 - beta2**t) / (sqrt(v) + eps) if rho > 5 else lr * m_hat

    The moments and the arguments are those of `NAdam`.

    Example:
        >>> p = np.zeros(1)
        >>> _ = oc.RAdam(p, lr=0.1).step(np.array([3.0]))
        >>> p.round(4)
        array([-0.3])
    """

    def __init__(
        self,
        params: Tree,
        lr: Number = 1e-3,
        betas: tuple[Number, Number] = (0.9, 0.999),
        eps: Number = 1e-8,
        weight_decay: Number = 0.0,
        decoupled_weight_decay: bool = False,
        **options: Unpack[Options],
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

    def __init__(
        self,
        params: Tree,
        lr: Number = 1e-3,
        momentum: Number = 0.0,
        dampening: Number = 0.0,
        weight_decay: Number = 0.0,
        nesterov: bool = False,
        **options: Unpack[Options],
    ) -> None:
        self._start(locals())


class Lion(Optimizer):
    """The sign of a momentum, as `optax.lion` computes it.

        p -= lr * (sign(beta1 * m + (1 - beta1) * g) + weight_decay * p)
        m = beta2 * m + (1 - beta2) * g

    The arguments are those of `Adam`.

    Example:
        >>> p = np.zeros(3)
        >>> _ = oc.Lion(p, lr=0.5).step(np.array([3.0, 0.0, -0.1]))
        >>> p
        array([-0.5,  0. ,  0.5])
    """

    def __init__(
        self,
        params: Tree,
        lr: Number = 1e-4,
        betas: tuple[Number, Number] = (0.9, 0.99),
        weight_decay: Number = 0.0,
        **options: Unpack[Options],
    ) -> None:
        self._start(locals())


class RMSprop(Optimizer):
    """RMSprop, as `torch.optim.RMSprop` computes it.

        g += weight_decay * p
        v = alpha * v + (1 - alpha) * g**2
        buffer = momentum * buffer + g / (sqrt(v) + eps)
        p -= lr * buffer

    Args:
        alpha: The decay rate of the averages.
        centered: Divide by the gradient's deviation, with its variance kept at 0 or above. The
            two averages then stay float32 under bfloat16 state, and int8 state is refused.

    The other arguments are those of `SGD`.

    Example:
        >>> p = np.zeros(1)
        >>> _ = oc.RMSprop(p, lr=0.01).step(np.ones(1))
        >>> p.round(4)
        array([-0.1])
    """

    def __init__(
        self,
        params: Tree,
        lr: Number = 1e-2,
        alpha: Number = 0.99,
        eps: Number = 1e-8,
        weight_decay: Number = 0.0,
        momentum: Number = 0.0,
        centered: bool = False,
        **options: Unpack[Options],
    ) -> None:
        self._start(locals())


class Adagrad(Optimizer):
    """Adagrad, as `torch.optim.Adagrad` computes it.

        g += weight_decay * p
        sum += g**2    # from initial_accumulator_value
        p -= lr / (1 + (t - 1) * lr_decay) * g / (sqrt(sum) + eps)

    The other arguments are those of `Adam`.

    Example:
        >>> p = np.zeros(1)
        >>> _ = oc.Adagrad(p, lr=1, initial_accumulator_value=16).step(np.array([3.0]))
        >>> p.round(4)
        array([-0.6])
    """

    def __init__(
        self,
        params: Tree,
        lr: Number = 1e-2,
        lr_decay: Number = 0.0,
        weight_decay: Number = 0.0,
        initial_accumulator_value: Number = 0.0,
        eps: Number = 1e-10,
        **options: Unpack[Options],
    ) -> None:
        self._start(locals())
