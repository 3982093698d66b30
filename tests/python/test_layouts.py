import pytest
import torch
from batches import MAX_TOKENS, Batch, open_exchange, run_sign_experts, same, sign_of
from hypothesis import given, settings
from hypothesis import strategies as st
from ranks import DEVICES, SIZE, on_devices

import moeferry


def check_expert_rows(batch, got, alignment):
    rows, weights = got.x.flatten(0, -2).cpu(), got.row_weights.flatten().cpu()
    counts = [len(batch.tokens_of(expert)) for expert in batch.local_experts]
    assert got.counts.tolist() == counts
    assert got.host_counts in (None, counts)
    next_row = 0
    for local, (expert, first) in enumerate(zip(batch.local_experts, got.offsets.tolist(), strict=True)):
        slab = got.shape.layout == "slab"
        assert first == (local * got.shape.capacity if slab else next_row)
        tokens = batch.tokens_of(expert)
        same(rows[first : first + len(tokens)], batch.all_x[tokens])
        same(
            weights[first : first + len(tokens)],
            (batch.all_weights * (batch.all_ids == expert)).sum(1)[tokens],
        )
        next_row = first + -(-len(tokens) // alignment) * alignment
        assert slab or not rows[first + len(tokens) : next_row].any()


def check_handle(batch, handle):
    received = batch.received()
    count, here = len(received), batch.local_ids()[received] >= 0
    assert handle.rank_starts.tolist() == [
        int((batch.sources[received, 0] < r).sum()) for r in range(handle.shape.ranks + 1)
    ]
    same(handle.sources[:count], batch.sources[received])
    same(handle.slot_weights[:count], batch.all_weights[received] * here)
    same(handle.slot_rows[:count] >= 0, here)


def check_round_trip(ep, layout, host_wait, alignment=1, **sizes):
    batch = Batch(ep, **sizes)
    options = {"num_experts": sizes.get("experts", 0), "alignment": alignment}
    got = ep.dispatch(*batch.arguments, layout=layout, host_wait=host_wait, **options)
    assert (got.host_counts is not None) == host_wait
    check_handle(batch, moeferry.Handle(got.shape, got.sent.clone(), got.received.clone()))
    if not host_wait:
        assert got.shape == ep.plan_shape(*batch.ids.shape, layout=layout, **options)

    if layout == "rank":
        received = batch.received()
        assert len(got.x) == (len(received) if host_wait else ep.size * MAX_TOKENS)
        same(got.x[: len(received)], batch.all_x[received])
        same(got.topk_idx[: len(received)], batch.local_ids()[received])
        assert (got.topk_idx[len(received) :] == -1).all()
        y = (got.x * got.topk_weights.sum(1, keepdim=True)).to(got.x.dtype)
        same(ep.combine(y, got), batch.combined())
    else:
        assert got.x.dim() == (3 if layout == "slab" else 2)
        assert got.topk_idx is None and got.topk_weights is None
        check_expert_rows(batch, got, alignment)
        same(ep.combine(run_sign_experts(got, batch.local_experts), got), batch.combined(sign_of))


def round_trip(device, layout, host_wait, **options):
    with open_exchange(device) as ep:
        check_round_trip(ep, layout, host_wait, **options)


@pytest.mark.parametrize("host_wait", [True, False])
@pytest.mark.parametrize("layout", ["expert", "rank", "slab"])
@on_devices
def test_rows_arrive_in_order_and_come_back_weighted(device, layout, host_wait):
    round_trip(device, layout, host_wait, alignment=4 if layout == "expert" else 1, dtype=torch.bfloat16)


@pytest.mark.parametrize("layout", ["expert", "rank"])
@on_devices
def test_no_rank_has_tokens(device, layout):
    round_trip(device, layout, host_wait=True, tokens=(0, 0, 0))


@pytest.mark.parametrize("device", DEVICES)
def test_any_shape(pool, device):
    @settings(max_examples=40 if device == "cpu" else 8, deadline=None, derandomize=True, database=None)
    @given(
        layout=st.sampled_from(["expert", "rank", "slab"]),
        host_wait=st.booleans(),
        alignment=st.sampled_from([1, 3, 8]),
        seed=st.integers(0, 1000),
        tokens=st.tuples(*[st.integers(0, MAX_TOKENS)] * SIZE),
        hidden=st.integers(1, 300) | st.just(2880),
        experts=st.integers(1, 20),
        nodes=st.sampled_from([None, "aab", "aba", "abc"] if device == "cpu" else [None]),
        top_k=st.integers(1, 2),
        dtype=st.sampled_from([torch.bfloat16, torch.float16, torch.float32]),
    )
    def check(**case):
        pool.run(round_trip, device=device, **case)

    check()


@on_devices
def test_placement_table(device):
    with open_exchange(device, placement=torch.tensor([2, 0, 2, 0, 0, 2, 2, 2])) as ep:
        assert ep.local_experts == [[1, 3, 4], [], [0, 2, 5, 6, 7]][ep.rank]
        batch = Batch(ep)
        got = ep.dispatch(*batch.arguments)
        same(ep.combine(run_sign_experts(got, ep.local_experts), got), batch.combined(sign_of))


@on_devices
def test_rebuilt_handle_repeats_the_routing(device):
    with open_exchange(device) as ep:
        batch = Batch(ep)
        first = ep.dispatch(*batch.arguments)
        ep.dispatch(*Batch(ep, seed=1).arguments)
        handle = moeferry.Handle(first.shape, first.sent.clone(), first.received.clone())

        again = ep.dispatch(batch.x[:, :7].half(), handle=handle)
        same(again.x, first.x[:, :7].half())
        same(ep.combine(first.x, again), batch.combined())
        by_rank = ep.dispatch(batch.x, handle=handle, layout="rank")
        same(by_rank.x, batch.all_x[batch.received()])
        same(ep.combine(handle.slot_weights, handle, layout="rank"), batch.weights * (batch.ids >= 0))

        with pytest.raises(moeferry.InvalidArgument, match="sent has shape"):
            moeferry.Handle(first.shape, first.sent[:-1], first.received)
        with pytest.raises(moeferry.InvalidArgument, match="received has dtype"):
            moeferry.Handle(first.shape, first.sent, first.received.float())
