"""Every rank's batch, known to every rank, and what the contract says must become of it."""

import gc

import torch
import torch.distributed as dist
from ranks import nodes_of_ranks


def same_bits(got, expected):
    assert got.dtype == expected.dtype and got.shape == expected.shape, (got.shape, expected.shape)
    assert torch.equal(got.cpu().flatten().view(torch.uint8), expected.cpu().flatten().view(torch.uint8))


def round_up(value, multiple):
    return -(-value // multiple) * multiple


def replayable(step, device):
    """On a GPU, `step` captured in a graph. The result runs it and returns its outputs."""
    if device == "cpu":
        return step
    step()
    # A buffer of an earlier test must not be freed during the capture.
    gc.collect()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = step()
    # The graph reads tensors that `step` may be the last to hold.
    return lambda held=step: (graph.replay(), outputs)[1]


class Batch:
    """Arrays named `all_*` hold the tokens of all ranks on the CPU, by rank and then by token."""

    def __init__(self, device, tokens=None, hidden=200, experts=12, top_k=4, seed=0, empty_slots=0.2):
        self.device, self.hidden, self.experts, self.top_k = device, hidden, experts, top_k
        self.rank, self.ranks = dist.get_rank(), dist.get_world_size()
        self.tokens = tokens = tokens or (9, 0, 12, 7)[: self.ranks]
        self.placement = torch.arange(experts).tensor_split(self.ranks)
        self.local = self.placement[self.rank].tolist()
        self.random = torch.Generator().manual_seed(seed)
        total = sum(tokens)
        self.all_x = self.normal(total, hidden)
        self.all_weights, ids = torch.rand(total, experts, generator=self.random).topk(top_k)
        self.all_ids = ids.masked_fill(torch.rand(ids.shape, generator=self.random) < empty_slots, -1)
        #: What the expert of each slot answers.
        self.all_y = self.normal(total, top_k, hidden)
        self.all_ranks = torch.arange(self.ranks).repeat_interleave(torch.tensor(tokens))
        self.all_tokens = torch.cat([torch.arange(count) for count in tokens])
        owner_of = [rank for rank, ids in enumerate(self.placement) for _ in ids]
        self.all_owners = torch.tensor([*owner_of, -1])[self.all_ids]

        self.x, self.ids, self.weights = map(self.mine, (self.all_x, self.all_ids, self.all_weights))
        self.here = self.all_owners == self.rank
        #: The tokens that this rank receives.
        self.arriving = self.here.any(1).nonzero()[:, 0]
        #: For each local expert, its tokens and their slots.
        self.pairs = [(self.all_ids == expert).nonzero(as_tuple=True) for expert in self.local]
        self.counts = [len(tokens) for tokens, _ in self.pairs]

    def normal(self, *shape):
        return torch.randn(shape, generator=self.random).bfloat16()

    def mine(self, everyones):
        return everyones[self.all_ranks == self.rank].to(self.device)

    def fp8(self, scale_dtype=torch.float32):
        """Random bytes for all tokens, as quantised rows and scales."""
        total = len(self.all_x)
        data = torch.randint(0, 120, (total, self.hidden), generator=self.random, dtype=torch.uint8)
        scales = torch.randint(1, 1 << 30, (total, 3), generator=self.random, dtype=torch.int32)
        return data.view(torch.float8_e4m3fn), scales.view(scale_dtype)

    def local_ids(self):
        return (self.all_ids - (self.local[0] if self.local else 0)).where(self.here, -1)[self.arriving]

    def local_weights(self):
        return self.all_weights.where(self.here, 0)[self.arriving]

    def rank_ends(self):
        return self.all_ranks[self.arriving].bincount(minlength=self.ranks).cumsum(0).tolist()

    def starts(self, alignment=1):
        return [sum(round_up(n, alignment) for n in self.counts[:e]) for e in range(len(self.local) + 1)]

    def check_rank_rows(self, got, everyones):
        same_bits(got[: len(self.arriving)], everyones[self.arriving])

    def check_expert_rows(self, got, everyones, alignment=1):
        for start, (tokens, _) in zip(self.starts(alignment), self.pairs, strict=False):
            same_bits(got[start : start + len(tokens)], everyones[tokens])

    def expert_answers(self, rows, starts):
        """`all_y` in an expanded layout, with NaN wherever combine must not read."""
        y = torch.full((rows, self.hidden), torch.nan, dtype=torch.bfloat16)
        for start, pair in zip(starts, self.pairs, strict=False):
            y[start : start + len(pair[0])] = self.all_y[pair]
        return y.to(self.device)

    def rank_answers(self, rows):
        y = torch.full((rows, self.hidden), torch.nan, dtype=torch.bfloat16)
        for row, token in enumerate(self.arriving):
            y[row] = self._add(self.all_y[token][self.here[token]])
        return y.to(self.device)

    def combined(self, biases=(), per_rank=True, per_node=True, weights=None):
        """The contract's arithmetic for this rank's tokens. `biases` and `weights` are for all tokens."""
        nodes = nodes_of_ranks()
        out = torch.empty_like(self.all_x)
        answers = self.all_y if weights is None else self.all_y * weights[:, :, None]
        for token, owners in enumerate(self.all_owners.tolist()):
            terms = [(owner, y) for owner, y in zip(owners, answers[token], strict=True) if owner >= 0]
            if per_rank:
                terms = self._add_by_key(terms)
            if per_rank and per_node and len(set(nodes)) > 1:
                terms = self._add_by_key([(nodes[owner], y) for owner, y in terms])
            out[token] = self._add([*(bias[token] for bias in biases), *(y for _, y in terms)])
        return self.mine(out)

    def _add_by_key(self, terms):
        """A rounded sum for each key, in the order of their last terms."""
        groups = {}
        for key, y in terms:
            groups[key] = [*groups.pop(key, ()), y]
        return [(key, self._add(group)) for key, group in groups.items()]

    def _add(self, terms):
        return sum((term.float() for term in terms), torch.zeros(self.hidden)).bfloat16()

    def check_gradients(self, layer):
        """`layer(x, weights)` and its gradients must be those of experts that multiply by id + 1."""
        upstream = self.mine(self.normal(*self.all_x.shape))

        def plain(x, weights):
            return (x.float() * (weights * (self.ids + 1)).sum(1, keepdim=True)).bfloat16()

        results = []
        for function in (layer, plain):
            inputs = self.x.clone().requires_grad_(), self.weights.clone().requires_grad_()
            out = function(*inputs)
            results.append((out.detach(), *torch.autograd.grad(out, inputs, upstream)))
        for got, expected in zip(*results, strict=True):
            assert got.shape == expected.shape
            assert (got.float() - expected.float()).norm() <= 6e-3 * expected.float().norm()

    def training_layer(self, dispatch, combine, repeat):
        """The layer of `check_gradients`, with each call as the other's backward, as frameworks build it."""
        handles = []

        class Dispatch(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x, weights):
                *received, handle = dispatch(x, weights)
                handles.append(handle)
                return tuple(received)

            @staticmethod
            def backward(ctx, rows, _, weights):
                return tuple(combine(rows.contiguous(), handle=handles[0], topk_weights=weights))

        class Combine(torch.autograd.Function):
            @staticmethod
            def forward(ctx, y):
                return combine(y, handle=handles[0])[0]

            @staticmethod
            def backward(ctx, out):
                return repeat(out, handles[0])

        def layer(x, weights):
            rows, local_ids, weights = Dispatch.apply(x, weights)
            gains = (weights * (local_ids + self.local[0] + 1)).where(local_ids >= 0, 0)
            return Combine.apply((rows.float() * gains.sum(1, keepdim=True)).bfloat16())

        return layer
