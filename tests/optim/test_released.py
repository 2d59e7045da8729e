"""Checkpoints and pickles from earlier releases load, and continue as they did there."""

import pytest
import torch

import optimcore as oc
import optimcore.torch as ot
import released

pytestmark = pytest.mark.every_isa


@pytest.mark.parametrize("form", ["state", "pickle"])
@pytest.mark.parametrize("name", released.RUNS | released.LATER_RUNS)
@pytest.mark.parametrize(("module", "folder"), [(oc, "optim"), (ot, "torch")], ids=["plain", "ot"])
def test_format_1_continues(module, folder, name, form):
    saved = released.load(folder, "format1_runs" if name in released.RUNS else "format1_later")[
        name
    ]
    later = released.resumed(module, name, saved, form)
    if name == "centered_bfloat16":  # Its averages were rounded then, and no longer are.
        torch.testing.assert_close(later, saved["later"], rtol=0, atol=4e-3)
    elif name in released.LATER_RUNS:  # Their sums depend on the vector width.
        torch.testing.assert_close(later, saved["later"])
    else:
        released.assert_continued(later, saved["later"])


def test_a_format_1_model_with_group_norm_loads():
    model, output = released.load("torch", "format1_group_norm")
    assert [(type(m), m.activation) for m in model] == [
        (ot.GroupNorm, "silu"),
        (ot.GroupNorm, None),
    ]
    torch.testing.assert_close(model(released.group_norm_model()[1]), output)
