"""optimcore.torch's clipping, beside torch's own."""

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import optimcore as oc
import optimcore.torch as ot
from torch_models import backward, network, same


def test_clipping(device):
    ours, theirs = network(device), network(device)

    def compare(clip_ours, clip_theirs):
        backward(ours, 0), backward(theirs, 0)
        assert_close(clip_ours(ours.parameters()), clip_theirs(theirs.parameters()))
        assert_close(*([p.grad for p in m.parameters()] for m in (ours, theirs)), rtol=1e-5, atol=0)

    for order in (2, 1, "inf", 2.5):
        compare(
            lambda p, o=order: ot.clip_grad_norm_(p, 0.1, o),
            lambda p, o=order: nn.utils.clip_grad_norm_(p, 0.1, o),
        )
    compare(lambda p: ot.clip_grad_value_(p, 0.1), lambda p: nn.utils.clip_grad_value_(p, 0.1))
    params = list(theirs.parameters())
    compare(
        ot.adaptive_clip_grad_,
        lambda _: oc.adaptive_grad_clip_([p.grad for p in params], params, 0.01, axis="rest"),
    )
    assert ot.clip_grad_norm_([], 1) == 0
    ours[0].bias.grad[0] = torch.nan
    with pytest.raises(RuntimeError, match="non-finite"):
        ot.clip_grad_norm_(ours.parameters(), 1, error_if_nonfinite=True)


@pytest.mark.parametrize("clip", [ot.clip_grad_norm_, ot.clip_grad_value_, ot.adaptive_clip_grad_])
def test_a_used_up_generator_is_refused(clip):
    params = network().parameters()
    list(params)
    with pytest.raises(ValueError, match="empty generator"):
        clip(params, 1.0)


def test_two_optimizers_share_one_clip_and_one_skip(device):
    ours, theirs = network(device), network(device)
    options = {"lr": 0.1, "max_grad_norm": 0.5, "skip_nonfinite": True}
    opts = [ot.SGD(ours[i].parameters(), **options) for i in (0, 2)]
    for step in range(3):
        backward(ours, step), backward(theirs, step)
        if step == 1:
            ours[0].bias.grad[0] = torch.nan
        else:
            nn.utils.clip_grad_norm_(theirs.parameters(), 0.5)
            torch.optim.SGD(theirs.parameters(), lr=0.1).step()
        norm = oc.global_norm([p.grad for p in ours.parameters()])
        for opt in opts:
            opt.step(grad_norm=norm)
            assert opt.last_step.skipped == (step == 1)
    same(ours, theirs, rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_make_fx_is_refused_but_other_modes_are_not(pre_dispatch):
    with pytest.raises(ValueError, match="make_fx"):
        make_fx(lambda x: oc.clip_by_global_norm(x, 1.0), pre_dispatch=pre_dispatch)(torch.ones(4))
    with FlopCounterMode(display=False):
        assert oc.clip_by_global_norm(torch.ones(4), 1.0).tolist() == [0.5] * 4
