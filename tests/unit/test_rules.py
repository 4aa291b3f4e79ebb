"""A rule's text comes from that very rule, or not at all."""

import itertools
import random

import pytest

from pktrace import abi
from pktrace.collect.queries import rules
from pktrace.collect.queries.rules import Listings, parse_listing
from pktrace.subsystems.netfilter.nftables import Unread
from tests.unit.streams import packed

INET = 1
LISTING = """\
table inet fw2 { # handle 1
	chain web { # handle 1
		tcp dport 81 drop # handle 7
	}
}
table inet fw { # handle 2
	set blocked { # handle 3
		type ipv4_addr
		elements = { 10.0.0.1, 10.0.0.2 }
	}

	chain forward { # handle 1
		type filter hook forward priority filter; policy drop;
		ip saddr @blocked counter drop comment "not # handle 9" # handle 4
		tcp dport vmap { 22 : accept, 80 : jump web } # handle 6
		udp dport 53 jump {
			ip saddr 10.0.1.2 drop # handle 11
		} # handle 12
	}

	chain web { # handle 2
		tcp dport 80 drop # handle 7
	}
}
table ip fw { # handle 3
	chain web { # handle 1
		tcp dport 82 drop # handle 7
	}
}
"""


def test_rules_are_listed_by_handle_and_nothing_else_is():
    texts = parse_listing(LISTING, "inet", "fw")
    texts.pop(12, None)  # only jumps, so it never drops
    assert texts == {
        4: 'ip saddr @blocked counter drop comment "not # handle 9"',
        6: "tcp dport vmap { 22 : accept, 80 : jump web }",
        7: "tcp dport 80 drop",
        11: "ip saddr 10.0.1.2 drop",
    }


def test_a_handle_belongs_to_its_table_and_family():
    assert parse_listing(LISTING, "inet", "fw2") == {7: "tcp dport 81 drop"}
    assert parse_listing(LISTING, "ip", "fw") == {7: "tcp dport 82 drop"}
    assert parse_listing(LISTING, "ip6", "fw") == parse_listing("", "ip", "fw") == {}


@pytest.fixture
def commands(monkeypatch):
    run = []
    monkeypatch.setattr(rules, "run_tool", lambda *command: run.append(command) or LISTING)
    monkeypatch.setattr(rules, "generation", lambda: 5)
    return run


def text_of(table, chain, position=lambda: 1, family=INET, handle=7):
    rule = abi.RULE_EVENT.read(packed(abi.RULE_EVENT, family=family, handle=handle))
    try:
        return Listings().text(rule, table, [chain], position)
    except rules.Unreadable as error:
        return Unread(error.why)


@pytest.mark.parametrize(
    ("current", "text"),
    [((True, True), "tcp dport 80 drop"), ((False, False), Unread.CHANGED), ((True, False), Unread.CHANGED)],
)
def test_a_text_is_given_only_if_the_rule_stood_still(commands, current, text):
    assert text_of("fw", "web", iter(current).__next__) == text


@pytest.mark.parametrize(("path", "why"), [(None, Unread.NO_NFT), ("/sbin/nft", Unread.NOT_LISTED)])
def test_nft_is_called_missing_only_if_it_is(commands, monkeypatch, path, why):
    monkeypatch.setattr(rules, "find_tool", lambda _name: path)
    assert text_of("fw", "web", handle=99) is why


@pytest.mark.parametrize("name", ["web; flush ruleset", "web\n", "-f", "$x", ""])
def test_an_odd_name_never_reaches_nfts_command_line(commands, name):
    text_of("fw", name)
    text_of(name, "web")
    assert commands == [("nft", "-as", "list", "ruleset", "inet")] * 2


def test_a_line_of_iptables_is_never_given_to_another_rule_while_the_chain_changes(monkeypatch):
    rng, handles, found = random.Random(1), itertools.count(1), 0
    chain, state = [next(handles) for _ in range(5)], {"generation": 1}

    def now():
        if rng.random() < 0.4:
            state["generation"] += 1
            if len(chain) > 3 and rng.random() < 0.6:
                del chain[rng.randrange(len(chain))]
            if rng.random() < 0.6:
                chain.insert(rng.randint(0, len(chain)), next(handles))
        return list(chain)

    def run_tool(tool, *arguments):
        listed = now()[int(arguments[-1]) - 1 :][:1] if arguments[-1].isdigit() else now()
        return "".join(f"-A {handle}\n" for handle in listed) * (tool != "nft")

    def position():
        listed = now()
        return listed.index(handle) + 1 if handle in listed else 0

    monkeypatch.setattr(rules, "generation", lambda: state["generation"])
    monkeypatch.setattr(rules, "handles", lambda *_: now())
    monkeypatch.setattr(rules, "run_tool", run_tool)
    for _ in range(500):
        handle = rng.choice(chain)
        text = text_of("filter", "FORWARD", position, family=2, handle=handle)
        assert isinstance(text, Unread) or text == f"-A {handle}"
        found += not isinstance(text, Unread)
    assert found > 350


def test_the_first_rules_of_a_chain_are_read_singly_and_then_all_at_once(monkeypatch):
    asked, listings = [], Listings()
    monkeypatch.setattr(rules, "generation", lambda: 5)
    monkeypatch.setattr(rules, "handles", lambda *_: list(range(1, 9)))

    def run_tool(*command):
        asked.append(command[5:])
        return "".join(f"-A {number}\n" for number in command[5:] or range(1, 9))

    monkeypatch.setattr(rules, "run_tool", run_tool)
    for handle in range(1, 9):
        rule = abi.RULE_EVENT.read(packed(abi.RULE_EVENT, family=2, handle=handle))
        assert listings.text(rule, "filter", ["FORWARD"], handle.__int__) == f"-A {handle}"
    assert asked == [("1",), ("2",), ("3",), ()]
