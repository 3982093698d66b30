"""Only rank 0 compiles. That is quicker, and any change to its calls makes its peers disagree."""

import functools

import pytest
import torch
from batches import HIDDEN, Batch, open_exchange, same
from layers import Problem, parallel_layer
from ranks import on, on_devices, on_ranks
from torch.utils.checkpoint import checkpoint

import moeferry

# A rank waits while its peer compiles.
TIMEOUT = 200


def compiled(function, backend="aot_eager", **options):
    torch.compiler.reset()
    return torch.compile(
        function, fullgraph=True, backend=backend, disable=torch.distributed.get_rank() != 0, **options
    )


def train_once(ep, layer, **sizes):
    problem = Problem(ep, **sizes)
    out = layer(*problem.arguments)
    problem.loss(out).backward()
    problem.check(out)


def one_graph(layout, host_wait):
    from torch._dynamo.testing import CompileCounterWithBackend

    with open_exchange("cpu", timeout=TIMEOUT) as ep:
        counter = CompileCounterWithBackend("aot_eager")
        layer = compiled(
            functools.partial(parallel_layer, ep, layout=layout, host_wait=host_wait), counter, dynamic=True
        )
        for tokens in [(13, 5, 6), (7, 16, 9)]:
            train_once(ep, layer, tokens=tokens)
        assert counter.frame_count == (ep.rank == 0)


@pytest.mark.parametrize(
    ("layout", "host_wait", "nodes"),
    [("expert", True, None), ("rank", False, None), ("rank", True, "aba"), ("slab", False, "aba")],
)
def test_a_layer_is_one_graph_for_any_number_of_tokens(pool, layout, host_wait, nodes):
    pool.run(one_graph, nodes, layout=layout, host_wait=host_wait)


@on("cpu:aba", "cuda")
def test_inductor_with_checkpointing(device):
    from torch._inductor import config

    # Probing the processor and precompiling vector headers would take longer than all the rest.
    config.cpp.vec_isa_ok, config.cpp_cache_precompile_headers = False, False
    with open_exchange(device, timeout=TIMEOUT) as ep:
        layer = functools.partial(parallel_layer, ep, host_wait=False)
        if ep.rank == 0:
            layer = compiled(
                lambda *arguments, run=layer: checkpoint(run, *arguments, use_reentrant=False), "inductor"
            )
        for seed in range(2):
            train_once(ep, layer, seed=seed, tokens=(6, 6, 6))


@on_ranks
def test_calls_are_neither_dropped_nor_merged():
    with open_exchange("cpu", timeout=TIMEOUT) as ep:

        def layer(x, ids, weights):
            ep.dispatch(x, ids, weights, host_wait=False)
            got = ep.dispatch(x, ids, weights, host_wait=False)
            ep.combine(got.x, got)
            return ep.combine(got.x, got)

        batch = Batch(ep)
        same(compiled(layer)(*batch.arguments), batch.combined())
        assert ep.stats().calls == 4


@on_ranks
def test_expert_parallel_module_compiles():
    with open_exchange("cpu", timeout=TIMEOUT) as ep:
        torch.manual_seed(ep.rank)
        layer = moeferry.ExpertParallel(ep, [torch.nn.Linear(HIDDEN, HIDDEN) for _ in ep.local_experts])
        results = []
        for run in (layer, compiled(layer)):
            x, ids, weights, _ = Problem(ep).arguments
            out = run(x, ids, weights)
            results.append((out, *torch.autograd.grad(out.square().sum(), [x, weights, *layer.parameters()])))
        torch.testing.assert_close(*results)


@on_devices
def test_declared_shapes_are_the_real_ones(device):
    """Inductor trusts what the operators declare, so check it for the options that change it."""
    with open_exchange(device, timeout=TIMEOUT) as ep:
        batch = Batch(ep, dtype=torch.bfloat16)
        for layout, quantize, column_major in [
            ("expert", "fp8", True),
            ("rank", "fp8_ue8m0", False),
            ("slab", "fp8_ue8m0", True),
            ("slab", None, False),
        ]:
            scales = None if quantize else batch.weights
            arguments = (
                *batch.arguments,
                scales,
                layout,
                [0, 4, 0, 0],
                False,
                ep._key,
                True,
                quantize,
                column_major,
                0,
                False,
            )
            torch.library.opcheck(
                torch.ops.moeferry.dispatch.default, arguments, test_utils="test_faketensor"
            )


@on("cpu", "cpu:aba")
def test_declared_routing_after_a_host_wait(device):
    """Sizes that depend on the data are symbols, and the others must be right."""
    with open_exchange(device, timeout=TIMEOUT) as ep:
        options = (None, "expert", [0, 1, 0, 0], True, ep._key, True, None, False, 0, False)
        arguments = (*Batch(ep).arguments, *options)
        torch.library.opcheck(torch.ops.moeferry.dispatch.default, arguments, test_utils="test_faketensor")
