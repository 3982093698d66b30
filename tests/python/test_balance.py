"""``ExpertParallel(balance=...)`` against all experts in one process."""

import itertools

import pytest
import torch
from batches import same
from ranks import on, on_devices, on_one_node, on_ranks
from skewed import (
    FREE,
    Skewed,
    close,
    copies_made,
    exchange,
    layer_of,
    of_all_ranks,
    plain,
    watching_guests,
    whole_stack,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

import moeferry

KEEP = moeferry.Balance(copy_cost=0, keep_copies=True)


@pytest.mark.parametrize("experts", [8, 2])
@pytest.mark.parametrize("options", [{}, {"host_wait": False, "alignment": 4}, {"layout": "slab"}], ids=str)
@on("cpu:aaaa", "cpu:abab", "cuda:aaaa")
def test_any_routing_gives_the_unbalanced_result_and_the_same_bits_again(device, experts, options):
    with exchange(device, experts) as ep:
        whole = whole_stack(experts)
        layer = layer_of(ep, whole, **options)
        for seed in range(4):
            batch, before = Skewed(ep, seed), copies_made(layer)
            for first, second in zip(batch.check(layer, whole), batch.check(layer, whole), strict=True):
                same(first, second)
            assert copies_made(layer) > before
        Skewed(ep, tokens=(0, 0, 0, 1)).check(layer, whole)


@on_one_node
def test_rows_are_level_and_tokens_count_as_without_copies(device):
    stats = []
    for balance in (False, FREE):
        with exchange(device) as ep:
            layer, batch = layer_of(ep, whole_stack(8), balance), Skewed(ep, seed=3)
            checkpoint(layer, *batch.arguments(), use_reentrant=False).sum().backward()
            stats.append((layer.stats(), ep.stats().tokens_per_expert))
    (unbalanced, tokens), (balanced, same_tokens) = stats
    assert tokens == same_tokens == unbalanced.tokens_per_expert == balanced.tokens_per_expert
    assert of_all_ranks((unbalanced.rows, unbalanced.copies)) == [(0, 0), (78, 0), (0, 0)]
    assert of_all_ranks((balanced.rows, balanced.copies)) == [(26, 1), (26, 0), (26, 1)]


@on_one_node
def test_an_expert_that_a_token_names_twice_has_one_row(device):
    with exchange(device) as ep:
        whole, batch = whole_stack(8), Skewed(ep, seed=3)
        batch.ids[:, 1] = batch.ids[:, 0]
        layer = layer_of(ep, whole)
        batch.check(layer, whole)
        assert layer.stats().rows == 26
        tokens = [78 * (expert == 3 and ep.rank == 1) for expert in range(8)]
        assert layer.stats().tokens_per_expert == ep.stats().tokens_per_expert == tokens


@on_one_node
def test_a_step_that_is_not_worth_a_copy_adds_one_call_and_keeps_its_bits(device):
    with exchange(device) as ep:
        results, calls = [], []
        for balance in (False, moeferry.Balance(copy_cost=100)):
            layer, before = layer_of(ep, whole_stack(8), balance), ep.stats().calls
            results.append(Skewed(ep).results(layer, [layer]))
            calls.append(ep.stats().calls - before)
        torch.testing.assert_close(*results, rtol=0, atol=0)
        assert calls[1] == calls[0] + 1


@pytest.mark.parametrize("kind", ["plain", "checkpoint", "keep_calls", "reentrant", "offload", "compiled"])
@on_one_node
def test_layers_and_micro_batches_in_flight_each_get_their_own_guests_back(device, kind):
    with exchange(device) as ep:
        wholes = [whole_stack(8, seed) for seed in range(2)]
        layers = [layer_of(ep, whole) for whole in wholes]

        def model(layers):
            return lambda x, ids, weights: layers[1](x + layers[0](x, ids, weights), (ids + 3) % 8, weights)

        def offloaded(*arguments):
            with torch.autograd.graph.save_on_cpu():
                return model(layers)(*arguments)

        options = {"use_reentrant": kind == "reentrant"} | (
            {"context_fn": moeferry.keep_calls} if kind == "keep_calls" else {}
        )
        run = {
            "plain": model(layers),
            "offload": offloaded,
            "compiled": torch.compile(model(layers), backend="aot_eager") if kind == "compiled" else None,
        }.get(kind, lambda *arguments: checkpoint(model(layers), *arguments, **options))
        batches = [Skewed(ep, seed) for seed in (1, 3)]
        arguments = [batch.arguments() for batch in batches]
        outs = [run(*each) for each in arguments]
        in_one_process = model([lambda *each, whole=whole: plain(whole, *each) for whole in wholes])
        for batch, (x, _, weights), out in zip(batches, arguments, outs, strict=True):
            nn.ModuleList(layers).zero_grad()
            out.backward(batch.probes[batch.mine].to(device))
            grads = [each.grad for each in (x, weights, *nn.ModuleList(layers).parameters())]
            close([out.detach(), *grads], batch.expected(in_one_process, wholes))
        assert all(copies_made(layer) > 0 for layer in layers)


@pytest.mark.parametrize("kind", ["training", "checkpoint", "inference"])
@on_one_node
def test_with_no_host_wait_a_layer_is_one_graph_that_keeps_step_with_eager_ranks(device, kind):
    torch.compiler.reset()
    with exchange(device) as ep:
        whole = whole_stack(8)
        layers = [
            layer_of(ep, whole, FREE if kind == "inference" else KEEP, host_wait=False) for _ in range(2)
        ]

        def model(*arguments):
            if kind == "checkpoint":
                kept = {} if ep.rank == 0 else {"context_fn": moeferry.keep_calls}
                return checkpoint(layers[0], *arguments, use_reentrant=False, **kept)
            return layers[0](*arguments)

        run = torch.compile(model, backend="aot_eager", fullgraph=True) if ep.rank == 0 else model
        for seed in (1, 3):
            batch = Skewed(ep, seed)
            with torch.compiler.set_stance("fail_on_recompile" if seed == 3 else "default"):
                if kind == "inference":
                    with torch.no_grad():
                        close(run(*batch.arguments()), layers[1](*batch.arguments()))
                else:
                    close(batch.check(layers[0], whole, run), batch.check(layers[1], whole))
        assert layers[0].stats() == layers[1].stats() and copies_made(layers[0]) > 0


@on_one_node
def test_backward_moves_only_what_it_needs(device):
    def calls_of_backward(layer, autocast=False):
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            loss = layer(*Skewed(ep).arguments()).sum()
        before = ep.stats().calls
        loss.backward()
        return ep.stats().calls - before

    with exchange(device) as ep:
        whole = whole_stack(8)
        # Each of the two matrices takes a call to fetch again, and two to add up.
        usual = calls_of_backward(layer_of(ep, whole))
        assert calls_of_backward(layer_of(ep, whole, KEEP)) == usual - 2
        assert calls_of_backward(layer_of(ep, whole), autocast=True) == usual - 2
        assert calls_of_backward(layer_of(ep, whole).requires_grad_(False)) == usual - 4


@on_one_node
def test_a_step_of_the_optimizer_before_backward_is_an_error(device):
    with exchange(device) as ep:
        layer = layer_of(ep, whole_stack(8))
        loss = layer(*Skewed(ep).arguments()).sum()
        with torch.no_grad():
            layer.experts.down_proj.mul_(2)
        with pytest.raises(RuntimeError, match="modified"):
            loss.backward()


@on_one_node
def test_no_layer_keeps_its_guests_for_backward_or_after_it(device):
    with exchange(device) as ep:
        layer = layer_of(ep, whole_stack(8))
        with watching_guests() as fetched:
            loss = layer(*Skewed(ep).arguments()).sum()
            assert [each() for each in fetched] == [None] * 2
            loss.backward()
            assert [each() for each in fetched] == [None] * 4


@on_one_node
def test_frozen_experts_inference_and_a_second_backward(device):
    with exchange(device) as ep, torch.enable_grad():
        whole, batch = whole_stack(8), Skewed(ep, seed=4)
        layer = layer_of(ep, whole)
        out, _, _, _, down_proj = batch.check(layer, whole)
        with torch.inference_mode():
            same(layer(*(each.detach() for each in batch.arguments())), out)

        # Only the owner of the hot expert trains, and only one of its matrices.
        layer.requires_grad_(False).experts.down_proj.requires_grad_(4 in ep.local_experts)
        loss = (
            layer(*(each.detach() for each in batch.arguments())) * batch.probes[batch.mine].to(device)
        ).sum()
        loss.backward(retain_graph=True)
        loss.backward()
        assert layer.experts.gate_up_proj.grad is None
        if 4 in ep.local_experts:
            close(layer.experts.down_proj.grad, 2 * down_proj)


@on_one_node
def test_a_penalty_on_the_tokens_gradient(device):
    with exchange(device) as ep:
        grads = []
        for balance in (False, FREE):
            layer, (x, ids, weights) = layer_of(ep, whole_stack(8), balance), Skewed(ep).arguments()
            (slope,) = torch.autograd.grad(layer(x, ids, weights).square().sum(), x, create_graph=True)
            slope.square().sum().backward()
            grads.append([x.grad, *(each.grad for each in layer.parameters())])
        close(*grads)


@pytest.mark.parametrize("options", [{"fp8": "fp8"}, {"quota": 9, "host_wait": False}], ids=str)
@on_one_node
def test_with_the_layers_other_options_under_autocast(device, options):
    with exchange(device) as ep:
        layers = [layer_of(ep, whole_stack(8), balance, **options) for balance in (False, FREE)]
        with torch.autocast(device, torch.bfloat16):
            results = [Skewed(ep).results(layer, [layer]) for layer in layers]
        for unbalanced, balanced in zip(*results, strict=True):
            assert (balanced - unbalanced).norm() <= 0.01 * unbalanced.norm()
        assert copies_made(layers[1]) > 0


class Tables(nn.Module):
    """Experts of awkward sizes, with a buffer. An expert multiplies its rows by sums of its entries."""

    def __init__(self, ids, size):
        super().__init__()
        ids = torch.tensor(ids, dtype=torch.int32)
        self.wide = nn.Parameter((ids[:, None] + torch.arange(size)).remainder(3).float())
        self.gain = nn.Parameter(ids.float() + 1)
        self.register_buffer("is_odd", ids % 2 == 1)

    def forward(self, got):
        factors = (self.wide[:, [0, 4099, -1]].sum(1) + self.gain) * torch.where(self.is_odd, -1, 1)
        return got.x * factors[:, None, None]


# The first size is a prime, and the second more than the limit on a row.
@pytest.mark.parametrize("size", [10007, 17 << 18])
@on_devices
def test_any_stacked_module_of_any_size(device, size):
    with exchange(device, experts=3) as ep:
        results = []
        for balance in (False, moeferry.Balance(spare_slots=1, copy_cost=0)):
            experts = Tables(ep.local_experts, size)
            layer = moeferry.ExpertParallel(ep, experts, balance=balance, layout="slab").to(device)
            results.append(Skewed(ep, seed=3).results(layer, [layer]))
        close(*results)
        assert copies_made(layer) > 0


@on_ranks
def test_what_balancing_refuses():
    def refused(message, call, kind=moeferry.InvalidArgument):
        with pytest.raises(kind, match=message):
            call()

    whole = whole_stack(8)
    refused("spare_slots is 0", lambda: moeferry.Balance(spare_slots=0))
    refused("copy_cost is 0.5", lambda: moeferry.Balance(copy_cost=0.5))
    refused("balance is 2", lambda: moeferry.ExpertParallel(None, whole, balance=2))
    refused("zero_copy", lambda: moeferry.ExpertParallel(None, whole, balance=True, zero_copy=True))
    refused("keep_copies is 1", lambda: moeferry.Balance(keep_copies=1))
    refused("of a function", lambda: moeferry.ExpertParallel(None, lambda got: got.x, balance=True))
    for option, value in (("placement", [0, 1] * 4), ("maskable", True)):
        with exchange("cpu", **{option: value}) as ep:
            refused(f"without {option}", lambda: layer_of(ep, whole))

    with exchange("cpu") as ep:
        batch, layer = Skewed(ep), layer_of(ep, whole)
        x, ids, weights = batch.arguments()
        others = (moeferry.Balance(copy_cost=1), moeferry.Balance(3, 0), KEEP)
        for other, host_wait in itertools.product(others, (True, False)):
            odd = layer_of(ep, whole, other if ep.rank == 2 else FREE, host_wait=host_wait)
            refused("ranks 0 and 2 differ", lambda odd=odd: odd(x, ids, weights), moeferry.Mismatch)
        alone = layer_of(ep, whole, FREE if ep.rank == 2 else False)
        refused(
            "same balance" if ep.rank == 2 else "rank 2", lambda: alone(x, ids, weights), moeferry.Mismatch
        )
        refused("exchange is a Replicas", lambda: moeferry.ExpertParallel(moeferry.Replicas(ep), whole))
        refused(
            "is 8 on rank 0", lambda: layer(x, torch.where(ids == 1, 8 if ep.rank == 0 else 1, ids), weights)
        )
        refused("int32 or int64|rank 0", lambda: layer(x, ids.float() if ep.rank == 0 else ids, weights))
        odd = layer_of(ep, whole)
        odd.experts.register_buffer("shared", torch.ones(5))
        refused(r"shared has shape \[5\]", lambda: odd(x, ids, weights))
        batch.check(layer, whole)


@on("cuda")
def test_a_graph_plans_anew_at_each_replay(device):
    with exchange(device) as ep, torch.no_grad():
        whole = whole_stack(8).bfloat16()
        layer, graph = layer_of(ep, whole, host_wait=False), torch.cuda.CUDAGraph()
        x, ids, weights = Skewed(ep, tokens=(9, 9, 9)).arguments()
        x = x.bfloat16()
        layer(x, ids, weights)
        with torch.cuda.graph(graph):
            out = layer(x, ids, weights)
        for seed in range(2, 5):
            ids.copy_(Skewed(ep, seed, tokens=(9, 9, 9)).arguments()[1])
            graph.replay()
            same(out, layer(x, ids, weights))
