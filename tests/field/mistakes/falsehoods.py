"""Decisions that the network's own configuration contradicts. What the steps cannot tell is let pass."""

import contextlib
import re
from ipaddress import ip_interface

from tests.field.mistakes.texts import device_of, holds, identity, visible, words

DEFAULT_RULES = ("0", "1000", "32766", "32767")  # 1000 comes with a VRF
ROUTE_TYPES = ("local", "broadcast", "blackhole", "unreachable", "prohibit", "multicast", "anycast")
OFF_BY_DEFAULT = (
    "ip_forward",
    "forwarding",
    "rp_filter",
    "arp_ignore",
    "arp_filter",
    "disable_xfrm",
    "l3mdev_accept",
)


def _addresses(text):
    found = []
    for word in words(text):
        if "." in word or ":" in word:
            with contextlib.suppress(ValueError):
                found.append(ip_interface(word))
    return found


def _after(word, text):
    found = re.search(rf"(?:^|\s){word} ([^\s,]+)", text)
    return found and found[1]


def _target(route):
    return next(word for word in route.split() if word not in ROUTE_TYPES)


def _has_route(text, routes):
    def is_it(route):
        tables = [_after("table", each) or "main" for each in (text, route)]
        wanted = [_target(text), *filter(None, (_after("via", text), _after("dev", text)))]
        is_comparable = _after("table", text) and (tables[0].isdigit() or tables[0] in ("main", "local"))
        return holds(route, wanted) and (not is_comparable or tables[0] == tables[1] or "local" in text)

    return any(map(is_it, routes))


def _is_routed(text, routes):
    """Whether the table that the text names, or else main, has a route for its addresses."""
    tables = re.findall(r"table (\w+)", text) or ["main"]
    sought = _addresses(text)
    for route in routes:
        if (_after("table", route) or "main") in tables and route.split()[0] not in ROUTE_TYPES and sought:
            target = _target(route)
            if target == "default":
                target = "::/0" if " pref " in route else "0.0.0.0/0"
            is_that_way = holds(route, filter(None, [_after("(?:dev|through)", text)]))
            if is_that_way and all(each.ip in ip_interface(target).network for each in sought):
                return True
    return False


def _setting_is_wrong(text, steps):
    if not (found := re.match(r"(net\.\S+?) ?= ?(\d+)", text)):
        return False
    name, value = found.groups()
    made = dict(identity(step) for step in steps)
    if name in made and "forward" not in name:
        return made[name] != value
    switch = name.split(".")[-1]
    related = {
        each for key, each in made.items() if key.endswith(switch) or ("forward" in key and "forward" in name)
    }
    if "forward" in name and related == {"1"} and (name in made or name.split(".")[1] in "".join(made)):
        return value != "1"
    return name.endswith(OFF_BY_DEFAULT) and value not in {"0", *related}


def _is_invented(kind, text, steps, routes):
    own = [step for step in steps if step.kind == kind]
    if kind == "route":
        return not _has_route(text, routes)
    if kind == "address":
        claimed = [
            each for each in _addresses(text.split()[0]) if not (each.is_loopback or each.is_link_local)
        ]
        device = list(filter(None, [_after("dev", text)]))
        return bool(claimed) and not any(holds(step.command, [text.split()[0], *device]) for step in own)
    if kind == "routing-rule":
        return text.split(":")[0] not in DEFAULT_RULES and not any(
            holds(text, identity(step)) for step in own
        )
    if kind in ("firewall", "nat", "mark"):
        rules = [step for step in steps if step.chain and not step.creates]
        is_rule = re.search(r"(^|\s)-A |\b(dport|[sd]addr|[io]ifname|ct state|[sd]nat to) ", text)
        return bool(is_rule) and not any(holds(text, identity(step)) for step in rules)
    if kind == "setting":
        return _setting_is_wrong(text, own)
    if kind in ("tunnel", "ipsec", "ipvs", "bridge"):
        # A WireGuard endpoint or a forwarding entry may have been learnt.
        named = [_after(word, text) for word in ("id", "vni", "remote", "dstport", "spi", "reqid", "vid")]
        named += [str(each) for each in _addresses(text) if kind == "ipvs"]
        known = " ".join(["1 default", *(step.command for step in steps)])
        return not holds(known, [each for each in named if each and each[0].isdigit()])
    return False


def _exists(kind, text, steps, routes):
    own = [step for step in steps if step.kind == kind and not step.creates]
    if kind == "route":
        is_flushed = any("disable_ipv6" in step.template for step in steps)  # after the routes were listed
        return not is_flushed and _is_routed(text, routes)
    if kind == "address":
        if any("disable_ipv6" in step.template for step in steps):
            return False
        return any(
            holds(text, [str(ip_interface(step.values["interface"].text).ip), *device_of(step)])
            for step in own
        )
    if kind == "device":
        return any(step.template.endswith(" up") and holds(text, [step.device, "up|down"]) for step in own)
    return any(visible(step) and holds(text, [*identity(step), *visible(step)]) for step in own)


def falsehoods(finding, network, refused, routes):
    for decision in finding.get("decisions", ()):
        kind, netns, text = decision["kind"], decision["netns"], decision["text"]
        steps = [step for step in network.steps if step.netns == netns and str(step) not in refused]
        if netns not in network.devices:
            yield f"{netns} is no part of this network: {text}"
        elif decision.get("missing"):
            if _exists(kind, text, steps, routes[netns]):
                yield f"{netns} has this {kind}, which is called missing: {text}"
        elif _is_invented(kind, text, steps, routes[netns]):
            yield f"{netns} has no such {kind}: {text}"
