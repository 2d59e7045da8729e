"""Threads and devices."""

from . import _core


def set_num_threads(n: int) -> None:
    """Use `n` CPU threads, from 1 to 1024, in calls from any thread. Results do not change."""
    _core.set_num_threads(n)


def get_num_threads() -> int:
    """The number of CPU threads: OpenMP's own until one is set, and 1 in a forked child."""
    return _core.get_num_threads()


def cuda_available() -> bool:
    """Whether this build has CUDA and finds a GPU. `python -m optimcore` says why not."""
    return bool(_core.cuda_status()[0])
