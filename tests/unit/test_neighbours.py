"""Which request for a link address a waiting packet is told about."""

import pytest

from pktrace.model import Fact, Verdict
from pktrace.packets.surroundings import Recorded
from pktrace.packets.tables import Tables
from pktrace.subsystems.link.neighbour import WAITS, tell_what_became_of_the_request
from tests.unit import builders as b

EVIDENCE = (Fact(WAITS, "next_hop_ipv4", b.ARP.dst), Fact(WAITS, "asked_on", "eth0"))
FAILED = Verdict("dropped", "client", cause="neighbour-failed", subcause="unanswered", evidence=EVIDENCE)
IGNORED = Verdict("delivered", "router", cause="kernel", subcause="arp-ignore", dev="left")
ASKED = Verdict("consumed", "client", cause="solicited")


@pytest.mark.parametrize(
    ("has_asked", "request_ns", "subcause"),
    [(True, 1000, "request-ignored"), (False, -(10**9), "request-ignored"), (True, -(10**9), "unanswered")],
)
def test_an_earlier_request_counts_only_for_a_packet_that_caused_none(has_asked, request_ns, subcause):
    """Its own may be reported after it, and a setting or the namespace itself may have changed since."""
    memory, request = Recorded(Tables()), b.headers(b.ARP, "who-has")
    sent = b.solicitation(
        1, 9, path="client eth0: arp_xmit", verdict=IGNORED, headers=request, time_ns=b.START_NS + request_ns
    )
    family = [b.packet(2, verdict=FAILED), *[b.packet(3, verdict=ASKED, parent=2)] * has_asked]
    for packets in (sent.packets, family):
        tell_what_became_of_the_request(packets, memory)

    assert family[0].verdict.subcause == subcause
