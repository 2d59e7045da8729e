"""What each of two ranks runs to check, or to write, distributed checkpoints of earlier releases.

The case `write` needs the release's commit in RELEASE, and that release installed. It saves each
run after three steps, and the weights that it reaches two steps later.
"""

import os
import sys
from pathlib import Path

import pytest
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close

import optimcore.torch as ot
import released
from shards import end_rank, start_rank

FOLDER, RANK, RANKS = Path(sys.argv[3]), int(sys.argv[4]), int(sys.argv[5])
INT8 = {"state_dtype": "int8"}
RUNS = {
    "AdamW": ("AdamW", {"max_grad_norm": 1.0, "ema_decay": 0.5}),
    "int8": ("AdamW", INT8),
    "amsgrad": ("Adam", INT8 | {"amsgrad": True}),
    "Muon": ("Muon", {}),
    "muon_groups": ("Muon", {}),
    "AdEMAMix": ("AdEMAMix", INT8 | {"min_8bit_size": 0}),
    "Prodigy": ("Prodigy", {"d0": 1.0}),
    "nearest": ("AdamWScheduleFree", {"weight_update": "nearest"}),
}
#: Their keys are not those that an optimizer has now.
WITH_OTHER_KEYS = ("amsgrad", "muon_groups", "AdEMAMix")


def start(name):
    model = fully_shard(released.regrouped_model(), mesh=MESH)
    rule, options = RUNS[name]
    params = ot.muon_groups(model) if name == "muon_groups" else model.parameters()
    return model, getattr(ot, rule)(params, lr=0.01, **options)


def train(model, opt, steps):
    released.train_model(model, opt, steps)
    return [param.detach().full_tensor() for param in model.parameters()]


def checkpoint(model, opt):
    return dict(zip(("model", "optimizer"), states.get_state_dict(model, opt), strict=True))


def write():
    os.chdir(FOLDER)  # A checkpoint records the path that it is given.
    saved = {}
    for name in (name for name, (rule, _) in RUNS.items() if hasattr(ot, rule)):
        train(*(run := start(name)), released.BEFORE)
        dcp.save(checkpoint(*run), checkpoint_id=name)
        files = {path.name: path.read_bytes() for path in Path(name).iterdir()}
        saved[name] = files, train(*run, released.AFTER)
    if RANK == 0:
        released.save("torch", f"format1_distributed_{os.environ['RELEASE']}", saved)


def load_as_torch_does(model, opt, folder, is_partial=False):
    state = checkpoint(model, opt)
    dcp.load(
        state, checkpoint_id=folder, planner=dcp.DefaultLoadPlanner(allow_partial_load=is_partial)
    )
    states.set_state_dict(
        model, opt, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )


def load_by_its_own_keys(model, opt, folder):
    dcp.load({"model": states.get_model_state_dict(model)}, checkpoint_id=folder)
    ot.load_distributed(model, opt, folder)


def check():
    for release in ("cb28d89", "afd84a4"):
        for name, (files, later) in released.load(
            "torch", f"format1_distributed_{release}"
        ).items():
            folder = FOLDER / release / name
            for file, content in files.items() if RANK == 0 else ():
                folder.mkdir(parents=True, exist_ok=True)
                (folder / file).write_bytes(content)
            dist.barrier()
            for load in [
                load_by_its_own_keys,
                *[load_as_torch_does] * (name not in WITH_OTHER_KEYS),
            ]:
                load(*(run := start(name)), folder)
                # The noise that rounds int8 state has changed. A fresh state would be 0.01 off.
                tolerance = 2e-3 if "state_dtype" in RUNS[name][1] else 1e-5
                assert_close(train(*run, released.AFTER), later, rtol=0, atol=tolerance, msg=name)
            if name in WITH_OTHER_KEYS:
                with pytest.raises(
                    (dcp.CheckpointException, ValueError), match=r"load_distributed|key"
                ):
                    load_as_torch_does(*start(name), folder)
                with pytest.raises((dcp.CheckpointException, ValueError), match="load_distributed"):
                    load_as_torch_does(*start(name), folder, is_partial=True)


if __name__ == "__main__":
    MESH = start_rank("cpu", FOLDER / f"{sys.argv[1]}.store", RANK, RANKS)
    globals()[sys.argv[1]]()
    end_rank()
