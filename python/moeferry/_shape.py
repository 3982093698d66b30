"""The shape of a routing, and where a handle's arrays lie in its two vectors."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

from moeferry import _native
from moeferry._errors import InvalidArgument
from moeferry._names import Array

Layout: TypeAlias = Literal["expert", "rank", "slab", "padded"]
#: In the order of the library's Layout.
_LAYOUTS: tuple[Layout, ...] = ("expert", "rank", "slab", "padded")

#: The layouts that have a row for each received token, and not for each of its experts.
BY_RANK = ("rank", "padded")

#: A ``RoutingShape`` as the integers that the binding reads and writes. Only this module looks inside one.
EncodedShape: TypeAlias = tuple[int, ...]


class RoutingShape(NamedTuple):
    """Everything the host knows about a routing."""

    exchange_id: int
    layout: Layout
    ranks: int
    num_experts: int
    local_experts: int
    top_k: int
    alignment: int
    has_weights: bool
    tokens: int  #: Sent by this rank.
    max_tokens: int  #: No rank sent more.
    capacity: int  #: As resolved for the call; 0 if the outputs were sized exactly.
    received: int  #: Received tokens: exact after a host wait, else an upper bound.
    rows: int  #: Rows of the output, padding and spare capacity included.
    nodes: int
    carried: int  #: Across nodes: the ranks whose tokens enter this node through this rank, itself included.
    host_waited: bool  #: Across nodes: the dispatch had a host wait, so later calls send exact sizes too.
    weights_need_grad: bool = False  #: Autograd recorded the dispatch, and its weights require grad.


_EXCHANGE_ID, _LAYOUT, _HAS_WEIGHTS, _CAPACITY = map(
    RoutingShape._fields.index, ("exchange_id", "layout", "has_weights", "capacity")
)


def decode_shape(encoded: EncodedShape, weights_need_grad: bool = False) -> RoutingShape:
    exchange_id, layout, ranks, num_experts, local_experts, top_k, alignment, weighted, *rest = encoded
    tokens, max_tokens, capacity, received, rows, nodes, carried, host_waited = rest
    return RoutingShape(
        exchange_id,
        _LAYOUTS[layout],
        ranks,
        num_experts,
        local_experts,
        top_k,
        alignment,
        weighted != 0,
        tokens,
        max_tokens,
        capacity,
        received,
        rows,
        nodes,
        carried,
        host_waited != 0,
        weights_need_grad,
    )


def encode_shape(shape: RoutingShape) -> EncodedShape:
    if shape.layout not in _LAYOUTS:
        raise InvalidArgument(f"shape.layout is {shape.layout!r}; it must be one of {_LAYOUTS}")
    values: dict[str, Any] = shape._asdict()
    values["layout"] = _LAYOUTS.index(shape.layout)
    values["has_weights"], values["host_waited"] = int(shape.has_weights), int(shape.host_waited)
    del values["weights_need_grad"]  # The library knows nothing of autograd.
    return tuple(values.values())


def is_slab(encoded: EncodedShape) -> bool:
    return _LAYOUTS[encoded[_LAYOUT]] == "slab"


def has_weights(encoded: EncodedShape) -> bool:
    return encoded[_HAS_WEIGHTS] != 0


def is_exact(encoded: EncodedShape) -> bool:
    """Whether a host wait has sized the outputs."""
    return encoded[_CAPACITY] == 0


def exchange_id_of(encoded: EncodedShape) -> int:
    return encoded[_EXCHANGE_ID]


def without_id(encoded: EncodedShape) -> list[int]:
    """The ``fields`` that operators take. An exchange's id differs between runs, so no graph may hold it."""
    return list(encoded[_EXCHANGE_ID + 1 :])


def with_id(fields: Sequence[int], exchange_id: int = 0) -> EncodedShape:
    """The inverse of ``without_id``. Work that makes no call needs no id."""
    return (exchange_id, *fields)


def start_of_part(words: Array, encoded: EncodedShape, name: str) -> int:
    """Where one array of a handle begins in ``sent`` or ``received``."""
    offsets = _native.offsets_of(encoded)
    start = offsets["sent_words" if name == "row_weights" else name]
    if name in ("sources", "slot_rows", "weights"):
        # These arrays lie at the end of ``received``, so that it can be the same vector as ``sent``.
        start += words.shape[0] - offsets["received_words"]
    return start
