"""What accelerate's `Accelerator` says about the ranks."""

import os
import socket
from typing import Any

import torch.distributed as dist

from ..distributed.dtensor import is_dtensor


def is_ddp_on_one_node(trainer: Any) -> bool:
    """Whether all ranks have the whole model and a fast link. All of them must call this."""
    accelerator, model = trainer.accelerator, trainer.model
    ranks: int = accelerator.num_processes
    replicas = getattr(getattr(accelerator, "parallelism_config", None), "dp_replicate_size", ranks)
    is_split = any(map(is_dtensor, model.parameters())) or (getattr(model, "tp_size", 1) or 1) > 1
    is_split = is_split or bool(getattr(model, "_ddp_params_and_buffers_to_ignore", None))
    is_ddp = accelerator.distributed_type.value in ("MULTI_CPU", "MULTI_GPU")
    if ranks == 1 or replicas != ranks or is_split or not is_ddp:
        return False
    if "LOCAL_WORLD_SIZE" in os.environ:
        return int(os.environ["LOCAL_WORLD_SIZE"]) == ranks
    hosts: list[Any] = [None] * ranks
    dist.all_gather_object(hosts, socket.gethostname())
    return len(set(hosts)) == 1
