"""One rule in nft's words."""

from __future__ import annotations

import re
from typing import Callable

from pktrace.config.firewall.matching import (
    Condition,
    Lookup,
    Operand,
    all_of,
    cannot_tell,
    comparison,
    masked,
    number,
)
from pktrace.config.firewall.nft_values import FLAGS, OPERANDS, OTHER_OPERAND, constant, elements, pattern
from pktrace.config.firewall.packet import (
    ANY_ADDRESS,
    ANY_NUMBER,
    ANY_PORT,
    PROTOCOLS,
    STATES,
    TCP,
    Number,
    Packet,
    Target,
    combine,
)
from pktrace.config.firewall.ruleset import (
    NO_TRACKING,
    Action,
    Choose,
    Opaque,
    Parsed,
    SetField,
    Translate,
    Verdict,
    nat_target,
)

# What is in quotes, braces or parentheses is one word.
_WORD = re.compile(r'"[^"]*"(?:-"[^"]*")?|\{[^{}"]*(?:"[^"]*"[^{}"]*)*\}|\([^()]*\)|\S+')
_VERDICTS = ("accept", "drop", "continue", "return", "jump", "goto")
_NAT = ("dnat", "snat", "masquerade", "redirect")
_OPERATORS = ("&", "|", "^", "<<", ">>")
_RELATIONS = ("==", "!=", "!", "<", ">", "<=", ">=")
_LONGEST_FORM = 16  # in words
_LOG_OPTIONS = ("prefix", "level", "group", "snaplen", "queue-threshold")
_LOG_FLAGS = re.compile(r"(?: flags (?:tcp \S+|ip options|\w+))*")
_LIMIT = re.compile(
    r"""limit\ rate\ (?:over\ )?\d+(?:\ \w+)?/\w+(?:\ burst\ \d+\ \w+)? | quota\ (?:over\ )?\d+\ \w+
    | (?:limit|quota)\ name\ "[^"]*" | ct\ count\ (?:over\ )?\d+ | meter\ \S+\ (?:size\ \d+\ )?\{[^{}]*\}
    | (?:add|update|delete)\ @\S+\ \{[^{}]*\} | xt\ match\ \S+""",
    re.VERBOSE,
)
# Words that may do something, in a part of a rule that is not understood.
_EFFECTS = frozenset(
    (*_VERDICTS, *_NAT, "reject", "notrack", "set", "vmap", "queue", "tproxy", "synproxy", "fwd")
)
_EFFECTS |= {"xt", "#"}
_WITHOUT_CONNECTION = (STATES["invalid"], STATES["untracked"])
_OF_CONNECTION = (
    "status",
    "ct_mark",
    "is_reply",
    "original_src",
    "original_dst",
    "original_sport",
    "original_dport",
)


class RuleParser:
    def __init__(self, family: str, sets: dict[str, str]) -> None:
        self._family, self._sets = family, sets
        self._lookups: dict[tuple[object, ...], tuple[Lookup, list[str]]] = {}
        self._words: list[str] = []
        self._at = 0

    def parse(self, text: str) -> Parsed:
        self._words, self._at = _WORD.findall(text), 0
        if self._words[-2:-1] == ["comment"]:
            del self._words[-2:]
        conditions: list[Condition] = []
        actions: list[Action] = []
        while self._at < len(self._words):
            start = self._at
            try:
                items = self._statement()
            except (ValueError, LookupError):
                items = self._not_understood(start)
            for item in items:
                if isinstance(item, Condition) and not actions:
                    conditions.append(item)
                else:
                    actions.append(item)
        return conditions, actions

    def _peek(self, ahead: int = 0) -> str:
        return self._words[self._at + ahead] if self._at + ahead < len(self._words) else ""

    def _take(self) -> str:
        self._at += 1
        return self._words[self._at - 1]

    def _skip(self, word: str) -> bool:
        is_there = self._peek() == word
        self._at += is_there
        return is_there

    def _skip_matching(self, form: re.Pattern[str], before: str = "") -> bool:
        rest = before + " ".join(self._words[self._at : self._at + _LONGEST_FORM]) + " "
        if not (found := form.match(rest)) or rest[found.end()] != " ":
            return False
        self._at += len(_WORD.findall(found[0]))
        return True

    def _since(self, start: int) -> str:
        return " ".join(self._words[start : self._at])

    def _not_understood(self, start: int) -> list[Action]:
        """Nothing in it is taken for a condition, since it could be the end of a longer name."""
        words, self._at = self._words, len(self._words)
        effect = next((at for at in range(start, len(words)) if words[at] in _EFFECTS), None)
        if effect is None:
            return []
        sets_a_mark = words[effect - 1 : effect + 1] == ["mark", "set"]
        effect -= 2 * sets_a_mark
        if effect > start and (sets_a_mark or words[effect] in (*_VERDICTS, *_NAT, "reject")):
            self._at = effect
            return [cannot_tell(self._since(start))]
        pairs = zip(words[start:], words[start + 1 :])
        return [Opaque(may_rewrite=any(word == "set" and before != "mark" for before, word in pairs))]

    def _statement(self) -> list[Action]:
        start, word = self._at, self._peek()
        if word in _VERDICTS:
            self._at += 2 if word in ("jump", "goto") else 1
            return [_verdict(self._since(start))]
        if word == "reject":
            return self._reject()
        if word in _NAT:
            return self._translation()
        if self._skip("notrack"):
            return [*NO_TRACKING]
        if word in ("counter", "log", "flow"):
            self._skip_harmless()
            return []
        if word in ("limit", "quota", "ct", "meter", "add", "update", "delete", "xt") and self._skip_matching(
            _LIMIT
        ):
            return [cannot_tell(self._since(start))]
        operands = self._operands()
        if self._skip("set"):
            return self._assignment(start, operands[0])
        if self._skip("vmap"):
            return self._map(start, operands, _verdict)
        return [_for_connections(self._comparison(start, operands))]

    def _skip_harmless(self) -> None:
        word = self._take()
        if word == "flow":
            if self._take() not in ("add", "offload") or self._take()[0] != "@":
                raise ValueError(word)
            return
        while self._peek() in (_LOG_OPTIONS if word == "log" else ("name", "packets", "bytes")):
            if self._take() == "name" and not self._peek().startswith('"'):
                raise ValueError(word)
            self._take()
        if word == "log" and self._peek() == "flags":
            self._skip_matching(_LOG_FLAGS, " ")

    def _reject(self) -> list[Action]:
        """In an inet table nft does not print the condition that the kind of answer implies."""
        text, kind = " ".join(self._words[self._at :]), self._peek(2)
        self._at = len(self._words)
        implied = {"icmp": ("version", 4), "icmpv6": ("version", 6), "tcp": ("protocol", TCP)}.get(kind)
        conditions = [comparison(text, Operand(implied[0]), [(implied[1],) * 2])] if implied else []
        return [*conditions, Verdict("reject")]

    def _operand(self) -> Operand:
        words, at = self._words, self._at
        for size in (2, 1, 3, 4):
            if operand := OPERANDS.get(" ".join(words[at : at + size])):
                self._at += size
                break
        else:
            if not self._skip_matching(OTHER_OPERAND):
                raise ValueError(words[at])
            operand = Operand("unknown", {"ip": 4, "ip6": 6}.get(words[at]), PROTOCOLS.get(words[at]))
        return operand

    def _operands(self) -> list[Operand]:
        operands: list[Operand] = []
        while not operands or self._skip("."):
            operand = self._operand()
            while self._peek() in _OPERATORS:
                operator, word = self._take(), self._take()
                if operand.field.endswith(("if", "src_type", "dst_type")):
                    raise ValueError(word)
                if operand.field != "unknown":
                    operand = operand._replace(
                        operations=(*operand.operations, (operator, constant(operand, word)))
                    )
            operands.append(operand)
        return operands

    def _lookup(self, operands: list[Operand], word: str) -> tuple[Lookup, list[str]]:
        key = (word, *operands)
        if key not in self._lookups:
            rows, values = elements(operands, self._sets[word[1:]] if word[0] == "@" else word)
            self._lookups[key] = Lookup(operands, rows), values
        return self._lookups[key]

    def _comparison(self, start: int, operands: list[Operand]) -> Condition:
        relation = self._take() if self._peek() in _RELATIONS else ""
        values = [self._take()]
        while self._peek() in (".", "|", "/"):
            values += (self._take(), self._take())
        if not _EFFECTS.isdisjoint(values) and operands[0].field not in ("status", "icmp_type"):
            raise ValueError(values)
        if values[0] == "map":
            raise ValueError(values)
        text = self._since(start)
        try:
            if values[0][0] in "{@":
                return self._lookup(operands, values[0])[0].condition(text, relation == "!=")
            if len(operands) > 1:
                return self._lookup(operands, "{ " + " ".join(values) + " }")[0].condition(
                    text, relation == "!="
                )
            return _relation(text, operands[0], relation, "".join(values))
        except (ValueError, LookupError):
            return Condition(text, lambda packet: all_of([*(each.exists(packet) for each in operands), None]))

    def _map(self, start: int, operands: list[Operand], action: Callable[[str], Action]) -> list[Action]:
        lookup, values = self._lookup(operands, self._take())
        actions = {value: action(value) for value in set(values)}
        condition = _for_connections(lookup.condition(self._since(start)))
        return [condition, Choose(lookup, [actions[value] for value in values])]

    def _assignment(self, statement: int, operand: Operand) -> list[Action]:
        start, field = self._at, operand.field
        if field not in ("mark", "ct_mark"):
            if field != "unknown" or self._peek(1) in ("map", ".", *_OPERATORS):
                raise ValueError(field)
            if self._peek() == "rt":
                self._take()
            self._take()
            has_header, text = operand.version or operand.protocol, self._since(statement)
            return [Condition(text, operand.exists)] if has_header else []
        if self._peek()[0].isdecimal():
            value = number(self._take())
            return [SetField(field, lambda packet: value)]
        operands = self._operands()
        if self._skip("map"):
            return self._map(start, operands, lambda text: _setting(field, number(text)))
        [source] = operands
        if source.field not in ("mark", "ct_mark"):
            return [cannot_tell(self._since(start)), _setting(field, ANY_NUMBER)]
        copy = SetField(field, lambda packet: _evaluate(source, packet))
        return [_for_connections(Condition(self._since(start), lambda packet: True, (source,))), copy]

    def _translation(self) -> list[Action]:
        start, kind = self._at, self._take()
        items: list[Action] = []
        if version := {"ip": 4, "ip6": 6}.get(self._peek()):
            self._take()
            items.append(comparison(self._since(start), Operand("version"), [(version, version)]))
        end = len(self._words)
        is_random = "random" in self._words[-1]
        if is_random or self._words[-1] == "persistent":
            end -= 1

        def translate(text: str) -> Action:
            address, _, port = text.partition(" . ")
            text = (f"[{address}]:{port}" if ":" in address else f"{address}:{port}") if port else text
            try:
                target = nat_target(":" + text if text.isdecimal() else text)
            except ValueError:
                target = Target(ANY_ADDRESS, ANY_PORT)
            return Translate(
                kind, text, target._replace(ports=target.ports or ANY_PORT) if is_random else target
            )

        words = self._words[self._at : end]
        target = words[words.index("to") + 1 :] if "to" in words else []
        if len(target) <= 1:
            items.append(translate("".join(target)))
        else:
            try:
                self._at = key = end - len(target)
                operands = self._operands()
                if not self._skip("map") or self._at != end - 1 or "prefix" in words:
                    raise ValueError(target)
                items += self._map(key, operands, translate)
            except (ValueError, LookupError):
                items += [cannot_tell(" ".join(target)), translate(" ".join(target).replace(" . ", "."))]
        self._at = len(self._words)
        return items


def _verdict(text: str) -> Verdict:
    kind, _, chain = text.partition(" ")
    if kind not in _VERDICTS or chain.startswith("{") or bool(chain) != (kind in ("jump", "goto")):
        raise ValueError(text)
    return Verdict(kind, chain.strip('"'))


def _setting(field: str, value: Number) -> SetField:
    return SetField(field, lambda packet: value)


def _evaluate(operand: Operand, packet: Packet) -> Number:
    value: Number = getattr(packet, operand.field)
    for operator, right in operand.operations:
        value = combine(value, operator, right)
    return value


def _for_connections(condition: Condition) -> Condition:
    """A rule ends where it reads from a connection that the packet does not have."""
    if not any(operand.field in _OF_CONNECTION for operand in condition.operands):
        return condition

    def test(packet: Packet) -> bool | None:
        has_one = None if packet.state is None else packet.state not in _WITHOUT_CONNECTION
        return all_of((has_one, condition.test(packet)))

    return condition._replace(test=test)


def _relation(text: str, operand: Operand, relation: str, word: str) -> Condition:
    if operand.field == "unknown":
        raise ValueError(text)
    if operand.field in FLAGS:
        value, _, mask = word.partition("/")
        if mask:
            return masked(text, operand, constant(operand, mask), constant(operand, value), relation == "!=")
        if relation in ("", "!"):  # any of the flags, or none
            return masked(text, operand, constant(operand, value), 0, not relation)
    if relation in ("", "==", "!="):
        return comparison(text, operand, [pattern(operand, word)], relation == "!=")
    limit = constant(operand, word)
    below = {"<": limit - 1, ">=": limit - 1, "<=": limit, ">": limit}[relation]
    return comparison(text, operand, [(0, below)], relation[0] == ">")
