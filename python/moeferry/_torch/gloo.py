"""A network over the Gloo back end of a ``torch.distributed`` group.

A send or receive of Gloo tells of its end only through ``wait()``, and a wait that times out closes every
connection of the group. Nor can one be cancelled: if its work is dropped and the peer then matches it, their
connection jams. So a thread for each exchange starts the transfers and waits for them without a deadline,
and the caller waits for that thread.
"""

import atexit
import contextlib
import datetime
import queue
import threading
import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any

import torch

from moeferry._network import Transfer, Wait

#: Tags from here to 2**31 - 1 are ours.
_FIRST_TAG = 1 << 30
#: Without an argument, a wait would end at the group's timeout, which may be shorter than the exchange's.
_FOREVER = datetime.timedelta(days=3650)
_IDLE_SECONDS = 5.0


class _Step:
    """The transfers of one call of the network."""

    def __init__(self, sends: Sequence[Transfer], receives: Sequence[Transfer]) -> None:
        self.sends, self.receives = sends, receives
        self._error: Exception | None = None
        self._ended = False
        # Ctrl-C can leave the inner lock of an Event held, so this is a plain one.
        self._gate = threading.Lock()
        self._gate.acquire()

    def end(self, error: Exception | None) -> None:
        if not self._ended:
            self._error, self._ended = error, True
            self._gate.release()

    def wait(self, seconds: float) -> bool:
        if not self._ended and not self._gate.acquire(timeout=max(seconds, 0)):
            return False
        if self._error is not None:
            raise self._error
        return True


class _Channel(threading.Thread):
    """Carries out the steps of one exchange, in order. It leaves when it has been idle for a while."""

    def __init__(self, network: "GlooNetwork", channel: int) -> None:
        super().__init__(name="moeferry-gloo", daemon=True)
        self.steps: queue.SimpleQueue[_Step] = queue.SimpleQueue()
        self._network, self._channel = network, channel
        self._works: deque[Any] = deque()

    def run(self) -> None:
        while True:
            try:
                self._carry(self.steps.get(timeout=_IDLE_SECONDS))
            except queue.Empty:
                if self._network.retire(self._channel):
                    return

    def _carry(self, step: _Step) -> None:
        group, tag = self._network.group(), _FIRST_TAG + self._channel % _FIRST_TAG
        if group is None:
            step.end(RuntimeError("the process group no longer exists"))
            return
        # Sends come first. One may write its bytes here, under a lock on which Gloo's own thread would spin
        # if bytes for a receive were arriving.
        for start, transfers in ((group.send, step.sends), (group.recv, step.receives)):
            for peer, data in transfers:
                # One lost peer must not put the others' transfers out of step.
                try:
                    self._works.append(start([torch.from_numpy(data)], peer, tag))
                except Exception as error:
                    step.end(error)
        step.sends = step.receives = ()
        while self._works:
            try:
                self._works[0].wait(_FOREVER)
            except Exception as error:
                step.end(error)
            self._works.popleft()
        step.end(None)

    def give_up(self) -> None:
        """Ends a wait that a silent peer holds up, at the cost of the group's connections."""
        with contextlib.suppress(IndexError, RuntimeError):
            self._works[0].wait(datetime.timedelta(milliseconds=1))
        # The thread must be back in Python before the interpreter goes.
        last = _Step((), ())
        self.steps.put(last)
        with contextlib.suppress(RuntimeError):
            last.wait(1.0)


class GlooNetwork:
    def __init__(self, group: Any) -> None:
        #: Weak, so that an exchange on one node does not put off the end of the group.
        self.group = weakref.ref(group)
        self._lock = threading.Lock()
        self._channels: dict[int, _Channel] = {}

    def __call__(self, channel: int, sends: Sequence[Transfer], receives: Sequence[Transfer]) -> Wait:
        step = _Step(sends, receives)
        with self._lock:
            if channel not in self._channels:
                self._channels[channel] = _Channel(self, channel)
                self._channels[channel].start()
            self._channels[channel].steps.put(step)
        return step.wait

    def retire(self, channel: int) -> bool:
        """Forgets a channel's thread, unless a step has just come for it."""
        with self._lock:
            idle = self._channels[channel].steps.empty()
            if idle:
                del self._channels[channel]
            return idle


@atexit.register
def _release_threads() -> None:
    # A thread that came back from PyTorch while the interpreter shuts down would abort the process.
    for thread in threading.enumerate():
        if isinstance(thread, _Channel):
            thread.give_up()
