"""Times a whole layer, forward and backward, with and without balancing, under uniform and skewed routing.

    torchrun --standalone --nproc-per-node 8 bench/balanced_layer.py [--device cpu]

Each rank needs processors of its own, or the light ranks' go to the busy one and hide the skew. For 8 ranks
on one GPU, start MPS, and set CUDA_MPS_ACTIVE_THREAD_PERCENTAGE=13 and MOEFERRY_LOCAL_SMS=14. Then 2 of a
rank's 16 SMs face the link, as in the benchmark's scale model. On the CPU, give each rank a core.
"""

import argparse
import os
import statistics
import time

import torch
import torch.distributed as dist
from torch import Tensor

import moeferry


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    sizes = {"tokens": 4096, "experts": 64, "top-k": 6, "hidden": 2048, "intermediate": 1408, "steps": 16}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
    parser.add_argument("--skew", type=float, default=2.0, help="rank 0's load over the mean; default: 2")
    parser.add_argument("--hot", type=int, help="how many of rank 0's experts take that load; default: all")
    parser.add_argument("--no-host-wait", action="store_true")
    parser.add_argument("--keep-copies", action="store_true")
    return parser.parse_args()


def route(args: argparse.Namespace, ep: moeferry.Exchange, skew: float) -> Tensor:
    """By default rank 0's experts are equally hot, which takes the most copies to mend."""
    noise, ours = torch.rand(args.tokens, args.experts).logit(), len(ep.experts_of(0))
    is_hot, low, high = torch.arange(args.experts) < (args.hot or ours), 0.0, 20.0
    for _ in range(20 if skew > 1 else 0):
        bias = (low + high) / 2
        share = ((noise + bias * is_hot).topk(args.top_k).indices < ours).float().mean()
        low, high = (bias, high) if share * ep.size < skew else (low, bias)
    return (noise + low * is_hot).topk(args.top_k).indices.to(ep.device)


def seconds_of_a_step(layer: moeferry.ExpertParallel, x: Tensor, ids: Tensor, weights: Tensor) -> float:
    layer.zero_grad()
    x.grad = weights.grad = None
    dist.barrier()
    start = time.perf_counter()
    layer(x, ids, weights).backward(x.detach())
    if x.is_cuda:
        torch.cuda.synchronize()
    slowest = torch.tensor(time.perf_counter() - start)
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return slowest.item()


def measure(args: argparse.Namespace, ep: moeferry.Exchange, dtype: torch.dtype) -> None:
    experts = moeferry.SwiGLUExperts(
        len(ep.local_experts), args.hidden, args.intermediate, device=ep.device, dtype=dtype
    )
    x = torch.randn(args.tokens, args.hidden, device=ep.device, dtype=dtype, requires_grad=True)
    weights = torch.rand(args.tokens, args.top_k, device=ep.device, requires_grad=True)
    cases = {
        f"{routing}, balance={bool(balance)}": (
            moeferry.ExpertParallel(ep, experts, balance=balance, host_wait=not args.no_host_wait),
            ids,
        )
        for routing, ids in (("uniform", route(args, ep, 1)), ("skewed", route(args, ep, args.skew)))
        for balance in (False, moeferry.Balance(keep_copies=args.keep_copies))
    }
    # A GPU's clock depends on what it has just run. In four such turns each case follows each other one. The
    # first turns warm up.
    times: dict[str, list[float]] = {name: [] for name in cases}
    for turn in range(3 + args.steps):
        for place in (0, 1, 3, 2):
            name = list(cases)[(place + turn) % len(cases)]
            layer, ids = cases[name]
            times[name].append(seconds_of_a_step(layer, x, ids, weights))
    medians = [statistics.median(each[3:]) for each in times.values()]
    for (name, (layer, _)), median in zip(cases.items(), medians, strict=True):
        stats, counts = layer.stats(), torch.zeros(ep.size, 2)
        counts[ep.rank] = torch.tensor([stats.rows, stats.copies]) / stats.calls
        dist.all_reduce(counts)
        rows, copies = counts.T
        if ep.rank == 0:
            print(
                f"{name:24} {median * 1e3:9.2f} ms, {median / medians[0]:.3f} of the first; "
                f"busiest rank {rows.max() / rows.mean():.3f} of the mean, {copies.sum():.0f} copies"
            )


def main() -> None:
    args = parse()
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    if args.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dtype = torch.bfloat16 if args.device == "cuda" else torch.float32
    sizes = {
        "num_experts": args.experts,
        "hidden": args.hidden,
        "top_k": args.top_k,
        "max_tokens": args.tokens,
    }
    with moeferry.Exchange(dist.group.WORLD, device=args.device, dtype=dtype, timeout=60, **sizes) as ep:
        measure(args, ep, dtype)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
