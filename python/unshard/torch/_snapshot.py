"""Host memory that holds a rank's part from the moment of a save until it is on disk."""

from typing import Any

import numpy
import torch

from .. import _native
from .._memory import memory
from ._shards import as_bytes
from ._transfer import await_copies

# In chunks, as pinned memory comes in powers of two and one buffer could waste almost half.
CHUNK_BYTES = 64 << 20


class Snapshot:
    def __init__(self) -> None:
        self._chunks: list[torch.Tensor] = []
        self._is_pinned = False

    def take(self, tensors: list[torch.Tensor]) -> list[Any]:
        """Copies the tensors' bytes end to end, and returns the chunks that hold them."""
        self._reserve(sum(tensor.nbytes for tensor in tensors), any(not tensor.is_cpu for tensor in tensors))
        chunks = [chunk.numpy() for chunk in self._chunks]
        copies = []
        offset = 0
        for tensor in tensors:
            is_plain = tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())
            if not is_plain:
                tensor = tensor.resolve_conj().resolve_neg().contiguous()
            source = memory(tensor) if tensor.is_cpu and is_plain else None
            done, size = 0, tensor.nbytes
            while done < size:
                index, at = divmod(offset, CHUNK_BYTES)
                count = min(size - done, CHUNK_BYTES - at)
                if source is not None:
                    copies.append((chunks[index][at : at + count], source[done : done + count]))
                else:
                    self._chunks[index][at : at + count].copy_(as_bytes(tensor)[done : done + count], non_blocking=True)
                done, offset = done + count, offset + count
        _native.copy_all(copies, torch.get_num_threads())
        await_copies(tensors)
        return chunks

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
