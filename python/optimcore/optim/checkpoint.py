"""The plain optimizers' checkpoint format, which docs/checkpoints.md describes."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .. import _core
from .._libraries import numpy_empty
from .._types import Array
from ..state import conversion, validation
from ..state.slots import Slot, as_slots, dense_strides
from ..state.validation import BFloat16Bits, Blocks, Source, Tolerance, blocks_of, dtype_name

FORMAT_VERSION = 1
_HEADER = ("format_version", "rule")
_EXACT = Tolerance(may_lack=lambda _: False, casts=False, recodes=False, reblocks=False)
_CONVERTING = Tolerance(lambda slot: slot.optional, casts=True, recodes=True, reblocks=True)


class _Parameter(NamedTuple):
    """Or a group that has state of its own."""

    position: int
    path: str
    slots: list[Slot]

    @property
    def blocks(self) -> Blocks:
        moment = next((slot for slot in self.slots if slot.role == "moment"), self.slots[0])
        return blocks_of(moment.shape, moment.strides)

    @property
    def names(self) -> list[str]:
        """Of its entries in a checkpoint, without the path."""
        has_blocks = any(slot.role == "scales" for slot in self.slots)
        return [slot.name for slot in self.slots] + ["block_axes"] * has_blocks


def _parameters(engine: _core.PlainOptimizer) -> list[_Parameter]:
    return [_Parameter(i, path, as_slots(own)) for i, (path, own) in enumerate(engine.slots())]


def _empty(slot: Slot) -> NDArray[Any]:
    dtype = np.dtype("int16" if slot.dtype == "bfloat16" else slot.dtype)
    return numpy_empty(dtype, slot.shape, slot.strides)


def save(
    engine: _core.PlainOptimizer, rule: str, flags: dict[str, bool]
) -> dict[str, NDArray[Any]]:
    params = _parameters(engine)
    path, count = Counter(param.path for param in params).most_common(1)[0]
    if count > 1:
        raise ValueError(f"{rule}: two dict keys in params print alike, so both would be {path}")
    state: dict[str, NDArray[Any]] = {
        "format_version": np.array(FORMAT_VERSION, np.int64),
        # As bytes, because safetensors keeps no strings.
        "rule": np.frombuffer(rule.encode(), np.uint8).copy(),
        "step_count": np.empty((), np.int64),
    }
    copies: list[tuple[int | None, int, NDArray[Any]]] = [(None, 0, state["step_count"])]
    for param in params:
        for k, slot in enumerate(param.slots):
            copy = state[f"{param.path}.{slot.name}"] = _empty(slot)
            copies.append((param.position, k, copy))
        if "block_axes" in param.names:
            state[f"{param.path}.block_axes"] = np.array(param.blocks.axes, np.int64)
    engine.transfer(copies, True)
    state |= {name: np.array(value, np.int64) for name, value in flags.items()}
    return {name: np.asarray(array, order="C") for name, array in state.items()}


def load(
    engine: _core.PlainOptimizer,
    rule: str,
    state: Mapping[str, Array],
    convert: bool,
    flags: Collection[str],
) -> dict[str, bool]:
    """Reads `state` twice, to check it and to copy it, so that a lazy file is never held whole.

    Returns the values of the `flags`, which are entries that the optimizer keeps itself.
    """
    where = f"{rule}.load_state_dict"
    if not isinstance(state, Mapping):
        raise TypeError(f"{where}: the state must be a mapping, got {type(state).__name__}")
    _check_header(where, rule, state)
    params = _parameters(engine)
    _check_names(where, params, dict.fromkeys(state), convert, flags)
    counts = {
        name: _count(f"{where}: {name}", _on_host(where, name, state[name]))
        for name in ("step_count", *flags)
    }

    def sources_of(param: _Parameter) -> dict[str, Source]:
        saved, name = _entries(where, param, state), f"{where}: {param.path}"
        tolerance = _CONVERTING if convert else _EXACT
        sources = validation.find_sources(name, param.slots, param.blocks, saved, tolerance)
        if "step" in sources:
            sources["step"] = Source(_count(f"{name}.step", sources["step"].values))
        for slot in param.slots if param.path.startswith("groups") else ():
            if slot.name in sources:
                value = sources[slot.name].values
                validation.check_group_statistic(f"{name}.{slot.name}", slot, value)
        return sources

    for param in params:
        sources_of(param)
    if convert:
        engine.reset()  # For the slots that the checkpoint lacks.
    engine.transfer([(None, 0, counts["step_count"])], False)
    for param in params:
        engine.transfer(list(_copies(param, sources_of(param))), False)
    return {name: bool(counts[name]) for name in flags}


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


def _check_names(
    where: str,
    params: list[_Parameter],
    present: Collection[str],
    convert: bool,
    flags: Collection[str],
) -> None:
    """With `convert`, a parameter may have other entries than its slots need."""
    needed = ["step_count", *flags]
    for param in params:
        needed += [f"{param.path}.{name}" for name in param.names[: 1 if convert else None]]
    # Earlier releases kept as int8 some moments that now stay in bfloat16.
    former = (f"{p.path}.{s.scales}" for p in params for s in p.slots if s.asked_dtype == "int8")
    known = {*needed, *former, *_HEADER}
    others = [name for name in present if name not in known]
    if convert:
        paths = {param.path for param in params}
        others = [name for name in others if str(name).rpartition(".")[0] not in paths]
    advice = "" if convert else ". If it was saved with other options, pass convert=True"
    _refuse_names(where, "lacks", [name for name in needed if name not in present], advice)
    _refuse_names(where, "has the unexpected", others, advice)


def _refuse_names(where: str, problem: str, names: Collection[object], advice: str = "") -> None:
    if names:
        others = f" and {len(names) - 1} more" if len(names) > 1 else ""
        raise ValueError(f"{where}: the state {problem} entry {next(iter(names))}{others}{advice}")


def _count(name: str, value: NDArray[Any]) -> NDArray[Any]:
    validation.check_array(name, value, (), "int64")
    return np.array(validation.read_count(name, value), np.int64)


def _entries(where: str, param: _Parameter, state: Mapping[str, Array]) -> dict[str, NDArray[Any]]:
    """Those that could serve the parameter's slots, without its path."""
    moments = [slot for slot in param.slots if slot.role == "moment"]
    entries = {}
    for name in {*param.names, *(slot.scales for slot in moments), "block_axes"}:
        if (key := f"{param.path}.{name}") in state:
            entries[name] = _on_host(where, key, state[key])
    for slot in moments:
        if slot.name in entries and dtype_name(entries[slot.name]) == "int16":
            entries[slot.name] = entries[slot.name].astype(np.int16, copy=False).view(BFloat16Bits)
    return entries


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


def _copies(
    param: _Parameter, sources: dict[str, Source]
) -> Iterator[tuple[int | None, int, NDArray[Any]]]:
    """What `transfer` takes: for each slot with a source, an array in the slot's own layout."""
    for k, slot in enumerate(param.slots):
        if (source := sources.get(slot.name)) is None:
            continue
        values = source.values
        in_bytes = tuple(stride * values.itemsize for stride in slot.strides)
        is_alike = dtype_name(values) == slot.dtype != "int8" and values.dtype.isnative
        if is_alike and values.strides == in_bytes:
            yield param.position, k, values
            continue
        parts = param.slots[k : k + 1 + (slot.dtype == "int8")]  # Codes, and then their scales.
        arrays = list(map(_empty, parts))
        target = arrays[0].view(BFloat16Bits) if slot.dtype == "bfloat16" else arrays[0]
        scales = arrays[1] if parts[1:] else None
        conversion.convert(source, slot, param.blocks, target, scales, _Numpy())
        yield from ((param.position, j, array) for j, array in enumerate(arrays, k))


class _Numpy:
    def copy(self, target: Array, values: Array) -> None:
        if isinstance(values, BFloat16Bits) == isinstance(target, BFloat16Bits):
            target[...] = values
        elif isinstance(target, BFloat16Bits):
            _core.recode(values.astype(np.float32), None, target, None, False)
        else:
            _core.recode(values, None, floats := self.floats_like(values), None, False)
            target[...] = floats

    def floats_like(self, codes: Array) -> Array:
        return np.empty_like(codes, np.float32, subok=False)

    def in_block_order(self, source: Source, slot: Slot) -> tuple[Array, Array]:
        assert source.blocks is not None
        codes = _empty(
            slot._replace(dtype="int8", strides=dense_strides(slot.shape, source.blocks.axes))
        )
        codes[...] = source.values
        return codes, np.array(source.scales, np.int16)
