"""iptables-legacy, and its relatives for ARP and for bridges."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from pktrace.kernel.host import run_tool
from pktrace.model import Rule
from pktrace.subsystems.framework.case import Case
from pktrace.subsystems.framework.declarations import (
    FROM_ROLE,
    HELPERS,
    INCIDENTAL,
    PER_RULE,
    Cause,
    Consulted,
    Diagnosis,
    Evidence,
    question,
    return_codes,
    role,
)
from pktrace.subsystems.framework.rules import explains
from pktrace.subsystems.framework.wording import Verbatim, quoted
from pktrace.subsystems.netfilter.netfilter import (
    FAMILIES,
    HOOK_REASONS,
    HOOK_USERS,
    HOOKS,
    VERDICTS,
    circumstances,
    hook_name,
    hook_user,
)

RUNS_IPV4_TABLE, RUNS_IPV6_TABLE = "ipt_do_table", "ip6t_do_table"
XTABLES = Consulted(f"{RUNS_IPV4_TABLE} {RUNS_IPV6_TABLE}")
TABLE = Evidence(
    "ipt_do_table ip6t_do_table", table="priv(xt_table).name", family="state.pf", hook="state.hook"
)
# `hits` are the entries whose counters rose. Each change to a table gives it another `version`.
HITS = Evidence(
    "ipt_do_table ip6t_do_table",
    version="priv(xt_table).private & 0xffff00",
    hits=FROM_ROLE,
    entries=FROM_ROLE,
)
ARP_TABLE = Evidence("arpt_do_table", table="priv(xt_table).name", family="state.pf", hook="state.hook")
BRIDGE_TABLE = Evidence("ebt_do_table", table="priv(ebt_table).name", family="state.pf", hook="state.hook")
OTHER_TABLES = Consulted("arpt_do_table ebt_do_table")
_QUOTED = re.compile(r'"(?:\\.|[^"\\])*"')
_TARGET = re.compile(r" -[jg] (\S+)")
_SAVED_RULE = re.compile(r"\[(\d+):\d+\] (-A (\S+).*)")
_SAVED_CHAIN = re.compile(r":(\S+) (\S+) \[(\d+):\d+\]")

HOOK_USERS.add("ipt_do_table ip6t_do_table arpt_do_table ebt_do_table")
role("XTABLES", "ipt_do_table ip6t_do_table")
return_codes("ipt_do_table ip6t_do_table arpt_do_table ebt_do_table *table_*_hook", VERDICTS, 0xFF)
HELPERS.add("*_mt *_mt_v* *table_*_hook")
PER_RULE.add("*_mt *_mt4 *_mt6 *_mt_v* set_match_v* ip_set_test *_kadt")
INCIDENTAL.add("ipt_do_table ip6t_do_table xt_* *_tg *_tg_v* *_match")

LEGACY = Cause(
    "firewall-legacy",
    "by the firewall",
    "A rule or policy of {tool} dropped it; its counters show which.",
    "{tool} -t {table} -L -nv",
)
BY_LEGACY_RULE = LEGACY.variant("rule", "", "{listing}")
BY_LEGACY_POLICY = LEGACY.variant("policy", "", BY_LEGACY_RULE.check, headline="by the firewall's policy")
BY_EBTABLES = LEGACY.variant("ebtables", LEGACY.explanation, "{tool} -t {table} -L --Lc")


class Entry(NamedTuple):
    """A rule, or without a `text` the end of a chain."""

    chain: str
    number: int = 0
    target: str = ""
    text: str = ""
    has_counted: bool = True


class Entries(NamedTuple):
    met: list[Entry]


def parse_entries(saved: str) -> list[Entry]:
    """A table as the kernel has it. A user's chain has a head, each chain an end, and so has the table."""
    policies: dict[str, str] = {}
    rules: dict[str, list[Entry]] = {}
    for line in saved.split("\n"):
        if chain := _SAVED_CHAIN.fullmatch(line):
            policies[chain[1]], rules[chain[1]] = chain[2], []
        elif (rule := _SAVED_RULE.fullmatch(line)) and rule[3] in rules:
            target, before = _TARGET.search(_QUOTED.sub("", rule[2])), rules[rule[3]]
            before.append(
                Entry(rule[3], len(before) + 1, target[1] if target else "", rule[2], rule[1] != "0")
            )
    entries: list[Entry] = []
    for name, policy in policies.items():
        entries += [Entry(name)] if policy == "-" else []
        entries += [*rules[name], Entry(name, target=policy)]
    return [*entries, Entry("")]


@question(Entries)
def legacy_entries(tool: str, table: str, hits: str, count: int, _version: int) -> Entries | None:
    """None if the table has changed: it has another size, or a rule that was met has counted nothing."""
    entries = parse_entries(run_tool(f"{tool}-save", "--counters", f"--table={table}") or "")
    met = [entries[int(hit)] for hit in hits.split()] if len(entries) == count else []
    return Entries(met) if met and all(entry.has_counted for entry in met) else None


def _way_to(chain: str, start: str, met: Sequence[Entry]) -> tuple[str, ...] | None:
    """Of several jumps that lead there, the last was the one: the packet came back from the others."""
    if start == chain:
        return (chain,)
    for jump in reversed(met):
        if jump.chain == start and (rest := _way_to(chain, jump.target, [e for e in met if e != jump])):
            return (start, *rest)
    return None


def _tool(family: str) -> str:
    return {"ip6": "ip6tables", "arp": "arptables", "bridge": "ebtables"}.get(family, "iptables") + "-legacy"


def legacy_listing(rule: Rule) -> Verbatim:
    return Verbatim(f"{_tool(rule.family)} -t {quoted(rule.table)} -nvL {quoted(rule.chain)} --line-numbers")


def table_met(case: Case, since: int = 0, until: int | None = None) -> Rule | None:
    sightings = (case.last(each, since, until) for each in (TABLE, ARP_TABLE, BRIDGE_TABLE))
    if not (seen := next(filter(None, sightings), None)):
        return None
    family = FAMILIES.get(seen.family, "ip")
    return Rule(family, seen.table, None, hook=hook_name(family, seen.hook))


def legacy_rule(case: Case, targets: Sequence[str], since: int = 0, until: int | None = None) -> Rule | None:
    """The one entry with such a target that the packet met in the last table between those hops."""
    if not (table := table_met(case, since, until)) or not (seen := case.last(HITS, since, until)):
        return None
    arguments = (_tool(table.family), table.table, seen.hits, seen.entries, seen.version)
    met = found.met if (found := case.ask(legacy_entries, *arguments, hop=seen.at)) else []
    deciding = [entry for entry in met if entry.target in targets]
    if len(deciding) != 1 or table.hook not in HOOKS.values():
        return None
    [entry] = deciding
    if not (jumps := _way_to(entry.chain, str(table.hook).upper(), met)):
        return None
    return table._replace(
        chain=entry.chain,
        jumps=jumps,
        number=entry.number or None,
        text=entry.text or None,
        policy=not entry.text,
    )


@explains(near="ipt_do_table ip6t_do_table", reasons=HOOK_REASONS, needs=[TABLE], rank=-2)
def by_iptables_legacy(case: Case) -> Diagnosis | None:
    if hook_user(case) not in XTABLES or not (table := table_met(case, since := case.latest(XTABLES) or 0)):
        return None
    rule = legacy_rule(case, ("DROP", "REJECT"), since) or table
    cause = LEGACY if rule is table else BY_LEGACY_POLICY if rule.policy else BY_LEGACY_RULE
    words = {"tool": _tool(rule.family), "table": rule.table, "listing": legacy_listing(rule)}
    return cause(inferred=False, rule=rule, mtu=None, more=circumstances(case, rule), **words)


@explains(near="arpt_do_table ebt_do_table", reasons=HOOK_REASONS, needs=[OTHER_TABLES], rank=-2)
def by_arptables_or_ebtables(case: Case) -> Diagnosis | None:
    if hook_user(case) not in OTHER_TABLES:
        return None
    if not (table := table_met(case, case.latest(OTHER_TABLES) or 0)):
        return None
    cause = BY_EBTABLES if table.family == "bridge" else LEGACY
    more = circumstances(case, table)
    return cause(inferred=False, rule=table, more=more, tool=_tool(table.family), table=table.table)
