"""Seeded inputs of all ranks, and what plain indexing says that each rank must get."""

import torch
import torch.distributed as dist

import moeferry

EXPERTS, HIDDEN, TOP_K, MAX_TOKENS = 8, 200, 3, 16


def open_exchange(device, **options):
    sizes = {"num_experts": EXPERTS, "hidden": HIDDEN, "top_k": TOP_K, "max_tokens": MAX_TOKENS}
    defaults = {**sizes, "dtype": torch.float32, "timeout": 20, "num_sms": 4 if device == "cuda" else 1}
    return moeferry.Exchange(dist.group.WORLD, device=device, **{**defaults, **options})


def same(actual, expected):
    """Equal in shape, dtype and every value."""
    assert actual.dtype == expected.dtype, (actual.dtype, expected.dtype)
    torch.testing.assert_close(
        actual.detach().cpu().double(), expected.detach().cpu().double(), rtol=0, atol=0
    )


class Batch:
    """Values are small integers and weights powers of two, so sums are exact in any order, even in BF16."""

    def __init__(
        self,
        ep,
        seed=0,
        tokens=None,
        hidden=HIDDEN,
        top_k=TOP_K,
        experts=EXPERTS,
        dtype=torch.float32,
        only=None,
    ):
        tokens = tokens or (13, 0, 6, 9)[: ep.size]
        random = torch.Generator().manual_seed(seed)
        total = sum(tokens)
        self.all_x = torch.randint(-4, 5, (total, hidden), generator=random).to(dtype)
        self.all_ids = torch.randint(-1, experts if only is None else only, (total, top_k), generator=random)
        self.all_weights = 2.0 ** torch.randint(-1, 1, (total, top_k), generator=random)
        self.sources = torch.tensor(
            [(r, t) for r in range(ep.size) for t in range(tokens[r])], dtype=torch.int32
        ).view(-1, 2)
        self.local_experts = ep.experts_of(ep.rank, experts)
        self.mine = slice(sum(tokens[: ep.rank]), sum(tokens[: ep.rank + 1]))
        self.x, self.ids, self.weights = (
            each[self.mine].to(ep.device, copy=True) for each in (self.all_x, self.all_ids, self.all_weights)
        )
        self.arguments = (self.x, self.ids, self.weights)

    def tokens_of(self, expert):
        """The tokens of all ranks that name an expert, in row order. Each gets one row."""
        return torch.where((self.all_ids == expert).any(1))[0]

    def local_ids(self):
        ids = torch.full_like(self.all_ids, -1)
        for local, expert in enumerate(self.local_experts):
            ids[self.all_ids == expert] = local
        return ids

    def received(self):
        """The tokens of all ranks that come to this one."""
        return torch.where((self.local_ids() >= 0).any(1))[0]

    def expert_rows(self, values):
        """``values`` of all ranks' tokens, in the expert layout without padding."""
        return torch.cat([values[:0], *(values[self.tokens_of(expert)] for expert in self.local_experts)])

    def combined(self, factor=lambda ids: 1, weights=None):
        """The result if each expert multiplies its rows by ``factor``."""
        ids = self.all_ids[self.mine]
        weights = self.all_weights[self.mine] if weights is None else weights
        x = self.all_x[self.mine]
        return (x * (weights * factor(ids) * (ids >= 0)).sum(1, keepdim=True)).to(x.dtype)


def sign_of(expert):
    return 1 - 2 * (expert % 2)


def run_sign_experts(got, local_experts):
    """Odd experts negate their rows. Every row that holds no token becomes NaN."""
    rows = got.x.flatten(0, -2)
    result = torch.full_like(rows, float("nan"))
    for expert, first, count in zip(local_experts, got.offsets.tolist(), got.counts.tolist(), strict=True):
        result[first : first + count] = rows[first : first + count] * sign_of(expert)
    return result.view(got.x.shape)
