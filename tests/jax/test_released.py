"""State from earlier releases loads, and continues as it did there."""

import jax
import numpy as np
import pytest

import released


@pytest.mark.parametrize("name", released.JAX_RUNS | released.LATER_JAX_RUNS)
def test_format_1_continues(name):
    is_first = name in released.JAX_RUNS
    (params, state), later = released.load("jax", "format1_runs" if is_first else "format1_later")[
        name
    ]
    tx, _, fresh = released.start_jax(name)
    assert jax.tree.structure(state) == jax.tree.structure(fresh)
    with jax.default_device(jax.devices("cpu")[0]):
        found, _ = released.train_jax(tx, params, state, released.AFTER)
    if is_first:
        released.assert_continued(map(np.array, found.values()), map(np.array, later.values()))
    else:  # Their sums depend on the vector width, which can tip float16's rounding.
        np.testing.assert_allclose(found["w"], later["w"], atol=1e-5)
        np.testing.assert_allclose(found["h"], later["h"], atol=1e-3)
