"""What each of two ranks runs for test_sharded.py: DDP, ZeRO, FSDP1 and FSDP2."""

import copy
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
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.testing import assert_close

import optimcore.torch as ot
from processes import ROOT, code_in
from shards import end_rank

FOLDER, RANK = Path(sys.argv[1]), int(sys.argv[2])
FSDP1 = partial(fsdp.FullyShardedDataParallel, device_id=torch.device("cpu"))
WRAPPERS = {
    "ddp": nn.parallel.DistributedDataParallel,
    "zero": nn.parallel.DistributedDataParallel,
    "fsdp1": FSDP1,
    "fsdp1, original": partial(FSDP1, use_orig_params=True),
    "fsdp1, unsharded": partial(FSDP1, sharding_strategy=fsdp.ShardingStrategy.NO_SHARD),
    "fsdp2": fsdp.fully_shard,
}
FULL = states.StateDictOptions(full_state_dict=True)


class Pair(nn.Module):
    """Two weights, whose gradient is the input."""

    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Parameter(torch.zeros(1)), nn.Parameter(torch.zeros(1))

    def forward(self, gradient):
        return (self.a * gradient[0] + self.b * gradient[1]).sum()


def network(dtype=torch.float32):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(9, 11), nn.Tanh(), nn.Linear(11, 2)).to(dtype)


def start(name, model, rule, **options):
    model = WRAPPERS[name](model)
    make = partial(ZeroRedundancyOptimizer, optimizer_class=rule) if name == "zero" else rule
    return model, make(model.parameters(), **options)


def weights(model):
    return states.get_model_state_dict(model, options=FULL)


def flat(model):
    return torch.cat(list(weights(model).values())).tolist()


def train(model, opt, steps, clip=None, share=slice(RANK, None, 2)):
    for step in steps:
        x = torch.randn(4, 9, generator=torch.Generator().manual_seed(step))
        opt.zero_grad()
        model(x[share].to(next(model.parameters()).dtype)).square().mean().backward()
        if clip:
            clip(model.parameters(), 0.1)
        opt.step()


def check_one_clip_and_one_skip(name, **group):
    model, opt = start(name, Pair(), ot.SGD, lr=1, max_grad_norm=1, skip_nonfinite=True, **group)
    for gradient, expected in (((torch.nan, 4), [0, 0]), ((3, 4), [-0.6, -0.8])):
        opt.zero_grad()
        model(torch.tensor(gradient)).backward()
        opt.step()
        assert flat(model) == pytest.approx(expected), name


def check_training_and_resuming(name):
    stock = network()
    peer = torch.optim.AdamW(stock.parameters(), lr=0.01, eps=0.01)
    train(stock, peer, range(4), nn.utils.clip_grad_norm_, slice(None))
    for limit, clip in ((0.1, None), (None, ot.clip_grad_norm_)):
        make = partial(start, name, rule=ot.AdamW, lr=0.01, eps=0.01, max_grad_norm=limit)
        model, opt = make(network())
        train(model, opt, range(2), clip)
        resumed, other = make(network())
        if name == "zero":
            for rank in range(2):
                opt.consolidate_state_dict(rank)
                if rank == RANK:
                    other.load_state_dict(copy.deepcopy(opt.state_dict()))
            resumed.load_state_dict(model.state_dict())
        else:
            resume(resumed, other, states.get_state_dict(model, opt, options=FULL), FULL)
        train(resumed, other, range(2, 4), clip)
        assert_close(weights(resumed), stock.state_dict(), msg=lambda text: f"{name}: {text}")


def resume(model, opt, saved, options=None):
    states.set_state_dict(
        model, opt, model_state_dict=saved[0], optim_state_dict=saved[1], options=options
    )


def through_dcp(source, target, name):
    """It loads by the recipe in the docs."""
    saved = dict(zip(("model", "optimizer"), states.get_state_dict(*source), strict=True))
    dcp.save(saved, checkpoint_id=FOLDER / name)
    exec(code_in(ROOT / "docs/distributed.md"), recipes := {})
    recipes["resume"](*target, FOLDER / name)


def check_pipeline_stages():
    """The second rank has no gradient in the first step."""
    p = torch.zeros(1)
    opt = ot.SGD([p], lr=1, max_grad_norm=1, shard_group=dist.group.WORLD)
    assert "shard_group" not in opt.state_dict()["param_groups"][0]
    for gradients, found, norm in (((2, None), 0, 2), ((3, 4), 0, 5), ((3, 4), RANK, 5)):
        p.grad = gradients[RANK] and torch.full((1,), 2.0 * gradients[RANK])
        opt.grad_scale, opt.found_inf = torch.tensor([2.0, found])
        opt.step()
        assert opt.last_step.grad_norm == norm
    assert opt.last_step.skipped
    assert p.item() == pytest.approx([-1.6, -0.8][RANK])
    for order, norm in (("inf", 8), (1, 14), (2, 10)):
        assert ot.clip_grad_norm_(p, 5 if order == 2 else 99, order, shard_group="world") == norm
    assert p.grad == [3, 4][RANK]


def check_fsdp1_scaler_and_refusals():
    model, opt = start("fsdp1", Pair(), ot.SGD, lr=1)
    scaler = ShardedGradScaler("cpu")
    for gradient in ((torch.inf, 4), (3, 4)):
        opt.zero_grad()
        scaler.scale(model(torch.tensor(gradient))).backward()
        scaler.step(opt)
        scaler.update()
    assert (flat(model), scaler.get_scale()) == ([-3, -4], 2**15)
    with pytest.raises(ValueError, match="needs whole tensors"):
        ot.LAMB(model.parameters(), shard_group="world").step()
    with pytest.raises(ValueError, match="pass shard_group"):
        ot.SGD([*model.parameters(), torch.zeros(1)], max_grad_norm=1).step()
    assert flat(model) == [-3, -4]


def check_full_state_dicts():
    for options in ({}, {"state_dtype": "int8", "weight_update": "stochastic"}):
        runs = [start("fsdp2", network(torch.bfloat16), ot.AdamW, **options) for _ in range(2)]
        train(*runs[0], range(2))
        resume(*runs[1], states.get_state_dict(*runs[0], options=FULL), FULL)
        for run in runs:
            train(*run, range(2, 4))
        assert_close(
            *(states.get_state_dict(*run, options=FULL)[1]["state"] for run in runs), rtol=0, atol=0
        )


def check_distributed_checkpoints():
    for dtype, tolerance in ((torch.float32, 1e-6), (torch.bfloat16, 4e-3)):
        runs = [start("fsdp2", network(dtype), m.AdamW, lr=0.01) for m in (torch.optim, ot)]
        train(*runs[0], range(3))
        through_dcp(*runs, str(dtype))
        moments = [[state["exp_avg"].float() for state in opt.state.values()] for _, opt in runs]
        assert_close(*([m.to_local() for m in some] for some in moments), rtol=0, atol=0)
        for run in runs:
            train(*run, [3])
        assert_close(*(weights(model) for model, _ in runs), rtol=0, atol=tolerance)

    runs = [start("fsdp2", network(), ot.SGD, momentum=0.9, ema_decay=0.5) for _ in range(2)]
    train(*runs[0], range(3))
    assert runs[1][1].ema
    through_dcp(*runs, "average")
    for run in runs:
        train(*run, [3])
    assert_close(*(weights(model) for model, _ in runs), rtol=0, atol=0)


if __name__ == "__main__":
    dist.init_process_group("gloo", f"file://{FOLDER}/store", rank=RANK, world_size=2)
    WRAPPERS["fsdp2"] = partial(fsdp.fully_shard, mesh=dist.init_device_mesh("cpu", (2,)))
    for wrapper in WRAPPERS:
        check_one_clip_and_one_skip(wrapper)
        check_training_and_resuming(wrapper)
    for wrapper in ("zero", "fsdp1"):
        check_one_clip_and_one_skip(wrapper, shard_group="world")
    check_pipeline_stages()
    check_fsdp1_scaler_and_refusals()
    check_full_state_dicts()
    check_distributed_checkpoints()
    end_rank()
