"""Listens to all namespaces in a thread of its own, and keeps their latest changes."""

from __future__ import annotations

import contextlib
import errno
import itertools
import os
import select
import socket
import struct
import threading
import time
from collections import deque
from collections.abc import Iterable, Sequence

from pktrace.config.addresses import covers, version_of
from pktrace.config.changes import firewall, routing
from pktrace.config.changes.entries import DEVICES, FIREWALL, ROUTES, Author, Change, Changes, FirewallRule
from pktrace.config.firewall.listings import has_nftables
from pktrace.kernel import namespaces, netlink, nftables
from pktrace.subsystems.ip.fib import Route
from pktrace.subsystems.netfilter.netfilter import FAMILIES
from pktrace.subsystems.netfilter.nftables import is_of_iptables

MAX_NAMESPACES = 1024
MAX_PER_TOPIC = 512  # in one namespace
MAX_CHANGES = 16_384  # in all
MAX_UNCOMMITTED_BYTES = 4 << 20
SHARE, BURST_SECONDS = 0.05, 1.0  # of a CPU, for each socket
SCAN_SECONDS, SCAN_SHARE = 2.0, 0.0001  # of the search for new namespaces, when nothing hints at one
_HINTED_SCAN_SECONDS, _HINTED_SCAN_SHARE = 0.05, 0.05
_PAUSE_SECONDS = 0.5  # at least, after a flood
_START_SECONDS = 0.02
_BATCH = 256
_MAX_CHAINS = 16
_UNHEARD = "Findings will not say what changed, since the kernel's notifications cannot be had: {}."
_FAMILY_NUMBERS = {name: number for number, name in FAMILIES.items()}
_ODD_MESSAGE = (ValueError, LookupError, struct.error)


class _Place:
    """A namespace that is listened to."""

    def __init__(self, inode: int, path: str, number: int) -> None:
        self.inode, self.path, self.number = inode, path, number
        self.routing, self.firewall = routing.RoutingState(), firewall.FirewallState()
        self.unread: set[int] = set()  # the protocols whose state is to be read, before messages can be
        self.lines: dict[str, deque[Change]] = {each: deque() for each in (FIREWALL, ROUTES, DEVICES)}
        self.missed: dict[str, int] = {}
        self.uncommitted: list[netlink.Message] = []


class _Ear:
    """A socket. When it is flooded it leaves its groups for a while, which also spares the kernel."""

    def __init__(self, link: socket.socket, groups: Sequence[int], topics: Sequence[str]) -> None:
        self.link, self.topics, self._groups = link, topics, groups
        self.deaf_until: float | None = None
        self.missed_until = 0
        self._paid_at = 0.0
        netlink.set_groups(link, groups, is_member=True)

    def charge(self, seconds: float) -> None:
        now = time.monotonic()
        self._paid_at = max(self._paid_at, now) + seconds / SHARE
        if self._paid_at - now > BURST_SECONDS / SHARE and self.deaf_until is None:
            self.pause()

    def pause(self) -> None:
        netlink.set_groups(self.link, self._groups, is_member=False)
        netlink.discard_all(self.link)
        self.deaf_until = max(time.monotonic() + _PAUSE_SECONDS, self._paid_at - BURST_SECONDS / SHARE / 2)

    def resume(self) -> None:
        netlink.set_groups(self.link, self._groups, is_member=True)
        self.deaf_until, self.missed_until = None, time.time_ns()


class History:
    """It listens while it is entered. All methods are safe in any thread."""

    def __init__(self) -> None:
        self._notices: list[str] = []
        self._lock, self._has_begun = threading.Lock(), threading.Event()
        self._places: dict[int, _Place] = {}  # by their numbers in the outpost
        self._numbers = itertools.count()
        self._ears: dict[int, _Ear] = {}  # by protocol
        self._count = self._uncommitted_bytes = 0
        self._authors: dict[tuple[int, int], Author | None] = {}  # since the last scan
        self._is_hinted = self._is_closed = False
        self._bell: int | None = None

    def __enter__(self) -> History:
        rung, self._bell = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        threading.Thread(target=self._run, args=(rung,), name="pktrace-changes", daemon=True).start()
        return self

    def wait(self) -> None:
        """Until it listens to the namespaces that were there at the start, but only for a moment."""
        self._has_begun.wait(0 if self._bell is None else _START_SECONDS)

    def take_notices(self) -> list[str]:
        return [self._notices.pop(0) for _ in range(len(self._notices))]

    def look_around(self) -> None:
        """There may be a new namespace."""
        self._is_hinted = True
        if (bell := self._bell) is not None:
            with contextlib.suppress(OSError):
                os.write(bell, b"\0")

    def __exit__(self, *_: object) -> None:
        bell, self._bell, self._is_closed = self._bell, None, True
        if bell is not None:
            os.close(bell)

    def of(self, inode: int, addresses: Sequence[str], listed_since_ns: int) -> Changes:
        """From within that namespace, after its firewall was listed. Of routes, those to the addresses."""
        with self._lock:
            self._read_all()
            if not (place := next((each for each in self._places.values() if each.inode == inode), None)):
                return Changes()
            entries, missed = [*itertools.chain(*place.lines.values())], dict(place.missed)
            for protocol, ear in self._ears.items():
                is_deaf = ear.deaf_until is not None or (ear.missed_until and protocol in place.unread)
                if until := time.time_ns() if is_deaf else ear.missed_until:
                    missed |= {topic: max(until, missed.get(topic, 0)) for topic in ear.topics}
        entries = sorted(
            (each for each in entries if _may_matter(each, addresses)), key=lambda each: each.time
        )
        return Changes(tuple(entries), tuple(missed.items()), tuple(_handles(entries, listed_since_ns)))

    def _run(self, rung: int) -> None:
        try:
            with netlink.Outpost() as outpost:
                try:
                    self._listen(outpost, rung)
                finally:
                    with self._lock:
                        self._places, self._ears = {}, {}
        except OSError as error:
            self._notices.append(_UNHEARD.format(error.strerror or error))
        finally:
            self._has_begun.set()
            os.close(rung)

    def _listen(self, outpost: netlink.Outpost, rung: int) -> None:
        poller, scanned_at, cost = select.poll(), -SCAN_SECONDS, 0.0
        poller.register(rung, select.POLLIN)
        while not self._is_closed:
            now = time.monotonic()
            with self._lock:
                self._read_all()
                for protocol, ear in self._ears.items():
                    if ear.deaf_until is not None and now >= ear.deaf_until:
                        ear.resume()
                        self._forget_state(protocol)
            rest = max(SCAN_SECONDS, cost / SCAN_SHARE)
            rest = max(_HINTED_SCAN_SECONDS, cost / _HINTED_SCAN_SHARE) if self._is_hinted else rest
            if now >= scanned_at + rest:
                self._is_hinted, before = False, time.thread_time()
                self._open_ears(outpost, poller)
                self._join_all(outpost, namespaces.Directory())
                scanned_at, cost = time.monotonic(), time.thread_time() - before
                self._has_begun.set()
                continue
            due = [scanned_at + rest, *(each.deaf_until for each in self._ears.values() if each.deaf_until)]
            poller.poll(max(min(due) - now, 0) * 1000 + 1)
            with contextlib.suppress(BlockingIOError):
                os.read(rung, 4096)

    def _open_ears(self, outpost: netlink.Outpost, poller: select.poll) -> None:
        wanted: dict[int, tuple[Sequence[int], list[str]]] = {
            socket.NETLINK_ROUTE: (routing.GROUPS, [ROUTES, DEVICES])
        }
        if netlink.NETFILTER not in self._ears and has_nftables():  # or joining its group would load it
            wanted[netlink.NETFILTER] = firewall.GROUPS, [FIREWALL]
        for protocol in wanted.keys() - self._ears.keys():
            with self._lock:
                self._ears[protocol] = ear = _Ear(outpost.listener(protocol), *wanted[protocol])
                self._forget_state(protocol)
            poller.register(ear.link, select.POLLIN)

    def _forget_state(self, protocol: int) -> None:
        for place in self._places.values():
            place.unread.add(protocol)
        self._is_hinted |= bool(self._places)

    def _join_all(self, outpost: netlink.Outpost, directory: namespaces.Directory) -> None:
        inodes = dict.fromkeys([namespaces.own_inode(), *directory.named, *directory.inodes()])
        with self._lock:
            self._authors.clear()
            self._read_all()  # an inode is used again soon after its namespace has gone
            for old in list(self._places.values()):
                if socket.NETLINK_ROUTE in old.unread and not outpost.knows(old.number):
                    self._forget(old)  # the word of its end was lost
            known = {each.inode: each for each in self._places.values()}
        for inode in inodes:
            place = known.get(inode)
            if self._is_closed or (not place.unread if place else len(self._places) >= MAX_NAMESPACES):
                continue
            with self._lock, contextlib.suppress(OSError, *_ODD_MESSAGE):
                self._read_all()
                with namespaces.entered(path := directory.path(inode) or "", inode):
                    self._join(outpost, place or _Place(inode, path, next(self._numbers)))

    def _join(self, outpost: netlink.Outpost, place: _Place) -> None:
        if place.number not in self._places:
            outpost.adopt_current(place.number)
            self._places[place.number], place.unread = place, set(self._ears)
        for protocol in list(place.unread):
            (place.routing if protocol == socket.NETLINK_ROUTE else place.firewall).read()
            place.unread.remove(protocol)
            ear = self._ears[protocol]
            place.missed |= dict.fromkeys(ear.topics if ear.missed_until else (), time.time_ns())

    def _forget(self, place: _Place) -> None:
        self._take_uncommitted(place)
        self._count -= sum(map(len, place.lines.values()))
        del self._places[place.number]

    def _read_all(self) -> None:
        for protocol, ear in self._ears.items():
            while ear.deaf_until is None and self._read_batch(protocol, ear):
                pass
            if ear.deaf_until is not None and protocol == netlink.NETFILTER and self._uncommitted_bytes:
                for place in self._places.values():
                    self._take_uncommitted(place)

    def _read_batch(self, protocol: int, ear: _Ear) -> bool:
        """Whether there may be more."""
        before = time.thread_time()
        try:
            for _ in range(_BATCH):
                number, messages = netlink.receive(ear.link)
                now, place = time.time_ns(), self._places.get(number)
                for message in messages:
                    if protocol == socket.NETLINK_ROUTE:
                        self._notice_namespaces(number, message)
                    if place and protocol not in place.unread:
                        self._hear(protocol, place, message, now)
                if self._uncommitted_bytes > MAX_UNCOMMITTED_BYTES:
                    ear.pause()
        except BlockingIOError:
            return False
        except OSError as error:
            if error.errno != errno.ENOBUFS:
                raise
            ear.pause()
        finally:
            ear.charge(time.thread_time() - before)
        return True

    def _notice_namespaces(self, number: int, message: netlink.Message) -> None:
        if number != netlink.OWN:
            self._is_hinted |= message.kind == netlink.NEW_ID  # a device leads to another
        elif message.kind == netlink.DELETE_ID and (gone := self._places.get(netlink.id_in(message))):
            self._forget(gone)

    def _hear(self, protocol: int, place: _Place, message: netlink.Message, now: int) -> None:
        try:
            if protocol == socket.NETLINK_ROUTE:
                if change := place.routing.change(message):
                    self._keep(place, [change], now, self._author(place, message.port))
            elif firewall.ends_transaction(message):
                changes = place.firewall.changes(self._take_uncommitted(place), place.lines[FIREWALL])
                self._keep(place, changes, now, firewall.author_of(message))
            else:
                place.uncommitted.append(message)
                self._uncommitted_bytes += len(message.body)
        except _ODD_MESSAGE:
            place.missed |= dict.fromkeys(self._ears[protocol].topics, now)

    def _take_uncommitted(self, place: _Place) -> list[netlink.Message]:
        messages, place.uncommitted = place.uncommitted, []
        self._uncommitted_bytes -= sum(len(each.body) for each in messages)
        return messages

    def _author(self, place: _Place, port: int) -> Author | None:
        if port and (place.inode, port) not in self._authors:
            owner = netlink.owner_of(port, place.inode, place.path)
            self._authors[place.inode, port] = (
                Author(*owner) if owner else Author(port) if port < 1 << 22 else None
            )
        return self._authors.get((place.inode, port))

    def _keep(self, place: _Place, changes: Iterable[Change], now: int, author: Author | None) -> None:
        for change in changes:
            place.lines[change.topic].append(change._replace(time=now, author=author))
            self._count += 1
            if len(place.lines[change.topic]) > MAX_PER_TOPIC:
                self._drop_oldest(place, change.topic)
        while self._count > MAX_CHANGES:
            lines = ((each, topic) for each in self._places.values() for topic in each.lines)
            longest, topic = max(lines, key=lambda each: len(each[0].lines[each[1]]))
            for _ in range(len(longest.lines[topic]) // 2 + 1):
                self._drop_oldest(longest, topic)

    def _drop_oldest(self, place: _Place, topic: str) -> None:
        place.missed[topic] = max(place.lines[topic].popleft().time, place.missed.get(topic, 0))
        self._count -= 1


def _may_matter(change: Change, addresses: Sequence[str]) -> bool:
    route = change.subject
    return not isinstance(route, Route) or any(
        version_of(each) == change.version and (not route.length or covers(route.dst, each))
        for each in addresses
    )


def _handles(entries: Sequence[Change], since_ns: int) -> Iterable[tuple[str, str, str, tuple[int, ...]]]:
    """Of the chains that may be iptables', unless they have changed while they were listed."""
    times = {each.subject[:3]: each.time for each in entries if isinstance(each.subject, FirewallRule)}
    chains = [key for key, at in times.items() if at < since_ns and is_of_iptables(key[0], key[1], "INPUT")]
    for family, table, chain in sorted(chains, key=times.__getitem__)[-_MAX_CHAINS:]:
        with contextlib.suppress(OSError):
            yield family, table, chain, tuple(nftables.handles(_FAMILY_NUMBERS[family], table, chain))
