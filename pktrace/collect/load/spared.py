"""The connections that a trace leaves out: it would feed on them, and a fault would cut them."""

from __future__ import annotations

from pktrace.collect.request import Request
from pktrace.kernel import processes
from pktrace.kernel.processes import Connection
from pktrace.kernel.roots import is_host_elsewhere


def spared_connections(request: Request) -> tuple[list[Connection], list[str]]:
    """With the notices that say so."""
    logins, notices = [], []
    if not request.keep_ssh and (inherited := processes.ssh_connection()):
        logins = processes.current_connections(inherited)
        notices.append(f"Your own ssh connection ({_clients(logins)}) is left out. --keep-ssh includes it.")
    elif request.fault and is_host_elsewhere() and (logins := processes.all_logins()):
        # A container does not descend from the shell that started it.
        notices.append(f"The host's ssh connections ({_clients(logins)}) are left out.")
    is_said = request.carriers and {*map(_ends, request.carriers)} <= {*map(_ends, logins)}
    if request.fellow_streams and not is_said:
        from pktrace.collect.carriers import notice_of_carriers

        notices.append(notice_of_carriers(request))
    return [*logins, *request.carriers], notices


def _ends(connection: Connection) -> frozenset[tuple[str, int]]:
    return frozenset((connection[:2], connection[2:]))


def _clients(connections: list[Connection]) -> str:
    return ", ".join(f"{client} port {port}" for client, port, _, _ in connections)
