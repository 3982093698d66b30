"""A pool of processes that run a test together, as the ranks of a Gloo group.

Processes, because a rank whose kernel spins would block another thread's cudaMalloc or lazy kernel loading.
"""

import contextlib
import datetime
import functools
import importlib
import inspect
import multiprocessing
import multiprocessing.connection
import os
import subprocess
import sys
import tempfile
import time
import traceback

import pytest
import torch
import torch.distributed as dist

import moeferry

SIZE = 3

needs_gpu = [
    pytest.mark.cuda,
    pytest.mark.skipif(
        moeferry.cuda_device_count() == 0, reason="no GPU, or moeferry was built without CUDA"
    ),
]
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]


def _serve(rank, store, connection):
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", f"file://{store}", timeout, world_size=SIZE, rank=rank)
    while request := connection.recv():
        module, name, arguments = request
        try:
            if arguments.get("device") == "cuda" and not torch.cuda.is_initialized():
                torch.cuda.set_device(rank % torch.cuda.device_count())
                torch.mm(*torch.ones(2, 8, 8, device="cuda")).cpu()
            dist.barrier()
            inspect.unwrap(getattr(importlib.import_module(module), name))(**arguments)
            connection.send(None)
        except BaseException:
            connection.send(traceback.format_exc())


class Pool:
    def __init__(self):
        self._workers = []

    def _start(self):
        # The compiler's own pool would import PyTorch once more for each core.
        os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
        # A fork server imports PyTorch only once, but its children could not use a driver that it had opened.
        context = multiprocessing.get_context("spawn" if moeferry.cuda_device_count() else "forkserver")
        context.set_forkserver_preload(["torch", "torch._dynamo"])
        self._folder = tempfile.TemporaryDirectory()
        for rank in range(SIZE):
            ours, theirs = context.Pipe()
            process = context.Process(
                target=_serve, args=(rank, f"{self._folder.name}/store", theirs), daemon=True
            )
            process.start()
            theirs.close()
            self._workers.append((process, ours))

    def stop(self):
        for process, _ in self._workers:
            process.kill()
            process.join()
        if self._workers:
            self._folder.cleanup()
        self._workers = []

    def run(self, function, **arguments):
        """Calls a module's function on every rank. After a failure, the next call gets new processes."""
        if not self._workers:
            self._start()
        waiting = {connection: rank for rank, (_, connection) in enumerate(self._workers)}
        for connection in waiting:
            connection.send((function.__module__, function.__name__, arguments))
        failures = []
        deadline = time.monotonic() + 300
        while waiting and (
            ready := multiprocessing.connection.wait(list(waiting), deadline - time.monotonic())
        ):
            for connection in ready:
                rank, failure = waiting.pop(connection), "the process died"
                with contextlib.suppress(EOFError, ConnectionError):
                    failure = connection.recv()
                if failure:
                    failures.append(f"rank {rank}: {failure}")
                    deadline = min(deadline, time.monotonic() + 2)
        if failures or waiting:
            self.stop()
            pytest.fail(
                "\n".join([*failures, f"still running: ranks {list(waiting.values())}"]), pytrace=False
            )


def on_ranks(function):
    """Makes a test run on every rank. Its parameters must be picklable."""

    @functools.wraps(function)
    def test(pool, **arguments):
        pool.run(function, **arguments)

    parameters = [inspect.Parameter("pool", inspect.Parameter.POSITIONAL_OR_KEYWORD)]
    test.__signature__ = inspect.Signature([*parameters, *inspect.signature(function).parameters.values()])
    return test


def on_devices(function):
    return pytest.mark.parametrize("device", DEVICES)(on_ranks(function))


def run_python(*arguments, timeout=240):
    result = subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, timeout=timeout
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result
