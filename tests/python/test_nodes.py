"""Four ranks on two nodes: over real Gloo on the CPU, and over NCCL on GPUs."""

import os
import pickle
import signal

import pytest
import torch
import torch.distributed as dist
from batches import EXPERTS, HIDDEN, MAX_TOKENS, TOP_K, Batch, open_exchange, same
from ranks import nodes_of_ranks, on, on_four_ranks
from test_autograd import check_layer
from test_layouts import check_round_trip

import moeferry


def round_trip(ep, **sizes):
    batch = Batch(ep, **sizes)
    got = ep.dispatch(*batch.arguments)
    same(ep.combine(got.x, got), batch.combined())


def test_topology():
    topology = moeferry.Topology("xyxxzz", "nccl")
    assert repr(topology) == "Topology(ranks 0,2,3 | 1 | 4-5, network='nccl')"
    assert (topology.ranks, topology.nodes, topology.node_of(4), topology.ranks_of(0)) == (6, 3, 2, [0, 2, 3])
    assert (topology.path(0, 3), topology.path(0, 1)) == ("memory", "nccl")
    assert [topology.carrier(source, 2) for source in range(6)] == [4, 4, 5, 4, 4, 5]
    assert pickle.loads(pickle.dumps(topology)) == topology != moeferry.Topology("xyxxzz", "gin")
    paired = moeferry.Topology("ab", "gin", "nccl")
    assert repr(paired) == "Topology(ranks 0 | 1, network='gin', host_wait_network='nccl')"
    assert pickle.loads(pickle.dumps(paired)) == paired != moeferry.Topology("ab", "gin")
    plain = pickle.loads(pickle.dumps(moeferry.Topology("ab", "nccl", why_not_gin="too old")))
    assert repr(plain) == "Topology(ranks 0 | 1, network='nccl', why_not_gin='too old')"
    assert plain == moeferry.Topology("ab", "nccl", "nccl")
    for call, words in [
        (lambda: moeferry.Topology("ab", why_not_gin=3), "why_not_gin is 3"),
        (lambda: topology.path(0, -1), "rank is -1"),
        (lambda: topology.carrier(0, 3), "node is 3"),
        (lambda: moeferry.Topology([]), "labels is empty"),
        (lambda: moeferry.Topology("ab", "rdma"), "network is 'rdma'; it must be one of"),
    ]:
        with pytest.raises(moeferry.InvalidArgument, match=words):
            call()


@on_four_ranks
def test_layouts_and_gradients(device):
    with open_exchange(device) as ep:
        assert ep.topology == moeferry.Topology(nodes_of_ranks(), "host" if device == "cpu" else "nccl")
        assert ("transport gin" in ep.topology.why_not_gin) == (device != "cpu")
        sizes = {"num_experts": EXPERTS, "hidden": HIDDEN, "top_k": TOP_K, "max_tokens": MAX_TOKENS}
        assert ep.arena_bytes == moeferry.arena_bytes_for(
            ep.topology, **sizes, dtype="float32", device=device
        )
        for layout in ("expert", "rank", "slab"):
            for host_wait in (True, False):
                check_round_trip(ep, layout, host_wait, hidden=2880, dtype=torch.bfloat16)
                check_layer(ep, layout=layout, host_wait=host_wait, alignment=4)


@on_four_ranks
def test_a_token_crosses_once_for_each_remote_node(device):
    with open_exchange(device) as ep:
        sent, batch = [], Batch(ep)
        for hidden in (64, 128):
            before = ep.stats().network_bytes
            ep.dispatch(batch.x[:, :hidden], batch.ids)
            sent.append(ep.stats().network_bytes - before)
        remote = [rank for rank in range(ep.size) if ep.topology.path(ep.rank, rank) != "memory"]
        their_experts = torch.tensor([expert for rank in remote for expert in ep.experts_of(rank)])
        leaving = torch.isin(batch.ids.cpu(), their_experts).any(1).sum()
        assert sent[1] - sent[0] == leaving * 64 * 4


@on("cpu:aabb", "cuda:aabb")
def test_errors_reach_the_other_node_and_the_next_call_works(device):
    with open_exchange(device) as ep:
        batch = Batch(ep)
        for kind, changes in [
            (moeferry.InvalidArgument, {"alignment": 2.5}),
            (moeferry.InvalidArgument, {"topk_idx": torch.full_like(batch.ids, EXPERTS)}),
            (moeferry.Mismatch, {"layout": "rank"}),
        ]:
            with pytest.raises(kind) as caught:
                ep.dispatch(**{"x": batch.x, "topk_idx": batch.ids, **(changes if ep.rank == 3 else {})})
            assert caught.value.ranks == [3]
            round_trip(ep)


@on("cpu:aaaa")
def test_node_and_transport_options(device):
    node = dist.get_rank() // 3
    with open_exchange(device, node=node, transport="host") as ep:
        assert ep.topology == moeferry.Topology("aaab", "host")
    for options, words in [({"transport": "memory"}, "memory"), ({"maskable": True}, "maskable")]:
        with pytest.raises(moeferry.InvalidArgument, match=words):
            open_exchange(device, node=node, **options)


def go_on_without_rank_1():
    with open_exchange("cpu") as ep:
        round_trip(ep)
        dist.barrier()
        if ep.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(moeferry.PeerLost) as caught:
            round_trip(ep)
        assert caught.value.ranks == [1]
        with ep.shrink() as smaller:
            assert (smaller.original_ranks, smaller.topology) == ([0, 2, 3], moeferry.Topology("abb", "host"))
            round_trip(smaller)


def test_survivors_of_a_killed_rank_shrink(pool):
    pool.run(go_on_without_rank_1, "aabb", dying=[1])
