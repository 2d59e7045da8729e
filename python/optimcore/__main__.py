"""`python -m optimcore` says what this installation can use."""

import sys

from . import _core

_ONLY_PTX = """\
The build saw no GPU that its nvcc supports, so it has only PTX for sm_75 and later. First calls
take seconds, and Hopper's faster paths are off. To choose GPUs, build again with their compute
capabilities, as in: CUDAARCHS='80;90' pip install --force-reinstall --no-deps ."""


def _main() -> None:
    print(f"optimcore {_core.version}")
    try:
        print(f"CPU instruction set: {_core.cpu_isa()}")
    except ValueError as error:
        sys.exit(str(error))
    print(f"CPU threads: {_core.get_num_threads()}")
    devices, problem = _core.cuda_status()
    for index, device in enumerate(devices):
        print(f"CUDA device {index}: {device}")
    if not devices:
        print(f"CUDA is unavailable: {problem}")
    if _core.cuda_architectures:
        print(f"CUDA code for: {_core.cuda_architectures}")
    if _core.cuda_architectures == "75-virtual":
        print(_ONLY_PTX)


if __name__ == "__main__":
    _main()
