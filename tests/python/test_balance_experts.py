"""Balancing with experts as people write them, against the same layer without it."""

import copy
import functools

import pytest
import torch
from batches import same
from ranks import on, on_devices, on_one_node, on_ranks
from skewed import FREE, HIDDEN, Skewed, close, copies_made, exchange, watching_guests
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import moeferry
from moeferry._torch import ownership


def compare(ep, experts, seeds=(1, 3), **options):
    """All micro-batches are in flight at once, and their gradients accumulate."""
    results = []
    for balance in (False, FREE):
        layer = moeferry.ExpertParallel(ep, copy.deepcopy(experts), balance=balance, **options).to(ep.device)
        batches = [Skewed(ep, seed) for seed in seeds]
        arguments = [batch.arguments() for batch in batches]
        outs = [layer(*each) for each in arguments]
        for batch, out in zip(batches, outs, strict=True):
            out.backward(batch.probes[batch.mine].to(ep.device))
        leaves = [*(each for x, _, weights in arguments for each in (x, weights)), *layer.parameters()]
        results.append([*outs, *(each.grad for each in leaves)])
    close(results[1], results[0])
    assert copies_made(layer) > 0
    return results[1]


class Loop(nn.Module):
    """Loops over the number of experts that it was made with, and skips those that have no rows."""

    def __init__(self, ep):
        super().__init__()
        torch.manual_seed(ep.rank)
        self.num_experts = len(ep.local_experts)
        self.weight = nn.Parameter(torch.randn(self.num_experts, HIDDEN, HIDDEN) / 4)
        self.unused = nn.Parameter(torch.ones(self.num_experts, 3))

    def forward(self, got):
        out = torch.zeros_like(got.x)
        for expert in range(self.num_experts):
            if count := got.host_counts[expert]:
                rows = slice(first := int(got.offsets[expert]), first + count)
                out[rows] = torch.tanh(got.x[rows] @ self.weight[expert])
        return out


@pytest.mark.parametrize("experts", [3, 9])
@on_one_node
def test_a_stack_that_skips_experts_without_rows_and_remembers_their_number(device, experts):
    with exchange(device, experts) as ep:
        compare(ep, Loop(ep), seeds=(1, 2))


@on_one_node
def test_the_gradient_of_the_tokens_alone_through_a_stack_that_skips(device):
    with exchange(device) as ep:
        grads = []
        for balance in (False, FREE):
            x, ids, weights = Skewed(ep, seed=3).arguments()
            layer = moeferry.ExpertParallel(ep, Loop(ep), balance=balance).to(device)
            grads.append(torch.autograd.grad(layer(x, ids, weights).sum(), x))
        close(*grads)


class Slabs(nn.Module):
    def __init__(self, ep, reentrant=None):
        super().__init__()
        torch.manual_seed(ep.rank)
        self.weight = nn.Parameter((torch.randn(len(ep.local_experts), HIDDEN, HIDDEN) / 4).mT)
        self.register_buffer("calls", torch.zeros(len(ep.local_experts)))
        self.reentrant = reentrant

    def inner(self, x):
        # A kernel of one's own may count on the order of a weight in memory.
        assert self.weight.mT.is_contiguous()
        return torch.tanh(x @ self.weight)

    def forward(self, got):
        self.calls += 1
        if self.reentrant is None:
            return self.inner(got.x)
        return checkpoint(self.inner, got.x, use_reentrant=self.reentrant)


@pytest.mark.parametrize("reentrant", [None, False, True])
@on_one_node
def test_a_stack_that_is_transposed_changes_a_buffer_and_recomputes_a_part_of_itself(device, reentrant):
    with exchange(device, experts=6) as ep:
        compare(ep, Slabs(ep, reentrant), layout="slab")


class ByRank(Slabs):
    def forward(self, got):
        is_mine = got.topk_idx[..., None] == torch.arange(len(self.weight), device=got.x.device)
        return (self.inner(got.x) * (got.topk_weights[..., None] * is_mine).sum(1).T[..., None]).sum(0)


@on("cpu:aaaa")
def test_a_capacity_that_holds_the_unbalanced_tokens_holds_the_copies_too(device):
    with exchange(device, experts=8) as ep:
        # Ranks 0 to 2 get 24 tokens with two rows each. Rank 3 takes over 12 rows from each.
        ids = torch.tensor([0, 1]).expand(24, 2) + 2 * ep.rank
        arguments = [each[: 24 * (ep.rank < 3)] for each in (torch.ones(24, HIDDEN), ids, torch.ones(24, 2))]
        layers = [
            moeferry.ExpertParallel(ep, ByRank(ep), balance=balance, layout="rank", capacity=24)
            for balance in (False, moeferry.Balance(3, 0))
        ]
        close(*(layer(*arguments) for layer in layers))
        assert layers[1].stats().rows == 36


class Mlp(nn.Module):
    def __init__(self, number, reentrant=None, width=8, activation=functional.silu, gain=1.0):
        super().__init__()
        torch.manual_seed(number)
        self.up, self.down = (
            nn.Linear(HIDDEN, width),
            nn.utils.parametrizations.weight_norm(nn.Linear(width, HIDDEN)),
        )
        self.unused = nn.Parameter(torch.ones(2))
        self.register_buffer("shift", torch.tensor(number / 8))
        self.reentrant, self.activation, self.gain, self.rows = reentrant, activation, gain, 0

    def inner(self, x):
        return self.down(self.activation(self.up(x) + self.shift)) * self.gain

    def forward(self, x):
        self.rows += len(x)
        return (
            self.inner(x)
            if self.reentrant is None
            else checkpoint(self.inner, x, use_reentrant=self.reentrant)
        )


@pytest.mark.parametrize("reentrant", [None, False, True])
@on_devices
def test_a_list_gives_the_unbalanced_result_and_the_same_bits_again(device, reentrant):
    with exchange(device) as ep:
        experts = [Mlp(number, reentrant) for number in ep.local_experts]
        first, second = (compare(ep, experts, seeds=(1, 3, 6)) for _ in range(2))
        torch.testing.assert_close(first, second, rtol=0, atol=0)


@on_one_node
def test_a_list_of_which_some_experts_train_or_none_has_weights(device):
    with exchange(device) as ep:
        compare(ep, [Mlp(number).requires_grad_(number == 3) for number in ep.local_experts])
        compare(ep, [nn.Tanh() for _ in ep.local_experts])


@on_one_node
def test_the_gradient_of_one_parameter_of_a_list_on_each_rank(device):
    with exchange(device) as ep:
        grads = []
        for balance in (False, FREE):
            layer = moeferry.ExpertParallel(ep, [Mlp(number) for number in ep.local_experts], balance=balance)
            out = layer.to(device)(*Skewed(ep, seed=4).arguments())
            grads.append(torch.autograd.grad(out.sum(), layer.experts[1].up.weight))
        close(*grads)


@on_one_node
def test_a_list_keeps_no_guests_and_follows_a_loaded_checkpoint(device):
    with exchange(device) as ep:
        layers = [
            moeferry.ExpertParallel(
                ep, [Mlp(number + seed) for number in ep.local_experts], balance=balance
            ).to(device)
            for seed, balance in ((0, False), (8, FREE))
        ]
        with watching_guests() as fetched:
            out = layers[1](*Skewed(ep).arguments())
            assert out.requires_grad and [each() for each in fetched] == [None] * 7

        layers[1].load_state_dict(layers[0].state_dict())
        with torch.inference_mode():
            close(*(layer.eval()(*(each.detach() for each in Skewed(ep).arguments())) for layer in layers))


def times(factor):
    return lambda x: x * factor


@on_ranks
def test_experts_that_differ_in_more_than_their_tensors_are_refused_on_the_first_step():
    with exchange("cpu", experts=6) as ep:
        x, ids, weights = Skewed(ep).arguments()

        def step(make, odd, balance=True):
            experts = [make(number, odd=number in odd) for number in ep.local_experts]
            return moeferry.ExpertParallel(ep, experts, balance=balance)(x[:1], ids[:1], weights[:1])

        for name, usual, other in [
            ("width", 8, 4),
            ("gain", 1.0, 2.0),
            ("gain", torch.tensor(1.0), torch.tensor(2.0)),
            ("activation", functional.silu, functional.relu),
            ("activation", nn.SiLU(), nn.ReLU()),
            ("activation", nn.ELU(1.0), nn.ELU(2.0)),
            ("activation", times(1), times(2)),
            ("activation", lambda x: x.sin(), lambda x: x.cos()),
            (
                "activation",
                functools.partial(functional.elu, alpha=1),
                functools.partial(functional.elu, alpha=2),
            ),
        ]:

            def make(number, odd, name=name, usual=usual, other=other):
                return Mlp(number, **{name: other if odd else usual})

            with pytest.raises(
                moeferry.InvalidArgument, match="in expert_2 and .* in expert_3" if ep.rank == 1 else "rank 1"
            ):
                step(make, odd=[3])
            with pytest.raises(moeferry.Mismatch, match=r"ranks 0 and 1 differ .* its experts"):
                step(make, odd=[2, 3])
            same(step(make, odd=[]), step(make, odd=[], balance=False))

        # What changes later is seen when a copy is made.
        layer = moeferry.ExpertParallel(ep, [Mlp(number) for number in ep.local_experts], balance=FREE)
        layer(x, ids, weights)
        with pytest.raises(moeferry.Mismatch, match=r"ranks \[1\] disagree"):
            layer.train(ep.rank != 1)(x, ids, weights)
        with pytest.raises(moeferry.InvalidArgument, match="other batches"):
            step(lambda number, odd: nn.BatchNorm1d(HIDDEN), odd=[])

        stack = Slabs(ep)
        stack.gains = torch.ones(2)
        with pytest.raises(moeferry.InvalidArgument, match=r"not copy gains.*make it a buffer"):
            moeferry.ExpertParallel(ep, stack, balance=True)

    with exchange("cpu", experts=2) as ep, pytest.raises(moeferry.InvalidArgument, match="have no expert"):
        moeferry.ExpertParallel(ep, [Mlp(number) for number in ep.local_experts], balance=True)


class Watched(nn.Module):
    """Notes where autograd puts the gradients of its weights, and may share or keep them."""

    def __init__(self, ep, keep=None, shared=False):
        super().__init__()
        torch.manual_seed(ep.rank)
        self.weight = nn.Parameter(torch.randn(len(ep.local_experts), HIDDEN, HIDDEN) / 4)
        self.twin = nn.Parameter(self.weight.detach() / 3) if shared else None
        self.keep, self.seen = keep or Tensor.data_ptr, []

    def forward(self, got):
        # The backward of a sum hands one tensor to both terms.
        weight = self.weight if self.twin is None else self.weight + self.twin
        weight.register_hook(lambda grad: self.seen.append((self.keep(grad), grad.clone())))
        return torch.tanh(got.x @ weight)


def base_of(grad):
    return grad if grad._base is None else grad._base


def train_watched(ep, **options):
    layer = moeferry.ExpertParallel(ep, Watched(ep, **options), balance=FREE, layout="slab").to(ep.device)
    layer(*Skewed(ep, seed=3).arguments()).sum().backward()
    assert copies_made(layer) > 0
    return layer.experts


@on_one_node
def test_the_gradient_of_a_stack_is_not_copied(device):
    with exchange(device, experts=6) as ep:
        experts = train_watched(ep)
        assert experts.weight.grad.data_ptr() in [address for address, _ in experts.seen]


@on_one_node
def test_a_gradient_that_others_hold_is_not_overwritten(device):
    with exchange(device, experts=6) as ep:
        compare(ep, Watched(ep, shared=True), layout="slab")
        for keep in (lambda grad: grad, Tensor.detach, lambda grad: grad[:], base_of, Tensor.untyped_storage):
            for kept, original in train_watched(ep, keep=keep).seen:
                same(original.new_empty(0).set_(kept).view(original.shape), original)


class KeepsEveryResult(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.products = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.products.append((result, result.clone() if function is torch.ops.aten.bmm.default else None))
        return result


@on_one_node
def test_a_tool_that_keeps_every_gradient_sees_none_change(device):
    with exchange(device, experts=6) as ep:
        layer = moeferry.ExpertParallel(ep, Watched(ep), balance=FREE, layout="slab").to(device)
        loss = layer(*Skewed(ep, seed=3).arguments()).sum()
        ownership._usual_holders.cache_clear()
        with KeepsEveryResult() as mode:
            loss.backward()
        kept = [pair for pair in mode.products if pair[1] is not None]
        assert kept and all(torch.equal(*pair) for pair in kept)
