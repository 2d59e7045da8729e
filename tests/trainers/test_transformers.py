"""`attach` on Hugging Face's Trainer and TRL's, beside the stock optimizer and clipping."""

import accelerate
import prodigyopt
import pytest
import torch
import transformers
from torch.testing import assert_close

import optimcore.torch as ot
from optimcore.transformers import attach
from trainer_runs import make, outcome


@pytest.mark.parametrize(
    "options", [{}, {"max_grad_norm": 0}, {"lora": True}], ids=["clipping", "no clipping", "LoRA"]
)
def test_a_run_and_its_resumes_follow_the_stock_trainer(tmp_path, device, monkeypatch, options):
    expected = outcome(make(tmp_path / "stock", device, **options))
    if hasattr(transformers.Trainer, "_clip_grad_norm"):  # Before that the trainer has to clip.
        monkeypatch.delattr(accelerate.Accelerator, "clip_grad_norm_")
    for folder, resume in (("ours", None), ("a", tmp_path / "ours"), ("b", tmp_path / "stock")):
        trainer = make(tmp_path / folder, device, **options)
        assert attach(trainer) is trainer
        assert_close(outcome(trainer, resume), expected, rtol=1e-4, atol=1e-5)
        assert type(trainer.optimizer.optimizer) is ot.AdamW


def test_muon_follows_the_same_optimizer_made_by_hand(tmp_path, device):
    trainer = make(tmp_path / "stock", device)
    groups, options = ot.muon_groups(trainer.model), {"adjust_lr_fn": "match_rms_adamw"}
    trainer.optimizer = ot.Muon(
        groups, 0.01, 0.3, adamw_betas=(0.8, 0.999), adamw_eps=1e-3, **options
    )
    expected = outcome(trainer)
    for folder, resume in (("ours", None), ("resumed", tmp_path / "ours")):
        trainer = attach(make(tmp_path / folder, device), "Muon", **options)
        assert_close(outcome(trainer, resume), expected, rtol=1e-3, atol=1e-3)
        groups = trainer.optimizer.param_groups
        found = [(len(g["params"]), g["use_muon"], g["weight_decay"]) for g in groups]
        assert found == [(7, True, 0.3), (2, False, 0.3), (3, False, 0)]


@pytest.mark.parametrize(
    ("name", "stock"),
    [
        ("Adafactor", "adafactor"),
        ("AdEMAMix", "ademamix"),
        ("AdamWScheduleFree", "schedule_free_adamw"),
    ],
)
def test_other_rules_follow_and_resume_the_trainers_own(tmp_path, device, name, stock):
    trainer = make(tmp_path / "stock", device, optim=stock)
    expected = outcome(trainer)
    trainer.optimizer.eval()  # The stock schedule-free run ends at its training point.
    for folder, resume in (("ours", None), ("a", tmp_path / "ours"), ("b", tmp_path / "stock")):
        trainer = attach(make(tmp_path / folder, device), name)
        assert_close(outcome(trainer, resume), expected, rtol=1e-4, atol=1e-5)


def test_prodigy_follows_the_original_in_the_trainer(tmp_path, device):
    trainer = make(tmp_path / "stock", device, learning_rate=1.0, weight_decay=0)
    trainer.optimizer = prodigyopt.Prodigy(
        trainer.model.parameters(), betas=(0.8, 0.999), eps=1e-3, d0=1e-3
    )
    expected = outcome(trainer)
    for folder, resume in (("ours", None), ("resumed", tmp_path / "ours")):
        trainer = make(tmp_path / folder, device, learning_rate=1.0, weight_decay=0)
        found = outcome(attach(trainer, "Prodigy", d0=1e-3), resume)
        assert_close(found, expected, rtol=1e-4, atol=1e-5)


def test_adamw8bit_resumes_a_bitsandbytes_run(tmp_path, device):
    expected, _ = outcome(make(tmp_path, device, optim="adamw_bnb_8bit"))
    trainer = attach(make(tmp_path / "ours", device), "AdamW8bit")
    assert_close(outcome(trainer, tmp_path)[0], expected, rtol=0.01, atol=0)
    assert any("exp_avg_int8" in state for state in trainer.optimizer.state.values())


def test_a_float16_overflow_is_skipped_and_logged(tmp_path, device):
    results = []
    for prepare in (attach, lambda trainer: trainer):
        trainer = make(tmp_path, device, save_strategy="no", fp16=device == "cuda")
        run = trainer.accelerator
        run.native_amp, run.state._mixed_precision = True, "fp16"
        run.scaler = torch.amp.GradScaler(device, init_scale=2.0**40, backoff_factor=2.0**-32)
        logs, params = outcome(prepare(trainer))
        assert not logs[0, 1].isfinite()
        results.append((logs[1:], params))
    assert_close(*results, rtol=1e-2, atol=1e-3)


def test_a_subclass_that_clips_in_its_own_way_goes_on_doing_so(tmp_path):
    class ByValue(transformers.Trainer):
        def _clip_grad_norm(self, model):
            return torch.nn.utils.clip_grad_value_(model.parameters(), 1e-3)

    ours, stock = (make(tmp_path, kind=ByValue, save_strategy="no") for _ in range(2))
    assert_close(outcome(attach(ours)), outcome(stock), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("optimizer", "expected"),
    [(ot.Lion, {"betas": (0.8, 0.999)}), ("Adagrad", {"eps": 1e-10}), ("LAMB", {"eps": 1e-3})],
)
def test_the_last_attached_optimizer_gets_the_arguments_that_it_has(tmp_path, optimizer, expected):
    trainer = attach(attach(make(tmp_path, max_steps=1), "SGD"), optimizer, ema_decay=0.5)
    trainer.train()
    expected |= {"initial_lr": 0.01, "max_grad_norm": 0.05, "ema_decay": 0.5, "weight_decay": 0.3}
    assert expected.items() <= trainer.optimizer.param_groups[0].items()
    assert trainer.optimizer.param_groups[1]["weight_decay"] == 0
    with pytest.raises(ValueError, match="already has an optimizer"):
        attach(trainer)


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ({"optimizer": "GroupNorm"}, "not an optimizer"),
        ({"optimizer": torch.optim.AdamW}, "not an optimizer"),
        ({"weight_decay": 0.1}, "trainer's arguments"),
        ({"state_dtype": "int4"}, "state_dtype"),
    ],
)
def test_a_refusal_leaves_the_trainer_as_it_was(tmp_path, arguments, text):
    trainer = make(tmp_path)
    before = dict(vars(trainer))
    with pytest.raises(ValueError, match=text):
        attach(trainer, **arguments)
    assert vars(trainer) == before


def test_an_optimizers_subclass_gets_the_betas_and_keeps_a_lower_limit(tmp_path):
    class Careful(ot.AdamW):
        def __init__(self, params, **options):
            super().__init__(params, max_grad_norm=0.01, **options)

    trainer = attach(make(tmp_path, max_steps=1), Careful)
    trainer.train()
    expected = {"betas": (0.8, 0.999), "eps": 1e-3, "max_grad_norm": 0.01}
    assert expected.items() <= trainer.optimizer.param_groups[0].items()


@pytest.mark.parametrize(
    "options",
    [
        {"in_backward": True},
        {"offload": "all"},
        {"in_backward": True, "offload": "all"},
        {"in_backward": True, "optimizer": "AdamWScheduleFree", "offload": "state"},
    ],
    ids=str,
)
def test_freeing_gradients_early_changes_no_result(tmp_path, device, options):
    arguments = {"max_grad_norm": 0 if "in_backward" in options else 0.05}
    rule = options.get("optimizer", "AdamW")
    expected = outcome(attach(make(tmp_path / "plain", device, **arguments), rule))
    for folder, resume in (("ours", None), ("resumed", tmp_path / "ours")):
        trainer = attach(attach(make(tmp_path / folder, device, **arguments), **options), **options)
        held = []

        class Watcher(transformers.TrainerCallback):
            def on_pre_optimizer_step(self, *_, model, held=held, **__):
                held.extend(type(param.grad) is torch.Tensor for param in model.parameters())

        trainer.add_callback(Watcher)
        logs, weights = outcome(trainer, resume)
        assert_close(logs, expected[0])
        assert_close(weights, expected[1], rtol=0, atol=0)
        assert set(held) == {device == "cpu" and "in_backward" not in options}


def test_a_running_clip_resumes_and_stays_near_the_stock_trainer(tmp_path, device):
    stock = outcome(make(tmp_path / "stock", device))
    first, resumed = (
        outcome(attach(make(tmp_path / folder, device), in_backward=True, clip="running"), resume)
        for folder, resume in (("ours", None), ("resumed", tmp_path / "ours"))
    )
    assert_close(resumed, first, rtol=0, atol=0)
    assert_close(first[0], stock[0], rtol=0.05, atol=0)


def test_what_cannot_free_gradients_early_is_refused(tmp_path):
    class OwnClipping(transformers.Trainer):
        def _clip_grad_norm(self, model):
            return super()._clip_grad_norm(model)

    with pytest.raises(ValueError, match="needs clip='running'"):
        attach(make(tmp_path), in_backward=True)
    with pytest.raises(ValueError, match="clip is for in_backward"):
        attach(make(tmp_path), clip="running")
    with pytest.raises(ValueError, match="needs all gradients"):
        attach(make(tmp_path), "Prodigy", in_backward=True, clip="running")
    with pytest.raises(ValueError, match="reads the gradients itself"):
        attach(make(tmp_path, kind=OwnClipping), offload="all")
