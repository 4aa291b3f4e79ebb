"""A few seeds of the generator of mistakes. `./check field mistakes` runs many, and judges their findings."""

import contextlib

import pytest

from tests.field.mistakes.mutations import mistake
from tests.field.mistakes.parts import healthy
from tests.field.mistakes.recording import build, load_modules, trace
from tests.field.mistakes.results import judge, report

BROKEN, WHOLE = (2, 5, 7), (4, 6)


@pytest.mark.quick_on("6.1")
def test_each_mistake_has_a_finding_and_no_whole_network_has(tmp_path):
    load_modules()
    networks = [*map(healthy, WHOLE), *(mistake(seed).network for seed in BROKEN)]
    with contextlib.ExitStack() as stack:
        entries = trace([build(network, stack) for network in networks], tmp_path / "trace")
    assert {entry["name"] for entry in entries if entry["works"]} == {f"w{seed}" for seed in WHOLE}
    found, _ = report(tmp_path / "trace")
    assert set(found) == {f"m{seed}" for seed in BROKEN}, (tmp_path / "trace.txt").read_text()
    assert not [text for entry in entries for text in judge(entry, found.get(entry["name"], [])).false]
