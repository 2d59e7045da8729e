"""Memory that users can reach, and so move or share behind an optimizer's back."""

import numpy as np
import pytest
import torch

import optimcore as oc
import optimcore.torch as ot


def fill_freed_memory():
    """Tensors that take over any blocks which were just freed, and so show a write to those."""
    return [torch.full((size,), 7, dtype=torch.uint8) for size in (1, 4, 8, 64) for _ in range(64)]


@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 9, "skip_nonfinite": True}])
def test_a_steps_results_may_go_on_a_multiprocessing_queue(options):
    p = torch.zeros(2)
    p.grad = torch.ones(2)
    plain, opt = oc.SGD([p], lr=1, **options), ot.SGD([p], lr=1, **options)
    queue = torch.multiprocessing.get_context("spawn").SimpleQueue()
    for _ in range(3):
        opt.step()
        queue.put((opt.last_step, plain.step([p.grad])))
        assert not any(info.skipped for info in queue.get())
        bystanders = fill_freed_memory()
        opt.step()
        plain.step([p.grad])
        assert all((tensor == 7).all() for tensor in bystanders)
    assert p.tolist() == [-12, -12]


def test_the_average_may_move_to_shared_memory():
    opt = oc.SGD([torch.zeros(100_000)], lr=1, ema_decay=0.5)
    opt.step([torch.ones(100_000)])
    shared = opt.ema[0].share_memory_()
    opt.step([torch.ones(100_000)])
    assert (shared == -1.25).all()
    assert (opt.state_dict()["params[0].ema"] == -1.25).all()


def test_an_average_whose_memory_was_freed_is_refused():
    p = torch.zeros(4)
    opt = oc.SGD([p], lr=1, ema_decay=0.5)
    opt.step([torch.ones(4)])
    opt.ema[0].untyped_storage().resize_(0)
    for call in (lambda: opt.step([torch.ones(4)]), opt.state_dict, opt.reset):
        with pytest.raises(ValueError, match="ema has no memory"):
            call()
    assert p.tolist() == [-1] * 4


def test_an_mlx_array_is_not_written_to_as_its_copies_would_change():
    class Array:
        __module__ = "mlx.core"

        def __dlpack__(self, **options):
            return values.__dlpack__(**options)

    values = np.zeros(2, np.float32)
    with pytest.raises(ValueError, match="numpy"):
        oc.SGD([Array()], lr=1).step([np.ones(2, np.float32)])
    assert values.tolist() == [0, 0]
