"""One step that is taken during backward, from its first gradient to the `step()` that ends it."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from ... import _core
from ..._interrupts import deferred_interrupts
from ..._options import SHARED
from ..._types import Array
from .. import _general_step, _group_state, _shards
from .._groups import Group, Member, path_of
from .._pinned import SideStreams
from .running_clip import Clip, NormEstimate

if TYPE_CHECKING:
    from .._optimizer import Optimizer

#: Each bucket costs the host about 0.2 ms, so gradients wait until they make up this share of all
#: elements, or these many.
_BUCKET_SHARE, _LARGEST_BUCKET = 1 / 16, 2**26
#: With offloading the link is the limit. It should start early, and gradients wait for it as well.
_SMALLER_IF_OFFLOADED = 4


def check_clip(optimizer: "Optimizer", clip: Clip) -> None:
    limit = optimizer.max_grad_norm
    if clip is None and limit is not None and limit != math.inf:
        raise ValueError(
            f"{optimizer._rule}.step_in_backward: the global norm is not known until backward "
            "ends, so max_grad_norm needs clip='running' or clip='per_tensor'. For exact clipping, "
            "use offload='all' without step_in_backward"
        )


def _check_disjoint(optimizer: "Optimizer") -> None:
    """The step of one bucket would not see that its tensors overlap those of another."""
    tensors, owners = [], []
    for position, _, param in optimizer._members():
        if param.requires_grad:
            own = (param, *optimizer.state.get(param, {}).values())
            own = [x for x in own if isinstance(x, torch.Tensor) and x.layout == torch.strided]
            tensors += own
            owners += [position] * len(own)
    tensors = [_shards.as_real(x) if x.is_complex() else x for x in tensors]
    _core.check_disjoint(optimizer._rule, tensors, owners, partial(path_of, optimizer.param_groups))


def _comparable(value: Any) -> Any:
    if torch.is_tensor(value):
        return id(value), value._version
    return tuple(map(_comparable, value)) if isinstance(value, list | tuple) else value


def _hyperparameters(rule: str, groups: list[Group]) -> dict[tuple[int, str], Any]:
    names = (*_core.schemas[rule].defaults(), *SHARED)
    return {(g, k): _comparable(group.get(k)) for g, group in enumerate(groups) for k in names}


class EarlyStep:
    """It is given the optimizer at each call, as that must not be kept alive by its own hooks."""

    def __init__(
        self, optimizer: "Optimizer", clip: Clip, side: SideStreams, tensors: int, elements: int
    ) -> None:
        optimizer._check(optimizer.param_groups)
        check_clip(optimizer, clip)
        _check_disjoint(optimizer)
        self._groups = [dict(group) for group in optimizer.param_groups]
        self._read = _hyperparameters(optimizer._rule, self._groups)
        self._estimate = (
            NormEstimate(clip, optimizer.param_groups[0], tensors, elements)
            if _general_step.measures(optimizer)
            else None
        )
        self._side, self._tensors = side, tensors
        self._bucket_size = min(_BUCKET_SHARE * elements, _LARGEST_BUCKET)
        if any(group.get("offload") for group in self._groups):
            self._bucket_size /= _SMALLER_IF_OFFLOADED
        self._bucket: list[tuple[Member, Array]] = []  # With their gradients.
        self._waiting = 0  # The elements in the bucket.
        # Where the last gradient was made: its device, and its stream's handle and object.
        self._device = self._handle = self._stream = None
        #: By position: each parameter whose gradient has been taken, and its placeholder.
        self.arrived: dict[int, tuple[Array, Array]] = {}
        self.stepped: list[Member] = []
        self.backward_has_ended = False
        #: Whether an error has told the user what was stepped.
        self.is_explained = False

    def progress(self, optimizer: "Optimizer") -> str:
        paths = [f"params{path_of(optimizer.param_groups, m.position)}" for m in self.stepped]
        listed = ", ".join(paths if len(paths) <= 8 else [*paths[:4], "...", *paths[-4:]])
        count = f"{len(paths)} of {self._tensors} parameters have already been stepped"
        return f"{count}: {listed}" if paths else "No parameter has been stepped yet"

    def add(self, optimizer: "Optimizer", member: Member, placeholder: Array) -> None:
        """Takes the member's gradient, and leaves the placeholder."""
        param = member.param
        self.follow(optimizer, _shards.local(param).device)
        self._bucket.append((member, _shards.aligned_grad(param)))
        self.arrived[member.position] = param, placeholder
        param.grad = placeholder
        self._waiting += member.param.numel()
        if self._waiting >= self._bucket_size:
            self.flush(optimizer)

    def follow(self, optimizer: "Optimizer", device: Any = None) -> None:
        """Goes on in the current stream of that device, or of the last."""
        device = device or self._device
        on_gpu = device is not None and device.type == "cuda"
        handle = torch._C._cuda_getCurrentRawStream(device.index) if on_gpu else None
        if (device, handle) == (self._device, self._handle):
            return
        with torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext():
            self.flush(optimizer)
        stream = torch.cuda.current_stream(device) if on_gpu else None
        if stream and self._stream:
            stream.wait_stream(self._stream)
        self._device, self._handle, self._stream = device, handle, stream

    def flush(self, optimizer: "Optimizer") -> None:
        """Steps the bucket, and frees its gradients. After an error it can be tried again."""
        if self._bucket:
            members, grads = map(list, zip(*self._bucket, strict=True))
            with deferred_interrupts():
                found = [member.param.grad for member in members]
                try:
                    for member, grad in self._bucket:
                        member.param.grad = grad
                    self._step(optimizer, members, grads)
                finally:
                    for member, grad in zip(members, found, strict=True):
                        member.param.grad = grad
                self.stepped += members
                self._bucket, self._waiting = [], 0

    def _step(
        self, optimizer: "Optimizer", members: Sequence[Member], grads: Sequence[Array]
    ) -> None:
        positions = [member.position for member in members]
        squares = self._estimate and self._estimate.squared_norms(grads, positions)
        place: Any = contextlib.nullcontext()
        if self._stream and any(self._groups[m.group].get("offload") for m in members):
            held = [*map(_shards.local, grads), *[squares] * (squares is not None)]
            place = self._side.job(self._device, held)
        with place, self._with_groups_as_read(optimizer):
            optimizer._step(members, part=_core.Part.early, squares=squares)
        if self._estimate:
            self._estimate.advance()

    @contextlib.contextmanager
    def _with_groups_as_read(self, optimizer: "Optimizer") -> Iterator[None]:
        own: Any = vars(optimizer)
        live, own["param_groups"] = own["param_groups"], self._groups
        try:
            yield
        finally:
            own["param_groups"] = live

    def finish(self, optimizer: "Optimizer", is_complete: bool) -> None:
        """Once all gradients are used up: has the groups count the step, and sets `last_step`."""
        self.follow(optimizer)
        norm: Array | None = self._estimate and self._estimate.finish(is_complete)
        with self._with_groups_as_read(optimizer):
            optimizer._step(None, norm)
        for live, used in zip(optimizer.param_groups, self._groups, strict=True):
            live.update({name: used[name] for name in _group_state.initial(optimizer._rule, used)})
        if norm is not None and optimizer.last_step is not None:
            wide = any(m.param.dtype in (torch.float64, torch.complex128) for m in self.stepped)
            norm = norm if wide else norm.float()
            optimizer.last_step = optimizer.last_step._replace(grad_norm=norm)

    def changed(self, optimizer: "Optimizer") -> list[str]:
        """The hyperparameters that are no longer as they were at the first gradient."""
        now = _hyperparameters(optimizer._rule, optimizer.param_groups)
        return sorted({name for (g, name), value in self._read.items() if now[g, name] != value})
