import pickle
import re

import pytest
import torch
from batches import EXPERTS, Batch, open_exchange, same
from ranks import on_devices, on_ranks

import moeferry

BAD_DISPATCHES = [
    (lambda b: {"x": b.x.tolist()}, "x is a list"),
    (lambda b: {"x": b.x.double()}, "x has dtype torch.float64"),
    (lambda b: {"x": b.x[0]}, "x has 1 dimensions"),
    (lambda b: {"x": b.x.repeat(3, 1), "topk_idx": b.ids.repeat(3, 1), "topk_weights": None}, "18.*16"),
    (lambda b: {"topk_idx": None}, "topk_idx"),
    (lambda b: {"topk_idx": b.ids.tolist()}, "topk_idx is a list"),
    (lambda b: {"topk_idx": b.ids.to("meta")}, "topk_idx"),
    (lambda b: {"topk_idx": b.ids[1:]}, "topk_idx"),
    (lambda b: {"topk_idx": torch.full_like(b.ids, EXPERTS)}, "8"),
    (lambda b: {"topk_weights": b.weights.half()}, "topk_weights"),
    (lambda b: {"layout": "rows"}, "layout is 'rows'; it must be one of 'expert', 'rank', 'slab'"),
    (lambda b: {"layout": 1}, "layout is 1"),
    (lambda b: {"alignment": 2.5}, "alignment is 2.5"),
    (lambda b: {"capacity": 2**70}, f"capacity is {2**70}"),
    (lambda b: {"topk_idx": None, "topk_weights": None, "handle": "mine"}, "handle is a str"),
]

BAD_COMBINES = [
    (lambda got: {"x": got.x[1:]}, "x "),
    (lambda got: {"x": None}, "x is a NoneType"),
    (lambda got: {"handle": got.shape}, "handle is a .*RoutingShape"),
    (lambda got: {"bias": [got.x[0]] * 3}, "bias has 3 arrays; the limit is 2"),
    (lambda got: {"reduction": "sum"}, "reduction is 'sum'"),
    (lambda got: {"layout": "slab"}, "layout is 'slab'"),
    (lambda got: {"out": got.x.new_empty(got.x.shape[1], 6).T}, "out"),
    (lambda got: {"out": got.x[0].expand(6, -1)}, "out"),
]


def fails_everywhere(ep, call, good, changes, message):
    """Rank 2 makes a bad call."""
    with pytest.raises(moeferry.InvalidArgument) as caught:
        call(**{**good, **(changes() if ep.rank == 2 else {})})
        ep.check()
    assert caught.value.ranks == [2], caught.value
    assert re.search(message if ep.rank == 2 else "rank 2", str(caught.value)), (message, caught.value)


@pytest.mark.parametrize("requires_grad", [False, True])
@on_devices
def test_a_bad_argument_fails_on_every_rank_and_the_next_call_works(device, requires_grad):
    with open_exchange(device) as ep:
        batch = Batch(ep)
        batch.x.requires_grad_(requires_grad)
        good = {"x": batch.x, "topk_idx": batch.ids, "topk_weights": batch.weights}
        for change, message in BAD_DISPATCHES:
            fails_everywhere(ep, ep.dispatch, good, lambda change=change: change(batch), message)
        got = ep.dispatch(**good)
        for change, message in BAD_COMBINES:
            fails_everywhere(
                ep, ep.combine, {"x": got.x, "handle": got}, lambda change=change: change(got), message
            )
        same(ep.combine(got.x, got), batch.combined())


@on_ranks
def test_handles_are_checked_at_every_call():
    with open_exchange("cpu") as ep, open_exchange("cpu") as other:
        batch = Batch(ep)
        got, foreign = ep.dispatch(*batch.arguments), other.dispatch(*batch.arguments)
        good = {"x": got.x, "handle": got}
        fails_everywhere(ep, ep.combine, good, lambda: {"handle": foreign}, f"comes from exchange {other.id}")
        cut = got.handle
        cut.received = cut.received[:-1]
        fails_everywhere(ep, ep.combine, good, lambda: {"handle": cut}, "handle.received is int32 with shape")
        shifted = moeferry.Handle(got.shape, torch.cat([got.sent[:1], got.sent])[1:], got.received)
        fails_everywhere(ep, ep.combine, good, lambda: {"handle": shifted}, "4 bytes past a multiple of 16")


@on_ranks
def test_ranks_that_disagree():
    with open_exchange("cpu") as ep:
        batch = Batch(ep)
        with pytest.raises(moeferry.Mismatch, match="layout") as caught:
            ep.dispatch(*batch.arguments, layout="rank" if ep.rank == 1 else "expert")
        copy = pickle.loads(pickle.dumps(caught.value))
        assert (type(copy), str(copy), copy.ranks) == (moeferry.Mismatch, str(caught.value), [1])


@pytest.mark.parametrize(
    "bad",
    [{"dtype": torch.float64}, {"hidden": "wide"}, {"placement": 3}, {"top_k": -1}, {"transport": "rdma"}],
    ids=str,
)
@on_ranks
def test_a_bad_option_fails_construction_on_every_rank(bad):
    mine = torch.distributed.get_rank() == 1
    with pytest.raises(moeferry.InvalidArgument, match=next(iter(bad)) if mine else "rank 1") as caught:
        open_exchange("cpu", **(bad if mine else {}))
    assert caught.value.ranks == [1]


def test_not_a_group():
    with pytest.raises(moeferry.InvalidArgument, match="group is a NoneType"):
        moeferry.Exchange(None, num_experts=1)


def test_finalizing_needs_the_library():
    with pytest.raises(moeferry.InvalidArgument, match="absent"):
        moeferry.finalize_communicators([1], library="/absent/libnccl.so")
