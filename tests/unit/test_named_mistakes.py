"""Replays recordings of the generator's mistakes. `./check field mistakes SEEDS --keep` replaces them."""

import json
import math
import random
import tarfile
from dataclasses import replace

import pytest

from pktrace.findings.engine import Engine
from pktrace.model import Header, Summary
from pktrace.output.text.findings import finding_text
from pktrace.session.events import read_events
from tests.corpus.replay import replay
from tests.field.mistakes.judge import BLAMED, SHOWN
from tests.field.mistakes.results import SAMPLE, judge, report
from tests.unit import builders as b


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    made = tmp_path_factory.mktemp("mistakes")
    with tarfile.open(SAMPLE) as archive:
        for member in archive:
            (made / member.name).write_bytes(archive.extractfile(member).read())
    return made


def test_nearly_all_are_named_nothing_is_false_and_no_whole_network_has_a_finding(folder):
    entries = json.loads((folder / "manifest.json").read_text())["networks"]
    found = {name: each for path in folder.glob("*.pktrace") for name, each in report(path)[0].items()}

    results = [judge(entry, found.get(entry["name"], [])) for entry in entries]

    assert None not in results, "the generator has changed, so record them again"
    counted = [each for each in results if each.mistake and not each.entry["works"]]
    unnamed = [each.network.name for each in counted if each.verdict not in (BLAMED, SHOWN)]
    assert len(counted) >= 100 and len(unnamed) <= 0.03 * len(counted), unnamed
    assert sum(each.verdict == BLAMED for each in counted) >= 0.8 * len(counted)
    assert [text for each in counted for text in each.false] == []
    assert [each.findings for each in results if not each.mistake and each.findings] == []


def test_each_finding_fits_fifteen_lines_with_what_it_blames(folder):
    for finding in (each for path in folder.glob("*.pktrace") for each in replay(path).conclusion.findings):
        text = finding_text(finding)
        assert sum(math.ceil(len(line) / 80) for line in text.splitlines()) <= 15, text
        assert ("\n    ! " in text) == any(each.blamed for each in finding.decisions), text


def spoil(content, chance):
    """Some values of a listing's JSON become something else."""
    if chance.random() < 0.02:
        return chance.choice([None, 7, -1, b.HOSTILE, "", [], {}, [[]], {"x": None}, "10.0.0.1", "::/0"])
    if isinstance(content, dict):
        return {name: spoil(item, chance) for name, item in content.items() if chance.random() > 0.01}
    return [spoil(item, chance) for item in content] if isinstance(content, list) else content


def spoilt(listing, chance):
    if chance.random() < 0.6:
        return listing
    if listing.startswith("["):
        return json.dumps(spoil(json.loads(listing), chance))
    words = listing.split(" ")
    words[chance.randrange(len(words))] = chance.choice(["", b.HOSTILE, "0x", "\n", "\t"])
    return " ".join(words)


@pytest.mark.parametrize("name", ["1.pktrace", "2.pktrace"])
def test_odd_listings_never_break_a_report(folder, name):
    *events, summary = read_events(str(folder / name))
    header = next(each for each in events if isinstance(each, Header))
    assert isinstance(summary, Summary) and header.surveys
    for chance in map(random.Random, range(8)):
        surveys = [
            survey._replace(
                namespaces={
                    inode: each._replace(
                        listings={n: spoilt(text, chance) for n, text in each.listings.items()}
                    )
                    for inode, each in survey.namespaces.items()
                }
            )
            for survey in header.surveys
        ]
        engine = Engine()
        b.play(engine, [replace(header, surveys=surveys), *(each for each in events if each is not header)])

        findings = engine.conclude(summary).findings

        assert findings and not b.controls("".join(map(finding_text, findings)))


def first_finding(name):
    return replay(SAMPLE.with_name(f"{name}.pktrace.gz")).conclusion.findings[0]


def test_a_handshakes_response_that_goes_astray_is_not_the_clients_own_packet():
    """The gateway has an address on its tunnel whose prefix covers the client's."""
    finding = first_finding("response-astray")

    assert (finding.cause, finding.netns) == ("wireguard", "m9016-gateway")
    assert not [each for each in finding.decisions if each.blamed and each.netns != "m9016-gateway"]


def test_of_ports_that_all_have_the_vlan_the_one_with_another_pvid_is_blamed():
    [blamed] = [each for each in first_finding("other-pvid").decisions if each.blamed]

    assert blamed.netns == "m9118-edge" and "dev net2" in blamed.text and "vid 119 pvid" in blamed.text


def test_a_connected_route_that_a_longer_prefix_beats_is_not_called_missing():
    decisions = first_finding("beaten-route").decisions

    assert "10.68.16.0/25 via" in decisions[0].text and decisions[0].blamed
    assert [each.remark for each in decisions if "10.68.16.140/24" in each.text] == ["comes second"]
    assert not [each for each in decisions if each.missing]


@pytest.mark.parametrize(
    ("name", "place"),
    [("tunnel-without-address", "m11134-server"), ("endpoint-without-address", "m12071-gateway")],
)
def test_a_tunnel_is_not_blamed_for_the_address_that_its_far_host_lacks(name, place):
    finding = first_finding(name)

    assert finding.root_cause == "missing-address"
    assert [(each.kind, each.netns) for each in finding.decisions if each.blamed] == [("address", place)]
