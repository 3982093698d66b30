"""Dispatch and combine for Mixture-of-Experts layers, on GPUs and CPUs."""

from typing import TYPE_CHECKING

from moeferry._errors import Aborted, Error, InvalidArgument, Mismatch, PeerLost, PeerTimeout, SystemFailure
from moeferry._exchange import Exchange, Pending
from moeferry._group import Group
from moeferry._handle import Dispatched, Handle, RoutingShape
from moeferry._lifecycle import Stats, abort_all
from moeferry._native import built_with_cuda, cuda_device_count, version
from moeferry._nccl import finalize_communicators
from moeferry._network import Network, Transfer
from moeferry._options import arena_bytes_for
from moeferry._topology import Topology

if TYPE_CHECKING:
    from moeferry._torch.module import ExpertParallel as ExpertParallel

__version__ = version()

# ExpertParallel is left out, so that a star import works without PyTorch.
__all__ = [
    "Aborted",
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
    "Stats",
    "SystemFailure",
    "Topology",
    "Transfer",
    "abort_all",
    "arena_bytes_for",
    "built_with_cuda",
    "cuda_device_count",
    "finalize_communicators",
]


def __getattr__(name: str) -> object:
    if name == "ExpertParallel":
        from moeferry._torch.module import ExpertParallel

        return ExpertParallel
    raise AttributeError(f"module 'moeferry' has no attribute {name!r}")
