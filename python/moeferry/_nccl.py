"""Teardown of the caller's own NCCL or RCCL communicators."""

import os
from collections.abc import Iterable

from moeferry import _native


def finalize_communicators(
    communicators: Iterable[int], *, timeout: float = 30.0, library: str | os.PathLike[str] = ""
) -> None:
    """Finalizes and destroys communicators together, so that ranks may list them in any order.

    Args:
        communicators: The addresses of ``ncclComm_t`` values that the caller owns.
        timeout: Seconds after which they are aborted and ``PeerTimeout`` is raised.
        library: The shared library that made them. By default, the one that the process has loaded.
    """
    _native.finalize_communicators(list(communicators), timeout, os.fspath(library))
