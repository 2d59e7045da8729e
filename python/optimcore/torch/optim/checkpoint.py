"""Checkpoints in torch's format, which docs/checkpoints.md describes."""

import copy
import re
import warnings
from collections.abc import Collection
from functools import partial
from typing import Any, NamedTuple

import torch

from ... import _core
from ..._types import Array
from ...optim.old_options import upgraded
from ...optim.options import DEFAULTS
from ...state.slots import Slot
from ...state.validation import Source, Tolerance, read_count
from ..backward import running_clip
from ..distributed.dtensor import is_dtensor, local, wrap
from ..interop import bitsandbytes, distributed_checkpoint
from . import averages, group_state
from .groups import Member
from .rule import RULE_NAME
from .state import State, StateSpec
from .stepper import Stepper

Groups = list[dict[str, Any]]
#: The options that torch's own optimizers lack.
_OWN_OPTIONS = [name for name in DEFAULTS if name not in ("maximize", "offload")]
#: Each rule's own.
_HYPERPARAMETERS = [schema.defaults().keys() - DEFAULTS.keys() for schema in _core.schemas.values()]
_MASTERS = {"master", "master_remainder"}
#: What optimcore's options add to a rule's own state.
_STORAGE_KEYS = re.compile(r"master(_remainder)?|ema|scales\d|block_axes")


class _Checked(NamedTuple):
    """One parameter's part of a checkpoint."""

    param: Array
    spec: StateSpec
    sources: dict[str, Source]
    others: State


def load(stepper: Stepper, saved: dict[str, Any], convert: bool, chosen: Collection[str]) -> None:
    """Checks everything, and then replaces one parameter's state at a time. There is a warning if
    one of the `chosen` options changes."""
    averages.require_not_swapped(stepper, "load_state_dict")
    where = f"{stepper.rule.name}.load_state_dict"
    _check_sizes(where, stepper.groups, saved)
    saved = stepper.rule.translated(saved, stepper.groups)
    bitsandbytes.refuse_theirs(where, saved)
    groups = _read_groups(where, stepper, saved, convert)
    stepper.check(groups)
    for group in saved["param_groups"]:
        group_state.check_saved(where, stepper.rule, group)
        running_clip.check_saved(where, group)
    checked = _read_states(where, stepper, groups, saved, convert)
    _refuse_partial_load(checked)
    _warn_of_replaced_options(where, stepper.groups, groups, chosen)

    stepper.is_half_loaded = True
    if stepper.was_captured:
        torch.cuda.synchronize()  # A replay may be using state on the host.
    for own, group, other in zip(stepper.groups, groups, saved["param_groups"], strict=True):
        group.update(group_state.refilled(stepper.rule, own, group))
        group.pop(running_clip.HISTORY, None)
        group.update(running_clip.refilled(own, other))
    _adopt_groups(stepper.groups, groups)
    old = {param: stepper.state.get(param, {}) for param, *_ in checked}
    stepper.state.clear()
    for param, spec, sources, others in checked:
        live = old.pop(param)
        if not stepper.was_captured:
            live = {}  # That frees its memory before more is taken. A graph needs it to stay.
        stepper.state[param] = spec.filled(sources, live, stepper.was_captured) | others
        if "ema" not in sources and any(slot.role == "average" for slot in spec.slots):
            stepper.unstarted.add(param, stepper.state[param]["ema"])
    stepper.forget_state()
    stepper.is_half_loaded = False


def _check_sizes(where: str, own: Groups, saved: dict[str, Any]) -> None:
    if not {"state", "param_groups"} <= saved.keys():
        raise ValueError(f"{where}: the checkpoint must have 'state' and 'param_groups'")
    sizes = [[len(group["params"]) for group in groups] for groups in (own, saved["param_groups"])]
    if sizes[0] != sizes[1]:
        raise ValueError(
            f"{where}: the groups must have {sizes[0]} parameters, got {sizes[1]}. The checkpoint "
            "is from another optimizer, or from one whose parameters were grouped differently"
        )


def _read_groups(where: str, stepper: Stepper, saved: dict[str, Any], convert: bool) -> Groups:
    """The optimizer's groups with the checkpoint's values."""
    both = stepper.groups, saved["param_groups"]
    may_lack = {*DEFAULTS, *stepper.rule.added_options}
    saved_by = {group[RULE_NAME] for group in both[1] if RULE_NAME in group}
    for name in () if convert else saved_by - {stepper.rule.name}:
        raise ValueError(
            f"{where}: this is a checkpoint of the rule {name}. If that is the same algorithm, "
            "pass convert=True"
        )
    # The same rule may have gained options since, which then keep their values.
    for name in () if saved_by == {stepper.rule.name} else stepper.rule.schema.defaults():
        if name not in may_lack and any(name not in group for group in both[1]):
            raise ValueError(f"{where}: this is another optimizer's checkpoint: it lacks {name}")
    kept = ["params", "offload", *[*_OWN_OPTIONS, "min_8bit_size"] * convert]
    groups = []
    for own, other in zip(*both, strict=True):
        # Our checkpoints leave these options out where they have their defaults.
        left_out = stepper.rule.omitted if "state_dtype" in other else ()
        group = {key: own[key] for key in own.keys() if key not in left_out}  # noqa: SIM118
        group |= _without_offload(other) | upgraded(stepper.rule.schema, other, both[1][0])
        group.pop(RULE_NAME, None)
        groups.append(group | dict(stepper.rule.constants) | {k: own[k] for k in kept if k in own})
    return groups


def _without_offload(group: dict[str, Any]) -> dict[str, Any]:
    """That option describes the machine, and not the run."""
    return {key: value for key, value in group.items() if key != "offload"}


def _read_states(
    where: str, stepper: Stepper, groups: Groups, saved: dict[str, Any], convert: bool
) -> list[_Checked]:
    keys = [key for group in saved["param_groups"] for key in group["params"]]
    for key in (key for key in keys if key not in saved["state"] and str(key) in saved["state"]):
        raise ValueError(
            f"{where}: the state has the key {str(key)!r} where the groups have {key!r}: turn "
            "its keys back into integers"
        )
    schema = stepper.rule.schema
    hyperparameters = list(map(_rules_hyperparameters, saved["param_groups"]))
    declared = list(map(schema.declared_slots, saved["param_groups"]))
    states = [(m, saved["state"].get(keys[m.position], {})) for m in stepper.members()]
    # A checkpoint does not say which dtype its weights had. But if one of a group's weights has a
    # master, then all others of that dtype should.
    with_master = {(m.group, m.param.dtype) for m, own in states if own and own.keys() & _MASTERS}
    checked = []
    for member, state in states:
        if state is not None and not state:
            continue
        spec = stepper.spec(member, groups, ".load_state_dict")
        _refuse_none(spec, state)
        assert state is not None
        theirs = saved["param_groups"][member.group]
        saved_with = {name for name, (is_used, _) in declared[member.group].items() if is_used}
        if theirs.get("ema_decay") is not None:
            saved_with.add("ema")
        if (member.group, member.param.dtype) in with_master and not state.keys() & _MASTERS:
            saved_with |= _MASTERS
        others = spec.others(state)
        # Either of these alone may come from a subclass, or from a rule with the same state.
        if foreign := hyperparameters[member.group] - stepper.groups[member.group].keys():
            _refuse_unknown_state(spec, others, list(declared[member.group]), min(foreign))
        tolerance = Tolerance(
            may_lack=partial(_may_lack, set() if convert else saved_with),
            casts=True,
            # Our own checkpoint may be from before its state could follow a new `state_dtype`.
            recodes=convert or "state_dtype" in theirs,
            reblocks=convert,
        )
        sources = spec.sources(state, tolerance)
        if "step" in sources and read_count(f"{spec.where}.step", sources["step"].values) == 0:
            # A partial load has filled such a slot from an optimizer that keeps no count.
            first = (sources.get(slot.name) for slot in spec.slots if slot.from_first_step)
            if any(source is not None and _is_nonzero(source) for source in first):
                sources["step"] = Source(1)
        copies = {
            key: _copy_to(value, "cpu" if spec.is_offloaded else spec.param.device)
            for key, value in others.items()
            if not (convert and (_STORAGE_KEYS.fullmatch(str(key)) or str(key).endswith("_int8")))
        }
        checked.append(_Checked(member.param, spec, sources, copies))
    return checked


def _may_lack(saved_with: set[str], slot: Slot) -> bool:
    return slot.optional and slot.name not in saved_with


def _refuse_none(spec: StateSpec, state: State | None) -> None:
    if state is None:
        raise ValueError(
            f"{spec.where} has None for its state. Without that entry it starts afresh"
        )
    for slot in spec.slots:
        if state.get(slot.key, ...) is None:
            cure = ". To start it afresh, delete that entry and pass convert=True" * slot.optional
            raise ValueError(f"{spec.where}.{slot.key} is missing: it is None{cure}")


def _is_nonzero(source: Source) -> bool:
    return not torch.is_tensor(source.values) or bool(local(source.values).any())


def _refuse_partial_load(checked: list[_Checked]) -> None:
    """Release 0.1 saved as int8 the slots that now stay in bfloat16, under other keys. A partial
    distributed load skips those, and leaves zeros beside the count and the other moments."""
    kept_finer, others = [], []
    for _, spec, sources, _ in checked:
        moments = [slot for slot in spec.slots if slot.role == "moment" and slot.name in sources]
        finer = [s for s in moments if (s.dtype, s.asked_dtype) == ("bfloat16", "int8")]
        kept_finer += [(spec, slot, sources[slot.name]) for slot in finer]
        others += [sources[slot.name] for slot in moments if finer and slot not in finer]
    if not any(_is_nonzero(source) for *_, source in kept_finer) and any(map(_is_nonzero, others)):
        spec, slot, _ = kept_finer[0]
        raise ValueError(
            f"{spec.where}.{slot.name} has not been loaded, while the rest of its state has. Load "
            "a distributed checkpoint of an earlier release with optimcore.torch.load_distributed"
        )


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


def _warn_of_replaced_options(
    where: str, live: Groups, groups: Groups, chosen: Collection[str]
) -> None:
    def value(group: dict[str, Any], name: str) -> Any:
        return group[name] or "float32" if name == "state_dtype" else group[name]

    changes = {
        name: f"{name}={own[name]!r} by {new[name]!r}"
        for own, new in zip(live, groups, strict=True)
        for name in _OWN_OPTIONS
        if name in chosen and value(own, name) != value(new, name)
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
        for key in group.keys() - values.keys():
            del group[key]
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


def save(stepper: Stepper) -> dict[str, Any]:
    stepper.require_whole_state()
    averages.prepare_to_save(stepper, "state_dict")
    stepper.make_state(_incomplete(stepper))
    members = stepper.members()
    positions = {id(param): position for position, _, param, _ in reversed(members)}
    groups = [
        _without_offload(group)
        | group_state.as_numbers(stepper.rule, group)
        | {"params": [positions[id(param)] for param in group["params"]]}
        for group in stepper.groups
    ]
    key = running_clip.HISTORY
    if groups and (key in groups[0] or distributed_checkpoint.is_listing_keys_to_load()):
        groups[0][key] = running_clip.as_list(groups[0].get(key, []), len(members))
    states = _for_saving(stepper).items()
    state = {positions[id(key)] if torch.is_tensor(key) else key: own for key, own in states}
    return {"state": state, "param_groups": groups}


def _incomplete(stepper: Stepper) -> list[Member]:
    """Those whose state lacks a slot that an option has asked for since their last step."""
    needed: dict[Any, list[Slot]] = {}
    found = []
    for member in stepper.members():
        if state := stepper.state.get(member.param):
            kind = member.group, member.param.dtype, member.param.ndim
            if kind not in needed:
                slots = stepper.spec(member, stepper.groups).slots
                needed[kind] = [slot for slot in slots if slot.role != "scales"]
            if any(s.name not in state and f"{s.name}_int8" not in state for s in needed[kind]):
                found.append(member)
    return found


def _for_saving(stepper: Stepper) -> dict[Any, State]:
    """The state, with counts as torch's optimizers keep them: as floats on the CPU."""
    saved = {param: _gatherable(param, state) for param, state in stepper.state.items()}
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
    for member in stepper.members() if unstarted and stepper.last_step is not None else ():
        if member.param in unstarted:
            for slot in stepper.spec(member, stepper.groups).slots:
                if slot.from_first_step:  # Its absence tells torch to start it afresh.
                    saved[member.param].pop(slot.name, None)
    return saved
