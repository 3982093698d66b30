"""Trains a small MoE language model with its experts spread over the ranks.

    torchrun --standalone --nproc-per-node 2 examples/train_language_model.py

The text is Python's own documentation, as bytes. Rank 0 then trains the same model alone, in plain PyTorch,
and compares the two loss curves.
"""

import argparse
import os
import sys
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional

import moeferry

BYTES, CONTEXT, HIDDEN, LAYERS, HEADS, EXPERTS, TOP_K = 256, 32, 64, 2, 4, 8, 2
BATCH = 24  # Sequences of all ranks together.


class AllExperts(nn.ModuleList):
    """What ``moeferry.ExpertParallel`` computes, in one process."""

    def forward(self, x: Tensor, topk_idx: Tensor, topk_weights: Tensor) -> Tensor:
        out = torch.zeros_like(x)
        for number, expert in enumerate(self):
            sequence, position, slot = torch.where(topk_idx == number)
            rows = expert(x[sequence, position]) * topk_weights[sequence, position, slot, None]
            out = out.index_put((sequence, position), rows, accumulate=True)
        return out


class Block(nn.Module):
    def __init__(self, ep: moeferry.Exchange | None) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(HIDDEN, elementwise_affine=False)
        self.qkv = nn.Linear(HIDDEN, 3 * HIDDEN, bias=False)
        self.router = nn.Linear(HIDDEN, EXPERTS, bias=False)
        # Every rank draws all experts, so that they start as they do in the single process.
        experts = [
            nn.Sequential(nn.Linear(HIDDEN, 2 * HIDDEN), nn.GELU(), nn.Linear(2 * HIDDEN, HIDDEN))
            for _ in range(EXPERTS)
        ]
        self.moe = (
            AllExperts(experts)
            if ep is None
            else moeferry.ExpertParallel(ep, [experts[number] for number in ep.local_experts])
        )

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(self.norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + functional.scaled_dot_product_attention(query, key, value, is_causal=True).transpose(
            1, 2
        ).flatten(2)
        normed = self.norm(x)
        topk_weights, topk_idx = self.router(normed).softmax(-1).topk(TOP_K)
        out: Tensor = x + self.moe(normed, topk_idx, topk_weights)
        return out


class LanguageModel(nn.Module):
    def __init__(self, ep: moeferry.Exchange | None) -> None:
        super().__init__()
        self.embedding = nn.Embedding(BYTES, HIDDEN)
        self.positions = nn.Parameter(torch.randn(CONTEXT, HIDDEN))
        self.blocks = nn.Sequential(
            *(Block(ep) for _ in range(LAYERS)), nn.RMSNorm(HIDDEN), nn.Linear(HIDDEN, BYTES)
        )

    def forward(self, text: Tensor) -> Tensor:
        logits: Tensor = self.blocks(self.embedding(text) + self.positions)
        return logits


def train(ep: moeferry.Exchange | None, device: str, steps: int) -> list[float]:
    """The loss of each step. Without an exchange, this process trains the whole model alone."""
    torch.manual_seed(0)
    model = LanguageModel(ep).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    replicated = [weight for name, weight in model.named_parameters() if ".moe." not in name]
    corpus = torch.frombuffer(bytearray("".join(topics.values()).encode()), dtype=torch.uint8)

    losses = []
    for _ in range(steps):
        starts = torch.randint(len(corpus) - CONTEXT, (BATCH, 1))
        mine = starts if ep is None else starts[ep.rank :: ep.size]
        text = corpus[mine + torch.arange(CONTEXT + 1)].long().to(device)
        logits = model(text[:, :-1]).flatten(0, 1)
        loss = functional.cross_entropy(logits, text[:, 1:].flatten(), reduction="sum") / (BATCH * CONTEXT)
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        loss = loss.detach()
        if ep is not None:
            # An expert has seen all ranks' tokens already. The other weights have seen only this rank's.
            for partial in (loss, *(weight.grad for weight in replicated)):
                dist.all_reduce(partial)
        optimizer.step()
        losses.append(float(loss))
    return losses


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--steps", type=int, default=30)
    args = parser.parse_args()

    dist.init_process_group("gloo")
    if args.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    with moeferry.Exchange(
        dist.group.WORLD,
        num_experts=EXPERTS,
        hidden=HIDDEN,
        top_k=TOP_K,
        max_tokens=BATCH * CONTEXT,
        dtype=torch.float32,
        device=args.device,
        timeout=60,
    ) as ep:
        parallel = train(ep, args.device, args.steps)
    dist.destroy_process_group()
    if ep.rank != 0:
        return 0

    alone = train(None, args.device, args.steps)
    print(f"step  {ep.size:3} ranks  1 process")
    for step, (ours, theirs) in enumerate(zip(parallel, alone, strict=True)):
        print(f"{step:4}  {ours:9.5f}  {theirs:9.5f}")
    # Sums in another order differ in their last bits, which now and then tips a router's choice.
    gap = float((torch.tensor(parallel) - torch.tensor(alone)).abs().max())
    print(f"largest gap {gap:.1e}: the curves {'match' if gap < 1e-3 else 'DIFFER'}")
    return 0 if gap < 1e-3 else 1


if __name__ == "__main__":
    sys.exit(main())
