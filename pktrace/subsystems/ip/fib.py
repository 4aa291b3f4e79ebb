"""Which routing rule and route decide on a packet.

`ip route get` prints only an error for those that reject, so the lookup is repeated here, from the host's
rules and its routes to the address.
"""

# typed.py evaluates the annotations of answers, also on Python 3.9.
# ruff: noqa: UP045
from __future__ import annotations

import errno
from typing import Any, NamedTuple, Optional

from pktrace.kernel.host import net_sysctl
from pktrace.model import Flow
from pktrace.subsystems.framework.case import Case
from pktrace.subsystems.framework.declarations import question
from pktrace.subsystems.link.links import ODD_OUTPUT, json_of

_TABLES = {"253": "default", "254": "main", "255": "local"}
_TYPE_NAMES = "unicast local broadcast anycast multicast blackhole unreachable prohibit throw"
_TYPES = {str(number): name for number, name in enumerate(_TYPE_NAMES.split(), 1)}
_ROUTE_ERRORS = {"blackhole": errno.EINVAL, "unreachable": errno.EHOSTUNREACH, "prohibit": errno.EACCES}
_RULE_ERRORS = {**_ROUTE_ERRORS, "unreachable": errno.ENETUNREACH}
_PROTOCOLS = {"icmp": 1, "tcp": 6, "udp": 17, "icmpv6": 58, "sctp": 132}
_RANGES = ("uid", "sport", "dport")
_UNDERSTOOD = """priority not src srclen dst dstlen fwmark fwmask iif iif_detached oif oif_detached l3mdev
    uid_start uid_end ipproto sport sport_start sport_end dport dport_start dport_end table suppress_prefixlen
    goto unresolved nop action protocol flow_from flow_to"""


class RoutingRule(NamedTuple):
    priority: int
    action: str  # lookup, goto, nop, or a type of route that rejects
    target: str = ""  # a table or a priority; a lookup without one is in the VRF's table
    inverted: bool = False
    src: Optional[str] = None
    dst: Optional[str] = None
    mark: Optional[tuple[int, int]] = None  # with its mask
    iif: Optional[str] = None
    oif: Optional[str] = None
    protocol: Optional[int] = None
    ranges: tuple[tuple[str, int, int], ...] = ()
    suppressed_length: int = -1
    has_other_selectors: bool = False

    def __str__(self) -> str:
        mark, mask = self.mark or (0, 0)
        words = (
            self.inverted and "not",
            f"from {self.src or 'all'}",
            self.dst and f"to {self.dst}",
            self.mark and f"fwmark {mark:#x}" + (f"/{mask:#x}" if mask != 0xFFFFFFFF else ""),
            self.iif and f"iif {self.iif}",
            self.oif and f"oif {self.oif}",
            self.protocol and f"ipproto {self.protocol}",
            *(f"{name} {low}" + (f"-{high}" if high != low else "") for name, low, high in self.ranges),
            self.action,
            self.target,
            self.suppressed_length >= 0 and f"suppress_prefixlength {self.suppressed_length}",
        )
        return " ".join(word for word in words if isinstance(word, str) and word)


DEFAULT_RULES = (
    RoutingRule(0, "lookup", "local"),
    RoutingRule(32766, "lookup", "main"),
    RoutingRule(32767, "lookup", "default"),
)


class Route(NamedTuple):
    table: str
    type: str
    dst: str
    length: int
    metric: int = 0
    src: Optional[str] = None  # IPv6 routes can depend on it
    next_hops: tuple[tuple[str, str], ...] = ()  # each with a gateway and a device, which may be empty
    depends_on_tos: bool = False
    source: Optional[str] = None  # that it prefers for the host's own packets

    @property
    def devices(self) -> list[str]:
        return [dev for _, dev in self.next_hops if dev]

    def __str__(self) -> str:
        if self.type != "unicast":
            return f"{self.type} {self.dst}"
        ways = (f"via {gateway} dev {dev}" if gateway else f"dev {dev}" for gateway, dev in self.next_hops)
        return f"{self.dst} {' or '.join(ways)}"

    @property
    def line(self) -> str:
        """With all that sets it apart from another."""
        more = {"table": self.table != "main" and self.table, "src": self.source, "metric": self.metric}
        return " ".join((str(self), *(f"{name} {value}" for name, value in more.items() if value)))


class RoutingRules(NamedTuple):
    rules: list[RoutingRule]


class Routes(NamedTuple):
    routes: list[Route]


class Vrf(NamedTuple):
    """Both are empty for a device that is in none."""

    name: str = ""
    table: str = ""


def ip_json(*arguments: str) -> Any:
    """With numbers for the names that a host can configure. Raises ValueError if `ip` gives no answer."""
    return json_of("ip", "-Numeric", *arguments)


def _table(number: object) -> str:
    return _TABLES.get(str(number), str(number))


def _prefix(row: dict[str, Any], key: str) -> str | None:
    if row.get(key, "all") == "all":
        return None
    return f"{row[key]}/{row[key + 'len']}" if key + "len" in row else str(row[key])


def _text(row: dict[str, Any], key: str) -> str | None:
    return str(row[key]) if key in row else None


def rule_of(row: dict[str, Any]) -> RoutingRule:
    if "goto" in row:
        action, target = "goto", str(row["goto"])
    elif "action" in row or "nop" in row:
        action, target = _TYPES.get(row.get("action", ""), str(row.get("action", "nop"))), ""
    else:
        action, target = "lookup", "" if "l3mdev" in row else _table(row["table"])
    bounds = ((name, row.get(f"{name}_start", row.get(name))) for name in _RANGES)
    return RoutingRule(
        priority=int(row["priority"]),
        action=action,
        target=target,
        inverted="not" in row,
        src=_prefix(row, "src"),
        dst=_prefix(row, "dst"),
        mark=(int(row["fwmark"], 0), int(row.get("fwmask", "0xffffffff"), 0)) if "fwmark" in row else None,
        iif=_text(row, "iif"),
        oif=_text(row, "oif"),
        protocol=int(row["ipproto"].removeprefix("ipproto-")) if "ipproto" in row else None,
        ranges=tuple(
            (name, int(low), int(row.get(f"{name}_end", low))) for name, low in bounds if low is not None
        ),
        suppressed_length=int(row.get("suppress_prefixlen", -1)),
        has_other_selectors=not row.keys() <= set(_UNDERSTOOD.split()),
    )


def route_of(row: dict[str, Any]) -> Route:
    dst, hops = str(row["dst"]), row.get("nexthops") or [row]
    return Route(
        table=_table(row.get("table", 254)),
        type=_TYPES.get(row.get("type", "1"), str(row.get("type"))),
        dst=dst,
        length=0 if dst == "default" else int(dst.partition("/")[2] or (128 if ":" in dst else 32)),
        metric=int(row.get("metric", 0)),
        src=_text(row, "from"),
        next_hops=tuple(
            (str(hop.get("gateway") or hop.get("via", {}).get("host", "")), str(hop.get("dev", "")))
            for hop in hops
        ),
        depends_on_tos="tos" in row,
        source=_text(row, "prefsrc"),
    )


@question(RoutingRules)
def routing_rules(version: int) -> RoutingRules | None:
    try:
        return RoutingRules([rule_of(row) for row in ip_json(f"-{version}", "rule", "show")])
    except ODD_OUTPUT:
        return None


@question(Routes)
def routes_to(address: str) -> Routes | None:
    """Those of all tables that cover it."""
    try:
        rows = ip_json("-6" if ":" in address else "-4", "route", "show", "table", "all", "match", address)
        return Routes([route_of(row) for row in rows if "dead" not in row.get("flags", ())])
    except ODD_OUTPUT:
        return None


@question(Vrf)
def vrf_of(dev: str) -> Vrf | None:
    try:
        [link] = ip_json("-details", "link", "show", "dev", dev)
        info = link.get("linkinfo", {})
        if info.get("info_kind") == "vrf":
            return Vrf(dev, _table(info["info_data"]["table"]))
        if info.get("info_slave_kind") == "vrf":
            return Vrf(link["master"], _table(info["info_slave_data"]["table"]))
    except ODD_OUTPUT:
        return None
    return Vrf()


@question(int)
def net_setting(path: str) -> int | None:
    try:
        return net_sysctl(path)
    except ValueError:
        return None


class Lookup(NamedTuple):
    flow: Flow
    iif: str  # lo for the host's own packets
    mark: int = 0
    uid: int | None = 0
    vrf_member: str | None = None  # the device whose VRF counts


class Decision(NamedTuple):
    """Without a rule, none led to a route. With a rule and no route, the rule itself rejects."""

    rule: RoutingRule | None
    route: Route | None
    searched: tuple[str, ...] = ()  # the tables that had no route
    elsewhere: tuple[str, ...] = ()  # tables that have one, and were not searched
    vrf: str = ""  # whose table the rule stands for

    @property
    def error(self) -> int:
        """What the kernel's lookup gives, or 0."""
        if self.route:
            return _ROUTE_ERRORS.get(self.route.type, 0)
        return _RULE_ERRORS[self.rule.action] if self.rule else errno.ENETUNREACH

    @property
    def error_is_meant(self) -> bool:
        """A rule or a route rejects it."""
        return bool(self.error and self.rule)

    @property
    def where(self) -> str:
        """The route's table, and what chose it unless that is one of the rules that every host has."""
        assert self.rule and self.route
        table = f"table {self.route.table}"
        if self.vrf:
            return f"{table} of VRF {self.vrf}"
        if self.rule in DEFAULT_RULES[:2]:
            return table
        return f"{table}, chosen by rule {self.rule.priority} ({self.rule})"


class _Undecidable(Exception):
    """It depends on something that is not known of the packet."""


def _covers(prefix: str | None, address: str | None) -> bool | None:
    from ipaddress import ip_address, ip_network

    try:
        return prefix is None or ip_address(address or "") in ip_network(prefix, strict=False)
    except ValueError:
        return None


def conditions(rule: RoutingRule, lookup: Lookup, vrf: Vrf) -> dict[str, bool | None]:
    """Whether each of the rule's selectors fits. None stands for "cannot tell"."""
    flow = lookup.flow
    numbers = {"uid": lookup.uid, "sport": flow.sport, "dport": flow.dport}
    protocol = rule.protocol == _PROTOCOLS[flow.proto] if flow.proto in _PROTOCOLS else None
    return {
        "from": _covers(rule.src, flow.src),
        "to": _covers(rule.dst, flow.dst),
        "fwmark": not rule.mark or not (lookup.mark ^ rule.mark[0]) & rule.mark[1],
        # Kernels differ in which of a VRF's devices they compare.
        "iif": None if vrf.name and rule.iif in (vrf.name, lookup.iif) else rule.iif in (None, lookup.iif),
        "oif": None if rule.oif == vrf.name else rule.oif is None,
        "l3mdev": rule.action != "lookup" or bool(rule.target or vrf.table),
        "ipproto": not rule.protocol or protocol,
        **{k: None if (n := numbers.get(k)) is None else low <= n <= high for k, low, high in rule.ranges},
        "other": None if rule.has_other_selectors else True,
    }


def _selects(rule: RoutingRule, lookup: Lookup, vrf: Vrf) -> bool:
    tests = conditions(rule, lookup, vrf).values()
    if False not in tests and None in tests:
        raise _Undecidable
    return all(tests) != rule.inverted


def _best(routes: list[Route], table: str, src: str | None) -> Route | None:
    fitting = (each for each in routes if each.table == table and _covers(each.src, src) is not False)
    best = min(fitting, key=lambda route: (-route.length, not route.src, route.metric), default=None)
    if best and (best.depends_on_tos or not _covers(best.src, src)):
        raise _Undecidable
    return best


def _walk(rules: list[RoutingRule], routes: list[Route], lookup: Lookup, vrf: Vrf) -> Decision:
    searched, resume_at = list[str](), 0
    for rule in rules:
        if rule.priority < resume_at or rule.action == "nop" or not _selects(rule, lookup, vrf):
            continue
        if rule.action in _RULE_ERRORS:
            return Decision(rule, None, tuple(searched))
        if rule.action == "goto":
            resume_at = next((each.priority for each in rules if str(each.priority) == rule.target), 0)
            continue
        if rule.action != "lookup":
            raise _Undecidable
        route = _best(routes, table := rule.target or vrf.table, lookup.flow.src)
        is_suppressed = route and route.type not in _ROUTE_ERRORS and route.length <= rule.suppressed_length
        if route and route.type != "throw" and not is_suppressed:
            return Decision(rule, route, tuple(searched), vrf="" if rule.target else vrf.name)
        searched.append(table)
    usable = (route.table for route in routes if route.type == "unicast" and route.table not in searched)
    return Decision(None, None, tuple(dict.fromkeys(searched)), tuple(dict.fromkeys(usable)))


def walk(rules: list[RoutingRule], routes: list[Route], lookup: Lookup, vrf: Vrf) -> Decision | None:
    """`routes` cover the destination. None if a rule selects by something that is not known."""
    try:
        return _walk(rules, routes, lookup, vrf)
    except _Undecidable:
        return None


def decide(case: Case, lookup: Lookup) -> Decision | None:
    """None if the host gives no answer, or if a rule selects by something that is not known."""
    dst = lookup.flow.dst
    if not dst or not (rules := case.ask(routing_rules, 6 if ":" in dst else 4)):
        return None
    has_vrfs = any(rule.action == "lookup" and not rule.target for rule in rules.rules)
    vrf = case.ask(vrf_of, lookup.vrf_member) if has_vrfs and lookup.vrf_member else Vrf()
    if vrf is None or not (routes := case.ask(routes_to, dst)):
        return None
    return walk(rules.rules, routes.routes, lookup, vrf)


def local_type(case: Case, address: str | None) -> str | None:
    """`local` for an address of the namespace itself, `broadcast`, or empty; None without an answer."""
    if not address or not (answer := case.ask(routes_to, address)):
        return None
    own = (route for route in answer.routes if route.length and route.type in ("local", "broadcast"))
    return next((route.type for route in sorted(own, key=lambda route: -route.length)), "")
