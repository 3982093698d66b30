"""Whether a backward may overwrite a gradient, which autograd can have handed to other nodes or hooks too.

How many references autograd itself keeps depends on the releases of PyTorch and Python. So a gradient is
compared with a *yardstick*: one that has come to the same backward, and is known to have no other holder.
"""

import sys
from collections.abc import Sequence

import torch
from torch import Tensor


def new_yardstick(like: Tensor) -> Tensor:
    """Empty and float32. It is a view, so that it also shows what holds a view's base."""
    return like.new_empty(0, dtype=torch.float32).view(0)


def is_unshared(grads: Sequence[Tensor | None], which: int, yardstick: int) -> bool:
    """The caller must have no name of its own for ``grads[which]`` or ``grads[yardstick]``."""
    if torch.compiler.is_compiling() or not (_is_plain(grads[which]) and _is_plain(grads[yardstick])):
        return False
    ours, usual = _holders(grads[which]), _holders(grads[yardstick])
    return ours == usual[: len(ours)]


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
    return counts + [count for each in tensors for count in (sys.getrefcount(each), each._use_count())]
