"""The two ways in which DeepEP's forks let a low-latency combine overlap the down GEMM."""

from collections.abc import Mapping
from typing import Any

import torch

from moeferry import RoutingShape, Signals
from moeferry.deep_ep._runtime import Runtime

KEYWORDS = (
    "overlap",
    "num_sms",
    "src_signals",
    "src_signal_expect_value",
    "comp_signal",
    "block_m",
    "threshold",
    "packed_recv_count",
)


def signals_in(runtime: Runtime, keywords: Mapping[str, Any], shape: RoutingShape) -> Signals | None:
    """FlashInfer's GEMM has a counter for each expert, and DeepGEMM's one for each ``block_m`` rows."""
    if not keywords.get("overlap"):
        return None
    if keywords.get("src_signals") is not None:
        name, goal, rows = "src_signals", "src_signal_expect_value", shape.capacity
    elif keywords.get("comp_signal") is not None:
        name, goal, rows = "comp_signal", "threshold", keywords.get("block_m", 64)
    else:
        runtime.exchange.reject("overlap needs src_signals or comp_signal")
    if not (value := keywords.get(goal)):
        runtime.exchange.reject(f"{name} needs {goal}, the count at which a signal releases its rows")
    if not isinstance(rows, int) or rows < 1:
        runtime.exchange.reject(f"block_m is {rows!r}; it must be at least 1")
    counters, runs = keywords[name], -(-shape.capacity // rows)
    # SGLang sizes comp_signal for the least block_m, so it may be longer.
    count = shape.local_experts * runs
    if not (
        isinstance(counters, torch.Tensor)
        and counters.dtype in (torch.int32, torch.uint32)
        and counters.is_contiguous()
        and counters.numel() >= count
    ):
        runtime.exchange.reject(f"{name} must be a contiguous int32 or uint32 tensor of {count} or more")
    return Signals(counters.view(torch.int32).view(-1)[:count].view(shape.local_experts, runs), value, rows)


def sms_in(keywords: Mapping[str, Any]) -> int:
    """Unless told, the forks take a fixed number of SMs, and SGLang gives all others to the GEMM."""
    return keywords.get("num_sms") or (3 if keywords.get("src_signals") is None else 32)
