"""The generator of mistakes, and its judge."""

from collections import Counter
from dataclasses import replace

import pytest

from tests.field.mistakes import keys
from tests.field.mistakes.builder import Builder, ports_of, values
from tests.field.mistakes.falsehoods import falsehoods
from tests.field.mistakes.firewalls import Firewall
from tests.field.mistakes.judge import (
    BLAMED,
    NO_FINDING,
    SHOWN,
    UNNAMED,
    blames_another,
    blames_another_knob,
    classify,
    classify_slowness,
    truths,
)
from tests.field.mistakes.mutations import mistake
from tests.field.mistakes.parts import PARTS, healthy
from tests.field.mistakes.recording import parse_seeds
from tests.field.mistakes.steps import FIRST_TIMED, Changed, Mistake, Step
from tests.field.mistakes.tuning import KNOBS, WORDS
from tests.field.mistakes.values import addresses, texts

SEEDS = range(300)
HERE = "m0-router"
ROUTES = {
    HERE: ["10.0.2.0/24 via 10.0.1.1 dev eth0 table 100", "10.0.1.0/24 dev eth0 proto kernel scope link"]
}


@pytest.fixture(scope="module")
def mistakes():
    return [mistake(seed) for seed in SEEDS]


def test_a_seed_always_gives_the_same_mistake(mistakes):
    assert [mistake(seed) for seed in SEEDS[:40]] == mistakes[:40]


def test_a_mistake_changes_only_the_steps_that_it_says(mistakes):
    for made in mistakes:
        before, after = (
            list(map(str, each.steps)) for each in (healthy(made.network.seed, "m"), made.network)
        )
        said = {str(each.step) for each in made.changed}
        assert before != after, made.description
        assert set(after) - set(before) <= said
        assert len(set(before) - set(after)) <= len(said)
        if made.change == "leave-out":
            assert set(before) - set(after) == said
            assert not made.changed[0].step.creates


def test_no_part_or_kind_of_step_dominates(mistakes):
    assert {made.network.part for made in mistakes} == set(PARTS)
    kinds = Counter(made.changed[0].step.kind for made in mistakes)
    assert len(kinds) >= 12
    assert max(kinds.values()) < len(mistakes) / 4


def test_networks_of_one_trace_share_no_address_or_port(mistakes):
    owners = {}
    for network in (made.network for made in mistakes[:100]):
        assert set(map(int, texts(network, "port"))) <= set(ports_of(network.seed))
        for each in (*addresses(network), *texts(network, "port"), *network.devices):
            assert owners.setdefault(each, network.seed) == network.seed


def test_seeds_are_ranges():
    assert parse_seeds("7,2-4") == [2, 3, 4, 7]


def example():
    net = Builder(0, "m0")
    net.namespaces("router")
    net.up(HERE, "eth0")
    net.listen(net.address(HERE, "eth0", "10.0.1.7/24"), 80)
    net.route(HERE, "10.0.2.0/24", "10.0.1.1", table=100)
    net.rule(HERE, 50, "fwmark $mark lookup $table", mark=17, table=100)
    net.forward(HERE)
    Firewall(net, HERE, "iptables-nft").rule("filter", "forward", "accept", protocol="tcp", port=80)
    given = values(public=keys.PUBLIC[0])
    net.add("tunnel", HERE, "wg", "peer $public", given, identity="wg0|$public", device="wg0")
    return net.finish("example", HERE, "10.0.2.2", 80)


NETWORK = example()
STEPS = {step.kind: step for step in NETWORK.steps}


def changed(kind, name, text):
    step = STEPS[kind]
    return [(Changed(step.with_value(name, text), name, step.values[name].text), False)]


def left_out(kind):
    return [(Changed(STEPS[kind]), True)]


def finding(cause="other", explanation="", **more):
    headline = f"TCP traffic to 10.0.2.2:81 was dropped in {HERE}"
    return {
        "cause": cause,
        "subcause": None,
        "netns": HERE,
        "headline": headline,
        "explanation": explanation,
        "rule": None,
        **more,
    }


def deciding(kind, text, **more):
    return finding(
        decisions=[{"kind": kind, "netns": HERE, "text": text, "blamed": False, "missing": False, **more}]
    )


def policy(chain):
    return finding("firewall-policy", rule={"chain": chain, "policy": True, "text": None})


GATEWAY = changed("route", "address", "10.0.1.2")
LENGTH = changed("address", "interface", "10.0.1.7/28")


@pytest.mark.parametrize(
    ("truth", "found", "expected"),
    [
        (GATEWAY, None, NO_FINDING),
        (GATEWAY, finding("neighbour-failed", "10.0.1.2 did not answer."), UNNAMED),
        (GATEWAY, deciding("route", "10.0.2.0/24 via 10.0.1.2 dev eth0 table 100"), SHOWN),
        (GATEWAY, deciding("route", "10.0.2.0/24 via 10.0.1.2 dev eth0 table 100", blamed=True), BLAMED),
        (GATEWAY, deciding("route", "10.0.2.0/24 via 10.0.1.22 dev eth0 table 100"), UNNAMED),
        (GATEWAY, deciding("route", "10.0.2.0/24 via 10.0.1.2 table 100", netns="m0-client"), UNNAMED),
        (GATEWAY, deciding("neighbour", "10.0.2.0/24 via 10.0.1.2 table 100"), UNNAMED),
        (LENGTH, deciding("address", "10.0.1.7/28 dev eth0"), SHOWN),
        (LENGTH, deciding("route", "10.0.1.0/28 dev eth0"), SHOWN),
        (LENGTH, deciding("address", "10.0.1.7"), UNNAMED),
        (changed("address", "interface", "10.0.1.8/24"), deciding("route", "10.0.1.0/24 dev eth0"), UNNAMED),
        (
            changed("routing-rule", "mark", "18"),
            deciding("routing-rule", "50: from all fwmark 0x12 lookup 100"),
            SHOWN,
        ),
        (
            changed("firewall", "port", "81"),
            deciding("firewall", "-A FORWARD -p tcp -m tcp --dport 81 -j ACCEPT"),
            SHOWN,
        ),
        (changed("firewall", "port", "81"), policy("FORWARD"), UNNAMED),
        (changed("socket", "port", "81"), finding("no-socket", "Nothing listens."), UNNAMED),
        (changed("socket", "port", "81"), finding("no-socket", "nc listens on port 81."), BLAMED),
        (
            changed("tunnel", "public", keys.PUBLIC[1]),
            deciding("tunnel", f"peer {keys.PUBLIC[1][:8]}"),
            SHOWN,
        ),
        (changed("tunnel", "public", keys.PUBLIC[1]), deciding("tunnel", "wg0"), UNNAMED),
        (left_out("firewall"), policy("FORWARD"), BLAMED),
        (left_out("firewall"), policy("INPUT"), UNNAMED),
        (left_out("route"), finding("no-route"), BLAMED),
        (left_out("route"), finding("no-route", netns="m0-client"), UNNAMED),
        (left_out("route"), deciding("route", "default via 10.0.1.1"), UNNAMED),
        (left_out("address"), finding("no-route"), UNNAMED),
        (left_out("address"), deciding("address", "an address on eth0", missing=True, blamed=True), BLAMED),
        (left_out("address"), deciding("address", "an address on eth1", missing=True), UNNAMED),
        (left_out("device"), deciding("device", "eth0 state DOWN"), SHOWN),
        (left_out("setting"), deciding("setting", "net.ipv4.ip_forward=0"), SHOWN),
        (left_out("setting"), finding("forwarding-off"), BLAMED),
    ],
)
def test_a_finding_is_classed_by_the_changed_step(truth, found, expected):
    assert classify(found, truth) == expected


def test_a_refused_step_is_as_good_as_left_out():
    made = Mistake("value", NETWORK, [GATEWAY[0][0]], "")
    assert classify(finding("no-route"), truths(made, [])) == UNNAMED
    assert classify(finding("no-route"), truths(made, [str(made.changed[0].step)])) == BLAMED


def test_blaming_another_step_is_flagged():
    assert blames_another(deciding("address", "10.0.1.7/24 dev eth0", blamed=True), GATEWAY)
    assert not blames_another(deciding("address", "10.0.1.7/24 dev eth0"), GATEWAY)


@pytest.mark.parametrize(
    ("kind", "true", "false"),
    [
        (
            "route",
            "10.0.2.0/24 via 10.0.1.1 dev eth0 table 100",
            "10.0.2.0/24 via 10.0.1.1 dev eth0 table 101",
        ),
        ("route", "10.0.1.0/24 dev eth0", "default via 10.0.1.1 dev eth0"),
        ("address", "10.0.1.7/24 dev eth0", "10.0.1.7/25 dev eth0"),
        ("routing-rule", "50: from all fwmark 0x11 lookup 100", "50: from all fwmark 0x17 lookup 100"),
        ("firewall", "-A FORWARD -p tcp --dport 80 -j ACCEPT", "-A FORWARD -p tcp --dport 80 -j DROP"),
        ("setting", "net.ipv4.ip_forward=1", "net.ipv4.ip_forward=0"),
        ("setting", "net.ipv4.conf.eth0.rp_filter=0", "net.ipv4.conf.eth0.rp_filter=1"),
        ("tunnel", "wg0", "vx0 id 42"),
    ],
)
def test_a_line_that_the_network_lacks_is_false(kind, true, false):
    assert not list(falsehoods(deciding(kind, true), NETWORK, [], ROUTES))
    assert list(falsehoods(deciding(kind, false), NETWORK, [], ROUTES))


@pytest.mark.parametrize(
    ("kind", "absent", "present"),
    [
        ("route", "a route to 10.0.2.2 in table main", "a route to 10.0.2.2 in table 100"),
        ("address", "10.0.1.8 on eth0", "10.0.1.7 on eth0"),
        ("firewall", "a rule to accept tcp port 81", "a rule to accept tcp port 80"),
    ],
)
def test_a_line_that_is_there_is_not_missing(kind, absent, present):
    assert not list(falsehoods(deciding(kind, absent, missing=True), NETWORK, [], ROUTES))
    assert list(falsehoods(deciding(kind, present, missing=True), NETWORK, [], ROUTES))
    assert not list(
        falsehoods(deciding(kind, present, missing=True), replace(NETWORK, steps=[]), [], {HERE: []})
    )


def test_a_tunnels_secret_key_does_not_stand_for_its_peer():
    key = replace(
        STEPS["tunnel"],
        template="private-key $private",
        values=values(private=keys.PRIVATE[1]),
        identity="wg0",
    )
    found = deciding("tunnel", f"no peer {keys.PUBLIC[0][:8]}... on wg0", missing=True)
    assert not list(falsehoods(found, replace(NETWORK, steps=[key]), [], ROUTES))
    assert list(falsehoods(found, NETWORK, [], ROUTES))


TIMED = range(FIRST_TIMED, FIRST_TIMED + 200)


def test_a_timed_network_differs_from_its_mistake_in_one_step_and_every_knob_is_turned():
    turned = set()
    for made in map(mistake, TIMED):
        whole, (step, name, _) = healthy(made.network.seed, "m"), made.changed[0]
        assert whole.load == made.network.load and whole.traffic.protocol == "tcp"
        assert set(map(str, made.network.steps)) - set(map(str, whole.steps)) == {str(step)}
        assert "None" not in step.command
        turned.add(name if step.kind == "qdisc" else step.identity)
    assert turned == {*WORDS, "route window", "route mtu", "rate", "loss", "delay"}


RMEM = KNOBS[0].step(HERE, 8192)
SHAPER = Step("qdisc", HERE, "tc", "qdisc add dev eth0 root tbf", identity="tbf eth0", device="eth0")


@pytest.mark.parametrize(
    ("step", "cause", "text", "netns", "expected"),
    [
        (RMEM, "slow-transfer", "net.ipv4.tcp_rmem allows 8 kB.", HERE, BLAMED),
        (RMEM, "slow-transfer", "net.ipv4.tcp_rmem allows 8 kB.", "m0-client", UNNAMED),
        (RMEM, "slow-transfer", "Look at SO_RCVBUF and tcp_rmem.", HERE, SHOWN),
        (RMEM, "slow-transfer", "Its window is 8 kB.", HERE, SHOWN),
        (RMEM, "slow-transfer", "It has set SO_RCVBUF.", HERE, UNNAMED),
        (RMEM, "reset", "", HERE, UNNAMED),
        (SHAPER, "qdisc", "tbf on eth0 was full.", HERE, BLAMED),
        (SHAPER, "qdisc", "tbf on eth1 was full.", HERE, UNNAMED),
        (SHAPER, "delay", "They waited on eth0.", HERE, SHOWN),
        (SHAPER, "slow-transfer", "Its window is 8 kB.", HERE, UNNAMED),
    ],
)
def test_a_finding_of_slowness_is_classed_by_the_setting_and_its_place(step, cause, text, netns, expected):
    found = finding(cause, text, netns=netns, headline="The upload was slow", decisions=[])
    assert classify_slowness(found, step) == expected
    assert blames_another_knob(found, step) == (text == "It has set SO_RCVBUF.")
