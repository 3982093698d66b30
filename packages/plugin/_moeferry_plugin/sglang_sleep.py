"""Lets SGLang's release and resumption of GPU memory cover moeferry's, if MOEFERRY_SGLANG_SLEEP is 1."""

import os
import sys
from typing import Any

_MANAGER = "sglang.srt.managers.scheduler_components.weight_updater.SchedulerWeightUpdaterManager"


def _sleep(result: Any, *args: Any, **kwargs: Any) -> None:
    import moeferry

    # SGLang refuses on all ranks together while it has requests.
    if result.success:
        moeferry.sleep_all()


def _wake(*args: Any, **kwargs: Any) -> None:
    import moeferry

    moeferry.wake_all()


def register_hooks() -> None:
    """Does nothing unless SGLang is loading its plug-ins."""
    hooks = sys.modules.get("sglang.srt.plugins.hook_registry")
    value = os.environ.get("MOEFERRY_SGLANG_SLEEP", "").strip()
    if hooks is None or value in ("", "0"):
        return
    if value != "1":
        # SGLang catches every Exception around a plug-in, and carries on.
        raise SystemExit(f'moeferry: MOEFERRY_SGLANG_SLEEP is "{value}"; it must be 0 or 1')
    hooks.HookRegistry.register(f"{_MANAGER}.release_memory_occupation", _sleep, hooks.HookType.AFTER)
    hooks.HookRegistry.register(f"{_MANAGER}.resume_memory_occupation", _wake, hooks.HookType.BEFORE)
