"""The back end of last resort, on the kernel that has nothing better."""

import socket
from pathlib import Path

import pytest

from tests.kernel.support import functions, tracing, wait_until
from tests.kernel.test_tracing import SERVER, check_http, counter, http_request, interleave

pytestmark = pytest.mark.kernels("6.1")


def probes():
    return Path("/sys/kernel/debug/kprobes/list").read_text().count("\n")


@pytest.mark.long
def test_single_kprobes_tell_the_same_stories_as_the_trampoline_and_exit_at_once(net):
    net.warm_up()
    for side in (net.client, net.router, net.server):  # or they would go stale between the two traces
        side.run("ip -4 n | while read a _ d _ m _; do ip n change $a dev $d lladdr $m nud permanent; done")
    net.listener = net.server.bound(SERVER, 80, socket.SOCK_STREAM)
    net.listener.listen()
    net.router.nft("table inet fw { chain in { type filter hook forward priority 0; udp dport 6 drop; }; }")
    arguments = (
        "port 80 or udp dst port 5000 or udp dst port 6 or udp dst port 7",
        "--kmods",
        "veth,nf_tables",
    )

    def stories(backend):
        before = counter(net.client, "TcpInSegs") + counter(net.server, "TcpInSegs")
        with tracing(*arguments, "--backend", backend) as trace:
            curl = http_request(net)
            net.client.send(SERVER, 6)
            net.client.send(SERVER, 7)
            interleave(net, 5000, 5001, 10)
        sent = counter(net.client, "TcpInSegs") + counter(net.server, "TcpInSegs") - before
        packets = sorted(trace.matched, key=lambda packet: packet["id"])
        check_http([packet for packet in packets if packet["flow"]["proto"] == "tcp"], curl, sent)
        dropped, closed, *delivered = (packet for packet in packets if packet["flow"]["proto"] == "udp")
        assert dropped["verdict"]["rule"]["text"] == "udp dport 6 drop"
        assert (closed["verdict"]["cause"], len(delivered)) == ("no-socket", 10)
        return [*functions(dropped), *functions(delivered[-1])]

    assert stories("trampoline") == stories("kprobe")
    left = probes()
    assert left > 100, "pktrace has exited without waiting for the kernel"
    wait_until(lambda: probes() < left)
