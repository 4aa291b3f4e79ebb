"""A trace's conversations as text."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby

from pktrace.model import CAPTURED, HOST, Conclusion, Conversation, Stop, Way, spoken
from pktrace.output import phrases
from pktrace.output.safe import printable
from pktrace.output.text.layout import GREEN, RED, YELLOW, fill, paint, wrap
from pktrace.output.transfers import figures, shares
from pktrace.words import counted, span

MAX_LISTED = 10
_LONG_NS = 100_000_000  # nobody asks where less time went
_IDLE_NS = 1_000_000_000
_MAX_SHARES, _LEAST_SHARE = 3, 0.05
_ARROWS = {"there": "→", "back": "←"}


def title_text(conversation: Conversation) -> str:
    """`TCP 10.0.1.2:54062 > 10.0.2.2:80, curl[660]`"""
    flow, dns = conversation.flow, conversation.dns
    text = phrases.flow_text(flow._replace(proto="dns") if dns else flow)
    text += printable(f" {dns.type or ''}? {dns.name}") if dns and dns.name else ""
    text += f", {phrases.process_text(conversation.client)}" if conversation.client else ""
    return text + (f" in {printable(conversation.within.function)}" if conversation.within else "")


def names_text(conversation: Conversation) -> str:
    """`pod shop/web > service shop/db; 10.244.0.7 is pod shop/db-0`"""
    flow, names = conversation.flow, conversation.names
    others = [f"{address} is {owner}" for address, owner in names.items() if address not in flow]
    return "; ".join(filter(None, (phrases.owners_text(flow, names), *map(printable, others))))


def outcome_text(conversation: Conversation) -> str:
    dns, outcome, took = conversation.dns, conversation.outcome, span(conversation.duration_ns)
    if dns and dns.result and outcome == "completed":
        return f"{phrases.dns_result_text(dns)} in {took}"
    if outcome == "completed":
        return f"completed in {took}"
    word = outcome if outcome == "open" else outcome.replace("-", " ").upper()
    return f"{word} after {took}" if conversation.packets > 1 else word


def place_texts(places: Sequence[Stop], name_hosts: bool = False) -> list[str]:
    """One for each stay in a namespace: `router left [DNAT to 10.0.2.2:80], right`."""
    texts = []
    for (host, netns), stops in groupby(places, key=lambda stop: stop[:2]):
        notes: dict[str | None, str] = {}  # a bridge hands a frame to and fro between itself and a port
        for stop in stops:
            notes[stop.dev] = notes.get(stop.dev, "") + (f" [{stop.note}]" if stop.note else "")
        devices = (f"{dev or ''}{note}".strip() for dev, note in notes.items())
        name = spoken(netns)
        name = (host if name == HOST else f"{host}/{name}") if name_hosts else name
        texts.append(printable(f"{name} {', '.join(filter(None, devices))}".strip()))
    return texts


def _label(way: Way) -> str:
    if not way.what:
        return counted(way.packets, "packet")
    return printable(way.what) + (f" ×{way.packets:,}" if way.packets > 1 else "")


def _transfer_lines(conversation: Conversation, width: int) -> list[str]:
    if not (parts := figures(conversation)):
        return []
    lines = [f"  {row}" for row in fill(parts, ", ", width - 2)]
    largest = [str(each) for each in shares(conversation)[:_MAX_SHARES] if each.fraction >= _LEAST_SHARE]
    if largest and sum(conversation.time_spent_ns.values()) >= _LONG_NS:
        lead = "  time: "
        lines.append(lead + fill(largest, ", ", width - len(lead))[0].rstrip(","))
    if (closing := conversation.closing) and (conversation.troubled or closing.idle_ns >= _IDLE_NS):
        how = "as it exited" if closing.exited else "first"
        lines.append(f"  the {closing.by} closed {how}, {span(closing.idle_ns)} after the last data")
    return lines


def conversation_text(
    conversation: Conversation, *, width: int = 80, color: bool = False, name_hosts: bool = False
) -> str:
    is_failed = conversation.troubled and conversation.outcome not in ("completed", "open")
    its_color = RED if is_failed else YELLOW if conversation.troubled else GREEN
    title, outcome = title_text(conversation), outcome_text(conversation)
    gap = " " if len(title) + len(outcome) + 2 <= width else "\n    "
    lines = [f"{title}:{gap}{paint(outcome, its_color if color else None)}"]
    if names := names_text(conversation):
        lines += wrap(names, width, "  ", "    ")
    label_width = max((len(_label(way)) for way in conversation.ways), default=0)
    for way in conversation.ways:
        lead = f"  {_ARROWS[way.direction]} {_label(way):{label_width}}  "
        if not way.places and way.fate in (CAPTURED, "never-arrived"):
            lines.append(
                lead.rstrip()
                if way.fate == CAPTURED
                else lead + paint("NEVER ARRIVED", RED if color else None)
            )
            continue
        places = place_texts(way.places, name_hosts) or ["-"]
        fate = "" if way.fate in ("delivered", "sent") else way.fate.replace("-", " ").upper()
        places[-1] += f"  {fate}" if fate else " > out" if way.fate == "sent" else ""
        rows = fill(places, " > ", width - len(lead))
        rows[-1] = rows[-1].removesuffix(fate) + paint(fate, RED if color and fate else None)
        lines += [lead + rows[0], *(" " * len(lead) + row for row in rows[1:])]
    return "\n".join(lines + _transfer_lines(conversation, width)) + "\n"


def conversations_text(
    conclusion: Conclusion, *, width: int = 80, color: bool = False, name_hosts: bool = False
) -> str:
    listed = conclusion.conversations[:MAX_LISTED]
    text = "".join(
        conversation_text(each, width=width, color=color, name_hosts=name_hosts) for each in listed
    )
    if more := conclusion.conversation_count - len(listed):
        text += (
            f"And {more:,} more {'conversation' if more == 1 else 'conversations'}. --json has them all.\n"
        )
    return text
