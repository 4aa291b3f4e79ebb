"""A firewall with its changes undone decides as the one that stood then."""

import random

import pytest

from pktrace import typed
from pktrace.config.changes import rewind
from pktrace.config.changes.entries import FIREWALL, FIRST, LAG_NS, LAST, Change, Changes, FirewallRule
from pktrace.config.firewall.evaluator import Firewall
from pktrace.config.firewall.packet import Passage
from pktrace.config.namespace import Namespace
from pktrace.model import Flow
from pktrace.stream.records import Surveyed

STEP_NS = 2 * LAG_NS


def listing(rules):
    lines = "".join(f"\t\t{each.text} # handle {each.handle}\n" for each in rules)
    return {"nft": f"table ip t {{\n\tchain c {{\n\t\ttype filter hook input priority 0;\n{lines}\t}}\n}}\n"}


def ends(firewall):
    flows = (Flow("udp", "10.0.0.1", 9, "10.0.0.2", port) for port in range(1, 4))
    walks = (firewall.walk(Passage(each, each, hooks=("input",), state="new")) for each in flows)
    return [(each.verdict, each.ended_by.handle) for each in walks]


@pytest.mark.parametrize("seed", range(50))
def test_rules_that_came_and_went_are_put_back_where_they_stood(seed):
    chance, standing, entries, states = random.Random(seed), [], [], []

    def note(before, after):
        entries.append(Change(before, after, time=STEP_NS * (len(entries) + 1)))
        states.append(list(standing))

    def new(handle, follows):
        text = f"udp dport {chance.randint(1, 3)} {chance.choice(['drop', 'accept'])}"
        return FirewallRule("ip", "t", "c", handle, text, follows)

    for handle in range(1, 5):
        standing.append(new(handle, LAST))
    for handle in range(5, 12):
        at = chance.randint(0, 4)
        rule = new(handle, FIRST if not at else LAST if at == 4 else standing[at - 1].handle)
        standing.insert(at, rule)
        note(None, rule)
        standing.remove(rule)
        note(rule, None)

    for change, state in zip(entries[:-1], states):
        [then] = rewind.around(listing(standing), Changes(tuple(entries)), change.time + 1)
        assert ends(then) == ends(Firewall(listing(state)))


def test_nothing_is_put_back_if_changes_were_missed_since():
    gone = Change(FirewallRule("ip", "t", "c", 1, "drop"), None, time=STEP_NS)

    assert list(rewind.around(listing([]), Changes((gone,), ((FIREWALL, 4),)), 5))
    assert not list(rewind.around(listing([]), Changes((gone,), ((FIREWALL, 6),)), 5))


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[]",
        '{"entries":[{"before":7}]}',
        typed.dumps(Changes((Change(None, None),)), tagged=True).decode(),
    ],
)
def test_a_damaged_list_of_changes_counts_as_none(text):
    assert Namespace(1, Surveyed("a", False, {}, {"changes": text})).changes == Changes()
