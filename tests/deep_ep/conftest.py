"""These tests import the `deep_ep` package from the tree, and borrow the worker pool of tests/python."""

import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
sys.path[:0] = [str(ROOT / "packages/deep_ep"), str(ROOT / "tests/python")]


@pytest.fixture(scope="session")
def pool(request):
    from ranks import Pool

    workers = Pool()
    request.addfinalizer(workers.stop)
    return workers
