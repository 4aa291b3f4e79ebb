"""Ways of losing a frame at layer 2 that a guest cannot be made to show, and answers that are missing."""

import pytest

from pktrace import abi
from pktrace.subsystems.link import links
from tests.unit.streams import verdict_of

BOND = "__dev_queue_xmit net_dev_start_xmit bond_start_xmit"
IN_BOND = ("NOT_SPECIFIED", "dev_kfree_skb_any_reason")


def test_a_bond_without_an_active_port():
    verdict = verdict_of(BOND, IN_BOND, seen={"bond_start_xmit": {"bond": "bond0"}})
    assert (verdict.cause, verdict.subcause) == ("no-target", "bond-no-port")
    assert "bond0 has no active port" in verdict.explanation


def test_a_bond_that_sent_copies_is_not_said_to_lack_a_port():
    verdict = verdict_of(f"{BOND} skb_clone", IN_BOND, seen={"bond_start_xmit": {"bond": "bond0"}})
    assert verdict.cause == "unspecified"


def test_a_device_that_is_up_but_not_started_is_not_called_down():
    seen = {"kfree_skb": {"dev_up": 1, "dev_no_carrier": 0}}
    verdict = verdict_of("__dev_queue_xmit noop_enqueue", ("QDISC_DROP", "__dev_queue_xmit"), seen=seen)
    assert (verdict.subcause, verdict.headline) == ("not-ready", "because eth0 is not ready")


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        (None, None),
        ("not JSON", None),
        ('{"dst": 1}', None),
        ("[]", ([], False)),
        ('[7, {"dst": "default", "dev": "a"}, {"dst": "10.0.0.0/8", "dev": "b"}]', (["b"], True)),
        ('[{"dst": "default", "dev": "a"}, {"dst": "10.0.0.0/8", "type": "blackhole"}]', ([], False)),
        (
            '[{"dst": "default", "dev": "a"}, {"dst": "10.0.0.1", "dev": "b", "table": "7"}]',
            (["a", "b"], True),
        ),
        ('[{"dst": "default", "nexthops": [{"dev": "a"}, {"dev": "b"}]}]', (["a", "b"], True)),
    ],
)
def test_the_devices_that_the_routes_to_an_address_lead_through(monkeypatch, output, expected):
    monkeypatch.setattr(links, "run_tool", lambda *_: output)
    assert links.routes_towards.ask("10.0.0.1") == expected


def test_a_cause_that_was_seen_stands_although_events_were_lost():
    port = {"bridge": "br0", "port": "left", "to": "left", "hairpin": 0}
    drop, lost = ("NOT_SPECIFIED", "br_handle_frame_finish"), abi.PACKET_INCOMPLETE
    verdict = verdict_of("br_handle_frame_finish br_forward", drop, flags=lost, seen={"br_forward": port})
    assert verdict.subcause == "hairpin-off"

    device = {"ipvlan": "child", "parent": "wire", "layer_3": 1, "private": 1}
    path = "net_dev_start_xmit ipvlan_start_xmit ipvlan_queue_xmit ipvlan_get_L3_hdr consume_skb"
    assert verdict_of(path, flags=lost, seen={"ipvlan_start_xmit": device}).cause == "ipvlan-private"
