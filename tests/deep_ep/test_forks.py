"""What vLLM and SGLang ask of DeepEP's forks, and the wait counters."""

import threading
import time
from unittest import mock

import pytest
import torch
from contract_batch import Batch, replayable, same_bits
from microscaling import to_nvfp4, untile
from ranks import SIZE, on_devices, on_ranks
from test_low_latency_callers import LIMIT, SLAB, answers, check_slabs, check_weighted_sum, make_buffer

import moeferry


def rows_of_scales(tiles):
    """From [experts, row tiles, words, 32, 4, 4] to bytes of [experts, rows, scales]."""
    assert tiles.is_contiguous() and tiles.dtype == torch.float8_e4m3fn
    return untile(tiles.view(torch.int32)[..., 0])[:, :SLAB].contiguous().view(torch.uint8)


@pytest.mark.parametrize("hooked", [False, True])
@on_devices
def test_nvfp4_with_a_global_scale_in_a_graph(device, hooked):
    batch = Batch(device, hidden=2880)
    buffer, y, experts = make_buffer(batch), answers(batch), len(batch.local)
    scale = torch.full((experts,), 37.5, device=device)
    waiting = {"async_finish": not hooked, "return_recv_hook": hooked}

    def step():
        rows, _, handle, event, hook = buffer.low_latency_dispatch(
            batch.x, batch.ids, LIMIT, 12, use_fp8=False, use_nvfp4=True, x_global_scale=scale, **waiting
        )
        (hook or event.current_stream_wait)()
        assert handle[3] == 2880
        return rows, buffer.low_latency_combine(y, batch.ids, batch.weights, handle)[0]

    (rows, scales), out = replayable(step, device)()
    assert (rows.shape, scales.shape) == ((SLAB, 1440, experts), (32, 4, 1, 4, 45, experts))
    pairs, block_scales = (each.to(device) for each in to_nvfp4(batch.all_x, scale[:1]))
    check_slabs(batch, rows.permute(2, 0, 1), pairs)
    check_slabs(batch, rows_of_scales(scales.permute(5, 2, 4, 0, 1, 3)), block_scales)
    check_weighted_sum(batch, out)


@pytest.mark.parametrize("swizzled", [False, True])
@on_devices
def test_rows_that_are_nvfp4_already(device, swizzled):
    batch = Batch(device, hidden=256)
    buffer, token_scales = make_buffer(batch), batch.all_x.float().abs().amax(1) / (448 * 6)
    pairs, scales = (each.to(device) for each in to_nvfp4(batch.all_x, 1 / token_scales))

    def dispatch(ids):
        options = {"per_token_scale": batch.mine(token_scales), "swizzle_scales": swizzled}
        own_scales = batch.mine(scales)
        if not swizzled:
            own_scales = own_scales.repeat_interleave(2, 1)[:, ::2]
        got, counts, handle, _, hook = buffer.low_latency_dispatch_fp4(
            batch.mine(pairs), own_scales, ids, LIMIT, 12, return_recv_hook=True, **options
        )
        hook()
        return got, counts, handle

    (rows, got_scales, got_token_scales), _, handle = dispatch(batch.ids)
    check_slabs(batch, rows, pairs)
    check_slabs(batch, rows_of_scales(got_scales) if swizzled else got_scales.view(torch.uint8), scales)
    check_slabs(batch, got_token_scales, token_scales)
    assert got_token_scales.is_contiguous()
    check_weighted_sum(batch, buffer.low_latency_combine(answers(batch), batch.ids, batch.weights, handle)[0])

    # An expert that a token names twice gets its scale once.
    (*_, got_token_scales), counts, _ = dispatch(torch.full_like(batch.ids, 4))
    if counts.any():
        same_bits(got_token_scales[counts.argmax(), : len(token_scales)], token_scales)


@pytest.mark.parametrize("gemm", ["flashinfer", "deep_gemm"])
@on_devices
def test_combine_overlaps_the_down_gemm(device, gemm):
    batch = Batch(device)
    buffer, y = make_buffer(batch), answers(batch)
    _, counts, handle, _, _ = buffer.low_latency_dispatch(batch.x, batch.ids, LIMIT, 12)
    if gemm == "flashinfer":
        signal = torch.zeros(len(y), dtype=torch.int32, device=device)
        options = {"src_signals": signal.view(torch.uint32), "src_signal_expect_value": 100}
        done = signal + 100
    else:
        signal = torch.zeros(len(y) * SLAB // 4, dtype=torch.int32, device=device)
        options = {
            "comp_signal": signal,
            "block_m": 8,
            "threshold": 56,
            "num_sms": 3,
            "packed_recv_count": counts,
        }
        done = signal.clone()
        runs = torch.arange(0, SLAB, 8, device=device)
        done[: len(y) * len(runs)] = 56 * (runs < counts[:, None]).flatten()
    late = torch.full_like(y, float("nan"))
    stream = torch.cuda.Stream() if device == "cuda" else None
    if stream:
        torch.cuda.synchronize()

    def run_gemm():
        with torch.cuda.stream(stream):
            late.copy_(y)
            signal.copy_(done)

    timer = threading.Timer(0.05, run_gemm)
    timer.start()
    with mock.patch.object(buffer.runtime, "sms", wraps=buffer.runtime.sms) as sms:
        out, _, hook = buffer.low_latency_combine(
            late, batch.ids, batch.weights, handle, return_recv_hook=True, overlap=True, **options
        )
    timer.join()
    hook()
    check_weighted_sum(batch, out)
    # Any more would be taken from the GEMM.
    sms.assert_called_once_with(options.get("num_sms", 32))


@on_devices
def test_wait_counters_find_the_slow_rank(device):
    batch = Batch(device)
    buffer, y = make_buffer(batch), answers(batch)
    dispatch, combine = torch.ones(2, SIZE, dtype=torch.int64, device=device)
    exchange = buffer.runtime.exchange
    exchange.barrier()
    exchange.barrier()
    before = torch.tensor(exchange.stats().wait_seconds, dtype=torch.float64)
    time.sleep(2 * (batch.rank == 1))
    _, _, handle, _, hook = buffer.low_latency_dispatch(
        batch.x, batch.ids, LIMIT, 12, None, dispatch, return_recv_hook=True
    )
    hook()
    buffer.low_latency_combine(y, batch.ids, batch.weights, handle, combine_wait_recv_cost_stats=combine)
    waited = torch.tensor(exchange.stats().wait_seconds, dtype=torch.float64) - before
    torch.testing.assert_close((dispatch + combine - 2).cpu().double() / 1e9, waited)
    assert waited[batch.rank] == 0 and (waited[1] > 1) == (batch.rank != 1)


@on_ranks
def test_what_the_forks_options_refuse():
    batch = Batch("cpu", hidden=256)
    buffer, y, ids = make_buffer(batch), answers(batch), batch.ids
    _, _, handle, _, _ = buffer.low_latency_dispatch(batch.x, ids, LIMIT, 12)
    pairs, scales = to_nvfp4(batch.x, torch.ones(1))
    nvfp4 = {"use_nvfp4": True, "use_fp8": False}

    def dispatch(**options):
        buffer.low_latency_dispatch(batch.x, ids, LIMIT, 12, **options)

    def with_token_scales(ids):
        buffer.low_latency_dispatch_fp4(pairs, scales, ids, LIMIT, 12, per_token_scale=torch.ones(len(pairs)))

    def combine(**options):
        buffer.low_latency_combine(y, ids, batch.weights, handle, **options)

    for words, call in [
        ("use_fp8=False", lambda: dispatch(use_nvfp4=True)),
        ("x_global_scale", lambda: dispatch(**nvfp4)),
        ("differs between experts", lambda: dispatch(**nvfp4, x_global_scale=torch.arange(4.0))),
        ("on meta", lambda: dispatch(**nvfp4, x_global_scale=torch.ones(4, device="meta"))),
        ("topk_idx must be", lambda: with_token_scales(None)),
        ("topk_idx must be", lambda: with_token_scales(ids[:, 0])),
        (
            "dispatch_wait_recv_cost_stats is",
            lambda: dispatch(dispatch_wait_recv_cost_stats=torch.ones(SIZE)),
        ),
        ("multiple of 64", lambda: buffer.low_latency_dispatch_fp4(pairs[:, :8], scales, ids, LIMIT, 12)),
        ("scales is", lambda: buffer.low_latency_dispatch_fp4(pairs, scales[:, :4], ids, LIMIT, 12)),
        ("src_signals or comp_signal", lambda: combine(overlap=True)),
        ("needs src_signal_expect_value", lambda: combine(overlap=True, src_signals=torch.ones(9).int())),
        ("needs threshold", lambda: combine(overlap=True, comp_signal=torch.ones(9).int())),
        ("comp_signal must be", lambda: combine(overlap=True, comp_signal=torch.ones(1).int(), threshold=1)),
    ]:
        with pytest.raises(moeferry.InvalidArgument, match=words):
            call()
    with pytest.raises(TypeError, match="overlab"):
        combine(overlab=True)
