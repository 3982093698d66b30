"""Which ranks share a node, and what joins the nodes."""

import operator
from collections.abc import Hashable, Iterable

from moeferry import _native
from moeferry._errors import InvalidArgument
from moeferry._names import Transport


class Topology:
    """A node is a set of ranks that all map each other's memory. Nodes are numbered by their lowest ranks.

    Args:
        labels: One for each rank. Ranks with equal labels share a node.
        network: What joins the nodes.
        host_wait_network: What carries the rows of a dispatch with a host wait. "auto": ``network``.
        why_not_gin: Why GPUs on several nodes do without GIN. Comparisons ignore it.
    """

    def __init__(
        self,
        labels: Iterable[Hashable],
        network: Transport = "auto",
        host_wait_network: Transport = "auto",
        why_not_gin: str = "",
    ) -> None:
        numbers: dict[Hashable, int] = {}
        self._node_of = [numbers.setdefault(label, len(numbers)) for label in labels]
        if not numbers:
            raise InvalidArgument("labels is empty; a topology needs at least one rank")
        if not isinstance(why_not_gin, str):
            raise InvalidArgument(f"why_not_gin is {why_not_gin!r}; it must be a string")
        self._native = _native.Topology(self._node_of, network, host_wait_network, why_not_gin)
        self.ranks: int = len(self._node_of)
        self.nodes: int = len(numbers)
        #: "memory" if there is only one node.
        self.network: Transport = self._native.network
        #: "nccl" where "auto" has taken GIN, else the same as ``network``.
        self.host_wait_network: Transport = self._native.host_wait_network
        #: Empty on one node, on CPUs and where GIN is used.
        self.why_not_gin: str = self._native.why_not_gin

    @classmethod
    def _of(cls, native: _native.Topology) -> "Topology":
        labels = map(native.node_of, range(native.ranks))
        return cls(labels, native.network, native.host_wait_network, native.why_not_gin)

    def node_of(self, rank: int) -> int:
        return self._node_of[_index("rank", rank, self.ranks)]

    def ranks_of(self, node: int) -> list[int]:
        """Ascending."""
        node = _index("node", node, self.nodes)
        return [rank for rank, home in enumerate(self._node_of) if home == node]

    def carrier(self, source: int, node: int) -> int:
        """The rank through which the tokens of ``source`` enter and leave ``node``."""
        return self._native.carrier(_index("source", source, self.ranks), _index("node", node, self.nodes))

    def path(self, a: int, b: int) -> Transport:
        """What carries rows between two ranks."""
        return "memory" if self.node_of(a) == self.node_of(b) else self.network

    def _key(self) -> tuple[tuple[int, ...], Transport, Transport]:
        return tuple(self._node_of), self.network, self.host_wait_network

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Topology):
            return NotImplemented
        return self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def __reduce__(self) -> tuple[type["Topology"], tuple[object, ...]]:
        return Topology, (*self._key(), self.why_not_gin)

    def __repr__(self) -> str:
        nodes = " | ".join(_spell(self.ranks_of(node)) for node in range(self.nodes))
        parts = [f"ranks {nodes}", f"network={self.network!r}"]
        if self.host_wait_network != self.network:
            parts.append(f"host_wait_network={self.host_wait_network!r}")
        if self.why_not_gin:
            parts.append(f"why_not_gin={self.why_not_gin!r}")
        return f"Topology({', '.join(parts)})"


def _index(name: str, value: int, count: int) -> int:
    if not hasattr(value, "__index__") or not 0 <= value < count:
        raise InvalidArgument(f"{name} is {value!r}; it must be an integer from 0 to {count - 1}")
    return operator.index(value)


def _spell(ranks: list[int]) -> str:
    consecutive = len(ranks) > 1 and ranks[-1] - ranks[0] == len(ranks) - 1
    return f"{ranks[0]}-{ranks[-1]}" if consecutive else ",".join(map(str, ranks))
