"""`notices.py TOOLCHAIN OUT` gathers the licences of what a wheel holds from their own packages."""

import json
import re
import shutil
import sys
from importlib import metadata
from pathlib import Path

#: The CUDA runtime and libstdc++ are linked in, and libgomp is copied.
FROM_TOOLCHAIN = ["cuda-cudart-static_linux-64", "libstdcxx", "libgomp"]
#: Their headers are compiled in: pybind11's, DLPack's and XLA's.
FROM_PYTHON = ["pybind11", "apache-tvm-ffi", "jaxlib"]


def gather(files: list[Path], into: Path) -> None:
    if not files:
        sys.exit(f"no licence was found for {into.name}")
    into.mkdir(parents=True)
    for file in files:
        shutil.copy(file, into)


def main(toolchain: Path, out: Path) -> None:
    for name in FROM_TOOLCHAIN:
        (record,) = toolchain.glob(f"conda-meta/{name}-[0-9]*.json")
        package = Path(json.loads(record.read_text())["extracted_package_dir"])
        files = [file for file in package.glob("*/licenses/**/*") if file.is_file()]
        gather(files, out / package.name)
    # GCC's packages have the GPL's text only as a chapter of a manual.
    manual = (toolchain / "share/info/libgomp.info").read_text()
    (gpl,) = re.findall(r"Node: Copying,.*?\n(.*?)\x1f", manual, re.DOTALL)
    (out / "GPL-3.0.txt").write_text(gpl)
    for name in FROM_PYTHON:
        found = metadata.distribution(name)
        files = [Path(f.locate()) for f in found.files or () if ".dist-info/licenses/" in str(f)]
        gather(files, out / f"{name}-{found.version}")
    shutil.copy(Path(__file__).parents[1] / "third_party/README.md", out)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
