"""One parameter's state: making it, keeping it beside its parameter, and filling it."""

import math
from collections.abc import Mapping
from typing import Any, cast

import torch

from .. import _core
from .._checkpoint import axis_order
from .._libraries import Torch, library_of
from .._types import Array
from ._shards import copy_into, is_dtensor, local, sharded_axes, wrap

State = dict[str, Any]
_MASTERS = ("master", "master_remainder")


def blank(stepper: _core.Stepper, group: State, param: Array, position: int, kept: State) -> State:
    """New state for `param`, but for those tensors of `kept` that still suit it."""
    part = local(param)
    library = cast(Torch, library_of(Torch))
    slots = stepper.slots(group, part, position)
    state: State = {}
    for key, shape, strides, code in [("step", (), (), library.dtypes.index(torch.int64)), *slots]:
        old: Any = kept.get(key)
        if torch.is_tensor(old) and (old.dtype, local(old).device) == (
            library.dtypes[code],
            part.device,
        ):
            state[key] = old
            continue
        if part.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                f"params[{position}] has no state yet, and a graph would clear it at every "
                "replay: take one step before capturing"
            )
        new = library.allocator(code, part.get_device())(shape, strides).zero_()
        if key == "ema":
            new.copy_(part)
        elif key == "sum":  # The core starts from this anyway, but torch's Adagrad would not.
            new.fill_(group["initial_accumulator_value"])
        is_scales = key.startswith("scales")
        state[key] = (
            new if key == "step" else _spread_scales(new, param) if is_scales else wrap(new, param)
        )
    if any(key.endswith("_int8") for key in state):
        order = axis_order(param.shape, param.stride())
        state["block_axes"] = torch.tensor(order, dtype=torch.int64, device="cpu")
    return state


def _spread_scales(scales: Array, param: Array) -> Array:
    """A row for each shard. The shape spells the sharding out, so that no other can load it."""
    if not is_dtensor(param):
        return scales
    from torch.distributed.tensor import DTensor, Replicate, Shard

    mesh, axes, largest = param.device_mesh, sharded_axes(param), list(param.shape)
    dims = [param.placements[axis].dim for axis in axes]
    for axis, dim in zip(axes, dims, strict=True):
        largest[dim] = -(-largest[dim] // mesh.size(axis))
    row = scales.new_zeros(1, *[1] * sum(dims), -(-math.prod(largest) // _core.state_block))
    placements = [Shard(0) if axis in axes else Replicate() for axis in range(mesh.ndim)]
    return wrap(row, DTensor.from_local(row, mesh, placements, run_check=False))


def fill(new: State, old: Mapping[str, Any], where: str, strict: bool) -> State:
    """Copies `old` into `new`, whose dtypes and devices win. If `strict`, no moment may lack."""
    for key, target in new.items():
        value = old.get(key)
        if value is target:
            continue
        if value is None:
            coded = key.endswith("_int8")
            if (key.removesuffix("_int8") if coded else f"{key}_int8") in old:
                raise ValueError(f"{where}.{key} is missing: int8 state does not convert")
            if key == "step" and old.get("momentum_buffer") is not None:
                target.fill_(1)  # torch's SGD does not count, and only the first step differs.
            elif key == "momentum_buffer" and "square_avg" not in new:
                new["step"] = torch.zeros_like(new["step"])  # Momentum starts as in a first step.
            elif strict and key not in (*_MASTERS, "ema", "momentum_buffer", "step"):
                raise ValueError(f"{where}.{key} is missing")
        elif key == "step":
            target.fill_(_count(value, where))
        elif key == "block_axes":
            if not torch.is_tensor(value) or value.tolist() != target.tolist():
                raise ValueError(
                    f"{where} has int8 state, which needs the layout that it was made for"
                )
        elif key != "master_remainder" or getattr(value, "dtype", None) == target.dtype:
            # A remainder of another dtype has been through a torch optimizer, and is void.
            _copy(target, value, f"{where}.{key}")
    return new


def _count(value: Any, where: str) -> int:
    count = float(value) if torch.is_tensor(value) and value.numel() == 1 else value
    if not isinstance(count, int | float) or not 0 <= count < 2**62 or count % 1:
        raise ValueError(f"{where}.step must be a count of steps, got {value!r}")
    return int(count)


def _copy(target: Array, value: Any, name: str) -> None:
    if not torch.is_tensor(value):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.shape != target.shape:
        raise ValueError(f"{name} must have shape {tuple(target.shape)}, got {tuple(value.shape)}")
    if value.dtype != target.dtype and not (
        value.is_floating_point() and target.is_floating_point()
    ):
        raise TypeError(f"{name} must be {target.dtype}, got {value.dtype}")
    copy_into(target, value)
