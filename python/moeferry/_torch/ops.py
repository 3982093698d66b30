"""The operators ``torch.ops.moeferry.*``, and their shapes.

Operators take only tensors and scalars. So an exchange is named by its key, a handle is its two tensors and the
fields of its shape after the exchange's id, and a result that a call does not have is an empty tensor.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from moeferry import _native
from moeferry._errors import InvalidArgument
from moeferry._handle import LAYOUTS, RoutingShape, decode_shape, unchecked_handle, view_part
from moeferry._lifecycle import EXCHANGES, Lifecycle

if TYPE_CHECKING:
    from moeferry._arrays import Arrays

_SCALE_GROUP = 128


def _exchange(key: str) -> Lifecycle:
    exchange = EXCHANGES.get(key)
    if exchange is None:
        raise InvalidArgument("the exchange of this graph no longer exists; keep it until backward has run")
    return exchange


def _tensors(exchange: Lifecycle, *, zeroed: bool = False, sent_words: int = 0) -> "Arrays":
    from moeferry._torch.tensors import Tensors

    if zeroed or sent_words:
        return Tensors(exchange.device, zeroed=zeroed, sent_words=sent_words)
    return exchange._by_type.get(Tensor) or Tensors(exchange.device)


def shape_of(fields: Sequence[int]) -> RoutingShape:
    return decode_shape((0, *fields))


def _largest_plan(exchange: Lifecycle, topk_idx: Tensor, layout: str, sizes: Sequence[int]) -> tuple[int, ...]:
    """The shape of the largest batch. Sizing by it gives every batch the same static shapes."""
    tokens = sizes[2] or exchange.max_tokens or int(topk_idx.shape[0])
    return exchange._native.plan_shape(tokens, int(topk_idx.shape[1]), (layout, *sizes, False))


def _carry(fields: Sequence[int], device: torch.device) -> Tensor:
    """Integers as the sizes of a tensor without elements, where the compiler can follow them."""
    return torch.empty_strided((0, *fields), (0,) * (len(fields) + 1), dtype=torch.int32, device=device)


def _nothing(like: Tensor) -> Tensor:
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
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    exchange = _exchange(key)
    sent_words = 0
    if not host_wait and topk_idx.dim() == 2:
        try:
            sent_words = _native.offsets_of(_largest_plan(exchange, topk_idx, layout, sizes))["sent_words"]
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
    return (
        rows,
        _nothing(x) if got_scales is None else got_scales,
        _nothing(x) if local_idx is None else local_idx,
        _nothing(x) if weights is None else weights,
        _nothing(x) if counts is None else torch.tensor(counts, dtype=torch.int64, device="cpu"),
        _carry(fields[1:], x.device),
        sent,
        received,
        _nothing(x),
    )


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
) -> tuple[Tensor, Tensor, Tensor]:
    exchange = _exchange(key)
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
    return rows, _nothing(x) if got_scales is None else got_scales, _nothing(x)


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
    exchange = _exchange(key)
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


@torch.library.custom_op("moeferry::replace_weights", mutates_args=())
def replace_weights(received: Tensor, fields: Sequence[int], slot_weights: Tensor) -> Tensor:
    copy = received.clone()
    view_part(copy, (0, *fields), "weights", slot_weights.shape, torch.float32).copy_(slot_weights)
    return copy


def part_of(words: Tensor, fields: tuple[int, ...], name: str, size: tuple[int, ...]) -> Any:
    """An array of a handle: a view, or a copy where its place is not known while tracing."""
    if torch.compiler.is_compiling() or type(words) is not Tensor:
        return copy_part(words, fields[1:], name, size)
    return view_part(words, fields, name, size, torch.float32)


def _fake_rows(
    x: Tensor,
    scales: Tensor | None,
    shape: RoutingShape,
    layout: str | None,
    quantize: str | None,
    column_major: bool,
) -> tuple[Tensor, Tensor]:
    layout = layout or shape.layout
    count = shape.received if layout == "rank" else shape.rows
    rows = x.new_empty(count, x.shape[1], dtype=x.dtype if quantize is None else torch.float8_e4m3fn)
    if quantize is not None:
        packed = quantize == "fp8_ue8m0"
        channels = _SCALE_GROUP * (4 if packed else 1)
        columns, dtype = (x.shape[1] + channels - 1) // channels, torch.int32 if packed else torch.float32
    elif scales is not None:
        columns, dtype = scales.shape[1], scales.dtype
    else:
        return rows, _nothing(x)
    if not column_major:
        return rows, x.new_empty(count, columns, dtype=dtype)
    if layout == "slab":
        return rows, x.new_empty(shape.local_experts * columns, shape.capacity, dtype=dtype)
    return rows, x.new_empty(columns, (count + 3) // 4 * 4, dtype=dtype)


@dispatch.register_fake
def _(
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
    *unused: Any,
) -> tuple[Tensor, ...]:
    exchange, top_k, sizes = _exchange(key), int(topk_idx.shape[1]), [int(size) for size in sizes]
    if host_wait:
        unknown: Any = torch.library.get_ctx().new_dynamic_size
        shape = decode_shape(exchange._native.plan_shape(1, top_k, (layout, *sizes[:2], 1, 0, False)))
        shape = shape._replace(max_tokens=unknown(), capacity=unknown(), received=unknown())
        slab_rows = shape.local_experts * shape.capacity
        shape = shape._replace(
            rows=shape.received if layout == "rank" else slab_rows if layout == "slab" else unknown()
        )
        sent_words, received_words = unknown(), unknown()
    else:
        fields = _largest_plan(exchange, topk_idx, layout, sizes)
        shape, offsets = decode_shape(fields), _native.offsets_of(fields)
        sent_words, received_words = offsets["sent_words"], offsets["received_words"]

    weighted, by_rank = topk_weights is not None, layout == "rank"
    head = (LAYOUTS.index(shape.layout), *shape[2:7], int(weighted), x.shape[0])
    return (
        *_fake_rows(x, scales, shape, layout, quantize, column_major_scales),
        topk_idx.new_empty(shape.rows, top_k) if by_rank else _nothing(x),
        _nothing(x).new_empty((shape.rows, top_k) if by_rank else (shape.rows,)) if weighted else _nothing(x),
        torch.empty(shape.local_experts, dtype=torch.int64, device="cpu") if host_wait else _nothing(x),
        _carry((*head, *shape[9:]), x.device),
        x.new_empty(sent_words, dtype=torch.int32),
        x.new_empty(received_words, dtype=torch.int32),
        _nothing(x),
    )


@redispatch.register_fake
def _(x: Tensor, scales: Tensor | None, sent: Tensor, received: Tensor, *args: Any) -> tuple[Tensor, ...]:
    fields, layout, _key, _zero_padding, quantize, column_major_scales = args[:6]
    return *_fake_rows(x, scales, shape_of(fields), layout, quantize, column_major_scales), _nothing(x)


@combine.register_fake
def _(x: Tensor, *args: Any) -> Tensor:
    return x.new_empty(shape_of(args[7]).tokens, x.shape[1])


@replace_weights.register_fake
def _(received: Tensor, *unused: Any) -> Tensor:
    return torch.empty_like(received)


@copy_part.register_fake
def _(words: Tensor, fields: Sequence[int], name: str, size: Sequence[int]) -> Tensor:
    return words.new_empty(size, dtype=torch.float32 if name == "weights" else torch.int32)


# Every rank must make the same calls in the same order, so the compiler may not move, merge or drop one.
if hasattr(dispatch, "register_effect"):
    from torch._library.effects import EffectType

    for _operator in (dispatch, redispatch, combine):
        _operator.register_effect(EffectType.ORDERED)
