"""What /proc says of processes: their descendants, their sockets, and the ssh connection above this one."""

from __future__ import annotations

import contextlib
import os
import socket
from collections.abc import Iterator, Set
from typing import NamedTuple

from pktrace.kernel.host import read_text
from pktrace.kernel.roots import pids

MAX_CONNECTIONS = 16
_ESTABLISHED, SYN_SENT, _LISTEN = 1, 2, 10
Connection = tuple[str, int, str, int]  # the client's address and port, then the server's


class Process(NamedTuple):
    pid: int
    name: str
    started: int  # which tells it from a later one with the same pid

    def is_running(self) -> bool:
        return bool((now := running(self.pid)) and now.started == self.started)


def is_proc_ours() -> bool:
    """Whether /proc is that of this process's PID namespace."""
    return _status("self").get("NSpid", str(os.getpid())).split() == [str(os.getpid())] and bool(
        _stat("self")
    )


def _status(pid: int | str) -> dict[str, str]:
    lines = (line.partition(":\t") for line in read_text(f"/proc/{pid}/status").split("\n"))
    return {name: value for name, _, value in lines}


def _stat(pid: int | str) -> list[str]:
    """From the state on. Empty if there is no such process."""
    return read_text(f"/proc/{pid}/stat").rpartition(")")[2].split()


def running(pid: int) -> Process | None:
    """A thread stands for its process. That runs while any thread does, even if the first is a zombie."""
    pid = int(_status(pid).get("Tgid", 0))
    status, stat = _status(pid), _stat(pid)
    if not stat or "Name" not in status or (stat[0] in "ZX" and status.get("Threads") in ("0", "1")):
        return None
    return Process(pid, status["Name"], int(stat[19]))


def descendants(ancestors: Set[int], without: int) -> set[int]:
    """The process `without` is left out, with its own."""
    children: dict[int, list[int]] = {}
    for pid in pids():
        if pid != without and (stat := _stat(pid)):
            children.setdefault(int(stat[1]), []).append(pid)
    found, pending = set[int](), list(ancestors)
    while pending:
        new = children.pop(pending.pop(), [])
        found.update(new)
        pending += new
    return found


def socket_owners(inodes: Set[int]) -> dict[int, tuple[int, str]]:
    """The pid and the name of a process that has each socket open."""
    wanted = {f"socket:[{inode}]": inode for inode in inodes}
    owners = {}
    for pid in reversed(pids()):
        with contextlib.suppress(OSError):
            for descriptor in os.listdir(f"/proc/{pid}/fd"):
                with contextlib.suppress(OSError):
                    link = f"/proc/{pid}/fd/{descriptor}"
                    if (target := os.readlink(link)) in wanted:
                        name = read_text(f"/proc/{pid}/comm").removesuffix("\n")
                        # An exec meanwhile may have closed it, and the name is then the new program's.
                        if os.readlink(link) == target:
                            owners[wanted.pop(target)] = (pid, name)
        if not wanted:
            break
    return owners


def ssh_connection() -> Connection | None:
    """sudo removes SSH_CONNECTION from the environment, but the shell above it still has it."""
    value, pid = os.environ.get("SSH_CONNECTION", ""), os.getppid()
    while not value and pid > 1:
        value = _login_of(pid)
        status = _stat(pid)
        pid = int(status[1]) if status else 0
    return _parse_login(value) if value else None


def all_logins() -> list[Connection]:
    """The ssh connections of all processes, the newest first."""
    values = dict.fromkeys(map(_login_of, reversed(pids())))
    return list(filter(None, map(_parse_login, values)))[:MAX_CONNECTIONS]


def _login_of(pid: int) -> str:
    variables = read_text(f"/proc/{pid}/environ").split("\0")
    return next((entry[15:] for entry in variables if entry.startswith("SSH_CONNECTION=")), "")


def _parse_login(value: str) -> Connection | None:
    from ipaddress import ip_address

    try:
        client, client_port, server, server_port = value.split()
        addresses = [ip_address(address.partition("%")[0]) for address in (client, server)]
        client, server = (str(getattr(address, "ipv4_mapped", None) or address) for address in addresses)
        return client, int(client_port) & 0xFFFF, server, int(server_port) & 0xFFFF
    except ValueError:
        return None


class SocketRow(NamedTuple):
    local: tuple[str, int]
    peer: tuple[str, int]  # its port is 0 if there is none
    state: int  # as for TCP
    inode: int


def sockets_here(proto: str, *, without_connections: bool = False) -> Iterator[SocketRow]:
    """Those of tcp or udp in this thread's namespace. Raises OSError if /proc does not say."""
    for name in (proto, f"{proto}6"):
        absent = (FileNotFoundError,) if name != proto else ()  # a kernel without IPv6
        with contextlib.suppress(*absent), open(f"/proc/thread-self/net/{name}") as table:
            table.readline()
            for row in map(str.split, table):
                state = int(row[3], 16)
                if without_connections and proto == "tcp" and state != _LISTEN:  # listeners come first
                    break
                yield SocketRow(_endpoint(row[1]), _endpoint(row[2]), state, int(row[9]))


def _endpoint(text: str) -> tuple[str, int]:
    words, _, port = text.partition(":")
    raw = b"".join(bytes.fromhex(words[at : at + 8])[::-1] for at in range(0, len(words), 8))
    return address_text(raw), int(port, 16)


def address_text(raw: bytes) -> str:
    """An IPv4 address that is mapped into IPv6 comes back as IPv4."""
    address = socket.inet_ntop(socket.AF_INET if len(raw) == 4 else socket.AF_INET6, raw)
    return address.removeprefix("::ffff:") if "." in address else address


def _established() -> Iterator[Connection]:
    with contextlib.suppress(OSError):
        yield from ((*each.peer, *each.local) for each in sockets_here("tcp") if each.state == _ESTABLISHED)


def current_connections(inherited: Connection) -> list[Connection]:
    """A shell in tmux or screen remembers a connection that is long gone. Its successors stand in."""
    if not os.environ.keys() & {"TMUX", "STY"} and not os.environ.get("TERM", "").startswith(
        ("screen", "tmux")
    ):
        return [inherited]
    to_sshd = [connection for connection in _established() if connection[3] == inherited[3]]
    same_client = [connection for connection in to_sshd if connection[0] == inherited[0]]
    return (same_client or to_sshd or [inherited])[:MAX_CONNECTIONS]
