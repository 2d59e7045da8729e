"""What one optimizer knows of other ranks, and what it must refuse because of them."""

import operator
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from ... import _core
from ..._placement import Placement
from ..._types import Array
from ...optim.options import SHARED
from ...state.slots import axis_order
from ..clipping import squares_of
from ..interop import deepspeed
from ..optim.rule import Rule
from . import dtensor
from .agreement import Agreement, Voters, hash_of
from .communicator import Communicator, Parts, axis_key
from .placement import RankGroup, parts_of, placement_of, process_group
from .transfers import device_for

Groups = list[dict[str, Any]]


def _hash_of_options(value: Any, number: Callable[[Any], Any] = float) -> int:
    """`number` gives what stands for each float or 0-d tensor in the nested lists."""

    def plain(x: Any) -> Any:
        if isinstance(x, list | tuple):
            return list(map(plain, x))
        return x if x is None or isinstance(x, str) else number(x)

    return hash_of(plain(value))


class Ranks:
    def __init__(self, rule: Rule, shard_group: RankGroup, replica_group: RankGroup) -> None:
        self._rule, self._schema, self._is_divided = rule.name, rule.schema, rule.is_divided
        self.shard_group, self._replica_group = shard_group, replica_group
        self._replicas: Any = None  # That group, if it has other ranks.
        self.originals = deepspeed.Originals()
        self.agreement = Agreement(rule.name)
        defaults = self._schema.defaults() | dict.fromkeys(SHARED)
        self.options = [name for name in defaults if name != "offload"]
        self._choices = [k for k in self.options if not isinstance(defaults[k], float | list)]
        self._params: list[Array] | None = None
        self._specs: list[int | None] = []
        self._hashed: Any = None  # What `_hashes` was last given, and what it found.
        #: False once a step has found that no other rank and no wrapper is involved.
        self.matter = True
        #: The parameters' device, or None if they are on several.
        self.device: Any = None
        self.has_only_dtensors = False

    def follow(self, groups: Groups) -> None:
        """Looks at the parameters again. A model may be wrapped after its optimizer is made."""
        params = [param for group in groups for param in group["params"]]
        devices = list(dict.fromkeys(dtensor.local(param).device for param in params))
        self.device = None if devices[1:] else next(iter(devices), torch.device("cpu"))
        specs = list(map(dtensor.spec_of, params))
        if self._params and specs == self._specs and all(map(operator.is_, self._params, params)):
            return
        replicas = process_group(self._replica_group)
        self._replicas = replicas if replicas is not None and replicas.size() > 1 else None
        self._placements, self._specs = [placement_of(p, self._replicas) for p in params], specs
        self.has_only_dtensors = None not in specs
        self._is_flattened = self.originals.are_flattened_to(params)
        try:
            self._parts, self._problem = parts_of(self._rule, params, self.shard_group), ""
        except ValueError as error:
            self._parts, self._problem = None, str(error)
        self._voters = _voters_of(self._placements, self._parts, next(iter(devices), self.device))
        self._is_flat = any(own.is_flat for own in self._placements)
        self._is_ambiguous = any(own.is_ambiguous for own in self._placements)
        self.matter = bool(self._voters or self._is_flat or self._is_flattened or self._problem)
        self._params, self._hashed = params, None
        self._communicators: dict[tuple[int, ...], Communicator] = {}
        self._skip: Array | None = None
        placements = dict(enumerate(self._placements if self._voters else ()))
        agree: Any = weakref.WeakMethod(self.agree)  # A cycle would keep the weights alive.
        self._whole = Communicator(
            placements, self._parts, self.agreement.record, lambda present: agree()(present)
        )

    def placement_for_core(self, param: Array) -> _core.Placement | None:
        is_shared = dtensor.is_dtensor(param) or self._replicas is not None
        return placement_of(param, self._replicas).for_core() if is_shared else None

    def start(
        self, groups: Groups, needs_norm: bool, tracks_norms: bool, found_inf: Array | None
    ) -> tuple[Communicator | None, Array | None]:
        """Gives a step's communicator and what it is to skip by, or refuses the step."""
        if self._params is None:
            self.follow(groups)
        spans_model = needs_norm or self._schema.needs_all_tensors
        # Whether the ranks add up each parameter's norms.
        self._tracks = tracks_norms and (self._whole.has_shards or self._is_flat)
        # FSDP1 may run steps in backward on only those ranks that hold a piece of a parameter.
        is_needed = spans_model or self._tracks or found_inf is not None or self.shard_group
        voters = [own for own in self._voters if is_needed or not own.hold_other_parts]
        self._groups, self._needs_norm = groups, needs_norm
        self.agreement.start(voters, found_inf)
        if problem := self._refusal(groups, spans_model) or (
            tracks_norms and self._tracking_refusal()
        ):
            self._params = None
            raise ValueError(problem)
        if not voters:
            return None, found_inf
        device = self.device or voters[0].device
        if self._skip is None or self._skip.device != device:
            with torch.inference_mode(False):
                self._skip = torch.zeros((), dtype=torch.float64, device=device)
        return self._whole, self._skip

    def compare(self, groups: Groups) -> None:
        """For a step in backward, which takes no votes: refuses it, or has the ranks compare their
        parameters and options if those are new."""
        if not (self.matter or torch.distributed.is_initialized()):
            return
        self.follow(groups)
        if problem := self._refusal(groups, spans_model=False):
            raise ValueError(problem)
        voters = [own for own in self._voters if not own.hold_other_parts]
        if voters and self._hashed is None:
            self._groups, self._needs_norm, agreement = groups, False, Agreement(self._rule)
            self._tracks = False
            agreement.start(voters, None)
            agreement.vote(self._hashes(bytes(len(self._placements)), True), self._hash_of_numbers)

    def _needs_whole_tensors(self, groups: Groups) -> bool:
        return any(map(self._schema.needs_whole_tensors, groups))

    def _refusal(self, groups: Groups, spans_model: bool) -> str:
        is_unplaced = self._is_flattened or self._is_flat or self._is_ambiguous
        needs_whole = is_unplaced and self._needs_whole_tensors(groups)
        if self._is_flattened and (needs_whole or self._schema.has_group_state):
            return f"{self._rule} needs the model's own weights, {deepspeed.RULE_REFUSAL}"
        if self._is_flattened and spans_model:
            return f"{self._rule}: {deepspeed.NORM_REFUSAL}"
        if self._is_flat and needs_whole:
            return (
                f"{self._rule} needs whole tensors, but FSDP has cut these into flat shards: use "
                "FSDP2's fully_shard"
            )
        if self._is_ambiguous and needs_whole:
            return (
                f"{self._rule} needs whole tensors, but two strided shards of one axis do not say "
                "where their elements lie. Have FSDP2 shard another axis, with shard_placement_fn"
            )
        return self._problem if spans_model else ""

    def _tracking_refusal(self) -> str:
        where = f"{self._rule}: track_norms"
        if self._is_flattened:
            return f"{where} needs the model's own weights, {deepspeed.CAUSE}. Use FSDP2"
        if self._is_flat and self.shard_group is not None:
            return f"{where} cannot span both FSDP1's shards and shard_group. Use FSDP2"
        return self._problem if self._is_flat else ""

    def agree(self, has_gradient: bytes, is_last: bool = True) -> None:
        """Takes the votes that are still due. `has_gradient` has a byte for each parameter."""
        agreement, first = self.agreement, self._groups[0]
        while agreement.voters:
            if not agreement.voters[0].hold_other_parts:
                hashes = self._hashes(has_gradient, is_last)
                ballot = agreement.vote(hashes, self._hash_of_numbers, is_last)
            elif is_last:
                sums = self._needs_norm, self._schema.needs_all_tensors
                kind = hash_of((*sums, self._tracks and self._is_flat, first["skip_nonfinite"]))
                ballot = agreement.vote(
                    (0, 0, kind), lambda: (_hash_of_options(first["max_grad_norm"]), 0)
                )
            if not is_last:
                return
            if not agreement.voters:
                assert self._skip is not None
                torch.sum(ballot.to(self._skip.device), 0, out=self._skip)

    def _hashes(self, has_gradient: bytes, is_last: bool) -> tuple[int, ...]:
        choices = [list(map(group.get, self._choices)) for group in self._groups]
        if self._hashed is None or self._hashed[0] != (has_gradient, choices):
            needs_whole = self._needs_whole_tensors(self._groups)
            members = list(
                zip(self._descriptions(needs_whole), map(bool, has_gradient), strict=True)
            )
            if not needs_whole:  # Then only the sum of all totals counts.
                members.sort(key=repr)
            # A schedule may change any number but an integer, and no collective depends on those.
            chosen = _hash_of_options(choices, lambda x: x if isinstance(x, int) else "a number")
            found = hash_of([own for own, _ in members]), hash_of(members), chosen
            self._hashed = (has_gradient, choices), found
        params, gradients, options = self._hashed[1]
        return params, 2 * gradients + is_last, 4 * options + 2 * self._tracks + self._needs_norm

    def _descriptions(self, needs_whole: bool) -> Iterator[Any]:
        """What all ranks must have alike, for each parameter."""
        placements = iter(self._placements)
        for g, group in enumerate(self._groups):
            names = iter(group.get("param_names", ()))
            for param, own in zip(group["params"], placements, strict=False):
                # Replicas that divide the work exchange results in the order of their memory.
                divides = needs_whole and (own.replica_axes or self._replicas)
                order = axis_order(param.shape, param.stride()) if divides else None
                name, is_plain = next(names, None), own.mesh is None
                yield g, name, own.shape, own.cuts, is_plain, param.dtype, order

    def _hash_of_numbers(self) -> tuple[int, int]:
        options = [list(map(own.get, self.options)) for own in self._groups]
        # Only the tensors that plain replicas divide among them must be equal.
        groups = self._groups if self._replicas else ()
        divided = (p for own in groups for p in own["params"] if self._is_divided(p, own))
        plain = (p for p in divided if p.grad is not None and not dtensor.is_dtensor(p))
        copies = [x for p in plain for x in (p, p.grad)]
        squares = squares_of(copies).float().tolist() if copies else []
        return _hash_of_options(options), hash_of(squares)

    def aligned(self, grads: list[Array | None]) -> list[Array | None]:
        """The gradients, sharded as their parameters are. Ranks vote before they redistribute."""
        pairs = list(zip(grads, self._params or (), strict=True))
        if not (others := [i for i, pair in enumerate(pairs) if not dtensor.is_aligned(*pair)]):
            return grads
        self.agree(bytes(grad is not None for grad in grads), is_last=False)
        grads = list(grads)
        for i in others:
            self.agreement.record(dtensor.dummy_alignment(*pairs[i]))
            grads[i] = dtensor.aligned(*pairs[i])
        return grads

    def for_some(self, positions: Iterable[int], is_recorded: bool = False) -> Communicator | None:
        """A communicator that takes no vote, and reaches only these parameters' own shards."""
        if all(own.hold_other_parts for own in self._voters):
            return None
        key = (is_recorded, *positions)
        if key not in self._communicators:
            if len(self._communicators) > len(self._placements):
                self._communicators.clear()
            record = self.agreement.record if is_recorded else lambda *_: None
            placements = {i: self._placements[i] for i in key[1:]}
            self._communicators[key] = Communicator(placements, None, record)
        return self._communicators[key]


def _voters_of(placements: Sequence[Placement], parts: Parts | None, device: Any) -> list[Voters]:
    meshes = [mesh for mesh in dict.fromkeys(own.mesh for own in placements) if mesh is not None]
    axes = [(m, k) for m in meshes if m.get_coordinate() for k in range(m.ndim) if m.size(k) > 1]
    groups = dict.fromkeys(m.get_group(k) for m, k in sorted(axes, key=lambda own: axis_key(*own)))
    groups |= {own.replica_group: None for own in placements if own.replica_group is not None}
    if groups:
        device = axes[0][0].device_type if axes else device_for(next(iter(groups)), device)
    voters = [Voters(tuple(groups), device, False)] if groups else []
    return voters + ([Voters((parts.group,), parts.device, True)] if parts else [])
