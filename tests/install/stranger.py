"""Runs commands as somebody would who has the source and nothing that was built from it."""

import os
import re
import shutil
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
HAS_NVCC = shutil.which("nvcc") is not None
RUNTIME = re.compile(r"(ld-linux.*|lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+)\.so\.\d+)")


def environment(toolkit=True, **variables):
    kept = {
        name: value
        for name, value in os.environ.items()
        if not re.match(
            r"PYTHONPATH|LD_LIBRARY_PATH|MOEFERRY_|MAKE|MFLAGS" + ("" if toolkit else "|CUDA"), name
        )
    }
    if not toolkit:
        # A folder that has nvcc beside the C compiler has to stay.
        folders = map(Path, kept["PATH"].split(":"))
        kept["PATH"] = ":".join(
            str(each) for each in folders if not (each / "nvcc").exists() or (each / "cc").exists()
        )
    return kept | {name: str(value) for name, value in variables.items()}


def run(*command, cwd, env=None, statuses=(0,)):
    words = list(map(str, command))
    done = subprocess.run(
        words, cwd=cwd, env=env or environment(), capture_output=True, text=True, timeout=1800
    )
    assert done.returncode in statuses, f"{words}\n{done.stdout[-4000:]}\n{done.stderr[-4000:]}"
    return done.stdout


def libraries_beyond_the_runtime(binary):
    needed = re.findall(r"\(NEEDED\).*\[(.*)\]", run("readelf", "--dynamic", binary, cwd=ROOT))
    assert needed
    return [name for name in needed if not RUNTIME.fullmatch(name)]
