"""Everything between `backward()` and the next forward pass, at the speed of memory."""

from . import _core
from ._group import Group
from ._norms import global_norm
from ._optimizers import LAMB, LARS, SGD, Adam, AdamW
from ._runtime import cuda_available, get_num_threads, set_num_threads

__version__: str = _core.version

__all__ = [
    "LAMB",
    "LARS",
    "SGD",
    "Adam",
    "AdamW",
    "Group",
    "__version__",
    "cuda_available",
    "get_num_threads",
    "global_norm",
    "set_num_threads",
]

# Pickles and documentation then name these by their public path, which never changes.
for _name in __all__:
    if callable(globals()[_name]):
        globals()[_name].__module__ = __name__
