"""From rtnetlink's notifications to changes. Each message is first put into the form of `ip -json`."""

from __future__ import annotations

import socket
import struct
from collections.abc import Iterator
from itertools import islice
from typing import Any

from pktrace.config.addresses import covers, is_link_local
from pktrace.config.changes.entries import Change, Device
from pktrace.config.changes.expressions import address_text
from pktrace.config.entries import Address
from pktrace.kernel.addresses import dump
from pktrace.kernel.netlink import Attributes, Message, attributes, native, string
from pktrace.subsystems.ip import fib

GROUPS = (1, 5, 7, 8, 9, 11, 19, 28)  # links; addresses, routes and rules of each family; namespaces' ids
NEW_LINK, _DELETE_LINK, _NEW_ADDRESS, _DELETE_ADDRESS = 16, 17, 20, 21
_NEW_ROUTE, _DELETE_ROUTE, _NEW_RULE, _DELETE_RULE = 24, 25, 32, 33
_TO_GET = 2  # from a message that tells of something to the one that asks for it
_LINK, _ADDRESS, _ROUTE = struct.Struct("=BxHiII"), struct.Struct("=BBBBI"), struct.Struct("=8BI")
_NEXT_HOP = struct.Struct("=HxxI")
_VERSIONS: dict[int, int] = {socket.AF_INET: 4, socket.AF_INET6: 6}
_UP, _LOWER_UP, _REPLACE, _CLONED, _INVERTED = 1, 1 << 16, 0x100, 0x200, 2
_LOCAL_TABLE, _BY_THE_KERNEL = 255, 2
_KNOWN_IN_A_RULE = {1, 2, 3, 4, 6, 10, 11, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23, 24}
_MAX_ROUTES, _MAX_TAKEN = 256, 16


class RoutingState:
    """What one namespace has. A notification also comes when nothing has changed but a lifetime.

    Its first routes are kept too, since IPv4 does not tell of those that go with a device or an address.
    """

    def __init__(self) -> None:
        self._devices: dict[int, Device] = {}
        self._addresses: dict[tuple[int, str, int], None] = {}
        self._routes: dict[tuple[int, fib.Route], None] = {}

    def read(self) -> None:
        """In the calling thread's namespace."""
        self._devices, self._addresses, self._routes = {}, {}, {}
        # Links twice, for the names of their masters.
        for kind, head in ((NEW_LINK, _LINK), (_NEW_ADDRESS, _ADDRESS), (_NEW_ROUTE, _ROUTE)):
            bodies = dump(socket.NETLINK_ROUTE, kind + _TO_GET, bytes(head.size), answer=kind)
            listed = list(islice(bodies, 4 * _MAX_ROUTES if kind == _NEW_ROUTE else None))
            for body in listed * (2 if kind == NEW_LINK else 1):
                self.change(Message(kind, 0, 0, body))

    def change(self, message: Message) -> Change | None:
        kind, body = message.kind, message.body
        if kind in (NEW_LINK, _DELETE_LINK):
            return None if body[0] else self._of_a_link(kind == NEW_LINK, body)  # a family is a bridge's view
        if body[0] not in _VERSIONS:
            return None
        if kind in (_NEW_ADDRESS, _DELETE_ADDRESS):
            return self._of_an_address(kind == _NEW_ADDRESS, body)
        if kind in (_NEW_ROUTE, _DELETE_ROUTE):
            return self._of_a_route(kind == _NEW_ROUTE, bool(message.flags & _REPLACE), body)
        if kind in (_NEW_RULE, _DELETE_RULE):
            rule = fib.rule_of(_rule_row(body))
            before, after = (None, rule) if kind == _NEW_RULE else (rule, None)
            return Change(before, after, _VERSIONS[body[0]])
        return None

    def _name(self, index: int) -> str:
        return self._devices[index].name if index in self._devices else f"if{index}" if index else ""

    def _of_a_link(self, is_there: bool, body: bytes) -> Change | None:
        _, _, index, flags, _ = _LINK.unpack_from(body)
        said, before, after = attributes(body[_LINK.size :]), self._devices.get(index), None
        if is_there and 4 not in said:  # an event of a wireless card
            return None
        if is_there:
            state = bool(flags & _UP), bool(flags & _LOWER_UP)
            after = Device(string(said[3]), *state, native(said[4]), self._name(native(said.get(10, b""))))
            self._devices[index] = after
        else:
            self._devices.pop(index, None)
        if before == after:
            return None
        has_gone_down = before and before.is_up and not (after and after.is_up)
        routes = [
            each for each in self._routes if has_gone_down and before and each[1].devices == [before.name]
        ]
        return Change(before, after, took=self._take(routes))

    def _take(self, routes: list[tuple[int, fib.Route]]) -> tuple[tuple[int, fib.Route], ...]:
        for each in routes:
            del self._routes[each]
        return tuple(sorted(routes, key=lambda each: each[1].length)[:_MAX_TAKEN])

    def _of_an_address(self, is_there: bool, body: bytes) -> Change | None:
        _, length, _, _, index = _ADDRESS.unpack_from(body)
        said = attributes(body[_ADDRESS.size :])
        address = Address(address_text(said.get(2) or said[1]), length, self._name(index))
        key = index, address.address, length
        if is_there == (key in self._addresses) or is_link_local(address.address):
            return None
        if is_there:
            self._addresses[key] = None
            return Change(None, address)
        del self._addresses[key]
        rest = [text for its, text, _ in self._addresses if its == index and ":" not in text]

        def goes_with_it(version: int, route: fib.Route) -> bool:
            if ":" in address.address:
                return route.length == length and covers(route.dst, address.address)
            return version == 4 and (not rest or route.source == address.address)

        routes = [each for each in self._routes if each[1].devices == [address.dev] and goes_with_it(*each)]
        return Change(address, None, took=self._take(routes))

    def _of_a_route(self, is_there: bool, replaces: bool, body: bytes) -> Change | None:
        family, dst_length, src_length, tos, table, maker, _, kind, flags = _ROUTE.unpack_from(body)
        if flags & _CLONED or table == _LOCAL_TABLE:
            return None
        said, version = attributes(body[_ROUTE.size :]), _VERSIONS[family]
        row: dict[str, Any] = {
            "dst": _prefix(said[1], dst_length) if dst_length else "default",
            "from": src_length and _prefix(said[2], src_length),
            "tos": tos,
            "table": native(said.get(15, b"")) or table,
            "type": str(kind),
            "metric": native(said.get(6, b"")),
            "prefsrc": 7 in said and address_text(said[7]),
            "nexthops": list(self._next_hops(said)),
        }
        route = fib.route_of({name: value for name, value in row.items() if value})
        before = None if is_there else route
        if is_there and replaces:
            rivals = (each for its, each in self._routes if its == version and _is_rival(each, route))
            before = next(rivals, None)
        if before:
            self._routes.pop((version, before), None)
        if is_there and len(self._routes) < _MAX_ROUTES:
            self._routes[version, route] = None
        if maker == _BY_THE_KERNEL and is_there:  # it comes with an address
            return None
        return None if is_there and before == route else Change(before, route if is_there else None, version)

    def _next_hops(self, said: Attributes) -> Iterator[dict[str, str]]:
        def hop(index: int, its: Attributes) -> dict[str, str]:
            gateway = its.get(5) or its.get(18, b"")[2:]
            return {"gateway": address_text(gateway) if gateway else "", "dev": self._name(index)}

        if not (several := said.get(9)):
            yield hop(native(said.get(4, b"")), said)
        while several:
            size, index = _NEXT_HOP.unpack_from(several)
            yield hop(index, attributes(several[_NEXT_HOP.size : size]))
            several = several[max(size, _NEXT_HOP.size) :]


def _is_rival(one: fib.Route, other: fib.Route) -> bool:
    return (one.table, one.dst, one.metric, one.src) == (other.table, other.dst, other.metric, other.src)


def _prefix(packed: bytes, length: int) -> str:
    return address_text(packed) + (f"/{length}" if length < 8 * len(packed) else "")


def _rule_row(body: bytes) -> dict[str, Any]:
    """The attributes are those of linux/fib_rules.h."""
    _, dst_length, src_length, tos, table, _, _, action, flags = _ROUTE.unpack_from(body)
    said = attributes(body[_ROUTE.size :])
    row: dict[str, Any] = {"priority": native(said.get(6, b"")), "table": native(said.get(15, b"")) or table}
    row |= {
        name: _prefix(said[at], n) for name, at, n in (("dst", 1, dst_length), ("src", 2, src_length)) if n
    }
    row |= {name: string(said[at]) for name, at in (("iif", 3), ("oif", 17)) if at in said}
    row |= {name: hex(native(said[at])) for name, at in (("fwmark", 10), ("fwmask", 16)) if at in said}
    row |= {name: str(native(said[at])) for name, at in (("goto", 4), ("ipproto", 22)) if at in said}
    for name, at, form in (("uid", 20, "=II"), ("sport", 23, "=HH"), ("dport", 24, "=HH")):
        if at in said:
            row[f"{name}_start"], row[f"{name}_end"] = struct.unpack(form, said[at])
    if 14 in said:
        row["suppress_prefixlen"] = struct.unpack("=i", said[14])[0]
    if action > 2:
        row["action"] = "nop" if action == 3 else str(action)
    if 16 in said:
        row.setdefault("fwmark", "0")
    # A port has a mask beside it on newer kernels, with all bits set unless somebody gave one.
    others = {at for at in said.keys() - _KNOWN_IN_A_RULE if said[at].strip(b"\xff")}
    marks = {"not": flags & _INVERTED, "l3mdev": any(said.get(19, b"")), "other": tos or others}
    return row | {name: None for name, is_set in marks.items() if is_set}
