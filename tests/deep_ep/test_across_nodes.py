"""What changes for DeepEP's callers on several nodes. The other files run their usual calls there."""

import os
from unittest import mock

import deep_ep
import pytest
import torch
import torch.distributed as dist
from contract_batch import Batch, replayable, same_bits
from deep_ep.utils import refs
from deep_ep.utils.math import calc_diff
from ranks import nodes_of_ranks, on, on_four_ranks
from test_low_latency_callers import (
    LIMIT,
    answers,
    check_slabs,
    check_weighted_sum,
    masked_ranks,
    round_trip_without,
)
from test_low_latency_callers import make_buffer as make_low_latency_buffer
from test_v1_callers import LAYOUT_NAMES, plan
from test_v2_callers import make_buffer

import moeferry
from moeferry._torch.gloo import GlooNetwork


@on("cpu:aaaa", "cpu:aabb", "cpu:aaab", "cpu:abab")
def test_domain_sizes(device):
    nodes, rank, group = nodes_of_ranks(), dist.get_rank(), dist.new_group()
    physical = len(set(nodes)), nodes.count(nodes[rank])
    logical = (2, 2) if nodes == "aabb" else (1, 4)
    if not torch.cuda.is_available():
        assert deep_ep.get_physical_domain_size(group) == physical
    for hybrid, expected in ((True, logical), (False, (1, 4))):
        buffer = deep_ep.ElasticBuffer(group, 2 << 20, allow_hybrid_mode=hybrid, device=device)
        assert (
            buffer.get_physical_domain_size() == (buffer.num_rdma_ranks, buffer.num_nvlink_ranks) == physical
        )
        assert (
            buffer.get_logical_domain_size()
            == (buffer.num_scaleout_ranks, buffer.num_scaleup_ranks)
            == expected
        )
        assert (buffer.scaleout_rank_idx, buffer.scaleup_rank_idx) == divmod(rank, expected[1])
        if rank == 0:
            assert deep_ep.get_logical_domain_size(group, hybrid) == expected
        buffer.barrier()
    dist.destroy_process_group(group)


@pytest.mark.parametrize(("hybrid", "multiple"), [(True, True), (False, True), (True, False)])
@on_four_ranks
def test_counts_and_arithmetic(device, hybrid, multiple):
    buffer = make_buffer(device, allow_hybrid_mode=hybrid, allow_multiple_reduction=multiple)
    batch = Batch(device, hidden=2880, top_k=6)
    width = buffer.num_scaleup_ranks
    by_rail = (batch.all_ranks[batch.arriving] % width).bincount(minlength=width).cumsum(0).int()
    results = {}
    for expand in (False, True):
        rows, _, _, handle, _ = buffer.dispatch(batch.x, batch.ids, num_experts=12, do_expand=expand)
        same_bits(handle.psum_num_recv_tokens_per_scaleup_rank, by_rail)
        y = batch.expert_answers(len(rows), batch.starts()) if expand else batch.rank_answers(len(rows))
        results[expand] = buffer.combine(y, handle, bias=batch.x)[0]
        # Where DeepEP's direct mode sums expanded rows on each rank, the exchange sums on each node too.
        per_node = multiple and (hybrid or expand)
        same_bits(results[expand], batch.combined([batch.all_x], multiple or not expand, per_node))
    if buffer.num_scaleout_ranks > 1:
        y = batch.mine(batch.all_y.where(batch.all_ids[:, :, None] >= 0, 0))
        same_bits(results[True], refs.combine(y, batch.ids, 2, 2, 12, batch.x, multiple, multiple))


@on("cpu:aabb", "cuda:aabb")
def test_decode_in_a_graph_with_as_many_experts_as_deepep_allows(device):
    buffer, batch = make_buffer(device), Batch(device, experts=2048)
    y = batch.rank_answers(4 * 16)

    def step():
        rows, _, _, handle, _ = buffer.dispatch(batch.x, batch.ids, num_experts=2048, do_cpu_sync=False)
        return rows, buffer.combine(y, handle)[0]

    rows, out = replayable(step, device)()
    batch.check_rank_rows(rows, batch.all_x)
    same_bits(out, batch.combined())


@on("cpu:aabb", "cuda:aabb")
def test_v1_internode_and_low_latency_calls(device):
    batch = Batch(device, hidden=2880)
    buffer, config = make_low_latency_buffer(batch), deep_ep.Buffer.get_dispatch_config(4)
    per_rank, per_node, per_expert, in_rank = map(plan(buffer, batch).get, LAYOUT_NAMES)
    rows, ids, weights, counts, handle, _ = buffer.internode_dispatch(
        batch.x, None, per_rank, per_node, in_rank, per_expert, batch.ids, batch.weights, 1, config
    )
    batch.check_rank_rows(rows, batch.all_x)
    same_bits(ids, batch.local_ids())
    assert counts == batch.counts
    out, summed, _ = buffer.internode_combine(batch.rank_answers(len(rows)), handle, weights, None, config)
    same_bits(out, batch.combined())
    same_bits(summed, batch.weights.where(batch.ids >= 0, 0))

    y = answers(batch)

    def step():
        rows, _, handle, _, hook = buffer.low_latency_dispatch(
            batch.x, batch.ids, LIMIT, 12, use_fp8=False, return_recv_hook=True
        )
        hook()
        return rows, buffer.low_latency_combine(y, batch.ids, batch.weights, handle)[0]

    rows, out = replayable(step, device)()
    check_slabs(batch, rows, batch.all_x)
    check_weighted_sum(batch, out)
    with (
        mock.patch.dict(os.environ, MOEFERRY_TRANSPORT="nccl" if device == "cuda" else "host"),
        pytest.raises(moeferry.InvalidArgument, match="enable_shrink needs GPUs with transport gin"),
    ):
        make_low_latency_buffer(batch, enable_shrink=True)


@pytest.mark.skipif("NCCL_GIN_PLUGIN" not in os.environ, reason="tests/gin/run starts this")
@on("cuda:aba")
def test_vllm_masks_a_silent_rank_of_another_node_and_takes_it_back(device):
    batch = Batch(device)
    with mock.patch.dict(os.environ, MOEFERRY_TIMEOUT="6"):
        buffer = make_low_latency_buffer(batch, enable_shrink=True)
    assert buffer.runtime.exchange.topology.network == "gin"
    round_trip_without(-1, buffer, batch)
    if batch.rank != 2:
        round_trip_without(2, buffer, batch)
        assert masked_ranks(buffer, device) == [0, 0, 1]
    dist.barrier()
    buffer.low_latency_clean_mask_buffer()
    round_trip_without(-1, buffer, Batch(device))
    assert masked_ranks(buffer, device) == [0, 0, 0]


@on("cpu:aabb", "cuda:aabb")
def test_direct_mode_sums_on_each_node_where_its_messages_are_padded(device):
    batch = Batch(device, top_k=6)
    for multiple in (True, False):
        buffer = make_buffer(device, allow_hybrid_mode=False, allow_multiple_reduction=multiple)
        rows, _, _, handle, _ = buffer.dispatch(batch.x, batch.ids, num_experts=12, do_cpu_sync=False)
        out, _, _ = buffer.combine(batch.rank_answers(len(rows)), handle)
        same_bits(out, batch.combined(per_node=multiple))


@pytest.mark.parametrize(("limit", "num_nvl_bytes"), [(128, 0), (256, 1 << 30)], ids=["sglang", "vllm"])
@on("cpu:abcd")
def test_bytes_and_rounds_of_a_low_latency_step(device, limit, num_nvl_bytes):
    """Every token of a full batch goes to every node, so the CPU sends what NCCL pads any batch to."""
    hidden, experts = 7168, 8
    size = deep_ep.Buffer.get_low_latency_rdma_size_hint(limit, hidden, 4, experts)
    buffer = deep_ep.Buffer(dist.group.WORLD, num_nvl_bytes, size, low_latency_mode=True, device=device)
    x, ids = torch.randn(limit, hidden).bfloat16(), torch.arange(experts).repeat(limit, 1)
    weights = torch.rand(limit, experts)
    with mock.patch.object(
        GlooNetwork, "__call__", autospec=True, side_effect=GlooNetwork.__call__
    ) as batches:
        rows, _, handle, _, hook = buffer.low_latency_dispatch(
            x, ids, limit, experts, use_fp8=False, return_recv_hook=True
        )
        hook()
        out, _, hook = buffer.low_latency_combine(rows, ids, weights, handle, return_recv_hook=True)
        hook()
    # The rows, the weights and the sums: each has its notify messages, and then one round.
    assert batches.call_count == 3 * 2
    batches.reset_mock()
    rows_alone = 3 * 2 * x.nbytes
    assert rows_alone < buffer.runtime.exchange.stats().network_bytes <= 11.5e6 * limit / 128
    # The bound of DeepEP's own test.
    assert calc_diff(out, x * weights.sum(1, keepdim=True)) < 1e-5


@on("cpu:aabc", "cuda:aabc")
def test_low_latency_combine_rounds_once_on_demand(device):
    """With SGLang's sizes. Over GIN, each node starts two combines before the next starts any."""
    limit, hidden, rank = 128, 7168, dist.get_rank()
    size = deep_ep.Buffer.get_low_latency_rdma_size_hint(limit, hidden, 4, 8)

    def make(reduction):
        with mock.patch.dict(os.environ, MOEFERRY_LOW_LATENCY_REDUCTION=reduction):
            return deep_ep.Buffer(dist.group.WORLD, 0, size, low_latency_mode=True, device=device)

    with pytest.raises(moeferry.InvalidArgument, match="rank 1: MOEFERRY_LOW_LATENCY_REDUCTION must be"):
        make("home" if rank == 1 else "at_home")
    with pytest.raises(moeferry.Mismatch, match="at_home_top_k"):
        make("at_home" if rank == 0 else "per_rank")
    buffer = make("at_home")
    exchange = buffer.runtime.exchange
    torch.manual_seed(rank)
    x = torch.randn(5, hidden, device=device).bfloat16()
    ids = torch.arange(8, device=device).repeat(5, 1)
    # Sums of these products are exact in FP32, so only a rounding on the way could change a bit.
    weights = torch.randint(1, 64, (2, 5, 8), device=device) / 64
    rows, _, handle, _, _ = buffer.low_latency_dispatch(x, ids, limit, 8, use_fp8=False)

    def start():
        return [
            buffer.low_latency_combine(rows, ids, each, handle, return_recv_hook=True) for each in weights
        ]

    calls = exchange.stats().calls
    if exchange.topology.network == "gin":
        for node in "abc":
            if nodes_of_ranks()[rank] == node:
                started = start()
                torch.cuda.synchronize()
            dist.barrier()
    else:
        started = start()
    for (out, _, hook), each in zip(started, weights, strict=True):
        hook()
        same_bits(out, (x * each.sum(1, keepdim=True)).bfloat16())
    assert exchange.stats().calls == calls + 2


@on("cpu:aabb")
def test_a_v2_buffer_that_rounds_once_has_room_for_a_decode_step(device):
    sizes = {"num_max_tokens_per_rank": 256, "hidden": 7168, "num_topk": 8, "device": device}
    buffer = deep_ep.ElasticBuffer(dist.group.WORLD, allow_multiple_reduction=False, **sizes)
    x, ids = torch.randn(1, 7168).bfloat16(), torch.arange(8)[None]
    shape = {"hidden": 7168, "top_k": 8, "max_tokens": 256, "num_experts": 2048}
    exchange = buffer.runtime.exchange
    assert exchange.arena_bytes == moeferry.arena_bytes_for(exchange.topology, at_home_top_k=8, **shape)
    assert exchange.arena_bytes > moeferry.arena_bytes_for(exchange.topology, **shape)
    rows, _, _, handle, _ = buffer.dispatch(x, ids, num_experts=8, do_expand=True)
    same_bits(buffer.combine(rows, handle)[0], 8 * x)


@on("cpu:aabb", "cuda:aabb")
def test_low_latency_weights_follow_the_routing_of_their_dispatch(device):
    batch = Batch(device)
    buffer, ids, y = make_low_latency_buffer(batch), batch.ids.clone(), answers(batch)
    _, _, handle, _, _ = buffer.low_latency_dispatch(batch.x, ids, LIMIT, 12, use_fp8=False)
    check_weighted_sum(batch, buffer.low_latency_combine(y, ids.flip(1), batch.weights.flip(1), handle)[0])

    with pytest.raises(moeferry.InvalidArgument, match="the handle comes from exchange"):
        make_low_latency_buffer(batch).low_latency_combine(y, ids, batch.weights, handle)
    with pytest.raises(moeferry.InvalidArgument, match="topk_weights"):
        buffer.low_latency_combine(y, ids, batch.weights[:, :2], handle)

    # A slot that is dropped in place must not move the rows of the others.
    ids[:, 0], batch.all_weights[:, 0] = -1, 0
    check_weighted_sum(batch, buffer.low_latency_combine(y, ids, batch.weights, handle)[0])


@on("cpu", "cpu:aabb")
def test_low_latency_combine_refuses_the_handles_of_two_micro_batches(device):
    """Both have the same routing, so nothing but the dispatch tells their rows apart."""
    batch = Batch(device)
    buffer, y = make_low_latency_buffer(batch), answers(batch)
    handles = [buffer.low_latency_dispatch(batch.x, batch.ids, LIMIT, 12, use_fp8=False)[2] for _ in range(2)]
    with pytest.raises(moeferry.Mismatch, match="handle"):
        buffer.low_latency_combine(y, batch.ids, batch.weights, handles[batch.rank == 2])
    check_weighted_sum(batch, buffer.low_latency_combine(y, batch.ids, batch.weights, handles[0])[0])


@on("cpu", "cpu:aabb", "cuda:aabb")
def test_sglang_on_nvlink_between_machines(device):
    for top_k in (1, 4):
        batch = Batch(device, top_k=top_k)
        buffer = make_low_latency_buffer(batch, allow_mnnvl=True, use_fabric=True)
        assert buffer.runtime.exchange.topology.nodes == len(set(nodes_of_ranks()))
        rows, _, handle, _, _ = buffer.low_latency_dispatch(batch.x, batch.ids, LIMIT, 12, use_fp8=False)
        check_slabs(batch, rows, batch.all_x)
        out, _, _ = buffer.low_latency_combine(answers(batch), batch.ids, batch.weights, handle)
        check_weighted_sum(batch, out)
