import gc
import os
import sys
from importlib import metadata

import hypothesis
import pytest
import torch
from packaging.version import Version

import optimcore as oc
from libraries import CUPY, NUMPY, TORCH, TORCH_CUDA, needs_gpu

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "1")
if not oc.cuda_available():  # Compiling is most of the time of JAX's tests.
    os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    flags = "--xla_cpu_parallel_codegen_split_count=1"
    if Version(metadata.version("jaxlib")) < Version("0.11"):  # XLA aborts on an unknown flag.
        flags += " --xla_cpu_use_fusion_emitters=false"
    os.environ.setdefault("XLA_FLAGS", flags)
# The frameworks hold millions of objects, which the default would scan again and again.
gc.set_threshold(50_000)

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def _each(*libraries):
    return [pytest.param(x, id=x.name, marks=[needs_gpu] if x.on_gpu else []) for x in libraries]


@pytest.fixture(params=_each(NUMPY, TORCH, TORCH_CUDA, CUPY))
def xp(request):
    """Each library on each of its devices."""
    return request.param


@pytest.fixture(params=_each(NUMPY, TORCH_CUDA))
def backend(request):
    """One library on each backend, for slow tests."""
    return request.param


@pytest.fixture(autouse=True)
def _forget_bitsandbytes_overrides():
    """The Trainer gives embeddings 32-bit state, and bitsandbytes then applies that to the
    parameter at the same index of every later optimizer in the process."""
    yield
    if bnb := sys.modules.get("bitsandbytes"):
        bnb.optim.GlobalOptimManager.get_instance().initialize()


@pytest.fixture
def threads():
    """Sets the thread count for one test."""
    before = oc.get_num_threads()
    yield oc.set_num_threads
    oc.set_num_threads(before)


@pytest.fixture
def float64_by_default():
    """torch's optimizers keep their scalars in the default dtype."""
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    return request.param
