"""torch's data-parallel wrappers and distributed checkpoints, with real ranks on loopback."""

import pytest
import torch
from torch.distributed.checkpoint import state_dict as states

import optimcore.torch as ot
from processes import launch_ranks
from torch_models import network, same, train


def test_two_gloo_ranks(tmp_path):
    launch_ranks(2, lambda rank: ["tests/trainers/sharded_cases.py", tmp_path, rank])


def test_a_full_state_dict_with_int8_state(device):
    runs = [
        (m := network(device, torch.bfloat16), ot.AdamW(m.parameters(), state_dtype="int8"))
        for _ in range(2)
    ]
    train(*runs[0], range(2))
    options = states.StateDictOptions(full_state_dict=True)
    weights, saved = states.get_state_dict(*runs[0], options=options)
    states.set_state_dict(
        *runs[1], model_state_dict=weights, optim_state_dict=saved, options=options
    )
    for run in runs:
        train(*run, [2])
    same(runs[0][0], runs[1][0])


def test_a_shard_group_must_be_one():
    with pytest.raises(TypeError, match="process group or 'world'"):
        ot.SGD([torch.zeros(1)], shard_group="all")
