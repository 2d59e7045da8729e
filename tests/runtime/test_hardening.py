"""Failed allocations, threads and long runs."""

import contextlib
import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import optimcore as oc
import optimcore.torch
from libraries import F32, host, random_arrays
from processes import python


def test_a_failed_allocation_leaves_the_optimizer_usable():
    code = """if True:
        import resource, numpy as np, optimcore as oc
        oc.set_num_threads(1)
        p, large = np.zeros(1), np.zeros(2**28, np.float32)
        opt = oc.Adam([p], lr=0.5)
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 2**28,) * 2)
        for call in (lambda: opt.add_group(oc.Group(large)), lambda: oc.clip(large, 1)):
            try:
                call()
            except MemoryError:
                print("refused")
        opt.step([np.ones(1)])
        print(len(opt.groups), p.round(3))
    """
    result = python("-c", code)
    assert result.stdout.split() == ["refused", "refused", "1", "[-0.5]"], result.stderr


@pytest.mark.parametrize("module", [oc, optimcore.torch], ids=["plain", "torch"])
def test_threads_on_their_own_and_on_a_shared_optimizer(device, module):
    params = [torch.zeros(50_000, device=device) for _ in range(3)]
    for p in params:
        p.grad = torch.ones_like(p)
    opts = [module.SGD([p], lr=1, max_grad_norm=1e9) for p in params]

    def work(own):
        for _ in range(100):
            for i in (own, 2):
                opts[i].step([params[i].grad]) if module is oc else opts[i].step()

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, range(2)))
    assert [p.unique().tolist() for p in params] == [[-100], [-100], [-200]]


def test_other_threads_run_during_a_step():
    """A thread that was waiting for the GIL gets it only if the step lets go."""
    p = np.zeros(2**24, F32)
    opt, grad, go, seen = oc.SGD(p, lr=1), np.ones_like(p), threading.Event(), []
    watcher = threading.Thread(target=lambda: (go.wait(), seen.append(True)))
    watcher.start()
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        go.set()
        for _ in range(1000):
            if not seen:
                opt.step(grad)
        assert seen
    finally:
        sys.setswitchinterval(interval)
        watcher.join()


def test_100000_steps_leak_nothing(backend):
    params, grads = (backend.arrays(random_arrays(seed, [3, (2, 2)])) for seed in (0, 1))
    opt = oc.LAMB(params, max_grad_norm=1.0, skip_nonfinite=True)

    def run(steps):
        for step in range(steps):
            opt.step(grads)
            if step % 10 == 0:
                oc.clip_by_global_norm(grads, 1)
                with contextlib.suppress(ValueError):
                    opt.step(grads[::-1])
        gc.collect()
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        return pages * 4096, sys.getrefcount(grads[0]), torch.cuda.memory_allocated()

    before, after = run(2000), run(100_000)
    assert after[0] - before[0] < 1_000_000
    assert after[1:] == before[1:]
    assert np.isfinite(host(params[0])).all()
