"""Every drop reason of the newest kernel has a sentence."""

import subprocess
from pathlib import Path

import pytest

from pktrace.collect.discover.discovery import module_btf
from pktrace.collect.discover.facts import drop_reasons
from pktrace.kernel.btf import Btf
from pktrace.subsystems.core.reasons import SENTENCES
from pktrace.subsystems.framework.declarations import CAUSES, NameSet
from pktrace.subsystems.framework.rules import RULES

NO_DROP = NameSet("NOT_DROPPED_YET CONSUMED NOT_SPECIFIED QDISC_DROP_UNSPEC RX_CONTINUE RX_QUEUED")
NO_PACKET = NameSet("UNIX_* CAN*_RX_INVALID_FRAME")
# mac80211 drops 802.11 frames. Only these come when it has made an Ethernet frame of one, or tries to.
AS_ETHERNET = NameSet("""RX_DROP_U_INVALID_8023 RX_DROP_U_PORT_CONTROL RX_DROP_U_MESH_*TTL*
    RX_DROP_U_MESH_RMC RX_DROP_U_MESH_NOT_FORWARDING""")
MODULE_OF = {
    "OPENVSWITCH": "openvswitch",
    "MAC80211_UNUSABLE": "mac80211",
    "QDISC": "vmlinux",
    "CORE": "vmlinux",
}


@pytest.mark.kernels("7.3")
def test_every_reason_that_can_befall_a_packet_has_a_sentence():
    subprocess.run(["modprobe", "-a", "openvswitch", "mac80211"], check=True)
    kernel = Btf(Path("/sys/kernel/btf/vmlinux").read_bytes())
    subsystems = {
        name.removeprefix("SKB_DROP_REASON_SUBSYS_"): number
        for name, number in kernel.enum("skb_drop_reason_subsys").items()
    }
    del subsystems["NUM"]
    reasons = {}
    for subsystem, number in subsystems.items():
        reasons |= drop_reasons(module_btf(MODULE_OF[subsystem], kernel))
        assert any(value >> 16 == number for value in reasons), subsystem

    wanted = {
        name
        for name in reasons.values()
        if name not in NO_DROP
        and name not in NO_PACKET
        and (name in AS_ETHERNET or not name.startswith("RX_"))
    }
    assert wanted - set(SENTENCES) == set()


@pytest.mark.kernels("6.17", "7.2")
def test_every_reason_of_a_kernel_in_between_has_a_cause():
    """Some were renamed or removed later."""
    known = [*(cause.reasons for cause in CAUSES), *(rule.reasons for rule in RULES if rule.reasons)]
    known += [NO_DROP, NO_PACKET, SENTENCES]
    reasons = drop_reasons(Btf(Path("/sys/kernel/btf/vmlinux").read_bytes())).values()

    assert len(reasons) > 100
    assert [name for name in reasons if not any(name in names for names in known)] == []
