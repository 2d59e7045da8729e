"""Complex parameters and sparse gradients, beside torch's optimizers."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import optimcore.torch as ot
from torch_models import SHARED_RULES, through_a_file

pytestmark = pytest.mark.usefixtures("float64_by_default")


def draw(seed, shape, dtype, device):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(seed)).to(device)


@pytest.mark.parametrize("rule", SHARED_RULES)
def test_complex_parameters_follow_torch_and_trade_checkpoints(device, rule):
    options = {"SGD": {"momentum": 0.9}, "Adagrad": {"initial_accumulator_value": 2}}.get(rule, {})
    shapes = [((3, 5), torch.complex128), ((4,), torch.float64), ((), torch.complex128)]
    results = []
    for modules in ([ot, torch.optim, ot], [torch.optim] * 3):
        params, saved = [draw(0, *shape, device) for shape in shapes], None
        for turn, module in enumerate(modules):
            opt = getattr(module, rule)(params, lr=0.1, weight_decay=0.1, **options)
            if saved:
                opt.load_state_dict(saved)
            for step in range(3 * turn, 3 * turn + 3):
                for param, shape in zip(params, shapes, strict=True):
                    param.grad = draw(step + 1, *shape, device).conj()
                    param.grad = param.grad if module is ot else param.grad.resolve_conj()
                opt.step()
            saved = through_a_file(opt.state_dict())
        moments = [{k: v for k, v in s.items() if k != "step"} for s in saved["state"].values()]
        results.append((params, moments))
    assert_close(*results, rtol=1e-10, atol=1e-12, check_device=False)


@pytest.mark.parametrize("state_dtype", [None, "bfloat16", "int8"])
def test_a_complex_parameter_takes_every_option_as_a_pair_of_reals(device, state_dtype):
    options = {"state_dtype": state_dtype, "max_grad_norm": 1, "ema_decay": 0.5}
    z = draw(0, (6, 7), torch.complex64, device).t()
    pair = torch.view_as_real(z).clone()
    opts = [ot.LAMB([param], **options) for param in (z, pair)]
    for step in range(1, 4):
        z.grad = draw(step, (6, 7), torch.complex64, device).t()
        pair.grad = torch.view_as_real(z.grad).clone()
        assert ot.clip_grad_norm_(z, 5) == ot.clip_grad_norm_(pair, 5)
        opts[0].load_state_dict(through_a_file(opts[0].state_dict()))
        opts[0].step(), opts[1].step()
    found = [torch.view_as_real(t) for t in (z, *opts[0].ema)]
    assert_close(found, [pair, *opts[1].ema], rtol=0, atol=0)


def embed(model, step):
    """Rows repeat, and the last step has none."""
    rows = torch.tensor([[1, 4, 1], [0, 4, 7], [7, 7, 2], []][step % 4], dtype=torch.int64)
    model.zero_grad()
    model(rows.to(model[0].weight.device)).sin().sum().backward()


def table(device, sparse):
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(9, 3, sparse=sparse), nn.Linear(3, 2)).to(device)


@pytest.mark.parametrize(
    ("rule", "options"),
    [
        ("SGD", {}),
        ("SGD", {"momentum": 0.9, "dampening": 0.2}),
        ("SGD", {"momentum": 0.9, "nesterov": True, "maximize": True}),
        ("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.5}),
        ("Adagrad", {"maximize": True}),
        ("Adagrad", {"eps": 0}),
    ],
)
def test_sparse_gradients_give_torchs_results(device, rule, options):
    results = []
    last = ot if "nesterov" in options else torch.optim  # Its Nesterov needs sparse momentum.
    for modules in ([torch.optim, ot, last], [torch.optim] * 3):
        model, saved = table(device, sparse=True), None
        for module in modules:
            opt = getattr(module, rule)(model.parameters(), lr=0.1, foreach=False, **options)
            if saved:
                opt.load_state_dict(saved)
            for step in range(4):
                embed(model, step)
                opt.step()
            saved = opt.state_dict()
        results.append(list(model.parameters()))
    assert_close(*results, rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize(
    "options", [{}, {"weight_decay": 0.1}, {"ema_decay": 0.5}, {"state_dtype": "int8"}], ids=str
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_sparse_gradient_is_clipped_and_skipped_as_a_dense_one(device, dtype, options):
    results = []
    for sparse in (True, False):
        model = table(device, sparse).to(dtype)
        opt = ot.Adagrad(model.parameters(), max_grad_norm=0.5, skip_nonfinite=True, **options)
        for step in range(6):
            embed(model, step)
            model[1].bias.grad[0] *= torch.nan if step == 4 else 1
            opt.step()
        results.append((list(model.parameters()), opt.ema))
    assert_close(*results)


def test_only_the_rows_with_gradients_are_touched(device):
    model = table(device, sparse=True)
    opt = ot.Adagrad(model.parameters(), eps=0)  # A dense step would make the other rows NaN.
    embed(model, 0)
    opt.step()
    assert model[0].weight.isfinite().all()


@pytest.mark.parametrize("options", [{"ema_decay": 0.5}, {"state_dtype": "int8"}], ids=str)
def test_adagrad_without_eps_leaves_rows_that_never_had_a_gradient(device, options):
    model, before = table(device, sparse=True).float(), table(device, sparse=True).float()
    embed(model, 0)
    ot.Adagrad(model.parameters(), eps=0, **options).step()
    unmoved = (model[0].weight == before[0].weight).all(1)
    assert unmoved.tolist() == [row not in (1, 4) for row in range(9)]
