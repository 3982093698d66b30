"""What a dispatch returns."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from moeferry import _native
from moeferry._errors import InvalidArgument
from moeferry._names import Array, dtype_name
from moeferry._shape import (
    EncodedShape,
    RoutingShape,
    decode_shape,
    encode_shape,
    has_weights,
    start_of_part,
    without_id,
)

_LOST_WEIGHTS = (
    "the router weights require grad, but a handle that was rebuilt from its shape and vectors has lost its "
    "way back to them; keep the dispatch's own .handle, or detach topk_weights"
)


def unchecked_handle(fields: EncodedShape, sent: Array, received: Array) -> "Handle":
    handle = object.__new__(Handle)
    handle._fields, handle.sent, handle.received = fields, sent, received
    return handle


class Unfinished(NamedTuple):
    """The result of a split call under autograd, and what to record once the call has been finished."""

    result: Any
    record: Callable[[], object]


class Handle:
    """The routing of one dispatch, for any number of later combines and repeat dispatches.

    ``shape`` and the int32 vectors ``sent`` and ``received`` are its whole state, and
    ``Handle(shape, sent, received)`` rebuilds it. The two may be one vector. The other arrays are views of
    them, on the exchange's device. Without a host wait, only the first ``rank_starts[-1]`` entries of
    ``sources``, ``slot_rows`` and ``slot_weights`` are defined. In the padded layout they lie as the rows do.
    """

    sent: Array
    received: Array
    _fields: EncodedShape
    #: If autograd recorded the dispatch: an empty result of it, which each combine takes as an input. So the
    #: dispatch's backward, which is collective, runs even on a rank that used none of its rows.
    _anchor: Array | None = None
    #: If the router weights require grad: ``slot_weights`` in autograd's graph, or the message of the error
    #: to raise when they are used.
    _weights: Array | None = None

    def __init__(self, shape: RoutingShape, sent: Array, received: Array) -> None:
        self._fields, self.sent, self.received = encode_shape(shape), sent, received
        if shape.weights_need_grad:
            self._weights = _LOST_WEIGHTS
        offsets = _native.offsets_of(self._fields)
        for name, array in (("sent", sent), ("received", received)):
            words = offsets[f"{name}_words"]
            if dtype_name(array.dtype) != "int32":
                raise InvalidArgument(f"{name} has dtype {array.dtype}; it must be int32")
            if len(array.shape) != 1 or array.shape[0] < words:
                raise InvalidArgument(f"{name} has shape {tuple(array.shape)}; the routing needs ({words},)")

    @property
    def shape(self) -> RoutingShape:
        return decode_shape(self._fields, self._weights is not None)

    @property
    def counts(self) -> Array:
        """int32 [local experts]: the rows of each local expert, without padding."""
        return self._part("counts", self.sent, (self.shape.local_experts,))

    @property
    def offsets(self) -> Array:
        """int32 [local experts]: the first row of each local expert."""
        return self._part("offsets", self.sent, (self.shape.local_experts,))

    @property
    def rank_starts(self) -> Array:
        """int32 [ranks + 1]: the tokens received from the ranks before each. The last entry is the total."""
        return self._part("rank_starts", self.sent, (self.shape.ranks + 1,))

    @property
    def sources(self) -> Array:
        """int32 [received, 2]: the rank that sent each received token, and the token's index there."""
        return self._part("sources", self.received, (self.shape.received, 4))[:, :2]

    @property
    def slot_rows(self) -> Array:
        """int32 [received, top_k]: each slot's row (rank layout: its local expert), or -1 if not here."""
        return self._part("slot_rows", self.received, (self.shape.received, self.shape.top_k))

    @property
    def slot_weights(self) -> Array:
        """float32 [received, top_k]: the router weight of each slot, or 0 if its expert is not here."""
        if self._weights is not None:
            import torch

            if torch.is_grad_enabled():
                if isinstance(self._weights, str):
                    raise InvalidArgument(self._weights)
                return self._weights
        shape = self.shape
        return self._part("weights", self.received, (shape.received, shape.top_k))

    def _part(self, name: str, words: Array, size: tuple[int, ...]) -> Array:
        if isinstance(words, np.ndarray):
            part = words[start_of_part(words, self._fields, name) :][: math.prod(size)]
            return (part.view(np.float32) if name.endswith("weights") else part).reshape(size)
        import moeferry._torch.slots

        return moeferry._torch.slots.part_of(words, self._fields, name, size)


class Dispatched(Handle):
    """The rows that a rank received, and their routing.

    Attributes:
        x: [rows, hidden], or [local experts, capacity, hidden] for slabs.
        scales: The scales that were sent or made by quantising, with the leading dimensions of ``x``.
        topk_idx: Rank layout: [rows, top_k] local expert ids, -1 elsewhere. None when repeating.
        quantized: After ``dispatch_fp8``: the FP8 rows and their scales, from which ``x`` was made.
    """

    quantized: tuple[Array, Array] | None = None

    def __init__(
        self,
        x: Array,
        scales: Array | None,
        topk_idx: Array | None,
        row_weights: Array | None,
        host_counts: Any,
        fields: EncodedShape,
        sent: Array,
        received: Array,
    ) -> None:
        self.x = x
        self.scales = scales
        self.topk_idx = topk_idx
        self._row_weights = row_weights
        self._host_counts = host_counts
        self._fields = fields
        self.sent = sent
        self.received = received

    @property
    def topk_weights(self) -> Array | None:
        """Rank layout, if weights were sent: float32 [rows, top_k], 0 where ``topk_idx`` is -1."""
        if self.topk_idx is None or not has_weights(self._fields):
            return None
        return self.slot_weights

    @property
    def row_weights(self) -> Array | None:
        """Expert and slab layouts, if weights were sent: float32, one for each row. None when repeating."""
        if self._row_weights is self.sent:  # Without a host wait, the binding packs both into one vector.
            return self._part("row_weights", self.sent, tuple(self.x.shape[:-1]))
        weights = self._row_weights
        if weights is not None and self._weights is not None:
            from moeferry._torch.slots import Slots

            weights = Slots(self.sent, self.received, without_id(self._fields)).to_rows(self.slot_weights)
        return weights if weights is None or self.x.ndim == 2 else weights.reshape(self.x.shape[:-1])

    @property
    def host_counts(self) -> list[int] | None:
        """``counts`` as a list, after a host wait. Reading it does not wait for the device."""
        counts = self._host_counts
        # An operator returns the counts as the sizes of an empty tensor.
        return counts if counts is None or isinstance(counts, list) else list(counts.shape[1:])

    @property
    def handle(self) -> Handle:
        """The routing alone, which does not keep the rows alive."""
        handle = unchecked_handle(self._fields, self.sent, self.received)
        handle._anchor, handle._weights = self._anchor, self._weights
        return handle
