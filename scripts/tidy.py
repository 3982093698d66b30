"""Runs clang-tidy on every C, C++ and CUDA file.

Most of a run goes into the standard headers, so files that the build compiles as one unit are checked as one.
They are pasted together, not included, because some checks look only at the main file.
"""

import argparse
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TIDY = ["clang-tidy-22", "--quiet", f"--config-file={ROOT / '.clang-tidy'}"]


@dataclass
class Unit:
    files: list[Path]
    flags: list[str]
    directory: str


def tracked(*patterns: str) -> set[Path]:
    command = ["git", "ls-files", "--cached", "--others", "--exclude-standard", "--", *patterns]
    return {ROOT / name for name in subprocess.check_output(command, cwd=ROOT, text=True).splitlines()}


def clang_flags(command: str) -> list[str]:
    """The part of a command for g++ or nvcc that decides what the code means, and the warnings."""
    words = shlex.split(re.sub(r"-isystem[ =]", "-isystem", command))
    return [word for word in words if re.match(r"-([DI]|isystem|std=|W(?![alp],))", word)]


def cuda_flags() -> list[str]:
    toolkit = Path(shutil.which("nvcc") or "").resolve().parent.parent
    return [
        *(
            "-x",
            "cuda",
            "--cuda-device-only",
            "--cuda-gpu-arch=sm_90",
            f"--cuda-path={toolkit}",
            "-nocudalib",
        ),
        *("-Wno-unknown-cuda-version", "-Xclang", "-target-sdk-version=12.8"),
        *("-include", f"{ROOT}/scripts/clang_cuda.h", f"-isystem{toolkit}/include/cccl"),
    ]


def units_of(build: Path) -> list[Unit]:
    units: dict[tuple[object, ...], Unit] = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        file, flags = Path(entry["file"]), clang_flags(entry["command"])
        files = [file]
        if file.parent.name == "Unity":
            files = [Path(name) for name in re.findall(r'#include "(.*)"', file.read_text())]
        # CMake cannot unite kernels, but those of one folder read the same headers.
        key = (file.parent, *flags) if file.suffix == ".cu" else (file,)
        unit = units.setdefault(key, Unit([], flags, entry["directory"]))
        unit.files += [each for each in files if each not in unit.files]
    return list(units.values())


def pasted(files: list[Path]) -> list[tuple[str, str]]:
    """Each line of the files, and where it comes from."""
    lines = []
    for file in files:
        included = set()
        for number, line in enumerate(file.read_text().splitlines(), 1):
            is_first_in_file = line.startswith("#include") and line not in included
            included.add(line)
            excuse = "  // NOLINT(readability-duplicate-include)" if is_first_in_file else ""
            lines.append((line + excuse, f"{file}:{number}"))
    return lines


def passes(unit: Unit) -> bool:
    first = unit.files[0]
    lines = pasted(unit.files)
    options, flags = [], [*unit.flags, f"-iquote{first.parent}", "-Wno-unknown-warning-option"]
    if first.suffix == ".cu":
        # These two cannot see into inline PTX.
        options = ["--checks=-readability-non-const-parameter,-bugprone-infinite-loop"]
        flags += cuda_flags()
    with tempfile.TemporaryDirectory() as folder:
        main = Path(folder, "unit" + first.suffix)
        main.write_text("".join(line + "\n" for line, _ in lines))
        command = [*TIDY, *options, str(main), "--", *flags]
        done = subprocess.run(command, cwd=unit.directory, capture_output=True, text=True)
    if done.returncode != 0:
        print(re.sub(rf"{re.escape(str(main))}:(\d+)", lambda at: lines[int(at[1]) - 1][1], done.stdout))
        print(f"clang-tidy failed on {first} and its unit: {done.stderr.strip()}", flush=True)
    return done.returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="the folder that has compile_commands.json")
    parser.add_argument("chosen", nargs="*", help="only the units of these files or folders")
    parser.add_argument("--complete", action="store_true", help="fail if the build leaves a file out")
    options = parser.parse_args()
    wanted = {
        file for file in tracked(*options.chosen) if file.suffix in (".c", ".cpp", ".cu") and file.exists()
    }
    units = [unit for unit in units_of(options.build) if wanted.intersection(unit.files)]
    unbuilt = sorted(wanted.difference(*(unit.files for unit in units)))
    for file in unbuilt:
        print(f"{file} is not part of the build in {options.build}, so clang-tidy cannot read it")
    units.sort(key=lambda unit: -sum(file.stat().st_size for file in unit.files))
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = list(pool.map(passes, units))
    print(f"clang-tidy: {len(wanted) - len(unbuilt)} files in {len(units)} units")
    return 0 if wanted and all(results) and not (unbuilt and options.complete) else 1


if __name__ == "__main__":
    sys.exit(main())
