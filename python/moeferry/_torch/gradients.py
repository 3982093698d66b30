"""The backward of dispatch is a combine, and the backward of combine is a repeat dispatch.

Which calls a backward makes depends only on which arguments require grad, never on the routing, so that all
ranks make the same ones.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from moeferry._torch import ops, ordering


class _Route:
    """The routing that a forward call saved, and the ways to move values along it."""

    def __init__(self, ctx: Any, sent: Tensor, received: Tensor) -> None:
        self._handle = (sent, received, ctx.fields)
        self._key, self._num_sms = ctx.key, ctx.num_sms
        self.shape = ops.shape_of(ctx.fields)

    def send_out(self, tokens: Tensor, layout: str | None) -> Tensor:
        rows: Tensor = ops.redispatch(
            tokens, None, *self._handle, layout, self._key, True, None, False, self._num_sms, True
        )[0]
        return rows

    def sum_home(self, rows: Tensor, layout: str | None) -> Tensor:
        """The transpose of ``send_out``."""
        if "rank" not in (layout, self.shape.layout):
            # Slots that name the same expert share a row, and combine adds it once for each.
            rows = rows / self.slots_per_row().clamp(min=1).to(rows.dtype)[:, None]
        options = (layout, self._key, False, "per_rank", False, self._num_sms, False)
        tokens: Tensor = ops.combine(rows, None, None, None, None, None, *self._handle, *options)
        return tokens

    def slot_part(self, name: str) -> Tensor:
        _, received, fields = self._handle
        part: Tensor = ops.copy_part(received, fields, name, [self.shape.received, self.shape.top_k])
        return part

    @functools.cached_property
    def _places(self) -> Tensor:
        """The row of each slot. A slot that has none gets a place of its own after the rows."""
        sent, _, fields = self._handle
        arrived = ops.copy_part(sent, fields, "rank_starts", [self.shape.ranks + 1])[-1]
        rows = self.slot_part("slot_rows").flatten()
        slots = torch.arange(rows.shape[0], device=rows.device)
        return torch.where((slots < arrived * self.shape.top_k) & (rows >= 0), rows, slots + self.shape.rows)

    def slots_to_rows(self, values: Tensor) -> Tensor:
        places = values.new_zeros(self.shape.rows + self._places.shape[0])
        return places.scatter_add(0, self._places, values.flatten()).narrow(0, 0, self.shape.rows)

    def rows_to_slots(self, values: Tensor) -> Tensor:
        places = torch.cat([values, values.new_zeros(self._places.shape[0])])
        return places[self._places].view(self.shape.received, self.shape.top_k)

    def slots_per_row(self) -> Tensor:
        return self.slots_to_rows(torch.ones_like(self._places, dtype=torch.float32))

    def rows_to_home(self, values: Tensor) -> Tensor:
        """A value for each row, as [tokens, top_k] at the token's owner. Only one rank has each slot."""
        return self.sum_home(self.rows_to_slots(values), "rank")


def _remember(ctx: Any, fields: Any, key: str, num_sms: int, layout: str | None) -> None:
    ctx.fields, ctx.key, ctx.num_sms, ctx.layout = list(fields), key, num_sms, layout
    ctx.set_materialize_grads(False)
    ordering.forbid_recomputation()


def _or_zeros(grad: Tensor | None, like: tuple[Any, torch.dtype], device: torch.device) -> Tensor:
    return torch.zeros(like[0], dtype=like[1], device=device) if grad is None else grad


def _save_dispatch(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    x, _, topk_weights, _, layout, _, _, key, *_, num_sms, _ = inputs
    rows, scales, local_idx, weights, counts, shape, sent, received, _ = output
    _remember(ctx, shape.shape[1:], key, num_sms, layout)
    ctx.save_for_backward(sent, received)
    ctx.rows, ctx.weights = (rows.shape, rows.dtype), (weights.shape, weights.dtype)
    constant = [scales, local_idx, counts]
    constant += [] if x.requires_grad else [rows]
    constant += [] if topk_weights is not None and topk_weights.requires_grad else [weights]
    ctx.mark_non_differentiable(*constant)


def _dispatch_backward(ctx: Any, grads: list[Tensor | None]) -> tuple[Tensor | None, ...]:
    sent, received = ctx.saved_tensors
    route = _Route(ctx, sent, received)
    grad_x = grad_weights = None
    if ctx.needs_input_grad[0]:
        grad_x = route.sum_home(_or_zeros(grads[0], ctx.rows, sent.device), None)
    if ctx.needs_input_grad[2]:
        arrived = _or_zeros(grads[3], ctx.weights, sent.device)
        if ctx.layout == "rank":
            grad_weights = route.sum_home(torch.where(route.slot_part("slot_rows") >= 0, arrived, 0), None)
        else:
            grad_weights = route.rows_to_home(arrived)
    return grad_x, None, grad_weights, *[None] * 10


def _save_redispatch(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    _, _, sent, received, fields, layout, key, *_, num_sms, _ = inputs
    _remember(ctx, fields, key, num_sms, layout)
    ctx.save_for_backward(sent, received)
    ctx.rows = (output[0].shape, output[0].dtype)
    ctx.mark_non_differentiable(output[1])


def _redispatch_backward(ctx: Any, grads: list[Tensor | None]) -> tuple[Tensor | None, ...]:
    sent, received = ctx.saved_tensors
    if not ctx.needs_input_grad[0]:
        return (None,) * 12
    grad_x = _Route(ctx, sent, received).sum_home(_or_zeros(grads[0], ctx.rows, sent.device), ctx.layout)
    return grad_x, *[None] * 11


def _save_combine(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, row_weights, topk_weights, bias, second_bias, _, sent, received, fields, layout, key, weighted = (
        inputs[:12]
    )
    _remember(ctx, fields, key, inputs[14], layout)
    shape = ops.shape_of(fields)
    ctx.by_expert = "rank" not in (layout, shape.layout)
    ctx.weighted = ctx.by_expert and weighted and (shape.has_weights or topk_weights is not None)
    weights = row_weights if topk_weights is None else topk_weights
    ctx.weights_need_grad = ctx.weighted and weights is not None and weights.requires_grad
    ctx.save_for_backward(sent, received, x if ctx.weights_need_grad else None, row_weights, topk_weights)
    ctx.bias_is_row = [each is not None and each.dim() == 1 for each in (bias, second_bias)]
    ctx.out = (output.shape, output.dtype)


def _combine_backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
    sent, received, x, row_weights, topk_weights = ctx.saved_tensors
    route = _Route(ctx, sent, received)
    grad = _or_zeros(grad, ctx.out, sent.device)
    # Sent even if this rank's rows need no gradient: a peer's may.
    grad_rows = route.send_out(grad, ctx.layout)

    grad_row_weights = grad_topk_weights = None
    if ctx.weights_need_grad:
        products = (grad_rows.float() * x.float()).sum(1)
        if topk_weights is None:
            grad_row_weights = products
        else:
            grad_topk_weights = route.rows_to_home(products)
    if ctx.by_expert:
        if not ctx.weighted:
            row_weights = route.slots_per_row()
        elif topk_weights is not None:
            row_weights = route.slots_to_rows(route.send_out(topk_weights, "rank"))
        elif row_weights is None:
            row_weights = route.slots_to_rows(route.slot_part("weights"))
        grad_rows = (grad_rows * row_weights[:, None]).to(grad.dtype)

    grad_biases = [
        (grad.sum(0) if is_row else grad) if needed else None
        for needed, is_row in zip(ctx.needs_input_grad[3:5], ctx.bias_is_row, strict=True)
    ]
    return grad_rows, grad_row_weights, grad_topk_weights, *grad_biases, *[None] * 11


def register() -> None:
    ops.dispatch.register_autograd(_dispatch_backward, setup_context=_save_dispatch)
    ops.redispatch.register_autograd(_redispatch_backward, setup_context=_save_redispatch)
    ops.combine.register_autograd(_combine_backward, setup_context=_save_combine)
