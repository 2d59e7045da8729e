import accelerate
import pytest


@pytest.fixture(autouse=True)
def _forget_the_accelerator():
    yield
    accelerate.state.AcceleratorState._reset_state(True)
