"""DDP, FSDP2 and distributed checkpoints, with real ranks on loopback."""

from libraries import needs_gpu
from processes import launch_ranks


def launch(case, device, folder, ranks):
    script = "tests/torch/distributed_cases.py"
    launch_ranks(ranks, lambda rank: [script, case, device, folder, rank, ranks])


def test_two_gloo_ranks_and_then_one(tmp_path):
    launch("first_launch", "cpu", tmp_path, 2)
    launch("resume_on_other_ranks", "cpu", tmp_path, 1)


@needs_gpu
def test_nccl_on_one_gpu(tmp_path):
    launch("first_launch", "cuda", tmp_path, 1)
