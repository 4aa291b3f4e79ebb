"""Options that narrow or deepen a trace leave its verdicts alone, or say what they cost."""

import contextlib
import mmap
import subprocess

import pytest

from pktrace import abi
from pktrace.collect.request import Request
from pktrace.collect.tracer import Tracer
from pktrace.filter.parse import parse
from tests.kernel.support import SERIES, tracing
from tests.kernel.test_tracing import BACKENDS, counter

SERVER = "10.0.2.2"


@pytest.mark.long
def test_kmods_still_matches_connections_and_says_what_a_verdict_lacks(net):
    net.warm_up()
    net.router.nft(f"""table ip fw {{
        chain pre {{ type nat hook prerouting priority -100; ip daddr 10.0.9.1 dnat to {SERVER}; }}
        chain post {{ type nat hook postrouting priority 100; }}
        chain forward {{ type filter hook forward priority 0; policy drop
            udp dport 7 reject; udp dport 6 accept; udp sport 6 accept; }}
    }}""")
    backend = net.server.bound(SERVER, 6)
    with tracing("src host 10.0.9.1 or udp port 7", "--kmods", "veth,nf_tables", "--conntrack") as trace:
        sender = net.client.send("10.0.9.1", 6)
        backend.sendto(*backend.recvfrom(100))
        sender.recv(100)
        net.client.send(SERVER, 7)

    reply, rejected = sorted(trace.matched, key=lambda packet: packet["id"])
    assert reply["flow"]["src"] == SERVER, "matched before it was translated back"
    verdict = rejected["verdict"]
    assert verdict["cause"] == "firewall" and "nft_reject_ipv4_eval" in verdict["untraced"], (
        "and not the policy"
    )
    assert "--kmods leaves out nft_reject_ipv4" in verdict["explanation"]


@pytest.mark.long
def test_returns_leave_a_drop_after_a_tail_call_its_place(net, trampoline):
    subprocess.run(["modprobe", "bridge"], check=True)
    net.warm_up()
    net.warm_up("fd00:2::2")
    net.router.run("""ip route add blackhole 10.0.9.1; ip route add blackhole fd00:9::1
        ip link add br0 up type bridge
        ip link add port up master br0 type veth peer name far netns server""")
    net.server.run("""ip address add 10.0.7.1/24 dev far; ip link set far up
        ip neigh add 10.0.7.2 lladdr 02:00:00:00:00:02 dev far""")

    def places(*options):
        with tracing("udp port 7", *options) as trace:
            for address in ("10.0.9.1", "fd00:9::1", SERVER):
                net.client.send(address, 7)
            net.server.send("10.0.7.2", 7)
        return sorted(
            (p["flow"]["dst"], p["verdict"]["cause"], p["verdict"]["function"]) for p in trace.matched
        )

    plain = places()
    assert len(plain) == 4
    for backend in BACKENDS[SERIES]:
        assert places("--returns", "--backend", backend) == plain, backend


@pytest.mark.long
def test_an_icmp_error_that_is_never_sent_is_not_awaited_for_ever(net):
    net.warm_up()
    net.server.sysctl("net.ipv4.icmp_ratelimit", 1_000_000)
    for _ in range(10):  # use up the burst that the limit allows
        net.client.send(SERVER, 7)
    errors = counter(net.server, "IcmpOutDestUnreachs")
    with contextlib.ExitStack() as stack:
        tracer = Tracer(Request(filter=parse("udp port 7")), stack)
        tracer.start(lambda _text: None, lambda: False)
        memory = stack.enter_context(mmap.mmap(tracer.templates.object.map_fd(".bss"), abi.SHARED_SIZE))
        net.client.send(SERVER, 7)
        at, size = abi.SHARED["answers_due"]
        assert (tracer.shared.counter("serial"), memory[at : at + size]) == (1, bytes(size))
    assert (counter(net.server, "UdpNoPorts"), counter(net.server, "IcmpOutDestUnreachs")) == (11, errors)
