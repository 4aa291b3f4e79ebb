"""The model's values in words. Every result is printable, whatever the traced host put in."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache
from itertools import groupby

from pktrace import words
from pktrace.model import (
    CAPTURE,
    HOST,
    INJECTED,
    SKIPPED_HOPS,
    WATCH,
    Call,
    Change,
    Dns,
    Flow,
    Header,
    Headers,
    Invocation,
    Link,
    Owner,
    Packet,
    Process,
    Program,
    Rule,
    Socket,
    Summary,
    Verdict,
    spoken,
)
from pktrace.output.base import Cache
from pktrace.output.safe import printable
from pktrace.packets.gaps import skipped_hops_remarks
from pktrace.packets.invocations import outcome
from pktrace.packets.totals import may_lack_packets
from pktrace.words import counted

_LINK_WORDS = {"merged-into": "merged into", "answered-by": "answered by", "continued-by": "arrived as"}
_LINK_WORDS |= {"solicits-for": "asks for the next hop of", "shakes-hands-for": "WireGuard handshake for"}
_CHANGE_WORDS = {"rewrite": "rewritten", "encapsulate": "encapsulated", "decapsulate": "decapsulated"}

_AUTHORS = {
    "conntrack-entry": "its connection's existing entry",
    "rule": "a rule",
    "ipvs": "IPVS",
    "tc": "a tc action",
    "bpf": "a BPF program",
    "ovs": "Open vSwitch",
}

_packet_texts: Cache[object, str] = Cache()


def endpoint(address: str | None, port: int | None) -> str:
    return printable(words.endpoint(address, port))


@lru_cache(maxsize=4096)
def flow_text(flow: Flow | None) -> str:
    if flow is None:
        return "(no headers)"
    proto = words.protocol_name(printable(flow.proto))
    if flow.src is None and flow.dst is None:
        return proto
    return f"{proto} {endpoint(flow.src, flow.sport)} > {endpoint(flow.dst, flow.dport)}"


def owners_text(flow: Flow, owners: Mapping[str, Owner]) -> str:
    """`pod shop/web > service shop/db`, or nothing if neither end has a name."""
    ends = [flow.src or "*", flow.dst or "*"]
    if not any(each in owners for each in ends):
        return ""
    return printable(" > ".join(str(owners.get(each, each)) for each in ends))


def dns_result_text(answer: Dns) -> str:
    """`2 answers`, `no data` or `NXDOMAIN`"""
    if answer.result != "NOERROR":
        return printable(answer.result or "")
    return counted(answer.answers, "answer") if answer.answers else "no data"


def dns_text(dns: Dns) -> str:
    """`A? example.com` for a query, and `A example.com: NXDOMAIN` for its answer."""
    kind = dns.type or "DNS"
    if dns.result is None:
        return printable(f"{kind}? {dns.name}" if dns.name else "DNS query")
    result = dns_result_text(dns)
    return printable(f"{kind} {dns.name}: {result}" if dns.name else f"DNS reply: {result}")


def content_text(headers: Headers | None) -> str:
    """What follows the flow on a packet's first line: ` [PA] 78 bytes`."""
    if headers is None:
        return ""
    text = ""
    if info := headers.info:
        text = f" [{info}]" if headers.flow.proto == "tcp" else f" {info}"
    if headers.payload_length:
        text += f" {counted(headers.payload_length, 'byte')}"
    if headers.dns:
        text += f", {dns_text(headers.dns)}"
    if headers.vlan is not None:
        text += f", vlan {headers.vlan}"
    if headers.inner:
        text += f", {printable(headers.tunnel or 'tunnel')} with {flow_text(headers.inner)}"
    return text


def packet_text(headers: Headers | None) -> str:
    if headers is None:
        return flow_text(None)
    # Only the fields that are shown: the others differ from each packet to the next.
    if headers.dns:
        return flow_text(headers.flow) + content_text(headers)
    key = (headers.flow, headers.info, headers.payload_length, headers.vlan, headers.tunnel, headers.inner)
    return _packet_texts.get(key) or _packet_texts.keep(key, flow_text(headers.flow) + content_text(headers))


def place_text(netns: str | None, dev: str | None = None) -> str:
    return printable(" ".join(name for name in (spoken(netns), dev) if name)) or "-"


def process_text(process: Process) -> str:
    return f"{printable(process.comm)}[{process.pid}]"


def socket_text(socket: Socket) -> str:
    text = f"{printable(socket.proto)} {endpoint(socket.address, socket.port)}"
    return f"{text}, {process_text(socket.process)}" if socket.process else text


def program_text(program: Program) -> str:
    return printable(f"{program.kind} program {program.name} (id {program.id}): {program.result}")


def relation_text(packet: Packet) -> str:
    """`clone of #3`"""
    return f"{printable(packet.relation or 'child')} of #{packet.parent}"


def link_text(link: Link) -> str:
    return f"{_LINK_WORDS.get(link.kind) or printable(link.kind)} #{link.id}"


def context_text(packet: Packet) -> str:
    """Why a packet is shown that the filter did not pick; empty if it did, or a link says why."""
    if packet.matched or packet.parent is not None:
        return ""
    if packet.context == "container":
        return "bound for the container"
    if packet.context == "reply":
        return "a reply that would match once translated back"
    if packet.context == "error":
        return "about a followed packet"
    asks = any(link.kind == "solicits-for" for link in packet.links)
    return "about a followed packet's next hop" if packet.context == "solicitation" and not asks else ""


def call_text(call: Call) -> str:
    """`connect() by socat[157] failed with ENETUNREACH: TCP to 10.0.2.2:80`"""
    caller = f" by {process_text(call.process)}" if call.process else ""
    text = f"{printable(call.call)}(){caller} failed with {printable(call.errno)}"
    if flow := call.flow:
        text += f": {flow_text(Flow(flow.proto))} to {endpoint(flow.dst, flow.dport or None)}"
    return text


def author_text(change: Change) -> str:
    """Who made a rewrite; empty if that is not known."""
    if change.rule:
        return "by " + ": ".join(rule_parts(change.rule))
    return f"by {_AUTHORS.get(change.author) or printable(change.author)}" if change.author else ""


def change_parts(change: Change) -> tuple[str, str, str]:
    """What happened, the value before, and the value after."""
    before, after = (
        f"{value:#x}" if isinstance(value, int) else flow_text(value)
        for value in (change.before, change.after)
    )
    return _CHANGE_WORDS.get(change.kind) or printable(change.kind), before, after


def change_text(change: Change) -> str:
    """On one line, with its author."""
    return ", ".join(filter(None, ("{}: {} → {}".format(*change_parts(change)), author_text(change))))


def rule_parts(rule: Rule) -> tuple[str, str]:
    """Where the rule is, and what it says."""
    parts = [f"{rule.family} {rule.table}" if rule.table else rule.family]
    if rule.jumps or rule.chain:
        parts.append(f"chain {' > '.join(rule.jumps) or rule.chain}")
    if rule.hook and (rule.policy or not rule.chain):
        parts.append(f"hook {rule.hook}")
    if rule.handle is not None:
        parts.append(f"handle {rule.handle}")
    if rule.number is not None:
        parts.append(f"rule {rule.number}")
    if rule.policy:
        says = "no rule was seen to match, and the chain's policy is drop"
    else:
        says = rule.text or "the rule's text could not be read"
    return printable(", ".join(parts)), printable(says)


def kind_text(verdict: Verdict) -> str:
    return printable(verdict.kind).upper()


def outcome_text(verdict: Verdict) -> str:
    """Its kind, for tables in which routine and injected drops are counted apart."""
    remark = " (routine)" if verdict.routine else " (injected)" if verdict.cause == INJECTED else ""
    return printable(verdict.kind) + remark


def verdict_text(verdict: Verdict) -> str:
    """`DROPPED in router by the firewall (NETFILTER_DROP)`"""
    parts = [kind_text(verdict)]
    if verdict.netns:
        parts.append(f"in {spoken(verdict.netns)}")
    if verdict.headline:
        parts.append(verdict.headline)
    elif verdict.socket:
        parts.append(f"{'to' if verdict.kind == 'delivered' else 'at'} {socket_text(verdict.socket)}")
    elif verdict.kind == "sent" and verdict.dev:
        parts.append(f"through {verdict.dev}")
    elif verdict.function:
        parts.append(f"at {verdict.function}")
    remarks = [verdict.reason] if verdict.reason else []
    if verdict.unread and "unread" not in verdict.headline:
        remarks.append("unread")
    if verdict.inferred:
        remarks.append("inferred")
    if verdict.routine:
        remarks.append("routine")
    if remarks:
        parts.append(f"({', '.join(remarks)})")
    return printable(" ".join(parts))


def is_trouble(verdict: Verdict) -> bool:
    """Whether the verdict is one that the reader came for, and so needs its explanation."""
    if verdict.kind in ("dropped", "failed"):
        return not verdict.routine
    return verdict.kind in ("pending", "unknown") or verdict.cause == "never-arrived"


def evidence_lines(verdict: Verdict) -> list[str]:
    """`seen at br_forward: port left, hairpin 0`"""
    return [
        printable(f"seen at {function}: " + ", ".join(f"{fact.name} {fact.value}" for fact in facts))
        for function, facts in groupby(verdict.evidence, lambda fact: fact.function)
    ]


def verdict_details(verdict: Verdict, *, evidence: bool = True) -> list[str]:
    """The lines under a verdict, unwrapped."""
    lines = []
    if verdict.rule:
        lines.append(": ".join(rule_parts(verdict.rule)))
    if verdict.program:
        lines.append(program_text(verdict.program))
    if verdict.explanation:
        lines.append(printable(verdict.explanation))
    lines += evidence_lines(verdict) if evidence else ()
    if verdict.check:
        lines.append(f"check: {printable(verdict.check)}")
    return lines


def invocation_text(invocation: Invocation) -> str:
    """`getaddrinfo of curl[660], which sent #1, took 5.0 s and failed (EAI_AGAIN)`"""
    caller = f" of {process_text(invocation.process)}" if invocation.process else ""
    return f"{printable(invocation.function)}{caller}, which sent #{invocation.id}, {outcome(invocation)}"


def header_text(header: Header) -> str:
    if header.is_capture:
        return printable(f"Reading the capture {header.host}. It shows packets, and no paths or drops.")
    if header.backend == WATCH:
        return printable(
            f"pktrace watch kept this on {header.host} ({header.kernel}). It has one fault, without its path."
        )
    what = f"'{header.filter}'" if header.filter else "all packets"
    how = ", light" * header.light + ", drops only" * header.drops_only
    functions = counted(header.functions_attached, "function")
    return printable(
        f"Tracing {what} on {header.host} ({header.kernel}){how}: {functions} through {header.backend}."
    )


def summary_text(summary: Summary) -> str:
    """`2 packets, 2 dropped. 1,716 functions through tracing-multi.`"""
    if summary.backend == CAPTURE:
        lack = " It is INCOMPLETE." if may_lack_packets(summary) else ""
        return f"{counted(summary.packets, 'packet')} in a capture, which shows no drops.{lack}"
    if summary.backend == WATCH:
        return f"{counted(summary.packets, 'packet')} kept."
    dropped = summary.verdicts.get("dropped", 0) - summary.routine_drops - summary.injected_drops
    counts = [counted(summary.packets, "packet"), f"{dropped:,} dropped"]
    counts += [] if summary.injected is None else [f"{summary.injected:,} injected"]
    counts += [
        f"{summary.verdicts[kind]:,} {kind}" for kind in ("pending", "unknown") if summary.verdicts.get(kind)
    ]
    functions = counted(summary.functions_attached, "function")
    return f"{', '.join(counts)}. {functions} through {printable(summary.backend)}.{_gaps_text(summary)}"


def _gaps_text(summary: Summary) -> str:
    if not may_lack_packets(summary):
        return ""
    events = summary.lost.events - summary.lost.causes.get(SKIPPED_HOPS, 0)
    counts = ((summary.lost.packets, "packet"), (events, "event"))
    missed = " and ".join(counted(number, noun) for number, noun in counts if number)
    return f" The trace is INCOMPLETE{f': pktrace did not record {missed}' if missed else ''}."


def summary_remarks(summary: Summary, *, shows_hops: bool = False) -> list[str]:
    remarks = list(summary.remarks)
    if shows_hops or summary.verdicts.get("unknown"):
        remarks += skipped_hops_remarks(summary)
    if summary.unsampled:
        remarks.append(f"--sample left out {counted(summary.unsampled, 'matching packet')}.")
    remarks += [
        f"{' '.join(HOST if word in summary.host_namespaces else word for word in counter.split(' '))} rose "
        f"by {rise:,} during the trace; frames that a device drops may never become packets."
        for counter, rise in summary.device_drops.items()
    ]
    if summary.injected == 0:
        why = (
            f"chance spared the {counted(summary.at_sockets, 'matching packet')}"
            if summary.at_sockets
            else "no packet that matches reached a socket of this host, as a forwarded one never does"
        )
        remarks.append(f"NO DROP WAS INJECTED: {why}.")
    elif summary.injected:
        reached = counted(summary.at_sockets, "matching packet")
        remarks.append(f"Dropped on purpose: {summary.injected:,} of {reached} that reached a socket.")
    if failed := summary.calls - summary.routine_calls:
        remarks.append(f"{counted(failed, 'call')} failed before there was a packet.")
    routine = ((summary.routine_drops, "routine drop"), (summary.routine_calls, "routine failed call"))
    if counts := [counted(number, noun) for number, noun in routine if number]:
        remarks.append(f"Not counted, being harmless: {' and '.join(counts)}. See --all-drops.")
    return [printable(remark) for remark in remarks]
