"""Two nodes of two ranks over mpi4py, under mpirun."""

import numpy as np
from mpi4py import MPI

import moeferry
from moeferry import _mpi

world = MPI.COMM_WORLD
rank = world.Get_rank()
options = {"num_experts": 4, "hidden": 2880, "top_k": 2, "max_tokens": 64, "dtype": "float32"}
x = np.random.default_rng(rank).standard_normal((64, 2880), np.float32)
ids = np.random.default_rng(rank).random((64, 4)).argsort()[:, :2]


def round_trip(ep):
    got = ep.dispatch(x, ids)
    y = got.x * np.repeat(ep.local_experts, got.host_counts)[:, None].astype(np.float32)
    np.testing.assert_allclose(ep.combine(y, got), x * ids.sum(1, keepdims=True), rtol=1e-6)


# The caller's wildcard receive must get none of the exchange's messages.
note = np.zeros(1, np.int64)
noted = world.Irecv(note, MPI.ANY_SOURCE, MPI.ANY_TAG)
_mpi._MOST_BYTES = 100_000

with moeferry.Exchange(world, **options, node=rank // 2, timeout=30) as ep:
    assert ep.topology == moeferry.Topology("aabb", "host")
    round_trip(ep)
    world.Barrier()
    if rank == 3:
        ep.abort()
    else:
        try:
            round_trip(ep)
            raise AssertionError("a call without rank 3 succeeded")
        except moeferry.Aborted as error:
            assert error.ranks == [3]

# Transfers that the abort has left behind must not reach the next exchange.
with moeferry.Exchange(world, **options, node=rank % 2, timeout=30) as ep:
    round_trip(ep)

world.Send(np.array([rank + 1]), rank ^ 1)
noted.Wait()
assert note == (rank ^ 1) + 1
print("passed")
