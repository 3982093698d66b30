"""For vLLM's ``--worker-cls``: its own worker, whose sleep mode also covers moeferry's memory."""

from typing import Any

from vllm.v1.worker import gpu_worker  # type: ignore[import-not-found]

import moeferry


class SleepingWorker(gpu_worker.Worker):  # type: ignore[misc]
    # moeferry sleeps first, so that vLLM's log counts its memory as no longer in use.
    def sleep(self, *args: Any, **kwargs: Any) -> None:
        moeferry.sleep_all()
        super().sleep(*args, **kwargs)

    def wake_up(self, *args: Any, **kwargs: Any) -> None:
        moeferry.wake_all()
        super().wake_up(*args, **kwargs)
