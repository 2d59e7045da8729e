"""AdamW8bit beside bitsandbytes' own, and beside float32 AdamW."""

import inspect

import bitsandbytes
import pytest
import torch
from torch.testing import assert_close

import optimcore.torch as ot
from torch_models import through_a_file

SHAPES = [(65, 70), (4096,), (4095,), ()]


def start(device, dtype=torch.float32):
    return [torch.nn.Parameter(torch.zeros(shape, device=device, dtype=dtype)) for shape in SHAPES]


def train(params, opt, steps):
    for step in steps:
        source = torch.Generator().manual_seed(step)
        for param in params:
            param.grad = (0.3 + torch.randn(param.shape, generator=source)).to(param)
        opt.step()


def test_it_takes_all_of_their_arguments_in_their_order():
    ours, theirs = (inspect.signature(m.AdamW8bit).parameters for m in (ot, bitsandbytes.optim))
    assert [(a.name, a.default) for a in theirs.values()] == [
        (a.name, a.default) for a in list(ours.values())[: len(theirs)]
    ]


@pytest.mark.parametrize(
    "option",
    [
        {"optim_bits": 8},
        {"is_paged": True},
        {"percentile_clipping": 5},
        {"block_wise": False},
        {"args": {}},
        {"min_8bit_size": "all"},
    ],
    ids=str,
)
def test_arguments_with_no_meaning_here_are_refused(option):
    with pytest.raises((ValueError, TypeError), match=f"{next(iter(option))} must be"):
        ot.AdamW8bit(start("cpu"), **option)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_it_is_adamw_with_int8_state_for_the_large_tensors(device, dtype):
    ours, expected = start(device, dtype), start(device, dtype)
    opt = ot.AdamW8bit(ours, max_grad_norm=1)
    train(ours, opt, range(2))
    saved, opt = through_a_file(opt.state_dict()), ot.AdamW8bit(ours)
    opt.load_state_dict(saved)
    train(ours, opt, range(2, 5))
    groups = [{"params": expected[:2], "state_dtype": "int8"}, {"params": expected[2:]}]
    peer = ot.AdamW(groups, weight_update="stochastic", max_grad_norm=1)
    train(expected, peer, range(5))
    assert_close(
        (ours, opt.state_dict()["state"]), (expected, peer.state_dict()["state"]), rtol=0, atol=0
    )
    assert opt._stepper.engine.statistics()["plans"] == 1


@pytest.mark.parametrize("source", [bitsandbytes.optim.AdamW8bit, torch.optim.AdamW, ot.AdamW])
def test_it_resumes_their_run(device, source):
    ours, theirs = start(device), start(device)
    peer = source(theirs, lr=0.01, betas=(0.8, 0.99))
    train(theirs, peer, range(10))
    opt = ot.AdamW8bit(ours)
    opt.load_state_dict(through_a_file(peer.state_dict()))
    assert ["exp_avg_int8" in opt.state[p] for p in ours] == [True, True, False, False]
    for params, optimizer in ((ours, opt), (theirs, peer)):
        torch._foreach_zero_([p.data for p in params])
        train(params, optimizer, [10])
    # Each moment was rounded once more, by at most a sixteenth.
    assert_close(ours[:2], theirs[:2], rtol=0.1, atol=1e-3)
    assert_close(ours[2:], theirs[2:])


def test_a_damaged_checkpoint_of_theirs_is_refused():
    params = start("cpu")
    peer, opt = bitsandbytes.optim.AdamW8bit(params), ot.AdamW8bit(params)
    train(params, peer, [0])
    peer.state[params[1]]["absmax2"] = torch.ones(3)
    with pytest.raises(ValueError, match="absmax2"):
        opt.load_state_dict(peer.state_dict())
    lion = bitsandbytes.optim.Lion8bit(params)
    train(params, lion, [0])
    with pytest.raises(ValueError, match="exp_avg_sq is missing"):
        opt.load_state_dict(lion.state_dict())
    assert not opt.state


def test_rarely_seen_rows_move_as_in_float32(device):
    """Row `i` has a gradient once in `2**i` steps."""
    tables = [torch.zeros(10, 512, device=device) for _ in range(2)]
    opts = [ot.AdamW8bit(tables[:1]), torch.optim.AdamW(tables[1:])]
    source, periods = torch.Generator().manual_seed(0), 2 ** torch.arange(10)
    for step in range(1500):
        grad = (1 + torch.randn(10, 512, generator=source)) * (step % periods == 0)[:, None]
        for table, opt in zip(tables, opts, strict=True):
            table.grad = grad.to(device)
            opt.step()
    assert_close(*(table.mean(1) for table in tables), rtol=0.05, atol=0)


def test_refusals_name_the_cure():
    params = start("cpu")
    with pytest.raises(ValueError, match="offload='state'"):
        ot.AdamW8bit(params, is_paged=True)
    theirs = bitsandbytes.optim.AdamW8bit(params)
    train(params, theirs, [0])
    with pytest.raises(ValueError, match="into AdamW8bit"):
        ot.AdamW(params).load_state_dict(theirs.state_dict())
