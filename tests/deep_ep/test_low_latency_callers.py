"""The calls that each framework makes to the V1 buffer in low-latency mode."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from contract_batch import Batch, replayable, same_bits
from deep_ep import Buffer
from deep_ep.utils.math import per_token_cast_to_fp8
from ranks import SIZE, nodes_of_ranks, on_devices, on_one_node
from test_v1_callers import plan

LIMIT = 12
SLAB = SIZE * LIMIT


def make_buffer(batch, **options):
    size = Buffer.get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank=LIMIT,
        hidden=batch.hidden,
        num_ranks=batch.ranks,
        num_experts=batch.experts,
    )
    return Buffer(dist.group.WORLD, 0, size, low_latency_mode=True, device=batch.device, **options)


def check_slabs(batch, got, everyones):
    assert got.shape[:2] == (len(batch.local), batch.ranks * LIMIT)
    for slab, (tokens, _) in zip(got, batch.pairs, strict=True):
        same_bits(slab[: len(tokens)], everyones[tokens])


def answers(batch):
    local, slab = len(batch.local), batch.ranks * LIMIT
    return batch.expert_answers(local * slab, range(0, local * slab, slab)).view(local, slab, -1)


def check_weighted_sum(batch, out, without_rank=-1, maskable=False):
    if len(set(nodes_of_ranks())) > 1 and batch.top_k > 1:
        weights = batch.all_weights.where(batch.all_owners != without_rank, 0)
        same_bits(out, batch.combined(weights=weights, per_node=not maskable))
        return
    counted = (batch.all_owners >= 0) & (batch.all_owners != without_rank)
    exact = (batch.all_y.double() * batch.all_weights.where(counted, 0)[:, :, None]).sum(1)
    # One rounding to BF16, and FP32 sums.
    torch.testing.assert_close(out.double(), batch.mine(exact), rtol=2**-8, atol=1e-5)


@on_devices
@pytest.mark.parametrize(("hidden", "experts", "top_k"), [(2880, 12, 4), (1024, 33, 32)])
def test_vllm_hooks_with_two_micro_batches(device, hidden, experts, top_k):
    batches = [Batch(device, (LIMIT, 0, 7), hidden, experts, top_k, seed) for seed in range(2)]
    buffer = make_buffer(batches[0])
    hooked = {"async_finish": False, "return_recv_hook": True}
    started = [
        buffer.low_latency_dispatch(b.x, b.ids, LIMIT, experts, use_fp8=True, **hooked) for b in batches
    ]
    combines = []
    for batch, ((rows, scales), counts, handle, event, hook) in zip(batches, started, strict=True):
        assert hook() is None and event.event is None
        assert counts.tolist() == batch.counts
        groups = -(-hidden // 128)
        assert scales.stride() == (SLAB * groups, 1, SLAB)
        for got, expected in zip((rows, scales), per_token_cast_to_fp8(batch.all_x), strict=True):
            check_slabs(batch, got, expected)
        out = torch.empty_like(batch.x)
        combined, _, hook = buffer.low_latency_combine(
            answers(batch), batch.ids, batch.weights, handle, zero_copy=False, out=out, **hooked
        )
        assert combined is out
        combines.append((out, hook))
    for batch, (out, hook) in zip(batches, combines, strict=True):
        hook()
        check_weighted_sum(batch, out)


@on_devices
@pytest.mark.parametrize("hooked", [False, True])
def test_sglang_alternates_modes_with_ue8m0_in_a_graph(device, hooked):
    batch = Batch(device, hidden=1024)
    buffer, y = make_buffer(batch, num_qps_per_rank=3, allow_mnnvl=True), answers(batch)
    options = {"async_finish": not hooked, "return_recv_hook": hooked}

    def step():
        rows, _, handle, event, hook = buffer.low_latency_dispatch(
            batch.x, batch.ids, LIMIT, 12, round_scale=True, use_ue8m0=True, **options
        )
        (hook or event.current_stream_wait)()
        out, event, hook = buffer.low_latency_combine(
            x=y, topk_idx=batch.ids, topk_weights=batch.weights, handle=handle, **options
        )
        (hook or event.current_stream_wait)()
        return rows, out

    replay = replayable(step, device)
    exponents = per_token_cast_to_fp8(batch.all_x)[1].log2().ceil()
    data = (batch.all_x.float() / exponents.exp2().repeat_interleave(128, 1)).to(torch.float8_e4m3fn)
    for _ in range(2):
        batch.check_rank_rows(buffer.dispatch(batch.x, **plan(buffer, batch))[0], batch.all_x)
        buffer.clean_low_latency_buffer(LIMIT, 1024, 12)
        (rows, scales), out = replay()
        assert scales.stride() == (SLAB * 2, 1, SLAB)
        check_slabs(batch, scales, (exponents + 127).byte().view(torch.int32))
        check_slabs(batch, rows, data)
        check_weighted_sum(batch, out)


@on_devices
def test_handle_statistics_and_zero_copy(device):
    batch = Batch(device)
    buffer, stats = make_buffer(batch), torch.ones(4, dtype=torch.int32, device=device)
    rows, _, handle, _, hook = buffer.low_latency_dispatch(
        batch.x, batch.ids, LIMIT, 12, stats, use_fp8=False, return_recv_hook=True
    )
    hook()
    hook()
    check_slabs(batch, rows, batch.all_x)
    assert stats.tolist() == [count + 1 for count in batch.counts]
    source_tokens, runs, *sizes = handle
    assert sizes == [LIMIT, 200, 12]
    check_slabs(batch, source_tokens, batch.all_tokens.int())
    for expert_runs, (tokens, _) in zip(runs.tolist(), batch.pairs, strict=True):
        sources = batch.all_ranks[tokens]
        assert expert_runs == [int((sources < q).sum() << 32 | (sources == q).sum()) for q in range(SIZE)]

    buffer.get_next_low_latency_combine_buffer(handle).copy_(answers(batch))
    out, _, hook = buffer.low_latency_combine(rows, batch.ids, batch.weights, handle, zero_copy=True)
    assert hook is None
    check_weighted_sum(batch, out)


def masked_ranks(buffer, device):
    status = torch.empty(SIZE, dtype=torch.int32, device=device)
    buffer.low_latency_query_mask_buffer(status)
    return status.tolist()


def round_trip_without(rank, buffer, batch):
    kept = [batch.all_ranks[tokens] != rank for tokens, _ in batch.pairs]
    batch.pairs = [
        (tokens[keep], slots[keep]) for (tokens, slots), keep in zip(batch.pairs, kept, strict=True)
    ]
    rows, counts, handle, _, _ = buffer.low_latency_dispatch(batch.x, batch.ids, LIMIT, 12, use_fp8=False)
    assert counts.tolist() == [int(keep.sum()) for keep in kept]
    check_slabs(batch, rows, batch.all_x)
    out, _, _ = buffer.low_latency_combine(answers(batch), batch.ids, batch.weights, handle)
    check_weighted_sum(batch, out, rank, maskable=True)


@on_one_node
def test_vllm_masks_a_rank_and_recovers(device):
    batch = Batch(device)
    buffer = make_buffer(batch, enable_shrink=True)
    neighbour = (batch.rank + 1) % SIZE
    buffer.low_latency_update_mask_buffer(neighbour, True)
    assert masked_ranks(buffer, device) == [rank == neighbour for rank in range(SIZE)]
    buffer.low_latency_clean_mask_buffer()
    assert masked_ranks(buffer, device) == [0, 0, 0]
    raw = buffer.get_local_buffer_tensor(dtype=torch.int8, use_rdma_buffer=True)
    assert raw.shape == (buffer.num_rdma_bytes,)
    raw.zero_()
    round_trip_without(-1, buffer, batch)
    if batch.rank != 2:
        buffer.low_latency_update_mask_buffer(2, True)
        round_trip_without(2, buffer, batch)
    dist.barrier()


@on_one_node
def test_a_silent_rank_is_masked(device):
    batch = Batch(device)
    with mock.patch.dict(os.environ, MOEFERRY_TIMEOUT="2"):
        buffer = make_buffer(batch, enable_shrink=True)
    if batch.rank != 0:
        buffer.clean_low_latency_buffer(LIMIT, 200, 12)
        assert masked_ranks(buffer, device) == [1, 0, 0]
        round_trip_without(0, buffer, batch)
    dist.barrier()
