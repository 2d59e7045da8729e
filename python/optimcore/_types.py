"""Type names for signatures. No protocol covers every library's arrays, so these are open."""

from typing import Any, Literal, TypeAlias

#: A numpy array, or any DLPack tensor on the CPU or CUDA.
Array: TypeAlias = Any
#: An array, or any nest of lists, tuples and dicts of arrays.
Tree: TypeAlias = Any
#: A Python number, or a 0-d array.
Number: TypeAlias = float | Array
#: The axes that a unit spans.
Axis: TypeAlias = int | tuple[int, ...] | Literal["rest"] | None
