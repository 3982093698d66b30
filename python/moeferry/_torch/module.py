"""An expert-parallel layer."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from moeferry._errors import InvalidArgument
from moeferry._exchange import Exchange
from moeferry._handle import Dispatched
from moeferry._shape import BY_RANK
from moeferry._step_plan import Balance
from moeferry._torch import balanced, copyable, full_state, guards, load, naming, state_requests, wrappers
from moeferry._torch.balancer import Balancer
from moeferry._torch.fp8 import Scaling, dispatch_fp8
from moeferry._torch.load import LayerStats

_OPTIONS_OF_A_LIST = {"num_experts", "max_tokens", "num_sms"}


class _DivideGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parameter: Tensor, divisor: int) -> Tensor:
        ctx.divisor = divisor
        return parameter.view_as(parameter)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad / ctx.divisor, None


def _name_manual_part(layer: "ExpertParallel", state: dict[str, Any], prefix: str, unused: Any) -> None:
    """``manual_sync`` keeps the parameters' names, by which callers exclude them, so only the keys differ."""
    if not layer._is_named_alike():
        return
    if state_requests.current() is not None:
        wrappers.refuse_equal_names()
    naming.move_keys(state, f"{prefix}experts.", f"{prefix}{naming.holder_name(layer._ids)}.experts.")


class ExpertParallel(wrappers.RankLocal):
    """Runs this rank's experts on the tokens that all ranks' routers chose for them.

    Args:
        exchange: May be shared by any number of layers. None: ``experts`` are all of the layer's, and
            ``shard_experts`` will divide them.
        experts: A module for each of ``exchange.local_experts``, which maps [rows, hidden] to [rows, hidden].
            Or one module or function that takes the whole ``Dispatched``, as ``SwiGLUExperts`` does.
        fp8: Sends the tokens as FP8 with this scaling. See ``dispatch_fp8``.
        quota: The most tokens that a rank sends to one expert. Later ones are dropped, and counted.
        balance: Copies hot experts to light ranks for each step. True, or a ``Balance``. The experts must be
            a list of like modules, or one module whose tensors all have the experts as their first dimension.
        manual_sync: The caller keeps DDP and FSDP away from the experts, and reduces their gradients.
        dispatch_options: Passed to ``Exchange.dispatch``, such as ``alignment=`` or ``host_wait=``.
    """

    exchange: Exchange | None
    experts: Any
    #: After ``shard_experts``: the process groups that hold the rest of the layer's parameters.
    _sharing_groups: tuple[Any, ...]
    #: What the ``mp_policy`` of ``shard_experts`` casts the tokens to.
    _token_dtype: torch.dtype | None = None
    _balance: Balance | None = None
    _balancer: Balancer | None = None

    def __init__(
        self,
        exchange: Exchange | None,
        experts: Iterable[nn.Module] | Callable[[Dispatched], Tensor],
        *,
        fp8: Scaling | None = None,
        quota: int | None = None,
        balance: bool | Balance = False,
        manual_sync: bool = False,
        **dispatch_options: Any,
    ) -> None:
        super().__init__()
        if quota is not None:
            load.check_quota(quota)
        if not isinstance(balance, (bool, Balance)):
            raise InvalidArgument(f"balance is {balance!r}; it must be True, False or a moeferry.Balance")
        if balance and dispatch_options.get("zero_copy"):
            raise InvalidArgument("balance makes two dispatches for a step, so it cannot use zero_copy")
        self._balance = Balance() if balance is True else balance or None
        self.fp8, self.quota, self.manual_sync = fp8, quota, manual_sync
        self.dispatch_options = dispatch_options
        self._holder: str | None = None
        self.exchange = exchange
        self.experts = experts
        self.register_state_dict_post_hook(full_state.gather_experts)  # type: ignore[no-untyped-call]
        self.register_state_dict_post_hook(_name_manual_part)  # type: ignore[no-untyped-call]

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "exchange" and value is not None:
            self._join(value)
        if name == "experts":
            name, value = self._named(value)
        super().__setattr__(name, value)

    def _join(self, exchange: Exchange) -> None:
        if not isinstance(exchange, Exchange):
            raise InvalidArgument(f"exchange is a {type(exchange).__name__}; it must be an Exchange, or None")
        if exchange.size > 1:
            guards.install()
        self._num_experts = self.dispatch_options.get("num_experts", 0) or exchange.num_experts
        held = [exchange.experts_of(rank, self._num_experts) for rank in range(exchange.size)]
        self._ids = held[exchange.rank]
        self._fewest_experts, self._most_experts = min(map(len, held)), max(map(len, held))
        self._tally = load.Tally(self._ids, self._num_experts, exchange.device)
        self._leaf = torch.empty(0, device=exchange.device, requires_grad=True)
        self._balancer = None
        if self._balance is not None and exchange.size > 1:
            host_wait, num_sms = (
                self.dispatch_options.get("host_wait", True),
                self.dispatch_options.get("num_sms", 0),
            )
            self._balancer = Balancer(exchange, self._num_experts, self._balance, bool(host_wait), num_sms)

    def _named(self, experts: Any) -> tuple[str, Any]:
        """Drops the present experts, and returns the name and the child to register for these."""
        is_list = isinstance(experts, nn.ModuleList) or not callable(experts)
        if self._balance is not None and not is_list:
            copyable.check_stack(experts)
        if self._balancer is not None:
            self._balancer.has_agreed = False
            if is_list:
                copyable.check_length(self._num_experts, self._joined().size)
        if is_list:
            if unsupported := sorted(set(self.dispatch_options) - _OPTIONS_OF_A_LIST):
                raise InvalidArgument(
                    f"{unsupported} need experts that take the whole Dispatched, not a list"
                )
            experts = list(experts)
            ids = list(range(len(experts))) if self.exchange is None else self._ids
            if len(experts) != len(ids):
                raise InvalidArgument(f"experts has {len(experts)} modules; this rank holds {len(ids)}")
            experts = naming.ExpertList(ids, experts)
        self._modules.pop(self._holder or "experts", None)
        self.__dict__.pop("experts", None)
        self._is_list, self._holder = is_list, None
        if is_list or not isinstance(experts, nn.Module) or not self._is_exposed():
            return "experts", experts
        self._holder = naming.holder_name(self._ids)
        return self._holder, nn.ModuleDict({"experts": experts})

    def __getattr__(self, name: str) -> Any:
        if name == "experts" and self._holder is not None:
            return getattr(self, self._holder)["experts"]
        return super().__getattr__(name)

    def _is_exposed(self) -> bool:
        is_spread = self.exchange is not None and self.exchange.size > 1
        return is_spread and not self.manual_sync and self._expert_ranks is None

    def _differs_by_rank(self) -> bool:
        if self.exchange is None or self.exchange.size == 1:
            return False
        if self._is_list or self._expert_ranks is not None:
            return self._is_list
        # A DTensor that is sharded only between the data-parallel ranks still has just this rank's experts.
        return not all(
            hasattr(each, "device_mesh") and each.shape[:1] == (self._num_experts,)
            for each in self.parameters()
        )

    def _is_named_alike(self) -> bool:
        return not self._is_list and self._holder is None and self._differs_by_rank()

    def _save_to_state_dict(self, *args: Any) -> None:
        wrappers.refuse_fsdp(self)
        super()._save_to_state_dict(*args)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        full_state.check_load(self, state, prefix)
        if self._holder is not None:
            naming.move_keys(state, f"{prefix}experts.", f"{prefix}{self._holder}.experts.")
        elif self._is_list and self.exchange is None:
            naming.select_from_list(state, f"{prefix}experts.", range(len(self.experts)), len(self.experts))
        elif self._is_list:
            naming.select_from_list(state, f"{prefix}experts.", self._ids, self._num_experts)
        elif self.exchange is not None:
            naming.move_keys(state, f"{prefix}{naming.holder_name(self._ids)}.experts.", f"{prefix}experts.")
        super()._load_from_state_dict(state, prefix, *args)

    def stats(self) -> LayerStats:
        """This layer's counters on this rank, without the recomputations of checkpointing."""
        self._joined()
        return self._tally.read()

    def forward(self, x: Tensor, topk_idx: Tensor, topk_weights: Tensor) -> Tensor:
        """Takes [..., hidden] tokens and the router's [..., top_k] choice, and returns the weighted sums."""
        if (stream := self.dispatch_options.get("stream")) is not None:
            # The experts and the combine must follow the dispatch.
            return self._joined()._on_stream(stream, self._forward, x, topk_idx, topk_weights)
        return self._forward(x, topk_idx, topk_weights)

    def _forward(self, x: Tensor, topk_idx: Tensor, topk_weights: Tensor) -> Tensor:
        exchange, options = self._joined(), self._options()
        wrappers.refuse_fsdp(self)
        if min(x.dim(), topk_idx.dim(), topk_weights.dim()) < 2:
            shapes = [tuple(each.shape) for each in (x, topk_idx, topk_weights)]
            raise InvalidArgument(f"the arguments have shapes {shapes}; each needs a dimension of tokens")
        tokens, ids, weights = (each.flatten(0, -2) for each in (x, topk_idx, topk_weights))
        if self._token_dtype is not None and tokens.dtype.itemsize > 1:
            tokens = tokens.to(self._token_dtype)
        if torch.is_grad_enabled() and not tokens.requires_grad and self._peers_may_train(tokens):
            # Backward is collective, so a rank that trains nothing must join in too.
            tokens = tokens + self._leaf.sum()
        dropped = None
        if self.quota is not None:
            ids, dropped = load.apply_quota(ids, self.quota)
        out = (
            None if self._balancer is None else balanced.forward(self, tokens, ids, weights.float(), dropped)
        )
        if out is None:
            got = self._dispatch(tokens, ids, weights.float(), options)
            self._tally.add(got.counts, dropped)
            out = exchange.combine(self._run_experts(got), got, num_sms=options.get("num_sms", 0))
        # FSDP puts a hook on the result, which a change in place would drop if the result were a view.
        return out if x.dim() == 2 else torch.ops.aten._unsafe_view(out, (*x.shape[:-1], out.shape[1]))

    def _dispatch(self, tokens: Tensor, ids: Tensor, weights: Tensor, options: dict[str, Any]) -> Dispatched:
        if self.fp8 is None:
            return self._joined().dispatch(tokens, ids, weights, **options)
        return dispatch_fp8(self._joined(), tokens, ids, weights, scaling=self.fp8, **options)

    def _joined(self) -> Exchange:
        if self.exchange is None:
            raise InvalidArgument("the layer has no exchange; call moeferry.shard_experts(model, mesh) first")
        return self.exchange

    def _options(self) -> dict[str, Any]:
        options, layout = self.dispatch_options, self.dispatch_options.get("layout")
        if self.quota is None or layout in BY_RANK or (layout != "slab" and options.get("host_wait", True)):
            return options
        alignment = options.get("alignment", 1)
        rows = (self.quota * self._joined().size + alignment - 1) // alignment * alignment
        return {"capacity": rows if layout == "slab" else rows * self._most_experts, **options}

    def _peers_may_train(self, tokens: Tensor) -> bool:
        options = self.dispatch_options
        if options.get("quantize") or options.get("zero_copy") or tokens.dtype.itemsize == 1:
            return False  # None of these is differentiable.
        # A sharded stack is frozen on all ranks or on none, so its peers train only if this rank does.
        return self._is_list or self._expert_ranks is None

    def _run_experts(self, got: Dispatched) -> Any:
        if not self._is_list:
            return self._run_stack(got)
        rows = got.x
        if len(self._ids) > 0:
            # An expert without rows runs too, so that its parameters get a gradient of zero, not none.
            batches = rows.split(got.host_counts)
            rows = torch.cat([expert(each) for expert, each in zip(self.experts, batches, strict=True)])
        if self._fewest_experts > 0:
            return rows
        # All ranks must send one dtype, and a rank without experts cannot see which theirs return.
        device = rows.device.type
        return rows.to(torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else got.x.dtype)

    def _run_stack(self, got: Dispatched) -> Any:
        if self._expert_ranks is None:
            return self.experts(got)
        # An expert's gradient sums the losses of all ranks that send to it, where DDP and FSDP take the mean.
        local = {
            name: _DivideGradient.apply(each.to_local(), self._expert_ranks)  # type: ignore[no-untyped-call]
            for name, each in self.experts.named_parameters()
        }
        return torch.func.functional_call(self.experts, local, (got,))
