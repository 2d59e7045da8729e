"""The paths that other GPUs and WSL2 take, through OPTIMCORE_TEST_LIMITS."""

import pytest

from libraries import needs_gpu
from processes import python

pytestmark = needs_gpu

OFFLOAD = """if True:
    import torch, optimcore as oc, optimcore.torch as ot
    torch.manual_seed(0)
    start, grad = torch.randn(2, 3000, 1001, device="cuda")
    results = []
    for offload in (None, "state", "all"):
        p, q = start.clone().requires_grad_(), start.clone()
        opt = ot.AdamW([p], max_grad_norm=1.0, offload=offload)
        plain = oc.LAMB(q, offload=offload and "state")
        for _ in range(2):
            (p * grad).sum().backward()
            opt.step(), opt.zero_grad(), plain.step(grad)
        assert opt.state[p]["exp_avg"].is_pinned() == bool(offload)
        results.append((p, q, opt.state[p]["exp_avg"].cuda()))
    torch.testing.assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)
"""


@pytest.mark.parametrize("limits", ["", "sm_75,wsl2"], ids=["registered", "allocated"])
def test_both_ways_of_pinning_give_the_bits_of_state_on_the_gpu(limits):
    result = python("-c", OFFLOAD, OPTIMCORE_TEST_LIMITS=limits)
    assert result.returncode == 0, result.stderr


def test_unknown_limits_are_refused():
    code = "import torch, optimcore; optimcore.global_norm(torch.ones(2, device='cuda'))"
    result = python("-c", code, OPTIMCORE_TEST_LIMITS="sm_60")
    assert "takes sm_75, sm_86 and wsl2, got 'sm_60'" in result.stderr
