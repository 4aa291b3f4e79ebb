"""Without --snaplen a recording has headers, a DNS question and a few codes, whatever port a program uses."""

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


def response(status, version=b"HTTP/1.1"):
    return version + b" " + status + b"\r\nServer: SECRET\r\n\r\n" + SECRET


def dhcp(options, cookie="63825363"):
    return b"\1" + SECRET[:235] + bytes.fromhex(cookie) + options


REQUEST = b"GET /SECRET HTTP/1.1\r\nHost: SECRET\r\n\r\n"
HOST_NAME = b"\x0c\x06SECRET"
# The segments that answer a request, and the codes in them.
REPLIES = {
    "a status": ([response(b"502 SECRET")], ["http-status 502"]),
    "of HTTP/1.0, without a reason": ([response(b"404", b"HTTP/1.0")], ["http-status 404"]),
    "a status line in a body": ([response(b"200 OK"), response(b"504 SECRET")], ["http-status 200"]),
    "another version": ([response(b"502 SECRET", b"HTTP/1.3")], []),
    "a longer number": ([response(b"5021 SECRET")], []),
    "no status": ([response(b"902 SECRET")], []),
    "letters": ([response(b"50A SECRET")], []),
    "an alert": ([bytes.fromhex("15 0303 0002 02 46")], ["tls-alert protocol_version"]),
    "after a dummy record": ([bytes.fromhex("14 0303 0001 01 15 0303 0002 02 30")], ["tls-alert unknown_ca"]),
    "after the server's hello": ([SECRET, bytes.fromhex("15 0301 0002 02 fe")], ["tls-alert 254"]),
    "a warning": ([bytes.fromhex("15 0303 0002 01 00")], []),
    "an encrypted alert": ([bytes.fromhex("15 0303 001a 02 46") + SECRET[:24]], []),
    "data that begins like an alert": ([bytes.fromhex("15 0303 0002 02 46") + SECRET[:6]], []),
}
FIRST_LISTENER = 21000
LEASES = {
    "a discover": (dhcp(b"\x35\1\1" + HOST_NAME + b"\xff"), ["dhcp discover"]),
    "after other options": (dhcp(HOST_NAME + b"\0\0" + HOST_NAME + b"\x35\1\3"), ["dhcp request"]),
    "inside another option": (dhcp(b"\x0c\3\x35\1\1\xff"), []),
    "after the end": (dhcp(b"\xff\x35\1\1"), []),
    "cut off": (dhcp(HOST_NAME + b"\x35\1"), []),
    "without the cookie": (dhcp(b"\x35\1\1\xff", "63825364"), []),
}
FIRST_TTL = 200


def send_codes(net, first_port=FIRST_LISTENER):
    for number, (segments, _) in enumerate(REPLIES.values()):
        with net.server.bound(SERVER, first_port + number, socket.SOCK_STREAM) as listener:
            listener.listen()
            client = net.client.socket(kind=socket.SOCK_STREAM)
            client.connect(listener.getsockname())
            with client, listener.accept()[0] as server:
                client.sendall(REQUEST)
                server.recv(len(REQUEST))
                for segment in segments:
                    server.sendall(segment)
                    assert client.recv(len(segment)) == segment
    with net.server.bound(SERVER, 67) as server, net.client.bound("0.0.0.0", 68) as client:
        for number, (message, _) in enumerate(LEASES.values()):
            client.setsockopt(socket.IPPROTO_IP, socket.IP_TTL, FIRST_TTL + number)
            client.sendto(message, (SERVER, 67))
            server.recv(1)


def codes(packets):
    """Of each, with its clones counted once."""
    found = (each["code"] for each in sorted(packets, key=lambda each: each["time"]) if not each["parent"])
    return [f"{code['kind']} {code['name']}" for code in found if code]


@pytest.fixture(scope="module")
def recording(module_net, tmp_path_factory):
    net, path = module_net, tmp_path_factory.mktemp("payload") / "trace"
    net.warm_up()
    net.server.sysctl("net.ipv4.icmp_ratelimit", 0)
    with tracing(f"host {SERVER}", "--light", "-w", path) as trace:
        send_codes(net)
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
def packets(recording):
    records = map(json.loads, pktrace("report", recording, "--json").stdout.splitlines())
    return [each for each in records if each["type"] == "packet" and each["matched"]]


@pytest.fixture(scope="module")
def headers(packets):
    return [each["headers"] for each in packets]


def test_no_piece_of_the_payload_is_in_the_file(recording):
    content = recording.read_bytes()

    assert b"\1a\4test" in content
    assert [piece for piece in (b"SECRET", b"CRETSE", b"ETSECR", b"HTTP/") if piece in content] == []


def test_a_segment_has_a_code_only_where_it_has_that_form(packets):
    found = {
        name: codes(each for each in packets if FIRST_LISTENER + number in each["flow"].values())
        for number, name in enumerate(REPLIES)
    }

    assert found == {name: expected for name, (_, expected) in REPLIES.items()}


def test_so_has_a_datagram(packets):
    found = {
        name: codes(each for each in packets if each["headers"]["ttl"] == FIRST_TTL + number)
        for number, name in enumerate(LEASES)
    }

    assert found == {name: expected for name, (_, expected) in LEASES.items()}


def test_one_option_leaves_out_the_codes_and_the_question(module_net, tmp_path):
    with tracing(f"host {SERVER}", "--light", "--no-payload", "-w", tmp_path / "trace") as trace:
        send_codes(module_net, FIRST_LISTENER + len(REPLIES))
        module_net.client.send(SERVER, 53, QUERY)
        trace.wait_for(lambda packets: any(each["flow"]["dport"] == 53 for each in packets))

    assert len(trace.packets) > len(REPLIES) + len(LEASES) and codes(trace.packets) == []
    assert b"\1a\4test" not in (tmp_path / "trace").read_bytes()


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
