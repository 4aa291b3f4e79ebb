"""Faults that need no drop: stalls, resets, errors, silence, and a reply that takes another way."""

from __future__ import annotations

from collections.abc import Iterator

from pktrace.analysis.conversations.hosts import PATIENCE_NS, Hosts
from pktrace.analysis.conversations.segments import FULL_SIZE, Segments
from pktrace.analysis.conversations.sent import Sent
from pktrace.analysis.conversations.talk import Side
from pktrace.analysis.conversations.troubles import Rank, Trouble
from pktrace.analysis.headers import ahead
from pktrace.model import Dns, Flow, spoken
from pktrace.subsystems.groups import may_reach_many
from pktrace.words import counted, endpoint, span

WITHOUT_A_DROP = (
    *("zero-window", "full-size-stall", "stalled", "reset", "refused", "icmp-error", "dns-error"),
    *("unanswered", "asymmetric-route", "delay"),
)
_NTP = 123
_IN_TRANSIT = "a request was forwarded, and no reply came back this way. Trace where it was sent from"
_NOT_ERRORS = ("fragmentation-needed", "packet-too-big")  # the sender adapts to these
_DNS_RESULTS = {
    "REFUSED": "The server will not answer this client, or has no other server to ask for this name.",
    "SERVFAIL": "The server could not get an answer from the servers that it asks, or could not validate it.",
    "NXDOMAIN": "The server says that there is no such name, and no search domain was seen to help.",
}


class Symptoms:
    """Of one conversation that has ended, or is looked at for the last time."""

    def __init__(self, client: Side, flow: Flow, hosts: Hosts, *, judges_silence: bool) -> None:
        self._client, self._server, self._flow = client, client.other, flow
        self._hosts, self._judges_silence = hosts, judges_silence
        self.name = endpoint(flow.dst, flow.dport)

    def _trouble(self, cause: str, sent: Sent, before: str, after: str, netns: str | None) -> Trouble:
        return Trouble(
            cause=cause,
            rank=Rank.SYMPTOM,
            host=sent.host,
            netns=netns,
            time_ns=sent.time_ns,
            last_ns=sent.time_ns,
            before=before,
            after=after,
            key=(sent.host, netns, cause, before, after),
            subjects={self.name: None},
            examples=[sent.id],
        )

    def _check(self, trouble: Trouble, template: str, **words: object) -> None:
        trouble.check = self._hosts[trouble.host].command(template, trouble.netns, **words)

    def _address(self, side: Side) -> str:
        return str(self._flow.src if side is self._client else self._flow.dst)

    def _who(self, side: Side) -> str:
        """The process at that end, if it is on a traced host."""
        receiver = side.other.receiver
        process = side.sender or (receiver and receiver.socket and receiver.socket.process)
        if netns := self._home(side):
            return f"{process.comm if process else 'the process'} in {spoken(netns)}"
        return f"the process at {self._address(side)}"

    @staticmethod
    def _home(side: Side) -> str | None:
        if side.first and side.first.is_local and side.first.first_leg:
            return side.first.first_leg.netns
        return side.other.receiver.netns if side.other.receiver else None

    def _age(self, sent: Sent) -> int:
        return self._hosts[sent.host].now_ns - sent.time_ns

    def _is_silence(self, side: Side, request: Sent, patience_ns: int = PATIENCE_NS) -> bool:
        """Whether a reply is overdue, and this trace would have shown it."""
        if not self._judges_silence or self._age(request) < patience_ns:
            return False
        return self._hosts.would_show_replies(side, request.time_ns)

    def zero_windows(self) -> Iterator[tuple[Trouble, bool]]:
        """Each with whether it is still closed."""
        for side in self._client.talk.sides:
            if not (tcp := side.tcp) or not (closed := self._longest_closed(side, tcp)):
                continue
            since, until_ns = closed
            who, is_closed = self._who(side), since is tcp.closed_since
            how = "stalled" if is_closed else "stalled for a time"
            unread = side.other.tcp.longest_unread if side.other.tcp else (0, 0)
            has_unread = min(unread[1], until_ns) - max(unread[0], since.time_ns) >= PATIENCE_NS // 2
            after = f"{how}: the receiver's window was 0" + f", because {who} did not read" * has_unread
            trouble = self._trouble("zero-window", since, "The connection to", after, self._home(side))
            trouble.waited_ns = until_ns - since.time_ns
            trouble.explanation = (
                f"The receive buffer was full for {span(trouble.waited_ns)}. The network is not at fault: "
                "find out what that process does instead of reading."
                if has_unread
                else f"It was 0 for {span(trouble.waited_ns)}. No unread data was seen, so either {who} "
                "did not read, or its host was short of memory for TCP."
            )
            self._check(trouble, "ss -tnpm" if has_unread else "ss -tnpm; cat /proc/net/sockstat")
            yield trouble, is_closed

    def _longest_closed(self, side: Side, tcp: Segments) -> tuple[Sent, int] | None:
        spans = []
        if since := tcp.closed_since:
            ends = [each.tcp.reset.time_ns for each in side.talk.sides if each.tcp and each.tcp.reset]
            is_seen = self._is_silence(side.other, since)
            until_ns = min(ends, default=self._hosts[since.host].now_ns) if is_seen else tcp.closed_until
            spans.append((since, until_ns))
        # Without every ACK, the window may have opened in between.
        if (past := tcp.longest_closed) and past[1] - past[0].time_ns >= PATIENCE_NS:
            spans += [past] if self._is_silence(side.other, past[0]) else []
        hosts = self._hosts
        return next(
            (each for each in spans if hosts[each[0].host].own_time(each[0].time_ns, each[1]) >= PATIENCE_NS),
            None,
        )

    def stall(self) -> Trouble | None:
        for side in (self._client, self._server):
            mine, theirs = side.tcp, side.other.tcp
            if not mine or not theirs or theirs.closed_since:
                continue
            if stuck := self._never_acknowledged(side, mine, theirs):
                return self._stalled(side, stuck, stuck.headers.tcp_seq, stuck.headers.payload_length)
            after = mine.gaps.get(theirs.acknowledged or 0)
            if after and self._is_silence(side.other, after) and self._is_silence(side, after):
                return self._stalled(
                    side, after, None, ahead(after.headers.tcp_seq or 0, theirs.acknowledged or 0)
                )
        return None

    def _never_acknowledged(self, side: Side, mine: Segments, theirs: Segments) -> Sent | None:
        for seq, repeats in mine.resent.items():
            first = repeats[0]
            if "S" in first.headers.info or len(repeats) < 2 or self._age(first) < PATIENCE_NS // 2:
                continue
            if theirs.acknowledged is None and not (first.is_local or first.verdict.socket or first.is_lost):
                continue  # the ACKs may take another way
            is_owed = theirs.acknowledged is None or ahead(seq, theirs.acknowledged) >= 0
            if is_owed and self._is_silence(side, first, PATIENCE_NS // 2):
                return first
        return None

    def _stalled(self, side: Side, sent: Sent, seq: int | None, size: int) -> Trouble:
        """`seq` is that of a segment that was never acknowledged, or None for one that never came."""
        assert side.tcp and side.other.tcp
        full, acknowledged = side.tcp.first_full, side.other.tcp.acknowledged
        none_got_through = acknowledged is not None and (full is None or ahead(full, acknowledged) >= 0)
        source, target = self._address(side), self._address(side.other)
        if size >= FULL_SIZE and none_got_through:
            after = "stalled at its first full-size segment"
            trouble = self._trouble("full-size-stall", sent, "The connection to", after, sent.verdict.netns)
            fate = (
                f"of {size:,} bytes from {source} were never acknowledged"
                if seq is not None
                else f"from {source} never came"
            )
            trouble.explanation = (
                f"Smaller packets got through, but segments {fate}. That happens when a link on the way has "
                "a smaller MTU, and the ICMP errors that say so are lost. Lower the MTU, or clamp the MSS."
            )
        else:
            trouble = self._trouble("stalled", sent, "The connection to", "stalled", sent.verdict.netns)
            trouble.explanation = (
                f"{source} sent data again and again, and {target} never acknowledged it. {_last_seen(sent)}"
                if seq is not None
                else f"{counted(size, 'byte')} from {source} never came, though later ones did."
            )
        trouble.key = (trouble.key, seq is None)
        self._check(trouble, "ss -tin; ip route get {target}", target=target)
        return trouble

    def reset(self) -> Trouble | None:
        """None also for a reset that only cut the closing short."""
        resets = [(side.tcp.reset, side) for side in self._client.talk.sides if side.tcp and side.tcp.reset]
        if not resets:
            return None
        sent, side = min(resets, key=lambda each: each[0].time_ns)
        mine, theirs = side.tcp, side.other.tcp
        assert mine and theirs
        if sent.is_lost and sent.verdict.cause != "firewall-rule" and not sent.is_local:
            return None  # the connection did not take it
        had_connected = mine.syn or mine.is_past_handshake or theirs.fin_ns
        is_refusal = side is self._server and theirs.syn and not had_connected
        # A client may close its half once it has sent its request.
        is_owed = side is self._server and theirs.data_ns and not mine.data_ns and not mine.fin_ns
        if not is_refusal and not mine.unread and not theirs.unread:
            if any(0 < each.fin_ns <= sent.time_ns for each in (mine, theirs)) and not is_owed:
                return None
            if side is self._client and mine.syn and not (mine.data_ns or theirs.data_ns or mine.probes):
                return None  # as health checks and port scans end
        elif theirs.unread and side is self._client and theirs.fin_ns:
            return None  # what a server says in closing, such as TLS's last alert, is seldom read
        netns = sent.first_leg.netns if sent.first_leg else None
        subcause, who, explanation = self._author(sent, side)
        cause, verb = ("refused", "was refused") if is_refusal else ("reset", "was reset")
        trouble = self._trouble(cause, sent, "The connection to", f"{verb} by {who}", netns)
        trouble.subcause, trouble.explanation, trouble.key = subcause, explanation, (trouble.key, subcause)
        if is_refusal and subcause == "remote":
            trouble.explanation = (
                "It answered the SYN with a reset: nothing listens there, or a firewall rejects it."
            )
        trouble.is_an_answer = sent.is_answer
        return trouble

    def _author(self, sent: Sent, side: Side) -> tuple[str, str, str]:
        assert side.tcp and side.other.tcp
        where = f"in {spoken(sent.first_leg.netns)}" if sent.first_leg else ""
        if not sent.is_local:
            usual = side.first.headers.ttl if side.first and side.first is not sent else None
            if usual is not None and usual != sent.headers.ttl:
                why = (
                    f"The reset has TTL {sent.headers.ttl}, and the other packets from that address {usual}."
                )
                return "middlebox", "something on the way, it seems", f"{why} Look for a firewall or a proxy."
            why = "The reset came from beyond what was traced. Trace there to learn who sent it, and why."
            return "remote", self._address(side), why
        if sent.is_answer:
            return (
                "no-connection",
                f"the kernel {where}",
                "It got a segment that fits none of its connections.",
            )
        probes = side.tcp.probes
        if probes and probes[-1] > side.other.last_ns:
            return "keepalive", f"the kernel {where}", "The other end did not answer its keepalives."
        if not sent.sender:
            why = "No process had the socket open. A firewall sent it, or the kernel gave the socket up."
            return "kernel", f"the kernel {where}", why
        who = f"{sent.sender.comm} {where}"
        if side.other.tcp.unread:
            return "unread", who, "It closed its socket, or exited, without reading what it had received."
        if self._hosts.blindness or not side.other.packets or side.other.tcp.may_lack_hops:
            return "application", who, "It closed its socket with data unread, or aborted the connection."
        return "application", who, "It aborted the connection on purpose, as with SO_LINGER and a time of 0."

    def icmp_error(self) -> Trouble | None:
        """One from outside. Where a traced kernel sent it, the drop says more."""
        for side in (self._client, self._server):
            error = side.error
            if error and not error.is_answer and not error.headers.info.startswith(_NOT_ERRORS):
                name, sender = error.headers.info.partition(",")[0], error.headers.flow.src
                before = "Traffic to" if side is self._client else "The reply from"
                after = f"was answered with ICMP {name} by {sender}"
                trouble = self._trouble("icmp-error", error, before, after, error.verdict.netns)
                trouble.subcause = name
                trouble.explanation = f"{sender} could not or would not deliver it. Look there."
                return trouble
        return None

    def dns_error(self, dns: Dns) -> Trouble | None:
        answer = self._server.last
        if not answer or dns.result in (None, "NOERROR") or (dns.result, dns.type) == ("NXDOMAIN", "PTR"):
            return None
        before, after = (
            "The query for" if dns.name else "A query",
            f"was answered with {dns.result} by {self._flow.dst}",
        )
        trouble = self._trouble("dns-error", answer, before, after, answer.verdict.netns)
        trouble.subjects = {f"{dns.name} ({dns.type})" if dns.type else dns.name: None} if dns.name else {}
        trouble.subcause = str(dns.result).lower()
        trouble.explanation = (
            f"The network delivered both query and answer. {_DNS_RESULTS.get(str(dns.result), '')}".strip()
        )
        if dns.name and dns.type and dns.name[0] != "-" and answer.verdict.socket:
            trouble.check = self._hosts[answer.host].command(
                "dig @{server} -q {name} -t {type}",
                answer.verdict.netns,
                server=self._flow.dst,
                name=dns.name,
                type=dns.type,
            )
        return trouble

    def silence(self) -> Trouble | None:
        """Only where the protocol promises a reply."""
        client, server, talk = self._client, self._server, self._client.talk
        request, count, noun = client.first, client.packets, "Requests to"
        if not request or client.error or may_reach_many(self._flow.dst):
            return None
        patience_ns = PATIENCE_NS
        if talk.kind == "ping":
            patience_ns, noun = max(PATIENCE_NS, 2 * talk.round_trip_ns), "Pings to"
            owed = [each for each in talk.pings.values() if each and self._age(each) >= patience_ns]
            if not owed:
                return None
            request, count = min(owed, key=lambda each: each.time_ns), len(owed)
        elif server.packets:
            return None
        elif client.tcp:
            if not client.tcp.syn or client.tcp.is_past_handshake or client.tcp.reset:
                return None
            noun = "SYNs to"
        elif talk.kind == "dns":
            noun = "DNS queries to"
        elif self._flow.dport != _NTP:
            return None
        # A reply need not pass the router that its request passed. Only a repeated SYN shows that none came.
        is_in_transit = not request.is_local and request.verdict.kind == "sent"
        if is_in_transit and not (client.tcp and client.tcp.syns > 1) and not server.packets:
            if self._age(request) >= patience_ns:
                self._hosts.doubt = self._hosts.doubt or _IN_TRANSIT
            return None
        if not self._is_silence(client, request, patience_ns):
            return None
        trouble = self._trouble("unanswered", request, noun, "got no answer", request.verdict.netns)
        trouble.key = (trouble.key, request.verdict.kind, request.verdict.dev)
        trouble.packets, trouble.explanation = count, _last_seen(request)
        if server.packets:
            trouble.before = f"Some {noun.lower()}"
        if request.verdict.kind == "sent":
            if not self._hosts.would_show_errors(client):
                trouble.explanation += " An ICMP error about them would not have matched the filter."
            self._check(trouble, "ip route get {target}", target=self._flow.dst)
        if self._hosts.names_a_device and not (client.tcp and client.tcp.syns > 1):
            trouble.explanation += " A reply through another device would not have matched the filter."
        return trouble

    def asymmetry(self) -> Trouble | None:
        client, server = self._client, self._server
        if not (first := client.first) or not (there := client.routing):
            return None
        if not (back := server.routing):
            return self._replies_elsewhere(first)
        for mine, theirs, told in (
            (there.taken_in, back.routed_out, "the requests came in on {}, and the replies left through {}"),
            (there.routed_out, back.taken_in, "the requests left through {}, and the replies came in on {}"),
        ):
            for place in mine.keys() & theirs.keys():
                if mine[place] - theirs[place] and theirs[place] - mine[place]:
                    how = told.format(min(mine[place] - theirs[place]), min(theirs[place] - mine[place]))
                    return self._another_way(first, place[1], f"In {spoken(place[1])} {how}.")
        for place in there.taken_in.keys() & there.routed_out.keys() - back.passed:
            if (
                back.routed_out
                and back.taken_in
                and len(self._hosts) == 1
                and server.first
                and server.first.is_local
            ):
                return self._another_way(
                    first, place[1], f"{spoken(place[1])} forwarded the requests, and not the replies."
                )
        return None

    def _replies_elsewhere(self, first: Sent) -> Trouble | None:
        tcp = self._client.tcp
        if not tcp or not tcp.syn or not tcp.is_past_handshake or self._server.packets or first.is_local:
            return None
        if first.verdict.kind != "sent" or not self._is_silence(self._client, first, 0):
            return None
        netns = first.verdict.netns
        return self._another_way(
            first, netns, f"The client got its replies, and none passed {spoken(netns)}."
        )

    def _another_way(self, first: Sent, netns: str | None, how: str) -> Trouble:
        trouble = self._trouble("asymmetric-route", first, "The replies from", "took another way back", netns)
        trouble.rank = Rank.SLOW
        trouble.explanation = f"{how} That breaks NAT, stateful firewalls and strict rp_filter on the way."
        self._check(
            trouble,
            "ip route get {client}; ip route get {server}",
            client=self._flow.src,
            server=self._flow.dst,
        )
        return trouble


def _last_seen(sent: Sent) -> str:
    verdict, netns = sent.verdict, spoken(sent.verdict.netns)
    if verdict.kind == "sent":
        return f"They left {netns} through {verdict.dev}, so the fault lies beyond that."
    if verdict.socket:
        who = verdict.socket.process.comm if verdict.socket.process else "a socket"
        return f"The packets reached {who} in {netns}{', which did not read them' if verdict.unread else ''}."
    return f"The packets were last seen in {netns}, {verdict.kind} {verdict.headline}".strip() + "."
