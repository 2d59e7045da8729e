"""`optimcore.jax.orthogonalize`, beside the float64 reference."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optimcore.jax as oj
from libraries import BF16, F32, assert_close, random_arrays, wide
from muon_reference import orthogonalised


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize("options", [{}, {"ns_coefficients": "polar_express"}, {"ns_steps": 2}])
def test_under_jit_and_vmap(dtype, options):
    stack, matrix = random_arrays(0, [(3, 12, 40), (30, 7)], dtype)
    expected = np.array([orthogonalised(x, **options) for x in wide(stack)])
    run = partial(oj.orthogonalize, **options)
    found = jax.jit(run)({"w": matrix, "none": None})
    assert (found["w"].dtype, found["none"]) == (dtype, None)
    assert_close(found["w"], orthogonalised(wide(matrix), **options), 0, 1e-2)
    assert_close(run(stack, batch_axes=1), expected, 0, 1e-2)
    assert_close(jax.vmap(run)(stack), expected, 0, 1e-2)


def test_refusals_come_while_tracing():
    with pytest.raises(ValueError, match=r"tree\['b'\] has shape \(3,\), which holds no matrix"):
        jax.eval_shape(oj.orthogonalize, {"b": jnp.ones(3)})
    with pytest.raises(ValueError, match="orthogonalize: ns_steps must be"):
        oj.orthogonalize(jnp.eye(2), -1)
    with pytest.raises(TypeError, match="eps must be a plain number"):
        jax.jit(lambda eps: oj.orthogonalize(jnp.eye(2), eps=eps))(0.1)
