"""Ranks whose kernels are on one GPU at the same time, as they are under MPS."""

import contextlib
import os
import shutil
import subprocess
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from ranks import Pool, needs_gpu

import moeferry
from moeferry.bench import mps

pytestmark = needs_gpu
HIDDEN, TOKENS = 2880, 256
CONTROL = "nvidia-cuda-mps-control"


def compute_while_the_peers_wait(device):
    x = torch.randn(TOKENS, HIDDEN, device=device).bfloat16()
    weight = torch.randn(HIDDEN, HIDDEN, device=device).bfloat16()
    ids = torch.rand(TOKENS, 32, device=device).topk(4).indices
    shape = {"num_experts": 32, "hidden": HIDDEN, "top_k": 4, "max_tokens": TOKENS}
    with moeferry.Exchange(dist.group.WORLD, device=device, timeout=20, **shape) as ep:
        for num_sms in (0, 64):
            got = ep.dispatch(x, ids)
            if ep.rank == 0:
                time.sleep(0.2)
                # On Hopper, cuBLAS runs many of these sizes in clusters of 8 blocks.
                for rows in range(1, TOKENS):
                    x[:rows] @ weight
            out = ep.combine(got.x, got, reduction="at_home", num_sms=num_sms)
            ep.check()
            assert torch.equal(out, 4 * x)


@pytest.mark.skipif(shutil.which(CONTROL) is None, reason="MPS is not installed")
def test_waiting_ranks_leave_room_for_the_gemms_of_a_late_one():
    daemon = contextlib.nullcontext(dict(os.environ)) if mps.is_in_use() else mps.private_daemon()
    with daemon as environment, mock.patch.dict(os.environ, environment, clear=True):
        pool = Pool()
        try:
            pool.run(compute_while_the_peers_wait, device="cuda")
            servers = subprocess.check_output(CONTROL, input="get_server_list\n", text=True, timeout=30)
            assert servers.strip().isdigit(), "the ranks ran without MPS"
        finally:
            pool.stop()
