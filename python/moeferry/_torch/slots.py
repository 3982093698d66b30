"""Reads a handle's arrays in a way that the compiler can follow. Nothing here makes a call."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from moeferry._shape import EncodedShape, decode_shape, start_of_part, with_id, without_id


def _view_part(words: Tensor, encoded: EncodedShape, name: str, size: Sequence[int]) -> Tensor:
    """Slicing and reshaping would take a third of the host's time for a dispatch through ``deep_ep``."""
    step = words.stride(0)
    strides = [step * math.prod(size[axis + 1 :]) for axis in range(len(size))]
    start = words.storage_offset() + step * start_of_part(words, encoded, name)
    return (words.view(torch.float32) if name.endswith("weights") else words).as_strided(size, strides, start)


@torch.library.custom_op("moeferry::copy_part", mutates_args=())
def _copy_part(words: Tensor, fields: Sequence[int], name: str, size: Sequence[int]) -> Tensor:
    return _view_part(words, with_id(fields), name, size).clone()


@_copy_part.register_fake
def _(words: Tensor, fields: Sequence[int], name: str, size: Sequence[int]) -> Tensor:
    return words.new_empty(size, dtype=torch.float32 if name.endswith("weights") else torch.int32)


def part_of(words: Tensor, encoded: EncodedShape, name: str, size: tuple[int, ...]) -> Any:
    """An array of a handle: a view, or a copy while tracing, when its place in ``words`` is not known."""
    if torch.compiler.is_compiling() or type(words) is not Tensor:
        return _copy_part(words, without_id(encoded), name, size)
    return _view_part(words, encoded, name, size)


class Slots:
    """Moves values between a rank's received slots, [received, top_k], and its rows."""

    def __init__(self, sent: Tensor, received: Tensor, fields: Sequence[int]) -> None:
        self._sent, self._received, self._encoded = sent, received, with_id(fields)
        self._shape = decode_shape(self._encoded)
        self._known_places: Tensor | None = None

    def part(self, name: str) -> Tensor:
        """The handle's "slot_rows" or "weights"."""
        part: Tensor = part_of(self._received, self._encoded, name, (self._shape.received, self._shape.top_k))
        return part

    @property
    def _places(self) -> Tensor:
        """The row of each slot. A slot that has none gets a place of its own after the rows."""
        if self._known_places is None:  # The compiler cannot trace functools.cached_property.
            arrived = part_of(self._sent, self._encoded, "rank_starts", (self._shape.ranks + 1,))[-1]
            rows = self.part("slot_rows").flatten()
            slots = torch.arange(rows.shape[0], device=rows.device)
            is_here = (slots < arrived * self._shape.top_k) & (rows >= 0)
            self._known_places = torch.where(is_here, rows, slots + self._shape.rows)
        return self._known_places

    def to_rows(self, values: Tensor) -> Tensor:
        """Slots that name one expert share a row, which gets the sum of their values."""
        places = values.new_zeros(self._shape.rows + self._places.shape[0])
        return places.scatter_add(0, self._places, values.flatten()).narrow(0, 0, self._shape.rows)

    def from_rows(self, values: Tensor) -> Tensor:
        places = torch.cat([values, values.new_zeros(self._places.shape[0])])
        return places[self._places].view(self._shape.received, self._shape.top_k)

    def count_per_row(self) -> Tensor:
        return self.to_rows(torch.ones_like(self._places, dtype=torch.float32))
