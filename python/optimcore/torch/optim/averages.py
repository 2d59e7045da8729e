"""The averages of the weights that `ema_decay` keeps."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ..._interrupts import deferred_interrupts
from ..._types import Array
from ..distributed.dtensor import local
from ..interop.weight_caches import drop_cached_weights
from .groups import Member
from .stepper import Stepper


def _averaged(stepper: Stepper) -> list[Member]:
    return [
        member
        for member in stepper.members()
        if stepper.groups[member.group]["ema_decay"] is not None
        and (member.param.is_floating_point() or member.param.is_complex())
    ]


def _kept(stepper: Stepper, members: list[Member]) -> list[Member]:
    """Those that have an average, brought up to date."""
    stepper.require_whole_state()
    if not stepper.holds_averages:
        stepper.unstarted.follow_weights(stepper.groups, stepper.state, members)
    return [member for member in members if "ema" in stepper.state.get(member.param, ())]


def require_not_swapped(stepper: Stepper, what: str) -> None:
    if stepper.holds_averages:
        raise RuntimeError(
            f"{stepper.rule.name}: {what} is refused inside swap_ema(), as training would "
            "resume from the averages. Save or load a run outside it, and only the model inside"
        )


def prepare_to_save(stepper: Stepper, what: str) -> None:
    require_not_swapped(stepper, what)
    stepper.unstarted.follow_weights(stepper.groups, stepper.state, stepper.members())


def of(stepper: Stepper) -> list[Array | None] | None:
    """A frozen parameter gets no state, as it is its own average."""
    if all(group["ema_decay"] is None for group in stepper.groups):
        return None
    with stepper.lock:
        stepper.require_model_weights("ema")
        averaged = _averaged(stepper)
        kept = {member.position for member in _kept(stepper, averaged)}
        kept |= {i for i, _, param, _ in averaged if param.requires_grad or param.grad is not None}
        trained = [member for member in averaged if member.position in kept]
        stepper.make_state(trained)
        found = {i: param.detach() for i, _, param, _ in averaged}
        found |= {i: stepper.state[param]["ema"] for i, _, param, _ in trained}
    return [found.get(i) for i in range(len(stepper.members()))] if found else None


@contextmanager
def swapped_in(stepper: Stepper) -> Iterator[None]:
    stepper.require_model_weights("swap_ema")
    averaged = _averaged(stepper)
    if not averaged or stepper.holds_averages:
        raise RuntimeError(f"{stepper.rule.name}.swap_ema needs ema_decay, and does not nest")
    params = [member.param for member in averaged]
    drop_cached_weights(params)
    with stepper.lock:
        members = _kept(stepper, averaged)
        stepper.make_state(members)
    pairs = [(param, local(stepper.state[param]["ema"])) for _, _, param, _ in members]
    # Beside the averages, which are on the host if the GPU has no room for a second model.
    kept = [local(param.detach()).to(average.device, copy=True) for param, average in pairs]

    def hold(values: list[Array], swapped: bool) -> None:
        with deferred_interrupts():
            stepper.holds_averages = True
            drop_cached_weights(params)
            for (param, _), value in zip(pairs, values, strict=True):
                local(param.detach()).copy_(value)
                torch.autograd.graph.increment_version(param)
            stepper.holds_averages = swapped

    try:
        try:
            hold([average for _, average in pairs], True)
            yield
        finally:
            hold(kept, False)
    finally:
        if stepper.holds_averages:  # An interrupt came just before they were deferred.
            hold(kept, False)
