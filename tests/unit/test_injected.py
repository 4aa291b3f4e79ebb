"""A drop that `pktrace fault` has made is no fault, and hides none."""

import io

from pktrace.findings.detectors.drops import observe_drop
from pktrace.findings.engine import Engine
from pktrace.findings.incident import Incident, link
from pktrace.model import INJECTED, Verdict
from pktrace.output.phrases import summary_text
from pktrace.output.text.stats import StatsOutput
from pktrace.subsystems.core import routine
from tests.unit import builders as b

ON_PURPOSE = Verdict(
    "dropped", "server", "udp_queue_rcv_one_skb", "SOCKET_FILTER", INJECTED, headline="on purpose"
)


def injected(number=1):
    return b.family(number, verdict=ON_PURPOSE, flow=b.DNS)


def test_only_a_conversation_with_a_finding_is_troubled():
    conclusion = b.play(Engine(), [b.header(), injected(1), b.dropped(2)]).conclude(b.summary())
    assert [each.cause for each in conclusion.findings] == ["firewall-rule"]
    assert {each.flow: each.troubled for each in conclusion.conversations} == {b.WEB: True, b.DNS: False}


def test_the_loss_of_an_icmp_error_is_not_put_down_to_it():
    ours, theirs = (observe_drop(each.packets[0]) for each in (injected(1), b.dropped(2)))
    theirs.is_of_an_error, theirs.first_ns = True, ours.first_ns
    assert [each.root.kind.cause for each in link([Incident(ours), Incident(theirs)])] == [
        INJECTED,
        "firewall-rule",
    ]


def test_stats_count_it_apart():
    stream = io.StringIO()
    b.play(StatsOutput(stream, None), b.trace(injected()))
    text = " ".join(stream.getvalue().split())
    assert "1 0 UDP 10.0.1.2" in text and "dropped (injected)" in text and "Drop causes" not in text


def test_a_copy_that_arrives_does_not_make_it_routine_as_well():
    family = injected()
    family.packets.append(
        b.packet(2, "server br0: br_flood skb_clone", flow=b.DNS, parent=1, relation="clone")
    )
    routine.by_the_fate_of_the_other_copies(family.packets, None)
    assert summary_text(b.trace(family, injected=1)[-1]).startswith("2 packets, 0 dropped, 1 injected.")
