"""Our GroupNorm goes wherever torch's does, and so do the models that it is fused into."""

import copy
import pickle

import onnxruntime
import pytest
import torch
from opacus.grad_sample import GradSampleModule, GradSampleModuleExpandedWeights
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import optimcore.torch as ot


def stock_model(after):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(2, 6, 1), nn.GroupNorm(3, 6), after, nn.Conv2d(6, 2, 1))
    nn.init.normal_(model[1].weight), nn.init.normal_(model[1].bias)
    return model


@pytest.fixture(params=["relu", "fused", "own activation"])
def pair(request):
    """A model with ours, and the same with torch's."""
    stock = stock_model(nn.ReLU(inplace=True) if request.param == "relu" else nn.SiLU())
    ours = ot.replace_group_norm(copy.deepcopy(stock), fuse_activation=request.param == "fused")
    if request.param == "own activation":
        ours[1].activation, ours[2] = "silu", nn.Identity()
    return ours, stock


def draw(seed):
    return torch.randn(3, 2, 4, 4, generator=torch.Generator().manual_seed(seed))


TRACERS = {
    "make_fx": lambda model, x: make_fx(model)(x),
    "make_fx, pre-dispatch": lambda model, x: make_fx(model, pre_dispatch=True)(x),
    "jit.trace": torch.jit.trace,
    "jit.script": lambda model, _: torch.jit.script(model),
    "fx": lambda model, _: torch.fx.symbolic_trace(model),
    "export": lambda model, x: torch.export.export(model, (x,)).module(),
    "export, strict": lambda model, x: torch.export.export(model, (x,), strict=True).module(),
    "compile": lambda model, _: torch.compile(model, backend="eager", fullgraph=True),
    "pickle": lambda model, _: pickle.loads(pickle.dumps(model)),
}


@pytest.mark.parametrize("name", TRACERS)
def test_a_traced_model_gives_torchs_values_and_gradients(pair, name):
    traced = TRACERS[name](pair[0], draw(0))
    results = []
    for model in (traced, pair[1]):
        x = draw(1).requires_grad_()
        y = model(x)
        results.append((y, torch.autograd.grad(y.sin().sum(), x)))
    assert_close(*results)
    assert "optimcore" not in str(getattr(traced, "code", ""))


@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx(pair, tmp_path, dynamo):
    path = str(tmp_path / "model.onnx")
    torch.onnx.export(pair[0].eval(), (draw(0),), path, input_names=["x"], dynamo=dynamo)
    (y,) = onnxruntime.InferenceSession(path).run(None, {"x": draw(1).numpy()})
    assert_close(torch.tensor(y), pair[1](draw(1)))


def forward_derivative(model):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(draw(0), draw(1)))).tangent


def vectorised_jacobian(model):
    return torch.autograd.functional.jacobian(model, draw(0), vectorize=True)


def traced_backward(model):
    x = draw(0).requires_grad_()
    y = model(x)
    return make_fx(lambda dy: torch.autograd.grad(y, x, dy))(draw(1))(draw(2))


def per_example(wrap):
    def gradients(model):
        model[2].inplace = False  # Opacus's hooks refuse that after any layer.
        wrap(model)(draw(0)).sin().mean().backward()
        return [param.grad_sample for param in model.parameters()]

    return gradients


@pytest.mark.parametrize(
    "derivative",
    [
        forward_derivative,
        vectorised_jacobian,
        traced_backward,
        per_example(GradSampleModuleExpandedWeights),
        per_example(GradSampleModule),
    ],
    ids=["forward", "jacobian", "make_fx", "opacus ew", "opacus hooks"],
)
def test_every_kind_of_derivative(pair, derivative):
    assert_close(*map(derivative, pair), rtol=1e-4, atol=1e-5)


def silu_calls(call):
    with torch.autograd.profiler.profile() as profile:
        call()
    return sum(event.name.startswith("aten::silu") for event in profile.function_events)


def test_a_fused_sequential_is_the_same_function_however_it_is_used():
    stock = stock_model(nn.SiLU())
    model = ot.replace_group_norm(copy.deepcopy(stock), fuse_activation=True)
    assert silu_calls(lambda: model(draw(0))) == 0

    def with_work_between(layers):
        return layers[2:](2 * layers[1](layers[0](draw(0))) + 1)

    assert_close(with_work_between(model), with_work_between(stock))
    seen = []
    for layers in (model, stock):
        layers[1].register_forward_hook(lambda _, __, y: seen.append(y))
        layers(draw(0))
    assert_close(*seen)


def test_restoring_undoes_all_but_an_activation_of_ones_own():
    stock = stock_model(nn.SiLU()).append(ot.GroupNorm(1, 2, activation="silu"))
    model = ot.replace_group_norm(copy.deepcopy(stock), fuse_activation=True)
    assert ot.restore_group_norm(model) is model
    assert list(map(type, model.modules())) == list(map(type, stock.modules()))
    assert_close(model(draw(0)), stock(draw(0)), rtol=0, atol=0)


def test_checkpointing_with_a_dispatch_mode_over_one_pass_only(pair):
    def gradient(model):
        x = draw(0).requires_grad_()
        with FlopCounterMode(display=False):
            y = checkpoint(model, x, use_reentrant=False)
        return torch.autograd.grad(y.sin().sum(), x)

    assert_close(*map(gradient, pair))
