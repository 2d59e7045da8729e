"""Trees, groups and changing hyperparameters."""

from collections import OrderedDict, namedtuple

import numpy as np
import pytest

import optimcore as oc
from libraries import BF16, assert_close, assert_same_bits, host, random_arrays
from reference import STATEFUL, config_id


def zeros(count):
    return [np.zeros(1) for _ in range(count)]


def test_dicts_pair_by_key_and_lists_with_tuples():
    a, b, c = zeros(3)
    opt = oc.SGD({"a": a, "rest": namedtuple("Pair", "b c")(b, c)}, lr=1)
    opt.step(OrderedDict(rest=[np.array([2.0]), np.array([3.0])], a=np.array([1.0])))
    opt.step({"a": np.array([1.0]), "rest": None})
    assert [a[0], b[0], c[0]] == [-2, -2, -3]


def test_iterators_and_numpy_scalars():
    a, b = np.zeros(()), np.zeros(())
    oc.SGD(iter([a, oc.Group(iter([b]), lr=2)]), lr=1).step([np.float64(1), [np.float64(1)]])
    assert (a, b) == (-1, -2)


def test_groups_stand_anywhere_and_nest(xp):
    a, b, c, d = (xp.array([0]) for _ in range(4))
    inner = oc.Group(c, maximize=True)
    outer = oc.Group([b, inner], lr=2)
    opt = oc.SGD({"x": outer, "y": a, "z": oc.Group(d, weight_decay=0)}, lr=1)
    one = xp.array([1])
    grads = {"x": [one, one], "y": one, "z": one}
    opt.step(grads)
    assert [host(p)[0] for p in (a, b, c, d)] == [-1, -2, 2, -1]
    assert opt.groups[1:3] == [outer, inner]
    assert opt.groups[0].params[0] is a

    opt.lr = 10
    outer.lr = 100
    assert [group.lr for group in opt.groups] == [10, 100, 100, 10]
    opt.step(grads)
    assert [host(p)[0] for p in (a, b, c, d)] == [-11, -102, 102, -11]


def test_500_groups_share_one_norm(xp):
    rows = xp.array(np.zeros((500, 1), np.float32))
    opt = oc.SGD([oc.Group(row, lr=i) for i, row in enumerate(rows)], max_grad_norm=1)
    opt.step([xp.array([1])] * 500)
    assert_close(rows, -np.arange(500)[:, None] / np.sqrt(500))


def test_an_added_group_starts_fresh(xp):
    a, b, one = xp.array([0]), xp.array([0]), xp.array([1])
    opt = oc.Adam([a], lr=0.1)
    opt.step([one])
    opt.add_group(oc.Group({"b": b}, lr=0.5, amsgrad=True))
    opt.step([one, {"b": one}])
    assert_close(a, [-0.2])
    assert_close(b, [-0.5])
    assert int(opt.step_count) == 2


def test_a_refused_group_leaves_the_optimizer_as_it_was():
    a, b = zeros(2)
    opt = oc.SGD([a], lr=1)
    for group in (oc.Group(a), oc.Group(b, lr=-1)):
        with pytest.raises(ValueError, match=r"share memory|groups\[1\].lr"):
            opt.add_group(group)
    with pytest.raises(TypeError, match="list"):
        oc.SGD({"a": a}).add_group(oc.Group(b))
    opt.step([np.ones(1)])
    assert (len(opt.groups), a[0]) == (1, -1)


@pytest.mark.parametrize(
    ("rule", "options", "name", "value", "error"),
    [
        ("Adam", {}, "amsgrad", True, ValueError),
        ("Adam", {"amsgrad": True}, "amsgrad", False, ValueError),
        ("SGD", {}, "momentum", 0.9, ValueError),
        ("SGD", {"momentum": 0.9, "nesterov": True}, "momentum", 0, ValueError),
        ("LAMB", {}, "use_adam", False, ValueError),
        ("LARS", {}, "variant", "optax", ValueError),
        ("Adam", {}, "lr", -1, ValueError),
        ("Adam", {}, "lr", "fast", TypeError),
        ("Adam", {}, "betas", (0.9, 1), ValueError),
    ],
)
def test_a_refused_change_is_taken_back(rule, options, name, value, error):
    opt = getattr(oc, rule)(zeros(1), **options)
    for target in (opt, opt.groups[0]):
        before = getattr(target, name)
        with pytest.raises(error, match=name):
            setattr(target, name, value)
        assert getattr(target, name) == before


def test_names_that_are_no_hyperparameters():
    opt = oc.Adam(zeros(1))
    with pytest.raises(AttributeError):
        opt.momentum = 0.9
    with pytest.raises(TypeError, match="max_grad_norm"):
        opt.groups[0].max_grad_norm = 1
    with pytest.raises(TypeError, match="weight_decy"):
        oc.Adam(oc.Group(zeros(1), weight_decy=0))


def test_momentum_and_clipping_can_be_switched():
    (p,) = zeros(1)
    opt = oc.SGD(p, lr=1, momentum=0.5)
    opt.step(np.ones(1))
    opt.momentum, opt.max_grad_norm = 0, 0.25
    opt.step(np.ones(1))
    opt.momentum, opt.max_grad_norm = 0.5, None
    assert opt.step(np.ones(1)).grad_norm is None
    assert p[0] == -1 - 0.25 - 1.5


@pytest.mark.parametrize(("rule", "options"), STATEFUL, ids=config_id)
def test_reset_gives_a_new_optimizers_first_step(xp, rule, options):
    p, g = xp.arrays(random_arrays(0, [100] * 2, BF16))
    opt = getattr(oc, rule)(p, **options)
    for _ in range(5):
        opt.step(g)
    opt.reset()
    copy = xp.array(host(p))
    new = getattr(oc, rule)(copy, **options)
    opt.step(g)
    new.step(g)
    assert_same_bits(p, copy)
    assert_same_bits(opt.state_dict(), new.state_dict())
