"""Checkpoints in torch's format, which docs/checkpoints.md describes."""

import copy
import re
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from .. import _core
from .._options import DEFAULTS, SHARED
from .._saved_state import Source, Tolerance, read_count
from .._types import Array
from . import _group_state, _measuring
from ._shards import is_dtensor, local, wrap
from ._state import State, StateSpec

if TYPE_CHECKING:
    from ._optimizer import Optimizer

Groups = list[dict[str, Any]]
#: The options that torch's own optimizers lack.
_OWN_OPTIONS = [name for name in DEFAULTS if name not in ("maximize", "offload")]
#: Each rule's own.
_HYPERPARAMETERS = [schema.defaults().keys() - DEFAULTS.keys() for schema in _core.schemas.values()]
#: What optimcore's options add to a rule's own state.
_STORAGE_KEYS = re.compile(r"master(_remainder)?|ema|scales\d|block_axes")


class _Checked(NamedTuple):
    """One parameter's part of a checkpoint."""

    param: Array
    spec: StateSpec
    sources: dict[str, Source]
    others: State


def load(optimizer: "Optimizer", saved: dict[str, Any], convert: bool) -> None:
    """Checks everything, and then replaces one parameter's state at a time."""
    where = f"{optimizer._rule}.load_state_dict"
    _check_sizes(where, optimizer.param_groups, saved)
    saved = optimizer._translated(saved)
    groups = _read_groups(where, optimizer, saved, convert)
    optimizer._check(groups)
    for group in saved["param_groups"]:
        _group_state.check_saved(where, optimizer._rule, group)
        _measuring.check_saved(where, group)
    checked = _read_states(where, optimizer, groups, saved, convert)
    _warn_of_replaced_options(where, optimizer, groups)

    optimizer._half_loaded = True
    if optimizer._captured:
        torch.cuda.synchronize()  # A replay may be using state on the host.
    for own, group, other in zip(
        optimizer.param_groups, groups, saved["param_groups"], strict=True
    ):
        group.update(_group_state.refilled(optimizer._rule, own, group))
        group.update(_measuring.refilled(own, other))
    _adopt_groups(optimizer.param_groups, groups)
    optimizer.defaults.update({name: groups[0][name] for name in SHARED})
    old = {param: optimizer.state.get(param, {}) for param, *_ in checked}
    optimizer.state.clear()
    for param, spec, sources, others in checked:
        live = old.pop(param)
        if not optimizer._captured:
            live = {}  # That frees its memory before more is taken. A graph needs it to stay.
        optimizer.state[param] = spec.filled(sources, live, optimizer._captured) | others
    for engine in (optimizer._engine, *optimizer._device_engines.values()):
        engine.mark_unfitted()
    optimizer._half_loaded = False


def _check_sizes(where: str, own: Groups, saved: dict[str, Any]) -> None:
    if not {"state", "param_groups"} <= saved.keys():
        raise ValueError(f"{where}: the checkpoint must have 'state' and 'param_groups'")
    sizes = [[len(group["params"]) for group in groups] for groups in (own, saved["param_groups"])]
    if sizes[0] != sizes[1]:
        raise ValueError(f"{where}: the groups must have {sizes[0]} parameters, got {sizes[1]}")


def _read_groups(
    where: str, optimizer: "Optimizer", saved: dict[str, Any], convert: bool
) -> Groups:
    """The optimizer's groups with the checkpoint's values."""
    both = optimizer.param_groups, saved["param_groups"]
    may_lack = {*DEFAULTS, *optimizer._added_options}
    for name in _core.schemas[optimizer._rule].defaults():
        if name not in may_lack and any(name not in group for group in both[1]):
            raise ValueError(f"{where}: this is another optimizer's checkpoint: it lacks {name}")
    kept = ["params", "offload", *[*_OWN_OPTIONS, "min_8bit_size"] * convert]
    return [
        own | _without_offload(other) | optimizer._constants | {k: own[k] for k in kept if k in own}
        for own, other in zip(*both, strict=True)
    ]


def _without_offload(group: dict[str, Any]) -> dict[str, Any]:
    """That option describes the machine, and not the run."""
    return {key: value for key, value in group.items() if key != "offload"}


def _read_states(
    where: str, optimizer: "Optimizer", groups: Groups, saved: dict[str, Any], convert: bool
) -> list[_Checked]:
    keys = [key for group in saved["param_groups"] for key in group["params"]]
    _check_keys(where, keys, saved["state"])
    schema = _core.schemas[optimizer._rule]
    hyperparameters = list(map(_rules_hyperparameters, saved["param_groups"]))
    checked = []
    for member in optimizer._members():
        if not (state := saved["state"].get(keys[member.position])):
            continue
        spec = optimizer._spec(member, groups, ".load_state_dict")
        theirs = saved["param_groups"][member.group]
        others = spec.others(state)
        # Either of these alone may come from a subclass, or from a rule with the same state.
        if foreign := hyperparameters[member.group] - optimizer.param_groups[member.group].keys():
            _refuse_unknown_state(spec, others, schema.state_names(theirs), min(foreign))
        tolerance = Tolerance(
            may_lack=lambda slot: slot.optional,
            casts=True,
            # Our own checkpoint may be from before its state could follow a new `state_dtype`.
            recodes=convert or "state_dtype" in theirs,
            reblocks=convert,
        )
        sources = spec.sources(state, tolerance)
        if "step" in sources:
            read_count(f"{spec.where}.step", sources["step"].values)
        copies = {
            key: _copy_to(value, "cpu" if spec.is_offloaded else spec.param.device)
            for key, value in others.items()
            if not (convert and (_STORAGE_KEYS.fullmatch(str(key)) or str(key).endswith("_int8")))
        }
        checked.append(_Checked(member.param, spec, sources, copies))
    return checked


def _rules_hyperparameters(group: dict[str, Any]) -> set[str]:
    """Its keys that point to a rule: those that several rules have, or all of one rule's. Any other
    may be the user's own."""
    usual = {name for name in group if sum(name in names for names in _HYPERPARAMETERS) > 1}
    return usual.union(*(names for names in _HYPERPARAMETERS if names <= group.keys()))


def _refuse_unknown_state(spec: StateSpec, others: State, names: list[str], foreign: str) -> None:
    for key, value in others.items():
        name = str(key).removesuffix("_int8")
        if value is not None and name not in names and not _STORAGE_KEYS.fullmatch(name):
            raise ValueError(
                f"{spec.where} has another optimizer's state: ours has no {foreign} and keeps no "
                f"{name}"
            )


def _check_keys(where: str, keys: list[Any], states: Mapping[Any, State]) -> None:
    for key in keys:
        if key not in states and str(key) in states:
            raise ValueError(
                f"{where}: the state has the key {str(key)!r} where the groups have {key!r}: turn "
                "its keys back into integers"
            )


def _warn_of_replaced_options(where: str, optimizer: "Optimizer", groups: Groups) -> None:
    def value(group: dict[str, Any], name: str) -> Any:
        return group[name] or "float32" if name == "state_dtype" else group[name]

    changes = {
        name: f"{name}={own[name]!r} by {new[name]!r}"
        for own, new in zip(optimizer.param_groups, groups, strict=True)
        for name in _OWN_OPTIONS
        if name in optimizer._chosen and value(own, name) != value(new, name)
    }
    if changes:
        listed = ", ".join(changes.values())
        message = f"{where}: the checkpoint replaces {listed}. To keep yours, pass convert=True"
        warnings.warn(message, stacklevel=4)


def _copy_to(value: Any, device: Any) -> Any:
    return value.to(device, copy=True) if torch.is_tensor(value) else copy.deepcopy(value)


def _adopt_groups(live: Groups, loaded: Groups) -> None:
    """A tensor `lr` is filled in place, as schedulers and captured graphs hold on to it."""
    rates = [None if group["lr"] is None else float(group["lr"]) for group in loaded]
    filled: dict[int, float] = {}
    for group, values, rate in zip(live, loaded, rates, strict=True):
        lr = group["lr"]
        if rate is None or not torch.is_tensor(lr):
            lr = copy.deepcopy(values["lr"])
        elif filled.setdefault(id(lr), rate) == rate:
            lr.fill_(rate)
        else:  # An earlier group shares it, and has another rate.
            lr = torch.full_like(lr, rate)
        group.update(values, lr=lr)


def _gatherable(param: Array, state: State) -> State:
    """In the form that torch's distributed checkpoints need to make a full state dict."""
    state = dict(state)
    for key, value in state.items():
        if is_dtensor(value) and value.dtype == torch.int16:  # No collective takes int16.
            state[key] = wrap(local(value).int(), value)
    # All but the scalars must be on one device, and what is large stays where it is.
    arrays = {k: v for k, v in state.items() if torch.is_tensor(v) and v.ndim > 0}
    on_host = any(local(value).is_cpu for key, value in arrays.items() if key != "block_axes")
    device = torch.device("cpu") if on_host else local(param).device
    for key, value in arrays.items():
        if local(value).device != device and (on_host or key == "block_axes"):
            state[key] = wrap(local(value).to(device), value)
    return state


def groups_for_saving(rule: str, groups: Groups) -> None:
    """Turns the copies that torch has made of the live groups into what a checkpoint holds."""
    for group in groups:
        group.pop("offload", None)
        group.update(_group_state.as_numbers(rule, group))
        if _measuring.HISTORY in group:
            group[_measuring.HISTORY] = _measuring.as_list(group[_measuring.HISTORY])


def for_saving(optimizer: "Optimizer") -> dict[Any, State]:
    """The state, with counts as torch's optimizers keep them: as floats on the CPU."""
    saved = {param: _gatherable(param, state) for param, state in optimizer.state.items()}
    counted: dict[Any, list[Array]] = {}
    for param, state in saved.items():
        step: Any = state.get("step")
        if torch.is_tensor(step) and step.dtype == torch.int64:
            counted.setdefault(step.device, []).append(param)
    unstarted = set()
    for params in counted.values():
        counts = torch.stack([saved[param]["step"] for param in params]).tolist()
        for param, count in zip(params, counts, strict=True):
            dtype = torch.float32 if count <= 2**24 else torch.float64
            saved[param]["step"] = torch.tensor(count, dtype=dtype, device="cpu")
            if count == 0:
                unstarted.add(param)
    # Before any step, a distributed checkpoint may take these keys for all that it is to load.
    for member in optimizer._members() if unstarted and optimizer.last_step is not None else ():
        if member.param in unstarted:
            for slot in optimizer._spec(member, optimizer.param_groups).slots:
                if slot.from_first_step:  # Its absence tells torch to start it afresh.
                    saved[member.param].pop(slot.name, None)
    return saved
