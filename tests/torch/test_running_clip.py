"""Clipping and skipping during backward, against a float64 reference."""

import math

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest
import torch
from torch.testing import assert_close

import optimcore.torch as ot
from language_model import assert_same_run, make, train
from libraries import needs_gpu
from torch_models import through_a_file

SIZES = [300, 2, 3, 1, 700, 5]
LIMIT = 2.0


def backward(params, grads):
    """`grads` has each parameter's number and gradient, in the order in which they are to come."""
    terms = [(params[i] * torch.as_tensor(g).to(params[i])).sum() for i, g in reversed(grads)]
    sum(terms).backward()


class Reference:
    def __init__(self, clip, skips):
        self.weights = [np.zeros(size) for size in SIZES]
        self.clip, self.skips, self.last = clip, skips, {}

    def step(self, grads):
        order, sums, total, elements = (), {}, 0.0, 0
        for i, grad in grads:
            order, elements = (*order, i), elements + grad.size
            total = sums[order] = total + (grad**2).sum()
            share = self.last.get(order) or elements / sum(SIZES)
            norm = math.sqrt(total / share if self.clip == "running" else (grad**2).sum())
            if math.isfinite(total) or not self.skips:
                self.weights[i] -= grad * (LIMIT / norm if LIMIT < norm < math.inf else 1)
        if math.isfinite(total):
            self.last = {key: value / total for key, value in sums.items() if total > 0}
        return math.sqrt(total), self.skips and not math.isfinite(total)


def check(device, clip, skips, steps, dtype=torch.float64, **tolerances):
    params = [torch.zeros(n, dtype=dtype, device=device, requires_grad=True) for n in SIZES]
    opt = ot.SGD(params, 1.0, max_grad_norm=LIMIT, skip_nonfinite=skips)
    reference, rng = Reference(clip, skips), np.random.default_rng(0)
    for step in steps:
        grads = [(i, scale * rng.normal(size=SIZES[i])) for i, scale in step]
        with opt.step_in_backward(clip):
            backward(params, grads)
            opt.step()
        norm, skipped = reference.step(grads)
        assert opt.last_step.grad_norm.dtype == dtype
        assert float(opt.last_step.grad_norm) == pytest.approx(norm, nan_ok=True)
        assert bool(opt.last_step.skipped) == skipped
        for param, weight in zip(params, reference.weights, strict=True):
            actual = param.detach().cpu().double()
            assert_close(actual, torch.from_numpy(weight), equal_nan=True, **tolerances)


@pytest.mark.parametrize("skips", [False, True])
@pytest.mark.parametrize("clip", ["running", "per_tensor"])
def test_spikes_zeros_bad_gradients_and_a_new_order(device, clip, skips):
    usual = [(i, 0.05 * (i + 1)) for i in range(6)]

    def with_scale(position, scale):
        return [(i, scale if i == position else own) for i, own in usual]

    steps = [usual, usual, with_scale(4, 100), usual, with_scale(0, 0), usual]
    steps += [[(i, 0) for i in range(6)], usual, usual[:2] + usual[:1:-1], usual, usual[1:], usual]
    steps += [with_scale(2, math.inf), usual, with_scale(3, math.nan), usual]
    check(device, clip, skips, steps, rtol=1e-12, atol=1e-13)
    check(device, clip, skips, steps, torch.float32, rtol=1e-5, atol=1e-6)


_GRADIENT = st.tuples(st.integers(0, 5), st.sampled_from([0, 1e-3, 0.1, 1, 1e4, math.nan]))
_STEP = st.lists(_GRADIENT, min_size=1, unique_by=lambda pair: pair[0])


@hypothesis.given(st.lists(st.tuples(_STEP, st.integers(1, 2)), min_size=1, max_size=4))
def test_any_sequence_of_steps(runs):
    steps = [step for step, repeats in runs for _ in range(repeats)]
    check("cpu", "running", True, steps, rtol=1e-11, atol=1e-13)


def test_steady_gradients_are_clipped_exactly_from_the_second_step():
    params = [torch.zeros(size, dtype=torch.float64, requires_grad=True) for size in SIZES]
    opt = ot.SGD(params, 0.0, max_grad_norm=LIMIT)
    with opt.step_in_backward("running"):
        for scale in (1, 50):
            backward(params, [(i, np.full(n, scale * (i + 1.0))) for i, n in enumerate(SIZES)])
            opt.step()
            opt.param_groups[0]["lr"] = 1.0
    assert float(torch.cat(params).detach().norm()) == pytest.approx(LIMIT, rel=1e-12)


def test_a_skip_leaves_a_schedule_free_group_uncounted():
    param = torch.ones(3, requires_grad=True)
    opt = ot.AdamWScheduleFree([param], skip_nonfinite=True)
    with opt.step_in_backward():
        for scale in (1, math.nan, 1):
            (param * scale).sum().backward()
            opt.step()
    assert opt.param_groups[0]["k"] == opt.state[param]["step"] == 2


def test_the_history_is_saved_and_a_damaged_one_is_refused(device):
    expected, first, resumed = (make("SGD", device, lr=0.1, max_grad_norm=0.1) for _ in range(3))
    with expected[1].step_in_backward("running"):
        train(*expected, [0, 2, 4, 6])
    with first[1].step_in_backward("running"):
        train(*first, [0, 2])
    saved = through_a_file([part.state_dict() for part in first])
    with resumed[1].step_in_backward("running"):
        train(*resumed, [1])
        for part, state in zip(resumed, saved, strict=True):
            part.load_state_dict(state)
        train(*resumed, [4, 6])
    assert_same_run(resumed, expected)

    for damaged in ([1.0], [1.0, 2.0], [1.0, math.nan], "history"):
        saved[1]["param_groups"][0]["clip_history"] = damaged
        with pytest.raises(ValueError, match="clip_history is damaged"):
            resumed[1].load_state_dict(saved[1])
    del saved[1]["param_groups"][0]["clip_history"]
    resumed[1].load_state_dict(saved[1])
    assert not any(resumed[1].state_dict()["param_groups"][0]["clip_history"])


@needs_gpu
@pytest.mark.parametrize("offload", [None, "state"])
def test_a_whole_step_replays_from_a_cuda_graph(offload):
    def run(replays):
        torch.manual_seed(0)
        model = torch.nn.Sequential(*(torch.nn.Linear(600, 600) for _ in range(3))).cuda()
        opt = ot.AdamW(model.parameters(), max_grad_norm=0.1, offload=offload)
        x, graph = torch.randn(8, 600, device="cuda"), torch.cuda.CUDAGraph()

        def step():
            model(x).square().sum().backward()
            opt.step()

        with opt.step_in_backward("running"):
            step()
            if replays:
                with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
                    step()
            for _ in range(3):
                graph.replay() if replays else step()
        torch.cuda.synchronize()
        return model, opt

    with torch.cuda.stream(torch.cuda.Stream()):
        assert_same_run(run(True), run(False))
