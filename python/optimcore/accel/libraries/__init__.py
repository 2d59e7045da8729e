"""The optimizers that we take steps for. None of these files imports its library."""

from ..library import Library
from .bitsandbytes import BitsAndBytes
from .came_pytorch import CamePytorch
from .optimi import Optimi
from .prodigyopt import ProdigyOpt
from .schedulefree import ScheduleFree
from .timm import Timm
from .torch_optim import TorchOptim
from .transformers import Transformers

_ALL = (
    TorchOptim(),
    BitsAndBytes(),
    Transformers(),
    ProdigyOpt(),
    ScheduleFree(),
    Timm(),
    CamePytorch(),
    Optimi(),
)
#: By the module and the qualified name of a `step`.
LIBRARIES: dict[str, Library] = {name: library for library in _ALL for name in library.rows}
