"""DDP, FSDP2 and distributed checkpoints, with real ranks on loopback."""

import pytest

from libraries import needs_gpu
from processes import launch_ranks

rules = pytest.mark.parametrize("cases", ["muon", "adaptive"])


def launch(case, device, folder, ranks, cases="distributed"):
    script = f"tests/torch/{cases}_cases.py"
    launch_ranks(ranks, lambda rank: [script, case, device, folder, rank, ranks])


def test_two_ranks_and_then_one(tmp_path, device):
    launch("first_launch", device, tmp_path, 2)
    launch("resume_on_other_ranks", device, tmp_path, 1)


@rules
def test_two_gloo_ranks_and_then_three(tmp_path, cases):
    launch("two_ranks", "cpu", tmp_path, 2, cases)
    launch("three_ranks_resume", "cpu", tmp_path, 3, cases)


@rules
def test_a_mesh_of_two_axes(tmp_path, cases):
    launch("two_axes", "cpu", tmp_path, 4, cases)


@needs_gpu
@rules
def test_three_ranks_that_share_a_gpu(tmp_path, cases):
    launch("placements", "cuda", tmp_path, 3, cases)


def test_stepping_in_backward_and_offloading_on_two_ranks(tmp_path, device):
    launch("all_cases", device, tmp_path, 2, "backward")


def test_replicas_and_gathered_weights_on_two_ranks(tmp_path, device):
    launch("all_cases", device, tmp_path, 2, "replica")


def test_distributed_checkpoints_of_earlier_releases(tmp_path):
    launch("check", "cpu", tmp_path, 2, "released")


@pytest.mark.parametrize(
    ("case", "ranks"), [("in_torch", 2), ("on_two_axes", 4), ("in_deepspeed", 2)]
)
def test_every_rule_on_every_kind_of_rank(tmp_path, device, case, ranks):
    launch(case, device, tmp_path, ranks, "table")


@pytest.mark.parametrize(
    ("case", "ranks"), [("two_ranks", 2), ("four_ranks", 4), ("in_the_trainer", 2)]
)
def test_wrappers(tmp_path, device, case, ranks):
    launch(case, device, tmp_path, ranks, "wrapper")


def test_ranks_divide_muons_matrices(tmp_path, device):
    launch("two_ranks", device, tmp_path, 2, "division")
    if device == "cpu":
        launch("three_ranks_resume", device, tmp_path, 3, "division")


@pytest.mark.parametrize(("case", "ranks"), [("four_ranks", 4), ("in_the_trainer", 2)])
def test_muon_under_wrappers(tmp_path, device, case, ranks):
    launch(case, device, tmp_path, ranks, "division")
