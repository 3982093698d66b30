"""These tests import the `deep_ep` package from the tree, and borrow the worker pool of tests/python."""

import importlib
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
sys.path[:0] = [str(ROOT / "packages/deep_ep"), str(ROOT / "tests/python")]

pool = importlib.import_module("ranks").pool
