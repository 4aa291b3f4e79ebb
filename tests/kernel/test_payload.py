"""Without --snaplen a recording has headers and a DNS question, whatever port a program uses."""

import json
import socket
import struct

import pytest

from tests.kernel.support import pktrace, tracing
from tests.kernel.test_findings import SERVER, question

pytestmark = pytest.mark.quick_on("6.1")

SECRET = b"SECRET" * 40
RAW_PROTOCOL = 253  # for experiments, so the server answers that it does not know it
MACS = bytes.fromhex("020000000002 020000000001")
VXLAN, GENEVE = bytes.fromhex("08000000 00002a00"), bytes.fromhex("01006558 00002a00 01020300")
QUERY = question("a.test", 1)
LONG_QUERY = question(".".join(["x" * 60] * 3), 1)


def ip(protocol, payload):
    addresses = socket.inet_aton("10.9.0.1") + socket.inet_aton("10.9.0.2")
    return struct.pack(">BxH4xBB2x8s", 0x45, 20 + len(payload), 64, protocol, addresses) + payload


def frame_of(port, payload):
    return MACS + b"\x08\0" + ip(17, struct.pack(">4H", 1, port, 8 + len(payload), 0) + payload)


def counts(flags, *numbers):
    return struct.pack(">6H", 1, flags, *numbers)


# The port, the datagram, and how many of its bytes are headers or a question.
DATAGRAMS = {
    **{f"text to {port}": (port, SECRET, 0) for port in (53, 4789, 6081, 8472)},
    "what reads as few options": (6081, b"\x0f\0" + SECRET, 0),
    "only a vxlan header": (4789, VXLAN + SECRET, 0),
    "only a geneve header": (6081, GENEVE + SECRET, 0),
    "an ethernet type by chance": (8472, VXLAN + SECRET[:12] + b"\x08\0" + SECRET[1:], 0),
    "a frame without a tunnel": (4789, SECRET[:8] + frame_of(9, SECRET), 0),
    "vxlan": (4789, VXLAN + frame_of(9, SECRET), 8 + 42),
    "vxlan with a group": (8472, b"\x88\0\0\7" + VXLAN[4:] + frame_of(9, SECRET), 8 + 42),
    "vxlan with lldp": (4789, VXLAN + MACS + b"\x88\xcc" + SECRET, 8 + 14),
    "geneve": (6081, GENEVE + frame_of(9, SECRET), 12 + 42),
    "text to a tunnel in a tunnel": (4789, VXLAN + frame_of(6081, SECRET), 8 + 42),
    "text to 53 in a tunnel": (4789, VXLAN + frame_of(53, SECRET), 8 + 42),
    "a query in a tunnel": (4789, VXLAN + frame_of(53, QUERY + SECRET), 8 + 42 + len(QUERY) - 2),
    "a query": (53, QUERY + SECRET, len(QUERY) - 2),
    "a long query": (53, LONG_QUERY, 184 - 42),
    "a bare refusal": (53, counts(0x8005, 0, 0, 0, 0) + SECRET, 12),
    "one question by chance": (53, SECRET[:4] + b"\0\1" + SECRET[:6] + QUERY[12:], 0),
    "only a dns header": (53, QUERY[:12] + SECRET, 0),
    "a string with its length": (53, QUERY[:12] + b"\6SECRET\0" + SECRET, 0),
    "a label longer than the datagram": (53, QUERY[:12] + b"\x3fSECRET", 0),
}
FIRST_PORT = 20000
# The same for IP packets of other protocols.
PACKETS = {
    "gre": (47, b"\0\0\x08\0" + frame_of(53, SECRET)[14:], 4 + 28),
    "gre without ip": (47, b"\0\0\x08\0" + SECRET, 4),
    "ipip without ip": (4, SECRET, 0),
    "an error that quotes nothing": (1, b"\3\3\0\0\0\0\0\0" + SECRET, 8),
    "an unknown protocol": (RAW_PROTOCOL, SECRET, 0),
}


@pytest.fixture(scope="module")
def recording(module_net, tmp_path_factory):
    net, path = module_net, tmp_path_factory.mktemp("payload") / "trace"
    net.warm_up()
    net.server.sysctl("net.ipv4.icmp_ratelimit", 0)
    with tracing(f"host {SERVER}", "--light", "-w", path) as trace:
        for number, (port, payload, _) in enumerate(DATAGRAMS.values()):
            net.client.bound("0.0.0.0", FIRST_PORT + number).sendto(payload, (SERVER, port))
        net.client.bound("0.0.0.0", 53).sendto(SECRET, (SERVER, 9))
        net.client.bound("0.0.0.0", 53 + 1).sendto(b"", (SERVER, 53))
        for number, (protocol, payload, _) in enumerate(PACKETS.values()):
            with net.client.socket(kind=socket.SOCK_RAW, proto=protocol) as sender:
                sender.setsockopt(socket.IPPROTO_IP, socket.IP_TTL, 100 + number)
                sender.sendto(payload, (SERVER, 0))
        trace.wait_for(lambda packets: any(map(quotes_the_unknown_protocol, packets)))
    return path


def quotes_the_unknown_protocol(packet):
    frame = bytes.fromhex(packet["headers"]["frame"])
    return packet["headers"]["info"] == "protocol-unreachable" and frame[42 + 9] == RAW_PROTOCOL


@pytest.fixture(scope="module")
def headers(recording):
    records = map(json.loads, pktrace("report", recording, "--json").stdout.splitlines())
    return [each["headers"] for each in records if each["type"] == "packet" and each["matched"]]


def test_no_piece_of_the_payload_is_in_the_file(recording):
    content = recording.read_bytes()

    assert b"\1a\4test" in content
    assert [piece for piece in (b"SECRET", b"CRETSE", b"ETSECR") if piece in content] == []


def test_a_datagram_keeps_its_headers_and_no_more(headers):
    frames = {each["flow"]["sport"]: bytes.fromhex(each["frame"]) for each in headers}
    kept = {name: frames[FIRST_PORT + number][42:] for number, name in enumerate(DATAGRAMS)}

    assert kept == {name: payload[:size] for name, (_, payload, size) in DATAGRAMS.items()}
    assert len(frames[53]) == len(frames[54]) == 42


def test_so_does_any_other_packet(headers):
    frames = {each["ttl"]: bytes.fromhex(each["frame"]) for each in headers}
    kept = {name: frames[100 + number][34:] for number, name in enumerate(PACKETS)}

    assert kept == {name: payload[:size] for name, (_, payload, size) in PACKETS.items()}


def test_an_error_keeps_the_headers_that_it_quotes(headers):
    def sizes(info):
        return {len(each["frame"]) // 2 - 42 for each in headers if (each["info"], each["ttl"]) == (info, 64)}

    assert sizes("port-unreachable") == {20 + 8} and 20 in sizes("protocol-unreachable")
