"""The output of iptables-save, of either kind and for either version of IP."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Callable

from pktrace.config.firewall.listings import iptables_priority
from pktrace.config.firewall.matching import (
    WILDCARD,
    Condition,
    Operand,
    Truth,
    address_range,
    all_of,
    any_of,
    cannot_tell,
    comparison,
    flags,
    masked,
    negation,
    number,
    protocol_number,
)
from pktrace.config.firewall.packet import (
    ALL_BITS,
    ANY_ADDRESS,
    ANY_NUMBER,
    ANY_PORT,
    DESTINATION_NAT,
    ICMP,
    ICMPV6,
    PROTOCOLS,
    SOURCE_NAT,
    STATES,
    TCP,
    Number,
    Packet,
    Target,
    address_number,
    combine,
)
from pktrace.config.firewall.ruleset import (
    HOOKS,
    NO_TRACKING,
    Action,
    Chain,
    Opaque,
    Parsed,
    SetField,
    Table,
    Translate,
    Verdict,
    nat_target,
)

_WORD = re.compile(r'"(?:\\.|[^"\\])*"|\S+')
_TCP_FLAGS = {"fin": 1, "syn": 2, "rst": 4, "psh": 8, "ack": 16, "urg": 32, "all": 63, "none": 0}
_VERDICTS = {"ACCEPT": "accept", "DROP": "drop", "REJECT": "reject", "RETURN": "return"}
# They change nothing that is evaluated, and the packet goes on.
_HARMLESS_TARGETS = frozenset(
    {"LOG", "NFLOG", "ULOG", "TRACE", "AUDIT", "CHECKSUM", "CLASSIFY", "DSCP", "TOS", "TTL", "HL", "TCPMSS"}
    | {"TCPOPTSTRIP", "SECMARK", "CONNSECMARK", "SET", "TEE", "RATEEST", "IDLETIMER", "LED"}
)
# Their values are the user's own words, which may look like options.
_WITH_FREE_TEXT = frozenset({"--comment", "--log-prefix", "--nflog-prefix", "--name", "--string", "-i", "-o"})
_CONNECTION = {"--ctorigsrc": "original_src", "--ctorigdst": "original_dst"}
_CONNECTION_PORTS = {"--ctorigsrcport": "original_sport", "--ctorigdstport": "original_dport"}


def parse(tool: str, listing: str) -> list[Table]:
    """Raises ValueError or LookupError if it is not such a listing."""
    tables: list[Table] = []
    is_open = False
    for line in listing.split("\n"):
        if line.startswith("-A ") and is_open:
            tables[-1].chains[line.split(" ", 2)[1]].lines.append((line, None))
        elif line.startswith(":") and is_open:
            table, (name, policy, *_) = tables[-1], line[1:].split(" ")
            chain = table.chains[name] = Chain(table, name)
            if policy != "-":
                chain.hook, chain.policy = HOOKS[HOOKS.index(name.lower())], _VERDICTS[policy]
                chain.priority, chain.is_nat = (
                    iptables_priority(tool, table.name, chain.hook),
                    table.name == "nat",
                )
        elif line.startswith("*") and not is_open:
            tables.append(_Parser(tool, line[1:]).table)
            is_open = True
        elif line == "COMMIT":
            is_open = False
        elif line and not line.startswith("#"):
            raise ValueError(line)
    if is_open:
        raise ValueError("no COMMIT")
    return tables


class _Parser:
    def __init__(self, tool: str, name: str) -> None:
        self.table = Table(tool, "ip6" if tool.startswith("ip6") else "ip", name, self._rule)
        self._known: dict[tuple[str, str], Condition] = {}

    def _rule(self, line: str) -> Parsed:
        options = _options(_WORD.findall(line) if '"' in line else line.split())
        conditions = []
        module, is_bare = "", False
        for at, words in enumerate(options):
            name = words[0]
            if name in ("-m", "-j", "-g") and is_bare:
                conditions.append(cannot_tell(f"-m {module}"))
            if name in ("-j", "-g"):
                settings = {each[0]: " ".join(each[1:]) for each in options[at + 1 :]}
                return conditions, self._target(name, words[1], settings)
            is_bare = name == "-m" and words[1] not in PROTOCOLS
            if name == "-m":
                module = words[1]
            elif module == "policy":
                conditions += _policy(options, at) if name == "--dir" else ()
            elif module == "addrtype" and "--limit-iface-" in line:
                conditions.append(cannot_tell(" ".join(words)))
            elif module != "comment":
                conditions.append(self._condition(module, words))
        return (), ()

    def _condition(self, module: str, words: list[str]) -> Condition:
        text = " ".join(words)
        if (condition := self._known.get((module, text))) is None:
            is_negated = words[0] == "!"
            try:
                condition = _match(module, text, words[is_negated], words[is_negated + 1 :], is_negated)
            except (ValueError, LookupError):
                condition = cannot_tell(text)
            self._known[module, text] = condition
        return condition

    def _target(self, how: str, name: str, settings: dict[str, str]) -> Sequence[Action]:
        if name in self.table.chains:
            return (Verdict("jump" if how == "-j" else "goto", name),)
        if name in _VERDICTS:
            return (Verdict(_VERDICTS[name]),)
        if name == "NOTRACK" or (name == "CT" and "--notrack" in settings):
            return NO_TRACKING
        if name in _HARMLESS_TARGETS or name == "CT":
            return ()
        try:
            return (_marking(name, settings) if name.endswith("MARK") else _translation(name, settings),)
        except (ValueError, LookupError):
            return (Opaque(may_rewrite=name.endswith("NPT")),)


def _options(words: list[str]) -> list[list[str]]:
    """Each with its values, and with the `!` before it."""
    options: list[list[str]] = [[]]
    is_value = False
    for word in words[2:]:
        if is_value or word[0] not in "-!" or options[-1] == ["!"]:
            options[-1].append(word)
        else:
            options.append([word])
        is_value = not is_value and word in _WITH_FREE_TEXT
    if options[0]:
        raise ValueError(words)
    return options[1:]


def _ranges(text: str) -> list[tuple[int, int]]:
    parts = (part.split(":") for part in text.split(","))
    return [(number(ends[0]), number(ends[-1])) for ends in parts]


def _value_and_mask(text: str) -> tuple[int, int]:
    value, _, mask = text.partition("/")
    return number(value), number(mask) if mask else ALL_BITS


def _address(text: str, field: str, value: str, is_negated: bool) -> Condition:
    address, _, mask = value.partition("/")
    if mask and not mask.isdecimal():
        return masked(text, Operand(field), address_number(mask), address_number(address), is_negated)
    return comparison(text, Operand(field), [address_range(value)], is_negated)


def _either(text: str, conditions: Sequence[Condition], is_negated: bool) -> Condition:
    def test(packet: Packet) -> Truth:
        truth = any_of(condition.test(packet) for condition in conditions)
        return negation(truth) if is_negated else truth

    return conditions[0]._replace(text=text, test=test, is_negated=is_negated != conditions[0].is_negated)


def _match(module: str, text: str, option: str, values: list[str], is_negated: bool) -> Condition:
    """Raises ValueError or LookupError for one that is not evaluated."""
    value = values[0]
    if option in ("-s", "-d") or (module == "iprange" and option in ("--src-range", "--dst-range")):
        return _address(text, "src" if option.lstrip("-")[0] == "s" else "dst", value, is_negated)
    if option in ("-i", "-o"):
        name = value[:-1] + WILDCARD if value.endswith("+") else value
        return comparison(text, Operand(option[1] + "if"), [name], is_negated)
    if option == "-p":
        return comparison(text, Operand("protocol"), [(protocol_number(value),) * 2], is_negated)
    if option in ("--sport", "--dport", "--sports", "--dports") and module in (*PROTOCOLS, "multiport"):
        return comparison(text, Operand(option[2:7], None, PROTOCOLS.get(module)), _ranges(value), is_negated)
    if (module, option) == ("multiport", "--ports"):
        ends = [comparison(text, Operand(end), _ranges(value)) for end in ("dport", "sport")]
        return _either(text, ends, is_negated)
    if (module, option) == ("tcp", "--tcp-flags"):
        mask, wanted = (flags(each, _TCP_FLAGS) for each in values)
        return masked(text, Operand("tcp_flags", None, TCP), mask, wanted, is_negated)
    if option in ("--icmp-type", "--icmpv6-type"):
        return _icmp(text, ICMP if option == "--icmp-type" else ICMPV6, value, is_negated)
    if option == "--mark" and module in ("mark", "connmark"):
        wanted, mask = _value_and_mask(value)
        condition = masked(text, Operand("mark" if module == "mark" else "ct_mark"), mask, wanted, is_negated)
        return condition if module == "mark" else _if_tracked(condition)
    if module in ("state", "conntrack"):
        return _connection(text, option, value, is_negated)
    if module == "addrtype":
        return _address_type(
            text, {"--src-type": "src_type", "--dst-type": "dst_type"}[option], value, is_negated
        )
    field = {("length", "--length"): "length", ("owner", "--uid-owner"): "uid"}[module, option]
    return comparison(text, Operand(field), _ranges(value.replace("-", ":")), is_negated)


def _if_tracked(condition: Condition) -> Condition:
    """Without a connection, each match has a way of its own."""
    without = (STATES["invalid"], STATES["untracked"], None)
    return condition._replace(test=lambda packet: None if packet.state in without else condition.test(packet))


def _connection(text: str, option: str, value: str, is_negated: bool) -> Condition:
    if option in _CONNECTION:
        return _if_tracked(_address(text, _CONNECTION[option], value, is_negated))
    if option in _CONNECTION_PORTS:
        return _if_tracked(comparison(text, Operand(_CONNECTION_PORTS[option]), _ranges(value), is_negated))
    if option == "--ctdir":
        # Some versions of iptables print the two the other way round.
        return cannot_tell(text)
    if option not in ("--state", "--ctstate"):
        raise ValueError(option)
    wanted = flags(value, {**STATES, "snat": SOURCE_NAT, "dnat": DESTINATION_NAT})
    translated = wanted & (SOURCE_NAT | DESTINATION_NAT)
    masks = (("state", wanted & ~translated), ("status", translated))
    return _either(
        text, [masked(text, Operand(field), mask, 0, True) for field, mask in masks if mask], is_negated
    )


def _icmp(text: str, protocol: int, value: str, is_negated: bool) -> Condition:
    kind, _, code = value.partition("/")
    kinds = (0, 255) if kind == "any" or (protocol, kind) == (ICMP, "255") else (number(kind),) * 2
    of_type = comparison(text, Operand("icmp_type", None, protocol), [kinds], is_negated and not code)
    if not code:
        return of_type._replace(test=lambda packet: not is_negated) if kinds == (0, 255) else of_type
    of_code = comparison(text, Operand("icmp_code", None, protocol), [(number(code),) * 2])
    both = of_type._replace(test=lambda packet: all_of((of_type.test(packet), of_code.test(packet))))
    return _either(text, [both], is_negated)


def _address_type(text: str, field: str, value: str, is_negated: bool) -> Condition:
    names = value.lower().split(",")
    condition = comparison(text, Operand(field), names, is_negated)
    if names in (["local"], ["multicast"]):
        return condition
    # For IPv6 the other types overlap, and a list of them asks for all at once.
    return condition._replace(test=lambda packet: condition.test(packet) if packet.version == 4 else None)


def _policy(options: list[list[str]], at: int) -> list[Condition]:
    end = next((place for place in range(at, len(options)) if options[place][0] in ("-m", "-j", "-g")), None)
    direction, kind, *details = options[at:end]
    text = " ".join(["-m policy", *direction, *kind])
    wanted = {"ipsec": 1, "none": 0}[kind[1]]
    condition = comparison(
        text, Operand({"in": "ipsec_in", "out": "ipsec_out"}[direction[1]]), [(wanted, wanted)]
    )
    return [condition, *(cannot_tell(" ".join(detail)) for detail in details)]


def _marking(name: str, settings: dict[str, str]) -> Action:
    def setting(field: str, clear: int, flip: Callable[[Packet], Number]) -> Action:
        return SetField(
            field, lambda p: combine(combine(getattr(p, field), "&", ALL_BITS ^ clear), "^", flip(p))
        )

    field = {"MARK": "mark", "HMARK": "mark", "CONNMARK": "ct_mark"}[name]
    if set(settings) == {"--set-xmark"}:
        value, mask = _value_and_mask(settings["--set-xmark"])
        return setting(field, mask, lambda packet: value)
    if set(settings) - {"--nfmask", "--ctmask"} in ({"--save-mark"}, {"--restore-mark"}):
        of_packet, of_connection = number(settings["--nfmask"]), number(settings["--ctmask"])
        if "--save-mark" in settings:
            return setting("ct_mark", of_connection, lambda packet: combine(packet.mark, "&", of_packet))
        restore = setting("mark", of_packet, lambda packet: combine(packet.ct_mark, "&", of_connection))
        assert isinstance(restore, SetField)
        is_tracked = _if_tracked(Condition("", lambda packet: True)).test
        return SetField("mark", lambda packet: restore.value(packet) if is_tracked(packet) else ANY_NUMBER)
    return SetField("mark" if "--restore-mark" in settings else field, lambda packet: ANY_NUMBER)


def _translation(name: str, settings: dict[str, str]) -> Action:
    if name in ("MASQUERADE", "REDIRECT"):
        text = f":{settings['--to-ports']}" if "--to-ports" in settings else ""
    else:
        text = settings[{"DNAT": "--to-destination", "SNAT": "--to-source", "NETMAP": "--to"}[name]]
    try:
        target = nat_target(text)
    except ValueError:
        target = Target(ANY_ADDRESS, ANY_PORT)
    if any(setting.startswith("--random") for setting in settings):
        target = target._replace(ports=target.ports or ANY_PORT)
    return Translate(name.lower(), text, target)
