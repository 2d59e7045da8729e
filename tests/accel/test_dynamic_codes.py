"""bitsandbytes' 8-bit state: against a float64 reference, and against its CUDA kernels."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import optimcore as oc
import stock_optimizers as stock
from libraries import needs_gpu
from stock_optimizers import accelerated, assert_near, counts, params_of

bnb = pytest.importorskip("bitsandbytes")
pytestmark = pytest.mark.filterwarnings("ignore")
BLOCK = 256
NAMES = ["AdamW8bit", "AdEMAMix8bit", "Lion8bit", "SGD8bit", "RMSprop8bit", "Adagrad8bit"]


def table(signed):
    magnitudes = [
        10.0 ** (e - 6) * (0.1 + 0.9 * (j + 0.5) / count)
        for e in range(7)
        for count in [2 ** (e + (not signed))]
        for j in range(count)
    ]
    return np.sort([0, 1, *magnitudes, *(-x for x in magnitudes if signed)])


def wide(tensor):
    return tensor.detach().cpu().double().numpy().ravel()


def decoded(state, k):
    codes = wide(state[f"state{k}"]).astype(int)
    return table(k == 1)[codes] * np.repeat(wide(state[f"absmax{k}"]), BLOCK)[: len(codes)]


def assert_encodes(state, k, values):
    padded = np.pad(values, (0, -len(values) % BLOCK)).reshape(-1, BLOCK)
    maxima = np.abs(padded).max(1)
    np.testing.assert_allclose(wide(state[f"absmax{k}"]), maxima, rtol=1e-5)
    shares = values / np.repeat(np.maximum(maxima, 1e-300), BLOCK)[: len(values)]
    levels = table(k == 1)
    found = levels[wide(state[f"state{k}"]).astype(int)]
    # The nearest level, of those that keep a negative value negative.
    distances = np.abs(shares[:, None] - levels) + 9 * (np.signbit(shares)[:, None] & (levels >= 0))
    assert np.all(np.abs(found - shares) <= distances.min(1) + 2e-5 * np.abs(shares) + 1e-7)


def test_the_tables_are_bitsandbytes():
    for signed in (False, True):
        ours = torch.tensor(oc._core.dynamic_table(signed))
        torch.testing.assert_close(
            ours, bnb.functional.create_dynamic_map(signed), rtol=3e-7, atol=0
        )
        np.testing.assert_allclose(ours, table(signed), rtol=3e-7)


@pytest.mark.every_isa
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@settings(max_examples=12)
@given(
    size=st.sampled_from([1, 255, 256, 264, 4099, 40000]),
    offset=st.sampled_from([0, 1]),
    stride=st.sampled_from([1, 1, 2]),
    seed=st.integers(0, 99),
)
def test_adamw_against_float64(device, dtype, size, offset, stride, seed):
    """Gradients span ten decades, and include zeros, a block of zeros and non-finite values."""
    rng = np.random.default_rng(seed)
    param = torch.tensor(rng.standard_normal(size + offset)).to(device, dtype)[offset:]
    opt = bnb.optim.AdamW8bit([param], 0.1, (0.875, 0.96875), 1e-3, 0.5, min_8bit_size=0)
    m, v = np.full(size, -0.0), np.zeros(size)  # A new state has the lowest code, times 0.
    for t in (1, 2, 3):
        g = rng.standard_normal(size) * 10 ** rng.uniform(-8, 2, size) * (rng.random(size) > 0.1)
        g[BLOCK : 2 * BLOCK] = 0
        g[rng.integers(size, size=2)] = (np.nan, -np.inf) if t == 2 else 1
        param.grad = torch.tensor(np.repeat(g, stride)).to(device, dtype)[::stride]
        p, g = wide(param), wide(param.grad)
        with accelerated():
            opt.step()
        with np.errstate(invalid="ignore"):
            m = np.where(np.isfinite(g), 0.875 * m + 0.125 * g, 0)
            v = np.where(np.isfinite(g), 0.96875 * v + 0.03125 * g * g, 0)
        step = m / (1 - 0.875**t) / (np.sqrt(v / (1 - 0.96875**t)) + 1e-3) + 0.5 * p
        expected = np.where(np.isfinite(g), p - 0.1 * step, p)
        rounding = max(torch.finfo(dtype).eps, 1e-5)
        np.testing.assert_allclose(wide(param), expected, rtol=rounding, atol=1e-5)
        state = opt.state[param]
        assert state["step"] == t
        assert_encodes(state, 1, m)
        assert_encodes(state, 2, v)
        m, v = decoded(state, 1), decoded(state, 2)


def assert_same_codes(ours, theirs, before):
    """A value within rounding of the middle between two levels may go either way."""
    for found, expected, old in zip(params_of(ours), params_of(theirs), before, strict=True):
        rounding = max(2 * torch.finfo(found.dtype).eps, 1e-6)
        # Its bias correction, a power in float32, is off by up to 1e-4.
        assert_near(found, expected, rounding, 2e-4 * float((expected.detach() - old).abs().max()))
        state = theirs.state[expected]
        for k in (k for k in "12" if f"absmax{k}" in state):
            assert_near(ours.state[found][f"absmax{k}"], state[f"absmax{k}"], 1e-6)
            codes = (own[f"state{k}"].cpu().int() for own in (ours.state[found], state))
            differences = (next(codes) - next(codes)).abs()
            assert differences.max() <= 1
            assert differences.sum() <= 4 + 1e-4 * differences.numel()


@needs_gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    "name", [*NAMES, "PagedAdamW8bit", "PagedLion8bit", "PagedAdEMAMix8bit", "PagedAdamW32bit"]
)
def test_code_for_code_on_the_gpu(name, dtype):
    shapes = [(512, 300), (64, 80) if "AdEMAMix" in name else (67, 63), (64, 64)]
    options = {"lr": 0.01} | ({"momentum": 0.9} if name == "SGD8bit" else {})
    ours, theirs = (
        stock.build(getattr(bnb.optim, name), stock.weights(shapes, "cuda", dtype), **options)
        for _ in range(2)
    )
    for step in range(4):
        for opt in (theirs, ours):
            stock.give_gradients(opt, step)
            grad = params_of(opt)[0].grad
            grad[:4] *= torch.logspace(-4, 0, 300, device="cuda")
            if step == 2 and name.endswith("AdamW8bit"):
                grad[7, :2] = torch.tensor([torch.nan, torch.inf])
        before = [param.detach().clone() for param in params_of(theirs)]
        theirs.step()
        with accelerated():
            ours.step()
        assert counts() == ((0, 1) if (name, step) == ("SGD8bit", 0) else (1, 0))
        assert_same_codes(ours, theirs, before)
        # In place, so that paged state stays so.
        for found, expected in zip(params_of(ours), params_of(theirs), strict=True):
            found.data.copy_(expected)
            for key, value in theirs.state[expected].items():
                if torch.is_tensor(value):
                    ours.state[found][key].copy_(value)
    is_paged = getattr(ours.state[params_of(ours)[0]]["state1"], "is_paged", False)
    assert is_paged == name.startswith("Paged")


def test_overrides_of_single_parameters(device):
    manager = bnb.optim.GlobalOptimManager.get_instance()
    ours, theirs = (
        stock.build(bnb.optim.AdamW8bit, stock.weights(device=device)) for _ in range(2)
    )
    for opt in (ours, theirs):
        manager.override_config(params_of(opt)[0], "optim_bits", 32)
        manager.override_config(params_of(opt)[2], key_value_dict={"lr": 0.5, "eps": 0.1})
    stock.train(theirs, [0])
    with accelerated():
        stock.train(ours, [0])
    assert stock.form_of(ours.state_dict()) == stock.form_of(theirs.state_dict())
    torch.testing.assert_close(params_of(ours), params_of(theirs), rtol=0, atol=5e-5)
