"""An expert-parallel layer."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from moeferry._errors import InvalidArgument
from moeferry._exchange import Exchange
from moeferry._handle import Dispatched


class ExpertParallel(nn.Module):
    """Runs this rank's experts on the tokens that all ranks' routers chose for them.

    Args:
        exchange: May be shared by any number of layers.
        experts: A module for each of ``exchange.local_experts``, which maps [rows, hidden] to [rows, hidden].
            Or one module or function that takes the whole ``Dispatched``, as a grouped GEMM would.
        dispatch_options: Passed to ``Exchange.dispatch``, such as ``alignment=`` or ``host_wait=``.
    """

    def __init__(
        self,
        exchange: Exchange,
        experts: Iterable[nn.Module] | Callable[[Dispatched], Tensor],
        **dispatch_options: Any,
    ) -> None:
        super().__init__()
        self.exchange = exchange
        self.dispatch_options = dispatch_options
        self.experts: Any = experts
        if isinstance(experts, nn.ModuleList) or not callable(experts):
            self.experts = nn.ModuleList(experts)
            unsupported = sorted(set(dispatch_options) - {"num_experts", "max_tokens", "num_sms"})
            if unsupported:
                raise InvalidArgument(
                    f"{unsupported} need experts that take the whole Dispatched, not a list"
                )
            local = exchange.experts_of(exchange.rank, dispatch_options.get("num_experts", 0))
            if len(self.experts) != len(local):
                raise InvalidArgument(
                    f"experts has {len(self.experts)} modules; this rank holds {len(local)}"
                )

    def forward(self, x: Tensor, topk_idx: Tensor, topk_weights: Tensor) -> Tensor:
        """Takes [..., hidden] tokens and the router's [..., top_k] choice, and returns the weighted sums."""
        tokens, ids, weights = (each.flatten(0, -2) for each in (x, topk_idx, topk_weights))
        got = self.exchange.dispatch(tokens, ids, weights.float(), **self.dispatch_options)
        out: Tensor = self.exchange.combine(
            self._run_experts(got), got, num_sms=self.dispatch_options.get("num_sms", 0)
        )
        return out.view(*x.shape[:-1], out.shape[1])

    def _run_experts(self, got: Dispatched) -> Any:
        if not isinstance(self.experts, nn.ModuleList):
            return self.experts(got)
        if len(self.experts) == 0:
            return got.x
        # An expert without rows runs too, so that its parameters get a gradient of zero, not none.
        batches = got.x.split(got.host_counts)
        return torch.cat([expert(rows) for expert, rows in zip(self.experts, batches, strict=True)])
