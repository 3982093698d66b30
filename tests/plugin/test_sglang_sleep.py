"""SGLang's release of memory puts the exchanges to sleep, if the user has asked for that."""

import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import moeferry

SOURCE = Path(__file__).parents[2] / "packages/plugin/_moeferry_plugin/sglang_sleep.py"


def hooks_with(setting, monkeypatch):
    hooks = {}
    stand_in = SimpleNamespace(
        HookType=SimpleNamespace(BEFORE="before", AFTER="after"),
        HookRegistry=SimpleNamespace(
            register=lambda target, hook, when: hooks.update({(when, target.rpartition(".")[2]): hook})
        ),
    )
    monkeypatch.setitem(sys.modules, "sglang.srt.plugins.hook_registry", stand_in)
    monkeypatch.setenv("MOEFERRY_SGLANG_SLEEP", setting)
    runpy.run_path(str(SOURCE))["register_hooks"]()
    return hooks


def test_it_is_off_by_default_and_refuses_other_values(monkeypatch):
    assert hooks_with("", monkeypatch) == {}
    with pytest.raises(SystemExit, match="0 or 1"):
        hooks_with("yes", monkeypatch)


def test_only_a_release_that_succeeds_puts_them_to_sleep(monkeypatch):
    hooks = hooks_with("1", monkeypatch)
    with moeferry.Exchange(moeferry.Group.threads(1)[0], arena_bytes=1 << 20) as ep:
        monkeypatch.setattr(moeferry._lifecycle, "EXCHANGES", {"only": ep})
        for success in (False, True):
            hooks["after", "release_memory_occupation"](
                SimpleNamespace(success=success), "manager", "request"
            )
            assert ep.asleep == success
        hooks["before", "resume_memory_occupation"]("manager", "request")
        assert not ep.asleep
