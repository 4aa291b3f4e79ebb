"""The firewall's evaluator, on listings that the real tools printed."""

import random
import time
from pathlib import Path

import pytest

from pktrace.config.firewall.evaluator import Firewall
from pktrace.config.firewall.listings import UNREAD
from pktrace.config.firewall.packet import Passage
from pktrace.model import Flow, Rule

SAMPLES = Path(__file__).parent / "samples/firewalls"
IN, THROUGH = ("prerouting", "input"), ("prerouting", "forward", "postrouting")
WANTED = ("accept", "dnat", "snat", "mark")


def listings(name):
    return {path.suffix[1:]: path.read_text() for path in SAMPLES.glob(f"{name}.*")}


def passage(proto, src, dst, port=None, hooks=IN, **known):
    defaults = {"iif": "eth0", "oif": "eth1", "mark": 0, "state": "new", "icmp_type": 8, "tcp_flags": 2}
    defaults["address_type"] = lambda address: "local" if address.endswith(".1") else "unicast"
    return Passage(Flow(proto, src, port and 40000, dst, port), hooks=hooks, **defaults | known)


def walk(name, *arguments, dropped_by=None, **known):
    return Firewall(listings(name)).walk(passage(*arguments, **known), dropped_by)


def told(near):
    return near.step.text, near.condition, near.actual


def test_a_drop_for_a_missing_mark_leads_to_the_rule_that_would_have_set_it():
    found = walk("policy", "icmp", "10.0.1.2", "10.0.2.2", hooks=THROUGH, oif="right", mark=None)
    assert (found.verdict, found.ended_by.chain, found.ended_by.number) == ("drop", "pod-in-right", 6)
    names = [chain.name for chain in found.chains if chain.hook == "forward"]
    assert names == ["FORWARD", "cni-forward", "cni-to-pods", "pod-in-right", "pol-in-Xk3v9"]
    first = found.near_misses("accept")[0]
    assert (first.step.chain, first.condition, first.actual) == (
        "pol-in-Xk3v9",
        "-p tcp --dport 5432",
        "icmp",
    )


def test_marks_are_carried_on():
    found = walk("policy", "tcp", "10.0.1.2", "10.0.2.2", 5432, hooks=THROUGH, oif="right", mark=0x20001)
    assert (found.verdict, found.ended_by.policy) == ("accept", True)
    assert found.mark == {"prerouting": 0x20001, "forward": 0x10001, "postrouting": 0x10001}
    assert found.marks[-1].step.chain == "pol-in-Xk3v9"


def test_a_stale_dnat_rule_shadows_the_right_one():
    found = walk("ports", "tcp", "10.0.1.2", "10.0.1.1", 8080, hooks=THROUGH)
    [(step, hook, kind, target)] = found.translations
    assert (step.text, hook, kind, target) == (
        "tcp dport 8080 dnat ip to 10.0.2.7:80",
        "prerouting",
        "dnat",
        "10.0.2.7:80",
    )
    assert [(each.target, each.by) for each in found.shadowed("dnat")] == [("10.0.2.2:80", step)]


def test_only_a_new_connection_is_translated_by_a_rule():
    assert not walk("ports", "tcp", "10.0.1.2", "10.0.1.1", 8080, state="established").translations
    assert walk("ports", "tcp", "10.0.1.2", "10.0.1.1", 8443).translations[0].target == "10.0.2.3:443"


@pytest.mark.parametrize(
    ("arguments", "known", "wanted", "expected"),
    [
        (("tcp", "10.0.1.2", "10.0.1.1", 8081), {}, "dnat", ("condition", "tcp dport 8080", "port 8081")),
        (
            ("tcp", "10.0.1.2", "10.0.1.9", 8080),
            {},
            "dnat",
            ("condition", "fib daddr type local", "to a unicast address"),
        ),
        (
            ("udp", "10.0.1.2", "10.0.1.1", 53),
            {},
            "dnat",
            ("unused-chain", "chain forgotten", "nothing jumps to it"),
        ),
        (
            ("tcp", "10.0.1.1", "10.0.1.1", 8080),
            {"hooks": ("output", "postrouting")},
            "dnat",
            ("other-hook", "hook prerouting", "hook output"),
        ),
        (
            ("tcp", "10.0.1.2", "10.0.3.3", 80),
            {"hooks": THROUGH},
            "snat",
            ("condition", 'oifname "wan0"', "out on eth1"),
        ),
        (
            ("tcp", "10.0.1.200", "10.0.3.3", 80),
            {"hooks": THROUGH, "oif": "wan0"},
            "snat",
            ("condition", "ip saddr 10.0.1.0/25", "from 10.0.1.200"),
        ),
    ],
)
def test_near_misses_of_nat(arguments, known, wanted, expected):
    first = walk("ports", *arguments, **known).near_misses(wanted)[0]
    assert (first.kind, first.condition, first.actual) == expected


@pytest.mark.parametrize(
    ("proto", "src", "port", "known", "verdict", "text"),
    [
        (
            "tcp",
            "10.0.1.2",
            443,
            {},
            "accept",
            'iifname "eth0" tcp dport 443 counter accept comment "tcp dport 80 accept"',
        ),
        ("tcp", "10.0.1.2", 80, {}, "drop", None),
        ("tcp", "10.0.6.9", 22, {}, "accept", "ip saddr @admins tcp dport 22 accept"),
        ("tcp", "10.0.7.1", 22, {}, "accept", "ip saddr @admins tcp dport 22 accept"),
        ("tcp", "10.0.6.10", 22, {}, "drop", None),
        ("tcp", "10.0.1.2", 445, {"iif": "br0"}, "accept", "tcp dport { 139, 445 } accept"),
        ("tcp", "10.0.1.2", 113, {}, "reject", "tcp dport 113 reject with tcp reset"),
        ("udp", "fd00:1::2", 547, {}, "accept", "ip6 saddr fd00:1::/64 udp dport 547 accept"),
    ],
)
def test_verdicts(proto, src, port, known, verdict, text):
    found = walk("host", proto, src, "fd00::1" if ":" in src else "10.0.1.1", port, **known)
    assert (found.verdict, found.ended_by.text, found.why_unknown) == (verdict, text, None)


@pytest.mark.parametrize("unknown", ["state", "iif"])
def test_what_is_not_known_of_the_packet_leaves_the_verdict_open(unknown):
    found = walk("host", "tcp", "10.0.1.2", "10.0.1.1", 80, **{unknown: None})
    assert (found.verdict, found.ended_by, found.near_misses("accept")) == (None, None, [])
    assert found.why_unknown


def test_the_trace_settles_a_rule_that_cannot_be_evaluated():
    packet = ("host", "tcp", "10.0.1.2", "10.0.1.1", 25)
    assert (walk(*packet).verdict, walk(*packet).ended_by, walk(*packet).near_misses("accept")) == (
        "drop",
        None,
        [],
    )
    by_policy = walk(*packet, dropped_by=Rule("inet", "host", "input", policy=True, hook="input"))
    assert by_policy.agrees and by_policy.ended_by.policy and by_policy.near_misses("accept")
    by_rule = walk(
        *packet, dropped_by=Rule("inet", "host", "input", text="tcp dport 25 ip saddr @banned drop")
    )
    assert by_rule.agrees and "@banned" in by_rule.ended_by.text and not by_rule.near_misses("accept")


def test_nothing_is_suggested_where_the_rules_disagree_with_the_trace():
    seen = Rule("inet", "host", "input", text="ip saddr 10.0.9.0/24 drop")
    found = walk("host", "tcp", "10.0.1.2", "10.0.1.1", 80, dropped_by=seen)
    assert (found.agrees, found.near_misses("accept"), found.shadowed("accept")) == (False, [], [])


@pytest.mark.parametrize(
    ("proto", "src", "port", "known", "expected"),
    [
        ("tcp", "10.0.1.2", 80, {}, ("tcp dport 443", "port 80")),
        ("tcp", "10.0.1.2", 443, {"iif": "eth1"}, ('iifname "eth0"', "in on eth1")),
        ("udp", "10.0.1.2", 3000, {}, ("tcp dport 3000", "udp port 3000")),
        ("tcp", "10.0.6.10", 22, {}, ("ip saddr @admins", "from 10.0.6.10")),
        ("udp", "10.0.1.2", 53, {}, ('iifname "br*"', "in on eth0")),
        ("tcp", "10.0.1.2", 3000, {"hooks": THROUGH}, ("hook input", "hook forward")),
    ],
)
def test_the_rule_that_was_meant_comes_first(proto, src, port, known, expected):
    found = walk("host", proto, src, "10.0.1.1", port, **known).near_misses("accept")
    assert (found[0].condition, found[0].actual) == expected
    assert not [near for near in found if "ct state" in near.condition or "lo" in near.condition.split('"')]


def test_a_jump_that_misses_names_the_rule_behind_it():
    first = walk("host", "udp", "10.0.1.2", "10.0.1.1", 53).near_misses("accept")[0]
    assert (first.step.text, first.via.text) == ("udp dport 53 accept", 'iifname "br*" jump lan')


def test_an_accept_behind_a_drop_is_shadowed():
    [late] = walk("host", "udp", "10.0.9.9", "10.0.1.1", 161).shadowed("accept")
    assert (late.step.text, late.by.text) == (
        "ip saddr 10.0.9.9 udp dport 161 accept",
        "ip saddr 10.0.9.0/24 drop",
    )
    assert not walk("host", "udp", "10.0.9.8", "10.0.1.1", 161).shadowed("accept")


def test_a_reply_without_a_rule_for_replies():
    assert walk(
        "host", "tcp", "10.0.1.2", "10.0.2.2", 80, hooks=THROUGH, state="established"
    ).lacks_rule_for_replies
    assert not walk("host", "tcp", "10.0.1.2", "10.0.2.2", 80, hooks=THROUGH).lacks_rule_for_replies


def test_later_chains_see_the_translated_packet():
    found = walk("docker", "tcp", "10.0.1.2", "10.0.1.1", 8080, hooks=THROUGH, oif="docker0")
    assert (found.verdict, found.ended_by.chain, found.ended_by.tool) == (
        "accept",
        "DOCKER",
        "iptables-legacy",
    )


def test_a_return_shadows_dnat():
    [late] = walk("docker", "tcp", "172.17.0.3", "10.0.1.1", 8080, iif="docker0").shadowed("dnat")
    assert (late.target, late.by.text) == ("172.17.0.2:80", "-A DOCKER -i docker0 -j RETURN")


def test_a_comment_stays_text():
    assert walk("docker", "tcp", "fd00::2", "fd00::1", 22).verdict == "reject"
    assert walk("docker", "tcp", "fd00::2", "fd00::1", 24).verdict == "accept"


def test_the_translation_that_was_seen_picks_among_random_back_ends():
    packet = ("services", "tcp", "10.0.1.2", "10.96.0.10", 80, THROUGH)
    unseen = walk(*packet)
    assert (unseen.verdict, [each.kind for each in unseen.translations]) == ("accept", ["masquerade"])
    seen = walk(*packet, routed=Flow("tcp", "10.0.1.2", 40000, "10.244.1.3", 8080))
    assert seen.agrees and [each.step.chain for each in seen.translations] == ["SEP-B", "POSTROUTING"]
    assert seen.mark == {"prerouting": 0x4000, "forward": 0x4000, "postrouting": 0}
    assert not walk(*packet, routed=Flow("tcp", "10.0.1.2", 40000, "10.244.1.4", 8080)).agrees


def test_of_two_chains_with_one_priority_either_may_be_first():
    found = walk("services", "tcp", "10.0.66.2", "10.0.2.2", 80, THROUGH)
    assert (found.verdict, found.ended_by) == ("drop", None)
    assert walk("services", "tcp", "10.0.66.2", "10.96.0.10", 80, THROUGH).ended_by.table == "extra"


def test_a_listing_that_is_missing_matters_only_to_its_version_of_ip():
    firewall = Firewall({"ip6tables-legacy": f"{UNREAD}ip6tables-legacy-save is not installed"})
    found = firewall.walk(passage("tcp", "fd00::2", "fd00::1", 22))
    assert (found.verdict, found.why_unknown) == (None, "ip6tables-legacy-save is not installed")
    assert firewall.walk(passage("tcp", "10.0.1.2", "10.0.1.1", 22)).verdict == "accept"
    assert (
        not firewall.is_empty
        and not Firewall(listings("host")).is_empty
        and Firewall({"routes": "?"}).is_empty
    )


@pytest.mark.parametrize(
    ("port", "state", "verdict"),
    [
        pytest.param(1, "invalid", "drop", id="late notrack on an invalid packet"),
        pytest.param(1, "new", "accept", id="late notrack on a tracked packet"),
        pytest.param(2, "new", "accept", id="an impossible prefix"),
        pytest.param(3, "new", None, id="a known name at the end of an unknown one"),
        pytest.param(4, "new", "drop", id="an unknown mark that does not matter"),
        pytest.param(5, "new", None, id="a field that is not evaluated"),
        pytest.param(6, "new", None, id="a chain without a name"),
        pytest.param(7, "new", "drop", id="a mark before a condition that fails"),
        pytest.param(8, "new", "accept", id="none of them"),
    ],
)
def test_unusual_rules(port, state, verdict):
    assert walk("odd", "tcp", "10.0.1.2", "10.0.1.1", port, state=state).verdict == verdict


def test_a_bridge_table_that_can_drop_leaves_the_verdict_to_the_trace():
    firewall, packet = Firewall(listings("bridge")), passage("tcp", "10.0.1.2", "10.0.1.1", 80)
    assert firewall.walk(packet).verdict is None and "bridge ports" in firewall.walk(packet).why_unknown
    assert firewall.walk(packet, was_accepted=True).verdict == "accept"


def exercise(texts, packet):
    found = Firewall(texts).walk(packet)
    for wanted in WANTED:
        found.near_misses(wanted), found.shadowed(wanted)
    return found


@pytest.mark.parametrize("name", ["policy", "ports", "host", "docker", "services", "odd"])
def test_damaged_listings_raise_nothing(name):
    chance, whole = random.Random(name), listings(name)
    words = (
        " ".join(path.read_text() for path in sorted(SAMPLES.iterdir())).split() + list('!"{}().\0\n') + [""]
    )
    verdicts = set()
    for _ in range(300):
        tool = chance.choice(sorted(whole))
        pieces = whole[tool].split(" ")
        for _ in range(chance.randint(1, 3)):
            pieces[chance.randrange(len(pieces))] = chance.choice(words)
        port, hooks = chance.choice([22, 80, 8080]), chance.choice([IN, THROUGH])
        packet = passage("tcp", "10.0.1.2", "10.0.1.1", port, hooks, oif="right")
        verdicts.add(exercise(whole | {tool: " ".join(pieces)}, packet).verdict)
    assert None in verdicts and len(verdicts) > 1


def saved(chains, rules):
    lines = ["*filter", ":INPUT DROP", *(f":{chain} -" for chain in chains), *rules, "COMMIT"]
    return {"iptables-nft": "\n".join(lines)}


def test_chains_that_multiply_or_loop_end():
    packet = passage("tcp", "10.0.1.2", "10.0.1.1", 80)
    rules = [f"-A c{depth} -j c{depth + 1}" for depth in range(40) for _ in range(3)]
    assert exercise(saved([f"c{n}" for n in range(41)], ["-A INPUT -j c0", *rules]), packet).verdict in (
        None,
        "drop",
    )
    assert exercise(saved(["c"], ["-A INPUT -j c", "-A c -j c"]), packet).verdict is None


def many_rules(tool, count=10_000):
    ends = [(f"10.9.{n >> 8}.{n & 255}", 1000 + n) for n in range(count)]
    if tool == "nft":
        head = "table inet t { # handle 1\n\tchain c { # handle 1\n"
        head += "\t\ttype filter hook input priority 0; policy drop;\n"
        rules = (
            f"\t\tip saddr {src} tcp dport {port} counter accept # handle {port}\n" for src, port in ends
        )
        return {tool: head + "".join(rules) + "\t}\n}\n"}
    return saved([], [f"-A INPUT -s {src}/32 -p tcp -m tcp --dport {port} -j ACCEPT" for src, port in ends])


@pytest.mark.parametrize("tool", ["nft", "iptables-nft"])
def test_ten_thousand_rules_are_quick(tool):
    texts, start = many_rules(tool), time.process_time()
    found = Firewall(texts).walk(passage("tcp", "10.9.30.0", "10.0.1.1", 80))
    assert found.near_misses("accept")[0].condition.endswith("dport 8680")
    assert time.process_time() - start < 3
