"""Timers for test scripts."""

import math
import statistics
import time
from collections.abc import Callable, Sequence

import torch
from torch.profiler import ProfilerActivity, profile


def _evict_l2() -> None:
    cache_bytes = torch.cuda.get_device_properties().L2_cache_size
    torch.zeros(4 * cache_bytes, dtype=torch.uint8, device="cuda")


def _stopwatch(fn: Callable[[], object]) -> Callable[[], float]:
    """Runs `fn`. The result tells the seconds it took, and waits for the GPU only when asked."""
    if not torch.cuda.is_available():
        started = time.perf_counter()
        fn()
        seconds = time.perf_counter() - started
        return lambda: seconds

    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
    start.record()
    fn()
    end.record()

    def read() -> float:
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3

    return read


def bench(
    fn: Callable[[], object],
    num_warmups: int = 50,
    num_tests: int = 50,
    post_fn: Callable[[], object] | None = None,
    flush_l2: bool = True,
) -> tuple[float, float, float]:
    """The mean, least and greatest seconds of a call of `fn`."""
    for _ in range(num_warmups):
        fn()
    watches = []
    for _ in range(num_tests):
        if flush_l2 and torch.cuda.is_available():
            _evict_l2()
        watches.append(_stopwatch(fn))
        if post_fn is not None:
            post_fn()
    seconds = [read() for read in watches]
    return statistics.fmean(seconds), min(seconds), max(seconds)


def bench_kineto(
    fn: Callable[[], object],
    kernel_names: str | Sequence[str],
    num_tests: int = 30,
    suppress_kineto_output: bool = False,
    trace_path: str | None = None,
    flush_l2: bool = True,
    barrier_comm_profiling: bool = False,
    num_kernels_per_period: int = 1,
    barrier: Callable[[], object] | None = None,
) -> float | list[float] | list[float | list[float]]:
    """The mean seconds of the GPU kernels whose names contain each of `kernel_names`.

    Where a kernel runs `num_kernels_per_period` times in a call, each launch gets its own mean. A name that
    matches nothing gets NaN, which scripts can divide by.
    """
    del suppress_kineto_output
    on_gpu = torch.cuda.is_available()
    fn()
    # The profiler's start holds up the driver, and a call that is still under way may wait for other ranks.
    if on_gpu:
        torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]) as profiler:
        for _ in range(num_tests):
            if flush_l2 and on_gpu:
                _evict_l2()
            if barrier_comm_profiling:
                (barrier or torch.distributed.barrier)()
            fn()
        if on_gpu:
            torch.cuda.synchronize()
    if trace_path is not None:
        profiler.export_chrome_trace(trace_path)

    # The raw records: `profiler.events()` takes seconds to build a tree of them.
    assert profiler.profiler is not None
    records = profiler.profiler.kineto_results.events()
    kernels = [record for record in records if record.device_type().name == "CUDA"]
    kernels.sort(key=lambda kernel: kernel.start_ns())

    def seconds_of(name: str) -> float | list[float]:
        durations = [kernel.duration_ns() / 1e9 for kernel in kernels if name in kernel.name()]
        phases = [durations[phase::num_kernels_per_period] for phase in range(num_kernels_per_period)]
        means = [statistics.fmean(phase) if phase else math.nan for phase in phases]
        return means if num_kernels_per_period > 1 else means[0]

    if isinstance(kernel_names, str):
        return seconds_of(kernel_names)
    return [seconds_of(name) for name in kernel_names]
