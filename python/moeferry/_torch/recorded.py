"""Calls as registered operators. ``torch.compile`` traces this file, so it must not reach the binding."""

from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from moeferry._arrays import Packed, arrange
from moeferry._handle import Dispatched, Handle
from moeferry._torch import gradients, ops, ordering, shapes

if TYPE_CHECKING:
    from moeferry._lifecycle import Lifecycle

shapes.register()
gradients.register()
ordering.register_effects(ops.dispatch, ops.redispatch, ops.combine)


def any_needs_grad(bias: Any, topk_weights: Any) -> bool:
    return any(getattr(each, "requires_grad", False) for each in (*_as_sequence(bias), topk_weights))


def refuse_gradient(exchange: "Lifecycle", what: str) -> NoReturn:
    exchange.reject(
        f"{what} is not differentiable, but an argument requires grad; "
        "detach it, or make the call under torch.no_grad()"
    )


def dispatch(
    exchange: "Lifecycle",
    x: Tensor,
    topk_idx: Any,
    topk_weights: Any,
    scales: Any,
    handle: Handle | None,
    sizing: Packed,
    delivery: Packed,
    training: bool,
) -> Dispatched:
    layout, num_experts, alignment, max_tokens, capacity, host_wait = sizing
    zero_padding, quantize, column_major_scales, num_sms = delivery[:4]
    _check_tensors(exchange, x=x, topk_idx=topk_idx, topk_weights=topk_weights, scales=scales)
    _check_names(exchange, layout=layout, quantize=quantize)
    _check_integers(
        exchange,
        num_experts=num_experts,
        alignment=alignment,
        max_tokens=max_tokens,
        capacity=capacity,
        num_sms=num_sms,
    )
    if training and x.requires_grad and (quantize is not None or x.dtype.itemsize == 1):
        refuse_gradient(exchange, "a dispatch of quantised rows")
    has_scales = scales is not None or quantize is not None
    common = (exchange._key, bool(zero_padding), quantize, bool(column_major_scales), num_sms, training)

    if handle is not None:
        if topk_idx is not None or topk_weights is not None:
            exchange.reject("topk_idx and topk_weights must be None when a handle is given")
        routing = _routing(exchange, handle)
        rows, got_scales, anchor = ops.redispatch(x, scales, *routing, layout, *common)
        got = Dispatched(
            rows, got_scales if has_scales else None, None, None, None, handle._fields, *routing[:2]
        )
        got._anchor = anchor if training else handle._anchor
        got._weights = handle._weights
    else:
        if topk_idx is None:
            exchange.reject("topk_idx is None; it must be given, unless a handle is")
        sizes = [num_experts, alignment, max_tokens, capacity]
        rows, got_scales, local_idx, weights, counts, shape, sent, received, anchor = ops.dispatch(
            x, topk_idx, topk_weights, scales, layout or "expert", sizes, bool(host_wait), *common
        )
        got = Dispatched(
            rows,
            got_scales if has_scales else None,
            local_idx if layout == "rank" else None,
            weights if layout != "rank" and topk_weights is not None else None,
            counts if host_wait else None,
            (exchange.id, *shape.shape[1:]),
            sent,
            received,
        )
        if training:
            got._anchor = anchor
            got._weights = weights if topk_weights is not None and topk_weights.requires_grad else None
    arrange(got, rank_layout=layout == "rank", column_major_scales=column_major_scales)
    return got


def combine(
    exchange: "Lifecycle",
    x: Tensor,
    handle: Handle,
    bias: Any,
    topk_weights: Any,
    options: Packed,
    training: bool,
) -> Tensor:
    layout, weighted, reduction, fp8_wire, num_sms, zero_copy = options[:6]
    biases = _as_sequence(bias)
    if len(biases) > 2:
        exchange.reject(f"bias has {len(biases)} arrays; the limit is 2")
    first, second = (*biases, None, None)[:2]
    _check_tensors(exchange, x=x, bias=first, second_bias=second, topk_weights=topk_weights)
    _check_names(exchange, layout=layout, reduction=reduction)
    _check_integers(exchange, num_sms=num_sms)
    routing = _routing(exchange, handle)
    result: Tensor = ops.combine(
        x.flatten(0, 1) if x.dim() == 3 else x,
        handle._weights,
        topk_weights,
        first,
        second,
        handle._anchor,
        *routing,
        layout,
        exchange._key,
        bool(weighted),
        reduction,
        bool(fp8_wire),
        num_sms,
        zero_copy is None and not training,
    )
    return result


def _as_sequence(bias: Any) -> tuple[Any, ...]:
    return tuple(bias) if isinstance(bias, (tuple, list)) else (bias,)


def _routing(exchange: "Lifecycle", handle: Any) -> tuple[Tensor, Tensor, list[int]]:
    if not isinstance(handle, Handle):
        exchange.reject(f"handle is a {type(handle).__name__}; it must be a moeferry.Handle")
    if handle._fields[0] != exchange.id:
        exchange.reject(
            f"the handle comes from exchange {handle._fields[0]}, but this is exchange {exchange.id}"
        )
    _check_tensors(exchange, sent=handle.sent, received=handle.received)
    return handle.sent, handle.received, list(handle._fields[1:])


# PyTorch would refuse the wrong types by itself, but without telling the peers.


def _check_tensors(exchange: "Lifecycle", **values: Any) -> None:
    for name, value in values.items():
        if value is None:
            continue
        if not isinstance(value, Tensor):
            exchange.reject(f"{name} is a {type(value).__name__}; it must be a torch.Tensor")
        if value.is_meta:
            exchange.reject(f"{name} is on meta, but the exchange is on {exchange.device}")


def _check_names(exchange: "Lifecycle", **values: Any) -> None:
    for name, value in values.items():
        if value is not None and not isinstance(value, str):
            exchange.reject(f"{name} is {value!r}; it must be a string")


def _check_integers(exchange: "Lifecycle", **values: Any) -> None:
    for name, value in values.items():
        if not isinstance(value, (int, torch.SymInt, np.integer)) or not 0 <= value < 2**63:
            exchange.reject(f"{name} is {value!r}; it must be an integer from 0 to 2**63 - 1")
