"""Lightning in each precision, beside torch's optimizers."""

import lightning
import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.testing import assert_close

import optimcore.torch as ot

pytestmark = pytest.mark.filterwarnings("ignore")
precisions = pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-mixed"])


class Model(lightning.LightningModule):
    def __init__(self, make_optimizer, clip_in_hook=None):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(2))
        self.make_optimizer, self.clip_in_hook = make_optimizer, clip_in_hook

    def training_step(self, batch):
        return (self.weight * batch).sum()

    def on_before_optimizer_step(self, _):
        if self.clip_in_hook:
            nn.utils.clip_grad_norm_(self.parameters(), self.clip_in_hook)

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())


def fit(model, gradients, device, precision, resume=None, **options):
    if precision == "16-mixed":  # On a CPU Lightning would take bfloat16 instead.
        options["plugins"] = MixedPrecision(precision, device, torch.amp.GradScaler(device))
    else:
        options["precision"] = precision
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
    epochs = 2 if resume else 1
    trainer = lightning.Trainer(
        accelerator=device, devices=1, max_epochs=epochs, **quiet, **options
    )
    trainer.fit(model, torch.utils.data.DataLoader(torch.tensor(gradients), None), ckpt_path=resume)
    return trainer


@precisions
@pytest.mark.parametrize(
    ("own", "in_hook", "trainers", "moved"),
    [(None, None, 0.1, -0.1), (None, 1.0, None, -0.5), (0.1, None, None, -0.1)],
)
def test_each_way_to_clip(device, precision, own, in_hook, trainers, moved):
    model = Model(lambda params: ot.SGD(params, lr=1, max_grad_norm=own), in_hook)
    fit(model, [[0.5, 0]], device, precision, gradient_clip_val=trainers)
    assert model.weight.tolist() == pytest.approx([moved, 0], rel=1e-5)


@precisions
def test_a_run_with_an_overflow_and_a_resume(device, precision, tmp_path):
    gradients = [[1, -2], [1e36 if precision == "16-mixed" else 3, 0.5], [0.25, 0.125], [2, 1]]
    options = {"gradient_clip_val": 1.0, "accumulate_grad_batches": 2}
    weights = []
    for rule in (ot.AdamW, torch.optim.AdamW):
        trainer = fit(Model(rule), gradients, device, precision, **options)
        trainer.save_checkpoint(tmp_path / "saved.ckpt")
        fit(model := Model(rule), gradients, device, precision, tmp_path / "saved.ckpt", **options)
        weights.append(model.weight)
    assert_close(*weights, rtol=1e-5, atol=0)


@pytest.mark.parametrize("in_backward", [False, True])
def test_what_is_set_on_lightnings_wrapper_reaches_the_optimizer(device, in_backward):
    class Manual(Model):
        def on_train_start(self):
            self.optimizers().max_grad_norm = 1
            if in_backward:
                self.optimizers().step_in_backward("per_tensor")

        def training_step(self, batch):
            opt = self.optimizers()
            with opt.accumulating():
                self.manual_backward(self.weight[0] * batch[0])
            self.manual_backward(self.weight[1] * batch[1])
            assert self.weight.any() == in_backward
            opt.step()
            opt.zero_grad()

    model = Manual(lambda params: ot.SGD(params, lr=1))
    model.automatic_optimization = False
    (opt,) = fit(model, [[3.0, 4.0]], device, "32-true").optimizers
    assert model.weight.tolist() == pytest.approx([-0.6, -0.8])
    assert (opt.max_grad_norm, opt.last_step.grad_norm) == (1, 5)


def test_lightnings_own_clip_is_refused_in_backward(device):
    class InBackward(Model):
        def on_train_start(self):
            self.optimizers().step_in_backward()

    with pytest.raises(RuntimeError, match="give the optimizer max_grad_norm"):
        fit(InBackward(ot.SGD), [[3.0, 4.0]], device, "32-true", gradient_clip_val=1.0)
