"""`python -m optimcore` says what this installation can use."""

import sys

from . import _core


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


if __name__ == "__main__":
    _main()
