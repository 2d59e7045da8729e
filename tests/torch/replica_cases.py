"""What each rank runs for test_distributed.py's tests of replicas and of gathered weights."""

import sys
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.checkpoint import state_dict as states
from torch.testing import assert_close

import optimcore.torch as ot
from shards import end_rank, start_rank, whole

DEVICE, FOLDER, RANK, RANKS = sys.argv[2], Path(sys.argv[3]), int(sys.argv[4]), int(sys.argv[5])


def network(dtype=torch.float32):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 80), nn.Tanh(), nn.Linear(80, 64)).to(DEVICE, dtype)


def train(model, opt, steps):
    for step in steps:
        torch.manual_seed(step * RANKS + RANK)
        model(
            torch.randn(4, 64).to(DEVICE, next(model.parameters()).dtype)
        ).square().sum().backward()
        opt.step()
        opt.zero_grad()


def check_replicas_that_list_their_parameters_in_different_orders():
    model = nn.parallel.DistributedDataParallel(network(torch.bfloat16))
    params = list(model.parameters())[:: -1 if RANK else 1]
    train(model, ot.AdamW8bit(params, weight_update="stochastic"), range(10))
    replicas = [None] * RANKS
    dist.all_gather_object(replicas, [param.detach().cpu() for param in model.parameters()])
    assert_close(replicas[-1], replicas[0], rtol=0, atol=0)


def check_that_a_gathered_root_follows_a_swap(wrap):
    def start(rule, **options):
        model = nn.Linear(2, 2, bias=False, device=DEVICE)
        nn.init.zeros_(model.weight)
        model = wrap(model)
        return model, rule(model.parameters(), lr=1, **options)

    def step():
        model(torch.ones(2, device=DEVICE)).sum().backward()
        opt.step()
        opt.zero_grad()

    @torch.no_grad()
    def weight():
        return model(torch.ones(2, device=DEVICE)).mean().item() / 2

    model, opt = start(ot.SGD, ema_decay=0.5)
    step()
    seen = [weight()]
    with opt.swap_ema():
        seen.append(weight())
    assert [*seen, weight()] == [-1, -0.5, -1]
    step()
    assert weight() == -2

    model, opt = start(ot.AdamWScheduleFree, betas=(0.5, 0.9))
    step(), step()
    seen = []
    for switch in (opt.train, opt.eval, opt.train):
        switch()
        seen.append(weight())
    assert_close(seen, [-1.75, -1.5, -1.75], rtol=1e-6, atol=0)


def check_that_a_running_clip_is_broadcast():
    def start():
        model = fsdp.fully_shard(network(), mesh=MESH)
        return model, ot.SGD(model.parameters(), momentum=0.9, max_grad_norm=0.01)

    expected, resumed = start(), start()
    gather = states.StateDictOptions(full_state_dict=True, cpu_offload=True)
    with expected[1].step_in_backward("running"):
        train(*expected, range(2))
        torch.save(states.get_state_dict(*expected, options=gather), file := FOLDER / f"full{RANK}")
        train(*expected, [2])
    weights, saved = torch.load(file)
    assert bool(saved) == (RANK == 0)
    broadcast = states.StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    states.set_model_state_dict(resumed[0], weights, options=broadcast)
    states.set_optimizer_state_dict(*resumed, saved, options=broadcast)
    with resumed[1].step_in_backward("running"):
        train(*resumed, [2])
    found, wanted = (list(map(whole, model.parameters())) for model, _ in (resumed, expected))
    assert_close(found, wanted, rtol=0, atol=0)


def all_cases():
    check_replicas_that_list_their_parameters_in_different_orders()
    check_that_a_gathered_root_follows_a_swap(partial(fsdp.fully_shard, mesh=MESH))
    fsdp1 = partial(fsdp.FullyShardedDataParallel, device_id=torch.empty(0, device=DEVICE).device)
    check_that_a_gathered_root_follows_a_swap(fsdp1)
    check_that_a_running_clip_is_broadcast()


if __name__ == "__main__":
    MESH = start_rank(DEVICE, FOLDER / f"{sys.argv[1]}.store", RANK, RANKS)
    globals()[sys.argv[1]]()
    end_rank()
