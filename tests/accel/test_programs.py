"""Programs that know nothing of optimcore, run with and without optimcore.accel."""

import json
import os
import re
import sys

import pytest
import tokenizers
import transformers

from processes import ROOT, python
from trainer_runs import ROWS, make

PROGRAMS = ROOT / "tests/accel/programs"
ENVIRONMENT = {
    "PYTHONPATH": os.pathsep.join(sys.path),
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
}
CLIP = "torch.nn.utils.clip_grad_norm_"
#: accelerate 1.16 calls its two halves.
HALVES = {"torch.nn.utils.get_total_norm": CLIP, "torch.nn.utils.clip_grads_with_norm_": CLIP}


def run(*command, **environment):
    """Gives what it has printed, and the accelerated calls of each name in its report."""
    result = python(*map(str, command), **ENVIRONMENT | environment)
    assert result.returncode == 0, result.stderr[-3000:]
    lines = re.findall(r"optimcore\.accel: (.+?): (\d+) of", result.stderr)
    assert len(lines) == len(dict(lines)), "more than one rank has reported"
    return result.stdout, {HALVES.get(name, name): int(count) for name, count in lines}


def losses(output):
    return list(map(float, re.search(r"^loss: (.*)", output, re.MULTILINE)[1].split()))


def compare(tmp_path, device, *command, tolerance=1e-3, by_variable=False):
    (before := tmp_path / "stock").mkdir()
    expected, report = run(*command, before, device)
    assert not report
    if by_variable:
        found, report = run(*command, tmp_path, device, OPTIMCORE_ACCEL="1")
    else:
        found, report = run("-m", "optimcore.accel", *command, tmp_path, device)
    assert losses(found) == pytest.approx(losses(expected), rel=tolerance)
    return report


def test_the_trainer_with_bitsandbytes(tmp_path, device):
    report = compare(tmp_path, device, PROGRAMS / "hf_trainer.py")
    assert report == {"bitsandbytes.optim.AdamW": 8, CLIP: 8}


def test_attach_from_the_command_line(tmp_path):
    flags = ["--attach", "Muon", "--option", "state_dtype=bfloat16", "--option=ns_steps=3"]
    output, report = run(
        "-m", "optimcore.accel", *flags, PROGRAMS / "hf_trainer.py", tmp_path, "cpu"
    )
    assert "optimizer: optimcore.torch" in output
    assert report == {"transformers.Trainer.train with Muon": 1}


def test_the_report_says_when_attach_has_found_no_trainer():
    code = "import torch; p = torch.ones(1); p.grad = p + 1; torch.optim.SGD([p]).step()"
    _, report = run("-c", code, OPTIMCORE_ACCEL="--attach Muon")
    assert report == {"torch.optim.SGD": 1, "transformers.Trainer.train with Muon": 0}


def test_accelerate_launch(tmp_path, device):
    launch = ["-m", "accelerate.commands.launch", "--num_processes", "1"]
    report = compare(tmp_path, device, *launch, PROGRAMS / "accelerated_loop.py", by_variable=True)
    assert report == {"torch.optim.AdamW": 8, CLIP: 8}


def test_torchrun_with_ddp_and_fsdp2(tmp_path, device):
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    program = [*launch, "--nproc-per-node", "2", PROGRAMS / "two_ranks.py"]
    report = compare(tmp_path, device, *program, tolerance=0.03)
    assert report == {"torch.optim.Adam": 8, "torch.optim.AdamW": 8, CLIP: 8}


def test_lightning_with_mixed_precision(tmp_path, device):
    report = compare(tmp_path, device, PROGRAMS / "lightning_module.py", tolerance=0.01)
    assert report[CLIP] == 8
    assert report["torch.optim.AdamW"] >= 6  # The scaler may skip the first.


def test_a_diffusers_lora_with_prodigy(tmp_path, device):
    report = compare(tmp_path, device, PROGRAMS / "diffusers_lora.py")
    assert report == {"prodigyopt.Prodigy": 8, CLIP: 9, "torch.nn.functional.group_norm": 0}


def test_the_trl_sft_command(tmp_path):
    pytest.importorskip("datasets")
    model, data = tmp_path / "model", tmp_path / "data"
    make(tmp_path).model.save_pretrained(model)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(32)}, "0"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="0").save_pretrained(
        model
    )
    data.mkdir()
    (data / "train.jsonl").write_text("\n".join(json.dumps({"input_ids": row}) for row in ROWS))

    def loss(name, **environment):
        _, report = run(
            *("-c", "from trl.cli import main; main()", "sft", "--num_processes", 1),
            *("--model_name_or_path", model, "--dataset_name", data),
            *("--output_dir", tmp_path / name, "--use_cpu", "--bf16", False, "--report_to", "none"),
            *("--max_steps", 4, "--learning_rate", 0.01, "--logging_steps", 1),
            HF_DATASETS_CACHE=str(tmp_path / "cache"),
            **environment,
        )
        state = json.loads((tmp_path / name / "checkpoint-4/trainer_state.json").read_text())
        return [log["loss"] for log in state["log_history"]], report

    (expected, _), (found, report) = loss("stock"), loss("ours", OPTIMCORE_ACCEL="--strict")
    assert found == pytest.approx(expected, rel=1e-3)
    assert report == {"torch.optim.AdamW": 4, CLIP: 4}
