"""The calls of a balanced step as operators, which the compiler keeps in order and ``keep_calls`` keeps."""

import torch
from torch import Tensor

from moeferry._errors import Mismatch
from moeferry._step_plan import Limits, StepPlan, plan_step
from moeferry._torch import load, ops, ordering, recomputation, transfer
from moeferry._torch.transfer import Copies


@ops._collective
def plan_copies(
    counts: Tensor,
    nodes: Tensor,
    experts: int,
    spare_slots: int,
    most_lent: int,
    copy_cost: int,
    host_wait: bool,
    key: str,
) -> Tensor:
    """From this rank's row of counts to the parts of a ``StepPlan``, one after another."""
    exchange = ops.exchange_of(key)
    try:
        gathered = transfer.all_gather(exchange, counts, host_wait)
    except Mismatch as error:
        # It names the sizes of this call, which the caller has never seen.
        cause = "all ranks must give a layer the same balance and num_experts"
        error.args = (f"{cause}. In the exchange of counts, {error}",)
        raise
    limits = Limits(spare_slots, most_lent, copy_cost)
    return torch.cat(plan_step(gathered, experts, nodes, exchange.rank, limits, exchange._current_stream()))


@plan_copies.register_fake  # type: ignore[untyped-decorator]
def _(counts: Tensor, nodes: Tensor, experts: int, spare_slots: int, *unused: object) -> Tensor:
    ordering.prepare_compiler()
    return counts.new_empty(sum(StepPlan.sizes(nodes.shape[0] // 2 * spare_slots, experts)))


def fetch(copies: Copies, lent: Tensor) -> Tensor:
    """The experts in this rank's slots."""
    # An empty slot gets no rows, but experts that multiply by a mask would still spread its NaN.
    guests = lent.new_zeros(copies.slots_of_a_rank, *lent.shape[1:])
    copies.send(lent, guests)
    return guests


@ops._collective
def fetch_copies(
    entries: Tensor, key: str, lent: Tensor, slots: Tensor, slots_of_a_rank: int, most_lent: int, num_sms: int
) -> Tensor:
    """``fetch``. The arguments from ``key`` on are the fields of a ``Copies``."""
    return fetch(Copies(ops.exchange_of(key), lent, slots, slots_of_a_rank, most_lent, num_sms), entries)


@ops._collective
def add_up_copies(
    start: Tensor,
    of_slots: Tensor,
    key: str,
    lent: Tensor,
    slots: Tensor,
    slots_of_a_rank: int,
    most_lent: int,
    num_sms: int,
) -> Tensor:
    copies = Copies(ops.exchange_of(key), lent, slots, slots_of_a_rank, most_lent, num_sms)
    return copies.add_up(start, of_slots).contiguous()


# The write to ``totals`` is not declared, as in ``load.Tally``.
@ops.operator
def tally_copies(
    totals: Tensor, moved: Tensor, guests: Tensor, guests_rows: Tensor, experts: int, key: str
) -> None:
    """Makes the counts of tokens those of an unbalanced layer."""
    if not recomputation.in_backward():
        exchange = ops.exchange_of(key)
        load.add_copies(totals, moved, guests, guests_rows)
        ops.discount(exchange, exchange.size * len(guests), guests_rows)
        ops.discount(exchange, experts, -moved)


fetch_copies.register_fake(
    lambda entries, key, lent, slots, count, *unused: entries.new_empty(count, *entries.shape[1:])
)
add_up_copies.register_fake(lambda start, *unused: start.new_empty(start.shape))
tally_copies.register_fake(lambda *unused: None)
ordering.register_effects(plan_copies, fetch_copies, add_up_copies, tally_copies)
recomputation.CALLS += ["plan_copies", "fetch_copies", "add_up_copies"]
