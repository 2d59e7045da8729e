"""What each rank runs for test_distributed.py's Muon tests: shards beside one whole tensor."""

import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed import fsdp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing import assert_close

import optimcore as oc
import optimcore.torch as ot
from shards import end_rank, spread, whole

DEVICE, FOLDER, RANK, RANKS = sys.argv[2], Path(sys.argv[3]), int(sys.argv[4]), int(sys.argv[5])
OPTIONS = {"lr": 0.05, "max_grad_norm": 0.5, "skip_nonfinite": True, "normuon_beta": 0.8}
EXACT = {"rtol": 1e-9, "atol": 1e-11}
#: Uneven and empty shards, and cuts through and between the matrices of a tensor.
GROUPS = [
    ([(7, 20), (20, 7), (1, 5), (5, 1), (11, 11), (8, 3, 2, 2), (5,)], {}),
    ([(10, 9)], {"split": (2, 3, 5), "cautious_decay": True}),
    ([(4, 5, 7)], {"batch_axes": 1, "adjust_lr_fn": "match_rms_adamw"}),
    ([(9, 10), (14, 4)], {"split": 2, "transposed": True}),
]


def run(mesh=None, dims=(), dtype=torch.float64, **options):
    """The weights and their state after three steps and a skipped one."""

    def draw(shape):
        return spread(torch.randn(shape).to(DEVICE, dtype), mesh, dims)

    torch.manual_seed(0)
    groups = [{"params": list(map(draw, shapes)), **own} for shapes, own in GROUPS]
    opt = ot.Muon(groups, **OPTIONS, **options)
    params = [param for group in groups for param in group["params"]]
    for step in range(4):
        for param in params:
            param.grad = draw(param.shape)
        if step == 1:
            params[0].grad *= torch.nan
        opt.step()
        assert opt.last_step.skipped == (step == 1)
    kept = [v for p in params for k, v in opt.state[p].items() if k.endswith(("buffer", "ema"))]
    assert all(isinstance(tensor, DTensor) == (mesh is not None) for tensor in kept)
    return list(map(whole, params)), list(map(whole, kept))


def check_placements(mesh, *choices):
    expected = run(ema_decay=0.5)
    for dims in choices:
        assert_close(run(mesh, dims, ema_decay=0.5), expected, **EXACT)
    assert_close(
        run(mesh, choices[0], torch.float32)[0], run(dtype=torch.float32)[0], rtol=0, atol=5e-3
    )
    # Shards round as the whole does, but for the few elements that other products push over.
    storage = {"dtype": torch.bfloat16, "weight_update": "stochastic", "state_dtype": "bfloat16"}
    found, expected = (
        torch.cat([p.flatten() for p in run(*where, **storage)[0]])
        for where in ((mesh, choices[0]), ())
    )
    assert (found != expected).float().mean() < 0.03


def check_that_ranks_share_the_work(mesh):
    library = oc._libraries.library_of(oc._libraries.Torch)
    multiply, matrices = library.multiply, []

    def counting(out, *others):
        matrices.append(len(torch.from_dlpack(out)))
        multiply(out, *others)

    params = [spread(torch.ones(6, 6), mesh, [0]) for _ in range(2 * RANKS)]
    for param in params:
        param.grad = param.clone()
    library.multiply = counting
    ot.Muon(params).step()
    del library.multiply
    assert set(matrices) == {2}
    with pytest.raises((TypeError, ValueError), match=r"optimcore\.torch"):
        oc.Muon(params).step([param.grad for param in params])


def network():
    torch.manual_seed(0)
    layers = nn.Linear(9, 12), nn.Tanh(), nn.Linear(12, 7), nn.Linear(7, 2)
    return nn.Sequential(*layers).double()


def train(model, steps, opt=None):
    opt = opt or ot.Muon(ot.muon_groups(model), **OPTIONS)
    for step in steps:
        torch.manual_seed(step)
        opt.zero_grad()
        model(torch.randn(16, 9).double()).square().mean().backward()
        opt.step()
    return opt


def assert_trained(model, steps):
    plain = network()
    train(plain, range(steps))
    assert_close([p.full_tensor() for p in model.parameters()], list(plain.parameters()), **EXACT)


def checkpoint(model, opt):
    return dict(zip(("model", "opt"), get_state_dict(model, opt), strict=True))


def check_flat_shards():
    for use_orig_params in (False, True):
        model = fsdp.FullyShardedDataParallel(
            network(), device_id=torch.device("cpu"), use_orig_params=use_orig_params
        )
        before = [param.detach().clone() for param in model.parameters()]
        with pytest.raises(ValueError, match="fully_shard"):
            train(model, [0])
        assert_close(list(model.parameters()), before, rtol=0, atol=0)


def placements():
    check_placements(DeviceMesh(DEVICE, range(RANKS)), [0], [1], [2], [None])


def two_ranks():
    placements()
    check_flat_shards()
    model = fsdp.fully_shard(network(), mesh=DeviceMesh(DEVICE, range(RANKS)))
    dcp.save(checkpoint(model, train(model, range(3))), checkpoint_id=FOLDER / "saved")
    assert_trained(model, 3)


def three_ranks_resume():
    placements()
    check_that_ranks_share_the_work(DeviceMesh(DEVICE, range(RANKS)))
    model = fsdp.fully_shard(network(), mesh=DeviceMesh(DEVICE, range(RANKS)))
    opt = train(model, [])
    state = checkpoint(model, opt)
    dcp.load(state, checkpoint_id=FOLDER / "saved")
    set_state_dict(model, opt, model_state_dict=state["model"], optim_state_dict=state["opt"])
    train(model, range(3, 5), opt)
    assert_trained(model, 5)


def two_axes():
    mesh = DeviceMesh(DEVICE, [[0, 1], [2, 3]], mesh_dim_names=("data", "tensor"))
    check_placements(mesh, [0, 1], [0, 0], [None, 0])
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    model = fsdp.fully_shard(parallelize_module(network(), mesh["tensor"], plan), mesh=mesh["data"])
    train(model, range(3))
    assert_trained(model, 3)


if __name__ == "__main__":
    if DEVICE == "cuda":
        torch.zeros(1, device="cuda:0")  # All ranks share this GPU.
    store = f"file://{FOLDER}/{sys.argv[1]}.store"
    dist.init_process_group("gloo", store, rank=RANK, world_size=RANKS)
    globals()[sys.argv[1]]()
    end_rank()
