"""Sends a probe from a namespace, or hands it to the kernel as if a device had received it."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import socket
import struct

from pktrace.errors import CannotTrace, UsageError
from pktrace.filter.protocols import ETHER_SIZE
from pktrace.kernel import namespaces
from pktrace.probe import injection
from pktrace.probe.craft import random_port
from pktrace.probe.place import Place

_SIOCGIFFLAGS, _SIOCGIFHWADDR, _IFF_UP = 0x8913, 0x8927, 1
_IFREQ = struct.Struct("16sH6s16x")
_IPV6_TYPE = b"\x86\xdd"
_DISCARD_PORT = 9  # for a route lookup: connecting a UDP socket sends nothing
# The kernel built the packet, and then dropped it. The trace says where.
_DROPPED = (errno.EPERM, errno.ENOBUFS)


class Sender:
    """It changes no setting, and all that it holds are file descriptors. Raises UsageError or CannotTrace."""

    def __init__(self, netns: str | None, device: str | None, *, inbound: bool) -> None:
        self.inbound = inbound
        self._place = Place(netns, "probe")
        self._ip = f"ip -n {netns}" if netns and netns in namespaces.named().values() else "ip"
        self._device = device
        self._stack = contextlib.ExitStack()
        self._reply_socket: socket.socket | None = None
        self._send_socket: socket.socket | None = None
        self._program: int | None = None
        if device and not self._device_ioctl(_SIOCGIFFLAGS)[0] & _IFF_UP:
            raise UsageError(
                f"{device} is down {self._place.where}. Bring it up: {self._ip} link set {device} up"
            )

    def close(self) -> None:
        self._stack.close()

    def own_mac(self) -> str:
        return self._device_ioctl(_SIOCGIFHWADDR)[1].hex(":")

    def source_for(self, destination: str) -> str:
        with self._socket(_family(destination), socket.SOCK_DGRAM) as sock:
            try:
                sock.connect((destination, _DISCARD_PORT))
            except OSError as error:
                raise self._send_error(error, destination) from None
            return str(sock.getsockname()[0]).partition("%")[0]

    def free_port(self, layer: str, source: str) -> int:
        """A port that stays bound until close(), so that no other program gets the answer."""
        if self.inbound or layer not in ("TCP", "UDP"):
            return random_port()
        kind = socket.SOCK_STREAM if layer == "TCP" else socket.SOCK_DGRAM
        bound = self._stack.enter_context(self._socket(_family(source), kind))
        bound.bind(("", 0))
        self._reply_socket = bound if layer == "UDP" else None
        return int(bound.getsockname()[1])

    def take_answers(self) -> None:
        """Reads a UDP reply, as a client would."""
        if self._reply_socket:
            with contextlib.suppress(OSError):
                self._reply_socket.recv(1, socket.MSG_DONTWAIT)

    def prepare(self, frame: bytes, *, routed: bool) -> None:
        """Does all that can fail short of sending, so that it fails before anything is attached."""
        if self.inbound:
            injection.check_size(frame)
            self._program = injection.load_program()
            self._stack.callback(os.close, self._program)
        elif routed:
            self._send_socket = self._stack.enter_context(self._raw_socket(frame))
        else:
            self._send_socket = self._stack.enter_context(self._socket(socket.AF_PACKET, socket.SOCK_RAW))

    def send(self, frame: bytes) -> None:
        if self._program is not None:
            with self._place.entered():
                injection.inject(self._program, socket.if_nametoindex(self._named_device()), frame)
            return
        assert self._send_socket
        if self._send_socket.family == socket.AF_PACKET:
            data, address = frame, (self._named_device(), int.from_bytes(frame[12:ETHER_SIZE], "big"))
        else:
            data, address = frame[ETHER_SIZE:], (_addresses(frame)[1], 0)
        try:
            with self._place.entered():  # Python looks a device's name up there
                self._send_socket.sendto(data, address)
        except OSError as error:
            if error.errno not in _DROPPED:
                raise self._send_error(error, address[0]) from None

    def _raw_socket(self, frame: bytes) -> socket.socket:
        source = _addresses(frame)[0]
        raw = self._socket(_family(source), socket.SOCK_RAW, socket.IPPROTO_RAW)
        # Routing rules match the socket's source and TOS, not those in the header, so set them too.
        with contextlib.suppress(OSError):  # the source need not be one of ours
            raw.bind((source, 0))
        if raw.family == socket.AF_INET:
            raw.setsockopt(socket.IPPROTO_IP, socket.IP_TOS, frame[ETHER_SIZE + 1])
        return raw

    def _socket(self, family: int, kind: int, protocol: int = 0) -> socket.socket:
        try:
            sock = self._place.socket(family, kind, protocol)
        except PermissionError:
            raise CannotTrace("Sending a crafted packet needs root. Run pktrace probe with sudo.") from None
        except OSError as error:
            raise CannotTrace(f"Cannot open a socket for the probe: {error.strerror}.") from None
        if family in (socket.AF_INET, socket.AF_INET6):
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_BROADCAST, 1)
            if self._device:
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, os.fsencode(self._device))
        return sock

    def _named_device(self) -> str:
        if self._device is None:
            raise UsageError("A frame is not routed, so it needs a device to leave by. Add --dev NAME.")
        return self._device

    def _device_ioctl(self, request: int) -> tuple[int, bytes]:
        name = os.fsencode(self._named_device())
        with self._socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock, contextlib.suppress(OSError):
            if len(name) < 16:
                _, number, address = _IFREQ.unpack(fcntl.ioctl(sock, request, _IFREQ.pack(name, 0, b"")))
                return number, address
        raise UsageError(f"There is no device {self._device} {self._place.where}. See: {self._ip} link")

    def _send_error(self, error: OSError, destination: str) -> UsageError:
        if error.errno == errno.EMSGSIZE:
            return UsageError(
                "Nothing was sent: the packet is larger than the device's MTU, and a probe is never "
                f"fragmented where it starts. Use a shorter payload, or see: {self._ip} link"
            )
        if destination.startswith(("fe80:", "ff02:")) and not self._device:
            return UsageError(f"Nothing was sent: {destination} is link-local. Add --dev NAME.")
        check = "link" if destination == self._device else f"route get {destination}"
        return UsageError(
            f"Nothing was sent, as the kernel cannot reach {destination} {self._place.where}: "
            f"{error.strerror}. See: {self._ip} {check}"
        )


def _family(address: str) -> int:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def _addresses(frame: bytes) -> tuple[str, str]:
    """The source and the destination of an IP packet in a frame with no tags."""
    family, at, size = (socket.AF_INET6, 22, 16) if frame[12:14] == _IPV6_TYPE else (socket.AF_INET, 26, 4)
    source, destination = (socket.inet_ntop(family, frame[start : start + size]) for start in (at, at + size))
    return source, destination
