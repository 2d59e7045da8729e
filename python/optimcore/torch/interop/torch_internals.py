"""What we need of torch that it has no public name for."""

import operator
import sys
import traceback
from collections.abc import Iterator
from types import FrameType

import torch

NO_TORCH_FUNCTION = torch._C._disabled_torch_function_impl
without_torch_function = torch._C.DisableTorchFunctionSubclass
ZERO_EACH = torch.ops.aten._foreach_zero_.default
#: A number for the backward pass that is running, or -1.
backward_pass = torch._C._current_graph_task_id
at_end_of_backward = torch.autograd.Variable._execution_engine.queue_callback
is_profiling = torch.autograd._profiler_enabled
version_of = operator.attrgetter("_version")


def callers() -> Iterator[FrameType]:
    """The frames that led to the function that calls this, for where torch gives no other sign.

    That function's own frame is left out. If it held itself, all these frames and their tensors
    would stay alive until the garbage collector ran.
    """
    return (frame for frame, _ in traceback.walk_stack(sys._getframe(2)))


def is_nested_backward() -> bool:
    """Reentrant checkpointing runs a backward pass of its own inside a node of the real one."""
    return torch._C._current_autograd_node() is not None


def in_compiled_autograd() -> bool:
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    return bool(getattr(module, "in_compiled_autograd_region", False))


def stream_handle(gpu: int) -> int:
    """Of the current stream. It is far quicker than `torch.cuda.current_stream`."""
    return int(torch._C._cuda_getCurrentRawStream(gpu))
