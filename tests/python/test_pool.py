import gc
import os

import numpy as np
import pytest
import torch
import torch.distributed as dist
from batches import Batch, open_exchange, same
from layers import Problem, parallel_layer
from ranks import on, on_one_node, on_ranks

import moeferry

HIDDEN, TOKENS, POOL_BYTES = 4096, (60, 50, 40), 64 << 20


def open_pooled(device, **options):
    """A GPU would not use the pool for batches as small as these. The ranks restore their environment."""
    os.environ["MOEFERRY_LARGE_PATHS"] = "1"
    sizes = {"hidden": HIDDEN, "max_tokens": 60, "pool_bytes": POOL_BYTES, "local_sms": 2}
    return open_exchange(device, **{**sizes, **options})


def batch_of(ep, seed=0):
    return Batch(ep, seed, tokens=TOKENS, hidden=HIDDEN)


def counts(ep):
    stats = ep.stats()
    return stats.pooled_calls, stats.pool_misses


@pytest.mark.parametrize("host_wait", [True, False])
@on_one_node
def test_both_calls_use_the_pool(device, host_wait):
    with open_pooled(device) as ep:
        batch = batch_of(ep)
        got = ep.dispatch(*batch.arguments, host_wait=host_wait)
        expected = batch.expert_rows(batch.all_x)
        same(got.x[: len(expected)], expected)
        same(ep.combine(ep.empty(got).copy_(got.x), got), batch.combined())
        assert counts(ep) == (2 if host_wait else 1, 0)


@on_ranks
def test_numpy_arrays_use_the_pool():
    with open_pooled("cpu") as ep:
        batch = batch_of(ep)
        got = ep.dispatch(*(each.numpy() for each in batch.arguments))
        out = ep.combine(np.negative(got.x, out=ep.empty(got)), got)
        same(torch.from_numpy(out), -batch.combined())
        assert counts(ep) == (2, 0)


@on_one_node
def test_kept_outputs_fill_the_pool_and_stay_right(device):
    with open_pooled(device) as ep:
        batches = [batch_of(ep, seed) for seed in range(4)] * 16
        kept = [ep.dispatch(*batch.arguments).x for batch in batches]
        pooled, misses = counts(ep)
        assert pooled > 0 and misses > 0 and pooled + misses == len(batches)
        for batch, x in zip(batches, kept, strict=True):
            same(x, batch.expert_rows(batch.all_x))
        del kept, x
        ep.dispatch(*batches[0].arguments)
        assert counts(ep) == (pooled + 1, misses)


@pytest.mark.parametrize("layout", ["expert", "rank"])
@on_one_node
def test_backward_has_the_rows_that_it_saved(device, layout):
    with open_pooled(device) as ep:
        problems = [Problem(ep, seed=seed, tokens=TOKENS) for seed in range(3)]
        outs = [parallel_layer(ep, *problem.arguments, layout=layout) for problem in problems]
        for problem, out in zip(problems, outs, strict=True):
            problem.loss(out).backward()
            problem.check(out)
        # A backward that weighs its rows gains nothing from the pool.
        assert counts(ep) == (3 if layout == "expert" else 6, 0)


@on_one_node
def test_outputs_outlive_the_pool_and_the_exchange(device):
    with open_pooled(device) as ep:
        batch = batch_of(ep)
        got = ep.dispatch(*batch.arguments)
        ep.release_pool()
        same(ep.combine(got.x, got), batch.combined())
        same(ep.dispatch(*batch.arguments).x, got.x)
        assert counts(ep) == (1, 0)
    same(got.x, batch.expert_rows(batch.all_x))


@on_ranks
def test_the_size_of_the_pool():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MOEFERRY_POOL_BYTES", str(POOL_BYTES))
        with open_exchange("cpu") as ep, open_exchange("cpu", pool_bytes=0) as without:
            assert (ep.pool_bytes, without.pool_bytes) == (POOL_BYTES, 0)
            assert ep.arena_bytes == without.arena_bytes + POOL_BYTES
        with open_exchange("cpu", maskable=True) as ep:
            assert ep.pool_bytes == 0
        patch.setenv("MOEFERRY_POOL_BYTES", "1G")
        with pytest.raises(moeferry.InvalidArgument, match='MOEFERRY_POOL_BYTES is "1G"'):
            open_exchange("cpu")
    with pytest.raises(moeferry.Mismatch, match="pool_bytes"):
        open_exchange("cpu", pool_bytes=dist.get_rank() << 21)

    def default_for(max_tokens):
        sizes = {"hidden": 7168, "top_k": 8, "max_tokens": max_tokens}
        return moeferry.arena_bytes_for(8, device="cuda", **sizes) - moeferry.arena_bytes_for(8, **sizes)

    assert (default_for(128), default_for(4096)) == (36 << 20, 1 << 30)


@on_one_node
def test_empty_and_pool_compile_and_refuse_bad_sizes(device):
    def layer(ep, *arguments):
        got = ep.dispatch(*arguments)
        with ep.pool(1 << 20):
            y = ep.empty(got).copy_(got.x)
        return ep.combine(y, got)

    with open_pooled(device) as ep:
        batch = batch_of(ep)
        same(
            torch.compile(layer, backend="aot_eager", fullgraph=True)(ep, *batch.arguments), batch.combined()
        )
        torch.compiler.reset()
        got = ep.dispatch(*batch.arguments)
        assert ep.empty(got, hidden=np.int64(8), dtype=torch.float16).shape == (len(got.x), 8)
        for words, call in [
            ("hidden is 2.5", lambda: ep.empty(got, hidden=2.5)),
            ("got is a Handle", lambda: ep.empty(got.handle)),
            ("nbytes is -1", lambda: ep.pool(-1)),
        ]:
            with pytest.raises(moeferry.InvalidArgument, match=words):
                call()


@on("cuda")
def test_a_gemm_can_allocate_in_the_pool(device):
    with open_pooled(device) as ep:
        batch, identity = batch_of(ep), torch.eye(HIDDEN, device=device)
        got = ep.dispatch(*batch.arguments)
        with ep.pool(got.x.nbytes):
            y = got.x @ identity
        same(ep.combine(y, got), batch.combined())
        assert counts(ep) == (2, 0)
        with ep.pool(2 * POOL_BYTES):
            y = got.x @ identity
        same(ep.combine(y, got), batch.combined())
        assert counts(ep) == (2, 1)
        with ep.pool(got.x.nbytes):
            assert torch.ones(POOL_BYTES, device=device).sum() == POOL_BYTES
        with ep.pool(got.x.nbytes):
            y = got.x @ identity
        same(ep.combine(y, got), batch.combined())
        assert counts(ep)[0] == 2


@on("cuda")
def test_pooled_tensors_are_pytorchs_own(device):
    with open_pooled(device) as ep:
        batch, other, side = batch_of(ep), batch_of(ep, 1), torch.cuda.Stream()
        x = ep.dispatch(*batch.arguments).x
        address = x.data_ptr()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(500_000_000)
            late = x.clone()
        x.record_stream(side)
        del x
        x = ep.dispatch(*other.arguments).x
        assert x.data_ptr() != address
        torch.cuda.synchronize()
        same(late, batch.expert_rows(batch.all_x))
        x.untyped_storage().resize_(0)
        assert counts(ep) == (2, 0)


@on("cuda")
def test_a_graph_keeps_its_outputs_beside_eager_calls_that_use_the_pool(device):
    with open_pooled(device) as ep, torch.no_grad():
        batch, other, graph = batch_of(ep), batch_of(ep, 1), torch.cuda.CUDAGraph()

        def step():
            got = ep.dispatch(*batch.arguments, host_wait=False)
            return ep.combine(ep.empty(got).copy_(got.x), got)

        step()
        with torch.cuda.graph(graph):
            out = step()
        kept = ep.dispatch(*other.arguments).x
        # Rank 0 replays what the others call.
        same(graph.replay() or out if ep.rank == 0 else step(), batch.combined())
        same(kept, other.expert_rows(other.all_x))
        ep.release_pool()
        out.zero_()
        graph.replay()
        same(out, batch.combined())


def free_bytes():
    torch.cuda.synchronize()
    dist.barrier()
    free, _ = torch.cuda.mem_get_info()
    dist.barrier()
    return free


@pytest.mark.parametrize("settings", ["expandable_segments:False", "expandable_segments:True"])
@on("cuda")
def test_release_gives_the_memory_back(device, settings):
    gc.collect()
    torch._C._accelerator_setAllocatorSettings(settings)
    try:
        with open_pooled(device, pool_bytes=4 << 30) as ep:
            batch = batch_of(ep)
            same(ep.dispatch(*batch.arguments).x, batch.expert_rows(batch.all_x))
            assert counts(ep) == (1, 0)
            before = free_bytes()
            ep.release_pool()
            assert free_bytes() - before > 3 << 30
    finally:
        torch._C._accelerator_setAllocatorSettings("expandable_segments:False")
