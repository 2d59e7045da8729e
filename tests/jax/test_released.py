"""State from earlier releases loads, and continues as it did there."""

import jax
import numpy as np
import orbax.checkpoint
import pytest

import released


def saved_run(name):
    return released.load("jax", "format1_runs" if name in released.JAX_RUNS else "format1_later")[
        name
    ]


@pytest.mark.parametrize("name", released.JAX_RUNS | released.LATER_JAX_RUNS)
def test_format_1_continues(name):
    (params, state), later = saved_run(name)
    tx = released.start_jax(name)[0]
    with jax.default_device(jax.devices("cpu")[0]):
        found, _ = released.train_jax(tx, params, state, released.AFTER)
    if name in released.JAX_RUNS:
        released.assert_continued(map(np.array, found.values()), map(np.array, later.values()))
    else:  # Their sums depend on the vector width, and rounding noise has changed since.
        np.testing.assert_allclose(
            found["w"], later["w"], atol={"radam": 1e-3, "nadam": 1e-4}.get(name, 1e-5)
        )
        np.testing.assert_allclose(found["h"], later["h"], atol=1e-3)


@pytest.mark.parametrize("name", released.LATER_JAX_RUNS)
def test_orbax_restores_it_into_todays_state(name, tmp_path):
    (params, state), _ = saved_run(name)
    tx, _, fresh = released.start_jax(name)
    with orbax.checkpoint.StandardCheckpointer() as saver:
        saver.save(tmp_path / "state", state)
        saver.wait_until_finished()
        restored = saver.restore(tmp_path / "state", fresh)
    found, right = (released.train_jax(tx, params, x, released.AFTER)[0] for x in (restored, state))
    np.testing.assert_equal(found, right)
