import gc
import importlib
import sys
import threading
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from batches import Batch, open_exchange, same
from ranks import on, on_devices, on_one_node, on_ranks
from test_pool import batch_of, counts, free_bytes, open_pooled

import moeferry


def round_trip(ep, batch):
    got = ep.dispatch(*batch.arguments)
    same(ep.combine(got.x, got), batch.combined())


@on_devices
def test_calls_are_refused_until_the_wake(device):
    with open_exchange(device, arena_bytes=16 << 20) as ep:
        batch = Batch(ep)
        round_trip(ep, batch)
        assert 8 << 20 < ep.sleep() <= ep.arena_bytes
        assert ep.asleep and ep.sleep() == 0
        with pytest.raises(moeferry.InvalidArgument, match="asleep"):
            ep.dispatch(*batch.arguments)
        ep.wake()
        ep.wake()
        assert not ep.asleep
        round_trip(ep, batch)
        ep.sleep()


@on_one_node
def test_tensors_in_the_pool_stay_usable(device):
    with open_pooled(device) as ep:
        batch = batch_of(ep)
        got = ep.dispatch(*batch.arguments)
        ep.sleep()
        same(got.x, batch.expert_rows(batch.all_x))
        got.x.neg_()
        # This one comes from outside the pool, where it would not survive.
        kept = ep.empty(got).copy_(got.x)
        with ep.pool(got.x.nbytes):
            doubled = got.x * 2
        ep.wake()
        same(kept, -batch.expert_rows(batch.all_x))
        same(doubled, kept * 2)
        same(ep.combine(got.x, got), -batch.combined())
        round_trip(ep, batch)
        assert counts(ep)[0] == 4


@on_devices
def test_views_and_unfinished_calls_survive(device):
    with open_exchange(
        device, arena_bytes=8 << 20, split_tokens=16, zero_copy_slots=1, zero_copy_rows=99
    ) as ep:
        batch = Batch(ep)
        got = ep.dispatch(*batch.arguments, zero_copy=True)
        rows = ep.combine_buffer(got).copy_(-got.x)
        pending = ep.start_combine(got.x.clone(), got)
        ep.sleep()
        same(pending.finish(), batch.combined())
        same(got.x, batch.expert_rows(batch.all_x))
        ep.wake()
        same(got.x, batch.expert_rows(batch.all_x))
        same(ep.combine(rows, got), -batch.combined())


@on("cuda")
def test_the_gpu_gets_its_memory_back_and_graphs_stay_valid(device):
    gc.collect()
    with open_pooled(device, pool_bytes=1 << 30, arena_bytes=256 << 20) as ep, torch.no_grad():
        batch, graph = batch_of(ep), torch.cuda.CUDAGraph()
        # This leaves a segment of half the pool in PyTorch's cache.
        round_trip(ep, batch)
        assert counts(ep) == (2, 0)
        with torch.cuda.graph(graph):
            got = ep.dispatch(*batch.arguments, host_wait=False)
            out = ep.combine(got.x, got)
        assert sum(size for _, size in ep._pool.suspend()) > 256 << 20
        ep._pool.resume()
        for _ in range(2):
            before = free_bytes()
            freed = ep.sleep()
            assert freed > ep.arena_bytes - (8 << 20)
            sharing = -(-ep.size // torch.cuda.device_count())
            assert free_bytes() - before > sharing * (freed - (32 << 20))
            trainer = torch.full((1 << 30,), 255, dtype=torch.uint8, device=device)
            del trainer
            torch.cuda.empty_cache()
            ep.wake()
            out.zero_()
            graph.replay()
            same(out, batch.combined())
            round_trip(ep, batch)
        assert counts(ep) == (6, 0)


@on("cuda")
def test_live_tensors_move_to_the_host(device):
    """It fails where the driver has no host memory for its virtual memory API. They then stay on the GPU."""
    with open_pooled(device) as ep:
        got = ep.dispatch(*batch_of(ep).arguments)
        assert ep.sleep() == ep.arena_bytes, "the control words and got.x are still in the GPU's memory"
        del got


@on("cuda")
def test_a_sleep_inside_the_pools_context_is_refused(device):
    with open_pooled(device) as ep:
        with pytest.raises(moeferry.InvalidArgument, match=r"inside ep\.pool"), ep.pool(1 << 20):
            ep.sleep()
        assert not ep.asleep


@on_ranks
def test_vllms_worker_puts_all_open_exchanges_to_sleep():
    gc.collect()
    seen = []

    class Worker:
        def sleep(self, level=1):
            seen.append((level, one.asleep, other.asleep))

        def wake_up(self, tags=None):
            seen.append((tags, one.asleep, other.asleep))

    stand_in = SimpleNamespace(gpu_worker=SimpleNamespace(Worker=Worker))
    with mock.patch.dict(sys.modules, {"vllm.v1.worker": stand_in}):
        worker = importlib.import_module("moeferry.vllm").SleepingWorker()
    closed = open_exchange("cpu")
    closed.close()
    # Earlier tests may have left exchanges open in this process.
    with (
        mock.patch.dict(moeferry._state.EXCHANGES, {"closed": closed}, clear=True),
        open_exchange("cpu") as one,
        open_exchange("cpu") as other,
    ):
        worker.sleep(level=2)
        worker.wake_up(tags=["weights"])
        worker.wake_up(["kv_cache"])
        assert seen == [(2, True, True), (["weights"], False, False), (["kv_cache"], False, False)]
        round_trip(other, Batch(other))


def test_sleep_all_refuses_ranks_that_are_threads():
    exchanges = []
    threads = [
        threading.Thread(
            target=lambda group=group: exchanges.append(moeferry.Exchange(group, arena_bytes=1 << 20))
        )
        for group in moeferry.Group.threads(2)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    with exchanges[0], exchanges[1], pytest.raises(moeferry.InvalidArgument, match=r"each call ep\.sleep"):
        moeferry.sleep_all()
