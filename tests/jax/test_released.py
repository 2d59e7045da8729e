"""State from earlier releases loads, and continues as it did there."""

import jax
import numpy as np
import pytest

import released


@pytest.mark.parametrize("name", released.JAX_RUNS)
def test_format_1_continues(name):
    (params, state), later = released.load("jax", "format1_runs")[name]
    tx, _, fresh = released.start_jax(name)
    assert jax.tree.structure(state) == jax.tree.structure(fresh)
    with jax.default_device(jax.devices("cpu")[0]):
        found, _ = released.train_jax(tx, params, state, released.AFTER)
    released.assert_continued(map(np.array, found.values()), map(np.array, later.values()))
