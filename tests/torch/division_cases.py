"""What each rank runs to check that Muon's ranks divide the work and still match one process."""

import itertools
import os
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed import fsdp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh
from torch.testing import assert_close

import layouts_of_ranks as layouts
import optimcore as oc
import optimcore.torch as ot
from optimcore.torch.distributed.dtensor import local
from shards import end_rank, spread, start_rank, whole

DEVICE, FOLDER, RANK, RANKS = sys.argv[2], Path(sys.argv[3]), int(sys.argv[4]), int(sys.argv[5])
OPTIONS = {"lr": 0.05, "max_grad_norm": 0.5, "skip_nonfinite": True, "normuon_beta": 0.8}
EXACT = {"rtol": 1e-8, "atol": 1e-10}
INT8 = {"state_dtype": "int8", "weight_update": "stochastic"}


class Network(nn.Module):
    """Its last matrix never has a gradient."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.fused, self.out = nn.Linear(9, 15), nn.Linear(7, 33)
        self.experts = nn.Parameter(torch.randn(3, 7, 5))
        self.unused = nn.Parameter(torch.randn(4, 4))

    def forward(self, x):
        x = torch.einsum("bei,eoi->bo", self.fused(x).tanh().view(-1, 3, 5), self.experts)
        return self.out(x).square().mean()


def ddp(model):
    return nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)


def sharded(*shape):
    names = ("copies", "shards")[-len(shape) :]
    return partial(
        fsdp.fully_shard, mesh=dist.init_device_mesh(DEVICE, shape, mesh_dim_names=names)
    )


def start(wrap=None, dtype=torch.float64, only_one_matrix=False, **options):
    inner = Network().to(DEVICE, dtype)
    model = wrap(inner) if wrap else inner
    groups = [
        {"params": [inner.fused.weight], "split": (9, 3, 3)},
        {"params": [inner.experts], "batch_axes": 1},
        {"params": [inner.out.weight, inner.unused, inner.fused.bias, inner.out.bias]},
    ]
    for group in groups[:2] if only_one_matrix else ():
        group["use_muon"] = False
    return model, ot.Muon(groups, **OPTIONS | options)


def train(model, opt, steps, is_alone=False):
    """Each rank has its own share of the batch. Step 1 is skipped."""
    for step in steps:
        x = torch.randn(48, 9, generator=torch.Generator().manual_seed(step))
        x = (x if is_alone else x[RANK::RANKS]).to(DEVICE, next(model.parameters()).dtype)
        opt.zero_grad()
        (model(x) * (torch.nan if step == 1 else 1)).backward()
        opt.step()
        assert opt.last_step.skipped == (step == 1)
    return model, opt


def tensors_of(opt):
    params = [param for group in opt.param_groups for param in group["params"]]
    return params + [value for p in params for _, value in sorted(opt.state.get(p, {}).items())]


def assert_as_alone(run, steps, tolerance=EXACT, **options):
    alone = train(*start(**options), range(steps), is_alone=True)
    assert_close(*(list(map(whole, tensors_of(own[1]))) for own in (run, alone)), **tolerance)


def assert_copies_are_equal(opt, shards):
    found = [None] * RANKS
    dist.all_gather_object(found, [local(x).detach().cpu() for x in tensors_of(opt)])
    assert_close(found[RANK], found[RANK % shards], rtol=0, atol=0)


def check_wrapper(wrap, shards, **group):
    for options in ({}, {"only_one_matrix": True}):
        assert_as_alone(train(*start(wrap, **options, **group), range(4)), 4, **options)
    narrow = train(*start(wrap, torch.float32, **group), range(4))
    assert_as_alone(narrow, 4, {"rtol": 0, "atol": 5e-3}, dtype=torch.float32)
    for dtype in (torch.bfloat16, torch.float32):
        assert_copies_are_equal(train(*start(wrap, dtype, **INT8, **group), range(4))[1], shards)


def with_gradients(shapes, dtype=torch.float32, place=lambda x: x):
    torch.manual_seed(0)
    params = [place(torch.randn(shape, dtype=dtype, device=DEVICE)) for shape in shapes]
    for param in params:
        param.grad = place(torch.randn(param.shape, dtype=dtype, device=DEVICE))
    return params


def check_that_results_travel_once(mesh):
    """Also in unequal parts, and with a tensor whose shards are whole matrices."""
    received = []

    def counting(original, target, *others, **options):
        received.append(target.nbytes)
        return original(target, *others, **options)

    for shapes, place, options, sent in [
        ([(64, 64)] * 2 * RANKS, lambda x: x, {"replica_group": "world"}, 1),
        ([(64, 64), (64, 640), (32, 8)], lambda x: x, {"replica_group": dist.group.WORLD}, 1),
        ([(64, 64)] * RANKS, partial(spread, mesh=mesh, dims=[None]), {}, 1),
        ([(RANKS, 8, 8)], partial(spread, mesh=mesh, dims=[0]), {"batch_axes": 1}, 0),
    ]:
        params, expected = with_gradients(shapes, place=place), with_gradients(shapes)
        gather = (
            "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
        )
        names = (gather, "broadcast", "all_to_all_single")
        received.clear()
        with mock.patch.multiple(dist, **{n: partial(counting, getattr(dist, n)) for n in names}):
            ot.Muon(params, **options).step()
        ot.Muon(expected, batch_axes=options.get("batch_axes")).step()
        assert_close(list(map(whole, params)), list(map(whole, expected)), rtol=0, atol=1e-6)
        each = 2 if DEVICE == "cuda" else 4
        assert sum(received) == sent * each * sum(param.numel() for param in params)


def check_that_replicas_share_the_products():
    library = oc._libraries.library_of(oc._libraries.Torch)
    opt = ot.Muon(with_gradients([(6, 6)] * 2 * RANKS), replica_group="world")
    stacks, multiply = set(), library.multiply

    def counting(out, *others):
        stacks.add(len(torch.from_dlpack(out)))
        multiply(out, *others)

    with mock.patch.object(library, "multiply", counting):
        opt.step()
    assert stacks == {2}


def check_many_batches(mesh):
    """Each rank's scratch holds only one of these at a time."""
    shapes = [(8, 2**22 if DEVICE == "cuda" else 2**17 + 2**16)] * 3 * RANKS
    expected = with_gradients(shapes)
    ot.Muon(expected, lr=1).step()
    for dims in ([0], [None]):
        params = with_gradients(shapes, place=partial(spread, mesh=mesh, dims=dims))
        ot.Muon(params, lr=1).step()
        wanted = [local(spread(param, mesh, dims)) for param in expected]
        assert_close(list(map(local, params)), wanted, rtol=0, atol=1e-5)


def check_disagreements():
    def differing(shapes=((4, 6), (6, 4)), change=lambda _: None, **options):
        is_odd = RANK == RANKS - 1
        params = with_gradients(shapes if is_odd else [(4, 6), (6, 4)])
        change(params[0]) if is_odd else None
        return params, ot.Muon(params, replica_group="world", **options if is_odd else {})

    def by_columns(param):
        param.data = param.data.T.contiguous().T

    for message, (params, opt) in [
        ("shapes", differing(shapes=[(6, 4), (4, 6)])),
        ("shapes", differing(shapes=[(4, 6)])),
        ("layouts", differing(change=by_columns)),
        ("their options", differing(ns_steps=3)),
        ("their options", differing(lr=0.5)),
        ("have a gradient", differing(change=lambda p: setattr(p, "grad", None))),
        ("Wrap the model in DDP", differing(change=lambda p: p.grad.mul_(2))),
        ("Wrap the model in DDP", differing(change=lambda p: p.add_(1))),
    ]:
        before = [param.clone() for param in params]
        with pytest.raises(RuntimeError, match=f"nothing was stepped.*{message}"):
            opt.step()
        assert_close(params, before, rtol=0, atol=0)


def check_norms(*kinds):
    for kind, rule, in_backward in itertools.product(kinds, (ot.AdamW, ot.Muon), (False, True)):
        if kind is layouts.FSDP1 and (rule is ot.Muon or in_backward):
            continue
        runs = [each(DEVICE, partial(rule, lr=0.01)) for each in (kind, layouts.Run)]
        if in_backward:
            runs[0].opt.step_in_backward()
        for step, run in itertools.product(range(4), runs):
            run.opt.track_norms = step % 2 == 1
            run.backward(step)
            run.step()
        assert_close(*(run.opt.last_norms for run in runs), **EXACT)


def checkpoint(model, opt):
    return dict(zip(("model", "opt"), get_state_dict(model, opt), strict=True))


def save(name, wrap, **group):
    model, opt = start(wrap, **group)
    checkpoint(model, opt)  # That gives the unused matrix its state too, which a load asks for.
    dcp.save(checkpoint(*train(model, opt, range(3))), checkpoint_id=FOLDER / name)
    assert "replica_group" not in opt.state_dict()["param_groups"][0]


def check_resuming(wrap, **group):
    expected = list(map(whole, train(*start(), range(5), is_alone=True)[0].parameters()))
    for name in ("divided", "undivided", "sharded"):
        model, opt = start(wrap, **group)
        state = checkpoint(model, opt)
        dcp.load(state, checkpoint_id=FOLDER / name)
        set_state_dict(model, opt, model_state_dict=state["model"], optim_state_dict=state["opt"])
        train(model, opt, range(3, 5), is_alone=wrap is None)
        assert_close(list(map(whole, model.parameters())), expected, **EXACT)


def two_ranks():
    check_wrapper(ddp, 1, replica_group="world")
    check_wrapper(sharded(2), 2)
    check_wrapper(sharded(2, 1), 1)
    check_that_results_travel_once(MESH)
    check_many_batches(MESH)
    check_disagreements()
    check_norms(layouts.FSDP2, layouts.HSDP, layouts.FSDP1)
    save("divided", ddp, replica_group="world")
    save("undivided", ddp)
    save("sharded", sharded(2))
    check_resuming(None)


def three_ranks_resume():
    check_wrapper(ddp, 1, replica_group="world")
    check_that_results_travel_once(MESH)
    check_that_replicas_share_the_products()
    check_resuming(ddp, replica_group="world")
    check_resuming(ddp)
    check_resuming(sharded(3))


def four_ranks():
    check_wrapper(ddp, 1, replica_group="world")
    check_wrapper(sharded(2, 2), 2)
    check_norms(layouts.HSDP, layouts.TensorParallel)
    # Copies along two axes, and a mesh whose coordinates are not in the order of its ranks.
    shapes = [(7, 20), (20, 7), (11, 11), (5, 3), (9, 9)]
    ot.Muon(expected := with_gradients(shapes, torch.float64)).step()
    for ranks, dims in itertools.product(
        ([[0, 1], [2, 3]], [[3, 0], [1, 2]]), ([None, None], [None, 1], [0, None], [1, 0])
    ):
        place = partial(spread, mesh=DeviceMesh(DEVICE, ranks), dims=dims)
        ot.Muon(params := with_gradients(shapes, torch.float64, place)).step()
        assert_close(list(map(local, params)), [local(place(x)) for x in expected], **EXACT)


def in_the_trainer():
    from optimcore.transformers import attach
    from trainer_runs import make, outcome

    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", LOCAL_RANK="0")
    os.environ.update(RANK=str(RANK), WORLD_SIZE=str(RANKS))
    results = []
    for on_this_node, options, divides in [
        (RANKS, {}, True),
        (None, {}, True),
        (1, {}, False),
        (RANKS, {"replica_group": None}, False),
    ]:
        os.environ["LOCAL_WORLD_SIZE"] = str(on_this_node or RANKS)
        trainer = attach(make(FOLDER, DEVICE, save_strategy="no"), "Muon", **options)
        if on_this_node is None:  # Then the ranks compare their hosts' names.
            del os.environ["LOCAL_WORLD_SIZE"]
        transfers = ot.distributed.transfers
        with mock.patch.object(transfers, "start", wraps=transfers.start) as started:
            results.append(list(map(whole, outcome(trainer)[1])))
        assert started.called == divides
        assert_close(results[-1], results[0], rtol=0, atol=1e-5)


if __name__ == "__main__":
    MESH = start_rank(DEVICE, FOLDER / f"{sys.argv[1]}.store", RANK, RANKS)
    globals()[sys.argv[1]]()
    end_rank()
