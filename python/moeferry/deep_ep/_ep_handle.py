"""The routing of a V2 dispatch."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch

from moeferry import Dispatched, Handle
from moeferry._torch.tensors import is_capturing
from moeferry.deep_ep._events import EventHandle
from moeferry.deep_ep._runtime import Runtime, round_up
from moeferry.deep_ep._slots import sent_ids

ValueT = TypeVar("ValueT")


class _Derived(Generic[ValueT]):
    """A writable attribute that is worked out when it is first read, so that dispatch need not."""

    def __init__(self, derive: Callable[["EPHandle", Handle], ValueT]) -> None:
        self._derive = derive

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, handle: "EPHandle", owner: type | None = None) -> ValueT:
        if handle is None:
            return self
        assert handle._routing is not None
        value = self._derive(handle, handle._routing)
        # Each replay of a graph brings a new routing, and what is derived during a capture has no value yet.
        if not (handle._captured or is_capturing(handle._routing.sent.device)):
            vars(handle)[self._name] = value
        return value


class EPHandle:
    """DeepEP's sixteen attributes. A handle that is rebuilt from them works like the original."""

    _routing: Handle | None = None
    _exchange_id = 0
    _captured = False
    _scaleout_ranks = 1
    _id_dtype = torch.int64
    #: The end of an asynchronous dispatch.
    _done: EventHandle | None = None

    def __init__(
        self,
        do_expand: bool,
        num_experts: int,
        expert_alignment: int,
        num_max_tokens_per_rank: int,
        num_sms: int,
        topk_idx: torch.Tensor,
        num_recv_tokens: int,
        num_expanded_tokens: int,
        num_recv_tokens_per_expert_list: list[int],
        psum_num_recv_tokens_per_scaleup_rank: torch.Tensor,
        psum_num_recv_tokens_per_expert: torch.Tensor,
        num_unaligned_recv_tokens_per_expert: torch.Tensor,
        recv_src_metadata: torch.Tensor,
        dst_buffer_slot_idx: torch.Tensor,
        token_metadata_at_forward: torch.Tensor | None,
        channel_linked_list: torch.Tensor | None,
    ) -> None:
        vars(self).update((name, value) for name, value in locals().items() if name != "self")

    do_expand: bool
    num_experts: int
    expert_alignment: int
    num_max_tokens_per_rank: int
    num_sms: int
    num_recv_tokens: int
    num_recv_tokens_per_expert_list: list[int]
    token_metadata_at_forward: torch.Tensor | None = None
    channel_linked_list: torch.Tensor | None = None

    @classmethod
    def _of(
        cls,
        got: Dispatched,
        topk_idx: torch.Tensor,
        copy_ids: bool,
        max_tokens: int,
        num_sms: int,
        captured: bool,
    ) -> "EPHandle":
        self, shape = cls.__new__(cls), got.shape
        self._routing, self._exchange_id, self._captured = got.handle, shape.exchange_id, captured
        self.do_expand = shape.layout == "expert"
        self.num_experts = shape.num_experts
        self.expert_alignment = shape.alignment
        self.num_max_tokens_per_rank = max_tokens
        self.num_sms = num_sms
        self._id_dtype = topk_idx.dtype
        if not copy_ids:
            vars(self)["topk_idx"] = topk_idx
        self.num_recv_tokens = shape.received
        counts, alignment = got.host_counts or [], shape.alignment
        self.num_recv_tokens_per_expert_list = (
            counts if alignment == 1 else [n + -n % alignment for n in counts]
        )
        return self

    @_Derived
    def topk_idx(self, routing: Handle) -> Any:
        self._await_dispatch()
        return sent_ids(routing).to(self._id_dtype)

    @_Derived
    def num_expanded_tokens(self, routing: Handle) -> int:
        shape = routing.shape
        if self.do_expand:
            return shape.rows
        if shape.capacity == 0:
            return sum(self.num_recv_tokens_per_expert_list)
        pairs = shape.ranks * shape.max_tokens * min(shape.top_k, shape.local_experts)
        return round_up(pairs + (shape.alignment - 1) * shape.local_experts, shape.alignment)

    @_Derived
    def psum_num_recv_tokens_per_scaleup_rank(self, routing: Handle) -> Any:
        if self._scaleout_ranks > 1:
            self._await_dispatch()
            starts = routing.rank_starts[:-1].view(self._scaleout_ranks, -1)
            ends = routing.rank_starts[1:].view(starts.shape)
            return (ends - starts[:, :1]).sum(0, dtype=torch.int32)
        if not self.do_expand:
            return routing.rank_starts[1:]
        self._await_dispatch()
        # Callers return this from a custom operator beside the row weights, which share the routing's memory.
        return routing.rank_starts[1:].clone()

    @_Derived
    def psum_num_recv_tokens_per_expert(self, routing: Handle) -> Any:
        self._await_dispatch()
        ends = routing.offsets + routing.counts
        padded = not self.do_expand and self.expert_alignment > 1
        return round_up(ends, self.expert_alignment) if padded else ends

    @_Derived
    def num_unaligned_recv_tokens_per_expert(self, routing: Handle) -> Any:
        self._await_dispatch()
        # A copy, since the outputs of a custom operator must not share memory.
        return routing.counts.clone()

    @_Derived
    def recv_src_metadata(self, routing: Handle) -> Any:
        self._await_dispatch()
        ranks, tokens = routing.sources.split(1, dim=1)
        return torch.cat([ranks * self.num_max_tokens_per_rank + tokens, ranks, routing.slot_rows], dim=1)

    @_Derived
    def dst_buffer_slot_idx(self, routing: Handle) -> Any:
        self._await_dispatch()
        return self.topk_idx.to(torch.int32, copy=True)

    def _await_dispatch(self) -> None:
        if self._done is not None:
            self._done._hold_unless_awaited()

    def _routing_on(self, runtime: Runtime) -> Handle:
        """Collective if the handle was rebuilt, or comes from a buffer that has since been replaced."""
        if self._routing is None or self._exchange_id != runtime.exchange.id:
            self._routing = self._route_again(runtime)
            self._exchange_id = runtime.exchange.id
        return self._routing

    def _route_again(self, runtime: Runtime) -> Handle:
        """Row order is deterministic, so the same ids give the same routing."""
        widest = runtime.exchange.dispatch(
            self.topk_idx.new_zeros(len(self.topk_idx), 1),
            self.topk_idx,
            layout="expert" if self.do_expand else "rank",
            num_experts=self.num_experts,
            alignment=self.expert_alignment,
            max_tokens=self.num_max_tokens_per_rank,
            host_wait=False,
            num_sms=runtime.sms(self.num_sms),
        )
        rows = self.num_expanded_tokens if self.do_expand else self.num_recv_tokens
        return _narrowed(widest.handle, self.num_recv_tokens, rows)


def _narrowed(routing: Handle, received: int, rows: int) -> Handle:
    """A routing that was sized for the worst case, cut down to sizes that the host has learnt otherwise."""
    shape = routing.shape
    if (shape.received, shape.rows) == (received, rows):
        return routing
    # The arrays lie at the end of their vector, so the private words after them stay in place.
    narrow = Handle(shape._replace(received=received, rows=rows), routing.sent, routing.received.clone())
    for name, width in (("sources", 4), ("slot_rows", shape.top_k), ("weights", shape.top_k)):
        whole = routing._part(name, routing.received, (shape.received, width))
        narrow._part(name, narrow.received, (received, width)).copy_(whole[:received])
    return narrow
