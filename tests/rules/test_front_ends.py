"""A rule of one's own as an optimizer for arrays, for torch and for JAX."""

import copy
import inspect
import pickle
import re
import runpy

import jax
import numpy as np
import optax
import pytest
import torch

import optimcore as oc
import optimcore.jax as oj
import optimcore.rules as r
import optimcore.torch as ot
from libraries import BF16, F32, F64, assert_close, assert_same_bits, host, random_arrays
from optimcore.rules.shipped import SHIPPED
from processes import ROOT, code_in
from torch_models import network, same, through_a_file, train
from written_rules import adamw, every_reduction, muon

SHAPES = [(12, 40), (40,), (), (3, 5, 2, 2)]


def test_it_is_traced_once_for_each_rank_and_static_value():
    traces = []

    @r.rule(m=r.State(), static=("order",))
    def rule(p, g, s, t, *, lr=0.1, beta=0.9, order=1, nesterov=False, cap=None, kind="plain"):
        traces.append((p.ndim, order, nesterov, cap is None, kind))
        s.m = beta * s.m + g**order
        return lr * r.clip(g + s.m if nesterov else s.m, None, cap)

    params = [torch.ones(shape) for shape in (2, 3, (2, 2))]
    opt = ot.from_rule(rule)(params)
    changes = [{"lr": 0.2, "beta": 0.5}, {"nesterov": True}, {"cap": 1}, {"cap": 0.5}, {"order": 2}]
    for change in [*changes, {"order": 1}, {"kind": "other"}]:
        opt.param_groups[0].update(change)
        for param in params:
            param.grad = torch.ones_like(param)
        opt.step()
    assert len(traces) == len(set(traces)) == 2 * 5
    assert_close(params[0], [1 - 0.2 * (1 + 2.5 + 1 + 4 * 0.5)] * 2)


def test_a_state_that_a_trace_never_touches_is_not_made():
    params = [np.ones((4, 3, 2), F32), np.ones(3, F32)]
    shapes = {k: v.shape for k, v in oc.CAME(params, 0.1).state_dict().items() if "exp" in k}
    assert shapes == {
        "params[0].exp_avg": (4, 3, 2),
        **{f"params[0].exp_avg_{kind}_row": (4, 3) for kind in ("sq", "res")},
        **{f"params[0].exp_avg_{kind}_col": (4, 2) for kind in ("sq", "res")},
        "params[1].exp_avg": (3,),
        "params[1].exp_avg_sq": (3,),
    }


def test_a_static_option_may_change_unless_it_needs_other_state():
    opt = oc.CautiousAdamW(np.ones(2))
    opt.caution = False
    with pytest.raises(ValueError, match="amsgrad cannot change: it needs other state"):
        opt.amsgrad = True


@pytest.mark.parametrize("storage", [{}, {"state_dtype": "int8", "ema_decay": 0.5}])
def test_adamw_as_a_rule_is_the_built_in_one(xp, storage):
    runs = []
    for cls in (oc.from_rule(adamw), oc.AdamW):
        params = xp.arrays(random_arrays(0, SHAPES))
        opt = cls(
            [params[0], oc.Group(params[1:], weight_decay=0)], 0.01, max_grad_norm=1, **storage
        )
        grads = xp.arrays(random_arrays(1, SHAPES))
        opt.step([grads[0], grads[1:]])
        runs.append((params, opt.state_dict()))
    assert runs[0][1].keys() == runs[1][1].keys()
    for found, expected in zip(runs[0][0], runs[1][0], strict=True):
        assert_close(found, host(expected), floor=1e-7)


@pytest.mark.parametrize("dtype", [F64, F32, BF16], ids=str)
def test_muon_as_a_rule_is_the_built_in_one(backend, dtype):
    shapes = [(24, 70), (64, 64), (8, 3, 3, 3)]
    ours, theirs = (backend.arrays([np.zeros(s, dtype) for s in shapes]) for _ in range(2))
    opts = (
        oc.from_rule(muon)(ours, ns_steps=4),
        oc.Muon(theirs, 0.02, 0, nesterov=False, ns_steps=4, use_muon=True),
    )
    for step in range(3):
        for opt in opts:
            opt.step(backend.arrays(random_arrays(step, shapes, dtype)))
    for found, expected in zip(ours, theirs, strict=True):
        assert_close(found, host(expected), floor=1e-12 if dtype == F64 else 5e-4)


@pytest.mark.large
def test_orthogonalize_takes_large_models_in_parts(backend):
    params = [backend.zeros((8, 2**22), F32) for _ in range(4)]
    grad = backend.array(random_arrays(0, [(8, 2**22)])[0])
    oc.from_rule(muon)(params, lr=1, ns_steps=1).step([grad] * 4)
    assert_same_bits(params[0], params[3])
    assert_close(params[3][:, :99], -host(oc.orthogonalize(grad, 1))[:, :99], floor=3e-6)


@pytest.mark.parametrize("rule", [adamw, every_reduction, muon], ids=lambda own: own.name)
def test_all_front_ends_agree(rule):
    start, grads = (random_arrays(seed, SHAPES) for seed in (0, 1))
    plain = copy.deepcopy(start)
    opt = oc.from_rule(rule)(plain, lr=0.01, max_grad_norm=1.0)
    tensors = [torch.tensor(p) for p in start]
    other = ot.from_rule(rule)(tensors, lr=0.01, max_grad_norm=1.0)
    tx = oj.from_rule(rule)(optax.constant_schedule(0.01), max_grad_norm=1.0)
    stepped, updated = ((start, tx.init(start)) for _ in range(2))
    step, update = jax.jit(tx.step), jax.jit(tx.update)
    for _ in range(3):
        opt.step(grads)
        for tensor, grad in zip(tensors, grads, strict=True):
            tensor.grad = torch.tensor(grad)
        other.step()
        stepped = step(*stepped, grads)
        updates, state = update(grads, updated[1], updated[0])
        updated = optax.apply_updates(updated[0], updates), state
    for found, expected in zip([*tensors, *stepped[0], *updated[0]], plain * 3, strict=True):
        assert_close(np.asarray(found), expected, floor=1e-4 if rule is muon else 1e-6)
    for name, tree in stepped[1].moments.items():
        assert_close(np.asarray(tree[0]), other.state[tensors[0]][name].numpy(), floor=1e-5)
    with pytest.raises(ValueError, match="update needs params"):
        tx.update(grads, stepped[1])


def test_jax_traces_injected_options():
    tx = optax.inject_hyperparams(oj.from_rule(adamw))(learning_rate=0.1, eps=1.0, weight_decay=0.5)
    p = np.array([2.0], F32)
    state = tx.init(p)
    state.hyperparams["eps"] = jax.numpy.asarray(3.0)
    assert_close(np.asarray(jax.jit(tx.update)(np.ones(1, F32), state, p)[0]), [-0.1 * (0.25 + 1)])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("adamax", {"b1": 0.5, "b2": 0.7, "eps": 0.01}),
        ("adadelta", {"rho": 0.6, "weight_decay": 0.1}),
    ],
)
def test_jax_follows_optax_and_continues_its_run(name, options):
    ours, theirs = (getattr(module, name)(0.1, **options) for module in (oj, optax))
    params = random_arrays(0, SHAPES)
    state = theirs.init(params)
    own = params, ours.init(params)
    for step in range(4):
        if step == 2:
            own = own[0], ours.from_optax(state, params)
        grads = random_arrays(step + 1, SHAPES)
        own = ours.step(*own, grads)
        updates, state = theirs.update(grads, state, params)
        params = optax.apply_updates(params, updates)
    for found, expected in zip(own[0], params, strict=True):
        assert_close(np.asarray(found), np.asarray(expected), floor=1e-6)


def test_jax_refuses_adadelta_without_a_rate():
    with pytest.raises(ValueError, match=r"Pass learning_rate=1\.0"):
        oj.adadelta()


def test_a_scheduler_and_a_checkpoint(device):
    def start():
        model = network(device)
        opt = ot.from_rule(every_reduction)(model.parameters())
        return model, opt, torch.optim.lr_scheduler.StepLR(opt, 1, 0.5)

    (model, opt, scheduler), (resumed, other, _) = start(), start()
    train(model, opt, range(2))
    scheduler.step()
    resumed.load_state_dict(model.state_dict())
    other.load_state_dict(through_a_file(opt.state_dict()))  # With weights_only, so it has no code.
    train(model, opt, [2]), train(resumed, other, [2])
    same(model, resumed)
    assert other.param_groups[0]["lr"] == 0.005


def test_a_checkpoint_loads_into_its_rule_with_more_options_and_into_no_other():
    def momentum(p, g, s, t, *, lr=1.0, beta=0.5):
        s.m = beta * s.m + g
        return lr * s.m

    def with_gain(p, g, s, t, *, lr=1.0, beta=0.0, gain=2.0):
        return gain * momentum(p, g, s, t, lr=lr, beta=beta)

    def start(function, name):
        p = torch.zeros(1)
        p.grad = torch.ones(1)
        return p, ot.from_rule(r.rule(m=r.State())(function).renamed(name))([p])

    _, first = start(momentum, "momentum")
    first.step()
    saved = through_a_file(first.state_dict())
    p, later = start(with_gain, "momentum")
    later.load_state_dict(saved)
    later.step()
    assert p == -2 * 1.5

    p, other = start(momentum, "other")
    with pytest.raises(ValueError, match=r"checkpoint of the rule momentum.*convert=True"):
        other.load_state_dict(saved)
    other.load_state_dict(saved, convert=True)
    other.load_state_dict(other.state_dict())
    other.step()
    assert p == -1.5


class Subclass(ot.from_rule(adamw)):
    pass


@pytest.mark.parametrize("cls", [ot.from_rule(adamw), Subclass, ot.Adan])
def test_a_torch_pickle_names_the_function(cls):
    model = network()
    opt = cls(model.parameters())
    train(model, opt, [0])
    pickled = pickle.dumps((model, opt))
    assert (b"written_rules" in pickled) == (cls is ot.from_rule(adamw))
    twins = pickle.loads(pickled), copy.deepcopy((model, opt))
    train(model, opt, [1])
    for twin, other in twins:
        assert type(other) is cls
        train(twin, other, [1])
        same(twin, model)


def test_a_plain_pickle_goes_on():
    p = np.ones(3)
    opt = oc.from_rule(adamw)(p, betas=(0.5, 0.6))
    opt.step(np.arange(3.0))
    q, other = pickle.loads(pickle.dumps((p, opt)))
    opt.step(np.ones(3)), other.step(np.ones(3))
    assert_same_bits(p, q)


def test_signatures_show_the_options():
    names = ["lr", "betas", "eps", "weight_decay", "max_grad_norm"]
    for module in (oc, ot):
        assert list(inspect.signature(module.from_rule(adamw)).parameters)[1:6] == names
    assert list(inspect.signature(oj.from_rule(adamw)).parameters)[:2] == ["learning_rate", "betas"]


@pytest.mark.parametrize(
    ("name", "passes", "moved"),
    [
        *((name, 1, 28) for name in ("Adamax", "Adadelta", "Adopt", "AdaBelief")),
        ("Adan", 1, 44),
        ("StableAdamW", 2, 36),
        ("CautiousAdamW", 2, 36),
        ("CAME", 4, 36),
    ],
)
def test_explain_counts_passes_and_bytes(name, passes, moved):
    text = SHIPPED[name].explain((10, 100))
    assert len(re.findall(r"pass \d", text)) == passes
    assert f"{moved} bytes an element in float32, {moved},000 bytes" in text


def test_the_page_runs(capsys):
    page = ROOT / "docs/rules.md"
    exec(code_in(page), {"__name__": "page"})
    assert capsys.readouterr().out in page.read_text()


def test_the_example_trains(capsys):
    runpy.run_path(str(ROOT / "examples/own_rule.py"), run_name="__main__")
    assert float(re.findall(r"accuracy ([\d.]+)%", capsys.readouterr().out)[-1]) > 95
