"""Checkpoints and pickles of transformers' Adafactor from earlier releases continue."""

import pytest
import torch

import optimcore.transformers
import released


@pytest.mark.parametrize("form", ["state", "pickle"])
@pytest.mark.parametrize("name", released.TRANSFORMERS_RUNS)
def test_format_1_continues(name, form):
    saved = released.load("trainers", "format1_runs")[name]
    later = released.train(
        *released.opened(optimcore.transformers, name, saved, form), released.AFTER
    )
    torch.testing.assert_close(later, saved["later"])
