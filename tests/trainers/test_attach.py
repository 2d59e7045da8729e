"""`attach` takes effect, with all that the trainer was told, or is refused."""

import pytest
import torch
import transformers
from torch.testing import assert_close

import optimcore.transformers
from optimcore.transformers import attach
from trainer_runs import make, outcome


def saved_weights(folder):
    return list(transformers.AutoModelForCausalLM.from_pretrained(folder).parameters())


def test_a_schedule_free_run_saves_and_ends_at_the_average(tmp_path, device):
    averages = []

    class Averages(transformers.TrainerCallback):
        def on_step_end(self, *_, model, optimizer, **__):
            optimizer.eval()
            averages.append([param.detach().clone() for param in model.parameters()])
            optimizer.train()

    stock = make(tmp_path / "stock", device, optim="schedule_free_adamw")
    stock.add_callback(Averages)
    stock.train()
    trainer = attach(make(tmp_path / "ours", device), "AdamWScheduleFree")
    _, weights = outcome(trainer)
    trainer.save_model(tmp_path / "final")
    close = {"rtol": 1e-4, "atol": 1e-5, "check_device": False}
    assert_close(weights, averages[3], **close)
    assert_close(saved_weights(tmp_path / "final"), averages[3], **close)
    assert_close(saved_weights(tmp_path / "ours/checkpoint-2"), averages[1], **close)
    resumed = attach(make(tmp_path / "resumed", device), "AdamWScheduleFree")
    assert_close(outcome(resumed, tmp_path / "ours")[1], weights, rtol=0, atol=0)


def test_the_best_schedule_free_model_is_loaded_as_it_was_saved(tmp_path):
    arguments = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}

    def with_evaluation(model, args, train_dataset):
        return transformers.Trainer(
            model, args, train_dataset=train_dataset, eval_dataset=train_dataset
        )

    trainer = make(tmp_path, kind=with_evaluation, greater_is_better=True, **arguments)
    attach(trainer, "AdamWScheduleFree").train()
    trainer.save_model(tmp_path / "final")
    best = saved_weights(trainer.state.best_model_checkpoint)
    assert_close(saved_weights(tmp_path / "final"), best, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("SGD", "momentum=0.9, nesterov=true", {"momentum": 0.9, "nesterov": True}),
        (
            "AdamW",
            "betas=(0.5, 0.6),state_dtype=int8",
            {"betas": (0.5, 0.6), "state_dtype": "int8"},
        ),
        ("AdEMAMix", "beta3=0.99,alpha=2", {"betas": (0.8, 0.999, 0.99), "alpha": 2}),
    ],
)
def test_optim_args_reach_the_optimizer(tmp_path, name, text, expected):
    trainer = attach(make(tmp_path, max_steps=1, optim_args=text), name)
    trainer.train()
    assert expected.items() <= trainer.optimizer.param_groups[0].items()


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ({"optim_args": "rank=4"}, {}, "unexpected keyword argument 'rank'"),
        ({"optim_args": "momentum"}, {}, "must be like 'a=1, b=2'"),
        ({"optim_args": "relative_step=True"}, {"optimizer": "Adafactor"}, "AdafactorSchedule"),
        ({}, {"optimizer": "Adafactor", "relative_step": True}, "AdafactorSchedule"),
        ({"learning_rate": 5e-5}, {"optimizer": "Prodigy"}, "Set learning_rate=1"),
        ({"auto_find_batch_size": True}, {"in_backward": True, "clip": "running"}, "half taken"),
    ],
    ids=str,
)
def test_what_would_not_train_as_asked_is_refused(tmp_path, arguments, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        attach(make(tmp_path, **arguments), **options)


class WithLossWeights(transformers.Trainer):
    """As sentence-transformers' trainer, whose loss has weights of its own."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.gain = torch.nn.Parameter(torch.ones(2, 2, device=self.args.device))

    def compute_loss(self, *arguments, **options):
        return super().compute_loss(*arguments, **options) * self.gain.mean()

    def training_step(self, *arguments, **options):
        self.gain.grad = None  # The trainer clears only the model's gradients.
        return super().training_step(*arguments, **options)

    def get_optimizer_cls_and_kwargs(self, args, model=None):
        cls, keywords = super().get_optimizer_cls_and_kwargs(args, model)
        groups = [{"params": list(model.parameters())}, {"params": [self.gain], "lr": 0.1}]
        return cls, keywords | {"optimizer_dict": [g | {"weight_decay": 0} for g in groups]}


@pytest.mark.parametrize("name", ["AdamW", "Muon"])
def test_the_weights_and_rates_of_a_subclass_are_kept(tmp_path, device, name):
    ours, stock = (make(tmp_path, device, kind=WithLossWeights, max_grad_norm=0) for _ in range(2))
    found, expected = outcome(attach(ours, name))[1], outcome(stock)[1]
    assert ours.gain.max() < 0.8
    assert_close(ours.gain, stock.gain, rtol=0, atol=1e-5 if name == "AdamW" else 0.01)
    if name == "AdamW":
        assert_close(found, expected, rtol=1e-4, atol=1e-5)


def test_a_subclass_that_makes_its_own_optimizer_is_refused_before_it_trains(tmp_path):
    class OwnOptimizer(transformers.Trainer):
        def create_optimizer(self, *_, **__):
            self.optimizer = torch.optim.AdamW(self.model.parameters())
            return self.optimizer

    trainer = attach(make(tmp_path, kind=OwnOptimizer), "Muon")
    with pytest.raises(RuntimeError, match="would not use the attached one"):
        trainer.train()
    assert_close(trainer.model.state_dict(), make(tmp_path).model.state_dict(), rtol=0, atol=0)


def test_adafactors_schedule_gives_a_rate_before_any_step():
    rates = []
    for cls in (optimcore.transformers.Adafactor, transformers.Adafactor):
        param = torch.ones(3, 3)
        schedule = transformers.optimization.AdafactorSchedule(cls([param]), initial_lr=0.5)
        rates.append([schedule.get_lr(), schedule.get_last_lr()])
    assert rates[0] == rates[1]
