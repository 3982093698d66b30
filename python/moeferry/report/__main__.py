"""The command line. Exit status: 0 fine, 1 a step failed or did not finish, 2 wrong usage."""

import argparse
import contextlib
import importlib.util
import json
import os
import platform
import signal
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import moeferry
from moeferry.report import allowed
from moeferry.report.job import Alone, UnderTorchrun, is_under_another_launcher, is_under_torchrun
from moeferry.report.step import run_step

_WEEK = 7 * 24 * 60 * 60
_EXPERTS = 256
#: The doctor finds errors on any machine without a GPU, so they do not fail the command.
_FOUND_ERRORS = "found errors"


def _from(least: int, most: int) -> Callable[[str], int]:
    def read(text: str) -> int:
        if not text.isdecimal() or not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {least} to {most}")
        return int(text)

    return read


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m moeferry.report",
        description="Checks round trips under skew and load, times them beside the rivals that are "
        "installed, and runs the doctor. It writes one file to attach to a bug, with no host names, "
        "addresses or paths. For several nodes, start it with torchrun.",
    )
    add = parser.add_argument
    add("--seconds", type=_from(1, _WEEK), default=60, help="of skew and load; default: %(default)s")
    add("--output", type=Path, default=Path("moeferry-report.json"), help="default: %(default)s")
    add("--device", choices=("cpu", "cuda"), help="default: cuda if there is a GPU")
    add("--ranks", type=_from(1, 1024), help="default: torchrun's, or one for each GPU")
    add("--tokens", type=_from(1, 1 << 20), help="per rank, in the benchmark; default: several sizes")
    add("--hidden", type=_from(1, 1 << 20), help="in the benchmark; default: 7168")
    add(
        "--deadline",
        type=_from(1, _WEEK),
        default=3600,
        help="seconds after which a step is stopped, not counting --seconds; default: %(default)s",
    )
    args = parser.parse_args(argv)
    if is_under_another_launcher():
        parser.error("mpirun or srun started several of these; have it start one torchrun on each node")
    writes = not is_under_torchrun() or os.environ.get("RANK") == "0"
    target = args.output if args.output.exists() else args.output.parent
    if writes and (args.output.is_dir() or not args.output.parent.is_dir() or not os.access(target, os.W_OK)):
        parser.error(f"--output is {args.output}, which cannot be written")
    return args


def _passed_on(args: argparse.Namespace, *names: str) -> list[str]:
    return [f"--{name}={getattr(args, name)}" for name in names if getattr(args, name) is not None]


def _say(job: Alone, text: str) -> None:
    if job.is_reporter:
        print(text, flush=True)


def _judge(job: Alone, status: int | None, printed: Any, has_results: bool) -> dict[str, Any]:
    """Collective. Only the reporter's step prints, and a status of 0 does not show that anything ran."""
    statuses, results = zip(*job.gather((status, has_results)), strict=True)
    verdict = "timed out" if None in statuses else "failed" if any(statuses) or not results[0] else "ok"
    if not any(statuses) and verdict == "failed":
        _say(job, "The step ended without an error, but has no results.")
    # The terminal gets the failures whole.
    for entry in [*printed.get("checks", []), *printed.get("rows", [])]:
        if entry.get("failure"):
            _say(job, entry["failure"].rstrip())
    return {"verdict": verdict, "exit_statuses": list(statuses)}


def _selftest(job: Alone, args: argparse.Namespace) -> dict[str, Any]:
    arguments = ["moeferry", "selftest", f"--soak={args.seconds}", *_passed_on(args, "device", "ranks")]
    status, printed = run_step(arguments, job.environment_for_step(), args.seconds + args.deadline)
    printed = printed or {}
    soaked = printed.get("soak_round_trips", 0)
    if soaked:
        # Whoever has a build without CUDA must see that no GPU was tried.
        where = f"{printed['ranks']} ranks on {printed['device']} ({printed['hardware']})"
        _say(job, f"The soak checked {soaked} round trips with {where}")
    return {**_judge(job, status, printed, soaked > 0), **allowed.select(allowed.SELFTEST, printed)}


def _benchmark(job: Alone, args: argparse.Namespace) -> dict[str, Any]:
    options = _passed_on(args, "device", "ranks", "tokens", "hidden")
    with tempfile.TemporaryDirectory() as folder:
        saved = Path(folder, "rows.json")
        # Every rival needs PyTorch. Without it, the other benchmark still compares with plain copies.
        program = ["moeferry", "bench"]
        if importlib.util.find_spec("torch"):
            program = ["moeferry.bench", f"--output={saved}"]
            if args.ranks:  # The rivals need as many experts on each rank.
                options.append(f"--experts={_EXPERTS + -_EXPERTS % args.ranks}")
        status, printed = run_step([*program, *options], job.environment_for_step(), args.deadline)
        # Under torchrun a rival that crashes ends the benchmark, which has saved the rows before that.
        with contextlib.suppress(OSError, ValueError):
            printed = printed or json.loads(saved.read_text())
    printed = printed or {}
    timed_ours = any(row["name"].startswith("moeferry") for row in printed.get("rows", []))
    return {**_judge(job, status, printed, timed_ours), **allowed.select(allowed.BENCHMARK, printed)}


def _examine_node(environment: dict[str, str], deadline: int) -> dict[str, Any]:
    # What the loader would reach is listed anyway, and searching every disk can take very long.
    status, printed = run_step(["moeferry", "doctor", "--search", sys.prefix], environment, deadline)
    libs = (printed or {}).get("libs", {})
    # The doctor names the winning copy by its path, which stays out.
    hashes = {library["path"]: library["sha256"] for library in libs.get("libraries", [])}
    for resolution in libs.get("resolutions", []):
        resolution["sha256"] = hashes.get(resolution["path"])
    return {
        "exit_status": status,
        "settings": allowed.settings(),
        **(allowed.select(allowed.DOCTOR, printed) or {}),
    }


def _doctor(job: Alone, args: argparse.Namespace) -> dict[str, Any]:
    mine = _examine_node(dict(os.environ), args.deadline) if job.is_first_on_node else None
    nodes = [{"first_rank": rank, **node} for rank, node in enumerate(job.gather(mine)) if node]
    statuses = {node["exit_status"] for node in nodes}
    if None in statuses:
        verdict = "timed out"
    elif not statuses <= {0, 1} or not all("findings" in node for node in nodes):
        verdict = "failed"
    elif 1 in statuses:
        verdict = _FOUND_ERRORS
        _say(job, "`moeferry doctor` explains what it found, with the paths that the report leaves out.")
    else:
        verdict = "ok"
    return {"verdict": verdict, "nodes": nodes}


def main(argv: Sequence[str] | None = None) -> int:
    args = _parse(argv)
    job = UnderTorchrun(args.seconds + args.deadline + 120) if is_under_torchrun() else Alone()
    steps = {"selftest": _selftest, "benchmark": _benchmark, "doctor": _doctor}
    report: dict[str, Any] = {
        "moeferry": moeferry.__version__,
        "built_with_cuda": moeferry.built_with_cuda(),
        "python": platform.python_version(),
        "machine": platform.machine(),
        "glibc": allowed.version(platform.libc_ver()[1]),
        **{name: {"verdict": "unfinished"} for name in steps},
    }

    def save() -> None:
        if job.is_reporter:
            args.output.write_text(json.dumps(report, indent=2) + "\n")

    save()
    try:
        for name, step in steps.items():
            _say(job, f"{name}: running")
            report[name] = step(job, args)
            save()  # After every step, so that a job that is killed keeps the earlier ones.
            _say(job, f"{name}: {report[name]['verdict']}")
    except KeyboardInterrupt:
        _say(job, f"Interrupted. {args.output} has the steps that finished.")
        return 1
    verdicts = ", ".join(f"{name}: {report[name]['verdict']}" for name in steps)
    _say(job, f"Wrote {args.output} ({verdicts})")
    job.gather(None)  # torchrun ends the job when one rank fails, so none may leave before this.
    return 0 if all(report[name]["verdict"] in ("ok", _FOUND_ERRORS) for name in steps) else 1


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(main())
