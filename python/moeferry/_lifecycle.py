"""The life of an exchange: construction, inspection, faults and the end."""

import atexit
import contextlib
import logging
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from types import TracebackType
from typing import Any, NamedTuple, TypeVar

from moeferry import _native
from moeferry._errors import Error, InvalidArgument
from moeferry._group import as_group
from moeferry._names import Transport
from moeferry._options import device_or_cpu, make_options
from moeferry._state import EXCHANGES, ExchangeState

SelfT = TypeVar("SelfT", bound="Lifecycle")


class Stats(NamedTuple):
    calls: int
    #: Rows received by each expert id, repeats and recomputations aside; 0 for other ranks' experts.
    tokens_per_expert: list[int]
    wait_seconds: list[float]  #: Time spent waiting for each rank to enter a call.
    network_bytes: int  #: Sent to other nodes, with all metadata and padding, by calls that succeeded.
    pooled_calls: int  #: Calls whose rows peers reached in this rank's pool.
    pool_misses: int  #: Dispatches and allocations that found no room there.


class Lifecycle(ExchangeState):
    """The part of ``Exchange`` that moves no tokens."""

    def __init__(
        self,
        group: Any,
        *,
        num_experts: int = 0,
        hidden: int = 0,
        top_k: int = 0,
        max_tokens: int = 0,
        dtype: Any = "bfloat16",
        device: Any = "cpu",
        timeout: float | None = None,
        placement: Iterable[int] | None = None,
        arena_bytes: int = 0,
        split_tokens: int = 0,
        zero_copy_slots: int = 0,
        zero_copy_rows: int = 0,
        maskable: bool = False,
        num_sms: int = 0,
        transport: Transport = "auto",
        node: str | int | None = None,
        replay_timeout: float | None = None,
        trap_on_error: bool = False,
        local_sms: int | None = None,
        pool_bytes: int | None = None,
        at_home_top_k: int = 0,
    ) -> None:
        """Collective. Ranks may differ only in the device's index, node, SMs, timeouts and traps.

        Args:
            group: A ``Group``, a ``torch.distributed`` process group, or an mpi4py communicator.
            num_experts: The default of each call; may be 0 if every call names its own.
            hidden, top_k, max_tokens, dtype: Size the arena; calls may use any other shape. ``max_tokens`` is
                also each call's default limit on the tokens of one rank.
            device: "cpu", "cuda" (PyTorch's current device), "cuda:1" or a ``torch.device``.
            timeout: The longest wait for a peer, in seconds. None: MOEFERRY_TIMEOUT, else 30 minutes.
            placement: The rank of each expert. None: contiguous, and as even as possible.
            arena_bytes: Sizes the staging area directly. Owned calls of any size stream through it.
            split_tokens: Reserves room for ``start_dispatch`` and ``start_combine`` of this many tokens.
            zero_copy_slots: A zero-copy view keeps its contents until this many more zero-copy dispatches
                have started. 0 reserves no room for them.
            zero_copy_rows: Rows of each such slot. 0: ranks * max_tokens, the rank layout's worst case.
            maskable: Allows ``set_masked``, and masks a silent rank in split calls instead of failing.
                Across nodes it needs GIN.
            num_sms: The default budget of a call, in SMs or CPU threads. 0 picks one for each call.
            transport: Demands a path, in place of a fallback: "memory" for every pair of ranks, or "nccl",
                "gin" or "host" between nodes. "auto": MOEFERRY_TRANSPORT, else whatever works.
            node: Names this rank's machine. None: MOEFERRY_NODE_ID, else it is detected.
            replay_timeout: The longest wait of a call that is replayed from a CUDA graph. None: ``timeout``.
            trap_on_error: A failed CUDA call ends the CUDA context rather than let its NaN be read, unless
                ``check()`` or another call raises its error within a second.
            local_sms: The further SMs on which a large call works on this rank's own memory. 0 keeps every
                call within ``num_sms``. None: MOEFERRY_LOCAL_SMS, else the rest of the GPU where that pays.
            pool_bytes: The memory in which peers reach a large dispatch's output and a combine's input with
                no copy. None: MOEFERRY_POOL_BYTES, else on CUDA room for both, up to 1 GiB. One node only.
            at_home_top_k: Across nodes, reserves room for a decode step with ``reduction="at_home"`` and up
                to this top-k, so that it is one round.
        """
        group = as_group(group)
        try:
            options = make_options(
                num_experts=num_experts,
                hidden=hidden,
                top_k=top_k,
                max_tokens=max_tokens,
                dtype=dtype,
                device=device,
                timeout=timeout,
                placement=placement,
                arena_bytes=arena_bytes,
                split_tokens=split_tokens,
                zero_copy_slots=zero_copy_slots,
                zero_copy_rows=zero_copy_rows,
                maskable=maskable,
                num_sms=num_sms,
                transport=transport,
                node=node,
                replay_timeout=replay_timeout,
                trap_on_error=trap_on_error,
                local_sms=local_sms,
                pool_bytes=pool_bytes,
                at_home_top_k=at_home_top_k,
            )
        except InvalidArgument as error:
            # The peers would wait in the rendezvous, so join it with options that make it fail on all ranks.
            with contextlib.suppress(Error):
                group._open(make_options(num_experts=-1, device=device_or_cpu(device)))
            error.ranks = [group.rank]
            raise
        self._adopt(group._open(options))

    def check(self) -> None:
        """Waits for this rank's queued eager calls, then raises the error of any call that has failed."""
        self._native.check()

    def stats(self) -> Stats:
        """Counters since construction, for finding the hot expert and the slow rank."""
        stats = Stats(*self._native.stats())
        tokens = stats.tokens_per_expert
        for num_experts, counts in self._recounted.items():
            tokens += [0] * (num_experts - len(tokens))
            for expert, count in zip(self.experts_of(self.rank, num_experts), counts.tolist(), strict=True):
                tokens[expert] -= count
        while len(tokens) > self.num_experts and tokens[-1] == 0:
            tokens.pop()
        return stats._replace(pool_misses=stats.pool_misses + self._pool_misses)

    def sleep(self) -> int:
        """Collective. Gives the arena's and the pool's memory back, and returns how many bytes that is.

        Their addresses stay, so captured graphs are valid again after ``wake``. Tensors that lie in them stay
        usable, in the host's memory. Until then calls raise, and replaying a graph fails the exchange.
        """
        if self.asleep:
            return self._native.sleep([], self._current_stream())
        unused = [] if self._pool is None else self._pool.suspend()
        if unused is None:
            self.reject(
                "sleep cannot be called inside ep.pool(), or while another thread takes from the pool"
            )
        try:
            return self._native.sleep(unused, self._current_stream())
        finally:
            self._resume_pool_if_awake()

    def wake(self) -> None:
        """Collective. Takes the memory again. If a rank finds none, all stay asleep and can try again."""
        was_asleep = self.asleep
        try:
            self._native.wake(self._current_stream())
        finally:
            if was_asleep:
                self._resume_pool_if_awake()

    @property
    def asleep(self) -> bool:
        return self._native.asleep

    def close(self) -> None:
        """Lets queued calls end and frees everything. Waits for no peer. Raises an error nobody has seen.

        During a call, from a signal handler or another thread, that call raises ``Aborted``.
        """
        self._close_pool()
        self._native.close()

    def abort(self) -> None:
        """From any thread: fails this rank's waits and its peers', finalizes what is attached, and frees."""
        self._native.abort()
        self._close_pool()

    def attach(self, resource: Any, finalize: Callable[[], object] | None = None) -> None:
        """Runs ``finalize`` (by default ``resource.close``) at close or abort, once for each resource."""
        # The closure keeps the resource alive, and so its id unique.
        self._native.attach(id(resource), lambda: resource.close() if finalize is None else finalize())

    def shrink(self: SelfT, place: Callable[[list[int]], Sequence[int]] | None = None) -> SelfT:
        """After a fault: the ranks that call this agree on who is left, and get a new exchange.

        This one is closed. ``place`` is given the survivors' old ranks, and returns the new placement.
        It is asked again if a further rank fails meanwhile. Errors name ranks by their old numbers too.
        """
        survivor = type(self).__new__(type(self))
        survivor._adopt(self._native.shrink(place))
        self._close_pool()
        return survivor

    def __enter__(self: SelfT) -> SelfT:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        # An error from closing must not hide the one that is on its way out.
        if error is None:
            self.close()
        else:
            self._close_and_log()

    def __deepcopy__(self: SelfT, memo: object) -> SelfT:
        """Copies of a model share its exchange, as its layers do."""
        return self

    def __repr__(self) -> str:
        return f"Exchange(rank={self.rank}, size={self.size}, device={self.device!r})"

    def _resume_pool_if_awake(self) -> None:
        if self._pool is not None and not self.asleep:
            self._pool.resume()

    def _close_pool(self) -> None:
        if self._pool is not None:
            self._pool.close()

    def _close_and_log(self) -> None:
        try:
            self.close()
        except Error as error:
            logging.getLogger("moeferry").error("rank %d, while closing: %s", self.rank, error)


def abort_all(exchanges: Iterable[Lifecycle] | None = None) -> None:
    """Aborts the communication of all before it finalizes or frees anything. None: all of this process."""
    _native.abort_all([each._native for each in (_own_exchanges() if exchanges is None else exchanges)])


def sleep_all() -> int:
    """Collective. Puts every open exchange of this process to sleep, and returns the bytes that it freed."""
    return sum(exchange.sleep() for exchange in _open_exchanges("sleep"))


def wake_all() -> None:
    """Collective. Wakes every open exchange of this process."""
    for exchange in _open_exchanges("wake"):
        exchange.wake()


def _open_exchanges(verb: str) -> list[Lifecycle]:
    """In the order of construction, in which the ranks have met before."""
    exchanges = [each for each in _own_exchanges() if not each._native.closed]
    if len({each.id for each in exchanges}) < len(exchanges):
        raise InvalidArgument(
            f"{verb}_all needs a process for each rank; ranks that are threads must each call ep.{verb}()"
        )
    return exchanges


def _own_exchanges() -> list[Lifecycle]:
    # A forked child inherits its parent's exchanges, which it must not close.
    return [
        each for each in list(EXCHANGES.values()) if isinstance(each, Lifecycle) and each._pid == os.getpid()
    ]


@atexit.register
def _close_all() -> None:
    # Closing would raise errors in daemon threads, which would handle them while the interpreter shuts down.
    _native.stop_other_threads()
    try:
        # Attached finalizers are Python code, so this cannot be left to the destructors.
        for exchange in _own_exchanges():
            exchange._close_and_log()
    finally:
        if gloo := sys.modules.get("moeferry._torch.gloo"):
            gloo.end_all_networks()
        _native.await_other_threads()
