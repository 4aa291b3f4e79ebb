"""--since, --until and --packet: a part of a recording, judged as the whole is."""

import json
import random
import subprocess
import sys
import time
from datetime import datetime, timedelta, timezone
from pathlib import Path

import pytest

import pktrace
from pktrace.cli.main import main
from pktrace.errors import UsageError
from pktrace.findings.engine import Engine
from pktrace.findings.scope import FOREVER, Narrowing, Scope
from pktrace.model import Family, Summary
from pktrace.output.times import iso_time
from pktrace.session.events import read_events
from pktrace.session.window import parse_time, window
from pktrace.stream.recording import Rotation
from tests.corpus import archives
from tests.unit import builders as b
from tests.unit.test_parts import spread, written

SAMPLES = Path(__file__).parent / "samples"
SHOP = SAMPLES / "shop.pktrace"  # a fetch that works, one that a rule refuses twice, and one to a closed port
SECOND = 10**9


def ns(text):
    return int(datetime.fromisoformat(text).replace(tzinfo=timezone.utc).timestamp()) * SECOND


NIGHT = ns("2026-12-31 22:00:00"), ns("2027-01-01 06:00:00")


def resolved(since, until, extent=NIGHT):
    return window(since and parse_time(since), until and parse_time(until), *extent)


@pytest.fixture
def report(capfd):
    return lambda *arguments: (main(["report", *map(str, arguments)]), *capfd.readouterr())


@pytest.fixture
def records(report):
    def run(*arguments):
        code, out, error = report(*arguments, "--json")
        assert code == 0, error
        found = {"packet": [], "finding": [], "conversation": []}
        for record in map(json.loads, out.splitlines()):
            found.setdefault(record["type"], []).append(record)
        assert found["summary"][0]["packets"] == len(found["packet"])
        return found

    return run


@pytest.mark.parametrize(
    "text",
    [
        *("03:00", "3:00", "03:00:00", "03:00:00.000000", "3am", "3 AM", "3:00 am", "03:00Z", "03:00 UTC"),
        *("05:00+02:00", "05:00 +0200", "5:00 UTC+2", "10pm -05:00", "08:30 +05:30"),
        *("2027-01-01 03:00", "2027-01-01T03:00:00.000000000Z", "2027/01/01 03:00:00", "2027-1-1 3am"),
        *("2026-12-31T22:00:00-05:00", "Jan  1 03:00:00", "1 January 2027, 03:00", "Jan 1, 2027 3:00 AM"),
        *("Fri Jan  1 03:00:00 UTC 2027", "Fri, 01 Jan 2027 03:00:00 GMT", "01/Jan/2027:04:00:00 +0100"),
        *("Fri 2027-01-01 03:00:00 UTC", "2027-01-01 03:00:00,000", "@1798772400", "1798772400.0"),
        *("3h", "-3h", "180m", "180 min", "2h60m", "1h 120min", "3 hours ago", "10800s", "0.125d"),
    ],
)
def test_three_in_the_night_as_people_type_it(text):
    assert resolved(text, None) == (ns("2027-01-01 03:00:00"), FOREVER)


@pytest.mark.parametrize(
    "text",
    ["", "3", "10", "25:00", "3:60", "13pm", "yesterday", "now", "1/2/2027", "2027-02-30", "10x", "٣:٠٠"],
)
def test_what_is_no_time_or_could_be_two_is_refused(text):
    with pytest.raises(ValueError, match="a time of day"):
        parse_time(text)


def test_a_zone_by_its_abbreviation_is_refused_and_the_local_one_is_taken(monkeypatch, report):
    with pytest.raises(ValueError, match="an offset"):
        parse_time("03:00 CST")
    try:
        with monkeypatch.context() as patch:
            patch.setenv("TZ", "EAST-2")
            time.tzset()
            assert resolved("5:00 local", None)[0] == ns("2027-01-01 03:00:00")
            assert "this machine's zone is +0200" in report(SHOP, "--since", "19:38", "-q")[2]
            assert "this machine's zone" not in report(SHOP, "--since", "21:38", "local", "-q")[2]
    finally:
        time.tzset()


@pytest.mark.parametrize(
    ("since", "until", "first", "after"),
    [
        ("23:50", "00:10", "2026-12-31 23:50:00", "2027-01-01 00:10:01"),
        ("20:00", "23:00:05", "2026-12-31 20:00:00", "2026-12-31 23:00:06"),
        ("05:00", "9:00", "2027-01-01 05:00:00", "2027-01-01 09:00:01"),
        ("03:10", "03:10", "2027-01-01 03:10:00", "2027-01-01 03:11:00"),
        ("03:10:00", "03:10:00", "2027-01-01 03:10:00", "2027-01-01 03:10:01"),
        ("2026-12-31", "2026-12-31", "2026-12-31 00:00:00", "2027-01-01 00:00:00"),
        ("2026-12-31 23:00", "1am", "2026-12-31 23:00:00", "2027-01-01 01:00:01"),
        ("Dec 31 23:00", "Jan 1 01:00", "2026-12-31 23:00:00", "2027-01-01 01:00:01"),
        ("Dec 31 23:00", "01:00", "2026-12-31 23:00:00", "2027-01-01 01:00:01"),
        ("2h", "5:00", "2027-01-01 04:00:00", "2027-01-01 05:00:01"),
    ],
)
def test_the_recording_says_which_day_is_meant(since, until, first, after):
    assert resolved(since, until) == (ns(first), ns(after) - 1)


@pytest.mark.parametrize(
    ("since", "until", "extent", "words"),
    [
        ("07:00", None, NIGHT, "outside the recording"),
        (None, "21:00", NIGHT, "outside the recording"),
        ("12:00", "13:00", NIGHT, "outside the recording"),
        (None, "9h", NIGHT, "outside the recording"),
        ("5m", "10m", NIGHT, "ends before it begins"),
        ("03:10", "03:00", NIGHT, "ends before it begins"),
        ("03:10", "03:00", (ns("2027-01-01 03:05:00"), NIGHT[1]), "ends before it begins"),
        ("03:00", None, (NIGHT[0], ns("2027-01-02 06:00:00")), "more than one day"),
        ("03:00", "03:10", (NIGHT[0], ns("2027-01-02 06:00:00")), "more than one day"),
    ],
)
def test_a_window_that_the_recording_lacks_is_refused(since, until, extent, words):
    with pytest.raises(UsageError, match=f"{words}.*The recording runs from"):
        resolved(since, until, extent)


def test_a_window_has_its_own_packets_and_counts_and_says_what_lies_outside(records, report):
    whole = records(SHOP)
    rule = next(each for each in whole["finding"] if each["cause"] == "firewall-rule")
    first, second = (each for each in whole["packet"] if each["id"] in rule["examples"])
    until = iso_time(ns(first["time"][:19]) + int(first["time"][20:29]) + SECOND // 2)

    early = records(SHOP, "--until", until)
    assert [each["id"] for each in early["packet"]] == [
        p["id"] for p in whole["packet"] if p["time"] <= until
    ]
    assert [(each["cause"], each["examples"]) for each in early["finding"]] == [
        (rule["cause"], [first["id"]])
    ]
    assert (early["summary"][0]["findings_outside"], len(early["conversation"])) == (1, 2)
    late = records(SHOP, "--since", until)["finding"]
    assert [(each["examples"], each["rule"]) for each in late if each["rule"]] == [
        ([second["id"]], rule["rule"])
    ]
    assert len(records(SHOP, "--since", until, "-c", "1")["conversation"]) == 1

    healthy = SHOP, "--until", whole["packet"][3]["time"]
    code, out, _ = report(*healthy, "--expect", "no-findings", "--expect", "no-drops")
    assert code == 0 and "No findings from 20" in out and "The rest of the recording has 2 findings." in out
    assert report(SHOP, "--since", until, "--expect", "no-findings")[0] == 1


def test_statistics_call_no_interval_outside_the_window_empty(report):
    titles = [
        line
        for line in report(SHOP, "--since", "19:38:28", "--interval", "1")[1].splitlines()
        if "==" in line
    ]
    assert titles[0].startswith("== 19:38:28.000000 to") and titles[-1].startswith("== All from 20")


def test_times_need_no_quotes_and_a_filter_may_follow(records):
    day = records(SHOP)["packet"][0]["time"][:10]
    expected = records(SHOP, "--since", f"{day} 19:38:28", "tcp")
    assert records(SHOP, "--since", day, "19:38:28", "tcp") == expected != records(SHOP, "tcp")
    assert records(SHOP, "--since", "-1h")["packet"] == records(SHOP)["packet"]


def judged(events, scope=None):
    engine = Engine(narrowing=scope and Narrowing(scope))
    for event in events[:-1]:
        engine.handle(event)
    assert isinstance(events[-1], Summary)
    return engine.conclude(events[-1])


def test_no_window_of_any_case_makes_a_finding_up_or_loses_one(tmp_path):
    chance, seen = random.Random(1), 0
    for name, path in sorted(archives.unpack("cases", tmp_path).items()):
        events = list(read_events(str(path)))
        whole = judged(events)
        times = [each.packets[0].time_ns for each in events if isinstance(each, Family)] or [0]
        cuts = [-FOREVER, *sorted(chance.choices(times, k=2)), FOREVER]
        parts = [judged(events, Scope("x", first + 1, last)) for first, last in zip(cuts, cuts[1:])]

        def gist(conclusion):
            return {(each.cause, each.netns, each.root_cause) for each in conclusion.findings}

        assert set().union(*map(gist, parts)) == gist(whole), name
        assert {len(each.findings) + each.findings_outside for each in parts} == {len(whole.findings)}, name
        assert judged(events, Scope("")).findings == whole.findings, name
        seen += any(each.findings_outside for each in parts)
    assert seen > 10


def test_a_quiet_hour_between_two_drops_of_one_flow_has_no_finding():
    drops = [b.dropped(number, flow=b.DNS) for number in (1, 2, 3)]
    start = drops[0].packets[0].time_ns
    for seconds, family in zip((0, 1, 7200), drops):
        family.packets[0].time_ns = start + seconds * SECOND
    events = b.trace(*drops)

    def between(first, last):
        findings = judged(events, Scope("x", start + first * SECOND, start + last * SECOND)).findings
        return [(each.packets, each.examples, (each.time_ns - start) // SECOND) for each in findings]

    assert (between(-1, 60), between(60, 3600), between(3600, 8000)) == (
        [(2, (1, 2), 0)],
        [],
        [(1, (3,), 7200)],
    )
    ((since, until),) = judged(events).findings[0].pauses
    assert ((since - start) // SECOND, (until - start) // SECOND) == (1, 7200)


def test_a_wait_that_is_timed_elsewhere_in_its_connection_leaves_a_window_undecided(tmp_path):
    events = list(read_events(str(archives.unpack("cases", tmp_path)["slow-redis@7.3"])))
    opened_ns = min(each.time_ns for each in judged(events).conversations if each.troubled)
    part = judged(events, Scope("x", until_ns=opened_ns))
    assert not part.findings and "timed outside" in part.doubt and "(delay)" in part.caveats[-1]


def test_a_packet_comes_with_its_conversation_under_any_address_and_with_its_errors(records, report):
    whole = records(SHOP)
    for finding in whole["finding"]:
        (conversation,) = (each for each in whole["conversation"] if each["id"] in finding["conversations"])
        part = records(SHOP, "--packet", f"#{finding['examples'][-1]}")
        assert part["conversation"] == [conversation]
        assert [{**each, "id": 0} for each in part["finding"]] == [{**finding, "id": 0}]
        flows = [each["flow"] for each in part["packet"] if each["flow"]["proto"] != "arp"]
        ports = {port for flow in flows if flow["proto"] == "tcp" for port in (flow["sport"], flow["dport"])}
        assert len(flows) == (6 if finding["rule"] else 2) and ports <= {
            conversation["flow"]["sport"],
            80,
            9090,
        }

    error = next(each["id"] for each in whole["packet"] if each["flow"]["proto"] == "icmp")
    assert records(SHOP, "--packet", error)["packet"] == records(SHOP, "--packet", 18)["packet"]
    assert "DROPPED" in report(SHOP, "--packet", 18)[1].partition("Packet #18 again, by itself:\n#18 ")[2]
    code, out, error = report(SHOP, "--packet", 999)
    assert (code, out) == (2, "") and "has no packet #999. Its packets have numbers from 1 to" in error


def test_a_pipe_and_a_capture_can_be_narrowed_too(records, report, tmp_path):
    command = [sys.executable, "-m", "pktrace", "report", "-", "--json", "--packet", "18", "--since", "1h"]
    piped = subprocess.run(command, input=SHOP.read_bytes(), capture_output=True, check=True)
    assert piped.stdout.decode() == report(SHOP, *command[5:])[1]

    report(SHOP, "--pcapng", tmp_path / "c")
    last = records(tmp_path / "c")["packet"][-1]
    assert records(tmp_path / "c", "--since", "0s")["packet"] == [last]
    assert len(records(tmp_path / "c", "--packet", last["id"])["conversation"]) == 1


def test_a_window_goes_across_parts_and_is_refused_in_those_that_are_gone(records, report, tmp_path):
    whole = written(tmp_path / "whole", spread("shop.pktrace"))
    night = written(tmp_path / "night", spread("shop.pktrace"), Rotation(1000, 1 << 30))
    until = min(each["time"] for each in records(whole)["packet"])
    assert records(night, "--until", until) == records(whole, "--until", until)

    for part in tmp_path.glob("night.*"):
        part.unlink()
    code, _, error = report(night, "--until", until)
    assert code == 2 and "outside the recording" in error


@pytest.mark.filterwarnings("ignore:pktrace. The connections")
def test_the_api_takes_the_same(records):
    expected = records(SHOP, "--since", "19:38:28")
    moment = datetime.fromisoformat(expected["packet"][0]["time"][:19] + "+00:00")
    for since in ("19:38:28", moment):
        part = pktrace.read(SHOP, since=since)
        assert {each.id for each in part.packets} == {each["id"] for each in expected["packet"]}
        assert [each.packets for each in part.findings] == [each["packets"] for each in expected["finding"]]
    assert len(pktrace.read(SHOP, since=timedelta(hours=1)).packets) == len(pktrace.read(SHOP).packets)

    one = pktrace.read(SHOP, packet=24)
    assert (one.wait_for_finding().cause, len(one.conversations)) == ("no-socket", 1)
    assert "#18" not in one.story() and not one.select("host 10.96.0.51").packets
    pktrace.read(SHOP, packet=min(each.id for each in pktrace.read(SHOP).packets)).expect(
        "no-findings", "no-drops"
    )
    with pytest.raises(UsageError, match="since takes a time of day"):
        pktrace.read(SHOP, since="soon")
