"""What the scenarios of sockets, routes and calls expect of a verdict."""

import socket
import struct
import subprocess

SERVER, SERVER6 = "10.0.2.2", "fd00:2::2"
SYN, RST, ACK = 0x02, 0x04, 0x10


def assert_says(verdict, subcause, *words):
    """Returns what its check prints."""
    assert verdict["subcause"] == subcause, verdict
    assert all(each in verdict["explanation"] for each in words), verdict
    result = subprocess.run(["bash", "-ec", verdict["check"]], capture_output=True, text=True, timeout=60)
    assert result.returncode == 0, f"{verdict['check']}: {result.stderr}"
    return result.stdout


def connect(namespace, address, port, *options):
    """Without waiting for the handshake. `options` are the arguments of setsockopt calls."""
    client = namespace.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_STREAM)
    for option in options:
        client.setsockopt(*option)
    client.setblocking(False)
    client.connect_ex((address, port))
    return client


def send_segment(net, port, flags, *, sport=1000, seq=1, ack=1, options=b"", data=b""):
    size = 20 + len(options)
    segment = struct.pack(">HHIIBBHHH", sport, port, seq, ack, size << 2, flags, 100, 0, 0) + options + data
    addresses = socket.inet_aton("10.0.1.2") + socket.inet_aton(SERVER)
    words = addresses + struct.pack(">HH", 6, len(segment)) + segment
    checksum = -sum(struct.unpack(f">{len(words) // 2}H", words)) % 0xFFFF
    with net.client.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_TCP) as raw:
        raw.sendto(segment[:16] + struct.pack(">H", checksum) + segment[18:], (SERVER, 0))


def failed_call(scene):
    def calls(_):
        records = (each for each in scene.trace.records if each["type"] == "call")
        return [each for each in records if each["flow"]["dport"] == scene.port]

    return scene.trace.wait_for(calls)[-1]
