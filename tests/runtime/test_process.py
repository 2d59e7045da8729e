"""Being a good guest in someone else's process."""

import threading
import tracemalloc

import numpy as np
import pytest
import torch

import optimcore as oc
from libraries import F32
from processes import python


def test_importing_loads_no_framework_and_no_driver():
    code = """if True:
        import sys, optimcore
        assert not {"torch", "jax", "cupy"} & set(sys.modules)
        assert "libcuda.so" not in open("/proc/self/maps").read()
    """
    result = python("-c", code)
    assert result.returncode == 0, result.stderr


def test_the_report():
    report = python("-m", "optimcore", OPTIMCORE_CPU_ISA="baseline", OMP_NUM_THREADS="3").stdout
    assert f"optimcore {oc.__version__}\nCPU instruction set: baseline\nCPU threads: 3\n" in report
    assert ("CUDA device 0" if oc.cuda_available() else "CUDA is unavailable: ") in report
    assert "got 'sse9'" in python("-m", "optimcore", OPTIMCORE_CPU_ISA="sse9").stderr


@pytest.mark.parametrize("isa", ["baseline", "avx2", "avx512"])
def test_the_other_instruction_sets(isa):
    if isa == oc._core.cpu_isa():
        pytest.skip("all other tests run on it")
    if python("-m", "optimcore", OPTIMCORE_CPU_ISA=isa).returncode != 0:
        pytest.skip("this CPU lacks it")
    selection = ["-m", "every_isa and not large", "-k", "not torch_ and not cupy"]
    command = ["-m", "pytest", "-qx", "-p", "no:cacheprovider", *selection]
    # The rest are slow to import.
    command += [
        "tests/grad",
        "tests/group_norm",
        "tests/optim",
        "tests/accel/test_dynamic_codes.py",
    ]
    result = python(*command, timeout=None, OPTIMCORE_CPU_ISA=isa)
    assert result.returncode == 0, result.stdout[-5000:]


def test_a_forked_child_can_step():
    code = """if True:
        import os, signal, numpy as np, optimcore as oc
        oc.set_num_threads(4)
        p = np.zeros(1_000_000, np.float32)
        opt = oc.SGD(p, lr=1)
        opt.step(np.ones_like(p))
        if os.fork() == 0:
            signal.alarm(60)
            opt.step(np.ones_like(p))
            os._exit(0 if np.all(p == -2) else 1)
        assert os.wait()[1] == 0
    """
    result = python("-c", code)
    assert result.returncode == 0, result.stderr


def test_a_child_can_import_and_step_after_its_parent_used_torchs_threads():
    code = """if True:
        import os, signal, torch
        torch.set_num_threads(4)
        torch.ones(10_000_000).sin()
        if os.fork() == 0:
            signal.alarm(60)
            import numpy as np, optimcore as oc
            p = np.zeros(1_000_000, np.float32)
            oc.SGD(p, lr=1).step(np.ones_like(p))
            os._exit(0 if np.all(p == -1) and oc.get_num_threads() > 1 else 1)
        assert os.wait()[1] == 0
    """
    result = python("-c", code, OMP_NUM_THREADS="4")
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("size", [10, 3_000_000])
@pytest.mark.parametrize("call", ["opt.step(p)", "oc.clip_by_global_norm(p, 1)"])
def test_the_interpreter_exits_while_daemon_threads_are_in_a_call(call, size):
    code = f"""if True:
        import threading, numpy as np, optimcore as oc
        running = threading.Semaphore(0)
        def work():
            p = np.ones({size}, np.float32)
            opt = oc.LAMB(p.copy(), max_grad_norm=1)
            while True:
                {call}
                running.release()
        for _ in range(2):
            threading.Thread(target=work, daemon=True).start()
        for _ in range(20):
            running.acquire()
    """
    result = python("-c", code)
    assert (result.returncode, result.stderr) == (0, "")


def test_thread_counts(threads):
    threads(3)
    with pytest.raises(ValueError, match="between 1 and"):
        oc.set_num_threads(0)
    seen = []
    thread = threading.Thread(target=lambda: seen.append(oc.get_num_threads()))
    thread.start()
    thread.join()
    assert seen == [3]


def test_two_threads_on_one_optimizer_take_turns():
    p = np.zeros(200_000, F32)
    opt = oc.SGD(p, lr=1)
    workers = [
        threading.Thread(target=lambda: [opt.step(np.ones_like(p)) for _ in range(100)])
        for _ in range(2)
    ]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert np.all(p == -200)
    assert opt.step_count == 200


@pytest.mark.parametrize("flush", [False, True])
def test_the_floating_point_mode_is_neither_changed_nor_obeyed(flush):
    tiny = np.full(4, 2.0**-140, F32)
    torch.set_flush_denormal(flush)
    try:
        oc.Adam(np.ones(100_000, F32)).step(np.ones(100_000, F32))
        norm = oc.global_norm(tiny)
        doubled = tiny * 2
    finally:
        torch.set_flush_denormal(False)
    assert doubled[0] == (0 if flush else 2.0**-139)
    assert norm == 2.0**-139


def test_memory_beyond_the_state_is_small():
    params, grads = ([np.ones(2**20, F32) for _ in range(8)] for _ in range(2))
    tracemalloc.start()
    oc.AdamW(params, max_grad_norm=1.0).step(grads)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 2 <= peak / sum(p.nbytes for p in params) < 2.01
