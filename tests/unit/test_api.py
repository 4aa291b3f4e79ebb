"""pktrace.trace and pktrace.read."""

import ast
import json
import re
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import pktrace
from pktrace.cli.main import main
from pktrace.model import Family, Flow, Link, Notice, Tick
from tests.unit import builders as b
from tests.unit.stand_ins.session import Session

ROOT = Path(__file__).resolve().parents[2]
ERROR_FLOW = Flow("icmp", "10.0.1.1", None, "10.0.1.2", None)


@pytest.fixture
def sessions(monkeypatch):
    monkeypatch.setattr("pktrace.api.feed.Session", Session)
    monkeypatch.setattr(Session, "opened", [])
    return Session.opened


def ids(trace):
    return [packet.id for packet in trace.packets]


def test_importing_the_package_imports_nothing_else():
    script = "import sys; before = set(sys.modules); import pktrace; print(*set(sys.modules) - before)"
    assert subprocess.check_output([sys.executable, "-S", "-c", script], cwd=ROOT) == b"pktrace\n"


def test_the_public_names_exist_are_typed_and_are_those_in_the_docs():
    source = ast.parse(Path(pktrace.__file__).read_text())
    imports = [node for node in ast.walk(source) if isinstance(node, ast.ImportFrom)]
    typed = {alias.name for node in imports if node.module.startswith("pktrace") for alias in node.names}
    documented = set(re.findall(r"`pktrace\.(\w+)", (ROOT / "docs/api.md").read_text()))

    assert {getattr(pktrace, name).__name__ for name in pktrace.__all__} == typed == documented
    assert not hasattr(pktrace, "Session")


def test_packets_are_there_inside_the_block_and_after_it(sessions):
    with pktrace.trace("udp", netns="client", drops=True) as trace:
        [session] = sessions
        assert trace.packets == []
        session.report(b.family(2, time_ns=b.START_NS + 1), b.dropped(1))
        assert ids(trace) == [1, 2]
        session.report(b.family(3, time_ns=b.START_NS + 2))

    assert (ids(trace), trace.complete, session.closed) == ([1, 2, 3], True, True)
    assert (session.request.filter_text, session.request.drops_only) == ("udp, filter-netns client", True)
    assert "DROPPED in router by the firewall" in trace.story()


def test_a_packet_that_is_alive_is_shown_and_then_replaced_by_its_ending(sessions):
    with pktrace.trace() as trace:
        sessions[0].report(b.family(1, b.LEAVING, b.PENDING, waiting=True))
        assert [packet.verdict.kind for packet in trace.packets] == ["pending"]
        sessions[0].report(Family([b.packet(1, b.LEAVING, b.SPLIT), b.packet(2, parent=1)]))
        assert [packet.verdict.kind for packet in trace.packets] == ["split", "delivered"]


def test_a_broken_expectation_shows_the_packet_and_a_living_one_counts(sessions):
    with pktrace.trace() as trace:
        sessions[0].report(b.family(1, waiting=True))
        trace.expect("1 delivered", "netns:server")
        sessions[0].report(b.dropped(2))
        with pytest.raises(AssertionError, match=r"(?s)^Expectation 'delivered' FAILED.*tcp dport 80 drop"):
            trace.expect("netns:client", "delivered")
        for bad in ((), ("deliverd",)):
            with pytest.raises(pktrace.UsageError):
                trace.expect(*bad)


@pytest.mark.parametrize(
    ("missed", "limit", "why"), [(1, 9, "pktrace missed events"), (0, 2, "latest 2 packets")]
)
def test_a_trace_with_holes_says_so_and_proves_nothing(sessions, missed, limit, why):
    with pktrace.trace(limit=limit) as trace:
        sessions[0].missed = missed
        sessions[0].report(*map(b.family, (1, 2, 3)))

        assert (ids(trace), trace.complete) == ([1, 2, 3][-limit:], False)
        assert why in trace.story()
        with pytest.raises(AssertionError, match=f"(?s)UNDECIDED.*{why}"):
            trace.expect("no-drops")


def test_a_selection_has_its_packets_and_their_answers_and_leaves_the_whole_alone(sessions):
    with pktrace.trace() as trace:
        web, served = trace.select("tcp port 80"), trace.select(netns="server")
        answer = b.family(
            3, b.TO_ROUTER, flow=ERROR_FLOW, time_ns=b.START_NS + 1, links=(Link("answers", 2),)
        )
        sessions[0].report(b.family(1, flow=b.DNS), answer, b.dropped(2))

    assert [(packet.id, packet.matched) for packet in web.packets] == [(2, True), (3, False)]
    assert ids(served) == [1]
    assert all(packet.matched for packet in trace.packets)
    web.expect("1 dropped", "dropped")


def causes(trace):
    return [finding.cause for finding in trace.findings]


def tick(seconds):
    return Tick(b.START_NS + seconds * 10**9)


def syn(number=1, **fields):
    return b.family(number, b.LEAVING, b.SENT, sender=b.CURL, headers=b.headers(transport_at=34), **fields)


def syn_ack(number=2, **fields):
    back = Flow("tcp", "10.0.2.2", 80, "10.0.1.2", 40312)
    return b.family(number, headers=b.headers(back, "SA"), time_ns=b.START_NS + 1, **fields)


def test_silence_is_a_finding_from_when_it_is_overdue_until_the_answer_comes(sessions):
    with pktrace.trace(dns_names=False) as trace:
        sessions[0].report(syn())
        assert (causes(trace), [each.outcome for each in trace.conversations]) == ([], ["open"])
        sessions[0].report(tick(2))
        assert (causes(trace), trace.findings[0].conversations) == (
            ["unanswered"],
            (trace.conversations[0].id,),
        )
        with pytest.raises(AssertionError, match=r"(?s)FAILED: 1 finding: .*no answer.*through eth0"):
            trace.expect("no-findings")
        sessions[0].report(syn_ack(waiting=True))
        trace.expect("no-findings")
    assert isinstance(trace.conversations[0], pktrace.Conversation)
    assert not sessions[0].request.payload


@pytest.mark.parametrize(("missed", "limit"), [(1, 9), (0, 1)])
def test_a_reply_that_may_have_been_lost_or_forgotten_is_no_silence(sessions, missed, limit):
    with pktrace.trace(limit=limit) as trace:
        sessions[0].missed = missed
        sessions[0].report(b.family(2, flow=b.DNS), syn(), tick(2))
        assert causes(trace) == []
        with pytest.raises(AssertionError, match="UNDECIDED"):
            trace.expect("no-findings")


def test_a_selection_has_its_own_findings_and_invents_no_silence(sessions):
    with pktrace.trace() as trace:
        sessions[0].report(syn(), tick(2))
        assert causes(trace.select("tcp port 80")) == ["unanswered"]
        sessions[0].report(syn_ack(), b.dropped(3, flow=b.DNS))

    assert causes(trace) == causes(trace.select("udp")) == ["firewall-rule"]
    for one_way in (trace.select("tcp dst port 80"), trace.select("dst port 80").select("tcp")):
        assert (ids(one_way), causes(one_way)) == ([1], [])


@pytest.mark.parametrize("all_drops", [False, True])
def test_routine_drops_are_findings_on_request(sessions, all_drops):
    with pktrace.trace(all_drops=all_drops) as trace:
        sessions[0].report(b.routine(1))
    assert causes(trace) == ["not-subscribed"] * all_drops


@pytest.mark.parametrize("name", ["v1", "v2", "v3", "noise", "call"])
def test_a_recording_has_the_findings_and_conversations_that_report_prints(capfd, name):
    path = ROOT / f"tests/unit/samples/{name}.pktrace"
    main(["report", str(path), "--json"])
    records = [json.loads(line) for line in capfd.readouterr().out.splitlines()]
    trace = pktrace.read(path)

    assert trace.findings
    assert [each.headline for each in trace.findings] == [
        each["headline"] for each in records if each["type"] == "finding"
    ]
    assert sorted(each.outcome for each in trace.conversations) == sorted(
        each["outcome"] for each in records if each["type"] == "conversation"
    )


def test_wait_for_returns_a_packet_that_comes_later(sessions):
    with pktrace.trace() as trace:
        sessions[0].report(b.family(1))
        later = threading.Thread(target=sessions[0].report, args=(b.dropped(2),))

        def is_dropped(packet):
            if not later.ident:
                later.start()
            return packet.verdict.kind == "dropped"

        assert trace.wait_for(is_dropped, timeout=60).id == 2
        with pytest.raises(TimeoutError, match=r"(?s)in 0 seconds.*DROPPED"):
            trace.wait_for(lambda packet: False, timeout=0)
    with pytest.raises(TimeoutError, match="before the trace ended"):
        trace.wait_for(lambda packet: False, timeout=3600)


def test_a_trace_that_breaks_off_raises_and_keeps_its_story(sessions):
    with pytest.raises(pktrace.TraceBroke, match="died"), pktrace.trace() as trace:
        sessions[0].report(b.dropped())
        sessions[0].break_off(pktrace.TraceBroke("The collector died."))
    with pytest.raises(pktrace.TraceBroke):
        trace.expect("dropped")
    assert not trace.complete
    assert re.search("(?s)DROPPED.*The collector died", trace.story())


def test_the_blocks_own_exception_comes_out_and_tracing_ends(sessions):
    with pytest.raises(KeyError), pktrace.trace():
        sessions[0].break_off(pktrace.TraceBroke("The collector died."))
        raise KeyError
    assert sessions[0].closed


def test_a_notice_is_a_warning_at_the_callers_line(sessions):
    with pytest.warns(RuntimeWarning, match="no such namespace") as caught, pktrace.trace():
        sessions[0].report(Notice("no such namespace \x1b"))
    assert (caught[0].filename, b.controls(str(caught[0].message))) == (__file__, set())


@pytest.mark.parametrize(
    "arguments", [{"filter": "tcp prot"}, {"snaplen": -1}, {"limit": 0}, {"netns": ""}, {"write": "/"}]
)
def test_a_bad_argument_is_refused_before_anything_is_attached(sessions, arguments):
    with pytest.raises(pktrace.UsageError), pktrace.trace(**arguments):
        pytest.fail("tracing began")
    assert sessions == []


SCRIPT = """
import json, os, warnings, pktrace
os.geteuid = lambda: 0
kinds = lambda trace: [packet.verdict.kind for packet in trace.packets]
try:
    with pktrace.trace("tcp", write="kept") as live:
        seen = [kinds(live)]
except pktrace.CannotTrace as error:
    raise SystemExit(str(error))
seen.append(kinds(pktrace.read("kept")))
os.truncate("kept", os.path.getsize("kept") - 1)
with warnings.catch_warnings(record=True) as caught:
    cut = pktrace.read("kept")
print(json.dumps([*seen, kinds(cut), live.complete, cut.complete, str(caught[0].message)]))
"""


def test_a_child_collectors_trace_can_be_kept_and_read_back(cli):
    result = cli.run(argv=[sys.executable, "-c", SCRIPT], plan="delivered dropped")

    *kinds, live_is_complete, cut_is_complete, warning = json.loads(result.stdout)
    assert kinds == [["delivered", "dropped"]] * 3
    assert (live_is_complete, cut_is_complete) == (True, False)
    assert "cut off" in warning
    assert cli.collector_is_gone()


def test_a_host_that_cannot_trace_raises_and_keeps_the_old_recording(cli):
    (cli.folder / "kept").write_text("old")
    result = cli.run(argv=[sys.executable, "-c", SCRIPT], plan="cannot")
    assert "refuses tracing" in result.stderr
    assert (cli.folder / "kept").read_text() == "old"


def test_read_refuses_what_is_no_recording():
    with pytest.raises(pktrace.UsageError):
        pktrace.read(Path(__file__))


def test_what_is_ignored_is_a_note_and_an_unknown_cause_is_refused(sessions):
    with pktrace.trace(ignore=["firewall-rule:tcp port 80"]) as trace:
        sessions[0].report(b.dropped(1))
        sessions[0].report(b.dropped(2, flow=b.DNS))
        assert [(each.cause, each.examples) for each in trace.notes] == [("firewall-rule", (1,))]
        assert [(each.cause, each.examples) for each in trace.findings] == [("firewall-rule", (2,))]
    with pytest.raises(pktrace.UsageError, match="firewall-rule"), pktrace.trace(ignore=["firewal-rule"]):
        pass
