"""Muon as a torch optimizer, beside torch's own."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import optimcore as oc
import optimcore.torch as ot
from torch_models import network, same, through_a_file, train


def matrices(device):
    torch.manual_seed(0)
    return [torch.zeros(shape, device=device) for shape in [(24, 80), (80, 24), (40, 50)]]


def run(params, opt, steps):
    for step in steps:
        torch.manual_seed(step)
        for param in params:
            param.grad = torch.randn(param.shape).to(param)
        opt.step()


def assert_follows(found, expected):
    """torch iterates in bfloat16."""
    for a, b in zip(found, expected, strict=True):
        assert (a - b).norm() < 0.03 * b.norm()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"lr": 0.1, "weight_decay": 2.0, "momentum": 0.5, "nesterov": False},
        {"adjust_lr_fn": "match_rms_adamw", "ns_steps": 3, "ns_coefficients": (3, -4, 2)},
    ],
    ids=str,
)
@pytest.mark.parametrize("order", [1, -1], ids=["from torch", "to torch"])
def test_it_follows_torch_and_each_resumes_the_other(device, options, order):
    first, second = (torch.optim.Muon, ot.Muon)[::order]
    params, whole = matrices(device), matrices(device)
    opt, expected = first(params, **options), second(whole, **options)
    run(params, opt, range(3))
    resumed = second(params, lr=5.0)
    resumed.load_state_dict(through_a_file(opt.state_dict()))
    run(params, resumed, range(3, 6))
    run(whole, expected, range(6))
    assert_follows(params, whole)
    for a, b in zip(params, whole, strict=True):
        assert_close(resumed.state[a]["momentum_buffer"], expected.state[b]["momentum_buffer"])


def test_one_optimizer_does_the_work_of_torchs_two(device):
    ours, theirs = network(device, torch.float32), network(device, torch.float32)
    start = [param.detach().clone() for param in ours.parameters()]
    opt = ot.Muon(ot.muon_groups(ours, adamw_lr=1e-3), lr=0.01, max_grad_norm=0.1)
    vectors = {"params": [theirs[0].bias, theirs[2].bias], "weight_decay": 0}
    pair = [
        torch.optim.Muon([theirs[0].weight], lr=0.01),
        torch.optim.AdamW([{"params": theirs[2].weight}, vectors], 1e-3, (0.9, 0.95), 1e-8, 0.1),
    ]
    for step in range(4):
        run(list(ours.parameters()), opt, [step])
        for param, twin in zip(theirs.parameters(), ours.parameters(), strict=True):
            param.grad = twin.grad.clone()
        nn.utils.clip_grad_norm_(theirs.parameters(), 0.1)
        pair[0].step(), pair[1].step()
    moves = [torch._foreach_sub(list(model.parameters()), start) for model in (ours, theirs)]
    assert_follows(*moves)
    assert_close(moves[0][1:], moves[1][1:], rtol=1e-3, atol=1e-7)


@pytest.mark.parametrize("state_dtype", [None, "int8"])
def test_a_whole_model_resumes_bit_for_bit(device, state_dtype):
    def start():
        model = network(device, torch.bfloat16)
        options = {"normuon_beta": 0.9, "ns_coefficients": "polar_express", "split": [8, 32]}
        return model, ot.Muon(ot.muon_groups(model), 0.01, state_dtype=state_dtype, **options)

    (model, opt), (resumed, second) = start(), start()
    train(model, opt, range(2))
    assert opt.state[model[0].weight]["second_momentum_buffer"].shape == (40, 1)
    resumed.load_state_dict(model.state_dict())
    second.load_state_dict(through_a_file(opt.state_dict()))
    copied = copy.deepcopy((model, opt))
    for pair in ((model, opt), (resumed, second), copied):
        train(*pair, range(2, 4))
    same(model, resumed)
    same(model, copied[0])


def test_one_cycle_moves_the_momentum():
    opt = ot.Muon(ot.muon_groups(network()))
    torch.optim.lr_scheduler.OneCycleLR(opt, 0.1, total_steps=10, max_momentum=0.9)
    assert [group["momentum"] for group in opt.param_groups] == [0.9] * 3


def test_a_group_that_does_not_fit_is_refused_by_name_and_not_added():
    opt = ot.Muon([("a", torch.ones(2, 2))])
    for param, options, message in [
        (torch.ones(2, 3, 4), {}, "ambiguous"),
        (torch.ones(5, 4), {"split": 2}, "has 5 rows"),
        (torch.ones(5), {"use_muon": True}, "holds no matrix"),
        (torch.ones(5, dtype=torch.complex64), {}, "is complex"),
    ]:
        with pytest.raises(ValueError, match=rf"params\['b'\].* {message}"):
            opt.add_param_group({"params": [("b", param)], **options})
    assert len(opt.param_groups) == 1


def test_a_tensor_that_is_flattened_later_is_refused():
    layer = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    opt = ot.Muon(ot.muon_groups(layer))
    layer[0].weight.data = layer[0].weight.data.flatten()
    before = copy.deepcopy(layer)
    with pytest.raises(ValueError, match="If a wrapper has flattened it"):
        run(list(layer.parameters()), opt, [0])
    same(layer, before)
    assert not opt.state


@pytest.mark.parametrize("module", [ot, oc])
def test_the_references_names_for_adamws_options_are_used_or_refused(device, module):
    param = torch.zeros(2, 2, device=device)
    param.grad = torch.full_like(param, 1e-10)
    spelt = {"use_muon": False, "betas": (0, 0), "eps": 1e-10}
    if module is oc:
        with pytest.raises(TypeError, match="betas"):
            oc.Muon(oc.Group(param, use_muon=False, betas=(0, 0)))
        with pytest.raises(ValueError, match="adamw_eps"):
            oc.Muon(oc.Group(param, use_muon=False, eps=1e-10))
        return
    opt = ot.Muon([{"params": [param], **spelt}], lr=1, weight_decay=0)
    opt.step()
    param.grad *= -3
    opt.step()
    assert_close(param, torch.full_like(param, -1 / 2 + 3 / 4))


def test_a_matrix_that_changes_its_rule_starts_afresh(device):
    param = torch.zeros(4, 4, device=device)
    param.grad = torch.ones_like(param)
    opt = ot.Muon([param], lr=0, weight_decay=0)
    for use_muon in (True, False, True):
        opt.param_groups[0]["use_muon"] = use_muon
        for _ in range(100):
            opt.step()
    opt.param_groups[0].update(use_muon=False, lr=1)
    opt.step()
    assert_close(param, -torch.ones_like(param))
