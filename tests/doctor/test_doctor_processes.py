"""`libs --pid` and `run`, on live processes that map the stand-ins."""

import contextlib
import signal
import subprocess

import pytest
from doctor_cli import BARE_ENVIRONMENT, BINARY, doctor, run
from sample_logs import Rank, as_bytes, healthy, plugin_fell_back, teardown
from standins import NEW_COMMIT, aws_ofi, build, efa_node, nccl, populate, write

COMMIT = "4883296"
COUNTERS = "sys/class/infiniband/rdmap85s0/ports/1/hw_counters"
# Maps its arguments and stays until its input ends. With UNTIL_SEEN it waits for the doctor to read each.
RANK = r"""
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/inotify.h>
#include <unistd.h>
int main(int count, char** paths) {
  for (int i = 1; i < count; ++i) {
    char event[256];
    int closes = inotify_init();
    inotify_add_watch(closes, paths[i], IN_CLOSE_NOWRITE);
    if (!dlopen(paths[i], RTLD_NOW)) return 1;
    // The loader's mapping keeps its own handle open, so a close can only be the doctor's.
    if (getenv("UNTIL_SEEN") && read(closes, event, sizeof event) <= 0) return 1;
  }
  puts("mapped");
  fflush(stdout);
  return getchar() != EOF;
}
"""


@pytest.fixture
def job(tmp_path):
    files = {"libnccl.so.2": nccl("2.32.3", commit=COMMIT), "libnccl-net-ofi.so": aws_ofi()}
    return populate(efa_node(tmp_path), files | {"rank": build(RANK, "-ldl", program=True)})


@contextlib.contextmanager
def live_rank(job, *libraries, env=None):
    command = [job / "rank", *(job / name for name in libraries)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env or {}) as process:
        assert process.stdout.readline() == b"mapped\n"
        yield process.pid


def run_script(job, lines, script="", *arguments, **options):
    write(job / "log", as_bytes(lines))
    whole = f"UNTIL_SEEN=1 ./rank ./libnccl.so.2 ./libnccl-net-ofi.so; cat log; {script}"
    return doctor("run", "--node-root", job, *arguments, "--", "sh", "-c", whole, cwd=job, **options)


def test_a_process_shows_what_it_really_mapped(job):
    with live_rank(job, "libnccl.so.2", "libnccl-net-ofi.so") as pid:
        report = doctor("libs", "--pid", pid, "--expect-commit", COMMIT, "--require", "gin:14", "--strict")
        doctor("libs", "--pid", pid, "--expect-commit", NEW_COMMIT).assert_fails("libs.commit-mismatch")
    report.assert_passes()
    assert set(report.libraries) == {str(job / "libnccl.so.2"), str(job / "libnccl-net-ofi.so")}
    assert report.resolution["plugins"]["net"]["abi"] == 12


def test_a_process_with_no_copy_two_copies_or_no_plugin(job):
    with live_rank(job) as pid:
        doctor("libs", "--pid", pid).assert_fails("libs.none-found")
    write(job / "other/libnccl.so.2", nccl())
    with live_rank(job, "libnccl.so.2", "other/libnccl.so.2", env={"NCCL_NET_PLUGIN": "ofi"}) as pid:
        report = doctor("libs", "--pid", pid)
    assert report.warnings == {"libs.two-copies-mapped", "libs.builds-differ", "plugin.not-mapped"}


def test_a_file_replaced_under_a_process_is_not_taken_for_the_mapped_one(job):
    with live_rank(job, "libnccl.so.2") as pid:
        write(job / "libnccl.so.2", nccl(commit=NEW_COMMIT))
        report = doctor("libs", "--pid", pid, "--expect-commit", NEW_COMMIT)
    if report.status == 2:  # Only root may read a deleted mapping.
        report.assert_unusable("replaced or removed since it was mapped")
    else:
        report.assert_fails("libs.replaced-while-mapped", "libs.commit-mismatch")


def test_libraries_log_and_counters_join_in_one_verdict(job):
    traffic = (
        f"echo 501000 > {COUNTERS}/tx_bytes; echo 3000 > {COUNTERS}/rx_bytes; echo 9 > {COUNTERS}/rx_drops"
    )
    report = run_script(job, healthy(), traffic, "--expect-commit", COMMIT, "--expect-network", "efa")
    report.assert_passes()
    assert report["run"]["traffic"] == [
        {"port": "rdmap85s0:1", "sent_bytes": 500000, "received_bytes": 1000, "trouble": {"rx_drops": 2}}
    ]
    assert report.warnings == {"run.fabric-errors"}
    assert report.resolution["path"] == str(job / "libnccl.so.2")
    assert report.stderr == "mapped\n" + as_bytes(healthy()).decode()


def test_a_log_that_claims_the_fabric_needs_traffic(job):
    run_script(job, healthy()).assert_fails("run.no-fabric-traffic")


def test_infiniband_counts_words_of_four_bytes(job):
    port = "sys/class/infiniband/mlx5_0/ports/1/counters"
    populate(job, {f"{port}/port_xmit_data": "10\n", f"{port}/port_rcv_data": "10\n"})
    report = run_script(job, healthy(), f"echo 260 > {port}/port_xmit_data", "--expect-traffic", 1001)
    report.assert_fails("run.no-fabric-traffic")
    assert report["run"]["traffic"][0]["sent_bytes"] == 1000


def test_the_log_is_found_in_nccl_debug_file_and_old_files_are_left_out(job):
    write(job / "nccl.old.1.log", as_bytes(Rank(0).warn("Message truncated")))
    write(job / "whole", as_bytes(plugin_fell_back()))
    report = run_script(
        job, [], "cp whole nccl.gpu.7.log; exit 3", env={"NCCL_DEBUG_FILE": job / "nccl.%h.%p.log"}
    )
    report.assert_fails("log.plugin-failed", "log.socket-fallback", "run.job-failed")
    assert report["run"]["exit_status"] == 3


def test_a_banner_from_another_library(job):
    alone = Rank(0, size=1, nodes=1)
    run_script(job, alone.banner("2.27.3") + alone.init()).assert_fails("run.banner-not-mapped")


def test_a_hung_job_is_stopped_and_explained(job):
    report = run_script(job, teardown(grouped=False), "sleep 100 & sleep 100", "--timeout", 2)
    report.assert_fails("run.timed-out", "log.teardown-deadlock")


def test_a_job_that_proves_nothing_is_no_pass(tmp_path):
    report = doctor("run", "--node-root", tmp_path, "--expect-traffic", 1, "--", "true")
    report.assert_fails("libs.none-found", "log.nothing-found", "run.traffic-unconfirmed")


def test_arguments_input_and_output_pass_through_and_logging_is_turned_on():
    script = 'cat; printf "%s|" "$NCCL_DEBUG" "$NCCL_DEBUG_SUBSYS" "$@"; echo oops >&2'
    result = run("run", "--", "sh", "-c", script, "sh", "[a,b]", "", "--json", "--", "libs", stdin=b"in|")
    assert result.stdout.startswith(b"in|INFO|INIT,BOOTSTRAP,ENV,DESTROY|[a,b]||--json|--|libs|")
    assert result.stderr == b"oops\n"
    assert run("run", "--", "sh", "-c", script, env={"NCCL_DEBUG": "WARN"}).stdout.startswith(b"WARN|")


def test_a_signal_reaches_the_job_and_the_verdict_still_comes():
    command = [BINARY, "run", "--", "sh", "-c", "echo started; exec sleep 100"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=BARE_ENVIRONMENT) as process:
        assert process.stdout.readline() == b"started\n"
        process.send_signal(signal.SIGTERM)
        assert b"it was ended by signal 15" in process.communicate(timeout=30)[0]
    assert process.returncode == 1
