"""What --on-failure prints."""

import weakref
from pathlib import Path

from pktrace.filter.parse import parse
from pktrace.findings.engine import Engine
from pktrace.model import Flow, Tick
from pktrace.output.text.examples import LIMIT, Examples
from pktrace.output.text.failure import FailureReport
from pktrace.session.events import read_events
from tests.unit import builders as b

SYSLOG = b.DNS._replace(dport=514)
SHORT = b.legs("client eth0: ip_output")


def failure_report(*events):
    *events, summary = b.trace(*events)
    summary.conclusion = b.play(Engine(), events).conclude(summary)
    return b.play(FailureReport(), events).text(summary)


def noise(first, verdict=b.SENT, flow=SYSLOG):
    """More than is kept."""
    return [b.family(number, SHORT, verdict, flow=flow) for number in range(first, first + LIMIT + 1)]


def shown(text):
    return [line.split()[0] for line in text.splitlines() if line.startswith("#")]


def test_each_finding_comes_once_and_last_with_its_first_example_amid_any_noise():
    drops = [b.dropped(number) for number in (5004, 5003, 5002, 5001, 5000)]
    text = failure_report(*noise(1), *drops, *noise(6000, b.NO_ROUTE), *noise(8000, b.ROUTINE))

    examples, findings = text.split("\n2 findings\n")
    assert sorted(shown(examples)) == ["#5000", "#6000"]
    assert "nft_do_chain" in examples and "1,006 dropped" in examples
    assert (findings.count("by the firewall"), findings.count("for lack of a route")) == (1, 1)


def test_a_place_that_never_existed_is_named_beside_no_findings():
    *events, summary = read_events(str(Path(__file__).with_name("samples") / "places.pktrace.gz"))
    engine = b.play(Engine(filters=[parse(None, netns="ruoter")]), events[:1])
    summary.conclusion = engine.conclude(summary)

    assert "no netns 'ruoter'" in " ".join(FailureReport().text(summary).partition("No findings.")[2].split())


def test_a_fault_without_a_drop_has_its_example_too():
    back = Flow("tcp", "10.0.2.2", 80, "10.0.1.2", 40312)
    refused = [b.family(5000, SHORT, b.SENT), b.family(5001, headers=b.headers(back, "RA"))]
    text = failure_report(*noise(1), *refused, *noise(6000))
    assert shown(text) == ["#5001"] and "was refused" in text.split("\n1 finding\n")[1]


def test_a_conversation_stands_in_for_an_example_that_looked_like_the_rest():
    def syn(number, source):
        return b.family(number, SHORT, b.SENT, flow=b.WEB._replace(sport=source), sender=b.CURL)

    to_many = b.WEB._replace(dst="10.0.2.255")
    before = [b.family(number, SHORT, b.SENT, flow=to_many) for number in range(1, LIMIT + 2)]
    text = failure_report(*before, syn(5000, 7), *noise(6000), Tick(b.START_NS + 2 * 10**9))

    ways, findings = text.split("\n1 finding\n")
    assert shown(ways) == [] and "TCP 10.0.1.2:7 > 10.0.2.2:80" in ways and "client eth0" in ways
    assert "#5000" in findings


def test_a_healthy_trace_says_that_the_network_is_not_to_blame():
    text = failure_report(b.family(flow=SYSLOG))
    assert text.startswith("1 packet,") and text.endswith("\nNo findings.\n")


def test_the_examples_take_bounded_memory_though_every_packet_differs():
    examples, alive = Examples(), []
    for number in range(10 * LIMIT):
        family = b.family(number, SHORT, (b.SENT, b.NO_ROUTE)[number % 2]._replace(netns=str(number)))
        examples.consider(family)
        alive.append(weakref.ref(family))
    assert sum(each() is not None for each in alive) <= 4 * LIMIT
