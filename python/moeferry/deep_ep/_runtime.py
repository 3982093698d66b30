"""An exchange, driven with DeepEP's rules for streams."""

from collections.abc import Callable, Iterator
from typing import Any, TypeAlias, TypeVar

import torch

from moeferry import Dispatched, Exchange, Handle, InvalidArgument
from moeferry._torch.tensors import is_capturing
from moeferry.deep_ep._events import EventHandle, EventOverlap, handle_of

ResultT = TypeVar("ResultT")
#: Rows, or quantised rows and their scales.
Rows: TypeAlias = torch.Tensor | tuple[torch.Tensor, torch.Tensor]

#: DeepEP's limit. A buffer never learns the real count, and across nodes the exchange must reserve for it.
_MOST_EXPERTS = 2048
#: What a buffer reserves for one rounding across nodes, if it is not told its top-k.
USUAL_TOP_K = 8
#: Runtimes that await destroy(). A captured graph may still use a buffer that its owner has dropped.
_UNDESTROYED: set["Runtime"] = set()


def round_up(value: int, multiple: int) -> int:
    return value + -value % multiple


def pack(got: Dispatched) -> Rows:
    rows: Rows = got.x if got.scales is None else (got.x, got.scales)
    return rows


class Runtime:
    def __init__(self, group: Any, device: Any, explicitly_destroy: bool, **options: Any) -> None:
        if device is None:
            device = "cuda" if torch.cuda.is_available() else "cpu"
        # DeepEP's callers never ask for errors: they count on a failed step ending the worker.
        self.exchange = Exchange(
            group, device=device, num_experts=_MOST_EXPERTS, trap_on_error=True, **options
        )
        self.device = torch.device(self.exchange.device)
        self.on_gpu = self.device.type == "cuda"
        self.comm_stream: torch.cuda.Stream | None = None
        if self.on_gpu:
            self.comm_stream = torch.cuda.Stream(self.device, priority=-1)  # type: ignore[no-untyped-call]
        if explicitly_destroy:
            _UNDESTROYED.add(self)

    def close(self) -> None:
        _UNDESTROYED.discard(self)
        self.exchange.close()

    def sms(self, wanted: int) -> int:
        """A call's ``num_sms``. On the CPU that counts threads, for which DeepEP's numbers are too large."""
        return wanted if self.on_gpu else 0

    def current_stream(self) -> torch.cuda.Stream | None:
        return torch.cuda.current_stream(self.device) if self.on_gpu else None

    def capturing(self) -> bool:
        return is_capturing(self.device)

    def unpack(self, x: Rows) -> tuple[torch.Tensor, torch.Tensor | None]:
        if not isinstance(x, tuple):
            return x, None
        if len(x) != 2:
            self.exchange.reject(f"x is a tuple of {len(x)}; it must be a tensor or (data, scales)")
        return x

    def require(self, name: str, tensor: object, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        """Checks an argument that the exchange will not see as it is, failing the call on every rank."""
        if not isinstance(tensor, torch.Tensor):
            found = f"a {type(tensor).__name__}"
        elif (tensor.shape, tensor.dtype, tensor.device) != (shape, dtype, self.device):
            found = f"{tensor.dtype} {list(tensor.shape)} on {tensor.device}"
        else:
            return
        self.exchange.reject(f"{name} is {found}; it must be {dtype} {list(shape)} on {self.device}")

    def require_stats(self, stats: object, num_experts: int) -> None:
        even_share, spare = divmod(num_experts, self.exchange.size)
        local = even_share + (self.exchange.rank < spare)
        self.require("cumulative_local_expert_recv_stats", stats, (local,), torch.int32)

    def run(
        self,
        work: Callable[[], ResultT],
        inputs: object = None,
        previous_event: object = None,
        asynchronous: bool = False,
    ) -> tuple[ResultT, EventOverlap]:
        """Runs ``work`` outside autograd, on the stream that the arguments ask for.

        ``inputs`` and the result are searched for tensors to protect from the caching allocator.
        """
        if torch.is_grad_enabled():
            with torch.no_grad():
                return self.run(work, inputs, previous_event, asynchronous)
        if self.on_gpu and torch.cuda.current_device() != self.device.index:
            with torch.cuda.device(self.device):
                return self.run(work, inputs, previous_event, asynchronous)
        comm, previous = self.comm_stream, handle_of(previous_event)
        if comm is None or (previous is None and not asynchronous):
            # A synchronous call gains nothing from a second stream, so it runs on the current one.
            return work(), EventOverlap(EventHandle() if asynchronous else None)

        current = torch.cuda.current_stream(self.device)
        if previous is None:
            comm.wait_stream(current)
        else:
            previous._hold(comm)
        with torch.cuda.stream(comm):
            result = work()
            done = EventHandle()
        for tensor in _tensors_in(inputs):
            tensor.record_stream(comm)
        for tensor in _tensors_in(result):
            tensor.record_stream(current)
        if not asynchronous:
            done.current_stream_wait()
        return result, EventOverlap(done if asynchronous else None)


class Sleeper:
    """What every buffer has beyond DeepEP's: its memory can be given back. Collective."""

    runtime: Runtime | None

    def sleep(self) -> int:
        """Frees the buffer's memory until ``wake()``, and returns how many bytes. Graphs stay valid."""
        return alive(self.runtime).exchange.sleep()

    def wake(self) -> None:
        alive(self.runtime).exchange.wake()


def alive(runtime: Runtime | None) -> Runtime:
    if runtime is None:
        raise InvalidArgument("this buffer has been destroyed")
    return runtime


def _tensors_in(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        if value.is_cuda:
            yield value
    elif isinstance(value, Handle):
        yield from (value.sent, value.received)
    elif isinstance(value, tuple):
        for item in value:
            yield from _tensors_in(item)
