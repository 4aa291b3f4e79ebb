"""Reads the configuration of the namespaces around a fault. It runs as root, and changes nothing.

The listings stay as the tools print them, so that a later release can make more of a recording.
"""

from __future__ import annotations

import contextlib
import glob
import os
import socket
import time
from collections.abc import Iterator, Sequence

from pktrace import typed
from pktrace.config.changes.entries import LISTING
from pktrace.config.changes.history import History
from pktrace.config.firewall import listings as firewall
from pktrace.kernel import namespaces
from pktrace.kernel.addresses import addresses_in, dump, namespace_id
from pktrace.kernel.host import read_text, run_tool
from pktrace.stream.records import Survey, Surveyed
from pktrace.subsystems.link.links import rows_from
from pktrace.subsystems.transport.bindings import listening

MAX_NAMESPACES = 8
MAX_ROUTES = 5000  # of a larger table, only those to the addresses in question are read
MAX_LISTING_BYTES = 1 << 20
_FEW_PEERS = 6  # of more, only the owners of the addresses in question are visited
_SWITCHES, _MAX_SWITCHES = (("ipv6", "disable_ipv6"), ("ipv4", "disable_xfrm")), 64
_NET = "/proc/thread-self/net"
_NETLINK_XFRM = 6
_XFRM_DUMPS = ((0x15, 0x13), (0x12, 0x10))  # policies and states: the question and the answer
_SECRET_COLUMNS = {5: 1, 9: 2}  # of `wg show all dump`, by the length of the row


def survey(inodes: Sequence[int], addresses: Sequence[str], history: History | None = None) -> Survey:
    """Those namespaces, and then the ones that are wired to them, nearest first."""
    directory, started = namespaces.Directory(), time.time_ns()
    host, waiting, found = namespaces.host_inode(), list(dict.fromkeys(inodes)), dict[int, Surveyed]()
    for inode in waiting:
        if len(found) >= MAX_NAMESPACES:
            break
        with contextlib.suppress(OSError), namespaces.entered(directory.path(inode) or "", inode):
            listings = dict(_listings(addresses))
            if history and any(changes := history.of(inode, addresses, started)):
                listings[LISTING] = typed.dumps(changes, tagged=True).decode()
            peers = _peers(directory, listings.get("addresses", ""))
            is_host = inode == host and not directory.is_host_name_taken()
            found[inode] = Surveyed(directory.name(inode) or str(inode), is_host, peers, listings)
            others = [each for each in peers.values() if each not in waiting]
            if len(others) > _FEW_PEERS:
                others = [each for each in others if set(addresses_in(directory, each)) & set(addresses)]
            waiting += others
    return Survey(started, list(inodes), found)


def _listings(addresses: Sequence[str]) -> Iterator[tuple[str, str]]:
    listings = _from_ip(addresses)
    kinds = listings.get("addresses", "")
    if any(":" in each for each in addresses):
        listings["rules6"] = run_tool("ip", "-j", "-N", "-6", "rule", "show") or ""
        listings["deaf to routers"] = "\n".join(_deaf_to_routers())
    if '"info_kind":"bridge"' in kinds or '"info_kind":"vxlan"' in kinds:
        listings |= _batch("bridge", ["-compressvlans"], {"vlans": "vlan show", "fdb": "fdb show"})
    if '"info_kind":"wireguard"' in kinds:
        listings["wireguard"] = _without_secrets(run_tool("wg", "show", "all", "dump") or "")
    if _has_ipsec():
        listings["policies"] = run_tool("ip", "-o", "xfrm", "policy", "list", "nosock") or ""
        listings["states"] = run_tool("ip", "-o", "xfrm", "state", "list", "nokeys") or ""
    listings["ipvs"] = read_text(f"{_NET}/ip_vs")
    listings["listeners"] = "\n".join(" ".join(map(str, each)) for each in listening())
    settings = (f"/proc/sys/net/{family}/conf/all/forwarding" for family in ("ipv4", "ipv6"))
    listings["forwarding"] = " ".join(read_text(each).strip() or "0" for each in settings)
    listings["switches"] = "\n".join(_switches())
    yield from ((name, text) for name, text in listings.items() if 0 < len(text) <= MAX_LISTING_BYTES)
    yield from firewall.read().items()


def _switches() -> Iterator[str]:
    """Those that are on. They make a device's addresses or policies vanish without a drop that says so."""
    for family, name in _SWITCHES:
        for path in sorted(glob.glob(f"/proc/sys/net/{family}/conf/*/{name}"))[:_MAX_SWITCHES]:
            if read_text(path).strip() not in ("", "0"):
                yield f"net.{family}.conf.{path.split('/')[-2].replace('.', '/')}.{name}=1"


def _deaf_to_routers() -> Iterator[str]:
    """The devices that get router advertisements, send none, and ignore them only because they forward."""
    for folder in sorted(glob.glob("/proc/sys/net/ipv6/conf/*"))[:_MAX_SWITCHES]:
        if [read_text(f"{folder}/{name}").strip() for name in ("forwarding", "accept_ra")] == ["1", "1"]:
            dev = os.path.basename(folder)
            counters = dict(map(str.split, read_text(f"{_NET}/dev_snmp6/{dev}").splitlines()))
            got, sent = (counters.get(f"Icmp6{way}RouterAdvertisements", "0") for way in ("In", "Out"))
            if got != "0" and sent == "0":
                yield dev


def _from_ip(addresses: Sequence[str]) -> dict[str, str]:
    commands = {
        "addresses": "address show",
        "rules4": "rule show",
        "neighbours": "neighbour show",
        "groups": "maddress show",
    }
    if _count_routes() <= MAX_ROUTES:
        commands["routes"] = "route show table all"
    else:
        commands |= {f"routes {each}": f"route show table all match {each}" for each in addresses[:4]}
    return _batch("ip", ["-details", "-Numeric"], commands)


def _batch(tool: str, options: Sequence[str], commands: dict[str, str]) -> dict[str, str]:
    """One start of the tool serves them all, and each prints one line."""
    script = "".join(f"{command}\n" for command in commands.values())
    lines = (run_tool(tool, "-j", *options, "-batch", "-", script=script) or "").splitlines()
    return dict(zip(commands, lines)) if len(lines) == len(commands) else {}


def _count_routes() -> int:
    """The kernel counts them far more quickly than it lists them."""
    lines = map(str.split, read_text(f"{_NET}/fib_triestat").splitlines())
    ipv6 = read_text(f"{_NET}/rt6_stats").split()[3:4]
    return sum(int(each[1]) for each in lines if each[:1] == ["Prefixes:"]) + sum(int(n, 16) for n in ipv6)


def _without_secrets(listing: str) -> str:
    rows = [line.split("\t") for line in listing.splitlines()]
    known = [row for row in rows if len(row) in _SECRET_COLUMNS]
    for row in known:
        at = _SECRET_COLUMNS[len(row)]
        row[at] = "(none)" if row[at] == "(none)" else "(hidden)"
    return "\n".join(map("\t".join, known))


def _has_ipsec() -> bool:
    """A socket for it would load the module, so the kernel's own is looked for first."""
    families = {line.split()[1] for line in read_text(f"{_NET}/netlink").splitlines()}
    return str(_NETLINK_XFRM) in families and any(
        next(dump(_NETLINK_XFRM, question, b"", answer=answer), None) for question, answer in _XFRM_DUMPS
    )


def _peers(directory: namespaces.Directory, links: str) -> dict[int, int]:
    """The inode of each namespace that a device leads to, by the number that it has here."""
    wanted = {row["link_netnsid"] for row in rows_from(links) if "link_netnsid" in row}
    found: dict[int, int] = {}
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as link:
        for inode in _named_first(directory) if wanted else ():
            with contextlib.suppress(OSError), open(directory.path(inode) or "", "rb") as other:
                if (number := namespace_id(link, other.fileno())) in wanted:
                    found[number] = os.fstat(other.fileno()).st_ino
            if len(found) == len(wanted):
                break
    return found


def _named_first(directory: namespaces.Directory) -> Iterator[int]:
    yield from directory.named
    yield from directory.inodes() - directory.named.keys()
