"""The kinds of drop that `pktrace watch` knows: reads the kernel's tallies, examines new ones, and counts."""

from __future__ import annotations

import time
from collections.abc import Collection, Iterator

from pktrace import abi
from pktrace.collect.queries.budget import Budget
from pktrace.findings.declarations import Remark
from pktrace.findings.evidence import SECOND
from pktrace.findings.incident import Incident
from pktrace.kernel import namespaces
from pktrace.kernel.addresses import addresses_in
from pktrace.model import Packet, spoken
from pktrace.subsystems.core._pathless import (
    Nature,
    is_explained,
    is_for_another_host,
    may_count_on_a_device,
    nature_of,
)
from pktrace.subsystems.link import neighbour
from pktrace.watch.counter import DropCounter
from pktrace.watch.kinds import Kind
from pktrace.watch.ledger import Ledger
from pktrace.watch.samples import Samples
from pktrace.watch.services import Services
from pktrace.watch.teller import Teller
from pktrace.watch.totals import Totals

FORGET_SECONDS = 600.0  # a kind that has been idle for so long is new again
FOLD_SECONDS = 60.0  # the time within which many new ports or addresses become one kind
_CROWDED = abi.MAX_KINDS * 3 // 4
_FOR_MANY = (1, 2, 5)  # of skb.pkt_type: broadcast, multicast, and the sender's own copy of either
_RESOLVING_NS = 5 * SECOND  # a neighbour is asked for during three
_NEVER = (1 << 31) - 1  # seconds


class Census:
    def __init__(
        self,
        counter: DropCounter,
        samples: Samples,
        teller: Teller,
        ledger: Ledger,
        totals: Totals,
        *,
        has_filter: bool,
    ) -> None:
        self._counter, self._samples, self._teller, self._ledger = counter, samples, teller, ledger
        self._totals, self._has_filter = totals, has_filter
        self.services = Services(counter.set_service)
        self._kinds: dict[bytes, Kind] = {}
        self._unsampled: dict[bytes, float] = {}  # since when; most only count the kinds below them
        self._overflow, self._budget = 0, Budget(0.01)

    def __iter__(self) -> Iterator[Kind]:
        return iter(self._kinds.values())

    def __len__(self) -> int:
        return len(self._kinds)

    def read(self, now: float) -> int:
        """Returns how many of the new drops a device may have counted too."""
        self._samples.follow_the_clock()
        self._samples.learn(self._counter.refresh())
        self._samples.add(self._counter.events())
        tallies = self._counter.tallies()
        on_devices = self._counter.overflow() - self._overflow
        self._overflow += on_devices
        self._totals.unclassified += on_devices
        held = {kind.held for kind in self}
        fresh = ((key, each.sample) for key, each in tallies.items() if each.sample not in held)
        self._take_samples({key: number for key, number in fresh if number in self._samples}, now)
        for key, tally in tallies.items():
            if (kind := self._kinds.get(key)) is None:
                on_devices += tally.drops
                if now - self._unsampled.setdefault(key, now) >= FOLD_SECONDS:
                    self._totals.unclassified += tally.drops
                    self._counter.forget(key)
                    del self._unsampled[key]
            elif tally.drops > kind.count:
                on_devices += (tally.drops - kind.count) * may_count_on_a_device(kind.sample.verdict)
                kind.count, kind.active_at = tally.drops, now
                kind.last_ns = max(kind.last_ns, tally.time + self._samples.clock_offset)
        return on_devices

    def _take_samples(self, numbers: dict[bytes, int], now: float) -> None:
        for key in numbers.keys() - self._kinds.keys():
            self._unsampled.pop(key, None)
            self._kinds[key] = self._new_kind(key, numbers[key], now)
        self._tell_noise_apart()
        for key in sorted(
            numbers, key=lambda key: (self._kinds[key].is_noise, not self._kinds[key].key.breadth)
        ):
            kind, number = self._kinds[key], numbers[key]
            kind.count_at_sample = kind.count
            kind.held, earlier = number, kind.held
            self._samples.discard(earlier)
            if kind.nature is Nature.LOSS:
                self._examine(key, number, now)

    def blame(self, kind: Kind, time_ns: int, remarks: tuple[Remark, ...]) -> None:
        """A connection has failed for want of its packet of that time."""
        if kind.nature in (Nature.LOSS, Nature.HARMLESS) or kind.held not in self._samples:
            return
        if kind.nature is Nature.DOUBTFUL and (kind.shares is not None or not self._has_a_culprit(kind)):
            return
        if kind.sample.time_ns < time_ns - SECOND and kind.nature is not Nature.CONGESTION:
            kind.count_at_sample = max(kind.count - 1, 0)  # the earlier ones did no harm
        kind.is_traceable = kind.nature is not Nature.TOLERATED
        kind.nature, kind.sampled_key = Nature.LOSS, None
        self._examine(abi.DROP_KIND.pack(kind.key), kind.held, time.monotonic(), time_ns)
        assert kind.examined
        kind.examined[0].root.remarks += remarks

    def _has_a_culprit(self, kind: Kind) -> bool:
        """What it was doubted for may be a spare copy, unless the host's answers say why it was dropped."""
        if not self._budget.allows():
            return False
        with self._budget.spending():
            verdict = self._samples.judge(kind.held, asking=True).verdict
        return is_explained(verdict) and not verdict.routine

    def excuse(self, kind: Kind) -> None:
        """Its client did without. That is heeded until it has been told."""
        if kind.is_untold:
            kind.nature = Nature.TOLERATED
            kind.begin(kind.sample, kind.born_at)

    def _new_kind(self, packed: bytes, number: int, now: float) -> Kind:
        key, sample = abi.DROP_KIND.read(packed), self._samples.judge(number)
        nature = nature_of(
            sample.verdict,
            sample.last_headers,
            is_broadcast=key.pkt_type in _FOR_MANY,
            is_asked_for=self._has_filter,
        )
        if nature is Nature.DOUBTFUL and self._was_meant_for_its_device(sample, key):
            nature = Nature.LOSS
        if sample.verdict.kind != "dropped" and self._samples.is_from_a_card(number):
            self._counter.pass_over(key.location)
        if nature is Nature.HARMLESS or (nature is Nature.DOUBTFUL and not _resolves(sample)):
            self._counter.sample_again(packed, _NEVER)
        return Kind(key, sample, nature, now)

    def _was_meant_for_its_device(self, sample: Packet, key: abi.DropKind) -> bool:
        """Then a frame for another host is no flooded copy: the sender has the wrong link address."""
        inode, headers = sample.hops[-1].netns_inode, sample.last_headers
        if not is_for_another_host(sample.verdict) or not inode or not headers or not self._budget.allows():
            return False
        with self._budget.spending():
            return headers.flow.dst in addresses_in(namespaces.Directory(), inode, key.ifindex)

    def _tell_noise_apart(self) -> None:
        wide = {kind.key for kind in self if kind.key.breadth}
        self.services.refresh(is_noisy=any(kind.key.breadth and kind.nature is Nature.LOSS for kind in self))
        for kind in self:
            key = kind.key
            ends = (key.address, key.port), (key.called_address, key.called_port)
            kind.is_real = any(self.services.has(key.protocol, *each) for each in ends)
            kind.is_noise = bool(wide) and not kind.is_real and not wide.isdisjoint(kind.wider())

    def _examine(self, key: bytes, number: int, now: float, since_ns: int = 0) -> None:
        """A kind's first drop, or its first after a pause, which is news if it has another cause."""
        kind = self._kinds[key]
        sample = self._samples.judge(number, asking=True)
        incident = kind.incident([sample])
        incident.root.first_ns = max(incident.root.first_ns, since_ns)
        incident = self._teller.examine(incident, is_noise=kind.is_noise)
        if kind.sampled_key is not None:
            if incident.key == kind.sampled_key or not self._teller.has_survey(incident) or kind.is_untold:
                quiet_seconds = self._ledger.quiet_ns(kind) // 1_000_000_000
                kind.resample_seconds = min(2 * kind.resample_seconds, quiet_seconds)
                self._counter.sample_again(key, kind.resample_seconds)
                return
            self._settle(kind, now)
            self._ledger.release(kind)
        kind.begin(sample, now)
        kind.since_ns = incident.root.first_ns
        records = (
            self._samples.recording([self._samples.event(number)], kind.key.netns_cookie, sample.time_ns)
            if self._teller.keeps
            else ()
        )
        kind.sampled_key, kind.examined = incident.key, (incident, records)
        if incident.root.kind.cause == neighbour.FAILED.name and not kind.is_noise:
            self._blame_its_requests(incident)

    def _blame_its_requests(self, waiting: Incident) -> None:
        """A dropped request for a link address is mostly a flooded copy, but not on its way to the owner."""
        since_ns = waiting.root.first_ns - _RESOLVING_NS
        held = (
            k for k in self if k.nature is Nature.DOUBTFUL and _resolves(k.sample) and k.held in self._samples
        )
        recent = [(k, sample) for k in held if (sample := self._samples.judge(k.held)).time_ns >= since_ns]
        if not recent or not (wire := self._teller.wire_to_the_next_hop(waiting)):
            return
        address, places = wire[0], {(link.namespace.inode, link.name) for link in wire[1]}
        for kind, sample in recent:
            if _resolves(sample) == address and (sample.hops[-1].netns_inode, sample.verdict.dev) in places:
                waiting.root.next_hops = frozenset([address])
                self.blame(kind, sample.time_ns, ())
                kind.want_a_trace()  # so that the two are told together

    def count(self, now: float, traced: Collection[Kind], is_last: bool) -> None:
        """A kind's drops wait until its cause is known, because a counter cannot be corrected."""
        for kind in self:
            if kind.shares is not None or is_last or (kind.nature is Nature.DOUBTFUL and kind not in traced):
                self._settle(kind, now)

    def _settle(self, kind: Kind, now: float) -> None:
        if drops := kind.count - kind.counted:
            kind.counted, verdict, shares = kind.count, kind.sample.verdict, kind.shares or {}
            for cause, share in shares.items():
                labels = (cause, spoken(verdict.netns) or "", verdict.dev or "")
                self._totals.drops.add(labels, drops * share, now)
            self._totals.harmless += drops * max(1 - sum(shares.values()), 0)

    @property
    def excess(self) -> int:
        return len(self._kinds) + len(self._unsampled) - _CROWDED

    def forget(self, now: float, traced: Collection[Kind]) -> None:
        """Idle kinds, and where the kernel's table is crowded, noise and those that are idle longest."""
        excess = self.excess
        for key, kind in sorted(self._kinds.items(), key=lambda item: (item[1].is_real, item[1].active_at)):
            is_idle = now - kind.active_at >= (FOLD_SECONDS if kind.key.breadth else FORGET_SECONDS)
            if (is_idle or excess > 0) and kind.counted == kind.count and kind not in traced:
                self._counter.forget(key)
                self._ledger.release(kind)
                self._samples.discard(kind.held)
                del self._kinds[key]
                excess -= 1
        self._totals.kinds = len(self._kinds)


def _resolves(sample: Packet) -> str | None:
    """The address that it is about, if it is of ARP or neighbour discovery."""
    return neighbour.subject_of(sample.last_headers) if sample.last_headers else None
