"""A stored tensor, or a box of one. Nothing is read until its values are asked for."""

import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from ._command import naming_keywords
from ._errors import Error

if TYPE_CHECKING:
    import numpy
    import torch as pytorch

WIDE_FLOATS = ("float64", "float32", "float16", "bfloat16")


class Request(NamedTuple):
    """Row-major elements of a box of a tensor, from `first` until the buffer that goes with it is full."""

    key: str
    start: tuple[int, ...]
    shape: tuple[int, ...]
    dtype: str
    first: int = 0


class Reader(Protocol):
    def read(self, requests: Sequence[tuple[Request, Any]]) -> None: ...

    def finish(self, thorough: bool) -> None:
        """Check the checksums of what was read almost whole, and if `thorough`, of every block that was touched."""


class Opened(Protocol):
    def describe(self) -> str: ...

    def reader(self) -> Reader: ...


def is_castable(dtype: str, to: str) -> bool:
    """Whether the engine converts between the two as it reads."""
    return dtype == to or (to in WIDE_FLOATS and (dtype in WIDE_FLOATS or dtype.startswith("float8")))


class Tensor:
    """A tensor in a checkpoint. Indexing with integers and slices gives another, and reads nothing."""

    def __init__(
        self,
        opened: Opened,
        key: str,
        dtype: str,
        box: Sequence[range | int],
    ) -> None:
        self._opened = opened
        self._key = key
        self._box = tuple(box)
        self.dtype = dtype
        """torch's name for it, such as "bfloat16"."""
        self.shape = tuple([len(along) for along in box if isinstance(along, range)])

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a scalar tensor has no length")
        return self.shape[0]

    def __repr__(self) -> str:
        return f"unshard.Tensor({self._key!r}, dtype={self.dtype}, shape={self.shape})"

    def __getitem__(self, index: Any) -> "Tensor":
        indexes = list(index) if isinstance(index, tuple) else [index]
        if Ellipsis in indexes:
            at = indexes.index(Ellipsis)
            indexes[at : at + 1] = [slice(None)] * (self.ndim - len(indexes) + 1)
        if len(indexes) > self.ndim:
            raise IndexError(f"{len(indexes)} indexes for a tensor of {self.ndim} dimensions")
        box: list[range | int] = []
        for along in self._box:
            if isinstance(along, int) or not indexes:
                box.append(along)
                continue
            chosen = indexes.pop(0)
            if isinstance(chosen, slice) and chosen.step not in (None, 1):
                raise Error("a slice with a step cannot be read", "unsupported", "step through the array that is read")
            box.append(along[chosen] if isinstance(chosen, slice) else along[operator.index(chosen)])
        return Tensor(self._opened, self._key, self.dtype, box)

    def numpy(self) -> "numpy.ndarray[Any, Any]":
        """Read the values. numpy lacks bfloat16 and the 8-bit floats, so those come as float32, which is exact."""
        import numpy

        dtype = "float32" if self.dtype == "bfloat16" or self.dtype.startswith("float8") else self.dtype
        if not hasattr(numpy, dtype):
            raise Error(f"numpy cannot hold `{self._key}`, of dtype {dtype or 'unknown'}", "unsupported")
        if self.dtype == "bfloat16":
            # Widened here, as a master must be rounded on its way.
            halves = numpy.empty(self.shape, "uint16")
            self._read(self.dtype, halves.reshape(-1).view("uint8"))
            wide = halves.astype("uint32")
            wide <<= 16
            return wide.view("float32")
        array = numpy.empty(self.shape, dtype)
        self._read(dtype, array.reshape(-1).view("uint8"))
        return array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return self.numpy().astype(dtype, copy=False) if dtype is not None else self.numpy()

    def torch(self) -> "pytorch.Tensor":
        """Read the values into a new CPU tensor."""
        import torch

        from ._memory import memory

        if not hasattr(torch, self.dtype):
            raise Error(f"torch cannot hold `{self._key}`, of dtype {self.dtype or 'unknown'}", "unsupported")
        values = torch.empty(self.shape, dtype=getattr(torch, self.dtype), device="cpu")
        self._read(self.dtype, memory(values))
        return values

    def _part(self, start: Sequence[int], shape: Sequence[int]) -> "Tensor":
        return self if shape == self.shape else self[tuple(slice(at, at + size) for at, size in zip(start, shape))]

    def _cast(self, dtype: str) -> "Tensor":
        if not is_castable(self.dtype, dtype):
            return self
        return Tensor(self._opened, self._key, dtype, self._box)

    def _request(self, dtype: str) -> Request:
        start = tuple(along if isinstance(along, int) else along.start for along in self._box)
        shape = tuple(1 if isinstance(along, int) else len(along) for along in self._box)
        return Request(self._key, start, shape, dtype)

    def _read(self, dtype: str, buffer: Any) -> None:
        reader = self._opened.reader()
        with naming_keywords():
            reader.read([(self._request(dtype), buffer)])
            reader.finish(False)
