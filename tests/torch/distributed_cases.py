"""What each rank runs for test_distributed.py: sharded runs beside an unsharded float64 one."""

import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.testing import assert_close

import optimcore as oc
import optimcore.torch as ot
from shards import end_rank, start_rank

DEVICE, FOLDER, RANK, RANKS = sys.argv[2], Path(sys.argv[3]), int(sys.argv[4]), int(sys.argv[5])
OPTIONS = {"lr": 0.05, "max_grad_norm": 0.5, "skip_nonfinite": True, "ema_decay": 0.5}


def network(dtype=torch.float64):
    """The last layer has one row, so a second rank's shard of it is empty."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(9, 11), nn.Tanh(), nn.Linear(11, 1)).to(DEVICE, dtype)


def sharded(dtype=torch.float64):
    return fully_shard(network(dtype), mesh=MESH)


def train(model, opt, steps, split=True):
    for step in steps:
        x = torch.randn(4, 9, generator=torch.Generator().manual_seed(step))
        x = x.to(DEVICE, next(model.parameters()).dtype)
        opt.zero_grad()
        model(x.chunk(RANKS)[RANK] if split else x).square().mean().backward()
        opt.step()


def whole(tensors):
    return [t.full_tensor() if isinstance(t, DTensor) else t for t in tensors]


def check_against_one_rank(model, opt, rule, steps):
    plain = network()
    alone = rule(plain.parameters(), **OPTIONS)
    train(plain, alone, range(steps), split=False)
    assert_close(whole(model.parameters()), list(plain.parameters()), rtol=1e-9, atol=1e-12)
    assert_close(whole(opt.ema), alone.ema, rtol=1e-9, atol=1e-12)
    assert_close(opt.last_step.grad_norm, alone.last_step.grad_norm)


def save(model, opt, name):
    dcp.save(
        dict(zip(("model", "opt"), get_state_dict(model, opt), strict=True)),
        checkpoint_id=FOLDER / name,
    )


def load(model, opt, name):
    state = dict(zip(("model", "opt"), get_state_dict(model, opt), strict=True))
    dcp.load(state, checkpoint_id=FOLDER / name)
    set_state_dict(model, opt, model_state_dict=state["model"], optim_state_dict=state["opt"])


def int8_run():
    model = sharded(torch.bfloat16)
    return model, ot.AdamW(model.parameters(), state_dtype="int8", weight_update="stochastic")


def with_grad(values, placement):
    values = torch.tensor(values, device=DEVICE)
    param = nn.Parameter(distribute_tensor(torch.ones_like(values), MESH, [placement]))
    param.grad = distribute_tensor(values, MESH, [placement])
    return param


def check_norms_and_skips():
    params = [with_grad([3.0, 4.0], Shard(0)), with_grad([12.0], Replicate())]
    params[1].grad = DTensor.from_local(
        torch.tensor([12.0 / RANKS], device=DEVICE), MESH, [Partial()]
    )
    opt = ot.SGD(params, lr=1, max_grad_norm=6.5, skip_nonfinite=True)
    opt.step()
    assert opt.last_step.grad_norm == 13
    assert [ot.clip_grad_norm_(params, 99, order) for order in (2, 1, "inf")] == [13, 19, 12]
    ot.clip_grad_value_(params, 4)
    ot.adaptive_clip_grad_(params[0], 5**-0.5)
    assert_close(
        torch.cat(whole(p.grad for p in params)).tolist(), [0.3, 0.4, 4.0], rtol=1e-6, atol=0
    )
    if RANK == 0:
        params[0].grad.to_local()[0] = torch.nan
    opt.step()
    assert opt.last_step.skipped
    assert ot.clip_grad_norm_(params, 1, "inf").isnan()
    assert torch.cat(whole(params)).tolist() == [-0.5, -1, -5]


def check_rounding_noise():
    """Shards of equal values round as the whole tensor does, and not alike."""
    options = {"lr": 1e-3, "weight_update": "stochastic", "state_dtype": "bfloat16"}
    for placement in (Shard(0), Shard(1), Replicate()):
        plain = torch.ones(7, 48, dtype=torch.bfloat16, device=DEVICE)
        plain.grad = torch.ones_like(plain)
        params = [distribute_tensor(plain.clone(), MESH, [placement]) for _ in range(2)]
        params[0].grad = distribute_tensor(plain.grad, MESH, [placement])
        opts = [ot.Adam([plain], **options), ot.Adam(params[:1], **options)]
        direct = oc.Adam(params[1], **options)
        for _ in range(5):
            opts[0].step(), opts[1].step(), direct.step(params[0].grad)
        assert len(plain.unique()) > 1
        assert_close(whole(params), [plain] * 2, rtol=0, atol=0)
        assert opts[1]._stepper.engine.statistics()["plans"] == 1


def check_conversion():
    """From sharded and from whole state, through int8 and back."""
    plain = network(torch.float32)
    alone = ot.AdamW(plain.parameters(), state_dtype="int8")
    train(plain, alone, range(2), split=False)
    model = sharded(torch.float32)
    saved, decoded = alone.state_dict(), ot.AdamW(plain.parameters())
    decoded.load_state_dict(saved, convert=True)
    expected = [state["exp_avg_sq"] for state in decoded.state.values()]
    for state_dtype in ("int8", "bfloat16", "int8", None):
        opt = ot.AdamW(model.parameters(), state_dtype=state_dtype)
        opt.load_state_dict(saved, convert=True)
        saved = opt.state_dict()
    assert_close(whole(state["exp_avg_sq"] for state in opt.state.values()), expected)


def check_grad_scaler():
    param = with_grad([2.0, 2.0], Shard(0))
    opt = ot.SGD([param], lr=1)
    for found in (0.0, float(RANK == 0), 0.0):
        opt.grad_scale, opt.found_inf = torch.tensor([2, found], device=DEVICE)
        opt.step()
    assert param.full_tensor().tolist() == [-1, -1]


def first_launch():
    check_norms_and_skips()
    check_rounding_noise()
    check_conversion()
    check_grad_scaler()
    for rule in (ot.AdamW, ot.LARS, ot.LAMB):
        for model in (nn.parallel.DistributedDataParallel(network()), sharded()):
            opt = rule(model.parameters(), **OPTIONS)
            train(model, opt, range(3))
            check_against_one_rank(model, opt, rule, 3)
    save(model, opt, "lamb")

    runs = [int8_run(), int8_run()]
    train(*runs[0], range(2))
    save(*runs[0], "int8")
    load(*runs[1], "int8")
    for run in runs:
        train(*run, range(2, 4))
    assert_close(*(whole(model.parameters()) for model, _ in runs), rtol=0, atol=0)


def resume_on_other_ranks():
    model = sharded()
    opt = ot.LAMB(model.parameters(), ema_decay=0.9)
    load(model, opt, "lamb")
    train(model, opt, range(3, 5))
    check_against_one_rank(model, opt, ot.LAMB, 5)
    with pytest.raises(dcp.CheckpointException, match="scales"):
        load(*int8_run(), "int8")


if __name__ == "__main__":
    MESH = start_rank(DEVICE, FOLDER / f"{sys.argv[1]}.store", RANK, RANKS)
    globals()[sys.argv[1]]()
    end_rank()
