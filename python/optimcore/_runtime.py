"""Threads and devices."""

from . import _core


def set_num_threads(n: int) -> None:
    """Use `n` CPU threads, from 1 to 1024, in calls from any thread. Results do not change."""
    _core.set_num_threads(n)


def get_num_threads() -> int:
    """The number of CPU threads. It is always 1 in a child forked after the import.

    Until one is set it is OpenMP's, but at most a container's CPU limit unless `OMP_NUM_THREADS`
    is set.
    """
    return _core.get_num_threads()


def cuda_available() -> bool:
    """Whether this build has CUDA and finds a GPU. `python -m optimcore` says why not."""
    return bool(_core.cuda_status()[0])
