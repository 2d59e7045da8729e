import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import optimcore as oc
from layouts import guarded_view
from libraries import (
    BF16,
    DTYPES,
    F16,
    F32,
    F64,
    TORCH_CUDA,
    assert_close,
    assert_same_bits,
    host,
    needs_gpu,
    random_arrays,
    wide,
)

pytestmark = pytest.mark.every_isa
both_layouts = pytest.mark.parametrize("last", [False, True], ids=["first", "last"])
TOLERANCE = {F64: 1e-12, F32: 1e-5, F16: 1e-3, BF16: 8e-3}


def reference(x, dy, groups, weight=None, bias=None, eps=1e-5, activation=None):
    """y, mean, rstd, dx, dweight and dbias, from the definition and float64 autograd."""
    leaves = [
        a if a is None else torch.tensor(a.astype(F64, "C"), requires_grad=True)
        for a in (x, weight, bias)
    ]
    grouped = leaves[0].reshape(len(x), groups, x[:1].size // groups if len(x) else 1)
    mean = grouped.mean(2, keepdim=True)
    rstd = ((grouped - mean).square().mean(2, keepdim=True) + eps) ** -0.5
    y = ((grouped - mean) * rstd).reshape(x.shape)
    along_channels = (-1,) + (1,) * (x.ndim - 2)
    y = y if weight is None else y * leaves[1].reshape(along_channels)
    y = y if bias is None else y + leaves[2].reshape(along_channels)
    y = y * y.sigmoid() if activation else y
    y.backward(torch.tensor(dy.astype(F64, "C")))
    results = [y, mean[..., 0], rstd[..., 0], *(a if a is None else a.grad for a in leaves)]
    return [r if r is None else r.detach().numpy() for r in results]


def both_ways(x, dy, groups, weight=None, bias=None, eps=1e-5, **options):
    y, mean, rstd = oc.group_norm(x, groups, weight, bias, eps, return_stats=True, **options)
    return (
        y,
        mean,
        rstd,
        *oc.group_norm_backward(dy, x, groups, mean, rstd, weight, bias, **options),
    )


def compare(actual, expected, tolerance=None, floor=0.0):
    for found, right in zip(actual, expected, strict=True):
        assert (found is None) == (right is None)
        if found is not None:
            allowed = tolerance or TOLERANCE[host(found).dtype]
            assert_close(
                found, right, allowed, allowed * max(np.abs(right).max(initial=0) / 4, floor)
            )


def laid_out(x, last):
    return np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1) if last else x


def test_small_examples(xp):
    x = xp.array([[[1, 3], [2, 4]]])
    assert_close(oc.group_norm(x, 2, eps=1e-9), [[[-1, 1], [-1, 1]]])
    y = oc.group_norm(x, 2, xp.array([2, 0.5]), xp.array([1, -1]), 1e-9)
    assert isinstance(y, xp.type)
    assert_close(y, [[[-1, 3], [-1.5, -0.5]]])


@both_layouts
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("shape", "groups"),
    [
        ((1, 4, 1), 1),
        ((2, 4, 3), 2),
        ((2, 6, 5, 7), 3),
        ((1, 4, 3, 5, 7), 2),
        ((3, 8), 2),
        ((0, 4, 3), 2),
        ((2, 1, 50), 1),
        ((3, 320, 16, 16), 32),
        ((2, 96, 40, 41), 32),
        ((1, 6, 301, 303), 2),
        ((1, 64, 160, 160), 1),
        ((2, 2050, 3, 4), 2),
        ((1, 1280, 8, 8), 1280),
        ((1, 1200, 70), 3),
        ((300, 12, 2, 2), 4),
    ],
    ids=str,
)
def test_every_way_of_tiling(backend, shape, groups, dtype, last):
    x, dy = (laid_out(a, last) for a in random_arrays(0, [shape] * 2, dtype))
    weight, bias = random_arrays(
        1, [shape[1]] * 2, F32 if len(shape) == 3 and dtype != F64 else dtype
    )
    for activation in (None, "silu"):
        actual = both_ways(
            *backend.arrays([x, dy]), groups, *backend.arrays([weight, bias]), activation=activation
        )
        compare(actual, reference(x, dy, groups, weight, bias, activation=activation))
        assert [host(a).dtype for a in actual] == [
            dtype,
            *[F64 if dtype == F64 else F32] * 2,
            dtype,
            *[weight.dtype] * 2,
        ]


@needs_gpu
@pytest.mark.parametrize(
    ("shape", "groups", "dtype", "last"),
    [
        # Hopper stages these in shared memory: going forward, and large float32 going backward.
        ((16, 1280, 16, 16), 32, BF16, True),
        ((2, 640, 63, 65), 32, F16, True),
        ((16, 640, 32, 32), 32, BF16, True),  # The largest tile.
        ((16, 320, 64, 64), 32, F16, False),
        ((43, 256, 55, 56), 32, BF16, True),
        ((200, 112, 28, 27), 28, F32, True),
        ((30, 120, 44, 45), 15, F32, False),
        # And these it cannot: slabs of two groups, and clusters that read twice.
        ((16, 1280, 6, 10), 32, BF16, True),
        ((16, 320, 63, 68), 32, F16, False),
    ],
    ids=str,
)
def test_tilings_for_large_inputs_on_a_gpu(shape, groups, dtype, last):
    x, dy = (laid_out(a, last) for a in random_arrays(0, [shape] * 2, dtype))
    weight, bias = random_arrays(1, [shape[1]] * 2, F32)
    own, upstream, *affine = TORCH_CUDA.arrays([x, dy, weight, bias])
    actual = both_ways(own, upstream, groups, *affine, activation="silu")
    compare(actual, reference(x, dy, groups, weight, bias, activation="silu"))
    oc.group_norm(own, groups, *affine, activation="silu", out=own)
    assert torch.equal(own, actual[0])


@needs_gpu
@both_layouts
@pytest.mark.parametrize("seed", range(30))
def test_middling_shapes_on_a_gpu_with_ragged_slabs_and_spans(seed, last):
    rng = np.random.default_rng(seed)
    dtype = [F32, F16, BF16][seed % 3]
    groups, per_group = int(rng.choice([2, 6, 10, 32])), int(rng.choice([2, 4, 10, 12, 40]))
    shape = (rng.integers(1, 9), groups * per_group, 4 * rng.integers(16, 400))
    x, dy = (laid_out(a, last) for a in random_arrays(seed, [shape] * 2, dtype))
    weight, bias = random_arrays(1, [shape[1]] * 2, F32)
    own, upstream, *affine = TORCH_CUDA.arrays([x, dy, weight, bias])
    actual = both_ways(own, upstream, groups, *affine, activation="silu")
    compare(actual, reference(x, dy, groups, weight, bias, activation="silu"))


@needs_gpu
@both_layouts
@pytest.mark.parametrize("offset", [2, 4])
def test_an_input_that_is_not_aligned_to_16_bytes(offset, last):
    x, dy = random_arrays(0, [(2, 64, 512)] * 2, F16)
    packed = torch.from_numpy(x.swapaxes(1, 2).copy() if last else x)
    room = torch.zeros(offset + x.size, dtype=torch.float16, device="cuda")
    own = room[offset:].view(packed.shape).copy_(packed)
    actual = both_ways(own.mT if last else own, TORCH_CUDA.array(laid_out(dy, last), F16), 8)
    compare(actual, reference(x, dy, 8))


@given(st.data(), st.sampled_from(DTYPES), st.sampled_from([None, "silu"]), st.booleans())
def test_any_views_and_any_subset_of_weight_and_bias(xp, data, dtype, activation, at_end):
    batch, groups, per_group = (data.draw(st.integers(1, 4)) for _ in range(3))
    spatial = data.draw(st.lists(st.integers(2, 6), min_size=1, max_size=3))
    channels = groups * per_group
    shape = (batch, *spatial, channels) if at_end else (batch, channels, *spatial)
    x, dy, out = (guarded_view(data, xp, shape, dtype, seed) for seed in range(3))
    affine = [
        guarded_view(data, xp, (channels,), dtype, seed) if data.draw(st.booleans()) else None
        for seed in (3, 4)
    ]
    views, values = [a and a.view for a in affine], [a and a.values for a in affine]
    options = {"activation": activation, "channel_axis": -1 if at_end else 1}

    actual = both_ways(x.view, dy.view, groups, *views, 0.1, **options)
    first = [np.moveaxis(a.values, options["channel_axis"], 1) for a in (x, dy)]
    expected = reference(*first, groups, *values, 0.1, activation)
    for k in (0, 3):
        expected[k] = np.moveaxis(expected[k], 1, options["channel_axis"])
    compare(actual, expected, floor=1)
    assert oc.group_norm(x.view, groups, *views, 0.1, out=out.view, **options) is out.view
    compare([out.view], expected[:1], floor=1)
    out.check_surroundings()
    x.check_untouched()


@both_layouts
@pytest.mark.parametrize("value", [5, 1234.567])
def test_a_constant_gives_the_bias(xp, value, last):
    bias = random_arrays(0, [8])[0]
    y = oc.group_norm(
        xp.array(laid_out(np.full((2, 8, 100, 100), value, F32), last)), 2, bias=xp.array(bias)
    )
    assert_same_bits(y, np.broadcast_to(bias[:, None, None], y.shape))


@both_layouts
@pytest.mark.parametrize(
    ("offset", "scale", "corner", "eps", "tolerance"),
    [
        (1000, 1, 0, 1e-5, 1e-4),
        (0, 1e30, 0, 1e-5, 1e-5),
        (0, 1e-30, 0, 0, 1e-5),
        (0.1, 1e-3, 3, 1e-9, 1e-5),
    ],
    ids=["large mean", "huge", "tiny", "outlier first"],
)
def test_statistics_are_stable(xp, offset, scale, corner, eps, tolerance, last):
    noise, dy = random_arrays(0, [(2, 8, 64, 64)] * 2)
    x = offset + scale * noise
    x[:, ::4, 0, 0] += corner
    weight, bias = random_arrays(1, [8, 8])
    actual = both_ways(
        *xp.arrays([laid_out(x, last), laid_out(dy, last)]), 2, *xp.arrays([weight, bias]), eps
    )
    expected = reference(x, dy, 2, weight, bias, eps)
    compare(actual, expected, tolerance * 4)
    assert_close(actual[2], expected[2], 1e-6)


@both_layouts
def test_a_nan_stays_in_its_group(xp, last):
    x = random_arrays(0, [(2, 4, 9)])[0]
    x[1, 3, 5] = np.nan
    y = wide(oc.group_norm(xp.array(laid_out(x, last)), 2, activation="silu"))
    assert np.isnan(y[1, 2:]).all()
    assert np.isnan(y).sum() == 18


@pytest.mark.parametrize(("spread", "weight"), [(1e-30, 1e10), (1e30, 1e-12)])
def test_a_weight_and_a_spread_at_opposite_ends_of_the_range(xp, spread, weight):
    y = oc.group_norm(xp.array([[[-spread, spread]]]), 1, xp.array([weight]), eps=0)
    assert_close(y, [[[-weight, weight]]])


def test_silu_far_from_zero(xp):
    bias = np.array([-1e30, -100, -20, 0, 20, 100, 1e30], F32)
    y = oc.group_norm(xp.array(np.zeros((1, 7), F32)), 1, bias=xp.array(bias), activation="silu")
    assert_close(y, [[0, 0, -4.122307e-8, 0, 20, 100, 1e30]], floor=1e-30)


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_16_bit_bias_gradients_are_rounded_to_nearest(backend, dtype):
    dy = (
        (random_arrays(0, [(2, 900)], F64)[0] * np.logspace(-9, 4.5, 900))
        .clip(-6e4, 6e4)
        .astype(dtype)
    )
    dy[:, :3] = [[np.inf, 6e4, 0], [1, 6e4, 0]]
    x, bias = backend.arrays([np.zeros_like(dy), np.zeros(900, dtype)])
    with np.errstate(over="ignore"):
        assert_same_bits(
            both_ways(x, backend.array(dy), 1, bias=bias)[-1], dy.astype(F64).sum(0).astype(dtype)
        )


@both_layouts
def test_in_place_repeatable_and_in_the_same_layout(backend, threads, last):
    x, dy = backend.arrays([laid_out(a, last) for a in random_arrays(0, [(3, 20, 150, 150)] * 2)])
    affine = backend.arrays(random_arrays(1, [20, 20]))
    runs = []
    for count in (1, 2, 5):
        threads(count)
        runs.append(list(both_ways(x, dy, 2, *affine, activation="silu")))
        assert_same_bits(runs[-1], runs[0])
    assert (
        len({a.stride() if backend.on_gpu else a.strides for a in (x, runs[0][0], runs[0][3])}) == 1
    )
    assert_same_bits(oc.group_norm(x, 2, *affine, activation="silu", out=x), runs[0][0])


def test_no_positions():
    x, weight = np.zeros((2, 4, 0), F32), np.ones(4, F32)
    y, _, _, dx, dweight, _ = both_ways(x, x, 2, weight)
    assert y.shape == dx.shape == x.shape
    assert_close(dweight, [0] * 4)


@pytest.mark.large
@both_layouts
def test_more_elements_than_an_int_counts(backend, last):
    positions = 2**25 + 4
    x = backend.zeros((1, positions, 64) if last else (1, 64, positions), F16)
    x[0, -1, -1] = 60000
    y, mean, rstd = oc.group_norm(x, 64, channel_axis=-1 if last else 1, out=x, return_stats=True)
    assert_close(mean[0, -2:], [0, 60000 / positions])
    assert_close(rstd[0, -1], positions**0.5 / 60000)
    assert_close(y[0, -1, -1], positions**0.5, 1e-3)
    bias = backend.zeros(64, F32)
    dx, _, dbias = oc.group_norm_backward(
        y, y, 64, mean * 0, rstd * 0 + 1, bias=bias, channel_axis=-1 if last else 1
    )
    assert_close(dbias[-2], 0)
    assert_close(
        dx[0, -1, -1], wide(y[0, -1, -1]) * (1 - wide(y[0, -1, -1]) ** 2 / positions), floor=0.01
    )


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": np.ones((1, 5, 2), F32)}, ValueError, "divide the 5 channels, got 2"),
        ({"num_groups": 0}, ValueError, "num_groups must be above 0"),
        ({"num_groups": 2**62, "return_stats": True}, ValueError, "num_groups must be above 0"),
        ({"num_groups": 2.0}, TypeError, "num_groups must be an integer"),
        ({"x": np.ones(4, F32)}, ValueError, "must have a batch axis and a channel axis"),
        ({"x": np.ones((1, 4, 2), int)}, TypeError, "x must be float64"),
        ({"weight": np.ones(3, F32)}, ValueError, r"weight must have shape \(4,\), got \(3,\)"),
        ({"bias": np.ones(4, F16)}, TypeError, "bias must be float32, got float16"),
        ({"eps": -1}, ValueError, "eps must be"),
        ({"activation": "relu"}, ValueError, "'silu'"),
        ({"channel_axis": 0}, ValueError, "channel_axis must be"),
        ({"channel_axis": 3}, ValueError, "channel_axis must be"),
        ({"x": np.ones((2, 4, 2), F32)}, ValueError, "out must have shape"),
        ({"weight": torch.ones(4, requires_grad=True)}, ValueError, "use optimcore.torch"),
    ],
)
def test_bad_input(changes, error, message):
    out = np.full((1, 4, 2), 7, F32)
    with pytest.raises(error, match=message):
        oc.group_norm(**{"x": np.ones((1, 4, 2), F32), "num_groups": 2, "out": out} | changes)
    assert np.all(out == 7)


def test_bad_overlap_and_bad_statistics():
    x = np.ones((2, 4, 2), F32)
    with pytest.raises(ValueError, match="share memory"):
        oc.group_norm(x, 2, out=x[::-1])
    with pytest.raises(ValueError, match=r"rstd must have shape \(2, 2\)"):
        oc.group_norm_backward(x, x, 2, np.ones((2, 2), F32), np.ones(4, F32))
    with pytest.raises(ValueError, match="dy must have shape"):
        oc.group_norm_backward(x[:1], x, 2, *[np.ones((2, 2), F32)] * 2)
