"""Clipping the gradients of parameters in place."""

from collections.abc import Iterable, Iterator

import torch

from .. import _core
from .._types import Array, Number
from . import _ranks, _shards
from .backward import placeholder

Parameters = Array | Iterable[Array]


def _listed(parameters: Parameters, may_be_empty: bool = False) -> list[Array]:
    listed = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
    if not listed and isinstance(parameters, Iterator) and not may_be_empty:
        raise ValueError(
            "`parameters` is an empty generator, so nothing would be clipped. If it has been used "
            "up, call model.parameters() again, or keep a list"
        )
    return listed


def _with_grads(where: str, listed: list[Array]) -> tuple[list[Array], list[Array], bool]:
    """Those with a gradient, each once; their gradients; and whether all are plain and together."""
    params = [p for p in {id(p): p for p in listed}.values() if p.grad is not None]
    grads = [p.grad for p in params]
    plain = set(map(type, grads)) <= {torch.Tensor}
    if not plain:
        if any(map(placeholder.contents_of, grads)):
            placeholder.refuse(f"{where} is given a gradient")
        for param in params:
            param.grad = _shards.aligned_grad(param)
        grads = [p.grad for p in params]
    return params, grads, plain and len(set(map(torch.Tensor.get_device, grads))) <= 1


def _each_device(grads: list[Array], together: bool) -> list[list[Array | None]]:
    return (
        [grads] if together else list(_shards.by_device(list(map(_shards.local, grads))).values())
    )


@torch.compiler.disable
def clip_grad_norm_(
    parameters: Parameters,
    max_norm: Number,
    norm_type: Number = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
    *,
    shard_group: _ranks.ShardGroup = None,
) -> Array:
    """`torch.nn.utils.clip_grad_norm_`, with the values of `optimcore.clip_by_global_norm_`.

    Args:
        shard_group: A process group, or "world", whose ranks hold disjoint parts of the model.
            FSDP's is found without it.

    Returns:
        The norm before, over all devices and shards, as a plain 0-d tensor.
    """
    where = "clip_grad_norm_"
    _ranks.check_group(where, shard_group)
    listed = _listed(parameters, may_be_empty=shard_group is not None)
    group = shard_group or _ranks.only_group(where, _ranks.fsdp_groups(listed))
    _, grads, together = _with_grads(where, listed)
    order = float(norm_type) if isinstance(norm_type, str) else norm_type
    if order == 2 and any(map(torch.Tensor.is_complex, grads)):
        grads = list(map(_shards.as_real, grads))
    if not grads and group is None:
        return torch.as_tensor(_core.clip_by_global_norm([], max_norm, order, True, None))
    in_one_call = group is None and (together or len(_shards.by_device(grads)) == 1)
    if error_if_nonfinite or not in_one_call:
        norm = _shards.total_norm(grads, order) if grads else torch.zeros(())
        if group is not None:
            norm = _core.global_norm(_ranks.gather([norm], group), order, None).to(norm)
        if error_if_nonfinite and not norm.isfinite():
            raise RuntimeError(f"{where}: the gradients' norm of order {order} is non-finite")
    if in_one_call:
        hook = None if together else _shards.reduction_of(grads)
        return _core.clip_by_global_norm(grads, max_norm, order, True, hook)
    wide = norm.double()
    clipped = _core.clip_by_global_norm(wide, max_norm, order, False, None)
    factor = torch.where(wide.isfinite() & (wide > 0), clipped / wide, 1.0)
    for grad in map(_shards.local, grads):
        grad.detach().mul_(factor.to(grad.device))
    return norm


@torch.compiler.disable
def clip_grad_value_(
    parameters: Parameters, clip_value: Number, foreach: bool | None = None
) -> None:
    """`torch.nn.utils.clip_grad_value_`."""
    _, grads, together = _with_grads("clip_grad_value_", _listed(parameters))
    for some in _each_device(grads, together):
        _core.clip(some, clip_value, True)


@torch.compiler.disable
def adaptive_clip_grad_(
    parameters: Parameters, clip_factor: Number = 0.01, eps: Number = 1e-3
) -> None:
    """`optimcore.adaptive_grad_clip_`, with a unit for each index of a parameter's first axis.

    A DTensor whose units are split among ranks is gathered for this.
    """
    params, grads, together = _with_grads("adaptive_clip_grad_", _listed(parameters))
    split = {} if together else {i: grad for i, grad in enumerate(grads) if _splits_units(grad)}
    for i, grad in split.items():
        params[i], grads[i] = params[i].detach().full_tensor(), grad.full_tensor()
    weights = params if together else list(map(_shards.local, params))
    for some in _each_device(grads, together):
        _core.adaptive_grad_clip(some, weights, clip_factor, eps, "rest", True)
    for i, grad in split.items():
        _shards.copy_into(grad, grads[i])


def _splits_units(grad: Array) -> bool:
    return any(grad.ndim < 2 or grad.placements[i].dim != 0 for i in _shards.sharded_axes(grad))
