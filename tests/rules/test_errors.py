"""A bad rule gets an error that points at its line, and a bad program is refused by the core."""

import inspect
import math
import random

import numpy as np
import pytest
import torch

import optimcore as oc
import optimcore.rules as r
from optimcore.rules._graph import Domain
from written_rules import every_reduction


def an_if(p, g, s, t, *, lr=0.1):
    if t > 1:  # here
        return g


def pythons_max(p, g, s, t, *, lr=0.1):
    return max(lr, 1) * g  # here


def from_math(p, g, s, t, *, lr=0.1):
    return math.sqrt(t) * g  # here


def reads_unknown(p, g, s, t, *, lr=0.1):
    return s.velocity  # here


def writes_unknown(p, g, s, t, *, lr=0.1):
    s.velocity = g  # here


def full_into_rows(p, g, s, t, *, lr=0.1):
    s.rows = g * g  # here


def columns_into_rows(p, g, s, t, *, lr=0.1):
    s.rows = r.mean(g, -2)  # here


def lacks_the_axis(p, g, s, t, *, lr=0.1):
    return r.sum(g, -2)  # here


def first_axis(p, g, s, t, *, lr=0.1):
    return r.sum(g, 0)  # here


def masks_numbers(p, g, s, t, *, lr=0.1):
    return g & (p > 0)  # here


def an_array(p, g, s, t, *, lr=0.1):
    return g * np.ones(3)  # here


def returns_nothing(p, g, s, t, *, lr=0.1):  # here
    s.m = g


def too_long(p, g, s, t, *, lr=0.1):
    for k in range(100_000):
        g = r.tanh(g + k)  # here
    return g


def too_wide(p, g, s, t, *, lr=0.1):
    held = [g + k for k in range(70)]  # here
    return math.prod(held + held)


def traced_steps(p, g, s, t, *, lr=0.1, steps=5):
    return r.orthogonalize(g, steps)  # here


def orthogonal_vector(p, g, s, t, *, lr=0.1):
    return r.orthogonalize(g)  # here


def updates_an_alias(p, g, s, t, *, lr=0.1):
    m = s.m
    m += g  # here
    return lr * m


def reads_past_an_alias(p, g, s, t, *, lr=0.1):
    m = s.m
    m *= 0.9  # here
    s.m = s.m + g
    return lr * m


def decays_the_weight_in_place(p, g, s, t, *, lr=0.1):
    p *= 1 - lr  # here
    return lr * g


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (an_if, TypeError, r"Use where\(condition"),
        (pythons_max, TypeError, "minimum or maximum"),
        (from_math, TypeError, "not math's"),
        (reads_unknown, AttributeError, r"no state 'velocity'.*velocity=State\(\)"),
        (writes_unknown, AttributeError, "no state 'velocity'"),
        (full_into_rows, ValueError, "each of the elements does not broadcast"),
        (columns_into_rows, ValueError, "each of the columns does not broadcast"),
        (lacks_the_axis, ValueError, "rank 1 has no axis -2: branch on p.ndim"),
        (first_axis, ValueError, "axis must be None, -1 or -2"),
        (masks_numbers, TypeError, "results of comparisons"),
        (an_array, TypeError, "a traced value or a number"),
        (returns_nothing, TypeError, "must return what to subtract"),
        (too_long, ValueError, "too large: the limit is 400 operations"),
        (too_wide, ValueError, "too large: the limit is 59 values"),
        (traced_steps, TypeError, r"plain ns_steps.*static="),
        (orthogonal_vector, ValueError, "whose rank is 1"),
        (updates_an_alias, TypeError, "does not change s.m: assign the result"),
        (reads_past_an_alias, TypeError, "does not change s.m"),
        (decays_the_weight_in_place, TypeError, "does not change p: add the change"),
    ],
    ids=lambda x: getattr(x, "__name__", ""),
)
def test_the_error_names_the_line(function, error, message):
    lines, first = inspect.getsourcelines(function)
    line = first + next(k for k, text in enumerate(lines) if "# here" in text)
    rule = r.rule(m=r.State(), rows=r.State("rows"))(function)
    with pytest.raises(
        error, match=rf"{function.__name__}, at .*test_errors.py:{line}: .*{message}"
    ):
        oc.from_rule(rule)([np.ones((3, 3)), np.ones(3)])


def test_in_place_operators_that_leave_no_doubt():
    @r.rule(m=r.State(), n=r.State(), last=r.State())
    def rule(p, g, s, t, *, lr=0.5):
        s.last = g
        g += p
        s.m += g
        n = s.n
        n += s.last
        s.n = n
        lr *= 2
        return lr * (s.m + s.n)

    p = np.ones(1)
    opt = oc.from_rule(rule)(p)
    opt.step(np.array([2.0]))  # m = 3 and n = 2.
    opt.step(np.array([1.0]))  # m = 3 + (1 - 4) and n = 3.
    assert p == 1 - 5 - 3


@pytest.mark.parametrize(
    "mistake",
    [
        lambda p, g, s, t, lr: torch.sqrt(g),
        lambda p, g, s, t, lr: torch.where(g > 0, g, 0.0),
        lambda p, g, s, t, lr: np.sign(g),
        lambda p, g, s, t, lr: g.sign(),
        lambda p, g, s, t, lr: p.size(0),
        lambda p, g, s, t, lr: s["m"],
    ],
)
def test_using_a_traced_value_as_a_tensor_says_what_to_use(mistake):
    with pytest.raises((TypeError, AttributeError), match=r"the functions of optimcore\.rules"):
        oc.from_rule(r.rule(m=r.State())(mistake))(np.ones(3), lr=1.0)


def test_an_option_that_breaks_the_rule_later_changes_nothing():
    @r.rule()
    def rule(p, g, s, t, *, lr=0.5, factored=False):
        return lr * (r.mean(g, -2) if factored else g)

    params = [np.ones((2, 2)), np.ones(2)]
    opt = oc.from_rule(rule)(params)
    with pytest.raises(ValueError, match="no axis -2"):
        opt.factored = True
    opt.step([np.ones((2, 2)), np.ones(2)])
    assert [p.max() for p in params] == [0.5, 0.5]


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: r.rule()(lambda p, g: g), TypeError, r"takes \(p, g, s, t\)"),
        (lambda: r.rule()(lambda p, g, s, t, **more: g), TypeError, "options by name"),
        (lambda: r.rule()(lambda p, g, s, t: g), TypeError, "must have the option lr"),
        (lambda: r.rule()(lambda p, g, s, t, lr, seed: g), ValueError, "has seed already"),
        (lambda: r.rule(static=("k",))(an_if), ValueError, "static must name its options"),
        (lambda: r.rule(step=r.State())(an_if), ValueError, "own use for 'step'"),
        (lambda: r.rule(m=0.0)(an_if), TypeError, "m must be a State"),
        (lambda: r.rule(**dict.fromkeys("abcdefg", r.State()))(an_if), ValueError, "6 states"),
        (lambda: r.State("diagonal"), ValueError, "shape must be one of"),
        (lambda: r.State("rows", init="weight"), ValueError, "init must be a number"),
        (lambda: oc.from_rule(an_if), TypeError, "a function under optimcore.rules.rule"),
        (lambda: oc.CAME(np.ones(2)), TypeError, "lr has no default"),
        (lambda: oc.StableAdamW(np.ones(2)), TypeError, "missing a required argument: 'lr'"),
        (lambda: oc.Adan(np.ones(2), beta=1), TypeError, "unexpected keyword argument 'beta'"),
        (lambda: oc.Adamax(np.ones(2), betas=(0.9, 1)), ValueError, "betas must be .* below 1"),
        (lambda: oc.Adamax(np.ones(2), eps=np.nan), ValueError, "eps must be finite"),
    ],
)
def test_bad_definitions_and_arguments(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_the_core_refuses_or_safely_runs_any_damaged_program():
    draw, refusals = random.Random(0), set()

    class Damaged(r.Rule):
        def program(self, given, ndim):
            program = super().program(given, ndim)
            k = draw.randrange(len(program.stages))
            code = program.stages[k][1]
            at, field = draw.randrange(len(code)), draw.choice([*code[0]._fields, "domain", "drop"])
            if field == "domain":
                program.stages[k] = draw.randrange(6), code
            elif field == "drop":
                del (code if draw.random() < 0.5 else program.stages)[min(at, k)]
            else:
                value = draw.choice([draw.randrange(12), draw.randrange(256)])
                code[at] = code[at]._replace(**{field: value})
            if draw.random() < 0.05:
                program.arrays[draw.randrange(len(program.arrays))] = draw.choice(list(Domain))
            return program

    for _ in range(600):
        memory = np.ones((3, 2, 9, 20), np.float32)
        try:
            rule = Damaged(every_reduction.function, every_reduction.states)
            oc.from_rule(rule)(memory[1]).step(np.ones((2, 9, 20), np.float32))
        except ValueError as error:
            refusals.add(str(error).partition("invalid program: ")[2])
            assert (memory == 1).all()
        assert (memory[::2] == 1).all()
    assert "" not in refusals
    assert len(refusals) > 12
