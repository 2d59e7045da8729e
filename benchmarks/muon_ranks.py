"""Muon's step on one of several GPUs, under DDP and FSDP2. It needs only one GPU.

The other ranks are those of torch's fake process group, and transfers move nothing. So this is a
rank's own time, and its results cannot be checked here. The slowest rank is then timed again with a
simulated link, which holds a transfer's stream for as long as its bytes would take to arrive.
"""

import argparse
import importlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import product
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor
from torch.testing._internal.distributed.fake_pg import FakeStore

import optimcore.torch

from .muon import hidden_matrices
from .operation import OURS, Contender, Data, Tensor, is_installed
from .timing import median_seconds

OPTIONS = {"lr": 0.02, "weight_decay": 0.1}
#: By the way of spreading the model, and then by the package.
OPTIMIZERS: dict[str, dict[str, Callable[..., Any]]] = {
    "DDP": {
        OURS: partial(optimcore.torch.Muon, replica_group="world"),
        f"{OURS}-undivided": optimcore.torch.Muon,
        "muon": lambda *params, **options: importlib.import_module("muon").Muon(*params, **options),
    },
    "FSDP2": {OURS: optimcore.torch.Muon},
}
#: Owners are dealt out from rank 0 on, so no later rank has more work than these.
MOST_RANKS_TIMED = 8


class Link:
    """Stands in for the transfers: it counts the bytes that would reach this rank, and takes time
    for them at `bytes_per_second`."""

    def __init__(self) -> None:
        self.received, self.bytes_per_second = 0, float("inf")
        #: Whether an all-to-all delivers what was sent. That stays in the buffer for later steps,
        #: which matters because a GPU multiplies zeros faster.
        self.delivers = False
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        for _ in range(2):
            start.record()
            torch.cuda._sleep(10**8)
            end.record()
            end.synchronize()
        self._cycles_per_second = 1e11 / start.elapsed_time(end)

    def _carry(self, name: str, target: Any, *others: Any, **_: Any) -> None:
        size = sum(x.nbytes for x in target) if isinstance(target, list) else target.nbytes
        if name == "broadcast":
            size *= others[0] != dist.get_rank()
        else:
            size -= size // dist.get_world_size()
        self.received += size
        if cycles := int(size / self.bytes_per_second * self._cycles_per_second):
            torch.cuda._sleep(cycles)
        if self.delivers and name == "all_to_all_single":
            target.copy_(others[0])

    @contextmanager
    def installed(self) -> Iterator[None]:
        names = "all_to_all_single all_gather all_gather_single all_gather_into_tensor broadcast"
        carriers: dict[str, Any] = {name: partial(self._carry, name) for name in names.split()}
        with mock.patch.multiple(dist, create=True, **carriers):
            yield


@contextmanager
def stepping(layout: str, name: str, model: str, rank: int, ranks: int) -> Iterator[Contender]:
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=ranks)
    data = Data(hidden_matrices(model), "cuda", torch.float32)
    mesh = dist.init_device_mesh("cuda", (ranks,))

    def spread(tensor: Tensor) -> Tensor:
        is_whole = layout == "DDP"
        return (
            tensor if is_whole else distribute_tensor(tensor, mesh, [Shard(0)], src_data_rank=None)
        )

    params = [torch.nn.Parameter(spread(weight)) for weight in data.params()]
    for param, grad in zip(params, data.grads(), strict=True):
        param.grad = spread(grad)
    opt = OPTIMIZERS[layout][name](params, **OPTIONS)
    yield Contender(lambda: opt.step() or params)
    dist.destroy_process_group()


def measure(link: Link, contender: Contender, speed: float) -> tuple[float, int, int]:
    """A step's milliseconds, the bytes that it receives, and those that it borrows."""
    link.bytes_per_second, link.delivers = float("inf"), True
    for _ in range(2):
        contender.call()
    link.bytes_per_second, link.delivers, link.received = speed, False, 0
    torch.cuda.reset_peak_memory_stats()
    contender.call()
    received = link.received
    scratch = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    return 1e3 * median_seconds({"": contender}, "cuda", 3)[""], received, scratch


def report(link: Link, layout: str, name: str, model: str, ranks: int, links: list[float]) -> str:
    found = []
    for rank in range(1 if name.endswith("undivided") else min(ranks, MOST_RANKS_TIMED)):
        with stepping(layout, name, model, rank, ranks) as contender:
            found.append((*measure(link, contender, float("inf")), rank))
    own, received, scratch, slowest = max(found)
    text = f"{own:7.2f} ms, receives {received / 1e6:5.0f} MB, borrows {scratch / 2**20:4.0f} MiB"
    with stepping(layout, name, model, slowest, ranks) as contender:
        for speed in links if received else ():
            ms = measure(link, contender, speed * 1e9)[0]
            bound = max(own, received / speed / 1e6)
            text += f" | {speed:.0f} GB/s: {ms:6.2f} ms, {ms / bound:.2f} of {bound:.2f}"
    return text


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.muon_ranks", description=__doc__)
    parser.add_argument("--models", nargs="+", default=["gpt2", "llama_1b"])
    parser.add_argument("--ranks", nargs="+", type=int, default=[8])
    parser.add_argument("--links", nargs="*", type=float, default=[300, 40], help="in GB/s")
    parser.add_argument("--peers", nargs="*", help="default: all installed")
    args = parser.parse_args()
    print(torch.cuda.get_device_name(), "- with a link: over the larger of its time and the rank's")
    with (link := Link()).installed():
        for ranks, model, layout in product(args.ranks, args.models, OPTIMIZERS):
            for name in filter(is_installed, OPTIMIZERS[layout]):
                if args.peers is None or name in (*args.peers, OURS):
                    figures = report(link, layout, name, model, ranks, args.links)
                    print(f"{ranks:3} {model:9} {layout:5} {name:19} {figures}", flush=True)


if __name__ == "__main__":
    main()
