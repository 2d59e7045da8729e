"""A tiny Llama under Hugging Face's Trainer or TRL's."""

import tokenizers
import torch
import transformers

ROWS = torch.randint(32, (24, 8), generator=torch.Generator().manual_seed(0)).tolist()


def make(folder, device="cpu", lora=False, kind=transformers.Trainer, **changes):
    transformers.set_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=32, num_attention_heads=2, **sizes)
    )
    arguments = {
        "max_steps": 4,
        "learning_rate": 0.01,
        "adam_beta1": 0.8,
        "adam_epsilon": 1e-3,
        "weight_decay": 0.3,
        "max_grad_norm": 0.05,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "logging_steps": 1,
        "save_steps": 2,
        "use_cpu": device == "cpu",
        "bf16": False,
        "disable_tqdm": True,
        "optim": "adamw_torch",
    } | changes
    data = [{"input_ids": row, "labels": row} for row in ROWS]
    if not lora:
        return kind(model, transformers.TrainingArguments(folder, **arguments), train_dataset=data)
    import datasets
    import peft
    import trl

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(32)}, "0"))
    return trl.SFTTrainer(
        model,
        trl.SFTConfig(str(folder), **arguments),
        train_dataset=datasets.Dataset.from_list(data),
        processing_class=transformers.PreTrainedTokenizerFast(
            tokenizer_object=words, eos_token="0"
        ),
        peft_config=peft.LoraConfig(r=2, task_type="CAUSAL_LM"),
    )


def outcome(trainer, resume=None):
    trainer.train(resume and str(resume / "checkpoint-2"))
    logs = [[log["loss"], log["grad_norm"]] for log in trainer.state.log_history if "loss" in log]
    return torch.tensor(logs), list(trainer.model.parameters())
