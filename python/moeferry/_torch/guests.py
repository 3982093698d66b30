"""Runs other ranks' experts, the *guests*, under autograd.

Their weights are not kept for backward, which would take memory in every layer. Backward fetches them again,
and then sends their gradients to their owners. Those calls are collective, so they must not depend on what
the experts do: a module may well return early on a rank that has no rows for it.
"""

import contextlib
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from moeferry._errors import InvalidArgument
from moeferry._torch import balance_ops, ownership, recomputation
from moeferry._torch.copyable import Weights
from moeferry._torch.transfer import Copies


class Loan(NamedTuple):
    """One step's copies. A weight comes in *parts*: one stack, or of a list a tensor for each lent expert."""

    copies: Copies
    is_list: bool
    keeps: bool  #: ``Balance.keep_copies``.
    host_waits: bool
    divisor: int  #: Of the gradients.

    def lent_of(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.stack(list(parts)) if self.is_list else self.copies.lent_of(parts[0])

    def fetch(self, parts: Sequence[Tensor]) -> Tensor:
        """A stack of the guests, whose entries lie in memory as those of ``parts`` do."""
        lent = self.lent_of([part.detach() for part in parts])
        # Checkpointing may keep an operator's result, and the compiler sees nothing else.
        if self.keeps or torch.compiler.is_compiling():
            guests: Tensor = balance_ops.fetch_copies(lent, self.copies.exchange._key, *self.copies[1:])
        else:
            guests = balance_ops.fetch(self.copies, lent)
        like = parts[0][None] if self.is_list else parts[0]
        if like.is_contiguous():
            return guests
        order = [0, *sorted(range(1, like.dim()), key=lambda dim: -like.stride()[dim])]
        return guests.permute(order).contiguous().permute([order.index(dim) for dim in range(like.dim())])


class _Lend(torch.autograd.Function):
    """Passes a weight's guests and parts on, after an empty *tie*. Backward makes one gradient of the two.

    ``anchor`` requires grad, so that backward also runs on a rank whose own experts are frozen.
    """

    @staticmethod
    def forward(ctx: Any, loan: Loan, anchor: Tensor, guests: Tensor, *parts: Tensor) -> tuple[Tensor, ...]:
        ctx.loan, ctx.shapes, ctx.dtype = loan, (guests.shape, parts[0].shape), guests.dtype
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)
        return anchor.new_empty(0), guests.view_as(guests), *(part.view_as(part) for part in parts)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        loan: Loan = ctx.loan
        may_overwrite = not loan.is_list and ownership.is_unshared(grads, 2)
        _, guests, *parts = grads
        copies, (of_guests, of_a_part) = loan.copies, ctx.shapes
        zero = copies.lent.new_zeros((), dtype=ctx.dtype)
        own = [zero.expand(of_a_part) if part is None else part for part in parts]
        terms = zero.expand(of_guests) if guests is None else guests
        sums = balance_ops.add_up_copies(loan.lent_of(own), terms, copies.exchange._key, *copies[1:])
        needed = ctx.needs_input_grad[3:]
        if not any(needed):
            return None, None, None, *[None] * len(parts)
        if loan.is_list:
            totals = sums.unbind()
        elif len(sums) == 0 and loan.divisor == 1:
            totals = (own[0],)
        else:
            stack = own[0] if may_overwrite else own[0].clone()
            copies.put_back(sums, stack)
            totals = (stack if loan.divisor == 1 else stack.div_(loan.divisor),)
        # A weight that no rank has used gets no gradient, as in a step without copies. FSDP counts on that.
        return (
            None,
            None,
            None,
            *(
                total if is_needed and (part is not None or not loan.host_waits or total.any()) else None
                for total, part, is_needed in zip(totals, parts, needed, strict=True)
            ),
        )


class _Join(torch.autograd.Function):
    """An empty result that depends on all of ``tensors``, and adds nothing to their gradients."""

    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> Tensor:
        return tensors[0].new_empty(0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, ...]:
        return (None,) * len(ctx.needs_input_grad)


def anchor_of(anchor: Tensor, experts: nn.Module) -> Tensor:
    """With it, a backward that is asked for any of the experts' gradients adds up those of all guests."""
    trained = [each for each in experts.parameters() if each.requires_grad]
    return _Join.apply(anchor, *trained) if trained and torch.is_grad_enabled() else anchor  # type: ignore[no-untyped-call]


class _Dropped:
    """In autograd's graph, in place of a view of the guests' weights."""

    def __init__(self, name: str, view: Tensor) -> None:
        self.name, self.tensor = name, view.new_empty(0)
        self.place = (view.storage_offset(), view.size(), view.stride())
        self.is_back = False


class _Dropper:
    """Keeps the guests out of what autograd saves, and later fetches them into its place."""

    def __init__(self, loan: Loan, weights: Weights) -> None:
        self._loan = loan
        # These need no check of their versions: what a guest has saved, its owner has saved too.
        self._weights = {name: [part.detach() for part in parts] for name, parts in weights.items()}
        self._dropped: weakref.WeakSet[_Dropped] = weakref.WeakSet()

    def dropping(self, guests: dict[str, Tensor]) -> contextlib.AbstractContextManager[None]:
        fetched = {
            (guests[name].untyped_storage().data_ptr(), guests[name]._version): name
            for name in self._weights
            if guests[name].numel()
        }

        def pack(tensor: Tensor) -> Tensor | _Dropped:
            is_dense = type(tensor) is Tensor and tensor.layout == torch.strided
            # A buffer that the module has changed could not be fetched again.
            name = fetched.get((tensor.untyped_storage().data_ptr(), tensor._version)) if is_dense else None
            if name is None:
                return tensor.detach()
            self._dropped.add(view := _Dropped(name, tensor.detach()))
            return view

        return torch.autograd.graph.saved_tensors_hooks(pack, _unpack)

    def fetch_again(self) -> None:
        guests = {name: self._loan.fetch(parts) for name, parts in self._weights.items()}
        # Only the nodes that read the weights hold them, so they are freed as soon as those have run.
        for view in self._dropped:
            view.tensor.set_(guests[view.name].untyped_storage(), *view.place)
            view.is_back = True


def _unpack(packed: Tensor | _Dropped) -> Tensor:
    if isinstance(packed, Tensor):
        return packed
    if not packed.is_back:
        raise InvalidArgument("with balance=, backward can reach the experts only through the layer's result")
    return packed.tensor


class _Tie(torch.autograd.Function):
    """Passes the guests' output on. Its backward precedes theirs, and leads to that of each of ``ties``."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, dropper: _Dropper | None, *ties: Tensor) -> Tensor:
        ctx.dropper, ctx.ties = dropper, len(ties)
        return rows.view_as(rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.dropper is not None:
            ctx.dropper.fetch_again()
        return grad, None, *(grad.new_empty(0, dtype=torch.float32) for _ in range(ctx.ties))


def run_with_guests(
    run_own: Callable[[Weights], Tensor],
    run_guests: Callable[[dict[str, Tensor]], Tensor],
    weights: Weights,
    trained: list[str],
    loan: Loan,
    anchor: Tensor,
    ties: list[Tensor],
) -> tuple[Tensor, Tensor]:
    """Returns both functions' results. The first takes what stands for ``weights`` in autograd's graph.

    Args:
        trained: The weights that any rank may train. The same on all.
        anchor: Empty, float32, and requires grad.
        ties: Empty float32 results of calls whose backward must run, whatever the guests do.
    """
    own, guests, ties = dict(weights), {}, list(ties)
    for name, parts in weights.items():
        guests[name] = loan.fetch(parts)
        if name in trained:
            tie, guests[name], *passed = _Lend.apply(loan, anchor, guests[name], *parts)  # type: ignore[no-untyped-call]
            own[name] = [new if old.requires_grad else old for new, old in zip(passed, parts, strict=True)]
            ties.append(tie)
    own_rows = run_own(own)
    if not ties:
        return own_rows, run_guests(guests)

    # Checkpointing and offloading decide for themselves what is kept.
    if loan.keeps or recomputation.in_backward() or recomputation.has_saving_hooks():
        dropper, rows = None, run_guests(guests)
    else:
        # Autocast saves its cast of an FP32 weight, so fetching that weight again would be in vain.
        is_cast = torch.is_autocast_enabled(own_rows.device.type)
        dropper = _Dropper(
            loan,
            {
                name: parts
                for name, parts in weights.items()
                if not is_cast or parts[0].dtype != torch.float32
            },
        )
        with dropper.dropping(guests):
            rows = run_guests(guests)
    return own_rows, _Tie.apply(rows, dropper, *ties)  # type: ignore[no-untyped-call]
