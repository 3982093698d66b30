"""V1's low-latency mode: slabs, split calls, and weights that come only with the combine."""

import bisect
import contextlib
import os
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import torch

from moeferry import Exchange, Handle, arena_bytes_for
from moeferry._arguments import Reduction
from moeferry.deep_ep import _slots
from moeferry.deep_ep._events import EventHandle
from moeferry.deep_ep._runtime import USUAL_TOP_K, Runtime

ResultT = TypeVar("ResultT")
Hook: TypeAlias = Callable[[], None]

# A buffer is built from a number of bytes, and an exchange from a shape. Room for split calls is plain bytes,
# so it is counted in tokens of this shape.
_UNIT = {"hidden": 1024, "top_k": 32}
_MOST_UNITS = 1 << 20
_REDUCTION = "MOEFERRY_LOW_LATENCY_REDUCTION"
_AT_HOME_TOP_K = {"per_rank": 0, "at_home": USUAL_TOP_K}
#: The least staging area, which calls that are not split stream through.
LEAST_STAGING_BYTES = 32 << 20


def _bytes_of(units: int, ranks: int) -> int:
    return arena_bytes_for(ranks, split_tokens=units, arena_bytes=LEAST_STAGING_BYTES, **_UNIT)


def size_hint(max_tokens: int, hidden: int, ranks: int) -> int:
    return _bytes_of(max_tokens * -(-hidden // _UNIT["hidden"]), ranks)


def room_in(num_bytes: int, ranks: int) -> dict[str, int]:
    """The options that reserve as much room for split calls as ``num_bytes`` hold."""
    # Each unit takes at least a byte of each channel on each rank. A wider search would try sizes that no
    # arena may have.
    most = min(num_bytes // (ranks * _UNIT["hidden"]), _MOST_UNITS)
    units = bisect.bisect_right(range(1, most + 1), num_bytes, key=lambda units: _bytes_of(units, ranks))
    # An unknown setting makes the exchange fail on every rank, so that none waits for this one.
    at_home_top_k = _AT_HOME_TOP_K.get(os.environ.get(_REDUCTION) or "per_rank", -1)
    return {"split_tokens": max(units, 1), "at_home_top_k": at_home_top_k, **_UNIT}


def in_callers_words(message: str) -> str:
    """For an error of construction, which names the options that a buffer has derived."""
    message = re.sub("at_home_top_k is -1;.*", f"{_REDUCTION} must be per_rank or at_home", message)
    return message.replace("maskable", "enable_shrink")


def reduction_for(exchange: Exchange, top_k: int) -> Reduction:
    """Rounding once, as DeepEP does, sends a row for every slot between nodes, not one for every node."""
    demanded = exchange._native.options.at_home_top_k > 0
    return "at_home" if demanded or top_k == 1 or exchange.topology.nodes == 1 else "per_rank"


class WaitCounter:
    """Adds the nanoseconds that calls wait for each rank to the caller's ``stats``, if there are any."""

    def __init__(self, runtime: Runtime, name: str, stats: torch.Tensor | None) -> None:
        if stats is not None:
            runtime.require(name, stats, (runtime.exchange.size,), torch.int64)
        self._exchange, self._stats = runtime.exchange, stats

    def during(self, call: Callable[[], ResultT]) -> ResultT:
        if self._stats is None:
            return call()
        counters = self._exchange._wait_counters(self._stats)
        before = counters.clone()
        result = call()
        self._stats.add_(counters - before)
        return result


def hook_for(runtime: Runtime, finish: Callable[[], Any], then: Callable[[Any], object] | None) -> Hook:
    """Finishes a split call on the stream that started it. Only the first use does anything."""
    waiting = [(finish, runtime.current_stream())]

    def hook() -> None:
        if waiting:
            call, stream = waiting.pop()
            with contextlib.nullcontext() if stream is None else torch.cuda.stream(stream):
                result, _ = runtime.run(call)
                if then is not None:
                    then(result)

    return hook


def _version_of(tensor: torch.Tensor) -> int | None:
    return None if tensor.is_inference() else tensor._version


class LowLatencyHandle(Sequence[Any]):
    """``(src_info, layout_range, max_tokens, hidden, num_experts)``. The first two are made when read."""

    def __init__(
        self,
        routing: Handle,
        ids: torch.Tensor,
        hidden: int,
        captured: bool,
        hook: Hook | None,
        done: EventHandle | None,
    ) -> None:
        self.routing = routing
        self.hidden = hidden
        self._ids, self._version = ids, _version_of(ids)
        self._hook = hook
        self._done = done
        self._captured = captured
        self._tensors: tuple[torch.Tensor, torch.Tensor] | None = None

    def has_ids(self, ids: torch.Tensor) -> bool:
        return ids is self._ids and _version_of(ids) == self._version

    def weights_by_slot(self, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """DeepEP's combine goes by its own ids, which may drop or reorder those of the dispatch."""
        named, slots = (ids[:, :, None] == self._ids[:, None, :]).max(2)
        return torch.zeros_like(weights).scatter_add_(1, slots, weights.where(named & (ids >= 0), 0))

    def __len__(self) -> int:
        return 5

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return tuple(self[position] for position in range(5)[index])
        position, shape = range(5)[index], self.routing.shape
        if position >= 2:
            return (shape.max_tokens, self.hidden, shape.num_experts)[position - 2]
        # Each replay of a graph brings a new routing.
        if self._tensors is None or self._captured:
            if self._hook is not None:
                self._hook()
            if self._done is not None:
                self._done._hold_unless_awaited()
            self._tensors = self._describe_rows()
        return self._tensors[position]

    def _describe_rows(self) -> tuple[torch.Tensor, torch.Tensor]:
        routing, shape = self.routing, self.routing.shape
        ranks, tokens = (
            _slots.spread(routing, column.expand(-1, shape.top_k)).view(shape.local_experts, shape.capacity)
            for column in routing.sources.split(1, dim=1)
        )
        filled = torch.arange(shape.capacity, device=ranks.device) < routing.counts[:, None]
        counts = torch.zeros(shape.local_experts, shape.ranks, dtype=torch.int64, device=ranks.device)
        counts.scatter_add_(1, ranks.long(), filled.long())
        return tokens, (counts.cumsum(1) - counts) << 32 | counts
