"""Starts a process for each rank, and passes on what rank 0 reports."""

import multiprocessing
import tempfile
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess

from moeferry.bench.report import Event
from moeferry.bench.settings import Settings

#: How long the other ranks get to notice a failure and leave by themselves.
_GRACE_SECONDS = 5.0


def run_ranks(settings: Settings, on_event: Callable[[Event], None]) -> list[int]:
    """Returns the ranks that failed, each of which has printed why."""
    context = multiprocessing.get_context("spawn")
    reader, writer = context.Pipe(duplex=False)
    with reader, writer, tempfile.TemporaryDirectory() as folder:
        ranks = [
            context.Process(target=_rank_main, args=(settings, rank, f"{folder}/store", writer), daemon=True)
            for rank in range(settings.ranks)
        ]
        try:
            for process in ranks:
                process.start()
            _relay(reader, ranks, on_event)
        finally:
            _end(ranks)
    return [rank for rank, process in enumerate(ranks) if process.exitcode != 0]


def _relay(reader: Connection, ranks: Sequence[BaseProcess], on_event: Callable[[Event], None]) -> None:
    """Returns when every rank has ended, or one has failed."""
    while True:
        running = [process.sentinel for process in ranks if process.exitcode is None]
        if reader.poll():
            on_event(reader.recv())
        elif not running or any(process.exitcode for process in ranks):
            return
        else:
            wait([reader, *running])


def _end(ranks: Sequence[BaseProcess]) -> None:
    deadline = time.monotonic() + _GRACE_SECONDS
    for process in ranks:
        if process.is_alive():
            process.join(max(0.0, deadline - time.monotonic()))
            process.kill()
            process.join()


def _rank_main(settings: Settings, rank: int, store: str, writer: Connection) -> None:
    from moeferry.bench.rank import Rank

    Rank(settings, rank, store).run(writer.send if rank == 0 else lambda event: None)
