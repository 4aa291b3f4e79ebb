"""--light, and what is left out for a large ruleset."""

import ast
from dataclasses import replace
from pathlib import Path

import pytest

from pktrace import abi
from pktrace.collect.discover.depth import Depth
from pktrace.collect.discover.discovery import Function
from pktrace.collect.request import Request
from pktrace.diff.comparison import compare
from pktrace.errors import UsageError
from pktrace.expect.checker import Checker, parse_expectation
from pktrace.kernel.symbols import Symbol
from pktrace.model import Family, Header
from pktrace.subsystems.framework import declarations
from pktrace.subsystems.framework.light import LightSet, only_tests_rules
from pktrace.subsystems.framework.rules import RULES
from tests.stripping import differences, events_of
from tests.unit import builders as b

SAMPLES = Path(__file__).with_name("samples")
PACKAGE = Path(declarations.__file__).parents[2]
EVERYTHING = {name for names, _ in declarations.IMPLIED for name in names.exact}
EVERYTHING |= {name for _, names in declarations.IMPLIED + declarations.CONDITIONAL for name in names.exact}


def functions_of(events):
    families = (event for event in events if isinstance(event, Family))
    return [[hop.function for hop in packet.hops] for family in families for packet in family.packets]


@pytest.mark.parametrize(
    "name", ["call", "http-6.1", "noise", "pair-delayed", "pair-firewalled", "udp", "v2"]
)
def test_a_recording_has_the_same_answers_without_the_other_hops(name):
    assert differences(SAMPLES / f"{name}.pktrace") == {}


def test_that_comparison_sees_a_function_that_is_missing(monkeypatch):
    spared = (declarations.NameSet("nft_do_chain"), declarations.NameSet("ip_forward"))
    monkeypatch.setattr("pktrace.subsystems.framework.light.IMPLIED", [spared])
    assert "findings" in differences(SAMPLES / "udp.pktrace")


def test_a_healthy_packet_makes_less_than_a_third_of_its_hops():
    full, light = (functions_of(events_of(SAMPLES / "udp.pktrace", light=each))[0] for each in (False, True))
    assert len(light) < len(full) / 3


def test_a_function_that_a_rule_names_outright_is_attached():
    """The types see to those in sets."""
    named = set()
    for path in (*PACKAGE.glob("subsystems/**/*.py"), *PACKAGE.glob("packets/**/*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            sides = [node.left, *node.comparators] if isinstance(node, ast.Compare) else []
            if any(word in ast.unparse(side) for side in sides for word in (".tail", ".functions", "_path(")):
                values = (value for side in sides for value in getattr(side, "elts", [side]))
                named |= {each.value for each in values if isinstance(getattr(each, "value", 0), str)}
    light = LightSet(EVERYTHING)
    assert len(named) > 8 and [name for name in named if name.islower() and name not in light] == []


def test_no_rule_goes_without_all_of_something_that_it_needs():
    light = LightSet(EVERYTHING)
    for rule in RULES:
        for need in (*rule.needs, *filter(None, [rule.near])):
            assert any(name in light for name in getattr(need, "functions", need)), rule.test


def test_a_busy_function_is_spared_only_where_its_stand_in_can_be_attached():
    assert "ip_rcv" in LightSet({"ip_rcv"}) and "ip_rcv" not in LightSet({"ip_rcv", "ip_rcv_core"})


def function(name, module="vmlinux", shape=(1, 0, "void")):
    slots, position, returns = shape
    symbol = Symbol._make([0] * len(Symbol._fields))
    return Function(name, module, 1, slots, position, "skb", None, returns, True, [symbol])


def test_a_module_brings_its_hooks_and_the_busy_functions_that_its_rules_need():
    depth = Depth(Request(light=True), print)

    def chosen(module, *functions):
        return [each.name for each in depth.choose([module], functions)]

    assert chosen("vmlinux", *map(function, ("skb_push", "skb_pull", "ip_forward"))) == ["ip_forward"]
    assert chosen("own", function("own_hook", "own", (3, 1, "u32")), function("own_xmit", "own")) == [
        "own_hook"
    ]
    assert chosen("wireguard", function("wg_packet_receive", "wireguard")) == [
        "skb_push",
        "wg_packet_receive",
    ]
    assert chosen("veth", function("veth_xmit", "veth")) == []


def test_only_what_decides_nothing_is_left_out_for_many_rules():
    assert all(map(only_tests_rules, ("nft_meta_get_eval", "nft_match_eval", "tcp_mt", "nft_payload_eval")))
    deciding = (
        "nft_immediate_eval",
        "nft_lookup_eval",
        "nft_payload_set_eval",
        "nft_tproxy_eval",
        "nft_do_chain",
    )
    assert not any(map(only_tests_rules, deciding))


def test_light_and_exhaustive_contradict_each_other():
    with pytest.raises(UsageError, match="Give one of them"):
        Request(light=True, exhaustive=True)


def outcome(text, events, **header):
    events = [replace(each, **header) if isinstance(each, Header) else each for each in events]
    return b.play(Checker([parse_expectation(text)]), events).results()[0].outcome


@pytest.mark.parametrize(
    ("text", "full", "light"),
    [
        ("through:ip_forward", "held", "held"),
        ("through:ip_forw*", "held", "held"),
        ("through:ip_local_deliver", "failed", "failed"),
        ("not-through:br_handle_frame", "undecided", "undecided"),
        ("not-through:ip_do_fragment", "held", "held"),
        ("not-through:nft_*", "failed", "failed"),
        ("any through:udp_*", "held", "held"),
        ("through:veth_xmit", "held", "undecided"),
        ("not-through:veth_xmit", "failed", "undecided"),
        ("not-through:nft_m*", "failed", "undecided"),  # nft_masq_eval and others are attached
        ("through:skb_s*", "held", "undecided"),
        ("0 through:skb_s*", "failed", "undecided"),
        ("2 not-through:skb_s*", "failed", "undecided"),
    ],
)
def test_a_hop_that_is_left_out_decides_nothing(text, full, light):
    found = [outcome(text, events_of(SAMPLES / "udp.pktrace", light=each)) for each in (False, True)]
    assert found == [full, light]


def test_nor_does_one_that_a_large_ruleset_has_cost():
    attached = frozenset({"nft_do_chain", "nft_ct_get_eval", "br_forward"})
    short, long = (
        b.trace(b.family(1, "router left: " + "nft_do_chain " * hops)) for hops in (1, abi.LONG_PATH)
    )
    assert outcome("not-through:nft_*_eval", short, functions=attached, caps_hops=True) == "held"
    assert outcome("not-through:nft_*_eval", long, functions=attached) == "held"
    assert outcome("not-through:nft_*_eval", long, functions=attached, caps_hops=True) == "undecided"
    assert outcome("not-through:*_eval", short, functions=attached, left_out={"nft_cmp_eval"}) == "undecided"
    assert outcome("not-through:br_*", long, functions=attached, left_out={"nft_cmp_eval"}) == "held"


@pytest.mark.parametrize("name", ["pair-good", "pair-firewalled"])
def test_a_light_trace_does_not_differ_from_a_full_one(name):
    comparison = compare(*(events_of(SAMPLES / f"{name}.pktrace", light=each) for each in (False, True)))
    assert comparison.alike and not comparison.differences and not comparison.undecided


@pytest.mark.parametrize("good_is_light", [False, True])
def test_paths_part_at_a_function_that_both_traces_had(good_is_light):
    good = list(events_of(SAMPLES / "pair-good.pktrace", light=good_is_light))
    bad = list(events_of(SAMPLES / "pair-firewalled.pktrace", light=not good_is_light))
    partings = [each.parting for each in compare(good, bad).differences if each.parting]
    steps = {
        step.function for each in partings for step in (each.last_common, *each.good_next, *each.bad_next)
    }
    light = LightSet((bad if good_is_light else good)[0].functions)
    assert steps and all(name in light for name in steps)
