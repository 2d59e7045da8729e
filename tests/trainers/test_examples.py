"""Each example checks its own result, and fails if that is poor."""

import re

import pytest
import transformers

from processes import python


@pytest.mark.parametrize(
    "command", ["private_digits.py", "jax_digits.py", "finetune.py --from-config"]
)
def test_an_example(command):
    result = python(*f"examples/{command}".split())
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("ranks", [1, 2])
def test_pretraining_logs_its_updates(ranks):
    torchrun = (
        f"-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node {ranks}"
    )
    command = (
        f"{torchrun} examples/pretrain.py --device cpu" if ranks > 1 else "examples/pretrain.py"
    )
    result = python(*command.split(), GLOO_SOCKET_IFNAME="lo")
    assert result.returncode == 0, result.stdout + result.stderr
    assert len(re.findall(r"Muon +step +\d+: update norm \d", result.stdout)) == 4


@pytest.mark.parametrize("optimizer", ["adafactor", "adamw"])
def test_full_fine_tuning_lowers_the_loss(tmp_path, optimizer):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    transformers.LlamaConfig(vocab_size=256, num_attention_heads=2, **sizes).save_pretrained(
        tmp_path
    )
    small = ["--from-config", "--length", "32", "--steps", "6", "--lr", "0.01"]
    result = python("examples/full_finetune.py", tmp_path, "--optimizer", optimizer, *small)
    assert result.returncode == 0, result.stderr
    first, last = map(float, re.search(r"from (\S+) to (\S+)\.", result.stdout).groups())
    assert last < first
