"""Per-example clipping, batch means and accumulation."""

import tracemalloc

import jax
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gradient_reference as reference
import optimcore as oc
from gradient_reference import assert_rounded, sum_dtype
from layouts import MATRICES, ODD_LENGTHS, guarded_view, shapes
from libraries import (
    BF16,
    DTYPES,
    F16,
    F32,
    F64,
    assert_close,
    assert_same_bits,
    host,
    random_arrays,
    wide,
)

pytestmark = pytest.mark.every_isa
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


@pytest.mark.parametrize(
    ("limit", "uniform", "second", "counts"),
    [
        (2**0.5, True, 4 / 18**0.5, [3, 4]),
        (19**0.5, False, 4, [3, 0]),
        (float(np.float32(19**0.5)), False, 4, [3, 0]),
    ],
)
def test_layer_clipping(xp, limit, uniform, second, counts):
    grads = xp.arrays([[[0.5], [1.5], [-2], [3]], np.ones((4, 3, 3, 2), F32)])
    sums, found = oc.per_example_layer_norm_clip(grads, limit, uniform)
    assert_close(sums[0], [1.5])
    assert_close(sums[1], np.full((3, 3, 2), second))
    assert_same_bits(found, [np.array(count, np.int64) for count in counts])


@pytest.mark.parametrize("clip", [oc.per_example_global_norm_clip, oc.per_example_layer_norm_clip])
@pytest.mark.parametrize(
    ("grads", "expected", "count"),
    [
        (np.zeros((0, 2), F32), [0, 0], 0),
        (np.array([[3, 4], [np.nan, 0]], F32), [0.6, 0.8], 2),
        (np.array([[0.3, 0.4], [1, -np.inf]], F32), [0.3, 0.4], 1),
        (np.array([[300, 400]], F16), [0.6, 0.8], 1),
        (np.zeros((3, 0), F32), [], 0),
    ],
)
def test_empty_bad_and_large_examples(xp, clip, grads, expected, count):
    total, found = clip(xp.array(grads), 1)
    assert_close(total, expected)
    assert int(found) == count


def test_a_bad_example_is_dropped_from_all_layers_or_from_its_own(xp):
    grads = xp.arrays([[np.nan, 1], [2, 4]])
    assert [float(s) for s in oc.per_example_global_norm_clip(grads, 100)[0]] == [1, 4]
    assert [float(s) for s in oc.per_example_layer_norm_clip(grads, 100)[0]] == [1, 6]
    assert_close(oc.per_example_norms(grads), [np.nan, 17**0.5])


def test_no_example_exceeds_the_limit(backend):
    for row in random_arrays(0, [(1, 37)] * 300, BF16, 5):
        total, _ = oc.per_example_global_norm_clip(backend.array(row), 0.7)
        assert 0.699 < np.linalg.norm(wide(total)) <= 0.7 * (1 + 1e-6)


def check_batch(views, values, limit):
    dtypes = [sum_dtype(v.dtype) for v in values]
    scale = 4 * len(values[0]) ** 0.5
    assert_rounded(oc.per_example_norms(views), reference.example_norms(values), max(dtypes))
    sums, count = oc.per_example_global_norm_clip(views, limit)
    expected, clipped = reference.clip_examples(values, limit)
    assert int(count) == clipped
    layers, counts = oc.per_example_layer_norm_clip(views, limit, uniform=False)
    for i, mean in enumerate(oc.batch_mean(views)):
        assert_rounded(sums[i], expected[i], dtypes[i], scale)
        assert_rounded(mean, values[i].astype(F64).mean(0), dtypes[i], 1)
        share = (values[i].size / sum(v.size for v in values)) ** 0.5
        (alone,), clipped = reference.clip_examples(values[i : i + 1], limit * share)
        assert_rounded(layers[i], alone, dtypes[i], scale)
        assert int(counts[i]) == clipped


@every_dtype
def test_batches_of_every_length_and_width(backend, dtype):
    for batch, size in [*MATRICES, (5, 9), (32, 9), (33, 9)]:
        grads = random_arrays(0, [(batch, size), (batch,)], dtype)
        check_batch(backend.arrays(grads), grads, size**0.5 + 0.01)


@given(st.data(), st.integers(1, 9), st.lists(shapes, min_size=1, max_size=3))
def test_any_views(xp, data, batch, sizes):
    grads = [
        guarded_view(data, xp, (batch, *shape), data.draw(st.sampled_from(DTYPES)), 0)
        for shape in sizes
    ]
    check_batch([g.view for g in grads], [g.values for g in grads], 3.1)
    for g in grads:
        g.check_untouched()


@pytest.mark.parametrize("limit", [0.5, 12.0, 100.0])
def test_matches_float64_optax(backend, limit):
    grads = random_arrays(0, [(6,), (6, 5), (6, 2, 3), (6, 2, 3, 4), (6, 2, 3, 4, 4)], F64)
    for name, *more in [
        ("per_example_global_norm_clip",),
        ("per_example_layer_norm_clip", True),
        ("per_example_layer_norm_clip", False),
    ]:
        ours = getattr(oc, name)(backend.arrays(grads), limit, *more)
        with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
            theirs = getattr(optax, name)(grads, limit, *more)
        for actual, expected in zip(*map(jax.tree.leaves, (ours, theirs)), strict=True):
            assert_close(actual, expected, 1e-6, floor=1e-7)


@pytest.mark.parametrize("shape", [(64, 100_000), (100_000, 64)])
def test_no_temporary_is_near_the_size_of_the_batch(shape):
    grads = np.ones(shape, F32)
    tracemalloc.start()
    oc.per_example_global_norm_clip(grads, 1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < grads.nbytes / 10


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: oc.per_example_norms([np.ones((2, 3)), np.ones(3)]),
            r"grads\[1\] must have 2 examples like grads\[0\], got 3",
        ),
        (lambda: oc.batch_mean({"w": np.ones(())}), r"grads\['w'\] must have a batch axis"),
        (lambda: oc.batch_mean(np.ones((0, 2))), "at least one example"),
        (lambda: oc.per_example_global_norm_clip([], 1), "at least one tensor"),
        (
            lambda: oc.per_example_global_norm_clip(np.ones(2), -1),
            "l2_norm_clip must be at least 0",
        ),
        (lambda: oc.per_example_layer_norm_clip(np.ones(2), np.nan), "must be at least 0"),
        (lambda: oc.GradAccumulator([]), "at least one array"),
        (lambda: oc.GradAccumulator(np.ones(1)).mean(), "nothing with any weight"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@every_dtype
def test_a_weighted_accumulation(xp, dtype):
    sizes = [(7, 5), (), (0,), *ODD_LENGTHS]
    first, second = (random_arrays(seed, sizes, dtype) for seed in (0, 1))
    total = oc.GradAccumulator(xp.arrays([np.asfortranarray(first[0]), *first[1:]]))
    total.add(xp.arrays(first))
    earlier = total.sum()
    total.add([None, *xp.arrays(second[1:])], weight=xp.array(9))
    second[0][:] = 0
    for a, b, kept, summed, mean in zip(
        first, second, earlier, total.sum(), total.mean(), strict=True
    ):
        expected = a.astype(F64) + 9 * b.astype(F64)
        assert_same_bits(kept, a.astype(sum_dtype(dtype)))
        assert_rounded(summed, expected, sum_dtype(dtype), 10)
        assert_rounded(mean, expected / 10, sum_dtype(dtype), 1)


def test_many_bfloat16_gradients_and_a_reset_after_a_nan(xp):
    one = xp.array([1], BF16)
    total = oc.GradAccumulator(one)
    total.add(xp.array([np.nan], BF16))
    total.reset()
    for _ in range(1024):
        total.add(one)
    assert (host(total.sum()), host(total.mean())) == (1024, 1)


def test_a_refused_addition_changes_nothing():
    total = oc.GradAccumulator({"a": np.ones(1), "b": oc.Group(np.ones(1))})
    total.add({"b": np.ones(1), "a": np.ones(1)})
    with pytest.raises(ValueError, match=r"grads\['b'\] must have shape"):
        total.add({"a": np.ones(1), "b": np.ones(2)})
    with pytest.raises(ValueError, match="weight must be"):
        total.add({"a": np.ones(1), "b": np.ones(1)}, -1)
    assert total.mean() == {"a": 1, "b": 1}


def test_accumulating_jax_arrays():
    g = jax.numpy.ones((2, 3), jax.numpy.bfloat16)
    total = oc.GradAccumulator([g])
    total.add([g], 3)
    assert isinstance(total.sum()[0], jax.Array)
    assert_same_bits(total.sum(), [np.full((2, 3), 3, F32)])
