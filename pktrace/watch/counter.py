"""All that is in the kernel at rest: the program that counts drops by kind, and the hooks for failures."""

from __future__ import annotations

import contextlib
import os
import time
from dataclasses import replace

from pktrace import abi
from pktrace.collect.discover import facts
from pktrace.collect.discover.discovery import module_btf
from pktrace.collect.discover.evidence import EvidenceTable, locate_evidence
from pktrace.collect.discover.layout import Layout, require_widths
from pktrace.collect.load import settings
from pktrace.collect.load.memory import Ring, Shared
from pktrace.collect.load.places import Places
from pktrace.collect.load.templates import Templates, explain_rejection
from pktrace.collect.request import Request
from pktrace.errors import CannotTrace
from pktrace.filter.ebpf.compile import compile_filter
from pktrace.kernel import bpf, host, libbpf, namespaces
from pktrace.kernel.symbols import VMLINUX
from pktrace.model import WATCH
from pktrace.stream.records import Counts, Names, Start, Traced, events_in
from pktrace.subsystems.framework.declarations import DROP, EVIDENCE
from pktrace.watch.hooks import RING_BYTES, FailureHooks

_DROP_NUMBER = 1  # of the only hop that a sample has
_RING_MIB = 4  # half of it holds a sample of every kind
_MODULES = {*facts.MODULES_WITH_FACTS, *(reading.module for reading in EVIDENCE[DROP].values())}


class DropCounter:
    def __init__(self, request: Request, stack: contextlib.ExitStack) -> None:
        """Attaches. `stack` gets everything that must be closed."""
        self._btf = btf = host.require_kernel()
        host.require_privileges()
        libbpf.require()
        # The tracepoint sees a packet after NAT, and the filter may name it as it was before.
        self._request = request = replace(
            request, conntrack=request.filter is not None, max_packets=16, ring_mib=_RING_MIB
        )
        compiled = compile_filter(request.filter, btf)
        host.require_tracing_programs(btf)
        sizes = settings.map_sizes(request) | {"awaited": 1}  # it follows no packet
        sizes |= {"failure_ring": RING_BYTES, "waits": sizes["calls"]}
        self._templates = templates = Templates(btf, sizes, package="pktrace.watch", stem="watch")
        stack.callback(templates.close)
        require_widths(btf, templates.types)
        self._shared = Shared(templates, request.max_packets)
        stack.callback(self._shared.close)
        self.ring = Ring(templates.object.map_fd("ring"), sizes["ring"])
        stack.callback(self.ring.close)
        self._kinds, self._place_kinds = templates.object.map_fd("kinds"), templates.object.map_fd("places")
        self._places = Places(compiled.needs, templates.object.map_fd) if compiled.needs.place else None
        self._evidence = EvidenceTable(self._shared)
        self._modules: set[str] = set()
        self.notices: list[str] = []
        self._offsets = facts.Offsets(self._shared, self.notices.append)
        templates.filter_code = compiled.code
        templates.settings.update(settings.constants(request, compiled, btf), HAS_FILTER=False)
        try:
            Layout(btf, templates).share(self._shared)  # its notices concern only traces
            self.start = self._description(self.refresh())
            program = templates.load("on_drop", bpf.Target(bpf.PROG_RAW_TRACEPOINT), COOKIE=_DROP_NUMBER)
            stack.callback(os.close, bpf.link_tracepoint(program, DROP, 0))
            self.hooks = FailureHooks(
                templates, self._shared, btf, stack, has_filter=request.filter is not None
            )
        except bpf.Rejected as error:
            raise explain_rejection(error, bool(request.filter)) from None
        except OSError as error:
            raise CannotTrace(
                f"The kernel's tracepoint {DROP} cannot be used: {error.strerror}. See `pktrace doctor`."
            ) from None
        self.notices += self.hooks.notices
        self.notices += self._places.notices() if self._places else ()
        self.notices += namespaces.container_notices(needs_network=False)

    def _description(self, names: Names) -> Start:
        system, directory, own = os.uname(), namespaces.Directory(), namespaces.host_inode()
        now = time.monotonic_ns() - host.monotonic_shift()
        return Start(
            host=system.nodename,
            kernel=system.release,
            filter=self._request.filter_text,
            backend=WATCH,
            functions=Counts(0, 0),
            time=now,
            clock_offset=time.time_ns() - now,
            returns=False,
            drops_only=False,
            details=[],
            fields=[],
            names=names._replace(functions={_DROP_NUMBER: Traced(DROP)}),
            has_evidence=True,
            takes_surveys=True,
            host_netns=(directory.name(own) or str(own)) if own else None,
            is_host_name_taken=directory.is_host_name_taken(),
        )

    def refresh(self) -> Names:
        """Catches up with modules that were loaded, and with the namespaces that the filter names."""
        reasons: dict[int, str] = {}
        live = {VMLINUX, *host.live_modules()} & _MODULES
        for name in sorted(live - self._modules):
            if btf := module_btf(name, self._btf):
                self._offsets.learn(btf)
                reasons.update(facts.drop_reasons(btf))
                self._evidence.add(list(locate_evidence(btf, name, [])))
        self._modules = live
        if self._places:
            self._places.refresh()
        evidence, self._evidence.unsent = self._evidence.unsent, {}
        return Names(reasons=reasons or None, evidence=evidence or None)

    def events(self) -> list[bytes]:
        batches = self.ring.batches(self.ring.end())
        return [data[at : at + size] for data, _ in batches for at, size in events_in(data)]

    def tallies(self) -> dict[bytes, abi.DropTally]:
        sizes = abi.DROP_KIND.size, abi.DROP_TALLY.size
        table = bpf.read_map(self._kinds, *sizes, abi.MAX_KINDS)
        table |= bpf.read_map(self._place_kinds, *sizes, abi.MAX_PLACES)
        return {key: abi.DROP_TALLY.read(value) for key, value in table.items()}

    def forget(self, key: bytes) -> None:
        is_place = abi.DROP_KIND.read(key).breadth == abi.BREADTH_PLACE
        bpf.delete_from_map(self._place_kinds if is_place else self._kinds, key)
        bpf.delete_from_map(self._templates.object.map_fd("pauses"), key, missing_ok=True)

    def sample_again(self, key: bytes, pause_seconds: int) -> None:
        """After a pause so long."""
        bpf.update_map(self._templates.object.map_fd("pauses"), key, pause_seconds.to_bytes(4, "little"))

    def set_service(self, key: bytes, is_there: bool) -> None:
        services = self._templates.object.map_fd("services")
        if is_there:
            bpf.update_map(services, key, b"\1")
        else:
            bpf.delete_from_map(services, key)

    def pass_over(self, location: int) -> None:
        """For a place at which a card's driver frees what it has sent."""
        with contextlib.suppress(OSError):  # the map is full
            bpf.update_map(
                self._templates.object.map_fd("completions"), location.to_bytes(8, "little"), b"\1"
            )

    def overflow(self) -> int:
        """The drops so far for whose kind the table had no room."""
        return self._shared.counter("table_full")
