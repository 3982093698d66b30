import json
import os
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture(scope="session")
def binary():
    path = Path(os.environ.get("MOEFERRY_BIN", ROOT / "build/dev/bin/moeferry"))
    assert path.is_file(), f"{path} is not built; MOEFERRY_BIN names another"
    return path


@pytest.fixture(scope="session")
def moeferry(binary):
    """Runs the command, and checks its exit status."""

    def run(*arguments, status=0, env=None):
        command = [binary, *map(str, arguments)]
        done = subprocess.run(
            command, capture_output=True, text=True, timeout=300, env=os.environ | (env or {}), check=False
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done

    return run


@pytest.fixture(scope="session")
def bench(moeferry):
    """Runs a quick benchmark on the CPU, and returns its JSON."""

    def run(*arguments, **options):
        done = moeferry("bench", "--device", "cpu", "--samples", 1, "--json", *arguments, **options)
        return json.loads(done.stdout)

    return run
