"""What /proc says of processes: who holds a socket, and which ssh connection started this one."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Set

from pktrace.kernel.host import read_text


def socket_owners(inodes: Set[int]) -> dict[int, tuple[int, str]]:
    """The pid and the name of a process that has each socket open."""
    wanted = {f"socket:[{inode}]": inode for inode in inodes}
    owners = {}
    for pid in sorted((int(entry) for entry in os.listdir("/proc") if entry.isdigit()), reverse=True):
        with contextlib.suppress(OSError):
            for descriptor in os.listdir(f"/proc/{pid}/fd"):
                with contextlib.suppress(OSError, KeyError):
                    inode = wanted.pop(os.readlink(f"/proc/{pid}/fd/{descriptor}"))
                    owners[inode] = (pid, read_text(f"/proc/{pid}/comm").removesuffix("\n"))
        if not wanted:
            break
    return owners


def ssh_connection() -> tuple[str, int, str, int] | None:
    """sudo removes SSH_CONNECTION from the environment, but the shell above it still has it."""
    value, pid = os.environ.get("SSH_CONNECTION", ""), os.getppid()
    while not value and pid > 1:
        variables = read_text(f"/proc/{pid}/environ").split("\0")
        value = next((entry[15:] for entry in variables if entry.startswith("SSH_CONNECTION=")), "")
        status = read_text(f"/proc/{pid}/stat").rpartition(")")[2].split()
        pid = int(status[1]) if status else 0
    if not value:
        return None
    from ipaddress import ip_address

    try:
        client, client_port, server, server_port = value.split()
        addresses = [ip_address(address.partition("%")[0]) for address in (client, server)]
        client, server = (str(getattr(address, "ipv4_mapped", None) or address) for address in addresses)
        return client, int(client_port) & 0xFFFF, server, int(server_port) & 0xFFFF
    except ValueError:
        return None
