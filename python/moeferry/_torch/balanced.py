"""The forward of an ``ExpertParallel`` with ``balance``.

A rank's own experts and its guests have a dispatch and a combine each. One stack of both would mean copying
all of the rank's weights, and with no host wait nothing could cut one batch of rows in two.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from moeferry._errors import InvalidArgument
from moeferry._handle import Dispatched
from moeferry._torch import balance_ops, copyable, guests, transfer
from moeferry._torch.copyable import Weights

#: Weights beyond this many share the bits of a vote. At worst, a frozen one's gradient is computed in vain.
_BITS = 63


def forward(
    layer: Any, tokens: Tensor, ids: Tensor, router_weights: Tensor, dropped: Tensor | None
) -> Tensor | None:
    """None if this step needs no copies."""
    balancer, keeps = layer._balancer, layer._balance.keep_copies
    if torch.compiler.is_compiling() and (balancer.host_waits or (torch.is_grad_enabled() and not keeps)):
        # With a host wait the calls depend on the plan. And a compiled backward keeps every layer's guests.
        eager = torch.compiler.disable(forward)  # type: ignore[no-untyped-call]
        result: Tensor | None = eager(layer, tokens, ids, router_weights, dropped)
        return result
    exchange, options = layer.exchange, layer._options()
    try:
        # A fault shows on the first step, and not only on the first that happens to need a copy.
        if not layer._is_list:
            weights = _weights_of_stack(layer)
        elif not balancer.has_agreed:
            _check_list(layer)
            balancer.set_structure(copyable.describe_list(layer.experts))
    except InvalidArgument as error:
        exchange.reject(str(error))
    step = balancer.plan(ids)
    if step is None:
        return None

    copies = step.copies
    if layer._is_list:
        lent = copies.lent.tolist()
        weights, trained = _weights_of_list(layer, lent)
        run_own: Any = functools.partial(_run_own_list, layer, lent)
    else:
        copies = copies._replace(lent=copies.lent[: step.lends], slots=copies.slots[: step.lends])
        trained, run_own = _trained_of_stack(layer, weights, tokens), functools.partial(_run_own_stack, layer)

    own = layer._dispatch(tokens, step.to_owners, router_weights, options)
    for_slots = _options_for_slots(options, balancer.slots, copies.slots_of_a_rank)
    lodged = layer._dispatch(tokens, step.to_slots, router_weights, for_slots)
    layer._tally.add(own.counts, dropped)
    balance_ops.tally_copies(
        layer._tally.totals, step.moved, step.guests, lodged.counts, layer._num_experts, exchange._key
    )

    # A list's gradients are divided where they arrive.
    divisor = 1 if layer._is_list else layer._expert_ranks or 1
    # Which of a list's experts are lent changes from step to step.
    anchor = guests.anchor_of(balancer.anchor, layer.experts) if layer._is_list else balancer.anchor
    # Both run before either combine, since a rank that waited in between could not use what it was spared.
    own_rows, guests_rows = guests.run_with_guests(
        lambda tensors: run_own(tensors, own),
        lambda tensors: _run_guests(layer, tensors, lodged),
        weights,
        trained if torch.is_grad_enabled() else [],
        guests.Loan(copies, layer._is_list, keeps, balancer.host_waits, divisor),
        anchor,
        [] if lodged._anchor is None else [lodged._anchor],
    )
    num_sms = options.get("num_sms", 0)
    out = exchange.combine(own_rows, own, num_sms=num_sms)
    # A module that has no rows may return its input, whose dtype autocast has not changed.
    total: Tensor = exchange.combine(guests_rows.to(out.dtype), lodged, bias=out, num_sms=num_sms)
    return total


def _check(layer: Any, name: str, tensor: Tensor) -> None:
    if type(tensor) not in (Tensor, nn.Parameter):
        fault = f"is a {type(tensor).__name__}; it must be a plain tensor, unless shard_experts made it"
    elif tensor.device != layer._balancer.anchor.device:
        fault = f"is on {tensor.device}, but the exchange is on {layer.exchange.device}"
    elif not layer._is_list and tensor.shape[:1] != (len(layer._ids),):
        fault = f"has shape {list(tensor.shape)}; it must have this rank's {len(layer._ids)} experts first"
    elif tensor.requires_grad and torch.is_grad_enabled() and tensor.dtype not in transfer.SUMMABLE:
        fault = f"is {tensor.dtype} and requires grad; gradients must be one of {transfer.SUMMABLE}"
    else:
        return
    raise InvalidArgument(f"balance cannot copy the experts: {name} {fault}")


def _weights_of_stack(layer: Any) -> Weights:
    weights = {}
    for name, each in copyable.tensors_of(layer.experts).items():
        stack = each if layer._expert_ranks is None else each.to_local()  # type: ignore[attr-defined]
        _check(layer, name, stack)
        weights[name] = [stack]
    return weights


def _trained_of_stack(layer: Any, weights: Weights, tokens: Tensor) -> list[str]:
    """Adding up gradients is collective, so a rank joins in even if its own experts are frozen."""
    ours = [name for name, (stack,) in weights.items() if stack.requires_grad]
    if layer._expert_ranks is not None:  # A sharded stack is frozen on all ranks or on none.
        return ours
    if layer._balancer.host_waits:
        structure = [(name, stack.dtype, stack.shape[1:]) for name, (stack,) in weights.items()]
        return _trained_anywhere(layer, structure, weights, ours)
    parameters = nn.Module.named_parameters(layer.experts) if layer._peers_may_train(tokens) else ()
    return ours + [name for name, each in parameters if each.dtype in transfer.SUMMABLE]


def _trained_anywhere(layer: Any, structure: object, weights: Weights, ours: list[str]) -> list[str]:
    bits = {name: 1 << number % _BITS for number, name in enumerate(weights)}
    vote = sum({bits[name] for name in ours})
    votes = transfer.agree(layer.exchange, {"the structure of the layer's experts": structure}, vote)
    return [
        name
        for name, bit in bits.items()
        if weights[name][0].dtype in transfer.SUMMABLE and any(each & bit for each in votes)
    ]


def _check_list(layer: Any) -> None:
    for name, each in copyable.tensors_of(layer.experts).items():
        _check(layer, name, each)


def _weights_of_list(layer: Any, lent: list[int]) -> tuple[Weights, list[str]]:
    """Those of the lent experts, and the names of the trained ones. The first expert will run the guests."""
    involved = sorted({0, *lent})
    structures = [copyable.structure_of(layer.experts[index]) for index in involved]
    try:
        copyable.require_alike([f"expert_{layer._ids[index]}" for index in involved], structures)
    except InvalidArgument as error:
        layer.exchange.reject(str(error))
    tensors = [copyable.tensors_of(layer.experts[index]) for index in lent]
    weights = {name: [each[name] for each in tensors] for name in sorted(tensors[0])}
    ours = [name for name, parts in weights.items() if any(part.requires_grad for part in parts)]
    return weights, _trained_anywhere(layer, sorted(structures[0].items()), weights, ours)


def _run_own_stack(layer: Any, weights: Weights, got: Dispatched) -> Any:
    # What is not replaced, the module may still reassign.
    is_sharded = layer._expert_ranks is not None
    tensors = {name: stack for name, (stack,) in weights.items() if is_sharded or stack.requires_grad}
    return torch.func.functional_call(layer.experts, tensors, (got,))


def _run_own_list(layer: Any, lent: list[int], weights: Weights, got: Dispatched) -> Tensor:
    experts = list(layer.experts)
    for place, index in enumerate(lent):
        tensors = {name: parts[place] for name, parts in weights.items() if parts[place].requires_grad}
        experts[index] = functools.partial(torch.func.functional_call, experts[index], tensors)
    batches = got.x.split(got.host_counts)
    return torch.cat([expert(rows) for expert, rows in zip(experts, batches, strict=True)])


def _run_guests(layer: Any, stacks: dict[str, Tensor], got: Dispatched) -> Any:
    if not layer._is_list:
        with copyable.counting(layer.experts, len(layer._ids), got.shape.local_experts):
            return copyable.run_with(layer.experts, stacks, got)
    entries = {name: stack.unbind() for name, stack in stacks.items()}
    # An empty slot runs too, so that backward is alike on all ranks even if the experts make it reenter.
    return torch.cat(
        [
            copyable.run_with(layer.experts[0], {name: each[slot] for name, each in entries.items()}, rows)
            for slot, rows in enumerate(got.x.split(got.host_counts))
        ]
    )


def _options_for_slots(options: dict[str, Any], slots: int, slots_of_a_rank: int) -> dict[str, Any]:
    options, layout = {**options, "num_experts": slots}, options.get("layout") or "expert"
    if options.get("capacity") and layout == "expert":
        # No rank gets more rows than the busiest would have, but there may be more slots to pad.
        options["capacity"] += slots_of_a_rank * options.get("alignment", 1)
    elif options.get("capacity") and layout == "rank":
        # No slot gets more tokens than its owner would have, but each slot may get other ones.
        options["capacity"] *= slots_of_a_rank
    return options
