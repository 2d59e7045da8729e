"""`track_norms` in optimcore.torch, wherever the step is taken."""

import accelerate
import pytest
import torch
from torch.testing import assert_close

import optimcore.torch as ot
from language_model import make
from libraries import needs_gpu


def step_and_compare(model, opt, step):
    """With the norms that torch finds. One layer has no gradient in odd steps."""
    params = [param for group in opt.param_groups for param in group["params"]]
    before = [param.detach().double() for param in params]
    grads = {}
    hooks = [p.register_hook(lambda g, p=p: grads.update({p: g.double().norm()})) for p in params]
    model(step).backward()
    opt.step()
    model.zero_grad()
    for hook in hooks:
        hook.remove()
    expected = [
        [grads[p], (p - old).norm(), p.double().norm()] if p in grads else [0.0] * 3
        for p, old in zip(params, before, strict=True)
    ]
    found = torch.stack(opt.last_norms, 1)
    assert (found.device, found.dtype) == (params[0].device, torch.float32)
    assert_close(found.cpu(), torch.tensor(expected).float(), rtol=1e-3, atol=0)


@pytest.mark.parametrize("in_backward", [False, True])
@pytest.mark.parametrize("offload", [None, "state", "all"])
@pytest.mark.parametrize("rule", ["AdamW", "LAMB", "Muon", "Adafactor"])
def test_in_backward_and_offloaded(device, rule, offload, in_backward):
    shape = {"width": 520} if device == "cuda" else None  # Then state is staged, in pieces.
    model, opt = make(rule, device, shape=shape, lr=0.01, max_grad_norm=0.1, offload=offload)
    if in_backward:
        opt.step_in_backward("running")
    opt.track_norms = True
    for step in range(3):
        step_and_compare(model, opt, step)
    opt.track_norms = False
    model(0).backward()
    opt.step()
    assert opt.last_norms is None


def test_sparse_complex_and_scaled_gradients(device):
    table = torch.ones(4, 4, device=device)
    table.grad = torch.eye(4, device=device)[:, :1].mul(8).expand(4, 4).to_sparse(1)
    pair = torch.tensor([3 + 4j], device=device)
    pair.grad = 4 * pair
    opt = ot.SGD([table, pair], lr=0.5)
    opt.track_norms = True
    opt.grad_scale, opt.found_inf = torch.tensor([4.0, 0.0], device=device)
    opt.step()
    assert_close(
        torch.stack(opt.last_norms).cpu(), torch.tensor([[4, 5], [2, 2.5], [12**0.5, 2.5]])
    )


def test_through_accelerates_wrapper_and_not_in_a_checkpoint():
    model, opt = make()
    saved = opt.state_dict()["param_groups"]
    wrapper = accelerate.Accelerator(cpu=True).prepare_optimizer(opt)
    accelerate.state.AcceleratorState._reset_state(True)
    wrapper.track_norms = True
    step_and_compare(model, opt, 0)
    assert wrapper.last_norms is opt.last_norms
    assert opt.state_dict()["param_groups"] == saved


@needs_gpu
def test_on_two_devices_and_in_a_graph():
    params = [torch.tensor([3.0, 4.0], device=device) for device in ("cuda", "cpu")]
    for param in params:
        param.grad = param.clone()
    opt = ot.SGD(params, lr=0.5, max_grad_norm=99)
    opt.track_norms = True
    opt.step()
    assert torch.stack(opt.last_norms).tolist() == [[5, 5], [2.5, 2.5], [2.5, 2.5]]

    opt = ot.SGD(params[:1], lr=0.25)
    opt.track_norms = True
    opt.step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        opt.step()
    for weight in (0, 1.25):
        graph.replay()
        assert torch.cat(opt.last_norms).tolist() == [5, 1.25, weight]
