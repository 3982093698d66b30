"""`overlay`: every copy is replaced, and no original is ever lost."""

import fcntl
import itertools
import os
import shutil
import subprocess

import pytest
from doctor_cli import doctor, run, tool
from standins import NEW_COMMIT, SITE, aws_ofi, build, efa_image, link, nccl, rccl, rocm_image, runpath, write

COPIES = [
    "opt/rocm/lib/librccl.so.1.0",
    f"{SITE}/_rocm_sdk_libraries/lib/librccl.so.1",
    f"{SITE}/torch/lib/librccl.so.1",
]


@pytest.fixture
def root(tmp_path):
    return rocm_image(
        tmp_path / "image", system=rccl("1111111"), bundled=rccl("2222222"), wheel=rccl("3333333")
    )


@pytest.fixture
def candidate(tmp_path):
    return write(tmp_path / "librccl.so.1.0", rccl(NEW_COMMIT))


def snapshot(root):
    paths = (path for path in root.rglob("*") if not path.is_dir())
    return {
        path: os.readlink(path) if path.is_symlink() else (path.read_bytes(), path.stat().st_mode)
        for path in paths
    }


def contents(root):
    return [(root / path).read_bytes() for path in COPIES]


def undo(root, **options):
    return doctor("overlay", "--undo", "--root", root, **options)


def tampered(call, action):
    return [tool("strace"), "-qq", "-o", os.devnull, "-e", f"trace={call}", "-e", f"inject={call}:{action}"]


def test_without_apply_only_the_plan_is_shown(root, candidate):
    before = snapshot(root)
    report = doctor("overlay", candidate, "--root", root)
    report.assert_passes()
    assert [(step["path"], step["action"]) for step in report["overlay"]["steps"]] == [
        ("/" + path, "replace") for path in COPIES
    ]
    assert not report["overlay"]["applied"]
    assert snapshot(root) == before


def test_apply_gate_repeat_and_undo(root, candidate, tmp_path):
    (root / COPIES[0]).chmod(0o444)
    os.link(root / COPIES[1], tmp_path / "package-cache")
    before = snapshot(root)
    report = doctor(
        "overlay", candidate, "--root", root, "--apply", "--expect-commit", NEW_COMMIT, "--strict"
    )
    report.assert_passes()
    assert contents(root) == [rccl(NEW_COMMIT)] * 3
    assert {each["commit"] for each in report.libraries.values()} == {NEW_COMMIT}
    assert (root / COPIES[0]).stat().st_mode & 0o777 == 0o444
    assert (root / "opt/rocm/lib/librccl.so.1").is_symlink()
    assert (tmp_path / "package-cache").read_bytes() == rccl("3333333")

    again = doctor("overlay", candidate, "--root", root, "--apply")
    assert {step["action"] for step in again["overlay"]["steps"]} == {"keep"}
    doctor("overlay", write(candidate, rccl("4444444")), "--root", root, "--apply").assert_passes()
    undo(root).assert_passes()
    assert snapshot(root) == before
    undo(root).assert_fails("overlay.nothing-to-undo")


@pytest.mark.parametrize("call", ["write", "fsync", "/^link", "/^rename"])
@pytest.mark.parametrize("action", ["signal=KILL", "error=ENOSPC"])
def test_an_overlay_may_be_cut_off_at_any_system_call(root, candidate, call, action):
    before, originals = snapshot(root), contents(root)
    command = ("overlay", candidate, "--root", root, "--apply")
    for count in itertools.count(1):
        for finishes_first in (False, True):
            status = run(*command, wrapper=tampered(call, f"{action}:when={count}")).returncode
            assert all(
                now in (old, rccl(NEW_COMMIT)) for now, old in zip(contents(root), originals, strict=True)
            )
            if finishes_first:
                doctor(*command).assert_passes()
                assert contents(root) == [rccl(NEW_COMMIT)] * 3
            assert undo(root).errors <= {"overlay.nothing-to-undo"}
            assert snapshot(root) == before, count
        if status == 0 and count > len(COPIES):
            break
        assert count < 50


@pytest.mark.parametrize("call", ["write", "fsync", "/^rename", "/^unlink"])
def test_an_undo_may_be_cut_off_at_any_system_call(root, candidate, call):
    before = snapshot(root)
    for count in itertools.count(1):
        doctor("overlay", candidate, "--root", root, "--apply").assert_passes()
        status = run(
            "overlay", "--undo", "--root", root, wrapper=tampered(call, f"signal=KILL:when={count}")
        ).returncode
        assert undo(root).errors <= {"overlay.nothing-to-undo"}
        assert snapshot(root) == before, count
        if status == 0:
            break
        assert count < 50
    assert count > 1


def test_a_full_disk_changes_no_library(root, candidate):
    before = snapshot(root)
    report = doctor(
        "overlay", candidate, "--root", root, "--apply", wrapper=tampered("write", "error=ENOSPC:when=3")
    )
    report.assert_unusable("No space left on device. No library was changed")
    assert snapshot(root) == before


def test_undo_keeps_a_file_that_was_installed_since(root, candidate):
    originals = contents(root)
    doctor("overlay", candidate, "--root", root, "--apply").assert_passes()
    write(root / COPIES[2], rccl("5555555"))
    undo(root).assert_fails("overlay.undo-conflict")
    assert contents(root) == [*originals[:2], rccl("5555555")]
    (root / COPIES[2]).unlink()
    undo(root).assert_passes()
    assert contents(root) == originals


def test_dependencies_must_resolve_from_every_place(root, candidate):
    before = contents(root)
    write(candidate, rccl(NEW_COMMIT, runpath("$ORIGIN"), needs=("libamdhip64.so.7",)))
    write(root / "opt/rocm/lib/libamdhip64.so.7", build(""))
    report = doctor("overlay", candidate, "--root", root, "--apply")
    report.assert_fails("overlay.unresolved")
    assert [each["message"] for each in report["findings"]] == [
        f"The library would not load from /{path}." for path in COPIES[1:]
    ]
    assert contents(root) == before
    doctor(
        "overlay", candidate, "--root", root, "--apply", "--env", "LD_LIBRARY_PATH=/opt/rocm/lib"
    ).assert_passes()


def test_add_needed_supplies_missing_symbols(root, candidate):
    content = rccl(NEW_COMMIT, code="int rsmi_init(); int start() { return rsmi_init(); }")
    write(candidate, content)
    smi = write(root / "usr/lib/librocm_smi64.so.1", build("int rsmi_init() { return 0; }"))
    command = ("overlay", candidate, "--root", root, "--apply")
    report = doctor(*command)
    report.assert_fails("overlay.unresolved")
    assert "rsmi_init" in report.evidence("overlay.unresolved")
    doctor(*command, "--add-needed", smi.name, env={"PATH": "/absent"}).assert_unusable("runs patchelf")

    doctor(*command, "--add-needed", smi.name, "--expect-commit", NEW_COMMIT).assert_passes()
    assert candidate.read_bytes() == content
    env = {"LD_PRELOAD": root / COPIES[1], "LD_BIND_NOW": "1", "LD_LIBRARY_PATH": smi.parent}
    loaded = subprocess.run(
        [tool("cat"), "/proc/self/maps"], env=env, capture_output=True, text=True, check=True
    )
    assert str(smi) in loaded.stdout


def test_the_wrong_candidate_changes_nothing(root, candidate):
    before = snapshot(root)
    command = ("overlay", candidate, "--root", root, "--apply")
    doctor(*command, "--expect-commit", "7654321").assert_fails("libs.commit-mismatch")
    for_powerpc = rccl()[:18] + b"\x15\0" + rccl()[20:]
    for content in (nccl(), for_powerpc):
        other = write(candidate.with_name("new"), content)
        doctor("overlay", other, *command[2:]).assert_fails("overlay.nothing-to-replace")
    doctor("overlay", write(candidate.with_name("libz.so"), build("")), *command[2:]).assert_unusable(
        "not NCCL"
    )
    write(candidate, rccl()[:1000])
    doctor(*command).assert_unusable("truncated")
    assert snapshot(root) == before


def test_an_unreadable_or_embedded_copy_stops_the_overlay(root, candidate):
    before = contents(root)
    command = ("overlay", candidate, "--root", root, "--apply")
    write(root / "srv/librccl.so", "damaged")
    doctor(*command).assert_unusable("/srv/librccl.so: not an ELF file")
    shutil.rmtree(root / "srv")
    write(root / "srv/libtorch_hip.so", build('const char* banner = "RCCL version : 2.21.5";'))
    doctor(*command).assert_fails("overlay.embedded-copy")
    assert contents(root) == before


def test_nothing_outside_the_root_is_written(root, candidate, tmp_path):
    outside = tmp_path / "outside"
    link(root / "usr/lib/librccl.so.1", write(outside / "librccl.so.1", rccl()))
    link(root / "var", outside)
    (root / outside.relative_to("/")).mkdir(parents=True)
    before = snapshot(outside)
    doctor("overlay", candidate, "--root", root, "--apply").assert_passes()
    assert snapshot(outside) == before
    undo(root).assert_passes()
    assert snapshot(outside) == before


def test_a_plugin_replaces_only_its_namesakes(tmp_path):
    root = efa_image(tmp_path / "image", aws_ofi("1.20.0"))
    other = write(root / "usr/lib/libnccl-tuner.so", build("char ncclTunerPlugin_v6[8];"))
    before = other.read_bytes()
    candidate = write(tmp_path / "libnccl-net-ofi.so", aws_ofi())
    gate = ("--env", "NCCL_NET_PLUGIN=ofi", "--require", "gin:14")
    doctor("overlay", candidate, "--root", root, "--apply", *gate).assert_passes()
    assert other.read_bytes() == before


def test_two_overlays_do_not_run_at_once(root, candidate):
    descriptor = os.open(root, os.O_RDONLY)
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    doctor("overlay", candidate, "--root", root, "--apply").assert_unusable("another overlay is at work")
    os.close(descriptor)
