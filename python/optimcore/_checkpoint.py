"""The checkpoint format, which docs/checkpoints.md describes."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _core
from ._types import Array

FORMAT_VERSION = 1
_HEADER = ("format_version", "rule")


def save(engine: _core.Engine, rule: str) -> dict[str, NDArray[Any]]:
    names = engine.state_names()
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise ValueError(f"{rule}: two dict keys in params print alike, so both would be {name}")
    copies = engine.blank_copies()
    engine.transfer(copies, True)
    return {
        "format_version": np.array(FORMAT_VERSION, np.int64),
        # As bytes, because safetensors keeps no strings.
        "rule": np.frombuffer(rule.encode(), np.uint8).copy(),
        **{name: np.asarray(copy, order="C") for name, copy in zip(names, copies, strict=True)},
        **_block_orders(names, copies),
    }


def axis_order(shape: Sequence[int], strides: Sequence[int]) -> list[int]:
    """The axes longer than 1, from the outermost in. int8 state is in blocks along them."""
    long = [axis for axis, length in enumerate(shape) if length > 1 and 0 not in shape]
    return sorted(long, key=lambda axis: -abs(strides[axis]))


def _block_orders(names: list[str], copies: list[NDArray[Any]]) -> dict[str, NDArray[Any]]:
    return {
        f"{name.rpartition('.')[0]}.block_axes": np.array(
            axis_order(copy.shape, copy.strides), np.int64
        )
        for name, copy in zip(names, copies, strict=True)
        if copy.dtype == np.int8
    }


def load(engine: _core.Engine, rule: str, state: Mapping[str, Array]) -> None:
    where = f"{rule}.load_state_dict"
    if not isinstance(state, Mapping):
        raise TypeError(f"{where}: the state must be a mapping, got {type(state).__name__}")
    _check_header(where, rule, state)
    names = engine.state_names()
    copies = engine.blank_copies()
    orders = _block_orders(names, copies)
    _refuse_names(where, "lacks", [name for name in (*names, *orders) if name not in state])
    expected = {*names, *orders, *_HEADER}
    _refuse_names(where, "has the unexpected", [name for name in state if name not in expected])

    for name, order in orders.items():
        if not np.array_equal(saved := _on_host(where, name, state[name]), order):
            raise ValueError(
                f"{where}: {name} must be {order}, got {saved}: int8 state needs its own layout"
            )
    for name, copy in zip(names, copies, strict=True):
        value = _on_host(where, name, state[name])
        if value.shape != copy.shape:
            raise ValueError(f"{where}: {name} must have shape {copy.shape}, got {value.shape}")
        if value.dtype.newbyteorder("=") != copy.dtype:
            raise TypeError(f"{where}: {name} must be {copy.dtype}, got {value.dtype}")
        if copy.dtype == np.int64 and not 0 <= value < 2**62:
            raise ValueError(f"{where}: {name} must be a count of steps, got {value}")
        copy[...] = value
    engine.transfer(copies, False)


def _check_header(where: str, rule: str, state: Mapping[str, Array]) -> None:
    _refuse_names(where, "lacks", [name for name in _HEADER if name not in state])
    version, saved_by = (_on_host(where, name, state[name]) for name in _HEADER)
    if version.shape != () or version.dtype.kind not in "iu" or not 1 <= version <= FORMAT_VERSION:
        raise ValueError(
            f"{where}: this release reads format_version {FORMAT_VERSION} and older, got {version}"
        )
    saved_rule = saved_by.tobytes().decode(errors="replace")
    if saved_rule != rule:
        raise ValueError(f"{where}: the rule must be {rule!r}, got {saved_rule!r}")


def _refuse_names(where: str, problem: str, names: Collection[object]) -> None:
    if names:
        others = f" and {len(names) - 1} more" if len(names) > 1 else ""
        raise ValueError(f"{where}: the state {problem} entry {next(iter(names))}{others}")


def _on_host(where: str, name: str, value: Array) -> NDArray[Any]:
    if isinstance(value, np.ndarray | np.generic | int):
        return np.asarray(value)
    try:
        on_cpu = value.__dlpack_device__()[0] == 1
        return np.from_dlpack(value) if on_cpu else np.from_dlpack(value, device="cpu")
    except (AttributeError, BufferError, RuntimeError, TypeError) as error:
        raise TypeError(
            f"{where}: {name} must be an array that numpy can read, got {type(value).__name__}"
        ) from error
