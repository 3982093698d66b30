"""Router scores for test scripts."""

import torch


def get_unbalanced_scores(
    num_tokens: int, num_experts: int, num_ranks: int, num_topk: int, ratio: float, precise: bool
) -> torch.Tensor:
    """FP32 [tokens, experts] scores, whose top-k picks rank 0's experts `ratio` times as often as another's.

    With `precise` the share is dealt out exactly; without it, it holds on average.
    """
    local = num_experts // num_ranks
    share = ratio / (ratio + num_ranks - 1)
    if precise:
        dealt = (torch.arange(num_tokens + 1, dtype=torch.float64) * (num_topk * share)).round()
        on_first = dealt.diff().long()
    else:
        on_first = (torch.rand(num_tokens, num_topk, dtype=torch.float32) < share).sum(1)
    on_first = on_first.clamp(num_topk - (num_experts - local), local)

    scores = torch.rand(num_tokens, num_experts, dtype=torch.float32)
    for part, picks in ((scores[:, :local], on_first), (scores[:, local:], num_topk - on_first)):
        place = part.argsort(1).argsort(1)
        part.add_(place < picks[:, None])
    return scores
