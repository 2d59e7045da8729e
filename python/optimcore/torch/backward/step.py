"""One step that is taken during backward, from its first gradient to the `step()` that ends it."""

import contextlib
import math
from functools import partial
from typing import Any

import torch

from ... import _core
from ..._interrupts import deferred_interrupts
from ..._types import Array
from ..dense import as_real
from ..distributed.dtensor import local
from ..interop.torch_internals import stream_handle, version_of
from ..optim import group_state
from ..optim.groups import Group, Member, measures, path_of
from ..optim.stepper import Call, Stepper
from ..pinned import SideStreams
from .running_clip import Clip, NormEstimate

#: Each bucket costs the host about 0.1 ms, so gradients wait until they make up this share of all
#: elements, or these many.
_BUCKET_SHARE, _LARGEST_BUCKET = 1 / 16, 2**26
#: With offloading the link is the limit. It should start early, and gradients wait for it as well.
_SMALLER_IF_OFFLOADED = 4


def check_clip(stepper: Stepper, clip: Clip) -> None:
    limit = stepper.groups[0]["max_grad_norm"]
    if clip is None and limit is not None and limit != math.inf:
        raise ValueError(
            f"{stepper.rule.name}.step_in_backward: the global norm is not known until backward "
            "ends, so max_grad_norm needs clip='running' or clip='per_tensor'. For exact clipping, "
            "use offload='all' without step_in_backward"
        )


def _check_disjoint(stepper: Stepper, members: list[Member]) -> None:
    """The step of one bucket would not see that its tensors overlap those of another."""
    states = {id(param): own.values() for param, own in stepper.state.items()}
    owners = [[p, *states.get(id(p), ())] if p.requires_grad else [] for _, _, p, _ in members]
    owners = [list(map(as_real, own)) if own and own[0].is_complex() else own for own in owners]
    _core.check_disjoint(stepper.rule.name, owners, partial(path_of, stepper.groups))


def _comparable(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(_comparable, value))
    return (id(value), version_of(value)) if isinstance(value, torch.Tensor) else value


class EarlyStep:
    def __init__(
        self, stepper: Stepper, members: list[Member], clip: Clip, side: SideStreams, elements: int
    ) -> None:
        live, self.members = stepper.groups, members
        stepper.check(live)
        check_clip(stepper, clip)
        _check_disjoint(stepper, self.members)
        stepper.ranks.compare(live)
        self._stepper, self._side, self._tracked = stepper, side, stepper.tracked
        self._groups = [dict(group) for group in live]
        self._read = self._hyperparameters(live)
        tensors = len(self.members)
        self._estimate = NormEstimate(clip, live[0], tensors, elements) if measures(live) else None
        self._offloads = [bool(group.get("offload")) for group in self._groups]
        self._bucket_size = min(_BUCKET_SHARE * elements, _LARGEST_BUCKET)
        self._bucket_size /= _SMALLER_IF_OFFLOADED if any(self._offloads) else 1
        self._bucket: list[Member] = []
        self._waiting = self._buckets = 0  # The elements in the bucket, and the buckets before it.
        # Where the last gradient was made: its device, and its stream's handle and object.
        self._device: Any = None
        self._handle: int | None = None
        self._stream: Any = None
        #: By position: each parameter whose gradient has been taken, and its placeholder.
        self.arrived: dict[int, tuple[Array, Array]] = {}
        self.stepped: list[Member] = []
        self.backward_has_ended = False
        #: Whether an error has told the user what was stepped.
        self.is_explained = False

    def _hyperparameters(self, groups: list[Group]) -> dict[tuple[int, str], Any]:
        names = self._stepper.ranks.options
        return {(g, k): _comparable(group.get(k)) for g, group in enumerate(groups) for k in names}

    def progress(self) -> str:
        paths = [f"params{path_of(self._groups, member.position)}" for member in self.stepped]
        listed = ", ".join(paths if len(paths) <= 8 else [*paths[:4], "...", *paths[-4:]])
        count = f"{len(paths)} of {len(self.members)} parameters have already been stepped"
        return f"{count}: {listed}" if paths else "No parameter has been stepped yet"

    def add(self, item: Member, device: Any, placeholder: Array) -> None:
        """Takes the item's gradient, which is on `device`, and leaves the placeholder."""
        param = item.param
        if device != self._device or (self._stream and stream_handle(device.index) != self._handle):
            self.follow(device)
        self._bucket.append(item)
        self.arrived[item.position] = param, placeholder
        param.grad = placeholder
        self._waiting += param.numel()
        if self._waiting >= self._bucket_size:
            self.flush()

    def follow(self, device: Any = None) -> None:
        """Goes on in the current stream of that device, or of the last."""
        device = device or self._device
        on_gpu = device is not None and device.type == "cuda"
        handle = stream_handle(device.index) if on_gpu else None
        if handle == self._handle and device == self._device:
            return
        with torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext():
            self.flush()
        stream = torch.cuda.current_stream(device) if on_gpu else None
        if stream and self._stream:
            stream.wait_stream(self._stream)
        self._device, self._handle, self._stream = device, handle, stream

    def flush(self) -> None:
        """Steps the bucket, and frees its gradients. After an error it can be tried again."""
        if not (items := self._bucket):
            return
        ranks = self._stepper.ranks.for_some(item.position for item in items)
        with deferred_interrupts():
            squares = self._estimate and self._estimate.squared_norms(items, ranks)
            place: Any = contextlib.nullcontext()
            if self._stream and any(self._offloads[item.group] for item in items):
                held = [local(item.grad) for item in items] + [squares] * (squares is not None)
                place = self._side.job(self._device, held)
            with place:
                call = Call(ranks, squares=squares, is_early=True, tracked=self._tracked)
                self._stepper.run(self._buckets, self._groups, items, call)
            if self._estimate:
                self._estimate.advance()
            self.stepped += [self.members[item.position] for item in items]
            self._bucket, self._waiting, self._buckets = [], 0, self._buckets + 1

    def finish(self, is_complete: bool) -> None:
        """Once all gradients are used up: has the groups count the step, and sets `last_step`."""
        stepper = self._stepper
        self.follow()
        norm: Array | None = self._estimate and self._estimate.finish(is_complete)
        stepper.run("end", self._groups, [], Call(grad_norm=norm))
        for live, used in zip(stepper.groups, self._groups, strict=True):
            live.update({name: used[name] for name in group_state.initial(stepper.rule, used)})
        if norm is not None and stepper.last_step is not None:
            wide = any(m.param.dtype in (torch.float64, torch.complex128) for m in self.stepped)
            stepper.last_step = stepper.last_step._replace(grad_norm=norm if wide else norm.float())

    def changed(self) -> list[str]:
        """The hyperparameters that are no longer as they were at the first gradient."""
        now = self._hyperparameters(self._stepper.groups)
        return sorted({name for (g, name), value in self._read.items() if now[g, name] != value})
