"""Ctrl-C, at each line in turn of calls that change a lot, leaves all done or nothing."""

import contextlib
import itertools
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import optimcore as oc
import optimcore.torch as ot

PACKAGE = str(Path(oc.__file__).parent)


@pytest.fixture(autouse=True)
def _usual_handler():
    """A process that was started in the background ignores the signal."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def is_interrupted(call, line):
    """Sends the signal when `call` comes to its `line`th line in optimcore, if it has so many."""
    lines = itertools.count()

    def trace(frame, event, _):
        if event == "line" and next(lines) == line:
            signal.raise_signal(signal.SIGINT)
        return trace if frame.f_code.co_filename.startswith(PACKAGE) else None

    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    assert next(lines) <= line, "the interrupt was lost"
    return False


def outcomes(prepare):
    """`prepare` gives a call, and a function that describes what it left."""
    found = set()
    for line in itertools.count():
        call, describe = prepare()
        interrupted = is_interrupted(call, line)
        found.add(repr(describe()))
        if not interrupted:
            return found


def torch_run(steps, **options):
    params = [torch.zeros(1), torch.zeros(1)]
    for p in params:
        p.grad = torch.ones(1)
    opt = ot.SGD(params, momentum=0.5, **{"lr": 1} | options)
    for _ in range(steps):
        opt.step()
    return params, opt


def test_a_first_step():
    def prepare():
        params, opt = torch_run(0)
        return opt.step, lambda: (params, opt.state_dict(), opt.last_step)

    assert len(outcomes(prepare)) == 2


@pytest.mark.parametrize("module", [oc, ot], ids=["plain", "ot"])
def test_a_muon_step_whose_products_run_in_python(module):
    def prepare():
        param = torch.zeros(2, 2)
        param.grad = torch.eye(2)
        opt = module.Muon([param], ns_steps=1)
        step = opt.step if module is ot else lambda: opt.step([param.grad])
        step()
        return step, lambda: (param, opt.state_dict())

    assert len(outcomes(prepare)) == 2


def test_a_torch_load():
    saved = torch_run(2, lr=2)[1].state_dict()

    def prepare():
        params, opt = torch_run(1)
        return lambda: opt.load_state_dict(saved), lambda: (opt.step(), params, opt.state_dict())

    assert len(outcomes(prepare)) == 2


@pytest.mark.parametrize("convert", [False, True])
def test_a_plain_load(convert):
    def run(steps):
        opt = oc.SGD([np.zeros(1), np.zeros(1)], momentum=0.5)
        for _ in range(steps):
            opt.step([np.ones(1)] * 2)
        return opt

    def prepare():
        opt, saved = run(1), run(2).state_dict()
        return lambda: opt.load_state_dict(saved, convert), opt.state_dict

    assert len(outcomes(prepare)) == 2


def test_adding_a_group():
    def prepare():
        opt = oc.SGD([np.zeros(1)])
        return lambda: opt.add_group(oc.Group(np.zeros(1))), lambda: (
            opt,
            opt.groups,
            opt.state_dict(),
        )

    assert len(outcomes(prepare)) == 2


def test_swapping_the_average_in_and_out():
    def prepare():
        params, opt = torch_run(1, ema_decay=0.5)

        def swap():
            with opt.swap_ema():
                pass

        return swap, lambda: (opt.step(), torch.cat(params).tolist())

    assert outcomes(prepare) == {"(None, [-2.5, -2.5])"}


def test_a_load_that_runs_out_of_memory_blocks_steps_until_the_next(monkeypatch):
    params, opt = torch_run(1)
    saved = torch_run(1)[1].state_dict()
    with monkeypatch.context() as patch, contextlib.suppress(TypeError):
        patch.setattr(torch, "empty_strided", None)
        opt.load_state_dict(saved)
    for call in (opt.step, opt.state_dict):
        with pytest.raises(RuntimeError, match="failed midway"):
            call()
    opt.load_state_dict(saved)
    opt.step()
    assert params == [-2.5, -2.5]
