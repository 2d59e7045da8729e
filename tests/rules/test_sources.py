"""The shipped rules beside the libraries that they follow."""

import inspect

import pytest
import torch
from torch.testing import assert_close

import optimcore.torch as ot
import stock_optimizers as stock
from reference import config_id
from shipped_reference import CONFIGS, STATEFUL
from torch_models import through_a_file

pytestmark = [pytest.mark.usefixtures("float64_by_default"), pytest.mark.filterwarnings("ignore")]
SOURCES = {
    "CAME": "came_pytorch.CAME",
    "StableAdamW": "optimi.StableAdamW",
    "CautiousAdamW": "timm.optim.AdamWLegacy",
    "Adopt": "timm.optim.Adopt",
    "Adan": "timm.optim.Adan",
    "AdaBelief": "timm.optim.AdaBelief",
    "Adamax": "torch.optim.Adamax",
    "Adadelta": "torch.optim.Adadelta",
}


@pytest.mark.parametrize(("rule", "options"), [*STATEFUL, *CONFIGS], ids=config_id)
def test_it_gives_the_sources_results_and_resumes_its_checkpoint(
    device, monkeypatch, rule, options
):
    source = stock.class_at(SOURCES[rule], monkeypatch)
    options = {k: v for k, v in options.items() if k in inspect.signature(source).parameters}
    own = {"CautiousAdamW": {"caution": True}, "StableAdamW": {"triton": False}}.get(rule, {})

    def build(cls, **more):
        return stock.build(
            cls, stock.weights(stock.SHAPES, device, torch.float64), **more | options
        )

    def advance(opt, steps):
        for step in steps:
            opt.param_groups[0]["lr"] *= 0.9
            stock.train(opt, [step])

    theirs, ours, resumed = build(source, **own), build(getattr(ot, rule)), build(getattr(ot, rule))
    advance(theirs, range(4)), advance(ours, range(9))
    resumed.load_state_dict(through_a_file(theirs.state_dict()))
    with torch.no_grad():
        torch._foreach_copy_(stock.params_of(resumed), stock.params_of(theirs))
    advance(theirs, range(4, 9)), advance(resumed, range(4, 9))
    for opt in (ours, resumed):
        for found, expected in zip(*map(stock.params_of, (opt, theirs)), strict=True):
            state = {"step": 9} | theirs.state[expected]
            state.pop("kahan_comp", None)
            state = {key: torch.as_tensor(value) for key, value in state.items()}
            close = {"rtol": 1e-9, "atol": 1e-12, "check_dtype": False, "check_device": False}
            assert_close((found, opt.state[found]), (expected, state), **close)


@pytest.mark.parametrize("rule", SOURCES)
def test_it_takes_the_sources_arguments(monkeypatch, rule):
    theirs = inspect.signature(stock.class_at(SOURCES[rule], monkeypatch)).parameters
    ours = inspect.signature(getattr(ot, rule)).parameters
    for name, parameter in theirs.items():
        is_cautious = (rule, name) == ("CautiousAdamW", "caution")
        assert ours[name].default == (is_cautious or parameter.default), name
    positional = [
        [name for name, x in own.items() if x.kind != x.KEYWORD_ONLY] for own in (ours, theirs)
    ]
    shared = [name for name in positional[1] if name in positional[0]]
    assert positional[0][: len(shared)] == shared


def test_another_rules_checkpoint_is_refused():
    adam = stock.build(torch.optim.Adam, stock.weights())
    stock.train(adam, [0])
    with pytest.raises(ValueError, match="another optimizer's checkpoint"):
        stock.build(ot.Adopt, stock.weights()).load_state_dict(adam.state_dict())
