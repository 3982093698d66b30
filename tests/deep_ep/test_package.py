"""The names that callers import, what is refused, and the helpers of DeepEP's test scripts."""

import importlib
import itertools
import math
from types import SimpleNamespace
from unittest import mock

import deep_ep
import pytest
import torch
import torch.distributed as dist
from contract_batch import Batch, same_bits
from deep_ep.utils import envs, gate, refs, testing
from deep_ep.utils import math as helpers
from ranks import SIZE, on_ranks, printed_by

import moeferry
import moeferry.deep_ep
from moeferry.deep_ep._low_latency import room_in


@pytest.mark.parametrize(
    ("module", "names"),
    [
        ("deep_ep", moeferry.deep_ep.__all__),
        ("deep_ep.buffers.elastic", ["ElasticBuffer", "EPHandle"]),
        ("deep_ep.buffers.ep", ["EPBuffer", "EPHandle"]),
        ("deep_ep.buffers.legacy", ["Buffer"]),
        ("deep_ep.utils", ["EventHandle", "EventOverlap"]),
        ("deep_ep.utils.event", ["EventHandle", "EventOverlap"]),
    ],
)
def test_modules_serve_the_adapter(module, names):
    for name in names:
        assert getattr(importlib.import_module(module), name) is getattr(moeferry.deep_ep, name)


def test_probes_for_the_side_branch_fail():
    assert deep_ep.__version__ == "2.1.0" and not hasattr(deep_ep, "HybridEPBuffer")
    with pytest.raises(ImportError):
        importlib.import_module("deep_ep.hybrid_ep_buffer")


def test_event_hooks_and_release():
    calls = []
    with deep_ep.EventOverlap() as nothing:
        pass
    with pytest.raises(AssertionError, match="no event"):
        nothing.current_stream_wait()
    event = deep_ep.Buffer.capture()
    event.register_hook_after_wait(lambda: calls.append("hook"))
    with pytest.raises(AssertionError, match="already pending"):
        event.register_hook_after_wait(print)
    with event:
        calls.append("body")
    assert event.event is not None
    with event(release_handle=True):
        pass
    assert calls == ["body", "hook"] and event.event is None


@pytest.mark.parametrize("ranks", [1, 8, 64, 170, 256, 1024])
@pytest.mark.parametrize("limit", [1, 128, 256])
def test_a_low_latency_hint_holds_its_limit_on_any_number_of_ranks(ranks, limit):
    room = room_in(deep_ep.Buffer.get_low_latency_rdma_size_hint(limit, 7168, ranks, 1024), ranks)
    assert room["split_tokens"] * room["hidden"] >= limit * 7168
    nodes = moeferry.Topology([rank // 8 for rank in range(ranks)], "nccl")
    assert moeferry.arena_bytes_for(nodes, arena_bytes=32 << 20, num_experts=2048, **room) < 3 << 30


def test_size_hints_are_aligned_and_monotone():
    group = SimpleNamespace(size=lambda: 8)
    axes = (1, 127, 4096, 65536), (64, 2880, 7168), (1, 8, 32)
    hints = {
        shape: deep_ep.ElasticBuffer.get_buffer_size_hint(group, *shape) for shape in itertools.product(*axes)
    }
    assert all(hint % (2 << 20) == 0 for hint in hints.values())
    for small, large in itertools.product(hints, hints):
        if all(a <= b for a, b in zip(small, large, strict=True)):
            assert hints[small] <= hints[large]


@on_ranks
def test_what_is_missing_is_refused_by_name():
    group, x = dist.group.WORLD, torch.zeros(1)
    buffer = deep_ep.Buffer(group, low_latency_mode=True, device="cpu", use_fabric=False)
    for name, call in {
        "engram_write": lambda: deep_ep.ElasticBuffer(group, 2 << 20, device="cpu").engram_write(x),
        "get_pp_buffer_size_hint": lambda: deep_ep.ElasticBuffer.get_pp_buffer_size_hint(1, 1),
        "all_gather": deep_ep.ElasticBuffer.all_gather,
        "num_cpu_bytes": lambda: deep_ep.ElasticBuffer(group, 4 << 20, 2 << 20),
    }.items():
        with pytest.raises(NotImplementedError, match=name):
            call()
    with pytest.raises(TypeError, match="use_fabrik"):
        deep_ep.Buffer(group, use_fabrik=True)
    with pytest.raises(ValueError, match="needs a torch"):
        deep_ep.Buffer(None)
    with pytest.raises(moeferry.InvalidArgument, match="enable_shrink"):
        buffer.low_latency_clean_mask_buffer()
    with pytest.raises(AssertionError, match="explicitly_destroy"):
        buffer.destroy()


@on_ranks
def test_references_follow_the_contract():
    batch = Batch("cpu")
    data, scales = batch.fp8()
    x = batch.mine(data), batch.mine(scales)
    (rows, row_scales), ids, weights, sources, counts = refs.dispatch(x, batch.ids, batch.weights, 16, 12)
    sent = data, scales, batch.all_weights, (batch.all_ranks * 16 + batch.all_tokens).int()
    for got, everyones in zip((rows, row_scales, weights, sources), sent, strict=True):
        same_bits(got, everyones[batch.arriving])
    same_bits(ids, batch.local_ids())
    assert counts.cumsum(0).tolist() == batch.rank_ends()

    y = batch.mine(batch.all_y.where(batch.all_ids[:, :, None] >= 0, 0))
    for per_rank in (False, True):
        out = refs.combine(y, batch.ids, 1, SIZE, 12, batch.x, per_rank, False)
        same_bits(out, batch.combined([batch.all_x], per_rank))
    data = refs.generate_pre_combine_data(torch.tensor([5, 6, 5]), 16, 2, 64)
    assert data[0].equal(data[2]) and len(data.flatten(0, 1).float().unique(dim=0)) == 4


def test_fp8_casts_with_a_short_last_group():
    x = torch.cat([torch.full((2, 128), 448.0), torch.full((2, 2), -7.0)], dim=1).bfloat16()
    data, scales = helpers.per_token_cast_to_fp8(x)
    assert scales.tolist() == [pytest.approx([1, 1 / 64])] * 2 and (data.float().abs() == 448).all()
    same_bits(helpers.per_token_cast_back(data, scales), x)
    same_bits(helpers.per_token_cast_back(data, torch.full((2, 1), 121 << 8 | 127, dtype=torch.int32)), x)


def test_small_helpers():
    ids = torch.tensor([[1, 3, 1, -1], [-1, -1, 0, 0]])
    helpers.inplace_unique(ids, 4)
    assert ids.tolist() == [[3, 1, -1, -1], [0, -1, -1, -1]]
    assert helpers.create_grouped_scores(torch.ones(1, 6), torch.tensor([[2, 0]]), 3).tolist() == [
        [1, 1, 0, 0, 1, 1]
    ]
    assert helpers.calc_diff(torch.tensor([0.0]), torch.tensor([1.0])) == pytest.approx(1 - 4 / 5)
    assert helpers.count_bytes(ids, None, (ids[0], [ids[0].int()])) == 64 + 32 + 16
    assert (helpers.align(9, 4), helpers.ceil_div(9, 4), helpers.safe_div(0, 0)) == (12, 3, 0)


@pytest.mark.parametrize(("precise", "tolerance"), [(True, 0.001), (False, 0.1)])
def test_unbalanced_scores(precise, tolerance):
    torch.manual_seed(0)
    loads = (
        (gate.get_unbalanced_scores(2000, 64, 4, 6, 3.0, precise).topk(6).indices // 16).flatten().bincount()
    )
    assert loads[0] / loads[1:].float().mean() == pytest.approx(3, rel=tolerance)


@on_ranks
def test_timers_run_the_function_and_can_be_divided_by():
    calls = []
    mean, least, most = testing.bench(lambda: calls.append(0), num_warmups=2, num_tests=3, flush_l2=False)
    assert len(calls) == 5 and 0 <= least <= mean <= most
    (times,) = testing.bench_kineto(lambda: None, ["absent"], 1, flush_l2=False, num_kernels_per_period=2)
    assert len(times) == 2 and all(map(math.isnan, times))


def join_as_scripts_do():
    # These scripts count nodes where torchrun counts ranks, so this is two nodes of one rank.
    with mock.patch.object(torch.cuda, "device_count", return_value=0):
        rank, size, group = envs.init_dist(0, 1, seed=7)
    dtype = torch.ones(1).dtype
    torch.set_default_dtype(torch.float32)
    _, output = printed_by(envs.dist_print, f"{rank} {size} {group.name()} {torch.initial_seed()} {dtype}")
    dist.destroy_process_group()
    return output


def test_init_dist_without_a_gpu(pool):
    assert pool.launch(join_as_scripts_do, 2) == [
        "0 2 gloo 7 torch.bfloat16\n",
        "1 2 gloo 8 torch.bfloat16\n",
    ]
