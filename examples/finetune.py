"""Fine-tunes distilgpt2 through Hugging Face's Trainer, on the help topics that ship with Python.

It trains twice: with the Trainer's own AdamW and clipping, and with optimcore's AdamW,
which clips in its own step. The two runs' losses must agree.
"""

import argparse
import sys
import tempfile
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers

import optimcore.transformers

MODEL, LENGTH, LR, LIMIT = "distilbert/distilgpt2", 64, 1e-4, 1.0


def load(from_config: bool) -> tuple[Any, list[int]]:
    text = "\n".join(topics.values())[:100_000]
    transformers.set_seed(0)
    if from_config:
        config = transformers.GPT2Config(vocab_size=256, n_embd=64, n_layer=2, n_head=2)
        return transformers.GPT2LMHeadModel(config), list(text.encode())
    tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(text)["input_ids"]
    return transformers.AutoModelForCausalLM.from_pretrained(MODEL), tokens


def train(ours: bool, from_config: bool, steps: int) -> list[float]:
    model, tokens = load(from_config)
    rows = torch.tensor(tokens[: len(tokens) // LENGTH * LENGTH]).view(-1, LENGTH)
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=steps,
            per_device_train_batch_size=2,
            weight_decay=0.01,
            learning_rate=LR,
            max_grad_norm=LIMIT,
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
            dataloader_pin_memory=False,
        )
        trainer = transformers.Trainer(
            model,
            arguments,
            train_dataset=[{"input_ids": row, "labels": row} for row in rows],
        )
        if ours:
            optimcore.transformers.attach(trainer)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--from-config", action="store_true", help="a small new model: no download")
    parser.add_argument("--steps", type=int, default=20)
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    pairs = list(
        zip(*(train(ours, args.from_config, args.steps) for ours in (False, True)), strict=True)
    )
    print("step     torch  optimcore")
    for step, (theirs, ours) in enumerate(pairs, 1):
        print(f"{step:4} {theirs:9.5f}  {ours:9.5f}")
    gap = max(abs(ours / theirs - 1) for theirs, ours in pairs)
    print(f"The losses differ by at most {gap:.1e} of their size.")
    if not gap < 1e-3:
        sys.exit("That is too much.")


if __name__ == "__main__":
    main()
