import pytest
import torch
from batches import MAX_TOKENS, Batch, open_exchange, same
from ranks import needs_gpu, on_ranks

import moeferry

pytestmark = [*needs_gpu, pytest.mark.parametrize("device", ["cuda"])]


@pytest.mark.parametrize("mode", ["owned", "zero copy", "split"])
@on_ranks
def test_a_graph_replays_with_new_routing(device, mode):
    with open_exchange(device, zero_copy_slots=1, zero_copy_rows=256, split_tokens=MAX_TOKENS) as ep:
        static = Batch(ep)

        def step():
            if mode == "split":
                got = ep.start_dispatch(*static.arguments, layout="slab").finish()
                return ep.start_combine(got.x * 2, got).finish()
            got = ep.dispatch(*static.arguments, host_wait=False, zero_copy=mode == "zero copy")
            y = ep.combine_buffer(got) if mode == "zero copy" else torch.empty_like(got.x)
            return ep.combine(torch.mul(got.x, 2, out=y), got)

        same(step(), static.combined() * 2)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            out = step()
        for seed in range(1, 5):
            batch = Batch(ep, seed)
            for target, source in zip(static.arguments, batch.arguments, strict=True):
                target.copy_(source)
            graph.replay()
            same(out, batch.combined() * 2)
        same(step(), batch.combined() * 2)


@pytest.mark.parametrize("how", ["current stream", "stream argument"])
@on_ranks
def test_calls_run_on_a_side_stream(device, how):
    with open_exchange(device) as ep:
        batch, side = Batch(ep), torch.cuda.Stream()
        x = torch.zeros_like(batch.x)
        torch.cuda.synchronize()
        # The input is ready only for work that is queued behind this delay.
        with torch.cuda.stream(side):
            torch.cuda._sleep(100_000_000)
            x.copy_(batch.x)
        stream = side if how == "stream argument" else None
        with torch.cuda.stream(None if stream else side):
            got = ep.dispatch(x, batch.ids, batch.weights, host_wait=False, stream=stream)
            ep.barrier(stream=stream)
            out = ep.combine(got.x, got, stream=stream)
        side.synchronize()
        same(out, batch.combined())


@on_ranks
def test_deterministic_fill_never_overwrites_a_result(device):
    with open_exchange(device) as ep:
        batch, side = Batch(ep), torch.cuda.Stream()
        torch.cuda.synchronize()
        torch.use_deterministic_algorithms(True)
        try:
            torch.cuda._sleep(100_000_000)
            got = ep.dispatch(*batch.arguments, stream=side)
            out = ep.combine(got.x, got, stream=side)
        finally:
            torch.use_deterministic_algorithms(False)
        torch.cuda.synchronize()
        same(out, batch.combined())


@on_ranks
def test_a_failure_without_a_host_wait_is_nan_and_then_an_error(device):
    with open_exchange(device) as ep:
        batch = Batch(ep, tokens=(3, 4, 5))
        got = ep.dispatch(*batch.arguments)
        if ep.rank == 1:
            with pytest.raises(moeferry.InvalidArgument, match="x is on cpu"):
                ep.combine(got.x.cpu(), got)
        else:
            assert ep.combine(got.x, got).isnan().all()
            with pytest.raises(moeferry.InvalidArgument) as caught:
                ep.check()
            assert caught.value.ranks == [1]
        same(ep.combine(got.x, got), batch.combined())
