"""The libraries under test, each behind the same two calls."""

import importlib
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

import moeferry
import moeferry.deep_ep
from moeferry.bench.settings import Settings
from moeferry.bench.workload import Workload


class Unavailable(Exception):
    """A library cannot run here."""


class Received(NamedTuple):
    x: torch.Tensor
    scales: torch.Tensor | None
    handle: Any


class Contender(ABC):
    layouts: tuple[str, ...] = ("rank", "expert")
    #: Whether combine applies the router weights in the expert layout.
    applies_weights = False
    capturable = True

    @abstractmethod
    def dispatch(self, work: Workload, layout: str, host_wait: bool) -> Received: ...

    @abstractmethod
    def combine(self, y: torch.Tensor, handle: Any) -> torch.Tensor: ...

    def result(self, combined: torch.Tensor, handle: Any) -> torch.Tensor:
        """Each token's sum, from what ``combine`` returned. Not timed."""
        return combined

    @abstractmethod
    def close(self) -> None: ...


class Native(Contender):
    """moeferry's own API, with owned outputs."""

    applies_weights = True

    def __init__(self, settings: Settings, device: torch.device) -> None:
        self._exchange = moeferry.Exchange(
            dist.group.WORLD,
            num_experts=settings.experts,
            hidden=settings.hidden,
            top_k=settings.top_k,
            max_tokens=max(settings.tokens),
            device=device,
            timeout=settings.timeout,
            num_sms=settings.num_sms,
        )

    def dispatch(self, work: Workload, layout: Any, host_wait: bool) -> Received:
        got = self._exchange.dispatch(
            work.x,
            work.topk_idx,
            work.topk_weights,
            scales=work.scales,
            layout=layout,
            max_tokens=work.tokens,
            host_wait=host_wait,
        )
        return Received(got.x, got.scales, got)

    def combine(self, y: torch.Tensor, handle: Any) -> torch.Tensor:
        out: torch.Tensor = self._exchange.combine(y, handle)
        return out

    def close(self) -> None:
        self._exchange.close()


class Elastic(Contender):
    """DeepEP's V2 API, from DeepEP itself or from moeferry's adapter."""

    def __init__(self, module: Any, group: Any, settings: Settings, **extras: Any) -> None:
        self._settings = settings
        self._buffer = (getattr(module, "ElasticBuffer", None) or module.EPBuffer)(
            group,
            num_max_tokens_per_rank=max(settings.tokens),
            hidden=settings.hidden,
            num_topk=settings.top_k,
            num_cpu_timeout_secs=round(settings.timeout),
            num_gpu_timeout_secs=round(settings.timeout),
            explicitly_destroy=True,
            **extras,
        )

    def dispatch(self, work: Workload, layout: str, host_wait: bool) -> Received:
        x, _, _, handle, _ = self._buffer.dispatch(
            work.x if work.scales is None else (work.x, work.scales),
            work.topk_idx,
            work.topk_weights,
            num_experts=self._settings.experts,
            num_max_tokens_per_rank=work.tokens,
            num_sms=self._settings.num_sms,
            do_cpu_sync=host_wait,
            do_expand=layout == "expert",
        )
        return Received(x, None, handle) if work.scales is None else Received(x[0], x[1], handle)

    def combine(self, y: torch.Tensor, handle: Any) -> torch.Tensor:
        out: torch.Tensor = self._buffer.combine(y, handle)[0]
        return out

    def close(self) -> None:
        self._buffer.destroy()


class Route(NamedTuple):
    """The token of each row that is sent, and the rows for and from each rank."""

    order: torch.Tensor
    sent: list[int]
    received: list[int]
    tokens: int

    def sum(self, returned: torch.Tensor) -> torch.Tensor:
        return returned.new_zeros(self.tokens, returned.shape[1]).index_add_(0, self.order, returned)


class AllToAll(Contender):
    """Index, ``all_to_all_single`` and ``index_add_``. A token goes once to a rank, and no ids do."""

    layouts = ("rank",)
    capturable = False

    def __init__(self, group: Any, settings: Settings) -> None:
        self._group = group
        self._ranks = settings.ranks
        self._local_experts = settings.experts // settings.ranks

    def dispatch(self, work: Workload, layout: str, host_wait: bool) -> Received:
        route = self._route(work)

        def deliver(rows: torch.Tensor) -> torch.Tensor:
            return self._exchange(rows.index_select(0, route.order), route.sent, route.received)

        return Received(deliver(work.x), None if work.scales is None else deliver(work.scales), route)

    def combine(self, y: torch.Tensor, handle: Route) -> torch.Tensor:
        return handle.sum(self._exchange(y, handle.received, handle.sent))

    def close(self) -> None:
        """It owns nothing."""

    def _route(self, work: Workload) -> Route:
        wanted = torch.zeros(self._ranks, work.tokens, dtype=torch.bool, device=work.x.device)
        wanted.scatter_(0, (work.topk_idx // self._local_experts).T, True)
        counts = wanted.sum(1).repeat(2, 1)
        dist.all_to_all_single(counts[1], counts[0], group=self._group)
        sent, received = counts.tolist()
        return Route(wanted.nonzero()[:, 1], sent, received, work.tokens)

    def _exchange(
        self, rows: torch.Tensor, sent: list[int], received: list[int], out: torch.Tensor | None = None
    ) -> torch.Tensor:
        out = rows.new_empty(sum(received), rows.shape[1]) if out is None else out
        # As bytes, since Gloo knows no FP8.
        dist.all_to_all_single(
            out.view(torch.uint8), rows.view(torch.uint8), received, sent, group=self._group
        )
        return out


class BareAllToAll(AllToAll):
    """The least that code around ``all_to_all_single`` could take: it does not pack, allocate or sum."""

    _work: Workload | None = None

    def dispatch(self, work: Workload, layout: str, host_wait: bool) -> Received:
        if work is not self._work:
            self._work, self._got = work, super().dispatch(work, layout, host_wait)
            order = self._got.handle.order
            pairs = ((work.x, self._got.x), (work.scales, self._got.scales))
            self._packed = [(rows.index_select(0, order), out) for rows, out in pairs if rows is not None]
            self._returned = work.x.new_empty(len(order), work.x.shape[1], dtype=torch.bfloat16)
        for rows, out in self._packed:
            self._exchange(rows, self._got.handle.sent, self._got.handle.received, out)
        return self._got

    def combine(self, y: torch.Tensor, handle: Route) -> torch.Tensor:
        return self._exchange(y, handle.received, handle.sent, self._returned)

    def result(self, combined: torch.Tensor, handle: Route) -> torch.Tensor:
        return handle.sum(combined)


def import_real_deep_ep() -> Any:
    """DeepEP itself, never the package that lends its name to moeferry."""
    try:
        module = importlib.import_module("deep_ep")
    except (ImportError, AssertionError) as error:  # DeepEP asserts on its environment while it is imported.
        raise Unavailable(f"it cannot be imported: {error}") from error
    buffer = getattr(module, "ElasticBuffer", None) or getattr(module, "EPBuffer", None)
    if buffer is None:
        raise Unavailable("this version has no V2 API")
    if issubclass(buffer, (moeferry.deep_ep.ElasticBuffer, moeferry.deep_ep.EPBuffer)):
        raise Unavailable("the installed deep_ep package is moeferry's stand-in")
    return module
