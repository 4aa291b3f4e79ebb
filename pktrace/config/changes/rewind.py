"""A surveyed firewall as it was before some of its changes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from pktrace.config.changes.entries import (
    FIREWALL,
    FIRST,
    LAG_NS,
    LAST,
    BaseChain,
    Change,
    Changes,
    FirewallRule,
)
from pktrace.config.firewall.closeness import fields_of
from pktrace.config.firewall.evaluator import TOOLS, Firewall
from pktrace.config.firewall.nft_rules import RuleParser
from pktrace.config.firewall.packet import Passage, first_packet
from pktrace.config.firewall.ruleset import Chain, Parsed, Table

_MAX_MOMENTS = 4
_OF_THE_FLOW = {"src", "dst", "sport", "dport", "protocol", "version"}


def _tables(firewall: Firewall, listings: Mapping[str, str]) -> Iterator[Table]:
    for tool in (each for each in TOOLS if each in listings and not each.endswith("legacy")):
        tables = firewall.tables_of(tool)
        yield from () if isinstance(tables, str) else tables


def _with_handles(chain: Chain, changes: Changes) -> list[tuple[str, int | None]]:
    name = chain.table.family, chain.table.name, chain.name
    handles = next((each[3] for each in changes.handles if each[:3] == name), ())
    if chain.table.tool == "nft" or len(handles) != len(chain.lines):
        return list(chain.lines)
    return [(text, handle) for (text, _), handle in zip(chain.lines, handles)]


def listed_text(
    firewall: Firewall, listings: Mapping[str, str], changes: Changes, rule: FirewallRule
) -> str | None:
    """As its tool prints it, if it still stands."""
    tables = (each for each in _tables(firewall, listings) if (each.family, each.name) == rule[:2])
    chains = (each.chains[rule.chain] for each in tables if rule.chain in each.chains)
    lines = (line for chain in chains for line in _with_handles(chain, changes))
    return next((text for text, handle in lines if handle == rule.handle), None)


def around(listings: Mapping[str, str], changes: Changes, time_ns: int) -> Iterator[Firewall]:
    """As it was then, and after each transaction that may only seem later. Nothing if it has not changed."""
    later = [each for each in changes.entries if each.topic == FIREWALL and each.time > time_ns]
    if later and not changes.has_missed(FIREWALL, time_ns):
        lagging = dict.fromkeys(each.time for each in later if each.time <= time_ns + LAG_NS)
        for moment in (time_ns, *lagging)[:_MAX_MOMENTS]:
            yield without(listings, changes, [each for each in later if each.time > moment])


def without(listings: Mapping[str, str], changes: Changes, undone: Sequence[Change]) -> Firewall:
    """The elements of sets stay as they are listed."""
    listings = {"nft": "", **listings}
    firewall = Firewall(listings)
    tables = {(each.family, each.name): each for each in _tables(firewall, listings)}
    edited: set[Chain] = set()
    for change in reversed(undone):
        subject, of_nft = change.subject, firewall.tables_of("nft")
        if not isinstance(subject, (FirewallRule, BaseChain)) or isinstance(of_nft, str):
            continue
        if not (table := tables.get(subject[:2])):
            table = tables[subject[:2]] = Table("nft", *subject[:2], RuleParser(subject.family, {}).parse)
            of_nft.append(table)
        chain = _chain(table, subject.chain)
        if chain not in edited:
            chain.lines = _with_handles(chain, changes)
            edited.add(chain)
        if isinstance(subject, FirewallRule):
            _undo(change, subject, chain)
        elif isinstance(before := change.before, BaseChain):
            chain.hook, chain.priority, chain.is_nat, chain.policy = before[3:]
        else:
            chain.hook = None
    for table in {chain.table for chain in edited if chain.table.tool != "nft"}:
        _teach_nft(table)
        for chain in edited & {*table.chains.values()}:  # as in any other listing of iptables
            chain.lines = [(text, None if text.startswith("-A ") else handle) for text, handle in chain.lines]
    return firewall


def may_match(rule: FirewallRule, passage: Passage) -> bool:
    """Quickly, and with the packet as it came or as it was routed."""
    try:
        conditions, _ = RuleParser(rule.family, {}).parse(rule.text)
    except (ValueError, LookupError):
        return False
    flows = filter(None, (passage.arrived, passage.routed))
    packets = filter(None, (first_packet(Passage(each, hooks=passage.hooks)) for each in flows))
    of_addresses = [each for each in conditions if set(fields_of(each)) <= _OF_THE_FLOW]
    return any(all(each.test(packet) is not False for each in of_addresses) for packet in packets)


def _chain(table: Table, name: str) -> Chain:
    return table.chains.get(name) or table.chains.setdefault(name, Chain(table, name))


def _undo(change: Change, rule: FirewallRule, chain: Chain) -> None:
    handles = [handle for _, handle in chain.lines]
    if change.after:
        chain.lines = [each for each in chain.lines if each[1] != rule.handle]
    elif rule.handle not in handles:
        if rule.follows == LAST:  # only newer ones have been appended since
            older = [at for at, each in enumerate(handles, 1) if each is None or each < rule.handle]
            at = max(older, default=0)
        else:
            at = handles.index(rule.follows) + 1 if rule.follows and rule.follows in handles else FIRST
        chain.lines.insert(at, (rule.text, rule.handle))
        words = rule.text.split()
        if words[-2:-1] in (["jump"], ["goto"]):  # an empty chain may have gone with it
            _chain(chain.table, words[-1])


def _teach_nft(table: Table) -> None:
    """A rule that is put back is in nft's words, also among those of iptables."""
    its_own, of_nft = table.parse, RuleParser(table.family, {}).parse

    def parse(text: str) -> Parsed:
        return its_own(text) if text.startswith("-A ") else of_nft(text)

    table.parse = parse
