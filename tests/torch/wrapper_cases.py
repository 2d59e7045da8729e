"""What each rank runs to check single cases of other libraries' wrappers, beside table_cases.py."""

import gc
import math
import os
import sys
import weakref
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing import assert_close

import layouts_of_ranks as layouts
import optimcore as oc
import optimcore.torch as ot
from shards import end_rank, start_rank, whole

DEVICE, FOLDER, RANK, RANKS = sys.argv[2], Path(sys.argv[3]), int(sys.argv[4]), int(sys.argv[5])


def with_gradient(values, mesh, placement):
    spread = partial(
        distribute_tensor, device_mesh=mesh, placements=[placement], src_data_rank=None
    )
    values = torch.as_tensor(values, dtype=torch.float32, device=DEVICE)
    param = nn.Parameter(spread(torch.zeros_like(values)))
    param.grad = spread(values)
    return param


def train(run, steps):
    for step in steps:
        run.backward(step)
        run.step()
    return run.weights()


def check_ranks_that_differ_at_the_first_step():
    def listed():
        named = [
            (name, with_gradient(torch.eye(4) + i, MESH, Shard(0))) for i, name in enumerate("ab")
        ]
        return named[:: -1 if RANK else 1]

    for rule in (ot.Muon, ot.Adafactor, ot.LAMB):
        with pytest.raises(RuntimeError, match="names, shapes, layouts or order"):
            rule(named := listed()).step()
        assert not any(whole(param).any() for _, param in sorted(named))
    opt = ot.SGD(listed(), max_grad_norm=1)  # It needs only the sum of all squares.
    opt.step()
    assert opt.last_step.grad_norm.item() == pytest.approx(math.sqrt(4 + 12 + 16))
    for options in ({"lr": 0.1 + RANK}, {"max_grad_norm": 1 if RANK else None}):
        with pytest.raises(RuntimeError, match="differ in their options"):
            ot.SGD(listed(), **options).step()


def check_a_partial_gradient_that_one_rank_lacks():
    params = [with_gradient([3, 4], MESH, Shard(0)), with_gradient([12], MESH, Replicate())]
    opt, errors = ot.SGD(params, lr=1, max_grad_norm=6.5), 0
    for lacks in (RANK, False, RANK, False):
        part = torch.tensor([12 / RANKS], device=DEVICE)
        params[1].grad = None if lacks else DTensor.from_local(part, MESH, [Partial()])
        try:
            opt.step()
        except RuntimeError:
            errors += 1
    assert (errors, torch.cat(list(map(whole, params))).tolist()) == (2, [-3, -4, -12])


def check_one_norm_for_two_optimizers():
    params = [with_gradient([3, 4], MESH, Shard(0)), with_gradient([12, 0], MESH, Shard(0))]
    with pytest.raises(ValueError, match=r"clip_grad_norm_\(parameters, math.inf\)"):
        oc.global_norm([param.grad for param in params])
    if RANK == 1:
        params[1].grad = None  # Its shard is zero.
    assert ot.clip_grad_norm_(params, math.inf) == 13
    opt = ot.SGD(params[:1], lr=1, max_grad_norm=6.5)
    opt.step(grad_norm=ot.clip_grad_norm_(params, math.inf))
    assert whole(params[0]).tolist() == [-1.5, -2]


def check_freeing_gradients(layout):
    """In backward and on the host, a run has the bits of an ordinary one."""
    for rule in (ot.AdamW, ot.Muon):
        expected = train(layout(DEVICE, rule), range(3))
        assert_close(
            train(layout(DEVICE, partial(rule, offload="all")), range(3)), expected, rtol=0, atol=0
        )
        # A pipeline's schedule scales gradients after our hooks have run.
        if layout is not layouts.Pipeline:
            run = layout(DEVICE, rule)
            run.opt.step_in_backward()
            assert_close(train(run, range(3)), expected, rtol=0, atol=0)


def check_hsdp_frees_gradients_in_backward():
    model = nn.Sequential(*(nn.Linear(16, 16, bias=False) for _ in range(6))).to(DEVICE)
    layouts.fully_shard(
        model, dist.init_device_mesh(DEVICE, (2, RANKS // 2), mesh_dim_names=("a", "b"))
    )
    memory, held = [], []

    def note(param):
        held.append(sum(not earlier.expired() for earlier in memory))
        memory.append(StorageWeakRef(param.grad.to_local().untyped_storage()))

    for param in model.parameters():
        param.register_post_accumulate_grad_hook(note)
    opt = ot.AdamW(model.parameters())
    with opt.step_in_backward():
        model(torch.ones(2, 16, device=DEVICE)).sum().backward()
        opt.step()
    assert len(held) == 6
    assert max(held) <= 2, held  # gloo's threads may let go of one a little late.


def check_fsdps_own_offloading_in_backward():
    class Offloaded(layouts.FSDP2):
        def wrap(self, _):
            torch.manual_seed(0)
            model = nn.Sequential(nn.Linear(8, 2048), nn.Linear(2048, 2048), nn.Linear(2048, 4))
            return layouts.fully_shard(
                model.double(), self.mesh(), offload_policy=fsdp.CPUOffloadPolicy()
            )

        def weights(self):
            return [param.to_local().detach().clone() for param in self.model.parameters()]

    expected, run = (Offloaded(DEVICE, ot.AdamW) for _ in range(2))
    run.opt.step_in_backward()
    assert_close(train(run, range(3)), train(expected, range(3)), rtol=0, atol=0)


def check_accelerates_swap():
    from accelerate.utils import fsdp2_switch_optimizer_parameters

    model = layouts.network(DEVICE)
    opt = ot.AdamW(model.parameters(), offload="all")
    originals = list(map(weakref.ref, model.parameters()))
    for i, param in enumerate(opt.param_groups[0]["params"]):  # As `Accelerator.prepare` does.
        opt.param_groups[0]["params"][i] = torch.empty(1, dtype=param.dtype)
        opt.param_groups[0]["params"][i].data_ptr = i
    del param
    layouts.fully_shard(model, MESH)
    fsdp2_switch_optimizer_parameters(opt, dict(enumerate(model.parameters())))
    gc.collect()
    assert all(original() is None for original in originals)
    assert all(param._post_accumulate_grad_hooks for param in model.parameters())
    model(torch.ones(2, 8, device=DEVICE).double()).sum().backward()
    opt.step()
    assert len(opt.state) == 8


def two_ranks():
    check_ranks_that_differ_at_the_first_step()
    check_a_partial_gradient_that_one_rank_lacks()
    check_one_norm_for_two_optimizers()
    check_freeing_gradients(layouts.FSDP2)
    check_hsdp_frees_gradients_in_backward()
    check_accelerates_swap()
    if DEVICE == "cuda":
        check_fsdps_own_offloading_in_backward()


def four_ranks():
    mesh = dist.init_device_mesh(DEVICE, (2, 2), mesh_dim_names=("stages", "shards"))
    param = with_gradient([1] * 8, mesh["shards"], Shard(0))
    for group in ("world", mesh.get_group("stages")):
        opt = ot.SGD([param], max_grad_norm=1, shard_group=group)
        opt.step()
        assert opt.last_step.grad_norm == ot.clip_grad_norm_(param, 9, shard_group=group) == 4
    with pytest.raises(ValueError, match="one rank for each part of the model"):
        ot.SGD([param, torch.zeros(1)], max_grad_norm=1, shard_group="world").step()
    for layout in (layouts.HSDP, layouts.Pipeline):
        check_freeing_gradients(layout)


def in_the_trainer():
    import accelerate
    import transformers

    from optimcore.transformers import attach
    from trainer_runs import make, outcome

    layouts.import_deepspeed(DEVICE)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", LOCAL_WORLD_SIZE="1")
    make(FOLDER, DEVICE).model.save_pretrained(FOLDER / "model")
    dist.barrier()

    def sharded(_, *arguments, **options):
        config = transformers.distributed.DistributedConfig(fsdp_size=RANKS)
        model = transformers.LlamaForCausalLM.from_pretrained(
            FOLDER / "model", distributed_config=config, use_kernels=False
        )
        return transformers.Trainer(model, *arguments, **options)

    runs = []
    for in_backward in (False, True):
        trainer = make(FOLDER, DEVICE, kind=sharded, save_strategy="no", max_grad_norm=0)
        if hasattr(trainer, "is_distributed_loading_by_transformers"):  # Older Trainers cannot.
            runs.append(list(map(whole, outcome(attach(trainer, in_backward=in_backward))[1])))
    assert_close(runs[:1], runs[1:], rtol=0, atol=0)

    run = layouts.DeepSpeed(2, 0, DEVICE, partial(ot.AdamW, ema_decay=0.5))
    train(run, [0])
    for refused in (lambda: run.opt.ema, run.opt.swap_ema().__enter__):
        with pytest.raises(RuntimeError, match="DeepSpeed has replaced them"):
            refused()
    with pytest.raises(RuntimeError, match="DeepSpeed has replaced them"):
        layouts.DeepSpeed(3, 0, DEVICE, ot.AdamWScheduleFree).opt.eval()

    accelerate.state.AcceleratorState._reset_state(True)
    config = layouts.deepspeed_config(
        2, gradient_accumulation_steps="auto", train_micro_batch_size_per_gpu="auto"
    )
    config["optimizer"] = {"type": "AdamW", "params": {"lr": 0.01, "torch_adam": True}}
    trainer = attach(make(FOLDER, DEVICE, deepspeed=config, save_strategy="no"), "Lion")
    with pytest.raises(RuntimeError, match='delete the "optimizer" block'):
        trainer.train()


if __name__ == "__main__":
    MESH = start_rank(DEVICE, FOLDER / f"{sys.argv[1]}.store", RANK, RANKS)
    globals()[sys.argv[1]]()
    end_rank()
