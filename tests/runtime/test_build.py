"""What the build chooses, and what the package asks of its environment."""

import importlib
import os
import subprocess
import sys
import tomllib

import pytest

from optimcore._versions import OLDEST
from processes import ROOT

NVCC = (
    """if [ "$1" = --version ]; then echo release 13.0, V13; else printf 'sm_75\\nsm_90\\n'; fi"""
)


@pytest.mark.parametrize(
    ("gpus", "chosen", "warning"),
    [
        ("9.0 9.0", "90-real;75-virtual", ""),
        ("7.0 9.0", "90-real;75-virtual", "sm_70 is left out"),
        ("7.0", "75-virtual", "sm_70 is left out"),
        ("", "75-virtual", "Set CUDAARCHS"),
    ],
)
def test_default_architectures(tmp_path, gpus, chosen, warning):
    for name, body in {"nvcc": NVCC, "nvidia-smi": f"printf '%s\\n' {gpus}"}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    script = tmp_path / "choose.cmake"
    script.write_text(
        "cmake_minimum_required(VERSION 3.26)\n"
        f'include("{ROOT}/third_party/cuda.cmake")\n'
        'message(STATUS "chosen: ${CMAKE_CUDA_ARCHITECTURES}.")\n'
    )
    options = ["-DOPTIMCORE_CUDA=AUTO", f"-DCMAKE_CUDA_COMPILER={tmp_path}/nvcc"]
    result = subprocess.run(
        ["cmake", *options, "-P", script],
        env={"PATH": f"{tmp_path}:{os.environ['PATH']}"},
        capture_output=True,
        text=True,
        check=True,
    )
    assert f"chosen: {chosen}." in result.stdout
    assert warning in " ".join(result.stderr.split())
    assert bool(warning) == bool(result.stderr)


@pytest.mark.parametrize(
    ("extra", "name", "too_old"),
    [
        ("torch", "torch", "2.4.1+cu121"),
        ("jax", "jax", "0.6.2"),
        ("jax", "optax", "0.2.5"),
        ("transformers", "transformers", "4.9.0"),
    ],
)
def test_a_framework_older_than_its_extra_says_is_refused(extra, name, too_old, monkeypatch):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert f"{name}>={OLDEST[name]}" in project["optional-dependencies"][extra]
    module = importlib.import_module(f"optimcore.{extra}")
    monkeypatch.setattr(sys.modules[name], "__version__", too_old)
    with pytest.raises(ImportError, match=f"optimcore.{extra} needs {name} {OLDEST[name]} or"):
        importlib.reload(module)
