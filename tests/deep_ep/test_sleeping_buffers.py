"""A server's buffers give their memory back, and its graphs work again afterwards."""

from contract_batch import Batch, replayable
from ranks import on_devices
from test_faults import decode_step
from test_low_latency_callers import check_weighted_sum, make_buffer


@on_devices
def test_a_decode_step_outlasts_a_sleep(device):
    batch = Batch(device)
    buffer = make_buffer(batch)
    step = replayable(decode_step(buffer, batch), device)
    for _ in range(2):
        step().zero_()
        assert buffer.sleep() > 0
        buffer.wake()
        check_weighted_sum(batch, step())
