import re
import runpy
import sys
from pathlib import Path
from unittest import mock

import torch
from ranks import on_one_node, printed_by

ROOT = Path(__file__).parents[2]


@on_one_node
def test_gpt_oss_block_matches_the_unsharded_one(device):
    compare = runpy.run_path(str(ROOT / "examples/gpt_oss_block.py"))["compare"]
    if device == "cuda":
        assert compare(device, torch.bfloat16, hidden=2880, tokens=256) < 1e-2
    else:
        assert compare(device, torch.float32, hidden=90, tokens=64) < 1e-5


def train_language_model():
    main = runpy.run_path(str(ROOT / "examples/train_language_model.py"))["main"]
    with mock.patch.object(sys, "argv", ["train", "--steps=15"]):
        return printed_by(main)


def test_training_follows_the_single_process_curve(pool):
    (status, output), (other_status, _) = pool.launch(train_language_model, 2)
    assert status == other_status == 0
    rows = re.findall(r"^ *\d+ +([\d.]+) +([\d.]+)$", output, re.M)
    curves = torch.tensor([list(map(float, row)) for row in rows])
    assert curves.shape == (15, 2)
    assert curves[-1, 0] < curves[0, 0] - 1
    torch.testing.assert_close(curves[:, 0], curves[:, 1], rtol=0, atol=1e-3)
