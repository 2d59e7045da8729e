"""The tensors of state that one parameter needs, as the core's schema describes them."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any, Literal, NamedTuple

Shape = tuple[int, ...]


class Slot(NamedTuple):
    """See csrc/optim/state/slots.h."""

    name: str
    #: Its name in a torch optimizer's state.
    key: str
    role: Literal["count", "master", "moment", "scales", "statistic", "average"]
    dtype: str
    shape: Shape
    #: In elements.
    strides: Shape
    initial: float
    #: Whether an option switches it on.
    optional: bool
    #: What `state_dtype` asks for, which is coarser than `dtype` if the slot does not allow that.
    asked_dtype: str
    #: Whether it is never negative.
    square: bool
    #: Whether the first gradient or weight is copied into it.
    from_first_step: bool
    #: Whether it is right only if it has had every step that is counted.
    is_tied_to_count: bool
    #: For a moment, the name of the scales that it has as int8.
    scales: str
    #: Whether its axes are its weight's, so that it is sharded with that.
    follows_weight: bool
    #: Such a statistic has length 1 for these axes, and lacks a negative one.
    summed_axes: Shape
    #: Whether it is in pinned host memory, while its weight is on a GPU.
    is_offloaded: bool


def as_slots(described: Iterable[tuple[Any, ...]]) -> list[Slot]:
    return list(map(Slot._make, described))


def summed_shape(shape: Sequence[int], axes: Collection[int]) -> Shape:
    kept = ((axis, length) for axis, length in enumerate(shape) if axis - len(shape) not in axes)
    return tuple(1 if axis in axes else length for axis, length in kept)


def axis_order(shape: Sequence[int], strides: Sequence[int]) -> list[int]:
    """The axes longer than 1, from the outermost in. int8 state is in blocks along them."""
    long = [axis for axis, length in enumerate(shape) if length > 1 and 0 not in shape]
    return sorted(long, key=lambda axis: -abs(strides[axis]))


def dense_strides(shape: Sequence[int], order: Sequence[int]) -> Shape:
    """The strides, in elements, of a dense array whose `axis_order` is `order`."""
    strides, stride = [1] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = stride
        stride *= shape[axis]
    return tuple(strides)
