"""`load_state_dict(state, convert=True)`, and the memory that loading takes."""

import gc
import tracemalloc
import weakref

import numpy as np
import pytest
import torch

import optimcore as oc
import optimcore.torch as ot
from compressed_state import is_square, moments_of
from libraries import (
    BF16,
    F32,
    F64,
    NUMPY,
    assert_close,
    assert_same_bits,
    host,
    random_arrays,
    wide,
)
from reference import COMPRESSIBLE, config_id
from torch_models import network, same, through_a_file, train

pytestmark = pytest.mark.every_isa
SHAPES = [(9, 13), (), (0, 3), (70,)]
STATE_DTYPES = [None, "bfloat16", "int8"]
#: Half the distance between neighbouring values.
HALF_SPACING = {None: 2**-24, "bfloat16": 2**-8, "int8": 2**-4}


def trained(xp, rule, options, dtype=F32, arrange=np.asarray):
    params = xp.arrays([arrange(p) for p in random_arrays(0, SHAPES, dtype)])
    opt = getattr(oc, rule)(params, **options)
    for step in (1, 2):
        opt.step(xp.arrays(random_arrays(step, SHAPES, dtype)))
    return params, opt


def column_major(array):
    return array.T.copy().T


def assert_rounded(found, tops, expected, state_dtype):
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        floor = tops[name] * 2.0 ** (-31 if is_square(name) else -15)
        is_close = abs(found[name] - values) <= HALF_SPACING[state_dtype] * abs(values) + floor
        assert np.all(is_close | np.isnan(found[name]) & np.isnan(values))  # A mean of nothing.


@pytest.mark.parametrize("arrange", [np.asarray, column_major], ids=["rows", "columns"])
@pytest.mark.parametrize("target", STATE_DTYPES)
@pytest.mark.parametrize("source", STATE_DTYPES)
@pytest.mark.parametrize(("rule", "options"), COMPRESSIBLE, ids=config_id)
def test_moments_are_rounded_to_the_nearest(backend, rule, options, source, target, arrange):
    options = {k: v for k, v in options.items() if k != "centered"}
    saved = trained(backend, rule, options | {"state_dtype": source})[1].state_dict()
    opt = trained(backend, rule, options | {"state_dtype": target}, arrange=arrange)[1]
    opt.reset()
    opt.load_state_dict(saved, convert=True)
    loaded = opt.state_dict()
    for path in (f"params[{i}]" for i in range(len(SHAPES))):
        assert loaded[f"{path}.step"] == loaded["step_count"] == 2
        assert_rounded(*moments_of(loaded, rule, path), moments_of(saved, rule, path)[0], target)


def test_other_options_start_or_drop_their_own_state(backend):
    first = {"amsgrad": True, "ema_decay": 0.5}
    with_extras, without = (trained(backend, "Adam", options, BF16) for options in (first, {}))
    saved = with_extras[1].state_dict()
    params, opt = trained(backend, "Adam", {"weight_update": "stochastic"}, BF16)
    with pytest.raises(ValueError, match="pass convert=True"):
        opt.load_state_dict(saved)
    opt.load_state_dict(saved, convert=True)
    assert_same_bits(opt.state_dict(), {key: saved[key] for key in opt.state_dict()})

    params, opt = with_extras
    opt.load_state_dict(without[1].state_dict(), convert=True)
    assert not opt.state_dict()["params[0].max_exp_avg_sq"].any()
    assert_close(opt.ema[0], wide(params[0]), 0)


def test_momentum_that_the_checkpoint_lacks_starts_undampened(backend):
    p = backend.array([0])
    plain, opt = oc.SGD(p, lr=1), oc.SGD(p, lr=1, momentum=0.9, dampening=0.5)
    plain.step(backend.array([1]))
    opt.load_state_dict(plain.state_dict(), convert=True)
    opt.step(backend.array([1]))
    assert host(p) == -2


@pytest.mark.parametrize(("source", "target"), [(F64, F32), (F32, F64), (BF16, F64)], ids=str)
def test_weights_of_another_dtype(backend, source, target):
    saved = trained(backend, "Adam", {"state_dtype": "int8"}, source)[1].state_dict()
    opt = trained(backend, "Adam", {"state_dtype": "bfloat16"}, target)[1]
    opt.load_state_dict(saved, convert=True)
    expected = moments_of(saved, "Adam", "params[0]")[0]
    assert_rounded(*moments_of(opt.state_dict(), "Adam", "params[0]"), expected, "bfloat16")


@pytest.mark.parametrize(
    ("change", "text"),
    [
        ({"params[3].exp_avg": None}, "exp_avg is missing"),
        ({"params[3].scales1": None}, "scales1 is missing"),
        ({"params[3].scales1": np.zeros(2, np.int16)}, "must have shape"),
        ({"params[3].block_axes": np.array([1])}, "block_axes must be"),
        ({"params[3].exp_avg": np.zeros(70, np.int32)}, "must be float32"),
        ({"params[4].exp_avg": np.zeros(1)}, "unexpected"),
    ],
)
def test_a_damaged_checkpoint_is_not_converted(change, text):
    saved = trained(NUMPY, "Adam", {"state_dtype": "int8"})[1].state_dict() | change
    opt = trained(NUMPY, "Adam", {})[1]
    before = opt.state_dict()
    with pytest.raises((ValueError, TypeError), match=text):
        opt.load_state_dict({k: v for k, v in saved.items() if v is not None}, convert=True)
    assert_same_bits(opt.state_dict(), before)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("target", STATE_DTYPES)
@pytest.mark.parametrize("source", STATE_DTYPES)
def test_torch_converts_as_the_plain_optimizers_do(device, source, target, transposed):
    runs = []
    for module in (oc, ot):
        model = network(device, torch.bfloat16)

        def run(opt, steps, model=model):
            for step in steps:
                for p in model.parameters():
                    p.grad = torch.tensor(random_arrays(step, [p.shape])[0]).to(p)
                grads = [[p.grad for p in model.parameters()]] * (not hasattr(opt, "param_groups"))
                opt.step(*grads)

        first = module.AdamW(model.parameters(), state_dtype=source, seed=1, ema_decay=0.5)
        run(first, range(3))
        if transposed:
            model[0].weight.data = model[0].weight.data.t().contiguous().t()
        opt = module.AdamW(model.parameters(), state_dtype=target, weight_update="stochastic")
        opt.load_state_dict(first.state_dict(), convert=True)
        run(opt, range(3, 6))
        runs.append(model)
    same(*runs)
    assert (opt.param_groups[0]["state_dtype"], opt.seed, opt.ema) == (target, 0, None)
    assert not {"ema", "master_remainder"} & opt.state[model[0].weight].keys()


def test_a_torch_run_goes_on_with_int8_state_and_its_own_rate(device):
    model, expected = network(device, torch.float32), network(device, torch.float32)
    peers = [torch.optim.AdamW(m.parameters(), lr=0.002) for m in (model, expected)]
    train(model, peers[0], range(20))
    train(expected, peers[1], range(21))
    opt = ot.AdamW(model.parameters(), state_dtype="int8")
    with pytest.raises(TypeError, match="convert=True"):
        opt.load_state_dict(peers[0].state_dict())
    opt.load_state_dict(through_a_file(peers[0].state_dict()), convert=True)
    train(model, opt, [20])
    assert opt.param_groups[0]["lr"] == 0.002
    same(model, expected, rtol=0, atol=0.002 * 0.1)


def test_state_follows_a_change_of_state_dtype_in_mid_run(device):
    models = [network(device, torch.float32) for _ in range(2)]
    opts = [ot.AdamW(model.parameters()) for model in models]
    for model, opt in zip(models, opts, strict=True):
        train(model, opt, range(2))
    opts[0].param_groups[0]["state_dtype"] = "int8"
    saved, opts[1] = opts[1].state_dict(), ot.AdamW(models[1].parameters(), state_dtype="int8")
    opts[1].load_state_dict(saved, convert=True)
    for model, opt in zip(models, opts, strict=True):
        train(model, opt, range(2, 4))
    same(*models)
    torch.testing.assert_close(*(opt.state_dict()["state"] for opt in opts))


def test_plain_loading_holds_no_second_state():
    opt = oc.AdamW([np.zeros(2**20, BF16) for _ in range(2)], state_dtype="bfloat16")
    saved = opt.state_dict()
    tracemalloc.start()
    opt.load_state_dict(saved)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**17


def test_torch_loading_frees_each_old_state_before_it_makes_the_new(device, monkeypatch):
    model = network(device, torch.bfloat16)
    opt = ot.AdamW(model.parameters(), state_dtype="bfloat16", weight_update="stochastic")
    train(model, opt, [0])
    saved = through_a_file(opt.state_dict())
    tensors = [weakref.ref(t) for state in opt.state.values() for t in state.values()]

    def held():
        return sum(t.nbytes for ref in tensors if (t := ref()) is not None and t.ndim)

    def watched(*args, allocate=torch.empty_strided, **options):
        tensors.append(weakref.ref(new := allocate(*args, **options)))
        sizes.append(held())
        return new

    sizes, before = [], held()
    monkeypatch.setattr(torch, "empty_strided", watched)
    gc.collect()  # torch.save leaves a cycle that holds the old state.
    gc.disable()
    opt.load_state_dict(saved)
    gc.enable()
    assert max(sizes) == before
