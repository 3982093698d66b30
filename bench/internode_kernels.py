"""Prints the GPU time of moeferry's own kernels in a call across nodes, without the network's.

    torchrun --nproc-per-node 4 bench/internode_kernels.py [--ranks-per-node 2] [--num-sms 16] [--steps]

A step also waits for the other ranks of its node, whose chunks come at other times. So in each call a step
counts with its shortest time on any rank, and the figure is the median over the calls. Over GIN a small
call's kernel also waits for the network. So there the call is split, and its two halves are timed with a
pause between them.
"""

import argparse
import os
import time
from collections.abc import Callable
from typing import TypeVar

import torch
import torch.distributed as dist
from torch.profiler import ProfilerActivity, profile

import moeferry

HIDDEN, EXPERTS, TOP_K = 7168, 256, 8
TOKENS = (4096, 128, 1)
CALLS = 10
PAUSE_SECONDS = 0.01
ResultT = TypeVar("ResultT")


def kernel_microseconds(call: Callable[[], object]) -> list[float]:
    call()
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        for _ in range(CALLS):
            call()
        torch.cuda.synchronize()
    spans = [
        event.time_range for event in trace.events() if "moeferry::gpu::" in event.name.partition("(")[0]
    ]
    times = [span.elapsed_us() for span in sorted(spans, key=lambda span: span.start)]
    shortest = torch.tensor(times).view(CALLS, -1)
    dist.all_reduce(shortest, dist.ReduceOp.MIN)
    return list(shortest.median(0).values.tolist())


def finish_after_a_pause(pending: moeferry.Pending[ResultT]) -> ResultT:
    torch.cuda.synchronize()
    time.sleep(PAUSE_SECONDS)
    dist.barrier()
    return pending.finish()


@torch.inference_mode()
def measure(
    ep: moeferry.Exchange, tokens: int, layout: str, reduction: str
) -> tuple[list[float], list[float]]:
    x = torch.randn(tokens, HIDDEN, device="cuda").to(torch.float8_e4m3fn)
    scales = torch.rand(tokens, HIDDEN // 128, device="cuda")
    weights, ids = torch.rand(tokens, EXPERTS, device="cuda").topk(TOP_K)
    options = {"scales": scales, "layout": layout, "max_tokens": tokens}
    splits = tokens <= 128 and ep.topology.network == "gin"

    def dispatch() -> moeferry.Dispatched:
        if splits:
            return finish_after_a_pause(ep.start_dispatch(x, ids, weights, **options))
        return ep.dispatch(x, ids, weights, host_wait=tokens > 128, **options)

    def combine() -> torch.Tensor:
        if splits:
            return finish_after_a_pause(ep.start_combine(y, got, reduction=reduction))
        return ep.combine(y, got, reduction=reduction)

    got = dispatch()
    y = torch.randn(got.x.shape, device="cuda", dtype=torch.bfloat16)
    return kernel_microseconds(dispatch), kernel_microseconds(combine)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks-per-node", type=int, help="default: the real nodes")
    parser.add_argument("--num-sms", type=int, default=16, help="default: %(default)s")
    parser.add_argument("--tokens", type=int, nargs="+", default=TOKENS, help="default: %(default)s")
    parser.add_argument("--reduction", choices=["per_rank", "at_home"], default="per_rank")
    parser.add_argument("--steps", action="store_true", help="also print each kernel's time")
    args = parser.parse_args()
    per_node = args.ranks_per_node
    rank, gpus = int(os.environ["RANK"]), torch.cuda.device_count()
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % gpus)
    if int(os.environ["LOCAL_WORLD_SIZE"]) > gpus:
        # NCCL lets ranks share a GPU only if it takes them for different hosts.
        os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    torch.manual_seed(rank)
    dist.init_process_group("gloo")
    with moeferry.Exchange(
        dist.group.WORLD,
        num_experts=EXPERTS,
        hidden=HIDDEN,
        top_k=TOP_K,
        max_tokens=max(args.tokens),
        device="cuda",
        timeout=60,
        num_sms=args.num_sms,
        node=f"node-{rank // per_node}" if per_node else None,
    ) as ep:
        for tokens in args.tokens:
            for layout in ("rank", "expert"):
                dispatch, combine = measure(ep, tokens, layout, args.reduction)
                if rank == 0:
                    times = f"dispatch {sum(dispatch):6.0f} us, combine {sum(combine):6.0f} us"
                    print(f"{tokens:5} tokens, {layout:6}, {ep.topology.network}: {times}")
                for steps in (dispatch, combine) if rank == 0 and args.steps else ():
                    print("   ", *(f"{step:.0f}" for step in steps))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
