"""Trains every weight of a language model in little more GPU memory than the weights take.

    python examples/full_finetune.py meta-llama/Llama-3.1-8B --text corpus.txt --save tuned

With Adafactor, each weight is stepped as soon as backward has its gradient. With AdamW, gradients
and int8 state live on the host, which needs 4.2 bytes for each weight, and clipping is exact.
Either way an 8B model fits on a 24 GB card.
"""

import argparse
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers

import optimcore.transformers

RECIPES: dict[str, dict[str, Any]] = {
    "adafactor": {"optimizer": "Adafactor", "in_backward": True, "clip": "running"},
    "adamw": {"optimizer": "AdamW", "state_dtype": "int8", "offload": "all"},
}


def load(name: str, from_config: bool, text: str) -> tuple[Any, list[int]]:
    models = transformers.AutoModelForCausalLM
    if not from_config:
        tokens = transformers.AutoTokenizer.from_pretrained(name)(text)["input_ids"]
        return models.from_pretrained(name, dtype=torch.bfloat16), tokens
    config = transformers.AutoConfig.from_pretrained(name)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        return models.from_config(config, dtype=torch.bfloat16), list(text.encode())


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("--optimizer", choices=RECIPES, default="adafactor")
    parser.add_argument("--text", type=Path, help="default: Python's own help topics")
    parser.add_argument("--length", type=int, default=2048, help="tokens in a step")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--lr", type=float, default=1e-5)
    parser.add_argument("--save", help="a folder for the trained model")
    parser.add_argument("--cap", type=float, help="use at most this many GiB of the GPU")
    parser.add_argument(
        "--from-config", action="store_true", help="new weights, and bytes as tokens"
    )
    args = parser.parse_args()
    if args.cap:
        torch.cuda.set_per_process_memory_fraction(args.cap * 2**30 / torch.cuda.mem_get_info()[1])
    transformers.set_seed(0)
    text = args.text.read_text() if args.text else "\n".join(topics.values())
    model, tokens = load(args.model, args.from_config, text)
    model.config.use_cache = False
    length = min(args.length, len(tokens), getattr(model.config, "max_position_embeddings", 2**31))
    rows = torch.tensor(tokens[: len(tokens) // length * length]).view(-1, length)

    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=args.steps,
            per_device_train_batch_size=1,
            learning_rate=args.lr,
            max_grad_norm=1.0,
            gradient_checkpointing=True,
            gradient_checkpointing_kwargs={"use_reentrant": False},
            logging_steps=1,
            save_strategy="no",
            dataloader_pin_memory=False,
        )
        data = [{"input_ids": row, "labels": row} for row in rows]
        trainer = transformers.Trainer(model, arguments, train_dataset=data)
        # Stochastic rounding lets bfloat16 weights learn without a float32 copy.
        optimcore.transformers.attach(
            trainer, weight_update="stochastic", **RECIPES[args.optimizer]
        )
        trainer.train()

    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    print(f"The loss went from {losses[0]:.3f} to {losses[-1]:.3f}.")
    if torch.cuda.is_available():
        print(f"The GPU held at most {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB.")
    if args.save:
        trainer.save_model(args.save)


if __name__ == "__main__":
    main()
