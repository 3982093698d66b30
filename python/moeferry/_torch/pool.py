"""CUDA tensors in the pool.

They come from PyTorch's caching allocator, through a ``MemPool`` whose segments lie in the pool. A view of
foreign memory would silently ignore ``record_stream``, and could not have its storage resized.
"""

import contextlib
import ctypes
import functools
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from moeferry import _native
from moeferry._names import DTYPES
from moeferry._pool import Pool
from moeferry._torch.tensors import torch_framework

# PyTorch serves requests of up to _SMALL bytes from segments of their own, of _PAGE bytes. For a request of
# at least _LEAST_SEGMENT it asks for a segment of just that size, in whole pages.
_SMALL, _PAGE, _LEAST_SEGMENT = 1 << 20, 2 << 20, 10 << 20
_BYTE = DTYPES.index("uint8")
_ITEM_BYTES = [getattr(torch, name, torch.uint8).itemsize for name in DTYPES]


def _immortal(value: Any) -> Any:
    """A ``MemPool``'s destructor aborts the process if it runs while any other pool or capture is active."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value


@functools.cache
def _allocator() -> Any:
    plugged = torch.cuda.memory.CUDAPluggableAllocator(
        _native.__file__, "moeferry_take_segment", "moeferry_drop_segment"
    )
    return _immortal(plugged.allocator())  # type: ignore[no-untyped-call]


class _StreamRoom:
    """The segments of one stream. Knowing when they are full saves the exception of a failed allocation."""

    def __init__(self) -> None:
        self.nbytes = 0
        self._storages: list[weakref.ref[torch.UntypedStorage]] = []
        #: Of those storages, some of which may be dead by now.
        self._taken_bytes = 0

    def add(self, tensor: Tensor, nbytes: int) -> None:
        self._storages.append(weakref.ref(tensor.untyped_storage()))
        self._taken_bytes += nbytes

    def may_hold(self, nbytes: int) -> bool:
        if self._taken_bytes + nbytes > self.nbytes:
            alive = [storage for each in self._storages if (storage := each()) is not None]
            self._storages = [weakref.ref(storage) for storage in alive]
            self._taken_bytes = sum(storage.nbytes() for storage in alive)
        return self._taken_bytes + nbytes <= self.nbytes


class CudaPool(Pool):
    """``take`` runs while the GPU waits for it, so it does without ``use_mem_pool`` and other contexts."""

    def __init__(self, native: _native.Exchange, device: str) -> None:
        super().__init__(native)
        self._index: int = torch.device(device).index
        self._framework = torch_framework(device)
        self._spare_bytes = (native.options.pool_bytes or 0) - 2 * _PAGE
        self._segment_bytes = self._spare_bytes // 2
        self._rooms: defaultdict[int, _StreamRoom] = defaultdict(_StreamRoom)
        # PyTorch cannot free what ``serving`` gets from outside the pool, so that happens only once.
        self._has_overflowed = False
        # PyTorch lets only one thread at a time allocate from a MemPool.
        self._in_use = threading.Lock()
        self._release: weakref.finalize[Any, Any] | None = None
        hooks = ("_cuda_beginAllocateCurrentThreadToPool", "_cuda_endAllocateToPool", "_cuda_releasePool")
        if torch.cuda.get_allocator_backend() != "native" or not all(
            hasattr(torch._C, name) for name in hooks
        ):
            return
        with torch.cuda.device(self._index):
            self._id = _immortal(torch.cuda.MemPool(_allocator())).id
        # As the destructor would, except that the segments go with PyTorch's other cached memory.
        self._release = weakref.finalize(self, torch._C._cuda_releasePool, self._index, self._id)

    def take(self, framework: _native.Framework, dtype: int, rows: int, cols: int) -> Tensor | None:
        if not self._claim():
            return None
        try:
            return self._allocate(framework, dtype, rows, cols)
        finally:
            self._in_use.release()

    @contextlib.contextmanager
    def serving(self, nbytes: int, on_miss: Callable[[], None]) -> Iterator[None]:
        if self._has_overflowed or self.take(self._framework, _BYTE, 1, nbytes) is None or not self._claim():
            on_miss()
            yield
            return
        try:
            with torch.cuda.device(self._index):
                # A stream's first GEMM allocates a workspace for good, which would keep the pool mapped.
                torch.cuda.current_blas_handle()  # type: ignore[no-untyped-call]
            self._begin(0, falls_back=True)
            try:
                yield
            finally:
                self._has_overflowed = self._end()
        finally:
            self._in_use.release()

    def suspend(self) -> list[tuple[int, int]] | None:
        if not self._in_use.acquire(blocking=False):
            return None
        if self._release is None:
            return []
        try:
            segments = torch.cuda.memory_snapshot()  # type: ignore[no-untyped-call]
        except BaseException:
            self.resume()
            raise
        ours = (each for each in segments if tuple(each["segment_pool_id"]) == tuple(self._id))
        blocks = (block for segment in ours for block in segment["blocks"])
        return [(block["address"], block["size"]) for block in blocks if block["state"] == "inactive"]

    def resume(self) -> None:
        self._in_use.release()

    def close(self) -> None:
        if self._release is not None:
            self._release()

    def _claim(self) -> bool:
        if self._release is None or not self._release.alive:
            return False
        # A graph must get its tensors from its own pool, which keeps them from eager code for its whole life.
        previous = torch._C._cuda_exchangeDevice(self._index)
        capturing = torch._C._cuda_isCurrentStreamCapturing()
        torch._C._cuda_maybeExchangeDevice(previous)
        return not capturing and self._in_use.acquire(blocking=False)

    def _begin(self, most_bytes: int, falls_back: bool = False) -> None:
        """Routes this thread's allocations to the pool, which adds no segment of more than ``most_bytes``."""
        torch._C._cuda_beginAllocateCurrentThreadToPool(self._index, self._id)
        _native.grant_segments(self._native, most_bytes, falls_back)

    def _end(self) -> bool:
        """Returns whether the pool had no room for a segment."""
        pooled_bytes, refused_bytes = _native.grant_segments(None, 0, False)
        self._spare_bytes -= pooled_bytes
        torch._C._cuda_endAllocateToPool(self._index, self._id)
        torch._C._cuda_releasePool(self._index, self._id)
        return refused_bytes > 0

    def _attempt(
        self, framework: _native.Framework, dtype: int, rows: int, cols: int, most_bytes: int = _PAGE
    ) -> Tensor | None:
        try:
            self._begin(most_bytes)  # Fails if another thread has just closed the pool.
            try:
                tensor: Tensor = framework.make(dtype, rows, cols)
            finally:
                self._end()
        except RuntimeError:
            return None
        return tensor

    def _allocate(self, framework: _native.Framework, dtype: int, rows: int, cols: int) -> Tensor | None:
        nbytes = rows * cols * _ITEM_BYTES[dtype]
        if nbytes <= _SMALL:
            return self._attempt(framework, dtype, rows, cols)
        room = self._rooms[self._native.current_stream(framework)]
        tensor = self._attempt(framework, dtype, rows, cols) if room.may_hold(nbytes) else None
        if tensor is None and self._grow(room, nbytes):
            tensor = self._attempt(framework, dtype, rows, cols)
        if tensor is not None:
            room.add(tensor, nbytes)
        return tensor

    def _grow(self, room: _StreamRoom, nbytes: int) -> bool:
        """Adds a large segment for PyTorch to split. Its own would each fit one batch, and not the next."""
        spare = self._spare_bytes
        size = min(max(self._segment_bytes, nbytes + nbytes // 8, _LEAST_SEGMENT), spare) // _PAGE * _PAGE
        if size < max(nbytes, _LEAST_SEGMENT):
            return False
        self._attempt(self._framework, _BYTE, 1, size, most_bytes=size)
        if self._spare_bytes == spare:  # The allocator's settings keep it from asking for the segment.
            self._spare_bytes = 0
            return False
        room.nbytes += spare - self._spare_bytes
        return True
