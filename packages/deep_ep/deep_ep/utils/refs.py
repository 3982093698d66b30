"""Dispatch and combine in plain PyTorch, for test scripts to compare with."""

import torch
import torch.distributed as dist

from .envs import get_global_seed

_Rows = torch.Tensor | tuple[torch.Tensor, torch.Tensor]


def dispatch(
    x: _Rows,
    topk_idx: torch.Tensor,
    topk_weights: torch.Tensor | None,
    num_max_tokens_per_rank: int,
    num_experts: int,
) -> tuple[_Rows, torch.Tensor, torch.Tensor | None, torch.Tensor, torch.Tensor]:
    """Returns rows, local expert ids, weights and global token ids in that id's order, and counts by rank."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    local = num_experts // ranks
    wanted = (topk_idx // local == torch.arange(ranks, device=topk_idx.device)[:, None, None]).any(2)
    tokens = wanted.nonzero()[:, 1]
    sent = wanted.sum(1, dtype=torch.int32)
    received = torch.empty_like(sent)
    dist.all_to_all_single(received, sent)
    send_counts, receive_counts = sent.tolist(), received.tolist()

    def deliver(per_token: torch.Tensor) -> torch.Tensor:
        out = per_token.new_empty(sum(receive_counts), per_token.shape[1])
        # As bytes, since Gloo knows no FP8.
        rows = per_token[tokens].contiguous().view(torch.uint8)
        dist.all_to_all_single(out.view(torch.uint8), rows, receive_counts, send_counts)
        return out

    ids = torch.arange(len(topk_idx), dtype=torch.int32, device=topk_idx.device)
    experts = deliver(topk_idx)
    return (
        (deliver(x[0]), deliver(x[1])) if isinstance(x, tuple) else deliver(x),
        torch.where(experts // local == rank, experts % local, -1),
        None if topk_weights is None else deliver(topk_weights),
        deliver(ids[:, None] + rank * num_max_tokens_per_rank)[:, 0],
        received,
    )


def generate_pre_combine_data(
    src_token_global_idx: torch.Tensor, num_max_tokens_per_rank: int, num_topk: int, hidden: int
) -> torch.Tensor:
    """BF16 [tokens, top-k, hidden] in [-1, 1), the same on every rank for one token id and slot."""
    del num_max_tokens_per_rank
    device = src_token_global_idx.device
    slots = src_token_global_idx.long()[:, None] * num_topk + torch.arange(num_topk, device=device)
    # Integer arithmetic gives the same bits on any device.
    prime = 65521
    starts = ((slots + get_global_seed()) * 40503 % prime).int()
    steps = starts[:, :, None] + torch.arange(hidden, dtype=torch.int32, device=device) % 8191 * 7919
    noise = steps % 32749 * (steps % 251 + 1) % prime
    return (noise.float() / 32768 - 1).to(torch.bfloat16)


def ordered_accumulate(data: torch.Tensor, initial_value: torch.Tensor | None = None) -> torch.Tensor:
    """Adds along dimension 1, one term at a time in FP32, and rounds once."""
    total = data.new_zeros(data.shape[0], data.shape[2], dtype=torch.float32)
    for term in ([] if initial_value is None else [initial_value]) + list(data.unbind(1)):
        total += term
    return total.to(data.dtype)


def _sum_into_last_slot(y: torch.Tensor, owners: torch.Tensor) -> torch.Tensor:
    """Leaves each owner's rounded sum in the highest slot that points to it, and zeros in its others."""
    out = torch.empty_like(y)
    for slot in range(y.shape[1]):
        same = owners == owners[:, slot, None]
        is_last = ~same[:, slot + 1 :].any(1, keepdim=True)
        out[:, slot] = ordered_accumulate(y.where(same[:, :, None], 0)).where(is_last, 0)
    return out


def combine(
    y: torch.Tensor,
    topk_idx: torch.Tensor,
    num_scaleout_ranks: int,
    num_scaleup_ranks: int,
    num_experts: int,
    bias: _Rows | None,
    reduce_in_local: bool,
    reduce_in_scaleup: bool,
) -> torch.Tensor:
    """Sums [tokens, top-k, hidden], rounding per rank and per node if asked, and once at the end."""
    owners = topk_idx // (num_experts // (num_scaleout_ranks * num_scaleup_ranks))
    if reduce_in_local:
        y = _sum_into_last_slot(y, owners)
    if reduce_in_scaleup:
        y = _sum_into_last_slot(y, owners // num_scaleup_ranks)
    biases = () if bias is None else bias if isinstance(bias, tuple) else (bias,)
    return ordered_accumulate(torch.cat([*(term[:, None] for term in biases), y], dim=1))
