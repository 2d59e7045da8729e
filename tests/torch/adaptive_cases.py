"""What each rank runs for test_distributed.py's tests of rules whose sums cross ranks."""

import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed import fsdp
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.testing import assert_close

import optimcore.torch as ot
from optimcore.torch.optim.adafactor import TransformersAdafactor
from shards import end_rank, spread, whole
from written_rules import adamw, every_reduction, muon

DEVICE, FOLDER, RANK, RANKS = sys.argv[2], Path(sys.argv[3]), int(sys.argv[4]), int(sys.argv[5])
EXACT = {"rtol": 1e-9, "atol": 1e-12}
PRODIGY = {"d0": 1e-3, "d_coef": 3}
RULES = [
    ot.Adafactor,
    partial(TransformersAdafactor, beta1=0.5),
    partial(ot.Prodigy, **PRODIGY),
    ot.AdamWScheduleFree,
    ot.AdEMAMix,
    partial(ot.CAME, lr=1e-3),
    ot.from_rule(every_reduction),
]
#: Uneven and empty shards, and cuts through and between the matrices of a tensor.
SHAPES = [(7, 20), (1, 5), (5, 1), (40, 19), (4, 5, 7), (8, 3, 2, 2), (5,)]


def run(rule, mesh=None, dims=()):
    """The weights and their state after four steps and a skipped one."""

    def draw(shape):
        return spread(torch.randn(shape).to(DEVICE, torch.float64), mesh, dims)

    torch.manual_seed(0)
    params = list(map(draw, SHAPES))
    opt = rule(params, max_grad_norm=5, skip_nonfinite=True)
    for step in range(5):
        for param in params:
            param.grad = draw(param.shape) + (torch.nan if step == 1 else 1)
        params[step].grad = None
        opt.step()
    getattr(opt, "eval", lambda: None)()
    state = [{key: whole(value) for key, value in opt.state[p].items()} for p in params]
    return list(map(whole, params)), state, torch.as_tensor(opt.param_groups[0].get("d", 0))


def check_placements(mesh, *choices):
    for rule in RULES:
        expected = run(rule)
        for dims in choices:
            assert_close(run(rule, mesh, dims), expected, **EXACT)
    with pytest.raises(ValueError, match="is a shard, so slice_p must be 1"):
        run(partial(ot.Prodigy, slice_p=2), mesh, choices[0])
    matrix, grad = (spread(torch.ones(8, 8, device=DEVICE), mesh, choices[0]) for _ in range(2))
    matrix.grad = grad
    with pytest.raises(ValueError, match="orthogonalize needs whole tensors"):
        ot.from_rule(muon)([matrix]).step()


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(9, 11), nn.Tanh(), nn.Linear(11, 2)).double()


def train(model, opt, steps):
    for step in steps:
        torch.manual_seed(step)
        opt.zero_grad()
        model(torch.randn(16, 9).double()).square().mean().backward()
        opt.step()


def assert_trained(model, rule, steps):
    plain = network()
    train(plain, rule(plain.parameters()), range(steps))
    full = states.StateDictOptions(full_state_dict=True)
    assert_close(states.get_model_state_dict(model, options=full), plain.state_dict(), **EXACT)


def sharded(rule):
    model = fsdp.fully_shard(network(), mesh=DeviceMesh(DEVICE, range(RANKS)))
    return model, rule(model.parameters())


def checkpoint(model, opt):
    return dict(zip(("model", "opt"), states.get_state_dict(model, opt), strict=True))


def check_wrappers_of_plain_tensors():
    fsdp1 = partial(fsdp.FullyShardedDataParallel, device_id=torch.device("cpu"))
    for model in (fsdp1(network()), fsdp1(network(), use_orig_params=True)):
        for rule in (ot.Adafactor, ot.CautiousAdamW, ot.from_rule(muon)):
            with pytest.raises(ValueError, match="needs whole tensors"):
                train(model, rule(model.parameters()), [0])
        train(model, RULES[2](model.parameters()), range(5))
        assert_trained(model, RULES[2], 5)
    model = fsdp1(network())
    train(model, ot.from_rule(adamw)(model.parameters()), range(5))
    assert_trained(model, ot.AdamW, 5)
    model = network()
    train(model, ZeroRedundancyOptimizer(model.parameters(), ot.Prodigy, **PRODIGY), range(5))
    assert_trained(model, RULES[2], 5)


def placements():
    check_placements(DeviceMesh(DEVICE, range(RANKS)), [0], [1], [2], [None])


def two_ranks():
    check_wrappers_of_plain_tensors()
    for k, rule in enumerate(RULES):
        model, opt = sharded(rule)
        train(model, opt, range(3))
        dcp.save(checkpoint(model, opt), checkpoint_id=FOLDER / str(k))


def three_ranks_resume():
    placements()
    for k, rule in enumerate(RULES):
        model, opt = sharded(rule)
        state = checkpoint(model, opt)
        dcp.load(state, checkpoint_id=FOLDER / str(k))
        states.set_state_dict(
            model, opt, model_state_dict=state["model"], optim_state_dict=state["opt"]
        )
        train(model, opt, range(3, 5))
        assert_trained(model, rule, 5)


def two_axes():
    check_placements(DeviceMesh(DEVICE, [[0, 1], [2, 3]]), [0, 1], [0, 0], [None, 1], [2, 1])


if __name__ == "__main__":
    if DEVICE == "cuda":
        torch.zeros(1, device="cuda:0")  # All ranks share this GPU.
    store = f"file://{FOLDER}/{sys.argv[1]}.store"
    dist.init_process_group("gloo", store, rank=RANK, world_size=RANKS)
    globals()[sys.argv[1]]()
    end_rank()
