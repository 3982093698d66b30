"""What carries bytes between CPU nodes: Gloo, mpi4py, or the caller's own function."""

import collections
import contextlib
import itertools
import queue
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from batches import Batch, open_exchange, same
from ranks import on, run_python
from test_lifecycle import SIZES, each
from test_lifecycle import round_trip as numpy_round_trip
from test_nodes import round_trip

import moeferry
from moeferry._torch.gloo import GlooNetwork

PROGRAMS = Path(__file__).parent / "programs"


def group_still_works():
    total = torch.ones(1)
    dist.all_reduce(total)
    assert total == dist.get_world_size()


@on("cpu:aabb")
def test_two_exchanges_and_the_callers_traffic_do_not_mix(device):
    rank, across = dist.get_rank(), (dist.get_rank() + 2) % 4
    with open_exchange(device) as first, open_exchange(device) as second:
        note = torch.zeros(1)
        noted = dist.irecv(note, across)

        def work(job):
            for seed in range(5):
                round_trip(job[0], seed=seed, hidden=job[1])

        # The two nodes start them in opposite orders.
        each(work, [(first, 8), (second, 100)][:: 1 if rank < 2 else -1])
        dist.send(torch.tensor([rank + 1.0]), across)
        noted.wait()
        assert note == across + 1


@on("cpu:aabb")
def test_subgroups(device):
    odd_and_even = [dist.new_group([0, 2]), dist.new_group([1, 3])]
    mine, other = odd_and_even[:: 1 if dist.get_rank() % 2 == 0 else -1]
    with moeferry.Exchange(mine, **SIZES, timeout=20) as ep:
        assert ep.topology == moeferry.Topology("ab", "host")
        numpy_round_trip(ep)
    with pytest.raises(moeferry.InvalidArgument, match="not a member"):
        moeferry.Exchange(other, **SIZES)
    dist.destroy_process_group(mine)


@pytest.mark.parametrize("how", ["timeout", "abort", "ctrl-c"])
@on("cpu:aabb")
def test_a_stuck_peer_holds_up_nobody_and_spares_the_group(device, how):
    with open_exchange(device, timeout=2 if how == "timeout" else 20) as ep:
        batch = Batch(ep)
        previous = signal.signal(signal.SIGINT, signal.default_int_handler)
        if ep.rank == 0 and how != "timeout":
            act = ep.abort if how == "abort" else lambda: signal.raise_signal(signal.SIGINT)
            threading.Timer(0.2, act).start()
        expected = moeferry.PeerTimeout if how == "timeout" else moeferry.Aborted
        # Rank 2 never comes, so rank 0's transfers stay in Gloo.
        if ep.rank != 2:
            with pytest.raises(KeyboardInterrupt if how == "ctrl-c" and ep.rank == 0 else expected) as caught:
                ep.dispatch(*batch.arguments)
            assert getattr(caught.value, "ranks", [0]) == [2 if how == "timeout" else 0]
        signal.signal(signal.SIGINT, previous)
        group_still_works()
        ep.abort()
    with open_exchange(device) as ep:
        round_trip(ep)


@on("cpu:aabb")
def test_an_abandoned_transfer_may_still_be_matched(device):
    """Gloo would jam the connection if the bytes or their work had gone."""
    network = GlooNetwork(dist.group.WORLD)
    rank, data = dist.get_rank(), torch.full((1 << 20,), dist.get_rank(), dtype=torch.uint8)
    if rank == 0:
        assert not network(7, [(2, data.clone().numpy() + 5)], [])(0.01)
    dist.barrier()
    if rank == 2:
        assert network(7, [], [(0, data.numpy())])(20)
        same(data, torch.full_like(data, 5))
    group_still_works()


@on("cpu:aabb")
def test_a_group_without_gloo_on_the_cpu_is_refused(device):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, "get_backend_config", lambda group: "cuda:nccl")
        group = moeferry.Group.from_torch()
        # There may be no GPU, so the all-gather itself stays on the CPU.
        patch.setattr(torch.Tensor, "to", lambda tensor, device: tensor)
        with pytest.raises(moeferry.InvalidArgument, match=r"has cuda:nccl.*new_group\(backend='gloo'\)"):
            moeferry.Exchange(group, **SIZES)


def open_two_nodes(network_of):
    def open_rank(group):
        if network_of is not None:
            group.set_network(network_of(group.rank))
        return moeferry.Exchange(group, **SIZES, node=group.rank, timeout=20)

    return each(open_rank, moeferry.Group.threads(2))


class Queues:
    """A network between two threads."""

    def __init__(self):
        self.links = {(0, 1): queue.SimpleQueue(), (1, 0): queue.SimpleQueue()}
        self.sent = collections.Counter()
        self.before_wait = lambda rank: None

    def network_of(self, rank):
        def start(channel, sends, receives):
            for peer, data in sends:
                self.links[rank, peer].put(data.copy())
                self.sent[rank] += len(data)
            missing = list(receives)

            def wait(seconds):
                self.before_wait(rank)
                with contextlib.suppress(queue.Empty):
                    while missing:
                        peer, data = missing[0]
                        data[:] = self.links[peer, rank].get(timeout=seconds)
                        del missing[0]
                return not missing

            return wait

        return start


def test_the_callers_own_network():
    queues = Queues()
    exchanges = open_two_nodes(queues.network_of)
    each(numpy_round_trip, exchanges)
    assert [ep.stats().network_bytes for ep in exchanges] == [queues.sent[0], queues.sent[1]]


def test_ctrl_c_inside_the_network_is_not_lost_when_the_bytes_have_arrived():
    queues = Queues()
    main, peer = open_two_nodes(queues.network_of)
    waits = itertools.count()

    def press_once(rank):
        if rank == 0 and next(waits) == 1:
            raise KeyboardInterrupt

    queues.before_wait = press_once
    with ThreadPoolExecutor(1) as thread:
        peers_calls = thread.submit(numpy_round_trip, peer)
        with pytest.raises(KeyboardInterrupt):
            numpy_round_trip(main)
        assert isinstance(peers_calls.exception(), moeferry.Aborted)


def test_a_missing_or_faulty_network_is_named():
    with pytest.raises(moeferry.InvalidArgument, match="pass network="):
        open_two_nodes(None)

    def fails(ep):
        with pytest.raises(moeferry.Error) as caught:
            numpy_round_trip(ep)
        return str(caught.value)

    errors = each(fails, open_two_nodes(lambda rank: lambda *transfers: 1 / 0))
    assert any("ZeroDivisionError: division by zero" in error for error in errors), errors


def test_the_end_of_a_process_group_and_of_the_interpreter(tmp_path):
    result = run_python(PROGRAMS / "stuck_at_exit.py", tmp_path / "store")
    assert sorted(result.stdout.splitlines()) == ["rank 0 timed out", "rank 1 ended with 0"]
    assert "terminate" not in result.stderr


def test_mpi4py(monkeypatch):
    pytest.importorskip("mpi4py")
    if shutil.which("mpirun") is None:
        pytest.skip("no mpirun")
    for name in ("ALLOW_RUN_AS_ROOT", "ALLOW_RUN_AS_ROOT_CONFIRM", "MCA_rmaps_base_oversubscribe"):
        monkeypatch.setenv(f"OMPI_{name}", "1")
    monkeypatch.setenv("OMPI_MCA_mpi_yield_when_idle", "1")
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
    monkeypatch.setenv("PRTE_MCA_rmaps_default_mapping_policy", ":oversubscribe")
    output = run_python("-m", "mpi4py", PROGRAMS / "over_mpi.py", launcher=["mpirun", "-n", "4"]).stdout
    assert output.count("passed") == 4
