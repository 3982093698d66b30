"""python -m moeferry.report, on the CPU back end."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys

import pytest

from moeferry.report import __main__ as command
from moeferry.report import allowed
from moeferry.report.step import Outcome, run_step
from moeferry.report.words import in_own_words

QUICK = ("--device=cpu", "--seconds=1", "--tokens=2", "--hidden=128")
WITHOUT_TORCH = (
    "import runpy, sys; sys.modules['torch'] = None; runpy.run_module('moeferry.report', None, '__main__')"
)


@pytest.fixture
def python(binary, tmp_path):
    def run(*arguments, status, **variables):
        env = os.environ | {"PATH": f"{binary.parent}:{os.environ['PATH']}"} | variables
        done = subprocess.run(
            [sys.executable, *arguments], cwd=tmp_path, env=env, capture_output=True, text=True, timeout=600
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done

    return run


def test_two_nodes_under_torchrun_give_one_report(python, tmp_path):
    torchrun = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2")
    script = 'MOEFERRY_NODE_ID=hush-$RANK LOCAL_RANK=0 exec "$0" -m moeferry.report "$@"'
    rank = ("--no-python", "sh", "-c", script, sys.executable, *QUICK)
    python(*torchrun, *rank, status=0, GLOO_SOCKET_IFNAME="lo", HF_TOKEN="hush", MOEFERRY_TIMEOUT="300")

    text = (tmp_path / "moeferry-report.json").read_text()
    assert "hush" not in text and sys.prefix not in text and f'"{socket.gethostname()}"' not in text
    selftest, benchmark, doctor = map(json.loads(text).get, ("selftest", "benchmark", "doctor"))
    assert (selftest["verdict"], selftest["exit_statuses"]) == ("ok", [0, 0])
    assert selftest["topology"] == {"nodes": [{"ranks": [0]}, {"ranks": [1]}], "between_nodes": "host"}
    assert selftest["checks"][-1]["name"] == "soak" and selftest["soak_round_trips"] > 0
    assert {"moeferry, Python", "all_to_all_single"} <= {row["name"] for row in benchmark["rows"]}
    assert all(row["dispatch_us"] > 0 and row["nodes"] == 2 for row in benchmark["rows"])
    assert [node["first_rank"] for node in doctor["nodes"]] == [0, 1]
    assert all(node["node"]["kernel"] for node in doctor["nodes"])
    assert doctor["nodes"][1]["settings"]["MOEFERRY_TIMEOUT"] == "300"


def test_a_failure_is_whole_on_the_terminal_and_has_no_secret_in_the_report(python, tmp_path):
    done = python("-c", WITHOUT_TORCH, *QUICK, "--output=mine.json", status=1, MOEFERRY_CPU_ISA="hush")
    assert "hush" in done.stdout
    assert done.stdout.splitlines()[-1].startswith(
        "Wrote mine.json (selftest: failed, benchmark: failed, doctor: "
    )
    text = (tmp_path / "mine.json").read_text()
    assert "hush" not in text
    report = json.loads(text)
    assert report["selftest"]["verdict"] == report["benchmark"]["verdict"] == "failed"
    assert 'MOEFERRY_CPU_ISA is "*"; it must be' in report["selftest"]["checks"][0]["failure"]
    assert report["doctor"]["nodes"][0]["settings"]["MOEFERRY_CPU_ISA"] == "*"


@pytest.mark.parametrize(
    ("arguments", "variables", "reason"),
    [
        (["--seconds=0"], {}, "not a whole number from 1"),
        (["--output=absent/report.json"], {}, "cannot be written"),
        (["--output=."], {}, "cannot be written"),
        ([], {"SLURM_STEP_NUM_TASKS": "16"}, "one torchrun on each node"),
    ],
)
def test_wrong_usage_is_refused_before_any_step(python, tmp_path, arguments, variables, reason):
    assert reason in python("-m", "moeferry.report", *arguments, status=2, **variables).stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "private",
    [
        "gpu-17.hush.example",
        "hushnode17",
        "10.1.2.3",
        "10.1.2.3:29500",
        "10-1-2-3",
        "fe80::1%eth0",
        "aa:bb:cc:dd:ee:ff",
        "/home/rank/timeout",
        "https://rank:timeout@host",
        "hf_hushHushHush",
        "123456789012",
        "hüsh",
    ],
)
def test_a_message_keeps_only_our_words_and_numbers(private):
    message = "ranks 0-3 ({}): Connection refused after 1.5 s\n    in seed=1007 top_k=4 tokens=7,0,"
    assert in_own_words(message.format(private)) == message.format("*")


@pytest.mark.parametrize("private", ["73914026", "timeout", "rank,7", "no such file"])
def test_a_variables_value_stays_out_even_if_it_is_a_number_or_our_own_words(monkeypatch, private):
    message = 'rank 1: "{}": Connection refused'
    assert in_own_words(message.format(private)) == message.format(private)
    monkeypatch.setenv("A_PASSWORD", private)
    assert in_own_words(message.format(private)) == message.format("*")


def test_so_do_the_names_of_the_host_and_the_user(monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "host.example")
    monkeypatch.setenv("LOGNAME", "top")
    assert in_own_words("rank 1 (host) of top: refused") == "rank 1 (*) of * refused"


def test_a_setting_is_shown_only_with_a_value_that_it_can_take(monkeypatch):
    given = {
        "MOEFERRY_POOL_BYTES": "17179869184",
        "MOEFERRY_TRANSPORT": "timeout",
        "NCCL_P2P_DISABLE": "7391",
    }
    for name, value in given.items():
        monkeypatch.setenv(name, value)
    assert [allowed.settings()[name] for name in given] == ["17179869184", "*", "*"]


SOAKED = {"soak_round_trips": 3, "ranks": 2, "device": "cpu", "hardware": "a CPU"}
FINE = {
    "selftest": Outcome(0, SOAKED),
    "benchmark": Outcome(0, {"rows": [{"name": "moeferry, Python"}]}),
    "doctor": Outcome(0, {"findings": []}),
}


@pytest.mark.parametrize(
    ("step", "outcome", "verdict", "status"),
    [
        ("selftest", FINE["selftest"], "ok", 0),
        ("selftest", Outcome(0, None), "failed", 1),
        ("selftest", Outcome(0, SOAKED | {"soak_round_trips": 0}), "failed", 1),
        ("selftest", Outcome(None, SOAKED), "timed out", 1),
        ("benchmark", Outcome(0, {"rows": [{"name": "all_to_all_single"}]}), "failed", 1),
        ("doctor", Outcome(1, {"findings": [{"id": "node.no-gpu"}]}), "found errors", 0),
        ("doctor", Outcome(1, None), "failed", 1),
        ("doctor", Outcome(-11, None), "failed", 1),
        ("doctor", Outcome(None, None), "timed out", 1),
    ],
)
def test_only_steps_that_ran_to_their_end_pass(monkeypatch, tmp_path, step, outcome, verdict, status):
    outcomes = iter((FINE | {step: outcome}).values())
    monkeypatch.setattr(command, "run_step", lambda *arguments: next(outcomes))
    assert command.main([f"--output={tmp_path}/report.json"]) == status
    assert json.loads((tmp_path / "report.json").read_text())[step]["verdict"] == verdict


def test_a_benchmark_of_three_ranks_that_crashes_keeps_its_rows(monkeypatch, tmp_path):
    def crash(arguments, *_):
        if arguments[0] == "moeferry.bench":
            options = dict(each.split("=", 1) for each in arguments[1:])
            assert int(options["--experts"]) % 3 == 0
            with open(options["--output"], "w") as saved:
                json.dump(FINE["benchmark"].printed, saved)
        return Outcome(-11, None)

    monkeypatch.setattr(command, "run_step", crash)
    assert command.main(["--ranks=3", f"--output={tmp_path}/report.json"]) == 1
    benchmark = json.loads((tmp_path / "report.json").read_text())["benchmark"]
    assert benchmark == {"verdict": "failed", "exit_statuses": [-11], "rows": [{"name": "moeferry, Python"}]}


def test_only_listed_fields_of_the_listed_form_pass():
    printed = {
        "new": "hush",
        "findings": [{"id": "libs.shadowed", "message": "hush", "where": {"path": "hush"}}],
        "libs": {"libraries": [{"path": "hush", "version": "2.28.9-hush"}], "resolutions": "hush"},
        "node": {"kernel": "6.8.0-hush", "locked_memory_bytes": "hush"},
    }
    assert allowed.select(allowed.DOCTOR, printed) == {
        "findings": [{"id": "libs.shadowed", "where": None}],
        "libs": {"libraries": [{"version": "2.28.9"}], "resolutions": None},
        "node": {"kernel": "6.8.0", "locked_memory_bytes": None},
    }


@pytest.mark.parametrize(
    ("program", "deadline", "outcome"),
    [
        ("print('NCCL INFO {\\n{\\n  \"ranks\": 2\\n}\\nNCCL INFO bye')", 600, (0, {"ranks": 2})),
        ("import os; print('{', flush=True); os.kill(os.getpid(), 9)", 600, (-9, None)),
        ("import signal; signal.pause()", 0.01, (None, None)),
    ],
    ids=["among logs", "crash", "hang"],
)
def test_a_step_has_an_outcome_whatever_it_does(tmp_path, program, deadline, outcome):
    (tmp_path / "step.py").write_text(program)
    assert run_step(["step"], os.environ | {"PYTHONPATH": str(tmp_path)}, deadline) == outcome


@pytest.mark.parametrize("killed", ["step", "report"])
def test_no_process_outlives_a_kill(tmp_path, killed):
    """All of them inherit the standard error, which therefore ends with the last."""
    programs = {
        "step": "subprocess.Popen(['sleep', '600']); os.kill(os.getpid(), 9)",
        "report": "os.kill(os.getppid(), 9); signal.pause()",
    }
    (tmp_path / "step.py").write_text(
        f"import os, signal, subprocess; open('group', 'w').write(str(os.getpgrp())); {programs[killed]}"
    )
    report = "import os; from moeferry.report.step import run_step; run_step(['step'], dict(os.environ), 600)"
    try:
        done = subprocess.run(
            [sys.executable, "-c", report],
            cwd=tmp_path,
            stderr=subprocess.PIPE,
            timeout=120,
            start_new_session=True,
        )
    finally:
        with contextlib.suppress(ProcessLookupError):  # The watcher waits out its grace.
            os.killpg(int((tmp_path / "group").read_text()), signal.SIGKILL)
    assert (done.returncode, done.stderr) == (-9 if killed == "report" else 0, b"")
