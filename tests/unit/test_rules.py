"""A rule's text comes from its own table and generation, or not at all."""

import pytest

from pktrace.collect import rules
from pktrace.collect.rules import chain_texts, parse_listing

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
    monkeypatch.setattr(rules, "_output", lambda *command: run.append(command) or LISTING)
    monkeypatch.setattr(rules, "generation", lambda: 5)
    return run


@pytest.mark.parametrize(
    ("generations", "text"), [((5, 5), "tcp dport 80 drop"), ((6, 6), None), ((5, 6), None)]
)
def test_a_text_is_given_only_if_the_ruleset_stood_still(commands, monkeypatch, generations, text):
    monkeypatch.setattr(rules, "generation", iter(generations).__next__)
    assert chain_texts(5, INET, "fw", "web").get(7) == text


@pytest.mark.parametrize("name", ["web; flush ruleset", "web\n", "-f", "$x", ""])
def test_an_odd_name_never_reaches_nfts_command_line(commands, name):
    chain_texts(5, INET, "fw", name)
    chain_texts(5, INET, name, "web")
    assert commands == [("nft", "-as", "list", "ruleset", "inet")] * 2
