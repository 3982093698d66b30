"""The ranks that make exchanges together."""

import contextlib
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

from moeferry import _native
from moeferry._errors import InvalidArgument
from moeferry._mpi import MpiNetwork
from moeferry._network import Network


class Group:
    """Ranks joined by an all-gather, which is used only while an exchange is being constructed.

    Args:
        all_gather: ``all_gather(mine)`` returns every rank's bytes in rank order. All pass equally many.
        network: Lets exchanges on the CPU span nodes. See ``moeferry.Network``.
    """

    #: What to tell a caller whose CPU ranks turn out to be on several nodes.
    _network_advice: str | None = "pass network= to moeferry.Group"

    def __init__(
        self,
        rank: int,
        size: int,
        all_gather: Callable[[bytes], Sequence[bytes]],
        network: Network | None = None,
    ) -> None:
        self._native = _native.Group(rank, size, lambda mine: b"".join(all_gather(mine)))
        if network is not None:
            self.set_network(network)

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
        """The ranks of a ``torch.distributed`` group of any back end; by default, the world.

        An exchange on the CPU can span nodes if the group has Gloo.
        """
        import torch.distributed as dist

        from moeferry._torch.gloo import GlooNetwork

        rank = dist.get_rank(process_group)
        if rank < 0:
            raise InvalidArgument(f"rank {dist.get_rank()} is not a member of the process group")
        members = dist.group.WORLD if process_group is None else process_group
        config = dist.get_backend_config(members)
        backends = dict(entry.split(":") for entry in config.split(","))
        all_gather = functools.partial(_all_gather_tensors, members, list(backends))
        group = cls(rank, dist.get_world_size(members), all_gather)
        if backends.get("cpu") == "gloo":
            group.set_network(GlooNetwork(members))
        else:
            group._network_advice = (
                f"the process group has {config}, but CPUs need cpu:gloo; "
                "pass torch.distributed.new_group(backend='gloo')"
            )
        return group

    @classmethod
    def from_mpi(cls, communicator: Any) -> "Group":
        """The ranks of an mpi4py communicator. Collective."""
        network = MpiNetwork.of(communicator)
        return cls(communicator.Get_rank(), communicator.Get_size(), communicator.allgather, network)

    @property
    def rank(self) -> int:
        return self._native.rank

    @property
    def size(self) -> int:
        return self._native.size

    def set_network(self, network: Network) -> None:
        """Lets later exchanges on the CPU span nodes."""
        if not callable(network):
            raise InvalidArgument(f"network is a {type(network).__name__}; it must be a function")
        self._native.set_network(network)
        self._network_advice = None

    def abort(self) -> None:
        """Aborts every open exchange that this rank made from the group, as ``abort_all`` does."""
        self._native.abort()

    def __repr__(self) -> str:
        return f"Group(rank={self.rank}, size={self.size})"

    def _open(self, options: _native.Options) -> _native.Exchange:
        try:
            with _current_device(options):
                return _native.Exchange.open(self._native, options)
        except InvalidArgument as error:
            if self._network_advice is None or options.cuda or "network" not in str(error).lower():
                raise
            raise InvalidArgument(f"{error} (in Python: {self._network_advice})", error.ranks) from None


def _current_device(options: _native.Options) -> contextlib.AbstractContextManager[object]:
    """An all-gather over NCCL runs on the current device, which the caller may not have set."""
    torch = sys.modules.get("torch")
    if torch is None or not options.cuda or options.device_index >= torch.cuda.device_count():
        return contextlib.nullcontext()
    scope: contextlib.AbstractContextManager[object] = torch.cuda.device(options.device_index)
    return scope


def _all_gather_tensors(members: Any, device_types: list[str], mine: bytes) -> list[bytes]:
    import torch
    import torch.distributed as dist

    device = "cpu" if "cpu" in device_types else members.bound_device_id or device_types[0]
    sent = torch.frombuffer(bytearray(mine), dtype=torch.uint8).to(device)
    parts = [torch.empty_like(sent) for _ in range(members.size())]
    dist.all_gather(parts, sent, group=members)
    return [bytes(part.tolist()) for part in parts]


def as_group(group: Any) -> Group:
    if isinstance(group, Group):
        return group
    if hasattr(group, "Get_rank"):
        return Group.from_mpi(group)
    if isinstance(group, int):
        # What torch.distributed.new_group returns on the ranks that it leaves out.
        raise InvalidArgument(f"group is {group}: this rank is not a member of the process group")
    if any(base.__name__ == "ProcessGroup" for base in type(group).__mro__):
        return Group.from_torch(group)
    raise InvalidArgument(
        f"group is a {type(group).__name__}; it must be a moeferry.Group, a torch.distributed process group "
        "(such as torch.distributed.group.WORLD after init_process_group) or an mpi4py communicator"
    )
