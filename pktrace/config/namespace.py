"""One namespace's configuration, parsed when it is first needed. A listing that is odd counts as absent."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, Callable, TypeVar

from pktrace import typed
from pktrace.config import ipvs, wireguard, xfrm
from pktrace.config.addresses import covers, is_link_local, version_of
from pktrace.config.changes.entries import LISTING, Changes
from pktrace.config.entries import Address, Forwarding, Listener, Neighbour, Vlan
from pktrace.model import Flow, HostNamespace
from pktrace.stream.records import Surveyed
from pktrace.subsystems.ip import fib
from pktrace.subsystems.link.links import ODD_OUTPUT, part_of, rows_from, rows_in

if TYPE_CHECKING:
    from pktrace.config.firewall.evaluator import Firewall

T = TypeVar("T")
TUNNELS = {"wireguard", "vxlan", "geneve", "gre", "gretap", "ip6gre", "ip6gretap", "ipip", "sit", "ip6tnl"}
_TUNNEL_WORDS = {"id": "id", "remote": "remote", "group": "group", "local": "local", "link": "dev"}
_TUNNEL_WORDS |= {"port": "dstport", "ikey": "ikey", "okey": "okey"}


class Link:
    """The constructor raises one of ODD_OUTPUT for a row that `ip address` cannot have printed."""

    def __init__(self, namespace: Namespace, row: dict[str, Any], vlans: list[dict[str, Any]]) -> None:
        self.namespace, self.name, self.index = namespace, str(row["ifname"]), int(row["ifindex"])
        flags, info = row.get("flags", ()), part_of(row, "linkinfo")
        self.kind = str(info.get("info_kind", "loopback" if "LOOPBACK" in flags else ""))
        self.is_up, self.has_carrier = "UP" in flags, "NO-CARRIER" not in flags
        self.uses_arp = not {"NOARP", "LOOPBACK"} & set(flags)
        self.mac, self.master = str(row.get("address", "")), str(row.get("master", ""))
        self.master_kind = str(info.get("info_slave_kind", ""))
        self.data, self.port_data = part_of(info, "info_data"), part_of(info, "info_slave_data")
        # Its veth peer or its parent: by name, or by the number of another namespace and the index there.
        self.lower_name, self.lower_index = str(row.get("link") or ""), int(row.get("link_index", 0))
        self.lower_namespace = int(row.get("link_netnsid", -1))
        self.addresses = [
            Address(str(each["local"]), int(each["prefixlen"]), self.name)
            for each in rows_in(row.get("addr_info"))
            if "local" in each
        ]
        self.vlans = [
            Vlan(
                int(each["vlan"]),
                int(each.get("vlanEnd", each["vlan"])),
                "PVID" in each.get("flags", ()),
                "Egress Untagged" in each.get("flags", ()),
            )
            for each in vlans
        ]

    @property
    def is_port(self) -> bool:
        """Its master gets its frames."""
        return bool(self.master) and self.master_kind != "vrf"

    def has(self, address: str | None) -> bool:
        return any(each.address == address for each in self.addresses)

    def addresses_like(self, address: str | None) -> list[Address]:
        """Those of that family that somebody has configured."""
        alike = (each for each in self.addresses if version_of(each.address) == version_of(address))
        return [each for each in alike if not is_link_local(each.address)]

    def holds_prefix_of(self, address: str | None) -> bool:
        return any(covers(each.prefix, address) for each in self.addresses)

    def vlan(self, number: int) -> Vlan | None:
        return next((each for each in self.vlans if each.first <= number <= each.last), None)

    def setting(self, name: str) -> str:
        """Of a tunnel, in either family. Empty if it has none."""
        value = str(self.data.get(name) or self.data.get(f"{name}6") or "")
        return "" if value == "any" else value

    @property
    def tunnel_text(self) -> str:
        words = (f"{word} {value}" for name, word in _TUNNEL_WORDS.items() if (value := self.setting(name)))
        return " ".join((self.name, "type", self.kind, *words))


@lru_cache(maxsize=8)
def _firewall(listings: tuple[tuple[str, str], ...]) -> Firewall:
    """Parsing is slow, and the rules are mostly the same from one survey to the next."""
    from pktrace.config.firewall.evaluator import Firewall

    return Firewall(dict(listings))


class Namespace:
    def __init__(self, inode: int, surveyed: Surveyed) -> None:
        self.inode, self.peers = inode, surveyed.peers
        self.name: str = HostNamespace(surveyed.name) if surveyed.is_host else surveyed.name
        self.listings: Mapping[str, str] = surveyed.listings

    def _parsed(self, name: str, parse: Callable[[str], T], otherwise: T) -> T:
        with contextlib.suppress(*ODD_OUTPUT):
            return parse(self.listings[name])
        return otherwise

    @cached_property
    def links(self) -> dict[str, Link]:
        def parse(listing: str) -> dict[str, Link]:
            rows = rows_from(self.listings.get("vlans", ""))
            vlans = {row["ifname"]: rows_in(row.get("vlans")) for row in rows}
            links = (Link(self, row, vlans.get(row["ifname"], [])) for row in rows_from(listing) if row)
            return {link.name: link for link in links}

        return self._parsed("addresses", parse, {})

    def link_with(self, address: str | None) -> Link | None:
        return next((link for link in self.links.values() if link.has(address)), None)

    def address(self, address: str | None) -> Address | None:
        found = (each for link in self.links.values() for each in link.addresses if each.address == address)
        return next(found, None)

    def vrf_of(self, dev: str | None) -> fib.Vrf:
        link = self.links.get(dev or "")
        vrf = self.links.get(link.master) if link and link.master_kind == "vrf" else link
        return fib.Vrf(vrf.name, str(vrf.data.get("table"))) if vrf and vrf.kind == "vrf" else fib.Vrf()

    def forwards(self, address: str | None) -> bool:
        return self.listings.get("forwarding", "").split()[version_of(address) == 6 :][:1] == ["1"]

    def switched_on(self, name: str, dev: str) -> str | None:
        """One of the survey's switches, as sysctl prints it."""
        wanted = [f".conf.{each.replace('.', '/')}.{name}=" for each in ("all", dev)]
        lines = self.listings.get("switches", "").splitlines()
        found = [next((each for each in lines if part in each), None) for part in wanted]
        return found[1] and (found[0] or found[1])

    def rules(self, address: str | None) -> list[fib.RoutingRule]:
        name = f"rules{version_of(address)}"
        return self._parsed(name, lambda listing: list(map(fib.rule_of, rows_from(listing))), [])

    @cached_property
    def _routes(self) -> dict[str, list[tuple[int, fib.Route]]]:
        """By listing, each with its family."""

        def parse(listing: str) -> list[tuple[int, fib.Route]]:
            rows = (row for row in rows_from(listing) if "dead" not in row.get("flags", ()))
            return [(6 if "pref" in row else 4, fib.route_of(row)) for row in rows]

        return {name: self._parsed(name, parse, []) for name in self.listings if name.startswith("routes")}

    def routes_like(self, address: str | None) -> list[fib.Route] | None:
        """Those of its family; of a large table only those that cover it. None if they were not read."""
        listed = self._routes.get("routes", self._routes.get(f"routes {address}"))
        return [route for version, route in listed if version == version_of(address)] if listed else None

    def routes_to(self, address: str | None) -> list[fib.Route]:
        routes = self.routes_like(address) or ()
        return [each for each in routes if not each.length or covers(each.dst, address)]

    def decide(self, lookup: fib.Lookup) -> fib.Decision | None:
        """None if that cannot be told."""
        dst = lookup.flow.dst
        if not self.rules(dst) or self.routes_like(dst) is None:
            return None
        return fib.walk(self.rules(dst), self.routes_to(dst), lookup, self.vrf_of(lookup.vrf_member))

    @cached_property
    def neighbours(self) -> dict[tuple[str, str], Neighbour]:
        """By address and device."""

        def parse(listing: str) -> dict[tuple[str, str], Neighbour]:
            found = (
                Neighbour(
                    str(row["dst"]), str(row["dev"]), str(row.get("lladdr", "")), "PERMANENT" in row["state"]
                )
                for row in rows_from(listing)
            )
            return {each[:2]: each for each in found}

        return self._parsed("neighbours", parse, {})

    @cached_property
    def forwardings(self) -> list[Forwarding]:
        def parse(listing: str) -> list[Forwarding]:
            return [
                Forwarding(
                    str(row["mac"]),
                    str(row["ifname"]),
                    str(row.get("dst", "")),
                    " ".join(f"{name} {row[name]}" for name in ("vni", "port", "vlan") if name in row),
                )
                for row in rows_from(listing)
                if "dst" in row or row.get("state") == "static"
            ]

        return self._parsed("fdb", parse, [])

    @cached_property
    def groups(self) -> list[tuple[str, str]]:
        """Each multicast address that is joined, with the device."""

        def parse(listing: str) -> list[tuple[str, str]]:
            pairs = ((each, row) for row in rows_from(listing) for each in rows_in(row.get("maddr")))
            return [(str(each["address"]), str(row["ifname"])) for each, row in pairs if "address" in each]

        return self._parsed("groups", parse, [])

    @cached_property
    def listeners(self) -> list[Listener]:
        def parse(listing: str) -> list[Listener]:
            return [Listener(a, b, int(c)) for a, b, c in map(str.split, listing.splitlines())]

        return self._parsed("listeners", parse, [])

    def listens_to(self, flow: Flow) -> bool:
        return any((each.proto, each.port) == (flow.proto, flow.dport) for each in self.listeners)

    @cached_property
    def firewall(self) -> Firewall:
        from pktrace.config.firewall.evaluator import TOOLS  # slow, and only a finding needs it

        return _firewall(tuple((tool, self.listings[tool]) for tool in TOOLS if tool in self.listings))

    @cached_property
    def changes(self) -> Changes:
        def parse(listing: str) -> Changes:
            found = typed.loads(Changes, listing.encode())
            return found._replace(entries=tuple(each for each in found.entries if each.before or each.after))

        return self._parsed(LISTING, parse, Changes())

    @cached_property
    def wireguards(self) -> dict[str, wireguard.WireGuard]:
        return self._parsed("wireguard", wireguard.parse, {})

    @cached_property
    def policies(self) -> list[xfrm.Policy]:
        return self._parsed("policies", xfrm.parse_policies, [])

    @cached_property
    def states(self) -> list[xfrm.State]:
        return self._parsed("states", xfrm.parse_states, [])

    @cached_property
    def services(self) -> list[ipvs.Service]:
        return self._parsed("ipvs", ipvs.parse, [])
