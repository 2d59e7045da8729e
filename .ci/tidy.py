"""Runs clang-tidy on all C++ that a build directory compiles.

Parsing pybind11 and the standard library takes most of the time, so the files of one target are
joined and checked together. CUDA files are left to nvcc's warnings: clang needs more of the
toolkit than a build does.
"""

import json
import os
import re
import shlex
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
KEPT = ("-D", "-I", "-std", "-m", "-isystem")


def flags_of(command: str) -> tuple[str, ...]:
    words = shlex.split(command.replace("-isystem ", "-isystem"))
    return tuple(word for word in words if word.startswith(KEPT))


def main() -> None:
    build = Path(sys.argv[1]).resolve()
    targets: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for entry in json.loads((build / "compile_commands.json").read_text()):
        file = Path(entry["file"])
        if file.suffix == ".cxx":  # A unity build's list of sources.
            targets[flags_of(entry["command"])] += re.findall(r'#include "(.*)"', file.read_text())
        elif file.suffix == ".cpp":
            targets[flags_of(entry["command"])].append(str(file))

    # clang has no omp.h of its own, and cannot parse the attributes in GCC's as they stand.
    compiler = os.environ.get("CXX", "c++")
    headers = subprocess.check_output([compiler, "-print-file-name=include"], text=True).strip()
    openmp = [f"-idirafter{headers}", "-fopenmp", "-D__malloc__(x)=__malloc__"]

    def check(number: int, flags: tuple[str, ...]) -> int:
        joined = build / f"tidy{number}.cpp"
        files = [file for file in targets[flags] if not file.endswith("/manual.cpp")]
        joined.write_text("".join(f'#include "{file}"  // NOLINT\n' for file in files))
        options = ["--quiet", f"--config-file={ROOT / '.clang-tidy'}"]
        return subprocess.call(["clang-tidy", *options, joined, "--", *flags, *openmp])

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        sys.exit(any(list(pool.map(check, range(len(targets)), targets))))


if __name__ == "__main__":
    main()
