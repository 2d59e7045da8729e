"""accelerate's wrappers, beside torch's optimizers."""

import accelerate
import pytest
import torch

import optimcore.torch as ot
from torch_models import network, same


def accelerator(device, precision):
    accelerate.state.AcceleratorState._reset_state(True)
    made = accelerate.Accelerator(
        cpu=device == "cpu", mixed_precision=precision, gradient_accumulation_steps=2
    )
    if precision == "fp16":  # On a CPU accelerate would leave the scaler out.
        made.native_amp, made.scaler = True, torch.amp.GradScaler(device, init_scale=256)
    return made


@pytest.mark.parametrize("precision", ["no", "bf16", "fp16"])
def test_accumulating_clipping_overflowing_and_resuming(device, precision, tmp_path):
    models, skips = [], []
    for rule in (ot.AdamW, torch.optim.AdamW):
        for steps in (range(6), range(6, 10)):
            run, model = accelerator(device, precision), network(device, torch.float32)
            model, opt = run.prepare(model, rule(model.parameters(), eps=0.1))
            if steps.start:
                run.load_state(tmp_path)
            for step in steps:
                with run.accumulate(model):
                    loss = model(torch.full((2, 5), step / 8, device=device)).square().sum()
                    run.backward(loss * (1e36 if step == 2 and precision == "fp16" else 1))
                    if run.sync_gradients:
                        run.clip_grad_norm_(model.parameters(), 1.0)
                    opt.step()
                    opt.zero_grad()
                skips += [opt.step_was_skipped] * run.sync_gradients
            run.save_state(tmp_path)
        models.append(model)
    assert skips == [False, precision == "fp16", False, False, False] * 2
    same(*models, rtol=1e-4, atol=1e-5)


def test_our_attributes_and_methods_reach_through_the_wrapper(device):
    model = network(device, torch.float32)
    own = ot.SGD(model.parameters(), lr=1)
    accelerate.state.AcceleratorState._reset_state(True)
    run = accelerate.Accelerator(cpu=device == "cpu")
    model, opt = run.prepare(model, own)
    opt.max_grad_norm = 1
    before = model[2].bias.detach().clone()
    with opt.step_in_backward("per_tensor"):
        with opt.accumulating():
            run.backward(model[2].bias[0] * 3)
        run.backward(model[2].bias[1] * 4)
        opt.step()
    assert (own.max_grad_norm, opt.last_step.grad_norm) == (1, 5)
    assert (model[2].bias - before).tolist() == pytest.approx([-0.6, -0.8, 0], abs=1e-6)
    stock = run.prepare(torch.optim.SGD(model.parameters()))
    assert not hasattr(stock, "max_grad_norm")
    stock.max_grad_norm = 2
    assert stock.max_grad_norm == 2
