"""Checkpoints and copies of optimcore.torch's optimizers."""

import copy
import pickle

import pytest
import torch
from torch.testing import assert_close

import optimcore.torch as ot
from libraries import needs_gpu
from torch_models import (
    SHARED_RULES,
    near,
    network,
    same,
    stateful,
    through_a_file,
    train,
)


@pytest.mark.parametrize("rule", SHARED_RULES)
def test_checkpoints_go_to_torch_and_back(device, rule):
    model, expected = network(device), network(device)
    train(expected, stateful(torch.optim, rule, expected), range(8))
    opt = stateful(torch.optim, rule, model)
    train(model, opt, range(2))
    for i, (module, options) in enumerate(
        [(ot, {"max_grad_norm": 1e9}), (torch.optim, {}), (ot, {})], 1
    ):
        saved, opt = through_a_file(opt.state_dict()), stateful(module, rule, model, **options)
        opt.load_state_dict(saved)
        train(model, opt, range(2 * i, 2 * i + 2))
    assert opt.max_grad_norm == 1e9
    near(model, expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("state_dtype", [None, "bfloat16", "int8"])
def test_a_checkpoint_keeps_dtypes_and_bits_and_shares_nothing(device, dtype, state_dtype):
    a = network(device, dtype)
    first = ot.AdamW(a.parameters(), state_dtype=state_dtype, ema_decay=0.9)
    train(a, first, range(3))
    before = through_a_file(first.state_dict())
    b = copy.deepcopy(a)
    second = ot.AdamW(b.parameters())
    second.load_state_dict(first.state_dict())
    train(b, second, range(3, 5))
    assert_close(first.state_dict()["state"], before["state"], rtol=0, atol=0)
    train(a, first, range(3, 5))
    assert_close(second.state_dict()["state"], first.state_dict()["state"], rtol=0, atol=0)
    same(a, b)


def test_a_refused_checkpoint_leaves_all_intact():
    model = network()
    opt = ot.AdamW(model.parameters())
    train(model, opt, [0])
    before = through_a_file(opt.state_dict())
    for change, text in [
        ({"exp_avg": torch.zeros(1)}, "must have shape"),
        ({"exp_avg_sq": None}, "missing"),
        ({"step": -1}, "count"),
    ]:
        damaged = through_a_file(before)
        damaged["state"][0]["exp_avg"] += 1
        damaged["state"][3].update(change)
        damaged["param_groups"][0]["lr"] = 5
        with pytest.raises(ValueError, match=text):
            opt.load_state_dict(damaged)
    with pytest.raises(ValueError, match="another optimizer"):
        opt.load_state_dict(torch.optim.SGD(model.parameters()).state_dict())
    assert_close(opt.state_dict()["state"], before["state"])
    assert opt.state_dict()["param_groups"] == before["param_groups"]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_independent_and_still_clips(device, clone):
    model = network(device)
    opt = ot.LAMB(model.parameters(), max_grad_norm=0.1)
    train(model, opt, [0])
    other_model, other = clone((model, opt))
    train(other_model, other, [1])
    train(model, opt, [1])
    same(model, other_model)
    assert other.last_step.grad_norm > 0.1


def test_loading_leaves_earlier_state_dicts_alone():
    model = network()
    opt = ot.Adam(model.parameters())
    train(model, opt, [0])
    early = through_a_file(opt.state_dict())
    train(model, opt, [1])
    late = opt.state_dict()
    expected = through_a_file(late)
    opt.load_state_dict(early)
    assert_close(late["state"], expected["state"])


def test_groups_that_share_a_tensor_lr_load_their_own_rates():
    def make(*rates):
        return ot.AdamW([{"params": torch.zeros(1), "lr": rate} for rate in rates])

    shared = torch.tensor(1.0)
    opt = make(shared, shared)
    opt.load_state_dict(make(0.5, 0.25).state_dict())
    assert [shared, *(group["lr"] for group in opt.param_groups)] == [0.5, 0.5, 0.25]


def test_adamw_stays_decoupled_in_torchs_adam_and_is_not_taken_for_lion():
    model = network()
    opt, peer = ot.AdamW(model.parameters()), torch.optim.Adam(model.parameters())
    train(model, opt, [0])
    peer.load_state_dict(opt.state_dict())
    assert peer.param_groups[0]["decoupled_weight_decay"]
    with pytest.raises(ValueError, match="another optimizer"):
        ot.Lion(model.parameters()).load_state_dict(opt.state_dict())


@needs_gpu
def test_a_captured_graph_steps_state_that_is_loaded_later():
    p = torch.zeros(1, device="cuda")
    p.grad, opt, graph = torch.ones_like(p), ot.SGD([p], lr=1, momentum=0.5), torch.cuda.CUDAGraph()
    opt.step()
    saved = through_a_file(opt.state_dict())
    with torch.cuda.graph(graph):
        opt.step()
    graph.replay()
    opt.load_state_dict(saved)
    graph.replay()
    assert (p, opt.state[p]["momentum_buffer"]) == (-4, 1.5)
