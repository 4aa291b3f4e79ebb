"""IPsec's policies and states, from `ip -o xfrm` without the keys."""

from __future__ import annotations

import re
from typing import NamedTuple

from pktrace.config.addresses import covers, version_of
from pktrace.model import Flow

_PAIR = re.compile(r"\b(src|dst|proto|sport|dport|dir|action|priority|spi|reqid|mode) ([^\s\\]+)")
_BEYOND_THE_FLOW = re.compile(r"\b(mark|dev|type|code|key|if_id) ")


class State(NamedTuple):
    """Also a policy's template, which has no SPI."""

    src: str
    dst: str
    proto: str
    spi: str
    reqid: str
    mode: str

    def __str__(self) -> str:
        return " ".join(f"{name} {value}" for name, value in self._asdict().items() if value)

    def differences(self, other: State, names: str) -> list[str]:
        return [name for name in names.split() if getattr(self, name) != getattr(other, name)]


class Policy(NamedTuple):
    selector: dict[str, str]
    template: State | None
    is_plain: bool  # it selects by nothing but the flow

    @property
    def direction(self) -> str:
        return self.selector.get("dir", "")

    def __str__(self) -> str:
        words = (
            f"{name} {value}" for name, value in self.selector.items() if (name, value) != ("priority", "0")
        )
        return " ".join(("policy", *words)) + (f" tmpl {self.template}" if self.template else "")

    def misses(self, flow: Flow) -> list[str]:
        """The parts of its selector that the flow does not fit."""
        selector = self.selector
        if version_of(selector["src"]) != version_of(flow.src):
            return ["src", "dst"]
        exact = {"proto": flow.proto.replace("icmpv6", "ipv6-icmp"), "sport": flow.sport, "dport": flow.dport}
        missed = [name for name in ("src", "dst") if not covers(selector[name], getattr(flow, name))]
        return missed + [
            name for name, value in exact.items() if selector.get(name, str(value)) != str(value)
        ]


def _state(text: str) -> State:
    words = dict(reversed(_PAIR.findall(text)))  # a selector follows, with the same names
    return State(*(words.get(name, "") for name in State._fields))


def parse_states(listing: str) -> list[State]:
    """Without those that only stand for a negotiation."""
    return [each for each in map(_state, listing.splitlines()) if each.spi and int(each.spi, 0)]


def parse_policies(listing: str) -> list[Policy]:
    """The one that wins comes first."""
    policies = []
    for line in listing.splitlines():
        head, has_template, rest = line.partition("tmpl ")
        selector = dict(_PAIR.findall(head))
        is_plain = not (
            _BEYOND_THE_FLOW.search(head) or "if_id " in rest or selector.get("proto", "").isdigit()
        )
        if {"src", "dst", "dir"} <= selector.keys():
            policies.append(Policy(selector, _state(rest) if has_template else None, is_plain))
    return sorted(policies, key=lambda each: int(each.selector.get("priority", 0)))
