import functools

import pytest
import torch
from batches import HIDDEN, MAX_TOKENS, Batch, open_exchange, same
from layers import Problem, gains_of_all_experts, parallel_layer, plain_layer
from ranks import on_devices, on_ranks
from torch.utils.checkpoint import checkpoint

import moeferry


def deterministic(function):
    """Deterministic mode fills new tensors with NaN, which shows any row that is read but never written."""

    @functools.wraps(function)
    def run(*args, **kwargs):
        torch.use_deterministic_algorithms(True)
        try:
            function(*args, **kwargs)
        finally:
            torch.use_deterministic_algorithms(False)

    return run


@deterministic
def check_layer(ep, frozen=(), **options):
    problem = Problem(ep)
    for position in frozen:
        problem.arguments[position].requires_grad_(False)
    out = parallel_layer(ep, *problem.arguments, **options)
    problem.loss(out).backward()
    problem.check(out)


@pytest.mark.parametrize("host_wait", [True, False])
@pytest.mark.parametrize("layout", ["expert", "rank", "slab"])
@on_devices
def test_gradients_match_plain_pytorch(device, layout, host_wait):
    with open_exchange(device) as ep:
        check_layer(ep, layout=layout, host_wait=host_wait, alignment=4)
        check_layer(ep, frozen=[0], layout=layout, host_wait=host_wait, zero_padding=False, alignment=4)
        check_layer(ep, frozen=[2], layout=layout, host_wait=host_wait)


@on_devices
def test_only_the_experts_learn(device):
    with open_exchange(device) as ep:
        check_layer(ep, frozen=[0, 2], alignment=4)


@pytest.mark.parametrize("reentrant", [None, False, True], ids=["kept", "checkpointed", "reentrant"])
@on_devices
def test_layers_and_micro_batches_in_flight(device, reentrant):
    def two_layers(layer, x, ids, weights, gains):
        return layer(layer(x, ids, weights, gains), ids.flip(1), weights, gains)

    with open_exchange(device) as ep:
        layer = functools.partial(parallel_layer, ep)
        if reentrant is not None:
            layer = functools.partial(checkpoint, layer, use_reentrant=reentrant)
        problems = [Problem(ep, seed=seed, tokens=(seed, 5, 9)) for seed in range(3)]
        outs = [two_layers(layer, *problem.arguments) for problem in problems]
        for index in (1, 0, 2):
            problems[index].loss(outs[index]).backward()
            problems[index].check(outs[index], functools.partial(two_layers, plain_layer))


@on_ranks
def test_a_rank_that_ignores_its_empty_input_still_takes_part():
    with open_exchange("cpu") as ep:
        batch = Batch(ep, only=3)
        got = ep.dispatch(batch.x.requires_grad_(), batch.ids)
        y = got.x * 2 if len(got.x) else torch.empty(0, HIDDEN)
        ep.combine(y, got).sum().backward()
        same(batch.x.grad, (batch.ids >= 0).sum(1, keepdim=True).expand_as(batch.x) * 2.0)


@on_devices
def test_repeat_dispatch_and_weights_given_at_home(device):
    with open_exchange(device) as ep:
        problem = Problem(ep)
        x, ids, weights, gains = problem.arguments
        handle = ep.dispatch(x.detach()[:, :1], ids, layout="slab").handle
        y = torch.sin(ep.dispatch(x, handle=handle).x * gains[:, None])
        row = torch.zeros(HIDDEN, device=device, requires_grad=True)
        out = ep.combine(y, handle, reduction="at_home", topk_weights=weights, bias=(x, row))
        (out_grad,) = torch.autograd.grad(problem.loss(out), out)
        out.backward(out_grad)
        problem.check(out)
        torch.testing.assert_close(row.grad, out_grad.sum(0))


@on_ranks
def test_experts_may_apply_the_weights_themselves():
    with open_exchange("cpu") as ep:
        batch = Batch(ep, dtype=torch.bfloat16, hidden=4, top_k=2)
        # An unweighted combine would add a row twice if both slots named its expert.
        batch.ids[batch.ids[:, 0] == batch.ids[:, 1], 1] = -1
        got = ep.dispatch(batch.x.requires_grad_(), batch.ids, batch.weights.requires_grad_())
        ep.combine((got.x * got.row_weights[:, None]).bfloat16(), got, weighted=False).sum().backward()
        same(batch.weights.grad, batch.x.float().sum(1, keepdim=True) * (batch.ids >= 0))
        same(batch.x.grad, (batch.weights * (batch.ids >= 0)).sum(1, keepdim=True).expand(-1, 4).bfloat16())


@on_devices
def test_inference_mode(device):
    with open_exchange(device) as ep, torch.inference_mode():
        batch = Batch(ep)
        got = ep.dispatch(*batch.arguments)
        same(ep.combine(got.x, got, out=torch.empty_like(batch.x)), batch.combined())


@on_ranks
def test_what_autograd_refuses():
    with open_exchange("cpu", zero_copy_slots=1, split_tokens=MAX_TOKENS) as ep:
        batch = Batch(ep)
        x = batch.x.requires_grad_()
        got = ep.dispatch(x, batch.ids)
        for call, what in [
            (lambda: ep.dispatch(x, batch.ids, layout="rank", zero_copy=True), "a zero-copy dispatch"),
            (lambda: ep.dispatch(x, batch.ids, quantize="fp8"), "a dispatch of quantised rows"),
            (lambda: ep.start_dispatch(x, batch.ids), "start_dispatch"),
            (lambda: ep.start_combine(got.x, got), "start_combine"),
            (lambda: ep.combine(got.x, got, out=torch.empty_like(x)), "combine with out="),
        ]:
            with pytest.raises(moeferry.InvalidArgument, match=f"{what} is not differentiable"):
                call()


class Gain(torch.nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.gain = gain

    def forward(self, rows):
        return torch.sin(rows * self.gain)


@on_devices
def test_expert_parallel_module(device):
    # Rank 1 holds no expert.
    with open_exchange(device, placement=[0, 2, 0, 2, 0, 2, 0, 2]) as ep:
        problem = Problem(ep, tokens=(6, 4, 0))
        x, ids, weights, gains = problem.arguments
        gains.requires_grad_(len(gains) > 0)
        layer = moeferry.ExpertParallel(ep, [Gain(gain) for gain in gains])
        out = x + layer(*(each.unflatten(0, (2, len(x) // 2)) for each in (x, ids, weights))).flatten(0, 1)
        problem.loss(out).backward()
        problem.check(out)
        with pytest.raises(moeferry.InvalidArgument, match="experts has 8 modules"):
            moeferry.ExpertParallel(ep, [Gain(gain) for gain in gains_of_all_experts()])
