"""The operators ``torch.ops.moeferry.*``.

Operators take only tensors and scalars. So an exchange is named by its key, a handle is its two tensors and
the fields of its shape after the exchange's id, and a result that a call does not have is an empty tensor.
Results are lists, since Inductor cannot follow data-dependent sizes in a tuple from an ordered operator.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from moeferry import _native
from moeferry._errors import InvalidArgument
from moeferry._handle import RoutingShape, decode_shape, unchecked_handle, view_part
from moeferry._lifecycle import EXCHANGES, Lifecycle

if TYPE_CHECKING:
    from moeferry._arrays import Arrays


def exchange_of(key: str) -> Lifecycle:
    exchange = EXCHANGES.get(key)
    if exchange is None:
        raise InvalidArgument("the exchange of this graph no longer exists; keep it until backward has run")
    return exchange


def _tensors(exchange: Lifecycle, *, zeroed: bool = False, sent_words: int = 0) -> "Arrays":
    from moeferry._torch.tensors import Tensors

    return Tensors(exchange.device, quick=False, zeroed=zeroed, sent_words=sent_words)


def shape_of(fields: Sequence[int]) -> RoutingShape:
    return decode_shape((0, *fields))


def largest_plan(exchange: Lifecycle, topk_idx: Tensor, layout: str, sizes: Sequence[int]) -> tuple[int, ...]:
    """The shape of the largest batch. Sizing by it gives every batch the same static shapes."""
    tokens = sizes[2] or exchange.max_tokens or int(topk_idx.shape[0])
    return exchange._native.plan_shape(tokens, int(topk_idx.shape[1]), (layout, *sizes, False))


def carry(fields: Sequence[int], device: torch.device) -> Tensor:
    """Integers as the sizes of a tensor without elements, where the compiler can follow them."""
    return torch.empty_strided((0, *fields), (0,) * (len(fields) + 1), dtype=torch.int32, device=device)


def nothing(like: Tensor) -> Tensor:
    return like.new_empty(0, dtype=torch.float32)


@torch.library.custom_op("moeferry::dispatch", mutates_args=())
def dispatch(
    x: Tensor,
    topk_idx: Tensor,
    topk_weights: Tensor | None,
    scales: Tensor | None,
    layout: str,
    sizes: Sequence[int],
    host_wait: bool,
    key: str,
    zero_padding: bool,
    quantize: str | None,
    column_major_scales: bool,
    num_sms: int,
    training: bool,
) -> list[Tensor]:
    exchange = exchange_of(key)
    sent_words = 0
    if not host_wait and topk_idx.dim() == 2:
        try:
            sent_words = _native.offsets_of(largest_plan(exchange, topk_idx, layout, sizes))["sent_words"]
        except InvalidArgument as error:
            exchange.reject(str(error))
    # Whatever lay in rows that hold no token would reach the gradients of the experts' weights.
    zeroed = training and (not host_wait or not zero_padding or layout == "slab")
    rows, got_scales, local_idx, weights, counts, fields, sent, received = exchange._native.dispatch(
        _tensors(exchange, zeroed=zeroed, sent_words=sent_words).native,
        x,
        topk_idx,
        topk_weights,
        scales,
        None,
        (layout, *sizes, host_wait),
        (zero_padding, quantize, column_major_scales, num_sms, False, False),
    )
    if layout == "rank" and topk_weights is not None:
        weights = unchecked_handle(fields, sent, received).slot_weights.clone()
    return [
        rows,
        nothing(x) if got_scales is None else got_scales,
        nothing(x) if local_idx is None else local_idx,
        nothing(x) if weights is None else weights,
        nothing(x) if counts is None else torch.tensor(counts, dtype=torch.int64, device="cpu"),
        carry(fields[1:], x.device),
        sent,
        received,
        nothing(x),
    ]


@torch.library.custom_op("moeferry::redispatch", mutates_args=())
def redispatch(
    x: Tensor,
    scales: Tensor | None,
    sent: Tensor,
    received: Tensor,
    fields: Sequence[int],
    layout: str | None,
    key: str,
    zero_padding: bool,
    quantize: str | None,
    column_major_scales: bool,
    num_sms: int,
    training: bool,
) -> list[Tensor]:
    exchange = exchange_of(key)
    zeroed = training and (shape_of(fields).capacity != 0 or not zero_padding)
    rows, got_scales = exchange._native.dispatch(
        _tensors(exchange, zeroed=zeroed).native,
        x,
        None,
        None,
        scales,
        unchecked_handle((exchange.id, *fields), sent, received),
        (layout, 0, 1, 0, 0, False),
        (zero_padding, quantize, column_major_scales, num_sms, False, False),
    )[:2]
    return [rows, nothing(x) if got_scales is None else got_scales, nothing(x)]


@torch.library.custom_op("moeferry::combine", mutates_args=())
def combine(
    x: Tensor,
    row_weights: Tensor | None,
    topk_weights: Tensor | None,
    bias: Tensor | None,
    second_bias: Tensor | None,
    anchor: Tensor | None,
    sent: Tensor,
    received: Tensor,
    fields: Sequence[int],
    layout: str | None,
    key: str,
    weighted: bool,
    reduction: str,
    fp8_wire: bool,
    num_sms: int,
    may_read_in_place: bool,
) -> Tensor:
    """``row_weights`` and ``anchor`` are only for autograd: the weights that count are in the handle."""
    exchange = exchange_of(key)
    result: Tensor = exchange._native.combine(
        _tensors(exchange).native,
        x,
        unchecked_handle((exchange.id, *fields), sent, received),
        None,
        [each for each in (bias, second_bias) if each is not None],
        topk_weights,
        (layout, weighted, reduction, fp8_wire, num_sms, None if may_read_in_place else False, False),
    )
    return result


@torch.library.custom_op("moeferry::copy_part", mutates_args=())
def copy_part(words: Tensor, fields: Sequence[int], name: str, size: Sequence[int]) -> Tensor:
    part: Tensor = view_part(words, (0, *fields), name, tuple(size), torch.float32)
    return part.clone()


def part_of(words: Tensor, fields: tuple[int, ...], name: str, size: tuple[int, ...]) -> Any:
    """An array of a handle: a view, or a copy where its place is not known while tracing."""
    if torch.compiler.is_compiling() or type(words) is not Tensor:
        return copy_part(words, fields[1:], name, size)
    return view_part(words, fields, name, size, torch.float32)
