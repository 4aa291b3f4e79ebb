"""Routine drops, context and failed calls, in each output and stage.

The samples are from lab/topology on Linux 7.3. In noise.pktrace a rule drops one SYN, and then four veth
pairs come up. In call.pktrace the client has no route, and socat connects to 10.0.2.2:80.
"""

import io
import json
from dataclasses import replace
from pathlib import Path

import pytest

import pktrace
from pktrace.api.log import Snapshot
from pktrace.api.selection import owned
from pktrace.api.telling import tell_briefly
from pktrace.diff.comparison import compare
from pktrace.model import Change, Family, Process
from pktrace.output.formats.pcapng import PcapngOutput
from pktrace.packets.relevance import without_routine
from pktrace.packets.totals import sum_of
from pktrace.session.selection import Selection
from pktrace.stream.recording import RecordingWriter
from pktrace.stream.records import Outcome, Settings
from tests.unit import builders as b
from tests.unit.test_expect import outcome, results
from tests.unit.test_failure import failure_report
from tests.unit.test_report import report, sample_records  # noqa: F401
from tests.unit.test_selection import chosen
from tests.unit.test_text import shown, text

NOISE, CALL = (Path(__file__).parent / f"samples/{name}.pktrace" for name in ("noise", "call"))
FAILED = "connect() by socat[438] failed with ENETUNREACH: TCP to 10.0.2.2:80"


@pytest.fixture
def run(request):
    return request.getfixturevalue("report")


def records(out, kind):
    return [record for record in map(json.loads, out.splitlines()) if record["type"] == kind]


def test_text_shows_the_rule_alone_and_counts_the_rest_in_one_line(run):
    _, out, err = run(NOISE, "--drops")
    assert out.count("DROPPED") == 1 and "-A FORWARD -p tcp -j DROP" in out
    assert "harmless: 48 routine drops" in err and "50 packets, 1 dropped." in err
    assert run(NOISE)[1].count("routine)") == 48

    _, out, err = run(NOISE, "--drops", "--all-drops")
    assert out.count("DROPPED") == 49 and "routine" not in out + err and "50 packets, 49 dropped." in err


@pytest.mark.parametrize("more", [(), ("--all-drops",)])
def test_scripts_still_get_routine_drops(run, more):
    out = run(NOISE, "--drops", "--json", *more)[1]
    [summary] = records(out, "summary")
    assert sum(packet["verdict"]["routine"] for packet in records(out, "packet")) == 48
    assert (summary["verdicts"]["dropped"], summary["routine_drops"]) == (49, 48)
    assert run(NOISE, "--drops", "--flat", *more)[1].count("DROPPED") == 49
    assert len(records(run(NOISE, "ip6", "--drops", "--json", "-c1", *more)[1], "packet")) == 1


def test_all_drops_makes_them_fail_an_expectation(run):
    assert run(NOISE, "not tcp", "--expect", "no-drops", "--expect", "48 dropped")[0] == 0
    assert run(NOISE, "not tcp", "--expect", "no-drops", "--all-drops")[0] == 1
    pktrace.read(NOISE).select("not tcp").expect("no-drops")
    with pytest.raises(AssertionError, match="48 of"):
        pktrace.read(NOISE, all_drops=True).select("not tcp").expect("no-drops")


def test_the_tables_count_routine_drops_apart(run):
    out = run(NOISE, "--stats")[1]
    assert "dropped (routine)" in out and "firewall-rule" in out and "not-subscribed" not in out
    assert "not-subscribed" in run(NOISE, "--stats", "--all-drops")[1]


def test_delivered_passes_over_a_routine_drop_but_is_not_met_by_one():
    assert outcome("delivered", b.family(1), b.routine(2)) == "held"
    assert outcome("delivered", b.routine(1)) == "failed"
    assert outcome("sent", Family([b.packet(1), b.packet(2, verdict=b.ROUTINE, parent=1)])) == "failed"


def test_a_count_of_drops_is_not_spent_on_what_is_not_printed(run, tmp_path):
    families = (b.routine(1), b.dropped(2), b.dropped(3))
    assert chosen(Selection(count=1, drops=True, skips_routine=True), *families) == ([1, 2], 2)

    writer = RecordingWriter(str(tmp_path / "r"), Settings(families=2, skips_routine=True))
    for record in sample_records(NOISE):
        writer.write(0, record)
    writer.finish(Outcome("count"))
    assert "48 routine drops" in run(tmp_path / "r")[2]


def test_a_failure_shows_losses_and_calls_however_much_noise_follows():
    noise = [*map(b.routine, range(2, 30)), *[b.call(b.DNS, routine=True)] * 30]
    told = failure_report(b.dropped(1), b.call(), *noise)
    assert (told.count("DROPPED"), told.count("connect()")) == (1, 1) and "2 findings\n" in told
    assert "28 routine drops and 30 routine failed calls" in told

    seen = Snapshot([b.dropped(1), *noise[:28]], [], calls=[b.call(), *noise[28:]])
    assert "by the firewall" in tell_briefly(seen) and "TCP to 10.0.2.2:80" in tell_briefly(seen)


def test_the_summary_of_several_hosts_adds_up():
    one = b.trace(b.routine(1), b.call(), b.call(routine=True))[-1]
    total = sum_of([("a", one), ("b", one)], [])
    assert (total.routine_drops, total.calls, total.routine_calls) == (2, 4, 2)


def test_diff_passes_over_routine_drops_and_context():
    bad = b.trace(
        b.family(1), b.routine(2, flow=b.DNS), b.solicitation(3, 1), b.reply(4, verdict=b.DELIVERED)
    )
    assert not compare(b.trace(b.family(1)), bad).differences
    assert compare(b.trace(b.family(1)), map(without_routine, bad)).differences


def test_a_reply_that_one_trace_followed_sooner_is_no_difference():
    late = b.family(1, b.ARRIVING)
    early = b.family(1, context="reply", headers=b.headers(b.DNS), last_headers=b.headers())
    lost = Family([replace(early.packets[0], verdict=b.FIREWALLED)])
    assert not compare(b.trace(late), b.trace(early)).differences
    assert compare(b.trace(late), b.trace(lost)).differences


def test_text_leaves_out_neighbour_discovery_unless_it_is_lost_or_asked_for():
    quiet = (b.solicitation(2, 1), b.solicitation(3, 2, "answers"), b.solicitation(4, 1, verdict=b.ROUTINE))
    data, status = shown(b.trace(*quiet, b.family(1)))
    assert "ARP" not in data and "Left out: 3 packets of ARP" in status
    assert text(*quiet, verbose=True).count("  ARP ") == 3
    assert "asks for the next hop of #1" in text(b.solicitation(2, 1, verdict=b.FIREWALLED))
    assert "about a followed packet's next hop" in text(b.solicitation(3, 2, "answers", verdict=b.FIREWALLED))
    assert "ARP" in text(b.family(2, flow=b.ARP, context="solicitation"))


def test_text_says_of_each_reply_why_it_is_shown():
    path = b.legs(b.DROPPED_PATH)
    assert text(*(b.reply(n, path=path) for n in (1, 2, 3))).count("would match once translated back") == 3


def test_of_all_context_only_a_dropped_reply_counts_and_only_against_no_drops():
    events = b.trace(b.family(1), b.reply(2))
    broken, *others = results(events, "no-drops", "delivered", "0 dropped")
    assert (broken.outcome, broken.failed, broken.families) == ("failed", 1, 2)
    assert [each.outcome for each in others] == ["held", "held"]
    lost = b.solicitation(2, 1, verdict=b.FIREWALLED)
    assert outcome("no-drops", b.family(1), lost, b.reply(3, verdict=b.ROUTINE)) == "held"


def test_context_stays_with_its_cause():
    def families():
        web = [b.solicitation(2, 1), b.solicitation(3, 2, "answers"), b.family(1), b.reply(4)]
        return [*web, b.solicitation(6, 5), b.family(5, flow=b.DNS), b.reply(7, b.DNS)]

    def is_web(packet):
        return packet.flow == b.WEB

    assert chosen(Selection(count=1), *families()) == ([1, 2, 3, 4], 4)
    assert chosen(Selection(matches=is_web), *families()) == ([1, 2, 3, 4], 4)
    assert chosen(Selection(matches=is_web, drops=True), *families()) == ([4], 1)
    assert chosen(Selection(count=1, drops=True), b.reply(4), b.dropped(8), b.dropped(9)) == ([4, 8], 2)

    seen = Snapshot(sorted(families(), key=lambda family: family.packets[0].id), [])
    assert [packet.id for packet in pktrace.Trace(lambda: seen).select("dst port 80").packets] == [1, 2, 3, 4]


@pytest.mark.parametrize("view", [(), ("--drops",), ("-v",), ("--stats",), ("tcp port 80",), ("-c1",)])
def test_a_failed_call_is_shown_and_no_hint_points_elsewhere(run, view):
    _, out, err = run(CALL, *view)
    assert out.count(FAILED) == 1 and "1 call failed before there was a packet." in err
    assert "0 packets, 0 dropped." in err and "No " not in err


def test_a_failed_call_stays_out_of_columns_and_counts(run):
    _, out, err = run(CALL, "--flat")
    assert out == "" and FAILED in err
    assert FAILED not in "".join(run(CALL, "-q")[1:])
    assert run(CALL, "--expect", "none")[0] == 0
    [call] = records(run(CALL, "--json")[1], "call")
    assert (call["errno"], call["flow"]["dport"], call["verdict"]["kind"]) == ("ENETUNREACH", 80, "failed")


def test_a_filter_narrows_calls(run):
    for elsewhere in (("udp",), ("tcp port 81",), ("--filter-netns", "server")):
        _, out, err = run(CALL, *elsewhere)
        assert out.startswith("No findings.\n") and FAILED not in out
        assert "No packet in the recording matched" in err
    trace = pktrace.read(CALL)
    assert [call.flow.dst for call in trace.select("tcp", netns="client").calls] == ["10.0.2.2"]
    assert trace.select("udp").calls == [] and FAILED in trace.story()
    with pytest.raises(AssertionError, match="ENETUNREACH"):
        trace.expect("delivered")


def test_a_repeated_call_takes_one_line_and_a_routine_one_is_no_drop():
    again = b.call(process=Process(9, b.HOSTILE), time_ns=b.START_NS + 10**9)
    lines = text(b.call(), again).splitlines()
    assert lines[:4] == [
        "14:02:07.113204  connect() by curl[812] failed with ENETUNREACH: TCP to 10.0.2.2:80",
        "    FAILED in router for lack of a route (inferred)",
        "      No route leads there.",
        "      check: ip route",
    ]
    assert len(lines) == 5 and lines[4].endswith("as at 14:02:07.113204") and not b.controls(lines[4])
    assert "routine)" in text(b.call(routine=True))
    assert shown([b.header(drops_only=True), b.call(routine=True), b.summary()])[0] == ""


def test_a_test_owns_the_calls_of_its_processes():
    ours = b.call()
    ours.is_owned = True
    assert owned(Snapshot([], [], calls=[b.call(), ours])).calls == [ours]


def test_a_capture_names_the_author_of_a_rewrite():
    change = Change(3, "rewrite", b.WEB, b.DNS, "rule", b.FIREWALLED.rule._replace(text="dnat to 10.0.2.2"))
    stream = io.BytesIO()
    b.play(PcapngOutput(stream), b.trace(b.family(changes=(change,)), b.call()))
    assert b"by inet fw, chain forward > web, handle 7: dnat to 10.0.2.2" in stream.getvalue()
    assert b"1 call failed" in stream.getvalue()
