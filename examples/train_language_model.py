"""Trains a small MoE language model with expert and data parallelism, and resumes on other ranks.

    torchrun --standalone --nproc-per-node 4 examples/train_language_model.py --checkpoint run --steps 10
    torchrun --standalone --nproc-per-node 2 examples/train_language_model.py --checkpoint run --steps 20

The first job is EP 2 x DP 2 under FSDP2, with clipping, accumulation and activation checkpointing. The second
goes on from its checkpoint. The text is Python's own documentation, as bytes. After each job, rank 0 trains
the same model alone from the start, in plain PyTorch, and compares losses and gradient norms.
"""

import argparse
import os
import sys
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import moeferry

BYTES, CONTEXT, HIDDEN, LAYERS, HEADS, EXPERTS, TOP_K = 256, 32, 64, 2, 4, 8, 2
BATCH, MICRO_BATCHES = 24, 2  # Sequences of all ranks together in a step, and the parts that they come in.
LEARNING_RATE, MAX_NORM = 3e-3, 0.5
CORPUS = torch.frombuffer(bytearray("".join(topics.values()).encode()), dtype=torch.uint8)


class AllExperts(nn.Module):
    """What ``moeferry.ExpertParallel`` computes, in one process."""

    def __init__(self, experts: moeferry.SwiGLUExperts) -> None:
        super().__init__()
        self.experts = experts

    def forward(self, x: Tensor, topk_idx: Tensor, topk_weights: Tensor) -> Tensor:
        out = torch.zeros_like(x)
        for number in range(EXPERTS):
            sequence, position, slot = torch.where(topk_idx == number)
            gate, up = (x[sequence, position] @ self.experts.gate_up_proj[number].T).chunk(2, 1)
            rows = (functional.silu(gate) * up) @ self.experts.down_proj[number].T
            weighted = rows * topk_weights[sequence, position, slot, None]
            out = out.index_put((sequence, position), weighted, accumulate=True)
        return out


class Block(nn.Module):
    def __init__(self, alone: bool, balance: bool) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(HIDDEN, elementwise_affine=False)
        self.qkv = nn.Linear(HIDDEN, 3 * HIDDEN, bias=False)
        self.router = nn.Linear(HIDDEN, EXPERTS, bias=False)
        experts = moeferry.SwiGLUExperts(EXPERTS, HIDDEN, 2 * HIDDEN)
        # At a GPU's default cost, no copy would pay for so few rows.
        copying = moeferry.Balance(copy_cost=32) if balance else False
        self.moe = AllExperts(experts) if alone else moeferry.ExpertParallel(None, experts, balance=copying)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(self.norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + attended.transpose(1, 2).flatten(2)
        normed = self.norm(x)
        topk_weights, topk_idx = self.router(normed).softmax(-1).topk(TOP_K)
        out: Tensor = x + self.moe(normed, topk_idx, topk_weights)
        return out


class LanguageModel(nn.Module):
    def __init__(self, alone: bool, balance: bool = False) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(BYTES, HIDDEN)
        self.positions = nn.Parameter(torch.randn(CONTEXT, HIDDEN))
        self.blocks = nn.ModuleList(Block(alone, balance) for _ in range(LAYERS))
        self.head = nn.Sequential(nn.RMSNorm(HIDDEN), nn.Linear(HIDDEN, BYTES))

    def forward(self, text: Tensor) -> Tensor:
        """The mean loss of predicting each next byte."""
        x = self.embedding(text[:, :-1]) + self.positions
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False)
        return functional.cross_entropy(self.head(x).flatten(0, 1), text[:, 1:].flatten())


def text_of(step: int, device: str) -> Tensor:
    starts = torch.randint(len(CORPUS) - CONTEXT, (BATCH, 1), generator=torch.Generator().manual_seed(step))
    return CORPUS[starts + torch.arange(CONTEXT + 1)].long().to(device)


def train_step(
    model: nn.Module, optimizer: torch.optim.Optimizer, text: Tensor, clip: Callable[[], Tensor]
) -> list[float]:
    """Returns the loss, and the norm of the gradients."""
    total = 0.0
    for micro_batch in text.chunk(MICRO_BATCHES):
        loss = model(micro_batch) / MICRO_BATCHES
        loss.backward()
        total += loss.item()
    norm = clip()
    optimizer.step()
    optimizer.zero_grad()
    return [total, norm.item()]


def train_alone(device: str, steps: int) -> Tensor:
    model = LanguageModel(alone=True).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE)

    def clip() -> Tensor:
        return nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)

    return torch.tensor([train_step(model, optimizer, text_of(step, device), clip) for step in range(steps)])


def train_together(args: argparse.Namespace) -> Tensor:
    """The loss and the norm of each step that was not in the checkpoint."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    model: nn.Module = LanguageModel(alone=False, balance=args.balance).to(args.device)

    mesh = init_device_mesh(args.device, (ranks // args.ep, args.ep), mesh_dim_names=("dp", "ep"))
    exchange = moeferry.shard_experts(model, mesh, timeout=300)
    if args.ddp:
        model = DistributedDataParallel(model)
    else:
        everyone = init_device_mesh(args.device, (ranks,))
        for module in (*model.get_submodule("blocks").children(), model):
            fully_shard(module, mesh=everyone)
    optimizer = torch.optim.AdamW(moeferry.parameter_groups(model), LEARNING_RATE)

    def state_at(step: int) -> dict[str, object]:
        options = StateDictOptions(flatten_optimizer_state_dict=True)
        weights, moments = get_state_dict(model, optimizer, options=options)
        return {"model": weights, "optimizer": moments, "step": step}

    first = 0
    if args.checkpoint and (args.checkpoint / ".metadata").exists():
        state = state_at(0)
        dcp.load(state, checkpoint_id=args.checkpoint)
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        first = state["step"]
    if first >= args.steps:
        sys.exit(f"{first} steps have been trained; --steps must be more")

    def clip() -> Tensor:
        return moeferry.clip_grad_norm_(model, MAX_NORM)

    batches = (text_of(step, args.device)[rank::ranks] for step in range(first, args.steps))
    curves = torch.tensor([train_step(model, optimizer, text, clip) for text in batches], device=args.device)
    if args.checkpoint:
        dcp.save(state_at(args.steps), checkpoint_id=args.checkpoint)
    dist.all_reduce(curves)
    if args.balance:
        layers = [each for each in model.modules() if isinstance(each, moeferry.ExpertParallel)]
        print(
            f"rank {rank} ran {sum(layer.stats().copies for layer in layers)} copies of other ranks' experts"
        )
    exchange.close()
    return curves.cpu() / ranks


def main() -> int:
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    gpus = min(moeferry.cuda_device_count(), torch.cuda.device_count())
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if gpus else "cpu")
    parser.add_argument("--steps", type=int, default=20, help="including those of the checkpoint")
    parser.add_argument("--ep", type=int, default=2 - ranks % 2, help="the ranks that divide the experts")
    parser.add_argument("--ddp", action="store_true", help="DistributedDataParallel in place of FSDP2")
    parser.add_argument("--balance", action="store_true", help="copy hot experts to light ranks on each step")
    parser.add_argument("--checkpoint", type=Path, help="a folder to resume from, and to save to")
    args = parser.parse_args()
    if args.ep < 1 or ranks % args.ep or BATCH % (ranks * MICRO_BATCHES):
        parser.error(f"--ep must divide the {ranks} ranks, and those must divide {BATCH // MICRO_BATCHES}")

    if args.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % gpus)
    # NCCL refuses ranks that share a GPU.
    has_own_gpu = args.device == "cuda" and gpus >= int(os.environ.get("LOCAL_WORLD_SIZE", ranks))
    dist.init_process_group("cpu:gloo,cuda:nccl" if has_own_gpu else "gloo")
    rank, together = dist.get_rank(), train_together(args)
    dist.destroy_process_group()
    if rank != 0:
        return 0

    first = args.steps - len(together)
    alone = train_alone(args.device, args.steps)[first:]
    print(f"step  {ranks:3} ranks  1 process")
    for step, (ours, theirs) in enumerate(zip(together[:, 0], alone[:, 0], strict=True), first):
        print(f"{step:4}  {ours:9.5f}  {theirs:9.5f}")
    # Sums in another order differ in their last bits, which now and then tips a router's choice.
    gaps = (together - alone).abs().amax(0)
    match = bool(gaps.max() < 1e-3)
    print(
        f"largest gaps: loss {gaps[0]:.1e}, norm {gaps[1]:.1e}: the curves {'match' if match else 'DIFFER'}"
    )
    return 0 if match else 1


if __name__ == "__main__":
    sys.exit(main())
