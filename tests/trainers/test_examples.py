"""Each example checks its own result, and fails if that is poor."""

import pytest

from processes import python


@pytest.mark.parametrize(
    "command", ["private_digits.py", "jax_digits.py", "finetune.py --from-config", "pretrain.py"]
)
def test_an_example(command):
    result = python(*f"examples/{command}".split())
    assert result.returncode == 0, result.stdout + result.stderr
