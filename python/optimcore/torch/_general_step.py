"""The steps that the engine hands back: they need new state, span devices or are sparse."""

from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from .. import _core
from .._optimizer import StepInfo
from .._types import Array
from . import _group_state, _ranks, _shards, _sparse
from ._groups import Group, Member, path_of

if TYPE_CHECKING:
    from ._optimizer import Optimizer


class Arguments(NamedTuple):
    """What a step is told beside its gradients. Any but `part` may be None."""

    grad_scale: Any
    grad_norm: Any
    skip_if: Any
    #: The ranks that hold the other tensors, for a rule that needs all.
    shard_group: _ranks.ShardGroup = None
    part: _core.Part = _core.Part.whole
    #: For each member, what its gradient has been measured as (csrc/optim/engine.h).
    squares: Any = None


def measures(optimizer: "Optimizer") -> bool:
    return bool(optimizer.max_grad_norm is not None or optimizer.skip_nonfinite)


def across_ranks(
    optimizer: "Optimizer", members: Sequence[Member], given: Arguments, group: _ranks.ShardGroup
) -> Arguments:
    """With the norm and the skip of all ranks that hold a part of the model."""
    needs_norm = measures(optimizer) and given.grad_norm is None
    params = [member.param for member in members if member.param.grad is not None]
    own = _norm(params, given.grad_scale) if needs_norm and params else 0.0
    table = _ranks.gather([own, 0.0 if given.skip_if is None else given.skip_if], group)
    norm = _core.global_norm(table[:, 0], 2, None) if needs_norm else given.grad_norm
    skip_if = None if given.skip_if is None else table[:, 1].sum()
    return given._replace(grad_norm=norm, skip_if=skip_if)


def fit_and_step(optimizer: "Optimizer", members: Sequence[Member], given: Arguments) -> None:
    stepped = [member for member in members if member.param.grad is not None]
    with optimizer._fitted_state(stepped):
        stand_ins = _stand_ins(optimizer, stepped)
        state = optimizer.state
        if stand_ins:
            swapped = {i: stand_in.param for i, stand_in in stand_ins.items()}
            members = [m._replace(param=swapped.get(m.position, m.param)) for m in members]
            state = state | {stand_in.param: stand_in.state for stand_in in stand_ins.values()}
        devices = _by_device([member for member in members if member.param.grad is not None])
        if _core.schemas[optimizer._rule].has_group_state:
            devices = devices or _by_device(members[:1])  # The groups count even an empty step.
            for device in list(devices)[:1]:
                _group_state.fit(optimizer._rule, optimizer.param_groups, device)
        if len(devices) > 1:
            answer = _step_devices(optimizer, state, devices, given)
        elif devices:
            (device,) = devices
            groups = _groups_on(optimizer, device)
            answer = _step_device(optimizer._engine, groups, state, device, members, given)
        else:
            answer = _empty_step(optimizer, given)
        for stand_in in stand_ins.values():
            stand_in.write_back()
        if given.part != _core.Part.early:
            optimizer.last_step = StepInfo(*answer)


def switch(optimizer: "Optimizer", members: Sequence[Member], part: _core.Part) -> None:
    """Changes the mode of a schedule-free optimizer's weights, whose state is fitted."""
    for device, own in _by_device(members).items():
        groups = _groups_on(optimizer, device, copy_state=True)
        given = Arguments(None, None, None, part=part)
        _step_device(_engine_for(optimizer, device), groups, optimizer.state, device, own, given)


def _by_device(members: Sequence[Member]) -> dict[Any, list[Member]]:
    devices = defaultdict(list)
    for member in members:
        devices[_shards.local(member.param).device].append(member)
    return devices


def _stand_ins(optimizer: "Optimizer", members: Sequence[Member]) -> dict[int, _sparse.StandIn]:
    """For those with sparse gradients, by position."""
    stand_ins = {}
    for position, g, param in members:
        if not _sparse.is_sparse(param.grad):
            continue
        if type(optimizer)._for_sparse is None:
            raise TypeError(
                f"{optimizer._rule}: grads{path_of(optimizer.param_groups, position)} is sparse, "
                "which only SGD and Adagrad take. Use one of those, or sparse=False in the layer"
            )
        group = optimizer.param_groups[g]
        moves_anyway = (
            group["weight_decay"] or group.get("momentum") or group["ema_decay"] is not None
        )
        rows_suffice = not moves_anyway and group["state_dtype"] != "int8"
        rows_suffice = rows_suffice and not (group.get("offload") and param.is_cuda)
        stand_ins[position] = _sparse.stand_in(param, optimizer.state[param], rows_suffice)
    return stand_ins


def _norm(params: Sequence[Array], scale: Any) -> Array:
    grads = (_sparse.values_of(_shards.aligned_grad(param)) for param in params)
    norm = _shards.total_norm([_shards.as_real(grad, for_reading=True) for grad in grads])
    return norm if scale is None else norm / _to(scale, norm.device)


def _to(value: Any, device: Any) -> Any:
    return value.to(device) if torch.is_tensor(value) and value.is_cuda else value


def _empty_step(optimizer: "Optimizer", given: Arguments) -> tuple[Array | None, Array]:
    norm = torch.as_tensor(0.0 if given.grad_norm is None else given.grad_norm)
    skipped = ~norm.isfinite() & bool(optimizer.skip_nonfinite)
    if given.skip_if is not None:
        skipped = skipped | (torch.as_tensor(given.skip_if).to(norm.device) != 0)
    return norm if measures(optimizer) else None, skipped


def _groups_on(optimizer: "Optimizer", device: Any, copy_state: bool = False) -> list[Group]:
    groups = [group | {"lr": _to(group["lr"], device)} for group in optimizer.param_groups]
    for group in groups if (for_sparse := type(optimizer)._for_sparse) else ():
        if any(p.grad is not None and _sparse.is_sparse(p.grad) for p in group["params"]):
            group.update(for_sparse(group))
    for group in groups if copy_state else ():
        group.update(_group_state.copied(optimizer._rule, group, device))
    return groups


def _engine_for(optimizer: "Optimizer", device: Any) -> _core.TorchOptimizer:
    if device not in optimizer._device_engines:
        optimizer._device_engines[device] = optimizer._new_engine()
    return optimizer._device_engines[device]


def _step_device(
    engine: _core.TorchOptimizer,
    groups: list[Group],
    state: dict[Any, Any],
    device: Any,
    members: Sequence[Member],
    given: Arguments,
) -> Any:
    return engine.step(groups, state, members, True, *(_to(x, device) for x in given))


def _step_devices(
    optimizer: "Optimizer",
    state: dict[Any, Any],
    devices: dict[Any, list[Member]],
    given: Arguments,
) -> Any:
    if _core.schemas[optimizer._rule].needs_all_tensors:
        listed = " and ".join(map(str, devices))
        raise ValueError(f"{optimizer._rule} needs all parameters on one device, got {listed}")
    params = [member.param for members in devices.values() for member in members]
    if measures(optimizer) and given.grad_norm is None:
        given = given._replace(grad_norm=_norm(params, given.grad_scale))
    if reduction := _shards.reduction_of(params):
        given = given._replace(skip_if=reduction.any(given.skip_if))

    first = next(iter(devices))  # It has the groups' state.
    groups = {
        device: _groups_on(optimizer, device, copy_state=device != first) for device in devices
    }

    def run(device: Any, given: Arguments) -> Any:
        engine = _engine_for(optimizer, device)
        return _step_device(engine, groups[device], state, device, devices[device], given)

    for device in list(devices)[1:]:
        run(device, given._replace(skip_if=1.0))  # This checks all, and changes nothing.
    answers = [run(device, given) for device in devices]
    return answers[0]
