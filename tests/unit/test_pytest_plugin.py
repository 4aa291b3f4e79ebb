"""The pytest plugin, in pytest runs of its own around a stand-in session."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pktrace.filter.interpret.matcher import matcher
from pktrace.filter.parse import parse
from pktrace.model import Flow
from pktrace.pytest_plugin.scope import shared_filter
from tests.unit import builders as b

ROOT = Path(__file__).resolve().parents[2]
CONFTEST = """
import os, pytest, pktrace.api.feed
from tests.unit.stand_ins.session import Session

pktrace.api.feed.Session = Session
if "REFUSE" in os.environ:
    Session.refusal = pktrace.CannotTrace("This kernel refuses tracing programs.")

def pytest_unconfigure():
    with open("sessions", "a") as log:
        log.writelines(f"{each.closed} {bool(each.request.filter)}\\n" for each in Session.opened)
"""
PRELUDE = """
import os, sys, pytest
from tests.unit import builders as b
from tests.unit.stand_ins.session import Session

def happen(build, number, **fields):
    session = Session.opened[0]
    session.report(build(number, **{"time_ns": session.now(), **fields}))

def ids(trace):
    return [packet.id for packet in trace.packets]
"""


@pytest.fixture
def run(tmp_path):
    """Returns the output, and for each test its outcome and that outcome's text."""

    def run(tests, *options, conftest=CONFTEST, prelude=PRELUDE, **env):
        (tmp_path / "conftest.py").write_text(conftest)
        (tmp_path / "test_it.py").write_text(prelude + textwrap.dedent(tests))
        argv = [sys.executable, "-m", "pytest", "-ppktrace.pytest_plugin", "--strict-markers", "--junitxml=x"]
        env = {**os.environ, "PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", **env}
        done = subprocess.run(
            [*argv, *options], cwd=tmp_path, env=env, capture_output=True, text=True, timeout=120
        )
        cases = ElementTree.parse(tmp_path / "x").iter("testcase")
        return done.stdout, {
            case.get("name"): (case[0].tag, case[0].text) if len(case) else ("passed", "") for case in cases
        }

    return run


def kinds(outcomes):
    return {name: kind for name, (kind, _) in outcomes.items()}


@pytest.mark.parametrize("options", [(), ("--pktrace-all-drops",)])
def test_routine_drops_count_on_request_and_a_failure_tells_its_calls(run, options):
    tests = """
        @pytest.mark.pktrace("tcp")
        def test_default(packet_trace):
            happen(b.routine, 1)
            packet_trace.expect("no-drops")

        @pytest.mark.pktrace("tcp", all_drops=True)
        def test_marked(packet_trace):
            happen(b.routine, 2)
            packet_trace.expect("no-drops")

        @pytest.mark.pktrace("tcp")
        def test_call():
            happen(b.call, b.WEB)
            happen(b.call, b.DNS)
            assert False
    """
    _, outcomes = run(tests, *options)

    assert list(kinds(outcomes).values()) == ["failure" if options else "passed", "failure", "failure"]
    assert "ENETUNREACH: TCP" in outcomes["test_call"][1] and "UDP to" not in outcomes["test_call"][1]


def test_each_test_gets_its_own_packets_from_one_trace_and_a_failure_tells_them(run, tmp_path):
    output, outcomes = run("""
        @pytest.mark.pktrace("udp port 53")
        def test_first(packet_trace):
            happen(b.family, 1, flow=b.DNS, waiting=True)
            happen(b.dropped, 2)
            assert ids(packet_trace) == [1]

        def test_untraced():
            happen(b.family, 3, flow=b.DNS)
            assert False

        @pytest.mark.pktrace("UDP(dport=53)", netns="server")
        def test_second(packet_trace):
            happen(b.family, 1, flow=b.DNS, time_ns=b.START_NS)
            happen(b.family, 4, flow=b.DNS)
            happen(b.dropped, 5, flow=b.DNS)
            assert ids(packet_trace) == [4]

        @pytest.mark.pktrace("tcp")
        def test_failing():
            happen(b.dropped, 6)
            for number in range(7, 40):
                happen(b.family, number)
            assert False

        @pytest.fixture
        def broken():
            happen(b.dropped, 40)
            raise OSError

        @pytest.mark.pktrace("tcp")
        def test_setup(broken): pass

        @pytest.mark.pktrace("tcp prot")
        def test_bad_filter(): pass

        @pytest.mark.pktrace("skb.len > 9")
        def test_kernel_filter(): pass

        @pytest.mark.pktrace("tcp", namespace="x")
        def test_bad_marker(): pass

        def test_late(request):
            request.getfixturevalue("packet_trace")
    """)

    assert [name for name, kind in kinds(outcomes).items() if kind == "passed"] == [
        "test_first",
        "test_second",
    ]
    assert (tmp_path / "sessions").read_text() == "True True\n"
    assert "pktrace" not in outcomes["test_untraced"][1]
    for text in (outcomes["test_failing"][1], output):
        assert all(part in text for part in ("#6 ", "tcp dport 80 drop", "#39 ", "Not shown: 14 packets"))
        assert "by the firewall" in text.split("Not shown")[1].split("1 finding\n")[1]
    for name, part in {
        "test_setup": "#40 ",
        "test_bad_filter": "bad filter",
        "test_kernel_filter": "pktrace.trace()",
        "test_bad_marker": "netns=NAME",
        "test_late": "too late",
    }.items():
        assert part in outcomes[name][1]


def test_a_test_has_neither_the_findings_nor_the_losses_of_the_one_before(run):
    output, outcomes = run("""
        from pktrace.model import Tick

        @pytest.mark.pktrace("tcp")
        def test_lossy(packet_trace):
            happen(b.dropped, 1)
            Session.opened[0].missed = 5
            packet_trace.expect("no-findings")

        @pytest.mark.pktrace("tcp")
        def test_healthy(packet_trace):
            happen(b.family, 2, headers=b.headers(transport_at=34))
            packet_trace.expect("no-findings")

        @pytest.mark.parametrize("_", [
            pytest.param(0, id="both", marks=pytest.mark.pktrace("tcp port 80")),
            pytest.param(0, id="one-way", marks=pytest.mark.pktrace("tcp dst port 80")),
        ])
        def test_silence(packet_trace, _):
            syn = b.headers(transport_at=34)
            happen(b.family, 3, path=b.LEAVING, verdict=b.SENT, sender=b.CURL, headers=syn)
            Session.opened[0].report(Tick(b.START_NS + 2 * 10**9, missed=5))
            packet_trace.expect("no-findings")
    """)

    assert list(kinds(outcomes).values()) == ["failure", "passed", "failure", "failure"], output
    assert "got no answer" in outcomes["test_silence[both]"][1]


def test_under_xdist_a_test_gets_its_own_processes_packets_and_the_story_reaches_the_controller(
    run, tmp_path
):
    tests = """
        @pytest.mark.parametrize("n", range(4))
        def test_own(packet_trace, n):
            request = Session.opened[0].request
            assert request.pids == [os.getpid()] and request.marks_owned
            happen(b.family, 1, is_owned=True)
            happen(b.family, 2)
            happen(b.solicitation, 3, cause=1)
            happen(b.solicitation, 4, cause=2)
            assert ids(packet_trace) == [1, 3]

        def test_failing():
            happen(b.dropped, 9, is_owned=True)
            assert False
    """
    output, outcomes = run(tests, "--pktrace", "-pxdist.plugin", "-n2")

    assert sorted(kinds(outcomes).values()) == ["failure", *["passed"] * 4], output
    assert "DROPPED in router" in output
    assert (tmp_path / "sessions").read_text() == "True False\n" * 2


WANTING_A_TRACE = """
    def test_fixture(packet_trace): pass

    @pytest.mark.pktrace
    def test_marker(): pass

    @pytest.mark.skip
    def test_skipped(packet_trace): pass
"""


@pytest.mark.parametrize(
    ("option", "wanted"),
    [("-Werror::RuntimeWarning", ["skipped", "passed"]), ("--pktrace-required", ["error", "error"])],
)
def test_a_host_that_cannot_trace_is_tried_once_and_says_why(run, tmp_path, option, wanted):
    output, outcomes = run(WANTING_A_TRACE, option, REFUSE="1")

    assert list(kinds(outcomes).values()) == [*wanted, "skipped"]
    assert "refuses tracing" in outcomes["test_fixture"][1]
    assert "refuses tracing" in output
    assert len((tmp_path / "sessions").read_text().splitlines()) == 1


def test_a_run_that_traces_nothing_imports_only_the_plugins_first_file(run):
    tests = """
        def test_it():
            assert {name for name in sys.modules if "pktrace" in name} == {"pktrace", "pktrace.pytest_plugin"}
    """
    output, outcomes = run(tests, conftest="", prelude="import sys")
    assert kinds(outcomes) == {"test_it": "passed"}, output


FILTERS = [
    "tcp port 80",
    "UDP(dport=53)",
    "not TCP",
    'IP(dst="10.0.2.3")/UDP()',
    "TCP.sport == 7",
    "udp port 7",
]
PACKETS = [
    b.packet(flow=Flow(proto, "10.0.1.2", sport, dst, dport))
    for proto in ("tcp", "udp")
    for sport in (7, 999)
    for dst in ("10.0.2.2", "10.0.2.3")
    for dport in (53, 80)
]


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.sampled_from(FILTERS), min_size=1, max_size=4))
def test_the_runs_filter_picks_what_any_tests_filter_picks(texts):
    together, apart = matcher(shared_filter(texts)), [matcher(parse(text)) for text in texts]
    assert list(map(together, PACKETS)) == [any(each(packet) for each in apart) for packet in PACKETS]


@pytest.mark.parametrize("other", [None, "vlan 7", 'netns == "later"'])
def test_the_run_takes_every_packet_where_filters_cannot_be_joined(other):
    assert shared_filter(["udp", other]) is None


@pytest.mark.parametrize("options", [(), ("--pktrace-ignore=firewall-rule",)])
def test_what_is_ignored_is_a_note_for_one_test_or_for_all(run, options):
    tests = """
        @pytest.mark.pktrace("tcp")
        def test_default(packet_trace):
            happen(b.dropped, 1)
            packet_trace.expect("no-findings")

        @pytest.mark.pktrace("tcp", ignore="firewall-rule")
        def test_marked(packet_trace):
            happen(b.dropped, 2)
            packet_trace.expect("no-findings")
            assert [note.cause for note in packet_trace.notes] == ["firewall-rule"]

        @pytest.mark.pktrace("tcp", ignore="no-socket")
        def test_another(packet_trace):
            happen(b.dropped, 3)
            packet_trace.expect("no-findings")
    """
    _, outcomes = run(tests, *options)

    unmarked = "passed" if options else "failure"
    assert list(kinds(outcomes).values()) == [unmarked, "passed", unmarked]
