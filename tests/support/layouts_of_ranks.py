"""One small model under each way of spreading it over ranks, as its users would set that up."""

import os
import sys
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp, pipelining
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import distribute_tensor, parallel, placement_types

from shards import whole


class Poison(nn.Module):
    """Makes the first row of the first weight's gradient NaN, which few ranks hold."""

    is_on = False

    def forward(self, x):
        if Poison.is_on and x.requires_grad:
            x.register_hook(lambda grad: grad.index_fill(1, grad.new_zeros(1).long(), torch.nan))
        return x


def network(device, dtype=torch.float64):
    torch.manual_seed(0)
    first = nn.Sequential(nn.Linear(8, 12), Poison(), nn.Tanh(), nn.Linear(12, 8))
    return nn.Sequential(first, nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 4))).to(device, dtype)


def loss_of(output, _=None):
    return (output - 1).square().mean()


class Run:
    """`make` builds an optimizer from parameters. All ranks get the same batches."""

    #: Whether several ranks hold shards of each parameter.
    has_dtensors = False

    def __init__(self, device, make, dtype=torch.float64):
        self.device, self.dtype = device, dtype
        self.model = self.wrap(network(device, dtype))
        self.opt = self.optimizer(make)

    def mesh(self, *shape):
        return _mesh(self.device, shape or (dist.get_world_size(),))

    def wrap(self, model):
        return model

    def optimizer(self, make):
        return make(self.model.parameters())

    def batch(self, step):
        values = torch.randn(4, 8, generator=torch.Generator().manual_seed(step))
        return values.to(self.device, self.dtype)

    def backward(self, step):
        self.opt.zero_grad()
        loss_of(self.model(self.batch(step))).backward()

    def step(self):
        self.opt.step()

    def weights(self):
        return list(map(whole, self.model.parameters()))


_MESHES = {}


def _mesh(device, shape):
    if shape not in _MESHES:
        names = ("outer", "inner")[: len(shape)]
        _MESHES[shape] = dist.init_device_mesh(device, shape, mesh_dim_names=names)
    return _MESHES[shape]


def fully_shard(model, mesh, **options):
    for module in (*model, model):
        if list(module.parameters()):
            fsdp.fully_shard(module, mesh=mesh, **options)
    return model


class FSDP2(Run):
    has_dtensors = True

    def wrap(self, model):
        return fully_shard(model, self.mesh())


class HSDP(FSDP2):
    def wrap(self, model):
        return fully_shard(model, self.mesh(2, dist.get_world_size() // 2))


class TensorParallel(FSDP2):
    """With four ranks FSDP2 shards the result again, in strides. With two, some are no DTensors."""

    def wrap(self, model):
        plan = {"0.0": parallel.ColwiseParallel(), "0.3": parallel.RowwiseParallel()}
        if dist.get_world_size() == 2:
            return parallel.parallelize_module(model, self.mesh(), plan)
        mesh = self.mesh(2, 2)
        return fully_shard(parallel.parallelize_module(model, mesh["inner"], plan), mesh["outer"])


class Strided(FSDP2):
    """As transformers shards a fused gate and up. A whole twin computes the gradients."""

    def wrap(self, model):
        strided = [placement_types._StridedShard(0, split_factor=2)]
        self.spread = partial(
            distribute_tensor, device_mesh=self.mesh(), placements=strided, src_data_rank=None
        )
        self.twin = model
        return nn.ParameterList(self.spread(param.detach().clone()) for param in model.parameters())

    def backward(self, step):
        for twin, weight in zip(self.twin.parameters(), self.weights(), strict=True):
            twin.data, twin.grad = weight.to(self.device), None
        loss_of(self.twin(self.batch(step))).backward()
        for param, twin in zip(self.model, self.twin.parameters(), strict=True):
            param.grad = self.spread(twin.grad)


class Pipeline(Run):
    """Two stages. With four ranks FSDP2 shards each, and `shard_group` names those ranks too."""

    def wrap(self, model):
        self.has_dtensors = dist.get_world_size() > 2
        mesh = self.mesh(2, dist.get_world_size() // 2)
        self.stage = mesh.get_local_rank("outer")
        own = (
            fully_shard(model[self.stage], mesh["inner"])
            if self.has_dtensors
            else model[self.stage]
        )
        place = torch.empty(0, device=self.device).device
        stage = pipelining.PipelineStage(own, self.stage, 2, place, group=mesh.get_group("outer"))
        self.schedule = pipelining.ScheduleGPipe(stage, 2, loss_of)
        return own

    def optimizer(self, make):
        return make(self.model.parameters(), shard_group="world")

    def backward(self, step):
        self.opt.zero_grad()
        x = self.batch(step)
        self.schedule.step(x) if self.stage == 0 else self.schedule.step(target=x)

    def weights(self):
        full, stages = states.StateDictOptions(full_state_dict=True), [None] * dist.get_world_size()
        own = states.get_model_state_dict(self.model, options=full).values()
        dist.all_gather_object(stages, [weight.cpu() for weight in own])
        return stages[0] + stages[-1]


class FSDP1(Run):
    """With four ranks two hold copies, and `shard_group` names those too."""

    def wrap(self, model):
        place = torch.empty(0, device=self.device).device
        hybrid = {}
        if dist.get_world_size() > 2:
            strategy = fsdp.ShardingStrategy.HYBRID_SHARD
            hybrid = {"sharding_strategy": strategy, "device_mesh": self.mesh(2, 2)}
        return fsdp.FullyShardedDataParallel(model, device_id=place, use_orig_params=True, **hybrid)

    def optimizer(self, make):
        return make(
            self.model.parameters(), shard_group="world" if dist.get_world_size() > 2 else None
        )

    def weights(self):
        with self.model.summon_full_params(self.model, writeback=False):
            return [param.detach().cpu().clone() for param in self.model.parameters()]


class ZeRO(Run):
    def wrap(self, model):
        return nn.parallel.DistributedDataParallel(model)

    def optimizer(self, make):
        return ZeroRedundancyOptimizer(self.model.parameters(), make.func, **make.keywords)


def import_deepspeed(device):
    os.environ.update(DS_ACCELERATOR=device, LOCAL_RANK="0", DS_BUILD_OPS="0")
    os.environ.update(RANK=str(dist.get_rank()), WORLD_SIZE=str(dist.get_world_size()))
    import deepspeed

    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # It would be compiled first.
    return deepspeed


def deepspeed_config(stage, **more):
    sizes = {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000, "sub_group_size": 50}
    return {
        "train_micro_batch_size_per_gpu": 4,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": stage, **sizes},
    } | more


class DeepSpeed(Run):
    """It has two groups, which it steps one at a time, and clips by itself."""

    def __init__(self, stage, limit, device, make):
        super().__init__(device, make, torch.float32)
        self.deepspeed = import_deepspeed(device)
        config = deepspeed_config(stage, gradient_clipping=limit)
        self.engine = self.deepspeed.initialize(
            model=self.model, optimizer=self.opt, config=config
        )[0]

    def optimizer(self, make):
        return make([{"params": part.parameters()} for part in self.model])

    def backward(self, step):
        self.engine.backward(loss_of(self.engine(self.batch(step))))

    def step(self):
        self.engine.step()

    def weights(self):
        with self.deepspeed.zero.GatheredParameters(list(self.model.parameters())):
            return [param.detach().cpu().clone() for param in self.model.parameters()]
