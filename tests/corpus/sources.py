"""The kernel tests whose recordings the corpus must have."""

import importlib
import inspect
from functools import cache
from pathlib import Path

from tests.kernel.cases.names import CASES, FROM_ONE_HOST

KERNEL_TESTS = Path(__file__).parents[1] / "kernel"


@cache
def expected_names():
    """By group, without parameters: the cases, the scenarios, and the tests that are marked `recorded`."""
    names = {"cases": {*CASES, *FROM_ONE_HOST}}
    names["findings"] = {"faults_without_a_drop"}  # they run side by side, in one recording
    for path in KERNEL_TESTS.glob("test_*.py"):
        if path.stem.removeprefix("test_") in ("cases", "findings"):
            continue
        module = importlib.import_module(f"tests.kernel.{path.stem}")
        for name, test in vars(module).items():
            if name.startswith("test_") and _is_recorded(test):
                names.setdefault(path.stem.removeprefix("test_"), set()).add(name.removeprefix("test_"))
    return names


def _is_recorded(test):
    is_marked = any(mark.name == "recorded" for mark in getattr(test, "pytestmark", ()))
    return is_marked or "scene" in inspect.signature(test).parameters


def source_of(member):
    return member.rpartition("@")[0].partition("[")[0]


def is_wanted(group, member):
    return source_of(member) in expected_names().get(group, ())
