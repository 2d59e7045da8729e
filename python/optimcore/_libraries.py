"""What the extension needs to know about each array library. None of them is imported first here.

A library has `export(array)`, which gives a DLPack capsule, and `stream(device)`. One whose
allocator we know has `allocator(dtype, device)`, which gives a function of a shape and strides in
elements. Any other gets our own memory through `adopt`. One with arrays on the CPU has `multiply`,
which computes a `MatrixProduct` of optimcore/context.h with its own BLAS.
"""

import contextlib
import functools
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from . import _placement
from ._types import Array
from ._versions import require_recent

#: In the order of the core's dtypes.
_DTYPES = ("float64", "float32", "float16", "bfloat16", "int16", "int64", "bool", "int8")
_DLPACK_VERSION = (1, 3)
_DLPACK_CUDA_DEVICES = (2, 13)
_DLPACK_LEGACY_STREAM = 1
_DLPACK_NO_ORDERING = -1

Dims = tuple[int, ...]
Allocator = Callable[[Dims, Dims], Array]


def _multiply_with_numpy(out: Array, left: Array, right: Array, alpha: float, beta: float) -> None:
    out, left, right = map(np.from_dlpack, (out, left, right))
    with np.errstate(all="ignore"):
        if (alpha, beta) == (1, 0):
            np.matmul(left, right, out=out)
            return
        product = left @ right
        product *= alpha
        np.add(product, beta * out if beta else 0, out=out)


def numpy_empty(dtype: np.dtype[Any], shape: Dims, strides: Dims) -> np.ndarray[Any, Any]:
    if len(shape) <= 1 or 0 in shape:
        return np.empty(shape, dtype)
    return np.ndarray(shape, dtype, strides=[s * dtype.itemsize for s in strides])


class Numpy:
    name = "numpy"
    multiply = staticmethod(_multiply_with_numpy)

    def allocator(self, dtype: int, device: int) -> Allocator:
        return functools.partial(numpy_empty, np.dtype(_DTYPES[dtype]))


class Torch:
    name = "torch"
    placement = staticmethod(lambda tensor: _placement.Placement.of_dtensor(tensor).for_core())

    def __init__(self) -> None:
        require_recent("optimcore", "torch")
        self._torch = torch = sys.modules["torch"]
        self._in_dispatch_mode = torch.utils._python_dispatch.is_in_torch_dispatch_mode
        self.dtypes = [getattr(torch, name) for name in _DTYPES]
        self.allocator = functools.cache(self._allocator)
        # `Tensor.__dlpack__` is ten times slower, and refuses tensors that require a gradient.
        self.export = torch.utils.dlpack.to_dlpack
        # Makes a backward pass through the old values fail, as after torch's own operations.
        self.written = torch.autograd.graph.increment_version

    def _allocator(self, dtype: int, device: int) -> Allocator:
        place = self._torch.device("cpu" if device < 0 else f"cuda:{device}")
        return functools.partial(self._torch.empty_strided, dtype=self.dtypes[dtype], device=place)

    def is_tracing(self) -> bool:
        """Whether `make_fx` is recording, which would miss our work and replay blank memory."""
        if not self._in_dispatch_mode():
            return False
        tracer = sys.modules.get("torch.fx.experimental.proxy_tensor")
        return tracer is not None and tracer.get_proxy_mode() is not None

    def stream(self, device: int) -> int:
        return int(self._torch.cuda.current_stream(device).cuda_stream)

    def multiply(self, out: Array, left: Array, right: Array, alpha: float, beta: float) -> None:
        out, left, right = map(self._torch.from_dlpack, (out, left, right))
        out.baddbmm_(left, right, beta=beta, alpha=alpha)


class CuPy:
    name = "cupy"

    def __init__(self) -> None:
        self._cupy = sys.modules["cupy"]
        self._captured: list[Array] = []

    def export(self, array: Array) -> Any:
        return array.__dlpack__(stream=_DLPACK_NO_ORDERING)

    def allocator(self, dtype: int, device: int) -> Allocator:
        return functools.partial(self._empty, dtype, device)

    def _empty(self, dtype: int, device: int, shape: Dims, strides: Dims) -> Array:
        cupy = self._cupy
        with cupy.cuda.Device(device):
            memory = cupy.empty(math.prod(shape), _DTYPES[dtype])
            stream = cupy.cuda.get_current_stream()
            if stream.ptr != 0 and stream.is_capturing():
                # CuPy's pool would hand this out again while the graph still writes to it.
                self._captured.append(memory)
            in_bytes = tuple(stride * memory.itemsize for stride in strides)
            return cupy.ndarray(shape, memory.dtype, memory.data, in_bytes)

    def stream(self, device: int) -> int:
        return int(self._cupy.cuda.get_current_stream(device).ptr)


class Foreign:
    """Any other DLPack producer. Work on its arrays goes on CUDA's legacy default stream."""

    name = "foreign"
    multiply = staticmethod(_multiply_with_numpy)

    def __init__(self, package: str) -> None:
        module = sys.modules.get("jax.dlpack" if package.startswith("jax") else package)
        self._from_dlpack = getattr(module, "from_dlpack", None)

    def export(self, array: Array) -> Any:
        if self._from_dlpack is None and hasattr(array, "__array_namespace__"):
            self._from_dlpack = getattr(array.__array_namespace__(), "from_dlpack", None)
        located = hasattr(array, "__dlpack_device__")
        on_gpu = located and array.__dlpack_device__()[0] in _DLPACK_CUDA_DEVICES
        ordering = {"stream": _DLPACK_LEGACY_STREAM} if on_gpu else {}
        try:
            return array.__dlpack__(max_version=_DLPACK_VERSION, **ordering)
        except TypeError:
            return array.__dlpack__(**ordering)

    def stream(self, device: int) -> int:
        return 0

    def adopt(self, buffer: Array) -> Array:
        if self._from_dlpack is not None:
            return self._from_dlpack(buffer)
        # numpy takes neither GPU memory nor bfloat16; the buffer is a DLPack tensor as it is.
        with contextlib.suppress(BufferError, RuntimeError):
            return np.from_dlpack(buffer)
        return buffer


@dataclass(frozen=True)
class Kind:
    """How to read the arrays of one type."""

    library: object
    #: Gives the array to read in the object's place, and whether that is only a shard of it.
    unwrap: Callable[[Any], tuple[Array, bool]] | None = None
    refusal: str = ""
    immutable: str = ""
    #: DLPack's table of C functions, which is much faster than a capsule.
    exchange: object = None


@functools.cache
def library_of(make: Callable[..., object], *args: str) -> object:
    return make(*args)


def _classify_torch(cls: Any, torch: Any) -> Kind:
    library = library_of(Torch)
    # Types that define their own operations export without complaint, but not their memory.
    if cls.__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
        return Kind(library, exchange=getattr(cls, "__dlpack_c_exchange_api__", None))
    if issubclass(cls, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())):
        return Kind(library, unwrap=_placement.local_part)
    usual = f"must be a tensor with memory of its own, got {cls.__name__}"
    return Kind(library, refusal=getattr(cls, "optimcore_refusal", usual))


def classify(cls: type) -> Kind | None:
    """None if `cls` is not an array type."""
    if issubclass(cls, getattr(sys.modules.get("numpy.ma"), "MaskedArray", ())):
        return Kind(library_of(Numpy), refusal="must not be a masked array")
    if issubclass(cls, np.ndarray):
        return Kind(library_of(Numpy))
    if issubclass(cls, np.generic):
        return Kind(
            library_of(Numpy),
            unwrap=lambda scalar: (np.asarray(scalar), False),
            immutable="numpy scalars are immutable; use a 0-d array",
        )
    if issubclass(cls, getattr(sys.modules.get("torch"), "Tensor", ())):
        return _classify_torch(cls, sys.modules["torch"])
    if issubclass(cls, getattr(sys.modules.get("cupy"), "ndarray", ())):
        return Kind(library_of(CuPy))
    if not hasattr(cls, "__dlpack__"):
        return None
    package = cls.__module__.partition(".")[0]
    # These export no read-only flag, but share and cache their buffers as constants.
    owner = {"jax": "jax", "jaxlib": "jax", "tensorflow": "TensorFlow", "mlx": "MLX"}.get(package)
    immutable = f"{owner} arrays are immutable; use numpy copies of them" if owner else ""
    return Kind(library_of(Foreign, package), immutable=immutable)
