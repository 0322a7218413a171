"""Host memory that holds a rank's part from the moment of a save until it is on disk."""

import contextlib
import ctypes
import gc
from collections.abc import Iterator
from typing import Any

import numpy
import torch

from ._shards import as_bytes
from ._transfer import await_copies

# In chunks, as pinned memory comes in powers of two and one buffer could waste almost half.
CHUNK_BYTES = 64 << 20


@contextlib.contextmanager
def without_collection() -> Iterator[None]:
    """A save's many short-lived objects can set off a full garbage collection, which takes longer than the copy."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Snapshot:
    def __init__(self) -> None:
        self._chunks: list[torch.Tensor] = []
        self._is_pinned = False

    def take(self, tensors: list[torch.Tensor]) -> list[Any]:
        """Copies the tensors' bytes end to end, and returns the chunks that hold them."""
        self._reserve(sum(tensor.nbytes for tensor in tensors), any(not tensor.is_cpu for tensor in tensors))
        offset, is_serial = 0, torch.get_num_threads() == 1
        for tensor in tensors:
            if tensor.is_conj() or tensor.is_neg() or not tensor.is_contiguous():
                tensor = tensor.resolve_conj().resolve_neg().contiguous()
            done, size = 0, tensor.nbytes
            while done < size:
                index, at = divmod(offset, CHUNK_BYTES)
                count = min(size - done, CHUNK_BYTES - at)
                if tensor.is_cpu and is_serial:
                    # On one thread the C library's copy is quicker than torch's, and needs no views.
                    ctypes.memmove(self._chunks[index].data_ptr() + at, tensor.data_ptr() + done, count)
                else:
                    self._chunks[index][at : at + count].copy_(as_bytes(tensor)[done : done + count], non_blocking=True)
                done, offset = done + count, offset + count
        await_copies(tensors)
        return [chunk.numpy() for chunk in self._chunks]

    @torch.inference_mode(False)
    def _reserve(self, size: int, pinned: bool) -> None:
        if pinned and not self._is_pinned:
            self._chunks, self._is_pinned = [], True
        while len(self._chunks) * CHUNK_BYTES < size:
            if self._is_pinned:
                self._chunks.append(torch.empty(CHUNK_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True))
            else:
                # numpy asks for huge pages, which makes the first save much quicker.
                self._chunks.append(torch.from_numpy(numpy.empty(CHUNK_BYTES, "uint8")))
