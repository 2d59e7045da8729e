import numpy as np
import pytest

import optimcore as oc
from libraries import BF16, DTYPES, F16, F32, F64, assert_close, host, random_arrays

pytestmark = pytest.mark.every_isa


@pytest.mark.parametrize(
    ("value", "count", "dtype", "norm"),
    [
        (300, 4, F16, 600),
        (40000, 4, F16, 80000),
        (1e20, 4, F32, 2e20),
        (1e-25, 4, F32, 2e-25),
        (2.0**-140, 4, F32, 2.0**-139),
        (0.1, 2**24, F32, 409.6),
        (1, 257**2, BF16, 257),
    ],
)
def test_no_overflow_underflow_or_drift(xp, value, count, dtype, norm):
    assert_close(oc.global_norm(xp.array(np.full(count, value, dtype))), norm, 1e-6)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_tree(xp, dtype):
    a, b = random_arrays(0, [(100, 333), (5,)], dtype)
    norm = oc.global_norm({"a": xp.array(a.T), "b": (None, xp.array(b))})
    assert isinstance(norm, xp.type)
    assert host(norm).dtype == (F64 if dtype == F64 else F32)
    assert_close(norm, np.linalg.norm(np.append(a, b).astype(F64)), 1e-6)
