"""Moves what is not a token on an exchange's own calls: a vector to all ranks, and experts to slots and back.

An expert travels as many rows, each a piece of it. The slots are the "experts" of that dispatch, and in the
slab layout a slot's rows arrive side by side and in order. The matching combine adds gradients up.
"""

import hashlib
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from moeferry import _native
from moeferry._arguments import CombineOptions, Delivery, Sizing
from moeferry._calls import Calls
from moeferry._errors import InvalidArgument, Mismatch, PeerLost
from moeferry._handle import Dispatched
from moeferry._state import ExchangeState
from moeferry._torch import ops
from moeferry._torch.tensors import torch_framework

#: The size of a token, for which the movers are tuned.
_PIECE_BYTES = 16 << 10
#: A combine holds a piece from each rank of a node at once, and the smallest default arena has twice this.
_PIECES_OF_A_NODE_BYTES = 512 << 10
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
SUMMABLE = (torch.bfloat16, torch.float16, torch.float32)


def require_contiguous_placement(exchange: ExchangeState, what: str) -> None:
    if exchange._native.options.placement:
        raise InvalidArgument(f"{what} places the experts itself; make the exchange without placement=")


def require_room_for(exchange: ExchangeState, slots: int) -> None:
    """Slots are the experts of a call. Their limit would otherwise show only when weights first move."""
    try:
        exchange._native.plan_shape(0, 1, Sizing("rank", slots, 1, 1, 1, False))
    except InvalidArgument as error:
        raise InvalidArgument(f"the ranks have {slots} slots, which count as experts: {error}") from error


def largest_node(exchange: ExchangeState) -> int:
    topology = exchange.topology
    return max(len(topology.ranks_of(node)) for node in range(topology.nodes))


def all_gather(exchange: ExchangeState, mine: Tensor, host_wait: bool = True) -> Tensor:
    """[ranks, length] from each rank's vector. Without a host wait, a call that fails gives zeros."""
    ranks = exchange.size
    everyone = torch.arange(ranks, device=mine.device)[None]
    gathered = mine.new_zeros(ranks, len(mine))
    got = _deliver(exchange, mine[None], everyone, gathered, Sizing("slab", ranks, 1, 1, ranks, host_wait))
    if host_wait and got.host_counts != [ranks]:
        absent = sorted(set(range(ranks)) - set(got.sources[:, 0].tolist()))
        raise PeerLost(f"this call needs all ranks, but ranks {absent} are masked", absent)
    return gathered


def digest(value: object) -> int:
    """A word that stands for the ``repr`` of ``value``, the same in every process."""
    return int.from_bytes(hashlib.sha256(repr(value).encode()).digest()[:7], "little")


def agree(exchange: ExchangeState, subjects: dict[str, object], vote: int = 0) -> list[int]:
    """Raises ``Mismatch`` on all ranks unless their ``subjects`` are equal. Returns each rank's ``vote``."""
    mine = torch.tensor([*map(digest, subjects.values()), vote], device=exchange.device)
    *digests, votes = all_gather(exchange, mine).T.tolist()
    for subject, of_ranks in zip(subjects, digests, strict=True):
        usual = max(of_ranks, key=of_ranks.count)
        if others := [rank for rank, each in enumerate(of_ranks) if each != usual]:
            raise Mismatch(
                f"ranks {others} disagree with rank {of_ranks.index(usual)} about {subject}", others
            )
    return list(votes)


class Copies(NamedTuple):
    """Which of this rank's experts go to which slots. Its calls are collective. They wait across nodes."""

    exchange: ExchangeState
    lent: Tensor  #: Distinct indices into this rank's stack. The last of them may go nowhere.
    slots: Tensor  #: For each of those, its slots as counted over all ranks, and then -1.
    slots_of_a_rank: int
    most_lent: int
    num_sms: int

    @classmethod
    def of(
        cls,
        exchange: ExchangeState,
        wanted: Tensor,
        own: range,
        most_lent: int,
        most_copies: int,
        num_sms: int = 0,
    ) -> "Copies":
        """``wanted`` has an id or -1 for each slot of each rank, and ``own`` the ids in this rank's stack.

        The bounds are on the ids of one rank that are wanted, and on the slots that want one id. All ranks
        must pass the same. They fix the shapes, so the calls cost as much as if they were reached, unless a
        rank cuts off the entries that go nowhere.
        """
        matches = torch.arange(own.start, own.stop, device=wanted.device)[:, None] == wanted
        lent = matches.any(1).int().argsort(descending=True, stable=True)[:most_lent]
        slots = torch.where(matches[lent], torch.arange(len(wanted), device=wanted.device), -1)
        slots = slots.topk(most_copies).values.int()
        return cls(exchange, lent, slots, len(wanted) // exchange.size, most_lent, num_sms)

    def lent_of(self, stack: Tensor) -> Tensor:
        """A copy of the entries that ``lent`` names. Local."""
        if not _is_made_of_words(stack):
            return _as_integers(stack).index_select(0, self.lent).view(stack.dtype)
        # PyTorch indexes element by element, so wider ones are faster.
        words = stack.flatten(1).view(torch.int64).index_select(0, self.lent)
        return words.view(stack.dtype).view(len(self.lent), *stack.shape[1:])

    def put_back(self, lent: Tensor, stack: Tensor) -> None:
        """The inverse of ``lent_of``. Local."""
        if _is_made_of_words(stack) and _is_made_of_words(lent):
            stack, lent = (each.flatten(1).view(torch.int64) for each in (stack, lent))
        stack.index_copy_(0, self.lent, lent)

    def send(self, lent: Tensor, out: Tensor) -> None:
        """Fills those of this rank's slots in ``out`` that want an expert, from all ranks' ``lent_of``."""
        size = math.prod(lent.shape[1:]) * lent.dtype.itemsize
        if size == 0:
            return
        pieces, width = self._cut(size, 1)
        rows, out = _as_pieces(_bytes_of(lent, size), pieces, width), _as_integers(out)
        if out.is_contiguous() and pieces * width == size:
            self._dispatch(rows, pieces, out)
            return
        landed = _as_pieces(_bytes_of(out, size), pieces, width)
        self._dispatch(rows, pieces, landed)
        out.copy_(landed.view(len(out), -1)[:, :size].contiguous().view(out.dtype).view(out.shape))

    def add_up(self, start: Tensor, of_slots: Tensor) -> Tensor:
        """For each lent expert: its entry of ``start`` plus its slots', in FP32 and in a fixed order."""
        size = math.prod(start.shape[1:])
        if size == 0:
            return start.clone()
        pieces, width = self._cut(size, start.dtype.itemsize)
        # A combine needs the routing of a dispatch, for which rows of one byte do.
        rows = start.new_zeros(len(start) * pieces, 1, dtype=torch.uint8)
        routing = self._dispatch(rows, pieces, rows.new_empty(self.slots_of_a_rank * pieces))
        terms, bias = (_as_pieces(each.reshape(len(each), size), pieces, width) for each in (of_slots, start))
        options = CombineOptions(None, False, "per_rank", False, self.num_sms, zero_copy=False)
        calls = Calls(torch_framework(self.exchange.device))
        sums: Tensor = calls.combine(self.exchange, terms, routing, None, [bias], None, options)
        return sums.view(len(start), pieces * width)[:, :size].reshape(start.shape)

    def _cut(self, size: int, itemsize: int) -> tuple[int, int]:
        """The number of an expert's pieces, and the elements of each."""
        most = (
            min(_PIECE_BYTES, _PIECES_OF_A_NODE_BYTES // largest_node(self.exchange)) // 16 * 16 // itemsize
        )
        if size <= most:
            return 1, size
        # Pieces that divide the expert need no padded copy of it.
        width = next((each for each in range(most, most // 8, -16 // itemsize) if size % each == 0), most)
        return -(-size // width), width

    def _dispatch(self, rows: Tensor, pieces: int, out: Tensor) -> Dispatched:
        exchange = self.exchange
        ids = self.slots[:, None].expand(-1, pieces, -1).flatten(0, 1)
        # Across nodes, a call without a host wait would send every rank's bound to every node.
        waits = exchange.topology.nodes > 1
        sizing = Sizing(
            "slab", exchange.size * self.slots_of_a_rank, 1, self.most_lent * pieces, pieces, waits
        )
        return _deliver(exchange, rows, ids, out, sizing, self.num_sms)


def _is_made_of_words(stack: Tensor) -> bool:
    if torch.compiler.is_compiling() or stack.dim() < 2 or stack.numel() == 0 or not stack.is_contiguous():
        return False
    return (stack[0].nbytes | int(stack.storage_offset()) * stack.itemsize) % 8 == 0


def _as_integers(stack: Tensor) -> Tensor:
    """PyTorch cannot index or copy every dtype, such as FP4 and the wide unsigned ones."""
    return stack.view(_INTEGERS.get(stack.dtype.itemsize, stack.dtype))


def _bytes_of(stack: Tensor, size: int) -> Tensor:
    return _as_integers(stack).contiguous().view(-1).view(torch.uint8).view(len(stack), size)


def _as_pieces(rows: Tensor, pieces: int, width: int) -> Tensor:
    if excess := pieces * width - rows.shape[1]:
        rows = functional.pad(rows, (0, excess))
    return rows.reshape(-1, width)


def _deliver(
    exchange: ExchangeState, rows: Tensor, ids: Tensor, out: Tensor, sizing: Sizing, num_sms: int = 0
) -> Dispatched:
    """A dispatch of bytes into the memory of ``out``, which the exchange's counts of tokens leave out."""

    def empty(*size: int, dtype: torch.dtype, device: Any) -> Tensor:
        if dtype == torch.uint8:
            return out.view(-1).view(dtype).view(size)
        return torch.empty(size, dtype=dtype, device=device)

    framework: _native.Framework = torch_framework(exchange.device, empty=empty)
    delivery = Delivery(False, None, False, num_sms)
    got = Dispatched(
        *exchange._native.dispatch(
            framework, rows.view(torch.uint8), ids, None, None, None, sizing, delivery, None
        )
    )
    ops.discount(exchange, sizing.num_experts, got.counts)
    return got
