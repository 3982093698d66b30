"""Whether a backward may overwrite a gradient, which autograd can have handed to other nodes or hooks too.

How many references autograd itself keeps depends on the releases of PyTorch and Python. So they are counted
once, in a backward that nothing else can see.
"""

import functools
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.utils._python_dispatch import _disable_current_modes


def is_unshared(grads: Sequence[Tensor | None], which: int) -> bool:
    """``grads`` are the ``*args`` of a ``once_differentiable`` backward, which has not named this one yet."""
    if torch.compiler.is_compiling() or not _is_plain(grads[which]):
        return False
    holders = _holders(grads[which])
    return holders == _usual_holders()[: len(holders)]


def _is_plain(tensor: Tensor | None) -> bool:
    if type(tensor) is not Tensor or tensor.layout != torch.strided or not tensor.is_contiguous():
        return False
    # Memory that cannot be resized is on loan, for example from NumPy.
    return tensor.untyped_storage().resizable()


def _holders(tensor: Tensor | None) -> list[int]:
    """The references in Python and in C++: to the tensor's memory, to the tensor, and to any base."""
    assert tensor is not None
    storage, tensors = tensor.untyped_storage(), [tensor] if tensor._base is None else [tensor, tensor._base]
    counts = [sys.getrefcount(storage), torch._C._storage_Use_Count(storage._cdata) - len(tensors)]
    for each in tensors:
        counts += sys.getrefcount(each), each._use_count()  # type: ignore[attr-defined]
    return counts


class _CountHolders(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, counts: list[int]) -> Tensor:
        ctx.counts = counts
        return x.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> Any:
        ctx.counts.extend(_holders(grads[0]))
        return None, None


@functools.cache
def _usual_holders() -> list[int]:
    """Those of a view of a new tensor."""
    counts: list[int] = []
    with _disable_current_modes(), torch._C.DisableTorchFunction(), torch.enable_grad():
        leaf = torch.zeros(2, dtype=torch.float32, device="cpu", requires_grad=True)
        _CountHolders.apply(leaf, counts).view(1, 2).neg().sum().backward()  # type: ignore[no-untyped-call]
    return counts
