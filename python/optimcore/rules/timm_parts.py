"""What several of timm's optimizers share."""

from .. import rules as r


def cautious(momentum: r.Value, g: r.Value) -> r.Value:
    """Keeps the momentum where it agrees with the gradient, and scales that up (Liang et al.)."""
    agrees = momentum * g > 0
    return momentum * agrees * (1 / r.maximum(r.mean(agrees), 1e-3))


def decay_rate(lr: r.Value, is_corrected: bool, max_lr: r.Value) -> r.Value:
    """What `weight_decay` is multiplied by. The correction is Defazio's, for a decaying `lr`."""
    if is_corrected and max_lr is None:
        raise ValueError("corrected_weight_decay needs max_lr_snapshot, the peak learning rate")
    return lr * lr / max_lr if is_corrected else lr
