"""Process set-up for test scripts."""

import os
import random
import socket
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist

from moeferry.deep_ep import get_logical_domain_size, get_physical_domain_size

__all__ = [
    "dist_print",
    "get_global_seed",
    "get_logical_domain_size",
    "get_physical_domain_size",
    "get_rdma_gbs",
    "init_dist",
    "init_seed",
]


@dataclass
class _Process:
    """DeepEP's helpers take no context, so what one sets for another has to live here."""

    local_rank: int = 0
    seed: int = 0


_process = _Process()


def init_dist(local_rank: int, num_local_ranks: int, seed: int = 0) -> tuple[int, int, dist.ProcessGroup]:
    """Joins the job, makes BF16 and this rank's GPU the defaults, and seeds. Returns rank, size and group.

    `WORLD_SIZE` and `RANK` count nodes. Ranks share GPUs if there are too few, and use Gloo if there is none.
    """
    nodes = int(os.environ.get("WORLD_SIZE", "1"))
    rank = int(os.environ.get("RANK", "0")) * num_local_ranks + local_rank
    address = f"{os.environ.get('MASTER_ADDR', '127.0.0.1')}:{os.environ.get('MASTER_PORT', '8361')}"

    device = None
    if gpus := torch.cuda.device_count():
        device = torch.device("cuda", local_rank % gpus)
        torch.cuda.set_device(device)
        if gpus < num_local_ranks:
            _let_nccl_share_a_gpu(rank, nodes)
    dist.init_process_group(
        "gloo" if device is None else "nccl",
        init_method=f"tcp://{address}",
        rank=rank,
        world_size=nodes * num_local_ranks,
        device_id=device,
    )
    torch.set_default_dtype(torch.bfloat16)
    if device is not None:
        torch.set_default_device("cuda")
    _process.local_rank = local_rank
    init_seed(seed)
    assert dist.group.WORLD is not None
    return rank, dist.get_world_size(), dist.group.WORLD


def _let_nccl_share_a_gpu(rank: int, nodes: int) -> None:
    # NCCL refuses two ranks on one GPU unless it takes them for different hosts.
    os.environ["NCCL_HOSTID"] = f"{socket.gethostname()}-{rank}"
    if nodes == 1:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_IB_DISABLE", "1")


def init_seed(global_seed: int) -> None:
    """Seeds PyTorch and `random`, differently on each rank."""
    _process.seed = global_seed
    for seed_with in (torch.manual_seed, random.seed):
        seed_with(global_seed + dist.get_rank())


def get_global_seed() -> int:
    return _process.seed


def dist_print(s: str = "", once_in_node: bool = False) -> None:
    """Prints, then waits for all ranks."""
    if _process.local_rank == 0 or not once_in_node:
        print(s, flush=True)
    dist.barrier()


def get_rdma_gbs(nic_name: str | None = None) -> float:
    """The link rate of an RDMA adapter's first port in GB/s, or 0 if there is no such adapter."""
    name = nic_name or os.environ.get("EP_NIC_NAME", "mlx5_0")
    try:
        gigabits = Path("/sys/class/infiniband", name, "ports/1/rate").read_text().split()[0]
    except OSError:
        return 0.0
    return float(gigabits) / 8
