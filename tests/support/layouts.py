"""Shapes and views for property tests."""

from dataclasses import dataclass

import numpy as np
import torch
from hypothesis import strategies as st

from libraries import assert_same_bits, host, random_arrays

#: Both sides of every vector width and chunk size.
ODD_LENGTHS = sorted(
    {n + d for n in (2, 4, 8, 16, 32, 1024, 2048, 4096, 8192, 16384) for d in (-1, 0, 1, 4)}
)

#: Rows and columns on both sides of every way that matrices are cut into tiles.
MATRICES = [
    (1, 1),
    (1, 40_000),
    (2, 20_001),
    (8, 4100),
    (4100, 8),
    (3000, 27),
    (70_000, 3),
    (64, 132),
    (65, 64),
    (300, 2052),
    (129, 2049),
    (20, 768),
    (9, 8192),
]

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


@dataclass
class Guarded:
    """A view in a library, with a numpy twin. Whatever is around it must never change."""

    view: object
    values: np.ndarray
    base: object
    twin_base: np.ndarray

    def check_untouched(self):
        assert_same_bits(self.base, self.twin_base)

    def check_surroundings(self):
        self.values[...] = host(self.view)
        self.check_untouched()


def guarded_view(data, xp, shape, dtype, seed, scale=1.0):
    layout = data.draw(views_of(shape, xp))
    twin_base = random_arrays(seed, [layout.base_shape], dtype, scale)[0]
    base = xp.array(twin_base)
    return Guarded(layout.cut(base), layout.cut(twin_base), base, twin_base)
