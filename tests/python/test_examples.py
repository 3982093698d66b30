import re
import runpy
from pathlib import Path

import pytest
import torch
from ranks import on_devices, run_python

ROOT = Path(__file__).parents[2]


@on_devices
def test_gpt_oss_block_matches_the_unsharded_one(device):
    compare = runpy.run_path(str(ROOT / "examples/gpt_oss_block.py"))["compare"]
    if device == "cuda":
        assert compare(device, torch.bfloat16, hidden=2880, tokens=256) < 1e-2
    else:
        assert compare(device, torch.float32, hidden=90, tokens=64) < 1e-5


def test_training_under_torchrun_follows_the_single_process_curve():
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    output = run_python(*torchrun, ROOT / "examples/train_language_model.py", "--steps=15").stdout
    curves = torch.tensor(
        [list(map(float, row)) for row in re.findall(r"^ *\d+ +([\d.]+) +([\d.]+)$", output, re.M)]
    )
    assert curves.shape == (15, 2)
    assert curves[-1, 0] < curves[0, 0] - 1
    torch.testing.assert_close(curves[:, 0], curves[:, 1], rtol=0, atol=1e-3)


@pytest.mark.parametrize("page", ["api.md", "layouts.md"])
@on_devices
def test_snippets_in_the_docs_run(device, page):
    """A page's Python blocks are one program, which every rank runs."""
    text = (ROOT / "docs" / page).read_text()
    blocks = re.findall(r"^```python\n(.*?)^```", text, re.M | re.S)
    assert blocks
    program = "\n".join(blocks).replace('device = "cpu"', f"device = {device!r}")
    exec(compile(program, page, "exec"), {})
