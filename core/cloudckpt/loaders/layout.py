"""Where a tensor's elements are, in terms that are the same for every format."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cloudckpt.formats.base import TensorInfo, item_bits
from cloudckpt.loaders.fetching import Extent

Array = np.ndarray[Any, np.dtype[Any]]
Choose = Callable[[dict[str, TensorInfo]], list[str]]
"""Picks the tensors to load from a format's index."""

_PLAIN = {
    "bool",
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
    *("float16", "float32", "float64", "complex64", "complex128"),
}
_EXTENDED = {
    *("bfloat16", "int2", "int4", "uint2", "uint4", "float4_e2m1fn"),
    *(f"float8_e4m3{end}" for end in ("", "fn", "fnuz", "b11fnuz")),
    *("float8_e5m2", "float8_e5m2fnuz", "float8_e3m4", "float8_e8m0fnu"),
}


@dataclass(frozen=True, slots=True)
class View:
    """Elements that can be used as they are stored. Several views may share one extent."""

    extent: Extent
    offset: int = 0
    strides: tuple[int, ...] | None = None
    """Like `offset`, in elements. None stands for C order."""


@dataclass(frozen=True, slots=True)
class Tile:
    """A box of a tensor. Without `decode`, its extent is just its elements, in C order."""

    origin: tuple[int, ...]
    shape: tuple[int, ...]
    extent: Extent | None
    decode: Callable[[memoryview], Array] | None = None


@dataclass(frozen=True, slots=True)
class Tiled:
    tiles: Sequence[Tile]
    fill: Any = None
    """The value of what no tile covers."""
    shape: tuple[int, ...] | None = None
    """The shape that the tiles refer to, if it is not the tensor's."""

    @classmethod
    def whole(
        cls, shape: tuple[int, ...], extent: Extent | None, decode: Callable[[memoryview], Array]
    ) -> "Tiled":
        return cls([Tile((0,) * len(shape), shape, extent, decode)])


@dataclass(frozen=True, slots=True)
class Held:
    """Elements in C order that are in host memory already."""

    view: memoryview


@dataclass(frozen=True, slots=True)
class Loaded:
    """A tensor as a strided view of a flat buffer, which other tensors may share."""

    info: TensorInfo
    buffer: Any
    offset: int = 0
    strides: tuple[int, ...] | None = None


@dataclass(frozen=True, slots=True)
class Stored:
    info: TensorInfo
    layout: View | Tiled | Held | Loaded

    @property
    def item_size(self) -> int:
        return item_size(self.info.dtype)


def item_size(dtype: str) -> int:
    return -(-item_bits(dtype) // 8)


def is_numeric(dtype: str) -> bool:
    """False for strings, records and torch's quantised types."""
    return dtype in _PLAIN or dtype in _EXTENDED


def numpy_dtype(name: str) -> np.dtype[Any]:
    if name in _PLAIN:
        return np.dtype(name)
    import ml_dtypes

    extended: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
    return extended


def c_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def is_c_order(shape: Sequence[int], strides: Sequence[int] | None) -> bool:
    if strides is None:
        return True
    triples = zip(shape, strides, c_strides(shape), strict=True)
    return all(size == 1 or stride == wanted for size, stride, wanted in triples)


def reach(shape: Sequence[int], strides: Sequence[int] | None) -> int:
    """How many elements lie between a view's first and its last, both included."""
    if strides is None or not all(shape):
        return math.prod(shape)
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def as_array(
    memory: Any, info: TensorInfo, offset: int = 0, strides: Sequence[int] | None = None
) -> Array:
    """NumPy checks that the view stays inside the memory."""
    dtype = numpy_dtype(info.dtype)
    if not all(info.shape):
        return np.empty(info.shape, dtype)
    steps = None if strides is None else [stride * dtype.itemsize for stride in strides]
    return np.ndarray(info.shape, dtype, memory, offset * dtype.itemsize, steps)
