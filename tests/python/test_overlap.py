"""A combine that starts while the experts still write its rows."""

import contextlib
import threading
import time

import pytest
import torch
import torch.distributed as dist
from batches import MAX_TOKENS, Batch, open_exchange, run_sign_experts, same, sign_of
from ranks import on, on_devices, on_one_node, on_ranks

import moeferry

NAN = float("nan")


class Gemm:
    """Stands for a GEMM that writes runs of `rows` rows in order, and signals only those that hold tokens."""

    def __init__(self, ep, got, rows):
        self.answers, self.counts, self.rows = (
            run_sign_experts(got, ep.local_experts),
            got.counts.tolist(),
            rows,
        )
        experts, capacity, _ = got.x.shape
        self.out = torch.full_like(self.answers, NAN)
        self.poison = self.out.clone()
        # One short of the value that releases a run.
        self.counters = torch.full((experts, -(-capacity // rows)), 2, dtype=torch.int32, device=ep.device)
        self.signals, self.done = moeferry.Signals(self.counters, 3, rows), self.counters + 1
        # Streams of one priority can share a hardware queue, in which these copies would follow the combine.
        self.stream = torch.cuda.Stream(priority=-1) if self.out.is_cuda else None
        if self.stream:
            torch.cuda.synchronize()

    @contextlib.contextmanager
    def running(self, pause=0.002, reuses_rows=False):
        thread = threading.Thread(target=self._run, args=(pause, reuses_rows))
        thread.start()
        yield
        thread.join()

    def _run(self, pause, reuses_rows):
        # Plain copies load no kernel, which would wait for the combine.
        with torch.cuda.stream(self.stream):
            written = None
            for expert, count in enumerate(self.counts):
                for run, first in enumerate(range(0, count, self.rows)):
                    time.sleep(pause)
                    if reuses_rows and written is not None:
                        self.out[written].copy_(self.poison[written])
                    written = expert, slice(first, first + self.rows)
                    self.out[written].copy_(self.answers[written])
                    self.counters[expert, run].copy_(self.done[expert, run])


def dispatch(ep, **sizes):
    batch = Batch(ep, **sizes)
    return batch, ep.dispatch(*batch.arguments, layout="slab")


@pytest.mark.parametrize("reduction", ["at_home", "per_rank"])
@on_devices
def test_no_row_is_read_before_its_signal(device, reduction):
    with open_exchange(device, split_tokens=MAX_TOKENS) as ep:
        batch, got = dispatch(ep)
        # A caller may overwrite the counts.
        gemms = [Gemm(ep, got, rows) for rows in (4, 5, got.x.shape[1])]
        got.counts.zero_()
        for gemm, split, num_sms in zip(gemms, (True, False, True), (4, 0, 3), strict=True):
            options = {"reduction": reduction, "signals": gemm.signals, "num_sms": num_sms, "bias": batch.x}
            with gemm.running():
                call = ep.start_combine if split else ep.combine
                out = call(gemm.out, got, topk_weights=batch.weights, **options)
                out = out.finish() if split else out
            # A copy to the host waits inside the driver, where it can hold up the other thread's launches.
            same(out, batch.combined(sign_of) + batch.x.cpu())


@on_one_node
def test_an_experts_rows_leave_before_the_next_signal_is_set(device):
    """Each expert's rows are destroyed before the next signal. A busy machine gets longer pauses."""
    with open_exchange(device, split_tokens=MAX_TOKENS) as ep:
        batch, got = dispatch(ep)
        assert sum(count > 0 for count in got.host_counts) > 1
        for pause in (0.02, 0.2, 2):
            gemm = Gemm(ep, got, got.x.shape[1])
            with gemm.running(pause, reuses_rows=True):
                out = ep.start_combine(gemm.out, got, reduction="at_home", signals=gemm.signals).finish()
            too_late = out.isnan().any().int().cpu()
            dist.all_reduce(too_late)
            if not too_late:
                break
        same(out, batch.combined(sign_of))


@on("cpu", "cpu:aba")
def test_a_signal_that_never_comes_is_a_timeout_of_its_rank(device):
    with contextlib.closing(open_exchange(device, split_tokens=MAX_TOKENS, timeout=3)) as ep:
        _, got = dispatch(ep)
        gemm = Gemm(ep, got, 4)
        gemm.counters += ep.rank != 1
        with pytest.raises(moeferry.Error, match="rank 1") as caught:
            ep.start_combine(gemm.out, got, reduction="at_home", signals=gemm.signals).finish()
        assert caught.value.ranks == [1]


@on_ranks
def test_combines_that_break_a_compiled_graph():
    with open_exchange("cpu", split_tokens=MAX_TOKENS) as ep:
        batch, got = dispatch(ep)
        gemm = Gemm(ep, got, 4)

        def layer(y):
            whole = ep.combine(y, got, signals=gemm.signals)
            return whole, ep.start_combine(y, got, topk_weights=batch.weights).finish()

        with gemm.running():
            for out in torch.compile(layer, backend="eager")(gemm.out):
                same(out, batch.combined(sign_of))


@on_ranks
def test_what_signals_refuse():
    with open_exchange("cpu") as ep:
        batch, got = dispatch(ep)
        gemm = Gemm(ep, got, 4)
        y, signals = gemm.answers, gemm.signals._replace(value=1)
        for words, rows, handle, given in [
            ("slab layout", *[(other := ep.dispatch(*batch.arguments)).x, other], signals),
            ("shape of signals|signals has", y, got, signals._replace(rows=3)),
            ("dtype of signals", y, got, signals._replace(counters=gemm.counters.float())),
            ("value of the signals", y, got, signals._replace(value=0)),
            ("moeferry.Signals", y, got, gemm.counters),
            ("x must be writable", y[:, :, ::2], got, signals),
            ("signals must be writable", y, got, signals._replace(counters=gemm.counters.T.contiguous().T)),
            ("not differentiable", y.clone().requires_grad_(), got, signals),
        ]:
            with pytest.raises(moeferry.InvalidArgument, match=words):
                ep.combine(rows, handle, signals=given)
        same(ep.combine(y, got, signals=signals), batch.combined(sign_of))
