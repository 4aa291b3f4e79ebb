"""A few seeds of the generator of mistakes. `./check field mistakes` runs many, and judges their findings."""

import contextlib

import pytest

from tests.field.mistakes.judge import BLAMED
from tests.field.mistakes.mutations import mistake
from tests.field.mistakes.parts import healthy
from tests.field.mistakes.recording import build, load_modules, trace
from tests.field.mistakes.results import findings_in, judge, report
from tests.field.mistakes.texts import SECRET

# NAT, WireGuard, IPsec, and a reply behind NAT whose send fails.
BROKEN, WHOLE = (2, 7, 8, 131), (4, 6)


@pytest.mark.quick_on("6.1")
def test_each_mistake_is_blamed_no_whole_network_has_a_finding_and_no_key_is_recorded(tmp_path):
    load_modules()
    networks = [*map(healthy, WHOLE), *(mistake(seed).network for seed in BROKEN)]
    with contextlib.ExitStack() as stack:
        entries = trace([build(network, stack) for network in networks], tmp_path / "trace")
    assert {entry["name"] for entry in entries if entry["works"]} == {f"w{seed}" for seed in WHOLE}
    found, _ = report(tmp_path / "trace")
    assert {name for name in found if findings_in(found[name])} == {f"m{seed}" for seed in BROKEN}, (
        tmp_path / "trace.txt"
    ).read_text()
    results = [judge(entry, found.get(entry["name"], [])) for entry in entries]
    assert not [text for each in results for text in each.false]
    assert [each.findings[0] for each in results if each.mistake and each.verdict != BLAMED] == []
    values = (value for network in networks for step in network.steps for value in step.values.values())
    keys, recorded = {each.text for each in values if each.type in SECRET}, (tmp_path / "trace").read_bytes()
    assert b"(hidden)" in recorded and b" spi 0x" in recorded, "no survey had WireGuard and IPsec"
    assert keys and not [key for key in keys if key.removeprefix("0x").encode() in recorded]
