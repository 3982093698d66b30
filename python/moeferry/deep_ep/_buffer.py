"""DeepEP's V1 buffer: construction and normal mode."""

import math
from typing import Any

import torch

from moeferry import InvalidArgument
from moeferry.deep_ep import _low_latency, _normal
from moeferry.deep_ep._config import Config
from moeferry.deep_ep._events import EventHandle, EventOverlap
from moeferry.deep_ep._low_latency_calls import LowLatencyCalls
from moeferry.deep_ep._runtime import Rows, Runtime, Sleeper, alive
from moeferry.deep_ep._timeouts import v1_timeouts


class Buffer(LowLatencyCalls, Sleeper):
    """``device`` is an addition; it defaults to the current GPU, else the CPU."""

    num_sms = 20

    def __init__(
        self,
        group: Any,
        num_nvl_bytes: int = 0,
        num_rdma_bytes: int = 0,
        low_latency_mode: bool = False,
        num_qps_per_rank: int = 24,
        allow_nvlink_for_low_latency_mode: bool = True,
        allow_mnnvl: bool = False,
        explicitly_destroy: bool = False,
        enable_shrink: bool = False,
        comm: Any = None,
        *,
        device: Any = None,
        use_fabric: bool = False,
    ) -> None:
        if group is None and comm is None:
            raise InvalidArgument(
                "a buffer needs a torch.distributed group, or an mpi4py communicator as comm"
            )
        self.group = comm if group is None else group
        self.group_size: int = comm.Get_size() if group is None else group.size()
        self.num_nvl_bytes = num_nvl_bytes
        self.num_rdma_bytes = num_rdma_bytes
        self.low_latency_mode = low_latency_mode
        self.explicitly_destroy = explicitly_destroy
        self.enable_shrink = enable_shrink
        self._scratch: dict[object, torch.Tensor] = {}
        try:
            self.runtime = Runtime(
                self.group,
                device,
                explicitly_destroy,
                arena_bytes=max(num_nvl_bytes, _low_latency.LEAST_STAGING_BYTES),
                maskable=enable_shrink,
                pool_bytes=None if num_nvl_bytes else 0,  # Low-latency calls are too small for it.
                **v1_timeouts(low_latency_mode or enable_shrink),
                **(_low_latency.room_in(num_rdma_bytes, self.group_size) if low_latency_mode else {}),
            )
        except InvalidArgument as error:
            error.args = (_low_latency.in_callers_words(str(error)),)
            raise
        self.rank = self.runtime.exchange.rank

    def destroy(self) -> None:
        if not self.explicitly_destroy:
            raise AssertionError("destroy() needs a buffer that was made with explicitly_destroy=True")
        runtime, self.runtime = alive(self.runtime), None
        self._scratch.clear()
        runtime.close()

    @staticmethod
    def is_sm90_compiled() -> bool:
        """Callers ask this to learn whether FP8 works. It does everywhere."""
        return True

    @staticmethod
    def set_num_sms(new_num_sms: int) -> None:
        Buffer.num_sms = Config(new_num_sms).num_sms

    @staticmethod
    def get_dispatch_config(num_ranks: int) -> Config:
        return Config(Buffer.num_sms)

    get_combine_config = get_dispatch_config

    @staticmethod
    def capture() -> EventOverlap:
        return EventOverlap(EventHandle())

    def get_comm_stream(self) -> torch.cuda.Stream | None:
        """None on the CPU."""
        return alive(self.runtime).comm_stream

    def get_local_buffer_tensor(
        self,
        dtype: torch.dtype,
        size: torch.Size | None = None,
        offset: int = 0,
        use_rdma_buffer: bool = False,
    ) -> torch.Tensor:
        """A view of scratch memory as large as the buffer. Callers wipe it, so it is not the arena."""
        total = self.num_rdma_bytes if use_rdma_buffer else self.num_nvl_bytes
        count = (total - offset) // dtype.itemsize if size is None else math.prod(size)
        end = offset + count * dtype.itemsize
        if not 0 <= offset <= end <= total:
            raise InvalidArgument(f"bytes {offset} to {end} are outside the buffer of {total} bytes")
        if self.enable_shrink and use_rdma_buffer and size is None:
            # Callers zero the whole buffer after a fault, when the GPU has no room for one. So all
            # elements share the memory of one.
            return self._scratch_for(dtype, (1,), dtype).expand(count)
        flat = self._scratch_for(bool(use_rdma_buffer), (total,), torch.uint8)[offset:end].view(dtype)
        return flat if size is None else flat.view(size)

    def get_dispatch_layout(
        self,
        topk_idx: torch.Tensor,
        num_experts: int,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor, torch.Tensor, EventOverlap]:
        """Returns the tokens for each rank, node and expert, ``is_token_in_rank`` and the event. Local."""
        if not isinstance(topk_idx, torch.Tensor) or topk_idx.dim() != 2 or topk_idx.is_floating_point():
            raise InvalidArgument("topk_idx must be an integer tensor of [tokens, top_k]")
        if num_experts < 1:
            raise InvalidArgument(f"num_experts is {num_experts}; it must be at least 1")
        result, event = alive(self.runtime).run(
            lambda: _normal.layout(topk_idx, num_experts, self.group_size),
            topk_idx,
            previous_event,
            async_finish,
        )
        return *result, event

    def dispatch(
        self,
        x: Rows,
        handle: tuple[Any, ...] | None = None,
        num_tokens_per_rank: torch.Tensor | None = None,
        num_tokens_per_rdma_rank: torch.Tensor | None = None,
        is_token_in_rank: torch.Tensor | None = None,
        num_tokens_per_expert: torch.Tensor | None = None,
        topk_idx: torch.Tensor | None = None,
        topk_weights: torch.Tensor | None = None,
        expert_alignment: int = 1,
        num_worst_tokens: int = 0,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Any, ...]:
        """Returns the received rows, ids and weights, each expert's count, the handle and the event."""
        num_sms = (config or Buffer).num_sms
        if handle is None:
            runtime = alive(self.runtime)
            tensors = (is_token_in_rank, num_tokens_per_expert, topk_idx, topk_weights)
            plan = _normal.Plan(*tensors, expert_alignment, num_worst_tokens)
            result, event = runtime.run(
                lambda: _normal.dispatch(runtime, x, plan, runtime.sms(num_sms)),
                (x, tensors),
                previous_event,
                async_finish,
            )
            return *result, event

        routed = _normal.routed_by(handle, self.runtime)
        if topk_idx is not None or topk_weights is not None:
            routed.runtime.exchange.reject("a dispatch with a handle takes no topk_idx or topk_weights")
        rows, event = routed.runtime.run(
            lambda: _normal.repeat(routed, x, num_sms), (x, routed), previous_event, async_finish
        )
        return rows, None, None, None, None, event

    def combine(
        self,
        x: torch.Tensor,
        handle: tuple[Any, ...],
        topk_weights: torch.Tensor | None = None,
        bias: Rows | None = None,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[torch.Tensor, torch.Tensor | None, EventOverlap]:
        """Returns each token's unweighted sum, the sum of its ranks' weights, and the event."""
        routed = _normal.routed_by(handle, self.runtime)
        result, event = routed.runtime.run(
            lambda: _normal.combine(routed, x, topk_weights, bias, (config or Buffer).num_sms),
            (x, topk_weights, bias, routed),
            previous_event,
            async_finish,
        )
        return *result, event

    def internode_dispatch(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """As ``dispatch``, whose ``num_worst_tokens`` is missing from the positional arguments."""
        rest = (0, *args[9:]) if len(args) > 9 else ()
        return self.dispatch(*args[:9], *rest, **kwargs)

    internode_combine = combine
