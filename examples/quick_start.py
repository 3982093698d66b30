"""One MoE layer over two ranks, which are threads here. Needs only NumPy.

python examples/quick_start.py
"""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

import moeferry

EXPERTS, HIDDEN, TOP_K, TOKENS = 8, 64, 2, 16
EXPERT_WEIGHTS = np.random.default_rng(0).standard_normal((EXPERTS, HIDDEN, HIDDEN), np.float32)


def run_rank(group: moeferry.Group) -> str:
    random = np.random.default_rng(1 + group.rank)
    x = random.standard_normal((TOKENS, HIDDEN), np.float32)
    topk_idx = random.random((TOKENS, EXPERTS)).argsort()[:, :TOP_K]
    topk_weights = random.random((TOKENS, TOP_K), np.float32)

    with moeferry.Exchange(
        group, num_experts=EXPERTS, hidden=HIDDEN, top_k=TOP_K, max_tokens=TOKENS, dtype=np.float32
    ) as ep:
        got = ep.dispatch(x, topk_idx, topk_weights)
        y = np.empty_like(got.x)
        for expert, first, count in zip(ep.local_experts, got.offsets, got.counts, strict=True):
            y[first : first + count] = got.x[first : first + count] @ EXPERT_WEIGHTS[expert]
        out = ep.combine(y, got)

    unsharded = np.einsum("tk,th,tkho->to", topk_weights, x, EXPERT_WEIGHTS[topk_idx])
    np.testing.assert_allclose(out, unsharded, atol=1e-4)
    return f"rank {ep.rank}: experts {ep.local_experts} got {got.host_counts} rows; the output matches"


if __name__ == "__main__":
    with ThreadPoolExecutor(2) as threads:
        print(*threads.map(run_rank, moeferry.Group.threads(2)), sep="\n")
