"""The calls that each framework makes to the V2 buffer."""

import functools
import gc

import deep_ep
import pytest
import torch
import torch.distributed as dist
from contract_batch import Batch, replayable, round_up, same_bits
from ranks import SIZE, on_devices


def make_buffer(device, kind=deep_ep.ElasticBuffer, **options):
    sizes = {"num_max_tokens_per_rank": 16, "hidden": 256, "num_topk": 4}
    return kind(group=dist.group.WORLD, **(sizes | options), device=device)


@on_devices
def test_vllm_prefill(device):
    buffer = make_buffer(device, use_fp8_dispatch=True, allow_hybrid_mode=False, explicitly_destroy=True)
    assert buffer.get_theoretical_num_sms(num_experts=12, num_topk=4) in range(4, 65, 2)
    batch = Batch(device)
    data, scales = batch.fp8(torch.int32)
    (rows, row_scales), ids, weights, handle, event = buffer.dispatch(
        x=(batch.mine(data), batch.mine(scales)),
        topk_idx=batch.ids,
        topk_weights=batch.weights,
        num_experts=batch.experts,
        num_max_tokens_per_rank=12,
        do_expand=True,
        do_cpu_sync=True,
        async_with_compute_stream=False,
    )
    assert event.event is None and ids is None
    assert handle.num_recv_tokens_per_expert_list == batch.counts and len(rows) == sum(batch.counts)
    batch.check_expert_rows(rows, data)
    batch.check_expert_rows(row_scales, scales)
    same_bits(weights, torch.cat([batch.all_weights[pair] for pair in batch.pairs]))

    y = batch.expert_answers(len(rows), batch.starts())
    out, no_weights, event = buffer.combine(
        x=y, handle=handle, topk_weights=None, async_with_compute_stream=True, allocate_on_comm_stream=True
    )
    event.current_stream_wait()
    assert no_weights is None
    same_bits(out, batch.combined())
    buffer.destroy()
    buffer.destroy()
    assert buffer.runtime is None


@on_devices
@pytest.mark.parametrize("limit", [1, 4])
def test_vllm_graphs(device, limit):
    buffer = make_buffer(device)
    batches = [Batch(device, tokens=(limit,) * SIZE, seed=seed) for seed in range(3)]
    x, ids, y = batches[0].x.clone(), batches[0].ids.clone(), batches[0].rank_answers(SIZE * limit)

    def step():
        rows, local_ids, _, handle, _ = buffer.dispatch(
            x=x, topk_idx=ids, num_experts=12, num_max_tokens_per_rank=limit, do_cpu_sync=False
        )
        assert handle.num_recv_tokens_per_expert_list == [] and len(rows) == SIZE * limit
        kept = local_ids.clone()
        local_ids.fill_(7)
        out, _, event = buffer.combine(x=y, handle=handle, async_with_compute_stream=True)
        event.current_stream_wait()
        return rows, kept, handle, out

    replay = replayable(step, device)
    for batch in batches:
        for static, new in ((x, batch.x), (ids, batch.ids), (y, batch.rank_answers(SIZE * limit))):
            static.copy_(new)
        rows, local_ids, handle, out = replay()
        assert handle.psum_num_recv_tokens_per_scaleup_rank.tolist() == batch.rank_ends()
        assert handle.psum_num_recv_tokens_per_expert.tolist() == batch.starts()[1:]
        batch.check_rank_rows(rows, batch.all_x)
        same_bits(local_ids[: len(batch.arriving)], batch.local_ids())
        same_bits(out, batch.combined())


@on_devices
@pytest.mark.parametrize("kind", ["ElasticBuffer", "EPBuffer"])
def test_sglang_decode_and_prefill(device, kind):
    buffer = make_buffer(device, getattr(deep_ep, kind), sl_idx=0, prefer_overlap_with_compute=False)
    num_sms = buffer.get_theoretical_num_sms(12, 4)
    tuning = {"num_sms": num_sms, "num_qps": buffer.get_theoretical_num_qps(num_sms)}
    batch = Batch(device)
    data, scales = batch.fp8()
    inputs = (batch.mine(data), batch.mine(scales)), batch.ids, batch.weights
    options = {"num_experts": 12, "expert_alignment": 8, "use_tma_aligned_col_major_sf": True, **tuning}
    worst = round_up(SIZE * 16 * 4 + 7 * 4, 8)
    y = batch.expert_answers(worst, batch.starts(8))

    def decode():
        rows, _, _, handle, _ = buffer.dispatch(*inputs, do_expand=True, do_cpu_sync=False, **options)
        return rows, handle.psum_num_recv_tokens_per_expert, buffer.combine(y, handle=handle, **tuning)[0]

    (rows, row_scales), ends, out = replayable(decode, device)()
    assert len(rows) == worst and row_scales.stride() == (1, worst)
    assert ends.tolist() == [
        start + count for start, count in zip(batch.starts(8), batch.counts, strict=False)
    ]
    batch.check_expert_rows(rows, data, 8)
    batch.check_expert_rows(row_scales, scales, 8)
    same_bits(out, batch.combined())

    (rows, row_scales), ids, weights, handle, _ = buffer.dispatch(*inputs, **options)
    assert len(rows) == len(batch.arriving) and row_scales.stride() == (1, round_up(len(rows), 4))
    assert handle.num_recv_tokens_per_expert_list == [round_up(count, 8) for count in batch.counts]
    assert handle.psum_num_recv_tokens_per_expert.tolist() == batch.starts(8)[1:]
    batch.check_rank_rows(row_scales, scales)
    same_bits(ids, batch.local_ids())
    out, home_weights, _ = buffer.combine(batch.rank_answers(len(rows)), handle=handle, topk_weights=weights)
    same_bits(out, batch.combined())
    same_bits(home_weights, batch.weights.where(batch.ids >= 0, 0))


def training_layer(batch, get_buffer, overlap):
    def call(name, x, **options):
        buffer = get_buffer()
        if overlap:
            options |= {"previous_event": buffer.capture(), "allocate_on_comm_stream": True}
        *result, event = getattr(buffer, name)(x, async_with_compute_stream=overlap, **options)
        with event:
            return result

    return batch.training_layer(
        lambda x, weights: call("dispatch", x, topk_idx=batch.ids, topk_weights=weights, num_experts=12),
        functools.partial(call, "combine"),
        lambda x, handle: call("dispatch", x, handle=handle, num_sms=handle.num_sms, do_cpu_sync=False)[0],
    )


@on_devices
@pytest.mark.parametrize("overlap", [False, True])
def test_megatron_training(device, overlap):
    sizes = {"num_max_tokens_per_rank": 16, "hidden": 2880, "num_topk": 4}
    hint = deep_ep.ElasticBuffer.get_buffer_size_hint(dist.group.WORLD, **sizes)
    buffer = make_buffer(device, num_bytes=hint, **sizes)
    assert (buffer.group, buffer.num_bytes, buffer.num_max_tokens_per_rank) == (dist.group.WORLD, hint, 16)
    batch = Batch(device, hidden=2880)
    batch.check_gradients(training_layer(batch, lambda: buffer, overlap))


@on_devices
def test_torchtitan_replaces_its_buffer_between_forward_and_backward(device):
    buffers = [make_buffer(device, deterministic=True, explicitly_destroy=True)]
    batch = Batch(device)
    layer = training_layer(batch, lambda: buffers[-1], overlap=True)

    def forward_then_grow(x, weights):
        out = layer(x, weights)
        buffers.append(make_buffer(device, num_max_tokens_per_rank=64, explicitly_destroy=True))
        return out

    batch.check_gradients(forward_then_grow)
    for buffer in buffers:
        buffer.destroy()


@on_devices
@pytest.mark.parametrize("host_wait", [False, True])
def test_transformers_rebuilds_the_handle(device, host_wait):
    buffer, batch = make_buffer(device, deep_ep.EPBuffer), Batch(device)
    rows, _, weights, handle, _ = buffer.dispatch(
        batch.x, batch.ids, batch.weights, num_experts=12, do_cpu_sync=host_wait, do_expand=True
    )
    tensors = [
        handle.psum_num_recv_tokens_per_scaleup_rank,
        handle.psum_num_recv_tokens_per_expert,
        handle.num_unaligned_recv_tokens_per_expert,
        handle.recv_src_metadata,
        handle.dst_buffer_slot_idx,
    ]
    received = len(batch.arriving) if host_wait else SIZE * 16
    assert [t.shape for t in tensors] == [(SIZE,), (4,), (4,), (received, 6), batch.ids.shape]
    assert {t.dtype for t in tensors} == {torch.int32}
    assert handle.token_metadata_at_forward is None and handle.channel_linked_list is None
    # The outputs of a custom operator must not share memory.
    addresses = [t.untyped_storage().data_ptr() for t in (rows, weights, *tensors) if t.numel()]
    assert len(set(addresses)) == len(addresses)
    del handle
    gc.collect()

    def rebuilt():
        copies = [t.clone() for t in tensors]
        return deep_ep.EPHandle(True, 12, 1, 16, 4, batch.ids, received, len(rows), [], *copies, None, None)

    y = batch.expert_answers(len(rows), batch.starts())
    out, home_weights, _ = buffer.combine(y, rebuilt(), topk_weights=weights)
    same_bits(out, batch.combined())
    same_bits(home_weights, batch.weights.where(batch.ids >= 0, 0))
    again = buffer.dispatch(batch.x, handle=rebuilt(), num_experts=12, do_expand=True)[0]
    assert again.shape == rows.shape
    batch.check_expert_rows(again, batch.all_x)
