"""The interpreter against numpy in float64, on programs that nobody has written by hand."""

import operator
import random

import numpy as np
import pytest

import optimcore as oc
import optimcore.rules as r
from libraries import BF16, F32, F64, assert_close, assert_same_bits, host, random_arrays, wide
from written_rules import (
    EVERY_SHAPE,
    NUMPY_OPERATIONS,
    NumpyStates,
    every_reduction,
    every_reduction_with,
)

pytestmark = [pytest.mark.every_isa, pytest.mark.filterwarnings("ignore::RuntimeWarning")]

STATES = {
    "a": r.State(),
    "b": r.State(init="weight"),
    "c": r.State(init=0.25),
    "rows": r.State("rows", init=1.0),
    "columns": r.State("columns"),
    "total": r.State("scalar", init=2.0),
}
SHAPES = [(), (5,), (700,), (3, 5), (40, 24), (9, 300), (2, 3, 4), (3, 70, 8), (2, 2, 3, 3)]
#: Each keeps values near 1 and their errors small, so that long chains can be compared.
SMOOTH = [
    lambda r, x, y, z: (x + y) * 0.5,
    lambda r, x, y, z: 0.3 - x * 0.5 - y * 0.25,
    lambda r, x, y, z: r.tanh(x * y + z),
    lambda r, x, y, z: x / (1 + y * y),
    lambda r, x, y, z: r.sqrt(1 + x**2) - r.rsqrt(2 + abs(y)),
    lambda r, x, y, z: r.exp(-r.abs(x)) - r.log(1.5 + r.tanh(y)),
    lambda r, x, y, z: r.atan2(x, 1 + abs(y)),
    lambda r, x, y, z: r.minimum(x, y) * 0.5 + r.maximum(y, z) * 0.5,
    lambda r, x, y, z: r.clip(x, -0.5, abs(y)),
    lambda r, x, y, z: (1 + abs(x)) ** r.tanh(y) - 2 ** r.tanh(z),
]
COMPARISONS = [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne]


def random_function(seed, length):
    """It takes the operations as its first argument, and makes the same choices at every call."""

    def function(r, p, g, s, t, lr, scale, pair):
        draw = random.Random(seed)
        numbers = [r.tanh(t * scale), pair[0], pair[1] ** t, s.total, (t % 3) * 0.5, t // 2 / t]
        tensors = [p, g, s.a, s.b, s.c]
        values = [*tensors, draw.choice(numbers), draw.choice(numbers)]
        if p.ndim >= 2:
            values += [s.rows, s.columns]

        def pick():
            return draw.choice(values[-5:] if draw.random() < 0.6 else values)

        def full():
            return pick() + 0.5 * draw.choice(tensors)

        for _ in range(length):
            kind, axis = draw.random(), draw.choice([None, -1, -2][: p.ndim + 1])
            if kind < 0.2:
                reduce, x = getattr(r, draw.choice(["sum", "mean", "max", "norm", "rms"])), full()
                if p.ndim >= 2 and draw.random() < 0.4:
                    x = r.mean(x, draw.choice([-1, -2]))
                values.append(r.tanh(reduce(x, axis) * 0.05))
            elif kind < 0.3:
                # The gradient is exact on both sides, so both take the same branch.
                first, second = (draw.choice(COMPARISONS)(g, limit) for limit in (0.5, -0.25))
                mask = draw.choice([first & second, first | ~second, second & (t > 1)])
                values.append(r.where(mask, pick(), pick()) * r.sign(g) + mask * 0.5)
            else:
                values.append(draw.choice(SMOOTH)(r, pick(), pick(), pick()))
        s.a, s.c, s.total = r.tanh(pick()), s.a, r.mean(full())
        if p.ndim >= 2:
            s.rows, s.columns = r.max(full(), -1), r.mean(full(), -2) * s.columns + 0.5
        return lr * (values[-1] + pick())

    return function


def run_both(backend, rule, function, params, tolerance, steps=3, **options):
    """`function` is the rule's, with the operations to use as its first argument."""
    ours, expected = backend.arrays(params), [p.astype(F64) for p in params]
    opt = oc.from_rule(rule)(ours, **options)
    states = [NumpyStates(rule.states, p) for p in expected]
    for t in range(1, steps + 1):
        grads = random_arrays(t, [p.shape for p in params], params[0].dtype)
        opt.step(backend.arrays(grads))
        for i, g in enumerate(grads):
            p, g = expected[i], g.astype(F64)
            expected[i] = p - function(NUMPY_OPERATIONS, p, g, states[i], np.float64(t), **options)
    saved = opt.state_dict()
    for i, (p, state) in enumerate(zip(expected, states, strict=True)):
        assert_close(ours[i], p, tolerance, floor=tolerance)
        for name, value in state.stored().items():
            # What a rule only reads is never made.
            if (
                name in ("a", "c", "total", "rows", "anchor", "peak")
                or f"params[{i}].{name}" in saved
            ):
                assert saved[f"params[{i}].{name}"].shape == value.shape
                assert_close(saved[f"params[{i}].{name}"], value, tolerance, floor=tolerance)


@pytest.mark.parametrize("seed", range(40))
def test_random_programs(backend, seed):
    function = random_function(seed, length=2 + seed)

    @r.rule(**STATES)
    def rule(p, g, s, t, *, lr, scale, pair):
        return function(r, p, g, s, t, lr, scale, pair)

    for dtype, tolerance in ((F64, 1e-11), (F32, 1e-4)):
        params = random_arrays(0, SHAPES, dtype)
        run_both(backend, rule, function, params, tolerance, lr=0.1, scale=0.3, pair=(0.5, 0.9))


#: Several tiles each way, thin ones, tiny ones, and columns that vectors do not divide.
TILED = [
    (300, 2504),
    (2, 131, 261),
    (5000, 8),
    (8, 4100),
    (3, 17, 2),
    (70, 5, 3, 3),
    (600, 5, 1, 1),
]
TILED += [(1, 40), (40, 1), (9001,), (5, 16, 16), (700, 129), (37, 128), (3, 100, 3)]


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(F64, 1e-11), (F32, 1e-4)])
def test_every_reduction_on_every_kind_of_tile(backend, dtype, tolerance, order):
    params = [np.array(p, order=order) for p in random_arrays(0, TILED, dtype)]
    run_both(backend, every_reduction, every_reduction_with, params, tolerance, 2, lr=0.01)
    assert every_reduction.states == EVERY_SHAPE


def test_tall_tiles_of_large_tensors(backend):
    params = random_arrays(0, [(2100, 1000), (17_001, 504)])
    run_both(backend, every_reduction, every_reduction_with, params, 1e-4, 1, lr=0.01)


@pytest.mark.parametrize("order", ["C", "F"])
def test_tiles_read_int8_state_in_any_layout(backend, order):
    @r.rule(m=r.State(), rows=r.State("rows"), columns=r.State("columns"))
    def sums(p, g, s, t, *, lr=1.0):
        s.rows, s.columns, s.m = r.sum(s.m, -1), r.sum(s.m, -2), g
        return 0

    shapes = [(37, 24), (9, 301), (3, 5, 7)]
    # int8 holds these exactly, and neighbouring blocks have other scales.
    grads = [np.exp2(np.round(x * 1.2)).astype(F32) for x in random_arrays(0, shapes)]
    params = backend.arrays([np.zeros(shape, F32, order) for shape in shapes])
    opt = oc.from_rule(sums)(params, state_dtype="int8")
    opt.step(backend.arrays(grads)), opt.step(backend.arrays(grads))
    saved = opt.state_dict()
    for i, g in enumerate(grads):
        assert_close(saved[f"params[{i}].rows"], g.sum(-1))
        assert_close(saved[f"params[{i}].columns"], g.sum(-2))


def applied(backend, formula, x, y):
    @r.rule(out=r.State())
    def rule(p, g, s, t, *, lr=1.0):
        s.out = formula(r, p, g)
        return 0

    opt = oc.from_rule(rule)(backend.array(x))
    opt.step(backend.array(y))
    return opt.state_dict()["params.out"]


FORMULAS = {
    "exp": lambda r, x, y: r.exp(x),
    "log": lambda r, x, y: r.log(x),
    "tanh": lambda r, x, y: r.tanh(x),
    "atan2": lambda r, x, y: r.atan2(x, y),
    "power": lambda r, x, y: x**y,
    "floor": lambda r, x, y: x // 1,
    "sign": lambda r, x, y: r.sign(x),
    "sqrt": lambda r, x, y: r.sqrt(x),
    "rsqrt": lambda r, x, y: r.rsqrt(x),
    "minimum": lambda r, x, y: r.minimum(x, y),
    "maximum": lambda r, x, y: r.maximum(x, y),
    "divide": lambda r, x, y: x / y,
    "at_least": lambda r, x, y: r.where(x >= y, x, 7),
}


@pytest.mark.parametrize(("dtype", "tolerance"), [(F64, 1e-12), (F32, 1e-6)])
@pytest.mark.parametrize("name", FORMULAS)
def test_functions_at_ordinary_and_special_values(backend, name, dtype, tolerance):
    sizes = [0, 1e-40, 1e-20, 1e-5, 0.01, 0.2, 0.26, 0.42, 0.5, 1, 2, 2.5, 3, 20, 80, 1e10, 1e30]
    values = np.array([*sizes, np.inf, *-np.array([*sizes, np.inf]), np.nan], dtype)
    x, y = (np.ascontiguousarray(own) for own in np.meshgrid(values, values))
    expected = FORMULAS[name](NUMPY_OPERATIONS, x.astype(F64), y.astype(F64))
    if name == "floor":  # numpy's is NaN at infinity.
        expected = np.floor(x)
    found = applied(backend, FORMULAS[name], x, y)
    np.testing.assert_allclose(found, expected.astype(dtype), tolerance, np.finfo(dtype).tiny)


@pytest.mark.parametrize("value", [1e-30, 1e30])
def test_whole_norms_stay_in_range(backend, value):
    x = np.full(400, value, F32)
    assert_close(applied(backend, lambda r, p, g: r.norm(g) + r.rms(p), x, x), 21 * x)


def test_a_value_has_the_same_bits_in_every_pass(backend):
    def peaks(r, p, g):
        x = 0.3 * p + g * g * 1.7
        return (x == r.max(x)) + (x == r.max(x, -1))

    x, y = random_arrays(0, [(50, 301)] * 2)
    assert applied(backend, peaks, x, y).sum() == 1 + 50


def test_the_largest_program_that_is_promised(backend):
    names = "abcdef"

    def function(r, p, g, s, t, lr):
        # 55 values are in use at once.
        held = [r.maximum(g, k / 50) for k in range(55)]
        x = p
        for k, own in enumerate(held + held[::-1]):
            x = r.minimum(x + own, 3) if k % 5 == 0 else own - x
        for name in names:
            setattr(s, name, x := getattr(s, name) * 0.5 + x)
        return lr * x

    rule = r.rule(**dict.fromkeys(names, r.State()))(
        lambda p, g, s, t, lr: function(r, p, g, s, t, lr)
    )
    for dtype in (F32, F64):
        run_both(backend, rule, function, random_arrays(0, [(3000,), (7, 3)], dtype), 1e-4, lr=0.01)


def test_empty_tensors_beside_others(backend):
    params = random_arrays(0, [(0, 40), (3, 4), (40, 0), (0, 20, 20), (0,)])
    alone = backend.arrays(params[1:2])
    params = backend.arrays(params)
    for some in (params, alone):
        oc.from_rule(every_reduction)(some).step([p + 1 for p in some])
    assert_same_bits(params[1], alone[0])


def test_the_bits_are_the_same_at_any_thread_count(threads):
    results = []
    for count in (1, 2, 5):
        threads(count)
        params = random_arrays(0, TILED, BF16)
        opt = oc.from_rule(every_reduction)(params, weight_update="stochastic", state_dtype="int8")
        for step in (1, 2):
            opt.step(random_arrays(step, TILED, BF16))
        results.append([*map(host, params), *opt.state_dict().values()])
        assert_same_bits(results[0], results[-1])
    assert np.isfinite(wide(params[0])).all()
