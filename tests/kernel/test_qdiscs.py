"""Which qdisc dropped a packet, and at which of its limits."""

import socket
import struct
import time

import pytest

from tests.kernel.support import SERIES, brief

MODULES = "sch_tbf sch_netem sch_htb sch_fq sch_fq_codel cls_matchall act_gact act_mirred"
SERVER = "10.0.2.2"
SLOW = "root handle 1: tbf rate 8kbit burst 1100"
SO_TXTIME = 61


def on(series, *values):
    return pytest.param(*values, marks=pytest.mark.quick_on(series))


def dropped(scene, netns="router"):
    """Not scene.dropped: the kernel's own trace prints a qdisc's reason as a number."""
    verdict = scene.with_verdict("dropped")[0]["verdict"]
    assert (verdict["cause"], verdict["netns"]) == ("qdisc", netns)
    return verdict["subcause"], verdict["explanation"]


@pytest.mark.parametrize(
    ("qdiscs", "subcause", "words"),
    [
        ([f"{SLOW} limit 2000"], "limit", "tbf's queue is full (limit 2000 bytes)"),
        (
            ["root handle 5: netem loss 100%"],
            "loss",
            "netem 5: is set to lose packets on purpose (loss 100%)",
        ),
        on("6.12", ["root handle 5: netem delay 1s limit 2"], "limit", "netem 5: is full (limit 2 packets)"),
        on(
            "6.1", ["root handle 1: tbf rate 1mbit burst 500 limit 9000"], "burst", "bucket of tbf 1: (burst "
        ),
        on(
            "7.3",
            [f"{SLOW} limit 9000", "parent 1: handle 2: pfifo limit 2"],
            "limit",
            "pfifo 2: is full (limit 2 packets)",
        ),
        (
            [f"{SLOW} limit 9000", "parent 1: handle 2: fq_codel limit 2"],
            "limit-or-memory",
            "(limit 2 packets, memory_limit",
        ),
        on(
            "7.3",
            [f"{SLOW} limit 99000", "parent 1: handle 2: fq flow_limit 2"],
            "one-of-its-limits" if SERIES == "6.1" else "flow-limit",
            "flow_limit 2 packets",
        ),
        on("6.12", ["root handle 1: htb direct_qlen 0"], "direct-queue", "no class of htb 1:"),
    ],
)
def test_a_burst_meets_a_limit(net, scene, qdiscs, subcause, words):
    net.router.run("\n".join(f"tc qdisc add dev right {qdisc}" for qdisc in qdiscs))
    sender = net.client.socket()
    for _ in range(14):
        sender.sendto(bytes(900), (SERVER, scene.port))

    found = scene.wait(lambda packets: [p for p in packets if p["verdict"]["cause"] == "qdisc"])[0]
    verdict = found["verdict"]
    assert (verdict["subcause"], words in verdict["explanation"]) == (subcause, True), brief(found)
    assert "dropped 0," not in net.router.run("tc -s qdisc show dev right root")


def test_a_queue_that_stays_long(net, scene):
    net.router.run("""tc qdisc add dev right root handle 1: tbf rate 200kbit burst 1100 limit 99000
        tc qdisc add dev right parent 1: handle 2: fq_codel noecn""")
    net.server.bound(SERVER, scene.port)
    sender = net.client.socket()
    for _ in range(40):
        sender.sendto(bytes(900), (SERVER, scene.port))
    subcause, explanation = dropped(scene)
    assert (subcause, "fq_codel 2:" in explanation, "target" in explanation) == ("congestion", True, True)


@pytest.mark.kernels("6.12", "6.17", "7.2", "7.3")
def test_a_packet_for_the_far_future(net, scene):
    net.client.run("tc qdisc add dev eth0 root fq")
    sender = net.client.socket()
    sender.setsockopt(socket.SOL_SOCKET, SO_TXTIME, struct.pack("iI", time.CLOCK_MONOTONIC, 0))
    when = struct.pack("Q", time.monotonic_ns() + 100 * 10**9)
    sender.sendmsg([b"hello"], [(socket.SOL_SOCKET, SO_TXTIME, when)], 0, (SERVER, scene.port))
    assert dropped(scene, "client")[0] == "horizon"


@pytest.mark.quick_on("6.1")
def test_a_qdisc_that_is_removed_with_packets_in_it(net, scene):
    net.router.run("tc qdisc add dev right root netem delay 20s")
    net.client.send(SERVER, scene.port)
    net.router.run("tc qdisc del dev right root")
    assert dropped(scene)[0] == "reset"


def filter_in_a_qdisc(net, action):
    net.router.run(f"""ip link add other up type dummy; tc qdisc add dev right root handle 1: fq_codel
        tc filter add dev right parent 1: protocol ip matchall action {action}""")


def test_a_filter_that_drops_is_no_full_queue(net, scene):
    filter_in_a_qdisc(net, "drop")
    net.client.send(SERVER, scene.port)

    verdict = scene.with_verdict("dropped")[0]["verdict"]
    assert (verdict["cause"], verdict["dev"]) == ("tc-action", "right")


def test_a_filter_that_redirects_drops_nothing(net, scene):
    filter_in_a_qdisc(net, "mirred egress redirect dev other")
    net.client.send(SERVER, scene.port)

    original, clone = scene.at_least(2)
    assert (original["verdict"]["cause"], clone["verdict"]["dev"]) == ("redirected", "other"), brief(original)
