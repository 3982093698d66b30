"""The Python blocks of a page are one program, which each of four ranks runs."""

import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from ranks import on

import moeferry

ROOT = Path(__file__).parents[2]


def blocks_of(page):
    return re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


PAGES = [str(path.relative_to(ROOT)) for path in [*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/*.md"))]]


def names_that_a_page_may_assume(device):
    """A small batch of gpt-oss's shape, and experts that change nothing."""
    weights, ids = torch.rand(5, 32, device=device).topk(4)
    return {
        "torch": torch,
        "dist": dist,
        "moeferry": moeferry,
        "group": dist.group.WORLD,
        "x": torch.randn(5, 2880, dtype=torch.bfloat16, device=device),
        "topk_idx": ids,
        "topk_weights": weights,
        "experts": [torch.nn.Identity()] * 32,
        "run_experts": lambda rows, *_: rows.x if isinstance(rows, moeferry.Dispatched) else rows,
    }


@pytest.mark.parametrize("page", [page for page in PAGES if blocks_of(page)])
@on("cpu:aaaa", "cpu:aabb", "cuda:aaaa")
def test_snippets_run(device, page):
    program = re.sub(r'(device ?= ?)"(cpu|cuda)"', rf'\1"{device}"', "\n".join(blocks_of(page)))
    if device == "cpu":
        program = program.replace("ElasticBuffer(group,", 'ElasticBuffer(group, device="cpu",')
    exec(compile(program, page, "exec"), names_that_a_page_may_assume(device))
