"""Keeps compiled code making the same calls in the same order as eager code, whatever each rank's graph is.

PyTorch's ordered effects stop it from dropping or merging a call. Versions 2.11 to 2.13 leave two gaps, which
the other two functions close.
"""

import functools
import sys
from typing import Any

import torch

_CALLS = ("dispatch", "redispatch", "combine")


def register_effects(*operators: Any) -> None:
    # Older versions still run the operators eagerly.
    if hasattr(operators[0], "register_effect"):
        from torch._library.effects import EffectType

        for operator in operators:
            operator.register_effect(EffectType.ORDERED)


def forbid_recomputation() -> None:
    """In a checkpointed region, the partitioner would repeat a call in backward, and fail on its token."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    tracing = get_proxy_mode()
    for node in tracing.tracer.graph.nodes if tracing is not None else ():
        if len(node.args) > 1 and getattr(node.args[1], "namespace", None) == "moeferry":
            # Without the checkpoint's tag, PyTorch saves the results of an effect. Its users unpack them.
            for each in (node, *node.users):
                each.meta.pop("recompute", None)


def constrain_inductor() -> None:
    """Inductor files the order of effects under names that its scheduler never looks up."""
    lowering = sys.modules.get("torch._inductor.lowering")
    if lowering is not None:
        for name in _CALLS:
            operator = getattr(torch.ops.moeferry, name).default
            lowering.lowerings[operator] = functools.partial(_lower_in_order, lowering, operator)


def _lower_in_order(lowering: Any, operator: Any, *args: Any, **kwargs: Any) -> Any:
    graph = lowering.V.graph
    first = len(graph.operations)
    result = lowering.fallback_handler(operator, add_to_fallback_set=False)(*args, **kwargs)
    for operation in graph.operations[first:]:
        if isinstance(operation, lowering.ir.FallbackKernel):
            earlier = [previous.get_name() for previous in graph.effectful_ops.values()]
            graph.additional_star_deps[operation.get_operation_name()].update(earlier)
    return result
