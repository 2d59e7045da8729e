"""The weights' average: when it starts, and what sees it while it is swapped in."""

import copy
import pickle

import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint import state_dict as states
from torch.nn.utils import parametrize

import optimcore.torch as ot
from torch_models import network, through_a_file

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def single_weight(value, device="cpu"):
    model = nn.Linear(1, 1, bias=False, device=device)
    nn.init.constant_(model.weight, value)
    return model


def stepped(device):
    """The weight is -1, and its average -0.5."""
    model = single_weight(0, device)
    opt = ot.SGD(model.parameters(), lr=1, ema_decay=0.5)
    model.weight.grad = torch.ones_like(model.weight)
    opt.step()
    return model, opt


@pytest.mark.parametrize("name", ["AdamW", "NAdam", "RAdam", "Adagrad", "AdEMAMix", "Adafactor"])
def test_the_step_that_makes_state_for_a_distributed_checkpoint_is_not_counted(device, name):
    moved = []
    for makes_state in (True, False):
        model = single_weight(0, device)
        opt = getattr(ot, name)(model.parameters(), lr=1, weight_decay=0)
        if makes_state:
            assert states.get_optimizer_state_dict(model, opt)["state"]["weight"]
        model.weight.grad = torch.ones_like(model.weight)
        opt.step()
        moved.append(model.weight.item())
    assert moved[0] == moved[1] != 0
    assert name != "AdamW" or moved[0] == pytest.approx(-1)


@pytest.mark.parametrize("reads_first", [False, True])
def test_a_partial_load_starts_the_average_from_the_loaded_weights(device, tmp_path, reads_first):
    source = single_weight(5, device)
    weights, state = states.get_state_dict(source, torch.optim.AdamW(source.parameters(), lr=0))
    dcp.save({"model": weights, "optimizer": state}, checkpoint_id=tmp_path)

    model = single_weight(0, device)
    opt = ot.AdamW(model.parameters(), ema_decay=0.99)
    weights, state = states.get_state_dict(model, opt)
    planner = dcp.DefaultLoadPlanner(allow_partial_load=True)
    dcp.load({"model": weights, "optimizer": state}, checkpoint_id=tmp_path, planner=planner)
    states.set_state_dict(model, opt, model_state_dict=weights, optim_state_dict=state)
    assert not reads_first or opt.ema == [5]
    model.weight.grad = torch.ones_like(model.weight)
    opt.step()
    assert opt.ema[0].item() == pytest.approx(5)


def test_an_average_that_was_saved_is_kept_by_a_distributed_load(device, tmp_path):
    dcp.save(dict(enumerate(states.get_state_dict(*stepped(device)))), checkpoint_id=tmp_path)
    model = single_weight(7, device)
    opt = ot.SGD(model.parameters(), lr=1, ema_decay=0.5)
    loaded = dict(enumerate(states.get_state_dict(model, opt)))
    dcp.load(loaded, checkpoint_id=tmp_path)
    states.set_state_dict(model, opt, model_state_dict=loaded[0], optim_state_dict=loaded[1])
    assert (model.weight.item(), opt.ema[0].item()) == (-1, -0.5)


@pytest.mark.parametrize("cache", ["autocast", "parametrize"])
def test_no_cache_keeps_weights_that_have_been_swapped(device, cache):
    model, opt = stepped(device)
    if cache == "parametrize":
        parametrize.register_parametrization(model, "weight", nn.Hardtanh(-9, 9))
    x = torch.ones(1, 1, device=device)
    with torch.autocast(device) if cache == "autocast" else parametrize.cached():
        outputs = [model(x).item()]
        with opt.swap_ema():
            outputs.append(model(x).item())
        outputs.append(model(x).item())
    assert outputs == [-1, -0.5, -1]


def test_no_cache_keeps_the_other_point_of_a_schedule_free_run(device):
    model = single_weight(0, device)
    opt = ot.AdamWScheduleFree(model.parameters(), lr=1, betas=(0.5, 0.9))
    for _ in range(2):
        model.weight.grad = torch.ones_like(model.weight)
        opt.step()
    outputs = []
    with torch.autocast(device):
        for switch in (opt.train, opt.eval, opt.train):
            switch()
            outputs.append(model(torch.ones(1, 1, device=device)).item())
    assert outputs == [-1.75, -1.5, -1.75]


def test_a_run_is_neither_saved_nor_loaded_while_the_average_is_swapped_in():
    model, opt = stepped("cpu")
    saved = through_a_file(opt.state_dict())
    with opt.swap_ema():
        for refused in (
            opt.state_dict,
            lambda: states.get_state_dict(model, opt),
            lambda: opt.load_state_dict(saved),
            lambda: pickle.dumps(opt),
            lambda: copy.deepcopy(opt),
        ):
            with pytest.raises(RuntimeError, match="would resume from the averages"):
                refused()
        assert model.state_dict()["weight"] == -0.5
    assert model.weight == -1


def test_a_frozen_base_gets_no_state(device):
    model = peft.get_peft_model(
        network(device, torch.bfloat16), peft.LoraConfig(r=2, target_modules=["0"])
    )
    opt = ot.AdamW(model.parameters(), ema_decay=0.5)
    model(torch.ones(2, 5).to(device, torch.bfloat16)).sum().backward()
    opt.step()
    with opt.swap_ema():
        pass
    for param, average in zip(model.parameters(), opt.ema, strict=True):
        assert bool(opt.state.get(param)) == param.requires_grad
        assert param.requires_grad or torch.equal(average, param)
