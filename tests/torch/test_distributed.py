"""DDP, FSDP2 and distributed checkpoints, with real ranks on loopback."""

from concurrent.futures import ThreadPoolExecutor

from libraries import needs_gpu
from processes import python


def launch(case, device, folder, ranks):
    def run(rank):
        arguments = map(str, [case, device, folder, rank, ranks])
        return python("tests/torch/distributed_cases.py", *arguments, OMP_NUM_THREADS="1")

    with ThreadPoolExecutor(ranks) as pool:
        results = list(pool.map(run, range(ranks)))
    assert not any(r.returncode for r in results), "\n".join(r.stderr[-3000:] for r in results)


def test_two_gloo_ranks_and_then_one(tmp_path):
    launch("first_launch", "cpu", tmp_path, 2)
    launch("resume_on_other_ranks", "cpu", tmp_path, 1)


@needs_gpu
def test_nccl_on_one_gpu(tmp_path):
    launch("first_launch", "cuda", tmp_path, 1)
