"""Open vSwitch's datapath. packets/upcalls.py follows a packet through its daemon."""

from __future__ import annotations

from collections.abc import Mapping

from pktrace.model import Verdict
from pktrace.subsystems.core.reasons import SENTENCES
from pktrace.subsystems.core.skb import ORIGINS
from pktrace.subsystems.framework.case import Case
from pktrace.subsystems.framework.declarations import (
    HELPERS,
    INCIDENTAL,
    MILESTONES,
    NO_REASON,
    Cause,
    Consulted,
    Diagnosis,
    Evidence,
    role,
    stage,
)
from pktrace.subsystems.framework.rules import describes, explains, not_a_drop, routine

GOES_UP, COMES_BACK = "queue_userspace_packet", "ovs_flow_key_extract_userspace"
# The subcauses of `upcall`: no flow knew it; the daemon or a controller is meant to get it; see bpf/upcall.h.
MISS, WANTED, RECEIPT = "miss", "wanted", "receipt"
UPCALLS = (MISS, WANTED)

_ACTIONS = Consulted("do_execute_actions")
_CLONES = Consulted("skb_clone")
_STEPS = Consulted(f"""ovs_dp_process_packet ovs_dp_upcall {GOES_UP} ovs_execute_actions do_execute_actions
    clone_execute ovs_meter_execute do_output ovs_vport_send""")
_IP, _ARP, _IP6 = 0x0800, 0x0806, 0x86DD
_COMMAND_MISS, _TAG_PRESENT = 1, 0x1000
# What the daemon takes for itself: LACP, CFM and LLDP; spanning tree; BFD.
_OWN_TYPES, _OWN_ADDRESS, _OWN_PORT = (0x8809, 0x8902, 0x88CC), "01:80:c2:00:00:0", 3784

role("UPCALL", GOES_UP)
role("GATE_RETURNED", COMES_BACK)
stage("network", f"ovs_vport_receive {COMES_BACK}")
ORIGINS.add(COMES_BACK)
MILESTONES.add("ovs_vport_receive")
HELPERS.add("""ovs_flow_key_extract ovs_flow_key_update* key_extract* ovs_flow_stats_update ovs_ct_fill_key
    ovs_ct_update_key ovs_vport_find_upcall_portid ovs_nla_* parse_vlan* ovs_ct_put_key""")
INCIDENTAL.add("ovs_dp_process_packet do_execute_actions netdev_frame_hook *hdr_ok")

# The datapath's own reading of the packet, which is what ofproto/trace takes.
KEY = Evidence(
    f"ovs_execute_actions {GOES_UP}",
    silent=True,
    in_port="key.phy.in_port",
    mark="key.phy.skb_mark",
    recirculation="key.recirc_id",
    ct_state="key.ct_state",
    ct_zone="key.ct_zone",
    eth_src="key.eth.src as mac",
    eth_dst="key.eth.dst as mac",
    tci="key.eth.vlan.tci",
    eth_type="key.eth.type",
    proto="key.ip.proto",
    tos="key.ip.tos",
    ttl="key.ip.ttl",
    frag="key.ip.frag",
    sport="key.tp.src",
    dport="key.tp.dst",
    tcp_flags="key.tp.flags",
    src4="key.ipv4.addr.src as ipv4",
    dst4="key.ipv4.addr.dst as ipv4",
    sha="key.ipv4.arp.sha as mac",
    tha="key.ipv4.arp.tha as mac",
    src6="key.ipv6.addr.src as ipv6",
    dst6="key.ipv6.addr.dst as ipv6",
    target="key.ipv6.nd.target as ipv6",
    tunnel_family="key.tun_proto",
    tunnel_id="key.tun_key.tun_id",
    tunnel_src4="key.tun_key.u.ipv4.src as ipv4",
    tunnel_dst4="key.tun_key.u.ipv4.dst as ipv4",
    tunnel_src6="key.tun_key.u.ipv6.src as ipv6",
    tunnel_dst6="key.tun_key.u.ipv6.dst as ipv6",
    tunnel_port="key.tun_key.tp_dst",
    tunnel_options="key.tun_opts_len",
)
UPCALL = Evidence(GOES_UP, command="upcall_info.cmd")
RETURN = Evidence(COMES_BACK, logs_errors="log")  # shows that the gate is at the function itself, not a copy
METER = Evidence("ovs_meter_execute", meter="meter_id")
OUTPUT = Evidence("do_output", out_port="out_port", fragment_size="skb.cb(ovs_skb_cb).mru")
SEND = Evidence("ovs_vport_send", port="vport.dev.name", mtu="vport.dev.mtu")

_TRACE = "host: ovs-appctl ofproto/trace ovs-system {flow}"
_PORTS = "host: ovs-appctl dpif/show"
SWITCH = Cause("openvswitch", "by Open vSwitch", "", "host: ovs-appctl dpctl/dump-flows")
BY_FLOW = SWITCH.variant(
    "flow", "Its flow sends it nowhere: a rule drops it, none matches, or no port is left for it.", _TRACE
)
BY_METER = SWITCH.variant("meter", "It exceeded the rate of a meter.", _TRACE)
BY_ACTION = SWITCH.variant("action-failed", "{what}", _TRACE)
NEVER_RETURNED = SWITCH.variant(
    "never-returned",
    "No datapath flow knew it, so it went up to ovs-vswitchd, and it never came back. "
    "The OpenFlow rules drop it, unless the daemon is stuck or overloaded.",
)
NO_DAEMON = SWITCH.variant(
    "upcall-failed",
    "No datapath flow knew it, and it could not be handed to ovs-vswitchd, which may not be running.",
    "ovs-dpctl show",
)
PORT_DOWN = Cause(
    "device-down",
    "because port {port} of Open vSwitch's datapath is down",
    "Its flow sends it to that port, which is down, has no carrier, or is gone.",
    _PORTS,
    subcause="ovs-port",
)
TOO_BIG = Cause(
    "too-big",
    "for being too large",
    "Open vSwitch sends it to {port}, whose MTU is {limit}. It does not tell the sender.",
    "ip link show dev {port}",
    subcause="ovs-port",
)


def _key(case: Case) -> Mapping[str, int | str] | None:
    """As it entered the datapath, before any action."""
    for hop, function, values in case.trail.sightings:
        if hop >= case.stage_hop and function in KEY.functions:
            return values if all(name in values for name in KEY.required) else None
    return None


def _transport(key: Mapping[str, int | str]) -> list[str]:
    proto, source, destination = int(key["proto"]), key["sport"], key["dport"]
    if name := {6: "tcp", 17: "udp", 132: "sctp"}.get(proto):
        flags = [f"tcp_flags({int(key['tcp_flags']):#x})"] if name == "tcp" else []
        return [f"{name}(src={source},dst={destination})", *flags]
    if (key["eth_type"], proto) == (_IP, 1):
        return [f"icmp(type={source},code={destination})"]
    if (key["eth_type"], proto) == (_IP6, 58):
        discovery = [f"nd(target={key['target']})"] if source in (135, 136) and not destination else []
        return [f"icmpv6(type={source},code={destination})", *discovery]
    return []


def _network(key: Mapping[str, int | str]) -> list[str]:
    fragment = {1: "first", 2: "later"}.get(int(key["frag"]), "no")
    layer = {
        _IP: "ipv4(src={src4},dst={dst4},proto={proto},tos={tos},ttl={ttl},frag={fragment})",
        _IP6: "ipv6(src={src6},dst={dst6},label=0,proto={proto},tclass={tos},hlimit={ttl},frag={fragment})",
        _ARP: "arp(sip={src4},tip={dst4},op={proto},sha={sha},tha={tha})",
    }.get(eth_type := int(key["eth_type"]))
    parts = [f"eth_type({eth_type:#06x})"] if eth_type >= 0x0600 else []
    parts += [layer.format(fragment=fragment, **key)] if layer else []
    return parts + (_transport(key) if eth_type in (_IP, _IP6) and fragment != "later" else [])


def datapath_flow(key: Mapping[str, int | str]) -> str:
    """In the syntax of `ovs-dpctl dump-flows`, which unlike OpenFlow's needs no bridge's name."""
    parts = [f"recirc_id({int(key['recirculation']):#x})"] if key["recirculation"] else []
    if key["tunnel_family"]:
        ends = "src={tunnel_src4},dst={tunnel_dst4}"
        if key["tunnel_family"] != 2:
            ends = "ipv6_src={tunnel_src6},ipv6_dst={tunnel_dst6}"
        identifier = f"tun_id={int(key['tunnel_id']):#x}"
        parts.append(
            f"tunnel({identifier},{ends.format(**key)},ttl=64,tp_dst={key['tunnel_port']},flags(key))"
        )
    parts.append(f"in_port({key['in_port']})")
    parts += [f"skb_mark({int(key['mark']):#x})"] if key["mark"] else []
    if key["recirculation"] and key["ct_state"]:
        parts.append(f"ct_state({int(key['ct_state']):#x}),ct_zone({int(key['ct_zone']):#x})")
    parts.append(f"eth(src={key['eth_src']},dst={key['eth_dst']})")
    inner, tci = ",".join(_network(key)), int(key["tci"])
    if tci & _TAG_PRESENT:
        inner = f"eth_type(0x8100),vlan(vid={tci & 0xFFF},pcp={tci >> 13}),encap({inner})"
    return ",".join(filter(None, (*parts, inner)))


def _traced(case: Case, cause: Cause, **words: object) -> Diagnosis:
    """Without the key there is no command for this packet, and the explanation is all."""
    inferred = not case.reason.startswith("OVS_")
    if (key := _key(case)) is None:
        return SWITCH(inferred=inferred, more=case.say(cause.explanation, **words))
    more = "Add its tunnel's options to the check, which lacks them." if key["tunnel_options"] else ""
    return Diagnosis(cause, {"flow": datapath_flow(key), **words}, inferred, more=more)


def _last_step(case: Case) -> str | None:
    at = case.latest(_STEPS, case.stage_hop)
    return None if at is None else case.functions[at]


def _has_copies(case: Case) -> bool:
    """Each output but a last one gets a clone, and what is left after the last action is freed."""
    at = case.latest(_ACTIONS, case.stage_hop)
    return at is not None and case.latest(_CLONES, at) is not None


@not_a_drop
def left_over_after_its_outputs(case: Case) -> bool:
    return case.reason == "OVS_DROP_LAST_ACTION" and _has_copies(case)


@explains(reasons="OVS_DROP_*", rank=-1)
def for_the_datapaths_reason(case: Case) -> Diagnosis:
    if case.reason in ("OVS_DROP_LAST_ACTION", "OVS_DROP_EXPLICIT"):
        return _traced(case, BY_FLOW)
    if case.reason == "OVS_DROP_METER":
        case.last(METER)
        return _traced(case, BY_METER)
    return _traced(case, BY_ACTION, what=SENTENCES.get(case.reason, "One of its flow's actions failed."))


@explains(near="do_execute_actions", reasons=NO_REASON, needs=[_STEPS, _CLONES], silent=True, rank=-1)
def by_a_datapath_without_reasons(case: Case) -> Diagnosis | None:
    """Before Linux 6.6, a flow's drop is a free like any other."""
    step = _last_step(case)
    if case.alive or step not in ("do_execute_actions", "ovs_meter_execute") or _has_copies(case):
        return None
    case.require_complete()
    if case.drop:
        return _traced(case, BY_ACTION, what=SENTENCES["OVS_DROP_ACTION_ERROR"])
    return _traced(case, BY_METER if step == "ovs_meter_execute" and case.last(METER) else BY_FLOW)


@explains(near="ovs_dp_upcall", reasons=NO_REASON, rank=-1)
def for_lack_of_its_daemon(case: Case) -> Diagnosis | None:
    return NO_DAEMON() if _last_step(case) in ("ovs_dp_upcall", GOES_UP) else None


@explains(near="do_output", reasons=f"{NO_REASON} DEV_READY", needs=[OUTPUT, SEND], rank=-1)
def at_its_output_port(case: Case) -> Diagnosis | None:
    step = _last_step(case)
    case.require_complete()
    if (
        step == "do_output"
        and (seen := case.last(OUTPUT))
        and (case.reason != NO_REASON or not seen.fragment_size)
    ):
        return PORT_DOWN(inferred=case.reason == NO_REASON, port=seen.out_port)
    if step != "ovs_vport_send" or not (seen := case.last(SEND)):
        return None
    if case.place == "internal_dev_recv":
        return PORT_DOWN(port=seen.port)
    if case.headers and case.headers.length - 14 > seen.mtu:
        return TOO_BIG(mtu=seen.mtu, port=seen.port, limit=seen.mtu)
    return None


@routine
def flooded_to_a_port_that_is_down(case: Case, diagnosis: Diagnosis) -> bool:
    """The bridge's own port mostly is."""
    return diagnosis.cause is PORT_DOWN and (case.is_copy or _has_copies(case))


def _is_for_the_daemon(key: Mapping[str, int | str]) -> bool:
    is_bfd = (key["proto"], key["dport"]) == (17, _OWN_PORT)
    return key["eth_type"] in _OWN_TYPES or str(key["eth_dst"]).startswith(_OWN_ADDRESS) or is_bfd


@describes(near=f"{GOES_UP} {COMES_BACK}")
def as_an_upcall(case: Case, verdict: Verdict) -> Verdict | None:
    upcall = verdict._replace(kind="consumed", cause="upcall", headline="by an upcall to ovs-vswitchd")
    if case.functions == (COMES_BACK,) and not case.alive:
        return upcall._replace(subcause=RECEIPT)
    if (
        case.alive
        or _last_step(case) != GOES_UP
        or not (seen := case.last(UPCALL))
        or not (key := _key(case))
    ):
        return None
    case.consulted.clear()
    return upcall._replace(
        subcause=MISS if seen.command == _COMMAND_MISS and not _is_for_the_daemon(key) else WANTED,
        function=GOES_UP,
        check=case.command(_TRACE, flow=datapath_flow(key)),
    )


def came_back(upcall: Verdict) -> Verdict:
    return upcall._replace(headline="by an upcall to ovs-vswitchd, which sent it back", check=None)


def not_back(upcall: Verdict, is_overdue: bool) -> Verdict:
    if upcall.subcause != MISS:
        return upcall
    if not is_overdue:
        headline = "waiting for ovs-vswitchd"
        return upcall._replace(kind="pending", cause="awaiting-switch", subcause=None, headline=headline)
    return upcall._replace(
        kind="dropped",
        cause=NEVER_RETURNED.name,
        subcause=NEVER_RETURNED.subcause,
        inferred=True,
        headline=NEVER_RETURNED.headline,
        explanation=NEVER_RETURNED.explanation,
    )
