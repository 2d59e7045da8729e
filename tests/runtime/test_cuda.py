"""Streams, graphs and devices."""

import numpy as np
import pytest
import torch

import optimcore as oc
from libraries import BF16, CUPY, F32, TORCH_CUDA, assert_same_bits, host, needs_gpu, random_arrays
from processes import python
from reference import STATEFUL, config_id

pytestmark = needs_gpu
every_rule = pytest.mark.parametrize(("rule", "options"), STATEFUL, ids=config_id)

# Enough tensors that their table takes several launches.
SHAPES = [(300, 1000), *[(17,)] * 600]


def test_a_new_threads_first_call_uses_only_the_arrays_gpu():
    code = """if True:
        import threading, torch, optimcore as oc
        gpus = range(torch.cuda.device_count())
        p = torch.ones(4, device=gpus[-1])
        thread = threading.Thread(target=oc.clip_, args=(p, 0.5))
        thread.start()
        thread.join()
        assert p.tolist() == [0.5] * 4
        assert list(filter(torch._C._cuda_hasPrimaryContext, gpus)) == [gpus[-1]]
    """
    result = python("-c", code)
    assert result.returncode == 0, result.stderr


def stall():
    """Keeps the current stream busy for a good part of a second."""
    torch.cuda._sleep(400_000_000)


def make(xp, rule, options, dtype=F32):
    params, grads = (xp.arrays(random_arrays(seed, SHAPES, dtype)) for seed in (0, 1))
    options = options | {"lr": xp.array(0.01), "max_grad_norm": 1.0, "skip_nonfinite": True}
    return params, grads, getattr(oc, rule)(params, **options)


@every_rule
def test_a_step_on_a_side_stream_is_ordered_and_does_not_wait(rule, options):
    expected, grads, eager = make(TORCH_CUDA, rule, options)
    params, _, opt = make(TORCH_CUDA, rule, options)
    late = [torch.zeros_like(g) for g in grads]
    scale = TORCH_CUDA.array(2)
    for _ in range(3):
        eager.step(grads, grad_scale=scale)
    torch.cuda.synchronize()
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        opt.step(grads, grad_scale=scale)  # Fills this stream's pool of memory.
        torch._foreach_copy_(late, late)
        stall()
        stalled = side.record_event()
        torch._foreach_copy_(late, grads)
        opt.step(late, grad_scale=scale)
        opt.step(late, grad_scale=scale)
        assert not stalled.query()
    side.synchronize()
    assert_same_bits(params, expected)


def test_cupys_current_stream_is_used():
    cupy = CUPY.module
    p, g = cupy.zeros(1000, F32), cupy.zeros(1000, F32)
    opt = oc.SGD(p, lr=1)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as side:
        with torch.cuda.stream(torch.cuda.ExternalStream(side.ptr)):
            stall()
        g.fill(2)
        opt.step(g)
        side.synchronize()
    assert np.all(host(p) == -2)


def test_libraries_on_different_streams_are_ordered():
    p, g = CUPY.module.zeros(1000, F32), torch.zeros(1000, device="cuda")
    opt = oc.SGD(p, lr=1)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        stall()
        g.fill_(2)
        opt.step(g)
        g.fill_(100)
    assert np.all(host(p) == -2)


def capture_with_torch(work):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = work()
    return graph.replay, result


def capture_with_cupy(work):
    CUPY.module.cuda.Device().synchronize()
    with CUPY.module.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        result = work()
        graph = stream.end_capture()
    return graph.launch, result


@every_rule
@pytest.mark.parametrize(
    ("xp", "capture"),
    [(TORCH_CUDA, capture_with_torch), (CUPY, capture_with_cupy)],
    ids=["torch", "cupy"],
)
def test_a_graph_replays_with_a_changing_lr(xp, capture, rule, options):
    expected, grads, eager = make(xp, rule, options, BF16)
    params, _, opt = make(xp, rule, options, BF16)
    replay, info = capture(lambda: opt.step(grads))
    for step in range(10):
        for target in (opt.lr, eager.lr):
            xp.assign(target, 0.1 / (step + 1))
        xp.assign(grads[5], np.full(17, np.nan if step == 4 else step))
        replay()
        assert_same_bits(list(info), list(eager.step(grads)))
    assert_same_bits(params, expected)
    assert_same_bits(opt.state_dict(), eager.state_dict())
    assert int(opt.step_count) == 9


@pytest.mark.parametrize(
    ("xp", "capture"),
    [(TORCH_CUDA, capture_with_torch), (CUPY, capture_with_cupy)],
    ids=["torch", "cupy"],
)
def test_an_accumulator_counts_each_replay(xp, capture):
    grad = xp.array([1])
    total = oc.GradAccumulator(grad)
    add, _ = capture(lambda: total.add(grad, weight=2))
    take_mean, mean = capture(total.mean)
    add(), add(), total.add(grad), take_mean()
    assert_same_bits([total.sum(), total.mean(), mean], xp.arrays([[5], [1], [1]]))
    reset, _ = capture(total.reset)
    reset(), add()
    assert_same_bits([total.sum(), total.mean()], xp.arrays([[2], [1]]))


def test_one_call_is_on_one_device():
    on_gpu, on_cpu = torch.zeros(2, device="cuda"), torch.zeros(2, pin_memory=True)
    with pytest.raises(ValueError, match=r"grads\[0\] must be on cuda:0 like params\[0\], got cpu"):
        oc.SGD([on_gpu]).step([on_cpu])
    with pytest.raises(ValueError, match="lr must be on cpu"):
        oc.SGD([on_cpu], lr=on_gpu[0])
    opt = oc.Adam([on_cpu])
    on_cpu.data = on_gpu
    with pytest.raises(ValueError, match="must be on cpu with its state"):
        opt.step([torch.ones_like(on_gpu)])


def test_memory_beyond_the_state_is_small():
    params, grads = ([torch.randn(2**20, device="cuda") for _ in range(32)] for _ in range(2))
    weights = sum(p.nbytes for p in params)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    oc.AdamW(params, max_grad_norm=1.0).step(grads)
    assert 2 * weights <= torch.cuda.max_memory_allocated() - before < 2.01 * weights


GRADIENT_CALLS = {
    "clip": lambda g, c: oc.clip(g, c),
    "global": lambda g, c: oc.clip_by_global_norm(g, c, ord=3),
    "rms": lambda g, c: oc.clip_by_block_rms(g, c),
    "adaptive": lambda g, c: oc.adaptive_grad_clip(g, g, c),
    "per_example": lambda g, c: oc.per_example_global_norm_clip(g, c)[0],
    "per_layer": lambda g, c: oc.per_example_layer_norm_clip(g, c)[0],
    "group_norm": lambda g, c: [oc.group_norm((g[0] + c).view(1, 8, -1), 2, activation="silu")],
}


@pytest.mark.parametrize("name", GRADIENT_CALLS)
def test_other_calls_never_wait_and_so_replay_with_a_changing_limit(name):
    grads = TORCH_CUDA.arrays(random_arrays(0, [(8, 30_000), (8, 3)]))
    limit = TORCH_CUDA.array(1)
    GRADIENT_CALLS[name](grads, limit)
    replay, results = capture_with_torch(lambda: GRADIENT_CALLS[name](grads, limit))
    for value in (0.5, 0.01):
        limit.fill_(value)
        replay()
        assert_same_bits(results, GRADIENT_CALLS[name](grads, limit))


def test_eager_steps_on_two_streams_mix_with_replays():
    expected, grads, eager = make(TORCH_CUDA, "LAMB", {})
    params, _, opt = make(TORCH_CUDA, "LAMB", {})
    opt.step(grads)
    replay, _ = capture_with_torch(lambda: opt.step(grads))
    for stream in [torch.cuda.Stream(), torch.cuda.default_stream()] * 2:
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            replay()
            opt.step([g.clone() for g in grads])
    torch.cuda.synchronize()
    for _ in range(9):
        eager.step(grads)
    assert_same_bits(params, expected)
