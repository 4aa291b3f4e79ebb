"""Gives each log its verdict. Packets that ended alike share one, which is what keeps the reader fast."""

from __future__ import annotations

from collections.abc import Sequence

from pktrace import abi
from pktrace.model import Change, Headers, Process, Rule, Socket, Verdict
from pktrace.packets.details import drops_place
from pktrace.packets.logs import Log
from pktrace.packets.story import SharedVerdict, Story
from pktrace.packets.surroundings import Recorded
from pktrace.packets.tables import Recent, Tables
from pktrace.packets.verdicts import Ending, judge
from pktrace.stream.records import read_rule, rule_key
from pktrace.subsystems.core import skb
from pktrace.subsystems.core.tracing import RETURN_HOOKS
from pktrace.subsystems.framework.case import Case, Drop
from pktrace.subsystems.framework.rules import ATTRIBUTORS
from pktrace.subsystems.netfilter import netfilter
from pktrace.wire import PINGS

_LISTENING = ("listen", None)


class Judge:
    def __init__(self, tables: Tables, surroundings: Recorded) -> None:
        self._tables, self._surroundings = tables, surroundings
        self._rules: Recent[int, bytes] = Recent(1 << 14)  # events, by their id
        self._verdicts: Recent[Verdict, Verdict] = Recent(1024)
        self._at_sockets: Recent[object, Verdict] = Recent(1024)  # readers know a verdict by its identity
        # Each with the version of the surroundings that it needs.
        self._particular: Recent[object, tuple[Verdict, int | None]] = Recent(1024)
        self._listeners: Recent[tuple[str | None, str, int | None], Socket] = Recent(4096)

    def learn_rule(self, event: bytes) -> None:
        self._rules.keep(abi.RULE_EVENT.read(event).id, event)

    def case(self, log: Log, story: Story, last: Headers | None, changes: Sequence[Change] = ()) -> Case:
        acted = ((hop, self._rule(number)) for hop, number in story.rules)
        return Case(
            story,
            self._surroundings,
            headers=last,
            changes=changes,
            drop=self._drop(log, story),
            rule=self._rule(log.id) if story.drop else None,
            policy=self._policy(log.id) if story.drop else abi.POLICY_NONE,
            attached=self._tables.names,
            acted=[(hop, rule) for hop, rule in acted if rule],
            alive=log.ending == abi.END_NOT_YET,
            complete=log.is_complete and not story.may_lack_hops,
            is_copy=bool(log.parent or log.flags & abi.PACKET_INHERITED),
            is_solicitation=log.flags & abi.PACKET_HANDSHAKE == abi.PACKET_SOLICITATION,
            error=-story.result if log.ending == abi.END_CALL and -4096 < story.result < 0 else 0,
        )

    def verdict(
        self, log: Log, story: Story, last: Headers | None, changes: Sequence[Change], in_tap: bool
    ) -> Verdict:
        """`in_tap`: it is the clone that a capture gets."""
        arrival = story.arrival
        socket = self.owned(arrival.socket, story.reader, story.places[-1].netns) if arrival else None
        common, conclusions = _common(log, story, last, in_tap), story.conclusions
        drop = story.drop and (self._rule(log.id), self._policy(log.id), self._drop(log, story))
        alike = (common, drop, self._tables.version) if drop else common
        if shared := conclusions.verdicts.get(alike):
            return self.at(shared, socket) if shared.names_socket else shared.verdict
        headers = last and (
            last.flow,
            last.tcp_flags,
            last.message,
            last.fragment_at,
            last.length,
            last.vlan,
            last.ttl,
            last.frame[:12],
            _message(last),
        )
        key = (conclusions, log.notes, common, socket, headers, changes, drop)
        known = self._particular.get(key)
        if known and known[1] in (None, self._surroundings.version):
            return known[0]
        case = self.case(log, story, last, changes)
        case.stage = case.stage or ("tap" if in_tap else None)
        ruled_out, now = conclusions.ruled_out, (alike, self._tables.version)
        case.ruled_out = ruled_out.get(now) or ruled_out.keep(now, case.ruled_out)
        verdict = judge(case, Ending(log.ending, _has_payload(last), socket, story.merge), self._tables)
        if verdict.cause == "bad-checksum" and verdict.socket is None:  # it may come before the lookup
            verdict = verdict._replace(
                socket=self._listeners.get((case.netns, case.flow.proto, case.flow.dport))
            )
        verdict = self._verdicts.get(verdict) or self._verdicts.keep(verdict, verdict)
        if case.used_headers or case.used_surroundings:
            self._particular.keep(
                key, (verdict, self._surroundings.version if case.used_surroundings else None)
            )
        else:
            shared = SharedVerdict(verdict, bool(socket) and verdict.socket == socket)
            conclusions.verdicts.keep(alike, shared)
            self._at_sockets.keep((shared, socket), verdict)
        return verdict

    def at(self, shared: SharedVerdict, socket: Socket | None) -> Verdict:
        key = shared, socket
        return self._at_sockets.get(key) or self._at_sockets.keep(key, shared.at(socket))

    def shared(self, log: Log, story: Story, last: Headers | None) -> SharedVerdict | None:
        """The verdict that the log got, if it is no drop and rests on nothing but the story."""
        return story.conclusions.verdicts.get(_common(log, story, last, False))

    def is_settled(self, log: Log, story: Story, last: Headers | None) -> bool:
        """Whether the verdict that the log got rests on nothing that can change, nor on its headers."""
        knows_socket = bool(not story.arrival or story.reader or story.arrival.socket.process)
        return knows_socket and self.shared(log, story, last) is not None

    def attributed(self, log: Log, story: Story, change: Change, since: int) -> Change:
        """A rewrite with its author. The headers were last seen unchanged at hop `since`."""
        case = self.case(log, story, None)
        return next(filter(None, (attribute(case, change, since) for attribute in ATTRIBUTORS)), change)

    def _policy(self, number: int) -> int:
        return abi.RULE_EVENT.read(self._rules[number]).policy if number in self._rules else abi.POLICY_NONE

    def _rule(self, number: int) -> Rule | None:
        if number not in self._rules:
            return None
        found, table, chains = read_rule(self._rules[number])
        family = netfilter.FAMILIES.get(found.family, str(found.family))
        return Rule(
            family=family,
            table=table,
            chain=chains[-1],
            handle=found.handle or None,
            text=self._tables.rules.get(rule_key(found, table)),
            why_no_text=self._tables.unread_rules.get(rule_key(found, table)),
            policy=bool(found.policy),
            jumps=tuple(chains),
            hook=netfilter.hook_name(family, found.hook),
        )

    def _drop(self, log: Log, story: Story) -> Drop | None:
        """A return probe can hide the place. Without a stack, the last function on the path stands in."""
        if not story.drop or story.drop.function not in RETURN_HOOKS:
            return story.drop
        details = log.extras.details.values() if log.extras else ()
        stack = next((each[abi.DETAIL_DROP_STACK] for each in details if abi.DETAIL_DROP_STACK in each), b"")
        callers = (name for name in reversed(story.functions) if name not in skb.REPORTING_FREES)
        return story.drop._replace(function=drops_place(stack, self._tables) or next(callers, None))

    def owned(self, socket: Socket, reader: Process | None, netns: str | None) -> Socket:
        """With its process, as far as that is known."""
        process = reader or socket.process or self._tables.owners.get(socket.inode or 0)
        if process and process is socket.process and socket.state not in _LISTENING:
            return socket
        key = (netns, socket.proto, socket.port)
        # A connection that is not accepted yet, or is already closed, still belongs to its listener.
        if process is None and (listener := self._listeners.get(key)):
            process = listener.process
        socket = tuple.__new__(Socket, (*socket[:-1], process))
        if process and socket.state in _LISTENING and self._listeners.get(key) != socket:
            self._listeners.keep(key, socket)
        return socket


def _has_payload(last: Headers | None) -> bool:
    return not last or last.tcp_seq is None or last.payload_length > 0


def _common(log: Log, story: Story, last: Headers | None, in_tap: bool) -> object:
    """What most verdicts depend on, beside what the copies of a story share.

    No rule goes by a story's particulars alone: it compares them with the headers, or asks the host.
    """
    return log.ending, log.flags, not log.parent, not story.sender, _has_payload(last), in_tap


def _message(headers: Headers) -> bytes:
    """Where the flow does not say it all: ARP, the target of neighbour discovery, a quoted packet."""
    is_plain = headers.flow.sport is not None or headers.message in PINGS
    return b"" if is_plain else headers.frame
