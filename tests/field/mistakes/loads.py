"""Runs a network's load with a thread at each end, and times it."""

import contextlib
import os
import socket
import struct
import threading
import time
from typing import NamedTuple

HEADER, BODY, REPLY = b"h" * 16, b"b" * 200, b"done"
_PIECE = bytes(1 << 16)


class Timing(NamedTuple):
    done: int  # bytes that arrived, or requests that were answered
    seconds: float


def _send(end, amount, _done):
    for start in range(0, amount, len(_PIECE)):
        end.sendall(_PIECE[: amount - start])
    end.shutdown(socket.SHUT_WR)
    end.recv(1)


def _receive(end, _amount, done):
    room = bytearray(1 << 20)
    while size := end.recv_into(room):
        done.append(size)


def _ask(end, amount, done):
    for _ in range(amount):
        end.sendall(HEADER)
        end.sendall(BODY)
        if end.recv(len(REPLY)):
            done.append(1)


def _answer(end, _amount, _done):
    while end.recv(len(HEADER + BODY), socket.MSG_WAITALL):
        end.sendall(REPLY)


_ROLES = {"upload": (_send, _receive), "download": (_receive, _send), "requests": (_ask, _answer)}


def run(running, amount, timeout):
    """A timeout resets the connection, and ends the listener."""
    client_role, server_role = _ROLES[running.network.load.kind]
    (listener,), done = running.listeners, []

    def play(role, connect):
        os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))  # or it would wait for pktrace
        with contextlib.suppress(OSError), connect() as end:
            end.setblocking(True)
            role(end, amount, done)

    def accept():
        running.sockets.append(end := listener.accept()[0])
        return end

    listener.setblocking(True)
    sides = (server_role, accept), (client_role, running.connect)
    threads, started = [threading.Thread(target=play, args=side) for side in sides], time.monotonic()
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(started + timeout - time.monotonic())
    timing = Timing(sum(done), time.monotonic() - started)
    if any(thread.is_alive() for thread in threads):
        for each in (*running.sockets, listener):
            with contextlib.suppress(OSError):
                each.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                each.shutdown(socket.SHUT_RDWR)  # which wakes its thread
        for thread in threads:
            thread.join()
    return timing
