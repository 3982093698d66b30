"""What the two versions of DeepEP's V2 buffer have in common."""

import functools
from typing import Any

import torch
import torch.distributed as dist

from moeferry import arena_bytes_for
from moeferry._arguments import Reduction
from moeferry.deep_ep import _domains
from moeferry.deep_ep import _elastic_calls as calls
from moeferry.deep_ep._ep_handle import EPHandle
from moeferry.deep_ep._events import EventHandle, EventOverlap
from moeferry.deep_ep._runtime import USUAL_TOP_K, Rows, Runtime, Sleeper, alive, round_up

_SIZE_STEP = 2 << 20
_TOP_K_IF_UNKNOWN = 32


def _sizing(max_tokens: int, hidden: int, top_k: int) -> dict[str, int]:
    return {"max_tokens": max_tokens, "hidden": hidden, "top_k": top_k or _TOP_K_IF_UNKNOWN}


@functools.lru_cache(maxsize=256)
def _size_hint(ranks: int, max_tokens: int, hidden: int, top_k: int) -> int:
    return round_up(arena_bytes_for(ranks, **_sizing(max_tokens, hidden, top_k)), _SIZE_STEP)


class ElasticBase(Sleeper):
    def __init__(
        self,
        group: dist.ProcessGroup,
        *,
        num_bytes: int | None,
        max_tokens: int,
        hidden: int,
        top_k: int,
        deterministic: bool,
        allow_hybrid_mode: bool,
        allow_multiple_reduction: bool,
        prefer_overlap_with_compute: bool,
        num_allocated_qps: int,
        timeouts: dict[str, float],
        explicitly_destroy: bool,
        device: Any,
    ) -> None:
        sizing = _sizing(max_tokens, hidden, top_k) if num_bytes is None else {"arena_bytes": num_bytes}
        if not allow_multiple_reduction:
            sizing["at_home_top_k"] = top_k or USUAL_TOP_K
        self.runtime: Runtime | None = Runtime(group, device, explicitly_destroy, **timeouts, **sizing)
        self.nccl_comm_handle = None
        self.group = group
        self.rank_idx, self.num_ranks = group.rank(), group.size()
        self.num_bytes = (
            _size_hint(self.num_ranks, max_tokens, hidden, top_k) if num_bytes is None else num_bytes
        )
        self.num_max_tokens_per_rank = max_tokens
        self.deterministic, self.allow_hybrid_mode = deterministic, allow_hybrid_mode
        self.allow_multiple_reduction = allow_multiple_reduction
        self.prefer_overlap_with_compute = prefer_overlap_with_compute
        self.num_allocated_qps = num_allocated_qps or (129 if self.allow_hybrid_mode else 17)
        self.explicitly_destroy = explicitly_destroy
        topology = self.runtime.exchange.topology
        _domains.remember(group, topology)
        self.num_rdma_ranks, self.num_nvlink_ranks = _domains.physical(topology, self.rank_idx)
        self.num_scaleout_ranks, self.num_scaleup_ranks = _domains.logical(topology, self.allow_hybrid_mode)
        self.scaleout_rank_idx, self.scaleup_rank_idx = divmod(self.rank_idx, self.num_scaleup_ranks)
        self._default_sms = 16 if self.prefer_overlap_with_compute else 64
        if self.runtime.on_gpu:
            sms = torch.cuda.get_device_properties(self.runtime.device).multi_processor_count
            self._default_sms = min(self._default_sms, sms // 2 * 2)

    def destroy(self) -> None:
        if not self.explicitly_destroy:
            raise AssertionError("destroy() needs a buffer that was made with explicitly_destroy=True")
        runtime, self.runtime = self.runtime, None
        if runtime is not None:
            runtime.close()

    @staticmethod
    def get_buffer_size_hint(
        group: dist.ProcessGroup,
        num_max_tokens_per_rank: int,
        hidden: int,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
    ) -> int:
        """The size at which such batches run fastest. Larger batches work too."""
        return _size_hint(group.size(), num_max_tokens_per_rank, hidden, num_topk)

    def get_theoretical_num_sms(
        self,
        num_experts: int,
        num_topk: int,
        num_scaleout_topk: int = 0,
        rdma_gbs: float = 0,
        nvlink_gbs: float = 0,
        sm_read_gbs: float = 200,
        sm_write_gbs: float = 50,
    ) -> int:
        """The SMs that a call takes unless it is told otherwise."""
        return self._default_sms

    def get_theoretical_num_qps(self, num_sms: int) -> int:
        return min(16 * num_sms + 1 if self.allow_hybrid_mode else min(num_sms, 9), self.num_allocated_qps)

    def get_physical_domain_size(self) -> tuple[int, int]:
        return self.num_rdma_ranks, self.num_nvlink_ranks

    def get_logical_domain_size(self) -> tuple[int, int]:
        return self.num_scaleout_ranks, self.num_scaleup_ranks

    def get_comm_stream(self) -> torch.cuda.Stream | None:
        """None on the CPU."""
        return alive(self.runtime).comm_stream

    @staticmethod
    def capture() -> EventHandle:
        return EventHandle()

    def barrier(
        self, use_comm_stream: bool = True, with_cpu_sync: bool = False, sequential: bool = True
    ) -> None:
        runtime = alive(self.runtime)
        synchronize = with_cpu_sync and runtime.on_gpu
        if synchronize:
            torch.cuda.synchronize(runtime.device)
        runtime.run(runtime.exchange.barrier)
        if synchronize:
            torch.cuda.synchronize(runtime.device)
            # Raises any known error. check() would also tell the exchange that its caller checks every
            # replay of a graph, which DeepEP's callers do not.
            runtime.exchange._native.finish(0, runtime.exchange._current_stream())

    def _dispatch(
        self, args: calls.DispatchArgs, streams: calls.Streams
    ) -> tuple[calls.DispatchResult, EventOverlap]:
        runtime = alive(self.runtime)
        if args.handle is not None:
            calls.check_handle(runtime, args.handle)
        elif args.max_tokens is None:
            args = args._replace(max_tokens=self.num_max_tokens_per_rank)
        if not args.num_sms:
            args = args._replace(num_sms=self._default_sms if args.handle is None else args.handle.num_sms)
        result, event = calls.dispatch(runtime, args, streams)
        if args.handle is None:
            result.handle._scaleout_ranks = self.num_scaleout_ranks
        return result, event

    def _combine(
        self,
        x: torch.Tensor,
        handle: EPHandle,
        topk_weights: torch.Tensor | None,
        bias: Rows | None,
        num_sms: int,
        streams: calls.Streams,
    ) -> tuple[calls.CombineResult, EventOverlap]:
        runtime = alive(self.runtime)
        calls.check_handle(runtime, handle)
        reduction = self._reduction_for(handle)
        return calls.combine(runtime, x, handle, topk_weights, bias, num_sms, reduction, streams)

    def _reduction_for(self, handle: EPHandle) -> Reduction:
        if not self.allow_multiple_reduction:
            return "at_home"
        # The exchange cannot sum on each rank without summing on each node too. Rank rows need neither,
        # but without a host wait each link would be padded to a row for every slot.
        direct = self.num_rdma_ranks > 1 and not self.allow_hybrid_mode
        exact = handle._routing is not None and handle._routing.shape.host_waited
        return "at_home" if direct and exact and not handle.do_expand else "per_rank"
