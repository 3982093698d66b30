"""The calls that each framework makes to the V1 buffer in normal mode."""

import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from contract_batch import Batch, replayable, round_up, same_bits
from deep_ep import Buffer, Config
from deep_ep.utils import EventHandle, EventOverlap
from ranks import SIZE, on_devices

from moeferry.deep_ep._normal import layout as layout_of

LAYOUT_NAMES = (
    "num_tokens_per_rank",
    "num_tokens_per_rdma_rank",
    "num_tokens_per_expert",
    "is_token_in_rank",
)


def plan(buffer, batch, **options):
    """The arguments that `get_dispatch_layout` makes for `dispatch`."""
    *layout, event = buffer.get_dispatch_layout(topk_idx=batch.ids, num_experts=batch.experts, **options)
    return dict(zip(LAYOUT_NAMES, layout, strict=True)) | {"previous_event": event, "topk_idx": batch.ids}


@on_devices
@pytest.mark.parametrize("experts", [12, 10, 2])
def test_layout(device, experts):
    buffer, batch = Buffer(dist.group.WORLD, 1 << 20, device=device), Batch(device, experts=experts, top_k=2)
    layout = plan(buffer, batch)
    in_rank = batch.mine((batch.all_owners[:, :, None] == torch.arange(SIZE)).any(1))
    same_bits(layout["is_token_in_rank"], in_rank)
    same_bits(layout["num_tokens_per_rank"], in_rank.sum(0).int())
    same_bits(layout["num_tokens_per_expert"], batch.ids[batch.ids >= 0].bincount(minlength=experts).int())
    assert layout["num_tokens_per_rdma_rank"] is None
    same_bits(buffer.dispatch(batch.x, **layout)[1], batch.local_ids())


def test_layout_counts_a_token_once_for_each_node_of_eight_ranks():
    per_rank, per_node, _, _ = layout_of(torch.tensor([[0, 7], [7, 8], [-1, 9]]), num_experts=10, ranks=10)
    assert per_rank.tolist() == [1, 0, 0, 0, 0, 0, 0, 2, 1, 1] and per_node.tolist() == [2, 2]


@on_devices
def test_vllm_high_throughput(device):
    buffer = Buffer(
        group=dist.group.WORLD,
        num_nvl_bytes=1 << 26,
        num_qps_per_rank=1,
        explicitly_destroy=True,
        device=device,
    )

    def dispatch(batch):
        rows, ids, weights, counts, handle, event = buffer.dispatch(
            x=batch.x,
            handle=None,
            topk_weights=batch.weights,
            expert_alignment=1,
            config=Buffer.get_dispatch_config(SIZE),
            **plan(buffer, batch, previous_event=Buffer.capture()) | {"previous_event": Buffer.capture()},
        )
        assert event.event is None and counts == batch.counts and len(rows) == len(batch.arriving)
        batch.check_rank_rows(rows, batch.all_x)
        same_bits(ids, batch.local_ids())
        same_bits(weights, batch.local_weights())
        assert [int(handle[0][source][batch.rank]) for source in range(SIZE)] == batch.rank_ends()
        assert handle[3].tolist() == batch.all_tokens[batch.arriving].tolist()
        return handle

    # Two micro-batches, each on a thread of its own. Nobody has a token in the second.
    batches = Batch(device), Batch(device, tokens=(0, 0, 0))
    with ThreadPoolExecutor(1) as other_thread:
        handles = other_thread.submit(dispatch, batches[0]).result(), dispatch(batches[1])
    for batch, handle in zip(batches, handles, strict=True):
        y = batch.rank_answers(len(batch.arriving))
        out, weights, _ = buffer.combine(x=y, handle=handle, config=Buffer.get_combine_config(SIZE))
        assert weights is None
        same_bits(out, batch.combined())
    buffer.destroy()


@on_devices
def test_sglang_normal(device):
    config = Config(num_sms=24, num_max_nvl_chunked_send_tokens=8)
    sizes = config.get_nvl_buffer_size_hint(400, SIZE), config.get_rdma_buffer_size_hint(400, SIZE)
    assert sizes[0] % 128 == 0 and sizes[1] == 0
    buffer, batch = Buffer(dist.group.WORLD, *sizes, allow_mnnvl=True, device=device), Batch(device)
    assert (buffer.group_size, buffer.low_latency_mode) == (SIZE, False)
    data, scales = batch.fp8(torch.int32)
    overlap = {"async_finish": True, "allocate_on_comm_stream": True}
    x = batch.mine(data), batch.mine(scales).T.contiguous().T
    layout = plan(buffer, batch, previous_event=Buffer.capture(), **overlap)
    (rows, row_scales), _, _, counts, handle, event = buffer.dispatch(
        x, topk_weights=batch.weights, expert_alignment=128, config=config, **layout, **overlap
    )
    event.current_stream_wait()
    assert counts == [round_up(count, 128) for count in batch.counts] and row_scales.is_contiguous()
    batch.check_rank_rows(rows, data)
    batch.check_rank_rows(row_scales, scales)
    y = batch.rank_answers(len(rows))
    out, _, event = buffer.combine(y, handle, previous_event=Buffer.capture(), config=config, **overlap)
    event.current_stream_wait()
    same_bits(out, batch.combined())


@on_devices
@pytest.mark.parametrize("overlap", [False, True])
def test_megatron_training(device, overlap):
    batch = Batch(device, hidden=2880)
    buffers = [Buffer(dist.group.WORLD, 1 << 20, 0, device=device)]

    def call(name, x, **options):
        options.setdefault("previous_event", EventOverlap(EventHandle()) if overlap else None)
        *result, event = getattr(buffers[-1], name)(x, async_finish=overlap, **options)
        with event:
            return result

    def dispatch(x, weights):
        layout = plan(buffers[-1], batch, async_finish=overlap)
        rows, ids, weights, _, handle = call("dispatch", x, topk_weights=weights, **layout)
        return rows, ids, weights, handle

    def repeat(x, handle):
        # A later, wider layer has replaced the buffer.
        buffers[-1] = Buffer(dist.group.WORLD, 1 << 21, 0, device=device)
        rows, *nothing = call("dispatch", x, handle=handle)
        assert nothing == [None] * 4
        return rows

    batch.check_gradients(batch.training_layer(dispatch, functools.partial(call, "combine"), repeat))


@on_devices
def test_the_mask_decides_the_routing(device):
    buffer, batch = Buffer(dist.group.WORLD, 1 << 20, device=device), Batch(device)
    layout = plan(buffer, batch)
    layout["is_token_in_rank"][:, 0] = True
    rows, ids, weights, counts, handle, _ = buffer.dispatch(batch.x, topk_weights=batch.weights, **layout)
    if batch.rank == 0:
        batch.arriving = torch.arange(len(batch.all_x))
    assert len(rows) == len(batch.arriving) and counts == batch.counts
    batch.check_rank_rows(rows, batch.all_x)
    same_bits(ids, batch.local_ids())
    same_bits(weights, batch.local_weights())

    out, summed, _ = buffer.combine(torch.ones_like(rows), handle, torch.ones_like(weights), bias=batch.x)
    reached = layout["is_token_in_rank"].sum(1, keepdim=True).float()
    same_bits(summed, reached.expand(-1, 4))
    torch.testing.assert_close(out, (batch.x + reached).bfloat16())
    rows, ids, weights, counts, _, _ = buffer.dispatch(batch.x, **layout | {"topk_idx": None})
    assert ids is None and weights is None and counts == batch.counts
    batch.check_rank_rows(rows, batch.all_x)


@on_devices
@pytest.mark.parametrize("own_mask", [False, True])
def test_worst_tokens_needs_no_host_wait(device, own_mask):
    buffer, batch = Buffer(dist.group.WORLD, 1 << 20, device=device), Batch(device)
    y = batch.rank_answers(40)

    def step():
        layout = plan(buffer, batch)
        if own_mask:
            layout["is_token_in_rank"] = layout["is_token_in_rank"].clone()
        rows, ids, _, counts, handle, _ = buffer.dispatch(
            batch.x, topk_weights=batch.weights, num_worst_tokens=40, **layout
        )
        assert counts == [] and len(rows) == 40
        return rows, ids, buffer.combine(y, handle)[0]

    rows, ids, out = replayable(step, device)()
    batch.check_rank_rows(rows, batch.all_x)
    same_bits(ids, torch.nn.functional.pad(batch.local_ids(), (0, 0, 0, 40 - len(batch.arriving)), value=-1))
    torch.testing.assert_close(out, batch.combined())
