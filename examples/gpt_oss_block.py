"""Shards the experts of gpt-oss's MoE block (Hugging Face Transformers), and compares with the whole block.

    torchrun --standalone --nproc-per-node 4 examples/gpt_oss_block.py

The weights are random. On GPUs, which ranks may share, the block has gpt-oss-20b's size: hidden 2880,
32 experts, top-4. On the CPU it is narrower, unless --hidden says otherwise.
"""

import argparse
import copy
import os
import sys

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssConfig, GptOssExperts, GptOssMLP

import moeferry


class LocalExperts(nn.Module):
    """Transformers' own experts module, with only this rank's weights."""

    def __init__(self, config: GptOssConfig, whole: nn.Module, expert_ids: list[int]) -> None:
        super().__init__()
        config = copy.deepcopy(config)
        config.num_local_experts = len(expert_ids)
        with torch.device("meta"):
            self.shard = GptOssExperts(config)
        weights = {name: weight[expert_ids] for name, weight in whole.state_dict().items()}
        self.shard.load_state_dict(weights, assign=True)

    def forward(self, got: moeferry.Dispatched) -> Tensor:
        expert_of_row = torch.repeat_interleave(got.counts.long(), output_size=len(got.x))[:, None]
        # Each row has one expert and a weight of 1, since combine applies the router's.
        rows: Tensor = self.shard(got.x, expert_of_row, torch.ones_like(expert_of_row, dtype=got.x.dtype))
        return rows


@torch.inference_mode()
def compare(device: str, dtype: torch.dtype, hidden: int, tokens: int) -> float:
    """The largest relative difference, over this rank's tokens, between the sharded block and the whole."""
    config = GptOssConfig(
        hidden_size=hidden, intermediate_size=hidden, num_local_experts=32, num_experts_per_tok=4
    )
    config._experts_implementation = "eager"
    torch.manual_seed(0)
    with torch.device(device):
        block = GptOssMLP(config).to(dtype)
    for weight in block.parameters():
        weight.normal_(std=hidden**-0.5)

    torch.manual_seed(1 + dist.get_rank())
    x = torch.randn(1, tokens, hidden, dtype=dtype, device=device)
    whole, _ = block(x)

    with moeferry.Exchange(
        dist.group.WORLD,
        num_experts=32,
        hidden=hidden,
        top_k=4,
        max_tokens=tokens,
        dtype=dtype,
        device=device,
        timeout=60,
    ) as ep:
        block.experts = moeferry.ExpertParallel(ep, LocalExperts(config, block.experts, ep.local_experts))
        sharded, _ = block(x)

    return float(((sharded.float() - whole.float()).norm(dim=-1) / whole.float().norm(dim=-1)).max())


def main() -> int:
    gpus = moeferry.cuda_device_count() if torch.cuda.is_available() else 0
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if gpus else "cpu")
    parser.add_argument("--hidden", type=int, help="default: 2880 on GPUs, 180 on the CPU")
    parser.add_argument("--tokens", type=int, default=256, help="of each rank")
    args = parser.parse_args()

    dist.init_process_group("gloo")
    if args.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    # The whole block rounds to BF16 after each of a token's four experts; combine sums in FP32.
    dtype, hidden, limit = (
        (torch.bfloat16, 2880, 1e-2) if args.device == "cuda" else (torch.float32, 180, 1e-5)
    )
    hidden = args.hidden or hidden
    error = compare(args.device, dtype, hidden, args.tokens)
    verdict = "matches" if error < limit else "DIFFERS"
    print(f"rank {dist.get_rank()}: hidden {hidden}, relative error {error:.1e} (limit {limit}): {verdict}")
    dist.destroy_process_group()
    return 0 if error < limit else 1


if __name__ == "__main__":
    sys.exit(main())
