"""Arrays in the pool, where peers write a dispatch's output and read a combine's input."""

import contextlib
from collections.abc import Callable, Iterator

from moeferry import _native
from moeferry._names import Array


class Pool:
    """Gives out views of the pool's blocks, which is all that the CPU needs."""

    def __init__(self, native: _native.Exchange) -> None:
        self._native = native

    def take(self, framework: _native.Framework, dtype: int, rows: int, cols: int) -> Array | None:
        """A matrix in the pool, or None if there is no room. The binding calls this during a dispatch."""
        return self._native.view_in_pool(framework, dtype, rows, cols) if framework.recycles() else None

    @contextlib.contextmanager
    def serving(self, nbytes: int, on_miss: Callable[[], None]) -> Iterator[None]:
        """Serves this thread's allocations, if ``nbytes`` fit. The CPU's allocators have no such hook."""
        yield

    def suspend(self) -> list[tuple[int, int]] | None:
        """Gives out nothing until ``resume``. Returns the address and size of each range that it holds for
        no array; or None, without suspending, if it is serving."""
        return []

    def resume(self) -> None:
        pass

    def close(self) -> None:
        """Lets go of what no array holds."""
