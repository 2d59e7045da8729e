"""What each rank runs for test_distributed.py's tests of stepping in backward and offloading."""

import contextlib
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed import fsdp
from torch.distributed.checkpoint import state_dict as states
from torch.testing import assert_close

import optimcore.torch as ot
from language_model import EXACT
from shards import end_rank, start_rank, whole

DEVICE, FOLDER, RANK, RANKS = sys.argv[2], Path(sys.argv[3]), int(sys.argv[4]), int(sys.argv[5])
INT8 = {"dtype": torch.bfloat16, "weight_update": "stochastic", "state_dtype": "int8"}


def network(dtype=torch.float64):
    torch.manual_seed(0)
    width = 600 if DEVICE == "cuda" else 11
    layers = nn.Linear(9, width), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 1)
    return nn.Sequential(*layers).to(DEVICE, dtype)


def start(rule=ot.AdamW, dtype=torch.float64, sharded=True, **options):
    model = network(dtype)
    for module in (model[1], model[3], model) if sharded else ():
        fsdp.fully_shard(module, mesh=MESH)
    return model, rule(model.parameters(), lr=0.01, **options)


def train(model, opt, steps, in_backward=False, clip=None):
    def backward(seed):
        torch.manual_seed(seed)
        model(torch.randn(16, 9).to(DEVICE, model[0].weight.dtype)).square().mean().backward()

    with opt.step_in_backward(clip) if in_backward else contextlib.nullcontext():
        for step in steps:
            with opt.accumulating():
                backward(100 + step)
            backward(step)
            if in_backward:
                assert all("has taken" in repr(param.grad) for param in model.parameters())
            opt.step()
            model.zero_grad()
    return [whole(param) for param in model.parameters()], opt.last_step.grad_norm


def check_bits():
    for rule in (ot.AdamW, ot.LAMB, ot.Adafactor, ot.Muon, ot.AdamWScheduleFree):
        storage = INT8 | {"state_dtype": None} if rule is ot.Adafactor else INT8
        expected = train(*start(rule, **storage), range(3))
        for offload in (None, "state", "all"):
            found = train(*start(rule, offload=offload, **storage), range(3), in_backward=True)
            assert_close(found, expected, **EXACT)
    clipped = {"max_grad_norm": 0.01, **INT8}
    expected = train(*start(**clipped), range(3))
    assert_close(train(*start(offload="all", **clipped), range(3)), expected, **EXACT)


def check_clipping():
    for clip in ("per_tensor", "running"):
        # All ranks have the same batch. FSDP has its own order, which only the estimate notices.
        found = train(*start(ot.SGD, max_grad_norm=0.01), range(4), True, clip)
        tolerance = 1e-12 if clip == "per_tensor" else 1e-4
        assert_close(found[0], WHOLE[clip][0], rtol=0, atol=tolerance)
        assert_close(found[1], WHOLE[clip][1], rtol=100 * tolerance, atol=0)


def check_resume():
    def checkpoint(model, opt):
        return dict(zip(("model", "opt"), states.get_state_dict(model, opt), strict=True))

    options = {"max_grad_norm": 0.01, "offload": "state", **INT8}
    expected = train(*start(**options), range(4), True, "running")
    first, resumed = start(**options), start(**options)
    train(*first, range(2), True, "running")
    dcp.save(checkpoint(*first), checkpoint_id=FOLDER / "saved")
    with resumed[1].step_in_backward("running"):
        state = checkpoint(*resumed)
        dcp.load(state, checkpoint_id=FOLDER / "saved")
        states.set_state_dict(
            *resumed, model_state_dict=state["model"], optim_state_dict=state["opt"]
        )
    assert_close(train(*resumed, range(2, 4), True, "running"), expected, **EXACT)
    full = states.StateDictOptions(full_state_dict=True, cpu_offload=True)
    gathered = states.get_optimizer_state_dict(*resumed, options=full)
    assert (
        RANK > 0 or gathered["state"]["1.weight"]["exp_avg_int8"].shape == first[0][1].weight.shape
    )


def check_refusal_of_ddp():
    model = nn.parallel.DistributedDataParallel(network())
    with pytest.raises(RuntimeError, match="use fully_shard"):
        ot.AdamW(model.parameters()).step_in_backward()
    _offloading = ot.AdamW(model.parameters(), offload="all")
    with pytest.raises(RuntimeError, match="use fully_shard"):
        model(torch.ones(1, 9, device=DEVICE).double()).sum().backward()


def all_cases():
    check_bits()
    check_clipping()
    check_resume()
    if RANKS > 1:
        check_refusal_of_ddp()


if __name__ == "__main__":
    WHOLE = {
        clip: train(*start(ot.SGD, sharded=False, max_grad_norm=0.01), range(4), True, clip)
        for clip in ("per_tensor", "running")
    }
    MESH = start_rank(DEVICE, FOLDER / f"{sys.argv[1]}.store", RANK, RANKS)
    globals()[sys.argv[1]]()
    end_rank()
