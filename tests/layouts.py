"""Shapes and views for property tests."""

from dataclasses import dataclass

import torch
from hypothesis import strategies as st

#: Both sides of every vector width and chunk size.
ODD_LENGTHS = sorted(
    {n + d for n in (2, 4, 8, 16, 32, 1024, 2048, 4096, 8192, 16384) for d in (-1, 0, 1, 4)}
)

shapes = st.lists(st.integers(1, 7), max_size=5).map(tuple)


@dataclass
class Layout:
    """A way to cut a view out of a larger array."""

    base_shape: tuple
    slices: tuple
    axes: tuple

    def cut(self, base):
        part = base[(*self.slices, ...)]
        return (
            part.permute(self.axes) if isinstance(part, torch.Tensor) else part.transpose(self.axes)
        )


@st.composite
def views_of(draw, shape, xp):
    order = draw(st.permutations(range(len(shape))))
    steps = [1, 1, 2] if xp.type is torch.Tensor else [1, 1, 2, -1, -2]
    dense = draw(st.booleans())
    base_shape, slices = [], []
    for axis in order:
        step, margin = (1, 0) if dense else (draw(st.sampled_from(steps)), draw(st.integers(0, 1)))
        span = shape[axis] * abs(step)
        base_shape.append(span + margin)
        slices.append(slice(margin, None, step) if step > 0 else slice(span - 1, None, step))
    return Layout(tuple(base_shape), tuple(slices), tuple(map(order.index, range(len(shape)))))
