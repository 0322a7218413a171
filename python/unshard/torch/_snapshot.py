"""Host memory that holds a rank's part from the moment of a save until it is on disk."""

import ctypes
import threading
from typing import Any, NamedTuple

import numpy
import torch

from ._shards import as_bytes
from ._transfer import await_copies

# In chunks, as pinned memory comes in powers of two and one buffer could waste almost half.
CHUNK_BYTES = 64 << 20


class Move(NamedTuple):
    """Bytes of a CPU tensor. Holding the tensors keeps their memory for a thread that outlasts an interrupted save."""

    chunk: torch.Tensor
    at: int
    tensor: torch.Tensor
    first: int
    size: int


def _move_all(moves: list[Move]) -> None:
    """With the C library's copy, which is quicker than torch's and needs no views, on as many threads as torch has."""
    remaining = iter(moves)

    def drain() -> None:
        for chunk, at, tensor, first, size in remaining:
            ctypes.memmove(chunk.data_ptr() + at, tensor.data_ptr() + first, size)

    helpers = min(torch.get_num_threads() - 1, sum(move.size for move in moves) // CHUNK_BYTES)
    threads = [threading.Thread(target=drain) for _ in range(helpers)]
    try:
        for thread in threads:
            thread.start()
    finally:
        drain()
        for thread in filter(threading.Thread.is_alive, threads):
            thread.join()


class Snapshot:
    def __init__(self) -> None:
        self._chunks: list[torch.Tensor] = []
        self._is_pinned = False

    def take(self, tensors: list[torch.Tensor]) -> list[Any]:
        """Copies the tensors' bytes end to end, and returns the chunks that hold them."""
        self._reserve(sum(tensor.nbytes for tensor in tensors), any(not tensor.is_cpu for tensor in tensors))
        moves: list[Move] = []
        offset = 0
        for tensor in tensors:
            is_plain = tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())
            if not is_plain:
                tensor = tensor.resolve_conj().resolve_neg().contiguous()
            done, size = 0, tensor.nbytes
            while done < size:
                index, at = divmod(offset, CHUNK_BYTES)
                count = min(size - done, CHUNK_BYTES - at)
                if tensor.is_cpu and is_plain:
                    moves.append(Move(self._chunks[index], at, tensor, done, count))
                else:
                    self._chunks[index][at : at + count].copy_(as_bytes(tensor)[done : done + count], non_blocking=True)
                done, offset = done + count, offset + count
        _move_all(moves)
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
