"""Rules at the edges of their number formats."""

import numpy as np
import pytest
import torch

import optimcore as oc
import optimcore.torch as ot
from libraries import F32, assert_close, host, wide

pytestmark = pytest.mark.every_isa


def test_centred_rmsprop_with_bfloat16_state_moves_like_float32(backend):
    params = [backend.array([0] * 512) for _ in range(2)]
    groups = [params[0], oc.Group(params[1], state_dtype="bfloat16")]
    opt, rng = oc.RMSprop(groups, lr=1e-3, centered=True), np.random.default_rng(0)
    for _ in range(1000):
        before = wide(params[1])
        opt.step([backend.array(rng.normal(1, 0.3, 512).astype(F32))] * 2)
        assert np.abs(wide(params[1]) - before).max() < 0.02
    assert_close(params[1], wide(params[0]))


@pytest.mark.parametrize("state_dtype", [None, "bfloat16"])
@pytest.mark.parametrize("eps", [1e-20, 1e-30, 0])
@pytest.mark.parametrize("rule", ["Adam", "RMSprop", "Adagrad"])
def test_a_square_that_is_subnormal_counts_beside_a_tiny_eps(backend, rule, eps, state_dtype):
    gradient = {"Adam": 3e-18, "RMSprop": 1e-18, "Adagrad": 1e-19}[rule]
    p, expected = backend.array([0] * 40), torch.zeros(40, dtype=torch.float64)
    opt = getattr(oc, rule)(p, lr=1e-3, eps=eps, state_dtype=state_dtype)
    opt.step(backend.array([gradient] * 40))
    expected.grad = torch.full_like(expected, gradient)
    getattr(torch.optim, rule)([expected], lr=1e-3, eps=eps).step()
    assert_close(p, expected.numpy(), 1e-4)


@pytest.mark.parametrize(("total", "moved"), [(2500, 2501**-0.5), (0, 10**-0.5)])
def test_adagrad_at_step_0_keeps_a_loaded_sum_and_takes_zero_for_the_start(device, total, moved):
    p, q = (torch.zeros(1, device=device) for _ in range(2))
    plain = oc.Adagrad(p, lr=1, initial_accumulator_value=9)
    plain.load_state_dict(plain.state_dict() | {"params.sum": np.full(1, total, F32)})
    plain.step(torch.ones_like(p))
    opt, peer = ot.Adagrad([q]), torch.optim.Adagrad([q], lr=1, initial_accumulator_value=9)
    peer.state[q]["sum"].fill_(total)
    opt.load_state_dict(peer.state_dict())
    q.grad = torch.ones_like(q)
    opt.step()
    assert_close(np.concatenate([host(p), host(q)]), [-moved] * 2)
