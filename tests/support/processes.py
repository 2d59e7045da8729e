"""Running Python in a process of its own."""

import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parents[2]


def python(*arguments, timeout=1200, **environment):
    """`timeout` only ends a hang, so work that a busy machine may stretch that far passes None."""
    return subprocess.run(
        [sys.executable, *arguments],
        env=os.environ | environment,
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=timeout,
    )


def launch_ranks(count, arguments_of):
    """Runs `python(*arguments_of(rank))` for all ranks at once, on the loopback interface."""
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    paths = {"PYTHONPATH": os.pathsep.join(sys.path)}

    def run(rank):
        return python(*map(str, arguments_of(rank)), OMP_NUM_THREADS="1", **loopback, **paths)

    with ThreadPoolExecutor(count) as pool:
        results = list(pool.map(run, range(count)))
    reports = (f"exit status {r.returncode}: {r.stderr[-3000:]}" for r in results)
    assert not any(r.returncode for r in results), "\n".join(reports)


def code_in(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
