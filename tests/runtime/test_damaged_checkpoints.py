"""A damaged checkpoint of any rule loads whole, or is refused with nothing changed."""

import io
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import optimcore as oc
from language_model import EXACT, RULES, make, train
from libraries import BF16, assert_same_bits, random_arrays
from reference import STATEFUL, config_id, with_average
from torch_models import through_a_file

FILE_ERRORS = (OSError, EOFError, NotImplementedError, zipfile.BadZipFile)
#: None of these leaves a value that could stand for a tensor of state.
DAMAGES = {
    "longer": lambda x: (torch if torch.is_tensor(x) else np).stack([x, x, x]),
    "text": lambda _: "text",
    "nested": lambda x: {"inner": x},
}


def stepped(backend, rule, options, steps):
    params, grads = (backend.arrays(random_arrays(seed, [(9, 8), 5], BF16)) for seed in (0, 1))
    storage = {} if rule in ("Adafactor", "RMSprop", "Adam") else {"state_dtype": "int8"}
    opt = getattr(oc, rule)(params, **with_average(rule, options), **storage)
    for _ in range(steps):
        opt.step(grads)
    return opt


@given(config=st.sampled_from(STATEFUL), data=st.data())
def test_a_damaged_file(backend, config, data):
    saved, opt = stepped(backend, *config, 2).state_dict(), stepped(backend, *config, 1)
    before, file = opt.state_dict(), io.BytesIO()
    np.savez(file, **saved)
    content = bytearray(file.getvalue())
    place = data.draw(st.integers(0, len(content) - 1))
    if data.draw(st.booleans()):
        del content[place:]
    else:
        content[place] ^= 0x10
    try:
        with np.load(io.BytesIO(content)) as archive:
            opt.load_state_dict(archive)
    except (ValueError, TypeError, *FILE_ERRORS):
        saved = before
    assert_same_bits(opt.state_dict(), saved)


@pytest.mark.parametrize(("rule", "options"), STATEFUL, ids=config_id)
def test_each_damaged_entry_of_a_plain_state_dict(backend, rule, options):
    saved, opt = stepped(backend, rule, options, 2).state_dict(), stepped(backend, rule, options, 1)
    before = opt.state_dict()
    for key, value in saved.items():
        without = {k: v for k, v in saved.items() if k != key}
        for damaged in (without, *(saved | {key: damage(value)} for damage in DAMAGES.values())):
            with pytest.raises((ValueError, TypeError)):
                opt.load_state_dict(damaged)
    assert_same_bits(opt.state_dict(), before)


@pytest.mark.parametrize("rule", RULES)
@settings(max_examples=8)
@given(data=st.data())
def test_a_damaged_entry_of_a_torch_state_dict(device, rule, data):
    offload = data.draw(st.sampled_from([None, "state"]))
    model, opt = make(rule, device, torch.bfloat16, state_dtype="int8", offload=offload)
    train(model, opt, [0])
    saved = through_a_file(opt.state_dict())
    train(model, opt, [1])
    before = through_a_file(opt.state_dict())
    state = saved["state"][data.draw(st.sampled_from(sorted(saved["state"])))]
    key = data.draw(st.sampled_from(sorted(state)))
    state[key] = data.draw(st.sampled_from(list(DAMAGES.values())))(state[key])
    with pytest.raises((ValueError, TypeError), match="params"):
        opt.load_state_dict(saved)
    assert_close(opt.state_dict()["state"], before["state"], **EXACT)
    assert opt.state_dict()["param_groups"] == before["param_groups"]


@pytest.mark.parametrize("history", ["text", [1.0], [0.0, "x"], 3, [0.0, -1.0], [0.0, np.nan]])
def test_a_damaged_history_of_the_running_clip(device, history):
    model, opt = make("AdamW", device, max_grad_norm=1.0)
    with opt.step_in_backward("running"):
        train(model, opt, [0])
        saved = through_a_file(opt.state_dict())
        saved["param_groups"][0]["clip_history"] = history
        with pytest.raises(ValueError, match="clip_history"):
            opt.load_state_dict(saved)
        assert train(model, opt, [1])[0].isfinite()
