"""Connections from client that fail, or that end roughly and do no harm. Each function takes its own port."""

import contextlib
import errno
import socket
import struct
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.kernel.support import wait_until

SERVER, SERVER6 = "10.0.2.2", "fd00:2::2"
REQUEST = b"GET / HTTP/1.1\r\nHost: server\r\nUser-Agent: a client of the tests\r\nAccept: */*\r\n\r\n"
REPLY = b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n"
_RETRANSMITTED = 100  # in struct tcp_info


def stream(namespace, address=SERVER):
    return namespace.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_STREAM)


def listening(net, port, address=SERVER, backlog=16, buffer=0):
    listener = net.server.bound(address, port, socket.SOCK_STREAM)
    if buffer:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, buffer)
    listener.listen(backlog)
    return listener


def connected(net, port, address=SERVER, buffer=0):
    """Both ends stay open until they are closed, so that a slow watch still finds their process."""
    listener, client = listening(net, port, address, buffer=buffer), stream(net.client, address)
    client.connect((address, port))
    server = net.server.keep(listener.accept()[0])
    return client, server


def exchange(client, server):
    client.sendall(REQUEST)
    server.recv(len(REQUEST), socket.MSG_WAITALL)
    server.sendall(REPLY)
    client.recv(len(REPLY), socket.MSG_WAITALL)


def abort(end):
    end.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    end.close()


def retransmissions(end):
    return struct.unpack_from("I", end.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 232), _RETRANSMITTED)[
        0
    ]


@contextlib.contextmanager
def rule(net, port, text):
    """In the router, for packets to that port."""
    chain = f"chain c {{ type filter hook forward priority 0; th dport {port} {text}; }}"
    net.router.nft(f"table inet t{port} {{ {chain}; }}")
    yield
    net.router.nft(f"delete table inet t{port}")


def at_once(net, scenarios):
    """`scenarios` has a function for each port."""
    with ThreadPoolExecutor(len(scenarios)) as pool:
        list(pool.map(lambda port: scenarios[port](net, port), scenarios))


def refused(net, port):
    with pytest.raises(ConnectionRefusedError):
        stream(net.client).connect((SERVER, port))


def prohibited(net, port):
    with rule(net, port, "reject with icmpx admin-prohibited"):
        assert stream(net.client, SERVER6).connect_ex((SERVER6, port)) == errno.EACCES
        time.sleep(3)  # for the rule to be read


def datagram_refused(net, port):
    client = net.client.socket()
    client.connect((SERVER, port))
    client.send(b"anybody?")
    with pytest.raises(ConnectionRefusedError):
        client.recv(1)


def unanswered(net, port):
    with rule(net, port, "drop"), stream(net.client) as client:
        client.settimeout(7)
        with pytest.raises(socket.timeout):
            client.connect((SERVER, port))


def answered_late(net, port):
    listening(net, port)
    with rule(net, port, "tcp flags syn numgen inc mod 1000 < 2 drop"):
        stream(net.client).connect((SERVER, port))
        time.sleep(2)


def aborted_request(net, port):
    client, server = connected(net, port)
    exchange(client, server)
    client.sendall(REQUEST)
    server.recv(len(REQUEST), socket.MSG_WAITALL)
    abort(server)
    with pytest.raises(ConnectionResetError):
        client.recv(1)


def unread_request(net, port):
    client, server = connected(net, port, SERVER6)
    client.sendall(REQUEST)
    server.recv(1, socket.MSG_PEEK)
    server.close()
    with pytest.raises(ConnectionResetError):
        client.recv(1)


def no_reply(net, port):
    client, server = connected(net, port)
    client.sendall(REQUEST)
    server.recv(len(REQUEST), socket.MSG_WAITALL)
    time.sleep(4)
    abort(client)


def reused_too_late(net, port):
    client, server = connected(net, port)
    exchange(client, server)
    time.sleep(1)
    server.close()
    client.recv(1, socket.MSG_PEEK)
    client.sendall(REQUEST)
    wait_until(lambda: client.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR))


def stalled(net, port):
    client, server = connected(net, port)
    exchange(client, server)
    with rule(net, port, "drop"):
        time.sleep(3.5)
        client.sendall(REQUEST)
        wait_until(lambda: retransmissions(client) >= 6, period=0.2)
        abort(client)


def black_hole(net, port):
    client, _server = connected(net, port)
    with rule(net, port, "meta length > 1000 drop"):
        client.sendall(bytes(5000))
        time.sleep(7)
        abort(client)


def not_read(net, port):
    client, _server = connected(net, port, buffer=4096)
    client.setblocking(False)
    client.send(bytes(100_000))
    time.sleep(5)
    abort(client)


def full_listener(net, port):
    listening(net, port, backlog=1)
    for _ in range(2):
        stream(net.client).connect((SERVER, port))
    with stream(net.client) as client:
        client.settimeout(7)
        with pytest.raises(socket.timeout):
            client.connect((SERVER, port))


def health_check(net, port):
    abort(connected(net, port)[0])


def aborted_download(net, port):
    client, server = connected(net, port)
    client.sendall(REQUEST)
    server.recv(len(REQUEST), socket.MSG_WAITALL)
    server.sendall(REPLY + bytes(20_000))
    client.recv(100)
    client.close()


def data_after_the_client_left(net, port):
    client, server = connected(net, port)
    exchange(client, server)
    client.close()
    server.recv(1)
    server.sendall(bytes(2000))


def cancelled_request(net, port):
    client, _server = connected(net, port)
    client.sendall(REQUEST)
    abort(client)


def idle_connection_reset(net, port):
    client, server = connected(net, port)
    exchange(client, server)
    time.sleep(2.5)
    abort(server)


def idle_client_leaves(net, port):
    client, server = connected(net, port)
    exchange(client, server)
    time.sleep(1)
    abort(client)


def one_segment_lost(net, port):
    client, server = connected(net, port)
    with rule(net, port, "tcp flags & psh == psh numgen inc mod 1000 0 drop"):
        exchange(client, server)
