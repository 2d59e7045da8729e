"""Keeping ranks in step, so that none waits for a collective that another never starts.

Before a step writes anything, the ranks *vote*: they all-reduce hashes of all that their
collectives depend on. A rank whose hashes are those of its last step does not wait for the result,
which its kernels read as their skip flag. A rank whose hashes are new does wait.

If that rank learns that the others differ, or if any rank refuses the step, it runs the last step's
collectives on dummy data, because the others may be in those. Then it raises. The others raise at
the end of this step on a CPU, and of their next on a GPU.
"""

import zlib
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ..._types import Array

#: A ballot starts with a refusal and GradScaler's `found_inf`. Then it has each hash and its
#: negative. After an all-reduce by maximum, such a pair adds up to 0 only if all ranks agree.
_REFUSED, _FOUND_INF, _HASHES = range(3)
_DIFFERENCES = (
    "their parameters' names, shapes, layouts or order. Give each the same list, as from "
    "model.named_parameters()",
    "which parameters have a gradient. Use each parameter on all ranks, or set its .grad to zeros",
    *["their options, or in track_norms. Give each the same"] * 2,
    "their weights or gradients, which replica_group needs to be the same. Wrap the model in DDP "
    "and step after a synchronised backward pass, or leave replica_group out",
)


def hash_of(value: Any) -> int:
    """Unlike `hash`, it is the same in every process."""
    return zlib.crc32(repr(value).encode())


class Voters(NamedTuple):
    #: An all-reduce over one group after the other reaches them all.
    groups: tuple[Any, ...]
    device: Any
    #: Whether they hold other parameters, as pipeline stages do, and not shards of the same ones.
    hold_other_parts: bool


class _Collective(NamedTuple):
    #: Runs it on dummy data. For a vote, that is a refusal.
    replay: Callable[[], Any]
    spans_parts: bool
    hashes: tuple[int, ...] | None = None
    ballot: Array | None = None


def _ballot(voters: Voters, hashes: tuple[int, ...], is_refusal: bool = False) -> Array:
    values = [is_refusal, 0, *(sign * own for own in hashes for sign in (1, -1))]
    return torch.tensor(values, dtype=torch.float64, device=voters.device)


def _all_reduce(voters: Voters, ballot: Array) -> None:
    for group in voters.groups:
        dist.all_reduce(ballot, dist.ReduceOp.MAX, group)


def _refuse(voters: Voters) -> None:
    _all_reduce(voters, _ballot(voters, (0,) * len(_DIFFERENCES), is_refusal=True))


class Agreement:
    """Serves one optimizer. Each step calls `start`, `vote`, and then `finish` or `withdraw`."""

    def __init__(self, where: str) -> None:
        self._where = where
        self._last_step: list[_Collective] = []
        self._unread: tuple[Array, Any] | None = None  # A result, and the event of its arrival.
        self.start([], None)

    def start(self, voters: list[Voters], found_inf: Array | None) -> None:
        #: Those who have yet to cast their last vote of this step.
        self.voters = list(voters)
        self._found_inf, self._result = found_inf, None
        self._done: list[_Collective] = []
        self._is_as_before = bool(self._last_step)

    def record(self, replay: Callable[[], Any], spans_parts: bool = False) -> None:
        self._done.append(_Collective(replay, spans_parts))

    def vote(
        self, hashes: tuple[int, ...], numbers: Callable[[], tuple[int, int]], is_last: bool = True
    ) -> Array:
        """Has the next voters compare `hashes`, and if those are new also two hashes of `numbers`
        that may change at every step. Gives a ballot whose sum is above 0 if the step is off."""
        voters = self.voters[0]
        before = self._last_step[len(self._done) :][:1] if self._is_as_before else []
        if voters.hold_other_parts:  # They go on as before when only our own part has changed.
            before = [own for own in self._last_step if own.spans_parts][:1]
        is_new = not before or before[0].hashes != hashes
        blank = _ballot(voters, (*hashes, 0, 0)) if is_new else before[0].ballot
        assert blank is not None
        ballot = _ballot(voters, (*hashes, *numbers())) if is_new else blank.clone()
        if self._result is not None and voters.hold_other_parts:
            ballot[:_HASHES].copy_(self._result[:_HASHES])
            ballot[_REFUSED] += self._result[_HASHES:].sum().to(ballot.device)
        elif self._found_inf is not None:
            ballot[_FOUND_INF] = self._found_inf
        _all_reduce(voters, ballot)
        replay = partial(_refuse, voters)
        self._done.append(_Collective(replay, voters.hold_other_parts, hashes, blank))
        problem = _problem_in(ballot) if is_new else None
        if is_last or problem:
            del self.voters[0]
        if problem:
            raise RuntimeError(f"{self._where}: nothing was stepped, because {problem}")
        self._result, self._is_as_before = ballot, self._is_as_before and not is_new
        return ballot

    def withdraw(self) -> None:
        """After an error: joins whatever the other ranks will still wait for."""
        if self._is_as_before:
            rest = [own.replay for own in self._last_step[len(self._done) :]]
        else:
            across = [own.replay for own in self._last_step if own.spans_parts]
            rest = [partial(_refuse, v) for v in self.voters if not (v.hold_other_parts and across)]
            rest += across[sum(own.spans_parts for own in self._done) :]
        for replay in rest if self.voters or self._done else ():
            replay()
        self.start([], None)

    def finish(self) -> None:
        result, self._last_step = self._result, self._done or self._last_step
        self.start([], None)
        if result is None or (result.is_cuda and torch.cuda.is_current_stream_capturing()):
            return
        if not result.is_cuda and (problem := _problem_in(result)):
            raise RuntimeError(f"{self._where}: nothing was stepped, because {problem}")
        earlier, self._unread = self._unread, None
        if result.is_cuda:
            on_host = result.to("cpu", non_blocking=True)
            self._unread = on_host, torch.cuda.current_stream(result.device).record_event()
        if earlier is not None:
            earlier[1].synchronize()
            if problem := _problem_in(earlier[0]):
                raise RuntimeError(
                    f"{self._where}: the step before this one was skipped, as {problem}"
                )


def _problem_in(result: Array) -> str | None:
    refused, _, *hashes = result.tolist()
    if refused:
        return "another rank could not take it. That rank's error has the cause"
    pairs = zip(hashes[::2], hashes[1::2], _DIFFERENCES, strict=True)
    return next((f"ranks differ in {what}" for most, least, what in pairs if most + least), None)
