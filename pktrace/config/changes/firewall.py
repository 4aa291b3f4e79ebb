"""From nftables' notifications to changes. iptables-nft makes the same ones."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator

from pktrace.config.changes.entries import FIRST, LAST, Author, BaseChain, Change, Element, FirewallRule
from pktrace.config.changes.expressions import UNKNOWN_SET, Ranges, rule_text
from pktrace.kernel import nftables
from pktrace.kernel.netlink import Attributes, Message, attribute_list, attributes, big, string
from pktrace.subsystems.netfilter.netfilter import FAMILIES, HOOKS

GROUPS = (7,)
_NEW_CHAIN, _DELETE_CHAIN, _NEW_RULE, _DELETE_RULE = 3, 5, 6, 8
_DELETE_SET, _NEW_ELEMENT, _DELETE_ELEMENT, _NEW_GENERATION = 11, 12, 14, 15
_AS_DELETED = {27: _DELETE_CHAIN, 28: _DELETE_RULE, 29: _DELETE_SET, 30: _DELETE_ELEMENT}  # by `nft destroy`
_APPEND, _INTERVAL_END = 0x800, 1
_MAX_TEXT = 1000
_SET = re.compile(r"\{[^{}]*\}")

_SetKey = tuple[int, str, str, str]  # the kind of message, family, table, set


def ends_transaction(message: Message) -> bool:
    return message.kind & 0xFF == _NEW_GENERATION


def author_of(end: Message) -> Author | None:
    said = attributes(end.body[4:])
    return Author(big(said[2]), string(said[3])) if 2 in said and 3 in said else None


class FirewallState:
    """One namespace's base chains, since a notification does not say what a chain was before."""

    def __init__(self) -> None:
        self._chains: dict[tuple[str, str, str], BaseChain] = {}

    def read(self) -> None:
        """In the calling thread's namespace."""
        chains = (_base_chain(FAMILIES.get(number, ""), said) for number, said in nftables.chains())
        self._chains = {each[:3]: each for each in chains if each}

    def changes(self, transaction: Iterable[Message], earlier: Iterable[Change]) -> list[Change]:
        """What a reload deletes and adds again is no change."""
        parsed = [
            (_AS_DELETED.get(kind := each.kind & 0xFF, kind), FAMILIES.get(each.body[0], ""), said, each)
            for each in transaction
            if 1 in (said := attributes(each.body[4:]))
        ]
        keys: dict[_SetKey, list[tuple[bytes, bool]]] = {}
        chains_before: dict[tuple[str, str, str], BaseChain | None] = {}
        for kind, family, said, _ in parsed:
            if kind in (_NEW_ELEMENT, _DELETE_ELEMENT):
                keys.setdefault((kind, family, string(said[1]), string(said[2])), []).extend(_keys(said[3]))
            elif kind in (_NEW_CHAIN, _DELETE_CHAIN):
                name = family, string(said[1]), string(said[3])
                chains_before.setdefault(name, self._chains.get(name))
                if kind == _DELETE_CHAIN:
                    self._chains.pop(name, None)
                elif chain := _base_chain(family, said):
                    self._chains[name] = chain
        ranges = {key: _ranges(each) for key, each in keys.items() if each}
        sets: dict[tuple[str, str], dict[str, Ranges]] = {}
        for key in (each for each in ranges if each[0] == _NEW_ELEMENT):
            sets.setdefault(key[1:3], {})[key[3]] = ranges[key]
        known = {each.after[:4]: each.after for each in earlier if isinstance(each.after, FirewallRule)}
        added, deleted = list[FirewallRule](), list[FirewallRule]()
        for kind, family, said, message in parsed:
            if kind in (_NEW_RULE, _DELETE_RULE):
                its_sets = sets.get((family, string(said[1])), {})
                rule = _rule(family, said, its_sets if kind == _NEW_RULE else {})
                if kind == _NEW_RULE:
                    added.append(rule._replace(follows=_follows(said, message.flags)))
                else:
                    deleted.append(known.get(rule[:4], rule))
        chains = (Change(before, self._chains.get(name)) for name, before in chains_before.items())
        # A set that is deleted whole does not tell its elements, so those of its successor may be old.
        remade = {
            (its, string(said[1]), string(said[2])) for kind, its, said, _ in parsed if kind == _DELETE_SET
        }
        ranges = {key: each for key, each in ranges.items() if key[1:] not in remade}
        return [
            *(each for each in chains if each.before != each.after),
            *_rule_changes(deleted, added),
            *_element_changes(ranges, {key: len(each[0][0]) for key, each in keys.items() if each}),
        ]


def _base_chain(family: str, said: Attributes) -> BaseChain | None:
    hook = attributes(said.get(4, b""))
    if family not in ("ip", "ip6", "inet") or 1 not in hook or big(hook[1]) not in HOOKS:
        return None
    priority, is_nat = int.from_bytes(hook[2], "big", signed=True), string(said.get(7, b"")) == "nat"
    policy = "accept" if big(said.get(5, b"\1")) else "drop"
    return BaseChain(family, string(said[1]), string(said[3]), HOOKS[big(hook[1])], priority, is_nat, policy)


def _rule(family: str, said: Attributes, sets: dict[str, Ranges]) -> FirewallRule:
    text = rule_text(family, said.get(4, b""), sets)
    text = text if len(text) <= _MAX_TEXT else "..."
    return FirewallRule(family, string(said[1]), string(said[2]), big(said[3]), text)


def _follows(said: Attributes, flags: int) -> int:
    """The kernel names the rule before it only in the middle of a chain."""
    return big(said.get(6, b"")) or (LAST if flags & _APPEND else FIRST)


def _rule_changes(deleted: list[FirewallRule], added: list[FirewallRule]) -> Iterator[Change]:
    def likeness(rule: FirewallRule) -> tuple[str, ...]:
        return (*rule[:3], rule.text)

    unmatched, new = Counter(map(likeness, deleted)), []
    for rule in added:
        # The elements of a deleted rule's set are not told.
        forms = (likeness(rule), (*rule[:3], _SET.sub(UNKNOWN_SET, rule.text)))
        if form := next((each for each in forms if unmatched[each] > 0), None):
            unmatched[form] -= 1
        else:
            new.append(rule)
    yield from (Change(rule, None) for rule in deleted if unmatched[likeness(rule)] > 0)
    yield from (Change(None, rule) for rule in new)


def _keys(elements: bytes) -> Iterator[tuple[bytes, bool]]:
    """Each with whether it begins something, and is not the end of an interval."""
    for _, element in attribute_list(elements):
        said = attributes(element)
        if key := attributes(said.get(1, b"")).get(1):
            yield key, not big(said.get(3, b"")) & _INTERVAL_END


def _ranges(keys: list[tuple[bytes, bool]]) -> Ranges:
    if all(begins for _, begins in keys):
        return [(big(key), big(key)) for key, _ in sorted(keys)]
    numbers = [(big(key), begins) for key, begins in sorted(keys)] + [(1 << 8 * len(keys[0][0]), False)]
    return [(first, end - 1) for (first, begins), (end, _) in zip(numbers, numbers[1:]) if begins]


def _element_changes(ranges: dict[_SetKey, Ranges], sizes: dict[_SetKey, int]) -> Iterator[Change]:
    found: dict[int, dict[Element, None]] = {_NEW_ELEMENT: {}, _DELETE_ELEMENT: {}}
    for key, its in ranges.items():
        if not key[3].startswith("__") and sizes[key] in (2, 4, 16):
            found[key[0]].update((Element(*key[1:], sizes[key], *each), None) for each in its)
    yield from (Change(each, None) for each in found[_DELETE_ELEMENT] if each not in found[_NEW_ELEMENT])
    yield from (Change(None, each) for each in found[_NEW_ELEMENT] if each not in found[_DELETE_ELEMENT])
