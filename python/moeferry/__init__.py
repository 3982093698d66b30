"""Dispatch and combine for Mixture-of-Experts layers, on GPUs and CPUs."""

import importlib
from typing import TYPE_CHECKING

from moeferry._arguments import Signals
from moeferry._errors import Aborted, Error, InvalidArgument, Mismatch, PeerLost, PeerTimeout, SystemFailure
from moeferry._exchange import Exchange, Pending
from moeferry._group import Group
from moeferry._handle import Dispatched, Handle
from moeferry._lifecycle import Stats, abort_all, sleep_all, wake_all
from moeferry._native import built_with_cuda, check_cuda_driver, cuda_device_count, version
from moeferry._nccl import finalize_communicators
from moeferry._network import Network, Transfer
from moeferry._options import arena_bytes_for
from moeferry._placement import plan_placement
from moeferry._shape import RoutingShape
from moeferry._step_plan import Balance
from moeferry._topology import Topology

if TYPE_CHECKING:
    from moeferry._torch.fp8 import dispatch_fp8 as dispatch_fp8
    from moeferry._torch.load import apply_quota as apply_quota
    from moeferry._torch.module import ExpertParallel as ExpertParallel
    from moeferry._torch.optimizing import clip_grad_norm_ as clip_grad_norm_
    from moeferry._torch.optimizing import parameter_groups as parameter_groups
    from moeferry._torch.recomputation import keep_calls as keep_calls
    from moeferry._torch.replicas import Replicas as Replicas
    from moeferry._torch.sharding import shard_experts as shard_experts
    from moeferry._torch.swiglu import SwiGLUExperts as SwiGLUExperts

__version__ = version()

#: The module of each name that needs PyTorch. A star import leaves them out, so that it works without.
_WITH_TORCH = {
    "ExpertParallel": "module",
    "Replicas": "replicas",
    "SwiGLUExperts": "swiglu",
    "apply_quota": "load",
    "clip_grad_norm_": "optimizing",
    "dispatch_fp8": "fp8",
    "keep_calls": "recomputation",
    "parameter_groups": "optimizing",
    "shard_experts": "sharding",
}

__all__ = [
    "Aborted",
    "Balance",
    "Dispatched",
    "Error",
    "Exchange",
    "Group",
    "Handle",
    "InvalidArgument",
    "Mismatch",
    "Network",
    "PeerLost",
    "PeerTimeout",
    "Pending",
    "RoutingShape",
    "Signals",
    "Stats",
    "SystemFailure",
    "Topology",
    "Transfer",
    "abort_all",
    "arena_bytes_for",
    "built_with_cuda",
    "check_cuda_driver",
    "cuda_device_count",
    "finalize_communicators",
    "plan_placement",
    "sleep_all",
    "wake_all",
]


def __getattr__(name: str) -> object:
    if name in _WITH_TORCH:
        globals()[name] = getattr(importlib.import_module(f"moeferry._torch.{_WITH_TORCH[name]}"), name)
        return globals()[name]
    raise AttributeError(f"module 'moeferry' has no attribute {name!r}")
