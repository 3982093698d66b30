"""Arithmetic for test scripts."""

from collections.abc import Sequence

import torch

_SCALE_GROUP = 128
_E4M3_MAX = 448.0

_Tensors = torch.Tensor | Sequence["_Tensors"] | None


def ceil_div(x: int, y: int) -> int:
    return -(-x // y)


def align(x: int, y: int) -> int:
    return x + -x % y


def safe_div(a: float, b: float) -> float:
    """`a / b`, except that 0 / 0 is 0."""
    return a / b if a else 0


def count_bytes(*tensors: _Tensors) -> int:
    """The size of all tensors, however nested."""
    given = (item for item in tensors if item is not None)
    return sum(item.nbytes if isinstance(item, torch.Tensor) else count_bytes(*item) for item in given)


def hash_tensor(t: torch.Tensor) -> int:
    return int(t.view(torch.int32).sum())


def calc_diff(x: torch.Tensor, y: torch.Tensor) -> float:
    """0 for equal tensors, growing with the squared error. Both are shifted by 1 so that zeros compare."""
    u, v = x.double() + 1, y.double() + 1
    return float((u - v).square().sum() / (u.square() + v.square()).sum())


def per_token_cast_to_fp8(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """E4M3 rows, and an FP32 scale for each 128 channels. The last group may be shorter."""
    hidden = x.shape[1]
    magnitudes = torch.nn.functional.pad(x.float().abs(), (0, -hidden % _SCALE_GROUP))
    largest = torch.unflatten(magnitudes, 1, (-1, _SCALE_GROUP)).amax(2).clamp_min(1e-4)
    # `number / tensor` multiplies by a reciprocal, which rounds twice.
    gain = torch.full_like(largest, _E4M3_MAX) / largest
    data = (x.float() * _per_channel(gain, hidden)).clamp(-_E4M3_MAX, _E4M3_MAX)
    return data.to(torch.float8_e4m3fn), largest * (1 / _E4M3_MAX)


def per_token_cast_back(x_fp8: torch.Tensor, x_scales: torch.Tensor) -> torch.Tensor:
    """BF16 rows from FP8 ones. Int32 scales hold four UE8M0 exponents each."""
    rows, hidden = x_fp8.shape
    if x_fp8.numel() == 0:
        return x_fp8.to(torch.bfloat16)
    if x_scales.dtype == torch.int32:
        exponents = x_scales.flatten().view(torch.uint8)
        x_scales = (exponents.int() << 23).view(torch.float32)
    return (x_fp8.float() * _per_channel(x_scales.reshape(rows, -1), hidden)).to(torch.bfloat16)


def _per_channel(per_group: torch.Tensor, hidden: int) -> torch.Tensor:
    return per_group.repeat_interleave(_SCALE_GROUP, dim=1)[:, :hidden]


def inplace_unique(x: torch.Tensor, num_slots: int) -> None:
    """Leaves each row's distinct values from [0, num_slots) in descending order, followed by -1."""
    ordered = x.sort(dim=1, descending=True).values
    dropped = (ordered < 0) | (ordered >= num_slots)
    dropped[:, 1:] |= ordered[:, 1:] == ordered[:, :-1]
    x.copy_(ordered.masked_fill(dropped, -1).sort(dim=1, descending=True).values)


def create_grouped_scores(scores: torch.Tensor, group_idx: torch.Tensor, num_groups: int) -> torch.Tensor:
    """`scores` with zeros outside the groups of experts that each token chose."""
    experts = scores.shape[1]
    group_of_expert = torch.arange(experts, device=scores.device) // (experts // num_groups)
    return scores * (group_of_expert == group_idx[:, :, None]).any(1)
