"""Checkpoints and pickles from earlier releases load, and continue as they did there."""

import copy
import pickle

import pytest
import torch
from torch.testing import assert_close

import optimcore as oc
import optimcore.torch as ot
import released

pytestmark = pytest.mark.every_isa


forms = pytest.mark.parametrize("form", ["state", "pickle"])
modules = pytest.mark.parametrize(
    ("module", "folder"), [(oc, "optim"), (ot, "torch")], ids=["plain", "ot"]
)


def tensors_of(state_dict):
    return state_dict.get("state", state_dict)


@forms
@modules
@pytest.mark.parametrize("name", released.RUNS | released.LATER_RUNS)
def test_format_1_continues(module, folder, name, form):
    file = "format1_runs" if name in released.RUNS else "format1_later"
    saved = released.load(folder, file)[name]
    params, opt = released.opened(module, name, saved, form)
    if name != "centered_bfloat16":  # Its averages were rounded then, and no longer are.
        assert_close(tensors_of(opt.state_dict()), tensors_of(saved["state"]), rtol=0, atol=0)
    later = released.train(params, opt, released.AFTER)
    if "state_dtype" in released.RUNS.get(name, ({}, {}))[1]:  # The noise has changed since.
        assert_close(later, saved["later"], rtol=2**-6, atol=0.02 if "master" in name else 4e-3)
    elif name in released.LATER_RUNS:  # Their sums depend on the vector width.
        assert_close(later, saved["later"])
    else:
        released.assert_continued(later, saved["later"])


@forms
@modules
@pytest.mark.parametrize(
    ("name", "now"),
    [
        ("AdEMAMix_int8", {}),
        ("amsgrad_int8", {}),
        ("no_limit", {"max_grad_norm": None}),
        ("nearest", {"weight_update": "stochastic"}),
    ],
)
def test_options_that_have_changed_open_whole(module, folder, name, now, form):
    saved = released.load(folder, "format1_changed")[name]
    params, opt = released.opened(module, name, saved, form, **now)
    for key, value in now.items():
        assert (opt.param_groups[0][key] if module is ot else getattr(opt, key)) == value
    decoded = released.start(module, name, **now, state_dtype=None)[1]
    decoded.load_state_dict(opt.state_dict(), convert=True)
    assert_close(tensors_of(decoded.state_dict()), tensors_of(saved["decoded"]), rtol=0, atol=0)
    later = released.train(params, opt, released.AFTER)
    if name == "no_limit":  # It learns at last.
        assert (later[0] - saved["later"][0]).abs().max() > 0.005
    else:
        assert_close(later, saved["later"], rtol=2**-6, atol=4e-3)


def test_a_muon_run_resumes_with_the_groups_that_it_was_saved_with():
    saved, later = released.load("torch", "format1_muon_groups")
    for _ in range(2):  # The second time from what the resumed run saves.
        model, opt, scheduler = parts = released.start_regrouped()
        assert not any(p is model[0].gate for p in opt.param_groups[0]["params"])
        for part, state in zip(parts, saved, strict=True):
            part.load_state_dict(state)
        saved = copy.deepcopy([part.state_dict() for part in parts])
        released.train_model(model, opt, released.AFTER)
        scheduler.step()
        assert_close(model.state_dict(), later)
        assert scheduler.get_last_lr() == [0.005, 0.0015, 0.0015]


def test_a_format_1_model_with_group_norm_loads():
    model, output = released.load("torch", "format1_group_norm")
    assert [(type(m), m.activation) for m in model] == [
        (ot.GroupNorm, "silu"),
        (ot.GroupNorm, None),
    ]
    assert_close(model(released.group_norm_model()[1]), output)


def test_pickles_that_name_private_classes_load():
    saved = pickle.loads(released.load("torch", "format1_private_classes"))
    sequential, silu, params, opt, last_step = saved
    x = torch.arange(8.0).view(1, 4, 2)
    assert_close(sequential(x), torch.nn.functional.silu(torch.group_norm(x, 2)))
    assert_close([silu(x), silu(x[0])], [x, torch.nn.functional.silu(x[0])])
    assert (opt.param_groups[0]["offload"], last_step.skipped) == ("state", False)
    later = released.load("torch", "format1_runs")["AdamW"]["later"]
    released.assert_continued(released.train(params, opt, released.AFTER), later)
