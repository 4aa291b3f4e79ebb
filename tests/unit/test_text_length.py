"""What text folds, hides and puts in order, and what it must not."""

import io
import re
from pathlib import Path

import pytest

from pktrace.model import Change, Dns, Fact, Family, Link, Process, Rule, Tick, Verdict
from pktrace.output.text.order import MAX_HELD
from pktrace.output.text.output import TextOutput
from pktrace.packets.pipeline import Pipeline
from pktrace.stream.recording import RecordingReader
from tests.unit import builders as b
from tests.unit.test_text import shown, text

# The case healthy-http, on 6.1, and on 7.3 while the kernel skipped probes.
HTTP, LOSSY = (Path(__file__).parent / "samples" / f"http-{name}.pktrace" for name in ("6.1", "lossy"))
FOR_PACKETS = 36  # of a screen of 45 lines; the others are the header, the conversation and the summary
MS = 1_000_000


def events_of(path):
    pipeline = Pipeline()
    with RecordingReader(str(path)) as reader:
        return [each for _, record in reader.records() for each in pipeline.feed(record)] + pipeline.finish()


def numbers(data):
    return [int(number) for number in re.findall(r"(?m)^(?:[├└]─ )?#(\d+) ", data)]


@pytest.mark.parametrize("path", [HTTP, LOSSY])
def test_a_healthy_request_fits_a_screen_and_reads_in_order(path):
    data, _ = shown(events_of(path))

    assert len(data.splitlines()) <= FOR_PACKETS and max(map(len, data.splitlines())) <= 80
    assert re.findall(r"(?m)^#.* \[(\w+)\]", data)[:4] == ["S", "SA", "A", "PA"]
    assert data.count("veth_xmit") == 4  # one path each way
    assert len(re.findall("DELIVERED|MERGED", data)) == len(numbers(data)) >= 10


def test_it_still_fits_with_a_needless_retransmission_and_its_ack():
    *events, summary = events_of(HTTP)
    sent = {each.packets[0].id: each.packets[0] for each in events if isinstance(each, Family)}
    request, ack = sent[10], sent[11]
    run_up = "ip_rcv ip_local_deliver tcp_v4_rcv tcp_v4_do_rcv tcp_rcv_established tcp_validate_incoming"
    last = b.legs(f"server eth0: {run_up} tcp_send_dupack tcp_drop_reason")[0]
    before = tuple(leg for leg in request.legs if leg.netns != "server")
    path = (*before, last._replace(start=sum(len(leg.functions) for leg in before)))
    old = Verdict("dropped", "server", reason="TCP_OLD_DATA", explanation="It had come already.", check="ss")
    again = b.family(30, path, old, headers=request.headers, links=(Link("retransmits", 10),))
    duplicate = b.family(31, ack.legs, ack.verdict, headers=ack.headers)
    again.packets[0].host = duplicate.packets[0].host = request.host
    again.packets[0].time_ns = duplicate.packets[0].time_ns = sent[max(sent)].time_ns + 1

    data, _ = shown([*events, again, duplicate, summary])

    assert len(data.splitlines()) <= FOR_PACKETS
    assert "path as #1 through router right, then" in data and "tcp_send_dupack" in data


def test_verbose_keeps_every_packet_and_hop_and_adds_the_window_and_options():
    events = events_of(LOSSY)
    packets = [packet for each in events if isinstance(each, Family) for packet in each.packets]

    data, _ = shown(events, verbose=True)

    assert sorted(numbers(data)) == sorted(packet.id for packet in packets)
    assert data.count(" cpu") == sum(len(packet.hops) for packet in packets)
    # The SYN's header ends in faf0 ... 020405b4 0402 080a e1fcf271 00000000 01 030308.
    assert "win 64240, mss 1460, sackOK, ts 3791450737 echo 0, wscale 8\n" in data
    assert "clone of" in data and "clone of" not in shown(events)[0]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("0101 050a 00000001 00000009", "win 512, sack 1-9"),
        ("0101 fd02", "win 512, option 253"),
        ("0101 0800", "win 512"),
        ("1312" + "61" * 16 + "0101", "win 512, md5"),
    ],
)
def test_odd_tcp_options(options, words):
    plain, added = b.headers(payload=40), bytes.fromhex(options)
    frame = plain.frame[:46] + bytes([(5 + len(added) // 4) << 4]) + plain.frame[47:] + added
    assert f"    {words}" in text(b.family(headers=plain._replace(frame=frame)), verbose=True)


def test_caches_do_not_make_a_path_new_and_an_unknown_function_does():
    warm = "client eth0: ip_output veth_xmit | server eth0: ip_rcv tcp_v4_rcv tcp_v4_do_rcv"
    cold = warm.replace("veth_xmit", "neigh_resolve_output veth_xmit").replace("v4_do_rcv", "add_backlog")

    data = text(b.family(1, cold), b.family(2, warm), b.family(3, warm.replace("ip_rcv", "odd_hook ip_rcv")))

    assert "[S]  as #1, DELIVERED\n#3" in data and "odd_hook" in data


def test_a_drop_keeps_what_led_to_it_though_a_delivery_went_that_way():
    path = b.legs("server eth0: ip_rcv ip_route_input_noref fib_validate_source skb_release_data")
    seen = b.NO_ROUTE._replace(evidence=(Fact("fib_validate_source", "rp_filter", 1),))
    families = b.family(1, path), b.family(2, path, seen)

    delivery, _, drop = text(*families).partition("#2")

    assert "ip_route_input_noref" not in delivery
    assert "ip_rcv > ip_route_input_noref > fib_validate_source" in drop and "seen at" not in drop
    assert "seen at fib_validate_source: rp_filter 1" in text(*families, verbose=True)


def test_a_clone_that_did_more_than_solicit_is_shown():
    asked = Verdict("consumed", "client", cause="solicited")
    clones = [b.packet(n, verdict=v, parent=1, relation="clone") for n, v in ((2, asked), (3, b.FIREWALLED))]
    assert numbers(text(Family([b.packet(1), *clones]))) == [1, 3]


def test_a_rewrite_is_told_again_only_if_it_or_its_rule_is_another():
    first = Change(3, "rewrite", b.WEB._replace(dst="10.96.0.1"), b.WEB, "rule", Rule("ip", "nat", "pre", 2))
    changes = (
        first,
        first._replace(author="conntrack-entry", rule=None),
        first._replace(rule=first.rule._replace(handle=5)),
        first._replace(after=b.WEB._replace(dst="10.0.2.3")),
    )

    told = re.split(r"(?m)^#", text(*(b.family(n, changes=(each,)) for n, each in enumerate(changes, 1))))[1:]

    assert ["rewritten in" in each for each in told] == [True, False, True, True]
    assert "rewritten as #1" in told[1]


def test_the_sender_of_a_repeat_is_that_of_the_packet_that_it_names():
    path, senders = b.legs(b.DELIVERED_PATH), (None, b.CURL, b.CURL, Process(9, "dig"))

    data = text(*(b.family(n, path, sender=each) for n, each in enumerate(senders, 1)), width=200)

    ends = [line.partition("[S]")[2] for line in data.splitlines()[-3:]]
    assert ends == [
        ", from curl[812]  as #1, DELIVERED",
        "  as #2, DELIVERED",
        ", from dig[9]  as #1, DELIVERED",
    ]


@pytest.mark.parametrize(
    ("dns", "words"),
    [
        (Dns(1, "example.com", "AAAA"), "AAAA? example.com"),
        (Dns(1, "example.com", "A", "NXDOMAIN"), "A example.com: NXDOMAIN"),
        (Dns(1, "example.com", "A", "NOERROR", 2), "A example.com: 2 answers"),
        (Dns(1, result="REFUSED"), "DNS reply: REFUSED"),
        (Dns(1), "DNS query"),
        (Dns(1, "\x1b[2J", "A"), "A? \\x1b[2J"),
    ],
)
def test_a_packets_line_has_its_dns_question_and_result(dns, words):
    assert text(b.family(headers=b.headers(b.DNS, dns=dns))).splitlines()[0].endswith(f":53, {words}")


def at(number, milliseconds):
    return b.family(number, time_ns=b.START_NS + milliseconds * MS)


def tick(milliseconds, **more):
    return Tick(b.START_NS + milliseconds * MS, **more)


def printed(*events):
    stream = io.StringIO()
    b.play(TextOutput(stream, None), [b.header(), tick(0), *events])
    return numbers(stream.getvalue())


def test_a_packet_that_ends_a_tick_late_still_comes_first():
    assert printed(at(3, 99), at(1, 90), tick(100), at(2, 95), tick(200)) == [1, 2, 3]


def test_nothing_is_held_unless_another_tick_must_come():
    assert printed(tick(100), at(1, 50), tick(200)) == [1]  # it was sent before the last tick
    assert printed(at(1, 50), tick(100, sync=1)) == [1]
    assert printed(b.header("node2"), at(2, 50), at(1, 40), tick(100)) == [2, 1]


def test_a_flood_is_not_held_and_order_returns_after_it():
    flood = [at(number, 50) for number in range(10, 10 + 3 * MAX_HELD)]
    assert len(printed(*flood)) >= 2 * MAX_HELD
    assert printed(*flood, tick(100), tick(200), at(2, 260), at(1, 250), tick(300), tick(400))[-2:] == [1, 2]
