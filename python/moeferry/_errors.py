"""One exception for each status of the library."""

from collections.abc import Iterable


class Error(RuntimeError):
    """The base of all errors. ``ranks`` lists the ranks at fault, ascending."""

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = list(ranks)


class InvalidArgument(Error, ValueError):
    """A rank passed a bad argument. The call failed on every rank, and the exchange stays usable."""


class Mismatch(Error):
    """Ranks disagree about a call. The exchange stays usable."""


class PeerTimeout(Error):
    """A rank stayed silent past the deadline."""


class PeerLost(Error):
    """A rank died, or closed while it was still needed."""


class Aborted(Error):
    """A rank called ``abort()``, or was interrupted."""


class SystemFailure(Error):
    """The operating system, CUDA or NCCL refused something."""


#: Indexed by the library's status code.
BY_STATUS = (Error, InvalidArgument, Mismatch, PeerTimeout, PeerLost, Aborted, SystemFailure)
