"""Plans a layer's step on the device: counts all ranks' tokens, and sends some to spare slots."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from moeferry._errors import InvalidArgument, Mismatch
from moeferry._state import ExchangeState
from moeferry._step_plan import (
    CPU_COPY_COST,
    GPU_COPY_COST,
    Balance,
    Limits,
    StepPlan,
    describe_nodes,
)
from moeferry._torch import balance_ops, transfer
from moeferry._torch.tensors import is_capturing
from moeferry._torch.transfer import Copies


class Step(NamedTuple):
    to_owners: Tensor  #: The router's ids, with -1 for what goes to a copy.
    to_slots: Tensor  #: For those, the slot as counted over all ranks; else -1.
    copies: Copies
    lends: int  #: No more of this rank's experts have copies.
    moved: Tensor  #: For each of this rank's experts, the rows that its copies take.
    guests: Tensor  #: The expert in each of this rank's slots, or -1.


def check_exchange(exchange: ExchangeState, balance: Balance) -> None:
    transfer.require_contiguous_placement(exchange, "balance")
    if exchange._native.options.maskable:
        raise InvalidArgument("balance needs the counts of all ranks; make the exchange without maskable")
    transfer.require_room_for(exchange, exchange.size * int(balance.spare_slots))


class Balancer:
    def __init__(
        self, exchange: ExchangeState, num_experts: int, balance: Balance, host_wait: bool, num_sms: int
    ) -> None:
        check_exchange(exchange, balance)
        ranks, spare = exchange.size, balance.spare_slots
        self.slots = ranks * int(spare)
        self._exchange, self._experts, self._num_sms = exchange, num_experts, num_sms
        self.host_waits, self._keeps = host_wait, balance.keep_copies
        #: Whether the host has seen that all ranks have the same settings.
        self.has_agreed = False
        own = exchange.experts_of(exchange.rank, num_experts)
        self._own = range(own[0], own[-1] + 1) if own else range(0)
        self._most_copies = max(transfer.largest_node(exchange) - 1, 1)
        cost = balance.copy_cost
        if cost is None:
            cost = CPU_COPY_COST if exchange.device == "cpu" else GPU_COPY_COST
        # Without a host wait every step pays for as many copies as a rank may lend, so those must be few.
        most_lent = -(-num_experts // ranks)
        self._limits = Limits(int(spare), most_lent if host_wait else min(most_lent, int(spare)), int(cost))
        with torch.inference_mode(False):
            self._nodes = torch.tensor(describe_nodes(exchange.topology), device=exchange.device)
            #: Requires grad. As a parameter, it is not taken for an activation that has been detached.
            self.anchor = nn.Parameter(torch.empty(0, dtype=torch.float32, device=exchange.device))
        self.set_structure(0)

    def set_structure(self, structure: int) -> None:
        """Adds a word for the experts' structure to what the ranks must agree on."""
        settings = transfer.digest((self._limits, self._keeps, structure))
        with torch.inference_mode(False):
            # The last count is of the slots that make no row.
            self._no_tokens = torch.tensor([*[0] * self._experts, settings, 0], device=self._exchange.device)

    def plan(self, topk_idx: Tensor) -> Step | None:
        """Collective. None if the host has waited, and seen that nothing is worth copying."""
        exchange, experts = self._exchange, self._experts
        if topk_idx.dtype not in (torch.int32, torch.int64) or topk_idx.device != self._nodes.device:
            exchange.reject(
                f"topk_idx is {topk_idx.dtype} on {topk_idx.device}; "
                f"it must be int32 or int64 on {exchange.device}"
            )
        if topk_idx.shape[1] == 0:
            exchange.reject("topk_idx has no columns; top_k must be at least 1")
        topk_idx = topk_idx.contiguous()
        ids = topk_idx.sort(1).values
        # An expert that a token names twice gets one row. A bad id is left to the owners' dispatch.
        makes_row = (ids > functional.pad(ids, (1, -1), value=-1).clamp(min=-1)) & (ids < experts)
        keys = torch.where(makes_row, ids, experts + 1).flatten()
        mine = self._no_tokens.index_add(0, keys, self._nodes.new_ones(()).expand(keys.shape))
        words = balance_ops.plan_copies(
            mine, self._nodes, experts, *self._limits, self.host_waits, exchange._key
        )

        most_lent = lends = self._limits.most_lent
        most_copies = self._most_copies
        if self.host_waits:
            most_lent, most_copies, lends = self._read(words)
            if most_lent == 0:
                return None
        elif not torch.compiler.is_compiling() and not self.has_agreed and not is_capturing(words.device):
            self._read(words)  # Once, since ranks that differ would never balance, and nothing would say so.
        plan = StepPlan(*words.split(StepPlan.sizes(self.slots, experts)))
        slots = _slots_of(keys, plan).view(ids.shape).gather(1, torch.searchsorted(ids, topk_idx))
        return Step(
            to_owners=torch.where(slots < 0, topk_idx, -1),
            to_slots=slots,
            copies=Copies.of(exchange, plan.experts, self._own, most_lent, most_copies, self._num_sms),
            lends=lends,
            moved=plan.moved[self._own.start : self._own.stop],
            guests=plan.experts.view(exchange.size, -1)[exchange.rank],
        )

    def _read(self, words: Tensor) -> tuple[int, int, int]:
        """Waits for the most experts that a rank lends, the most copies of one, and this rank's loans."""
        summary, experts, *_ = StepPlan.sizes(self.slots, self._experts)
        most_lent, most_copies, dissenter, *copied = words[: summary + experts].tolist()
        if dissenter >= 0:
            raise Mismatch(
                f"ranks 0 and {dissenter} differ in the layer's balance or host_wait, "
                "or in the structure or attributes of its experts",
                [0, dissenter],
            )
        self.has_agreed = True
        return most_lent, most_copies, sum(expert in self._own for expert in set(copied))


def _slots_of(keys: Tensor, plan: StepPlan) -> Tensor:
    """Each slot takes a run of the tokens, sorted by expert. Marks at its ends add up to its number."""
    numbers = torch.arange(1, len(plan.experts) + 1, device=keys.device)
    marks = numbers.new_zeros(keys.shape[0] + 1).index_add_(0, plan.first, numbers)
    marks.index_add_(0, plan.first + plan.taken, numbers, alpha=-1)
    in_order = marks[:-1].cumsum(0) - 1
    return torch.empty_like(in_order).scatter_(0, keys.argsort(stable=True), in_order)
