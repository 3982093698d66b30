"""V1's tuning record."""

import functools

from moeferry import InvalidArgument, arena_bytes_for

#: V1 never learns a batch size, so its buffers are sized for this one. Larger batches take more rounds.
_USUAL_BATCH = {"max_tokens": 4096, "top_k": 8}


@functools.lru_cache(maxsize=256)
def _staging_bytes(hidden_bytes: int, ranks: int) -> int:
    return arena_bytes_for(ranks, hidden=-(-hidden_bytes // 2), **_USUAL_BATCH)


class Config:
    """Only ``num_sms`` has a meaning here."""

    def __init__(
        self,
        num_sms: int = 20,
        num_max_nvl_chunked_send_tokens: int = 6,
        num_max_nvl_chunked_recv_tokens: int = 256,
        num_max_rdma_chunked_send_tokens: int = 6,
        num_max_rdma_chunked_recv_tokens: int = 256,
    ) -> None:
        if num_sms < 0:
            raise InvalidArgument(f"num_sms is {num_sms}; it must not be negative")
        self.num_sms = num_sms

    def get_nvl_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        return _staging_bytes(hidden_bytes, num_ranks)

    def get_rdma_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        """Normal mode needs no second buffer."""
        return 0
