"""One trace for a whole module of scenarios, with the kernel's own account of drops beside it."""

import itertools
import re
from pathlib import Path

from pktrace.subsystems.core.tracing import RETURN_HOOKS
from tests.kernel.pasting import assert_check_works
from tests.kernel.support import SERIES, brief

FIRST_PORT, LAST_PORT = 7000, 7999
PORTS = f"dst portrange {FIRST_PORT}-{LAST_PORT}"
TRACEFS = Path("/sys/kernel/tracing")
_ports = itertools.count(FIRST_PORT)


class Scene:
    """One test's share of the trace: a port that no other test uses."""

    def __init__(self, trace):
        self.trace, self.port = trace, next(_ports)
        (TRACEFS / "trace").write_text("")
        (TRACEFS / "events/skb/kfree_skb/enable").write_text("1")

    def close(self):
        (TRACEFS / "events/skb/kfree_skb/enable").write_text("0")

    def packets(self, records=None):
        """Those sent to the port, and their relatives."""
        found = {}
        for packet in sorted(
            self.trace.packets if records is None else records, key=lambda packet: packet["id"]
        ):
            if (packet["flow"] or {}).get("dport") == self.port or packet["parent"] in found:
                found[packet["id"]] = packet
        return list(found.values())

    def wait(self, condition):
        return self.trace.wait_for(lambda _: condition(self.packets()))

    def at_least(self, count):
        return self.wait(lambda packets: len(packets) >= count and packets)

    def only(self):
        [packet] = self.wait(lambda packets: packets)
        assert self.trace.is_whole(packet) and packet["matched"], brief(packet)
        return packet

    def with_verdict(self, kind):
        return self.wait(lambda packets: [packet for packet in packets if packet["verdict"]["kind"] == kind])

    def waiting(self):
        return self.trace.wait_for(lambda _: self.packets(self.trace.updates))

    def linked(self, packet, kind):
        [number] = [link["id"] for link in packet["links"] if link["kind"] == kind]
        return self.trace.wait_for(lambda packets: [other for other in packets if other["id"] == number])[0]

    def dropped(self, cause, netns):
        """The first drop's packet. Its reason and place must be the kernel's own, and its check must work."""
        packet = self.with_verdict("dropped")[0]
        verdict = packet["verdict"]
        assert (verdict["cause"], verdict["netns"], self.trace.is_whole(packet)) == (cause, netns, True), (
            brief(packet)
        )
        if verdict["reason"]:
            said = re.findall(r"location=\(?(\w+)\S* .*?reason: (\w+)", (TRACEFS / "trace").read_text())
            # Before 6.3 the tracepoint prints the place as a hashed pointer.
            places = [place for place, reason in said if reason == verdict["reason"]]
            assert verdict["function"] not in RETURN_HOOKS, brief(packet)
            hidden = SERIES == "6.1" or any(place in RETURN_HOOKS for place in places)
            assert places and (hidden or verdict["function"] in places), brief(packet)
        assert_check_works(verdict)
        return packet
