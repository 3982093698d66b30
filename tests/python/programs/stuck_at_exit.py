"""Rank 0 exits with a transfer stuck in Gloo, and rank 1 leaves while that interpreter is shutting down."""

import gc
import os
import sys
import time
import weakref

import torch
import torch.distributed as dist

import moeferry
import moeferry._torch.tensors

reader, writer = os.pipe()
child = os.fork()
rank = int(child == 0)


def round_trip(ep):
    x = torch.rand(2, 8)
    got = ep.dispatch(x, torch.arange(2)[:, None])
    assert torch.equal(ep.combine(got.x, got), x)


def open_and_destroy_the_group(store, **options):
    dist.init_process_group("gloo", init_method=f"file://{sys.argv[1]}{store}", rank=rank, world_size=2)
    group = weakref.ref(dist.group.WORLD)
    ep = moeferry.Exchange(group(), num_experts=2, arena_bytes=1 << 20, **options)
    dist.destroy_process_group()
    gc.collect()
    return ep, group() is not None


ep, group_is_kept = open_and_destroy_the_group("one")
assert not group_is_kept
round_trip(ep)
ep, group_is_kept = open_and_destroy_the_group("two", node=rank, timeout=2)
assert group_is_kept
round_trip(ep)


class LetsRankOneGo:
    # By then the modules have been emptied.
    def __del__(self, write=os.write, waitpid=os.waitpid, sleep=time.sleep, child=child, writer=writer):
        write(writer, b"x")
        status = waitpid(child, 0)[1]
        sleep(0.2)
        write(1, b"rank 1 ended with %d\n" % status)


if rank == 1:
    os.close(writer)
    os.read(reader, 1)
    os._exit(0)
try:
    round_trip(ep)
except moeferry.PeerTimeout:
    print("rank 0 timed out", flush=True)
# This is dropped after the exit handlers have run.
sys.at_shutdown = LetsRankOneGo()
