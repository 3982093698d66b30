"""The ranks that make exchanges together."""

from collections.abc import Callable, Sequence
from typing import Any

from moeferry import _native
from moeferry._errors import InvalidArgument


class Group:
    """Ranks joined by an all-gather, which is used only while an exchange is being constructed.

    ``all_gather(mine)`` returns every rank's bytes in rank order. All ranks pass equally many.
    """

    def __init__(self, rank: int, size: int, all_gather: Callable[[bytes], Sequence[bytes]]) -> None:
        self._native = _native.Group(rank, size, lambda mine: b"".join(all_gather(mine)))

    @classmethod
    def threads(cls, size: int) -> list["Group"]:
        """One group for each of ``size`` threads of this process."""
        groups = []
        for native in _native.Group.threads(size):
            groups.append(cls.__new__(cls))
            groups[-1]._native = native
        return groups

    @classmethod
    def from_torch(cls, process_group: Any = None) -> "Group":
        """The ranks of a ``torch.distributed`` group of any back end; by default, the world."""
        import torch
        import torch.distributed as dist

        size = dist.get_world_size(process_group)

        def all_gather(mine: bytes) -> list[bytes]:
            device_types = [
                entry.split(":")[0] for entry in dist.get_backend_config(process_group).split(",")
            ]
            device = "cpu" if "cpu" in device_types else device_types[0]
            sent = torch.frombuffer(bytearray(mine), dtype=torch.uint8).to(device)
            parts = [torch.empty_like(sent) for _ in range(size)]
            dist.all_gather(parts, sent, group=process_group)
            return [bytes(part.tolist()) for part in parts]

        return cls(dist.get_rank(process_group), size, all_gather)

    @classmethod
    def from_mpi(cls, communicator: Any) -> "Group":
        """The ranks of an mpi4py communicator."""
        return cls(communicator.Get_rank(), communicator.Get_size(), communicator.allgather)

    @property
    def rank(self) -> int:
        return self._native.rank

    @property
    def size(self) -> int:
        return self._native.size

    def abort(self) -> None:
        """Aborts every open exchange that this rank made from the group, as ``abort_all`` does."""
        self._native.abort()

    def __repr__(self) -> str:
        return f"Group(rank={self.rank}, size={self.size})"


def as_group(group: Any) -> Group:
    if isinstance(group, Group):
        return group
    if hasattr(group, "Get_rank"):
        return Group.from_mpi(group)
    if any(base.__name__ == "ProcessGroup" for base in type(group).__mro__):
        return Group.from_torch(group)
    raise InvalidArgument(
        f"group is a {type(group).__name__}; it must be a moeferry.Group, a torch.distributed process group "
        "(such as torch.distributed.group.WORLD after init_process_group) or an mpi4py communicator"
    )
