"""Puts a request into the kernel: the filter, the settings, and probes on everything that it needs."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Callable

from pktrace import abi, forms
from pktrace.collect import backends
from pktrace.collect.discover import cache, facts
from pktrace.collect.discover.catalogue import Catalogue
from pktrace.collect.discover.depth import Depth
from pktrace.collect.discover.discovery import Function, expected_arguments, module_btf
from pktrace.collect.discover.evidence import EvidenceTable, described
from pktrace.collect.discover.layout import Layout, require_widths
from pktrace.collect.load import settings
from pktrace.collect.load.links import Links
from pktrace.collect.load.memory import Ring, Shared
from pktrace.collect.load.places import Places
from pktrace.collect.load.probes import WITH_RETURNS, Numbering
from pktrace.collect.load.programs import Programs
from pktrace.collect.load.skips import Skips
from pktrace.collect.load.spared import spared_connections
from pktrace.collect.load.templates import Templates, explain_rejection
from pktrace.collect.queries.inventory import Census, Inventory
from pktrace.collect.queries.names import Owner, Tables
from pktrace.collect.request import Request
from pktrace.errors import CannotTrace, UsageError
from pktrace.filter.ebpf.compile import compile_filter
from pktrace.kernel import bpf, host, libbpf, namespaces
from pktrace.kernel.machines import HERE, X86_64
from pktrace.kernel.symbols import VMLINUX
from pktrace.stream.records import Counts, Names, Traced
from pktrace.subsystems.core import skb
from pktrace.subsystems.framework.declarations import DROP, VALUED
from pktrace.subsystems.framework.rules import needed_functions
from pktrace.subsystems.link import device, driver, programs
from pktrace.subsystems.transport import calls, injection
from pktrace.words import counted

if TYPE_CHECKING:
    from pktrace.collect.load.uprobes import Uprobes
    from pktrace.collect.load.watched import Watched

_STRANGE = "this kernel has it in a form that pktrace does not know"
_TRACEPOINT = bpf.Target(bpf.PROG_RAW_TRACEPOINT)


class Tracer:
    """`take_names` and `notices` have what the stream has yet to say."""

    def __init__(self, request: Request, stack: contextlib.ExitStack) -> None:
        """Nothing is attached yet. `stack` gets everything that must be closed."""
        self._use_cache = request.cache and not request.kernel_btf
        index = cache.read_index() if self._use_cache else None
        self._cached_lookups = len(index.found) if index else 0
        self._btf = host.require_kernel(request.kernel_btf, index)
        host.require_privileges()
        libbpf.require()
        self._request = request
        self._tables: Tables = {}
        self.notices: list[str] = []
        self.functions: list[Function] = []
        self._modules: dict[str, str] = {}
        self._inventory = Inventory() if request.list_containers or request.watch_places else None
        self._tracepoint_programs: list[int] = []
        self._harmless: list[int] = []
        self._started = False

        self.watched = self._find_processes() if request.watches_processes else None
        self._compile_filter()
        # A value that comes and goes between two functions is worth the full set.
        if request.counts and not self._filter.needs.exhaustive:
            self._request = request = replace(request, light=True)
        self.is_light = request.light
        shown = settings.shown_fields(request, self._btf)
        self.fields = [described(path, field) for path, field in shown.items()]
        self._uprobes = self._find_uprobes(stack) if request.uprobes else None
        host.require_tracing_programs(self._btf)
        sizes = settings.map_sizes(request)
        self.templates = templates = Templates(
            self._btf,
            sizes,
            request.kernel_btf,
            unused=settings.unused_templates(request),
            use_cache=self._use_cache,
        )
        stack.callback(templates.close)
        if not index:  # which a start that got past this has left
            require_widths(self._btf, templates.types)
        needs = self._filter.needs
        drops = bool(request.fault)
        self._places = Places(needs, templates.object.map_fd, drops=drops) if needs.place else None
        self._census = Census() if self._inventory or self._places else None
        self.shared = Shared(templates, request.max_packets)
        stack.callback(self.shared.close)
        self.ring = Ring(templates.object.map_fd("ring"), sizes["ring"])
        stack.callback(self.ring.close)
        self._owners = templates.object.map_fd("owners")
        templates.filter_code = self._filter.code
        templates.settings.update(settings.constants(request, self._filter, self._btf))
        for number, field in enumerate(shown.values()):
            self.shared.set_path(number, field)
        self._evidence = EvidenceTable(self.shared)
        self._offsets = facts.Offsets(self.shared, self.notices.append)
        try:
            layout = Layout(self._btf, templates)
        except bpf.Rejected as error:
            raise explain_rejection(error, False) from None
        self.notices += layout.share(self.shared)
        if self.watched and not layout.shows_interrupts:
            raise CannotTrace(
                "This kernel does not show whether it is in an interrupt, so pktrace cannot tell which "
                "process sends a packet. Filter on its ports instead."
            )
        self._links, self._skips = Links(), Skips(templates, self.shared, layout)
        if templates.settings["SIMPLE_FILTER"]:
            templates.settings.update(settings.share_sieve(request, self.shared))
        self.backend = backends.choose(
            request.backend, templates, self._btf, self._links, self._skips, self.notices.append
        )
        if self.backend.name == "kprobe" and request.backend == "auto" and not request.light:
            self.notices.append(
                "This kernel takes probes one by one, which makes a full trace slow to start and to leave. "
                "--light gives the same verdicts far sooner"
                + ("; so does the module of `pktrace kmod build`." if HERE is X86_64 else ".")
            )
        stack.callback(self.backend.close)
        self.backend.is_light = request.light
        templates.settings["SWITCHES"] = self.backend.shares_preemptible_programs and not request.light
        self._changing_links = Links()  # these touch programs or packets, so they go first and at once
        stack.callback(self._changing_links.close)
        self._fault_program: int | None = None

        exhaustive, detailed = bool(templates.settings["EXHAUSTIVE"]), bool(templates.settings["DETAILS"])
        self._numbering = Numbering(request.returns, exhaustive, detailed)
        self._depth = Depth(request, self.notices.append)
        self._catalogue = Catalogue(self._btf, templates.read_memory, self._use_cache)
        self._programs = Programs(
            templates, self._links, self._numbering, request.all_programs, self.notices.append
        )

    def _compile_filter(self) -> None:
        request = self._request
        spared, notices = spared_connections(request)
        self.notices += notices
        self._filter = compile_filter(request.filter, self._btf, exclude=spared)
        if request.light and self._filter.needs.exhaustive:
            self.notices.append(
                "The filter tests something that changes along the path. With --light it runs at few "
                "functions, and misses a value that comes and goes between two of them."
            )

    def _find_processes(self) -> Watched:
        from pktrace.collect.load.watched import Watched

        return Watched(self._request)

    def _find_uprobes(self, stack: contextlib.ExitStack) -> Uprobes:
        from pktrace.collect.load.uprobes import Uprobes

        found = Uprobes(self._request.uprobes, self._filter.needs.namespaces, stack)
        self._tables["uprobes"] = found.functions
        self.notices += found.notices
        return found

    def _attach_extras(self) -> None:
        """Before the functions, since the module would keep a trampoline from the one that a fault needs."""
        if self.watched:
            self.notices += self.watched.attach(
                self.templates, self._btf, self.backend, self._links, self.shared
            )
        if self._uprobes:
            self._uprobes.attach(self.templates, self._btf, self._changing_links)
        if fault := self._request.fault:
            from pktrace.collect.load.faults import attach_fault

            self._fault_program = attach_fault(
                fault, self.templates, self._btf, self.shared, self._changing_links
            )
            self._harmless.append(self._fault_program)

    def discover(self) -> list[Function]:
        entries = self._catalogue.entries({VMLINUX: "", **host.live_modules()})
        return [
            function for entry in entries for function in entry.functions if function.position is not None
        ]

    def start(self, progress: Callable[[str], None], interrupted: Callable[[], bool]) -> None:
        self.backend.progress, self.backend.interrupted = progress, interrupted
        try:
            self._attach_tracepoints()
            self._attach_extras()
            self._attach_modules()
        except bpf.Rejected as error:
            raise explain_rejection(error, bool(self._request.filter)) from None
        self.refresh_namespaces()
        self._started = True
        self._check_coverage(interrupted())
        self._programs.attach_new()
        self.notices += namespaces.container_notices()
        self.notices += self._places.notices() if self._places else ()
        if self._request.fault and self._places and (shared := self._places.in_host_network()):
            raise UsageError(
                f"The {shared[0]} uses the host's network, so pktrace fault would drop the host's packets "
                "too. Leave it out, and filter on its ports."
            )
        if self._use_cache and len(self._btf.index.found) > self._cached_lookups:
            cache.write_index(self._btf)
        self.templates.send_counts()  # which loads its program
        self.start_fault_clock()
        self.shared.set("admitting", True)

    def start_fault_clock(self) -> None:
        if self._request.fault:
            from pktrace.collect.load.faults import start_clock

            start_clock(self._request.fault, self.shared)

    def _attach_tracepoints(self) -> None:
        def load(template: str, cookie: int = 0) -> int:
            self._tracepoint_programs.append(self.templates.load(template, _TRACEPOINT, COOKIE=cookie))
            return self._tracepoint_programs[-1]

        def attach(name: str, program: int, cookie: int = 0) -> None:
            try:
                self._links.add(bpf.link_tracepoint(program, name, cookie))
            except OSError as error:
                if name != "module_load":  # a kernel may be without modules
                    raise CannotTrace(
                        f"The kernel's tracepoint {name} cannot be used: {error.strerror}. See `pktrace "
                        "doctor`."
                    ) from None

        # A packet whose consume_skb is skipped ends at the free that follows.
        cookie = self._numbering.cookie("PLAIN", Traced(skb.CONSUME)) if self._request.light else 0
        self._harmless = [
            self.templates.load("on_change", _TRACEPOINT),
            self.templates.load("on_consume", _TRACEPOINT, COOKIE=cookie),
        ]
        attach("module_load", self._harmless[0])
        attach(skb.CONSUME, self._harmless[1])
        if self.templates.settings["SWITCHES"]:
            attach("sched_switch", self.templates.load("on_switch", _TRACEPOINT))
        # Since 6.10 a tracepoint has a cookie, and one program can serve all.
        shared = self._btf.member("bpf_raw_tp_link", "cookie") and load("at_device_or_drop")
        if shared:
            bpf.update_map(self.templates.object.map_fd("relayed"), bytes(4), shared.to_bytes(4, "little"))
        template = "relay" if shared else "on_drop"
        cookie = self._numbering.cookie("PLAIN", Traced(DROP))
        attach(
            DROP, self._skips.load(template, _TRACEPOINT, ends=True, COOKIE=cookie), cookie if shared else 0
        )
        cookie |= abi.DROP_STANDS_IN
        self._harmless.append(self.templates.load(template, _TRACEPOINT, COOKIE=cookie))
        attach(DROP, self._harmless[-1], cookie if shared else 0)
        attach(driver.RETURNED, load("after_driver"))
        for name, role in device.TRACEPOINT_GATES.items():
            cookie = self._numbering.cookie(role, Traced(name))
            attach(name, shared or load("at_device", cookie), cookie if shared else 0)

    def _attach_modules(self) -> None:
        live, chosen = {VMLINUX: "", **host.live_modules()}, self._request.modules
        wanted = set(live) if chosen is None else {VMLINUX, *(name.replace("-", "_") for name in chosen)}
        changed = {name: state for name, state in live.items() if self._modules.get(name) != state}
        self._modules = live
        # Also of modules that are not traced: the filter and the drops need them.
        for name in facts.MODULES_WITH_FACTS:
            if name in changed and (btf := module_btf(name, self._btf)):
                self._offsets.learn(btf)
                self._tables.setdefault("reasons", {}).update(facts.drop_reasons(btf))
        for name in changed.keys() - wanted:
            if btf := module_btf(name, self._btf):
                self._note_untraced(btf.own_names(), f"--kmods leaves out {name}")
        if new := {name: state for name, state in changed.items() if name in wanted}:
            self._attach_functions(new)
        for name in sorted(wanted - set(live)) if not self._started else ():
            self.notices.append(f"The module {name} is not loaded. It will be traced if it is.")

    def _attach_functions(self, modules: dict[str, str]) -> None:
        entries, probe, evidence = self._catalogue.entries(modules), self._numbering.probe, self._evidence
        evidence.add([located for entry in entries for located in entry.evidence])
        found = [function for entry in entries for function in entry.functions]
        self._note_strange(found)
        found = [self._offsets.vetted(function) for function in found]
        self._note_untraced({f.name for f in found if not f.is_understood}, _STRANGE)
        taking = [function for function in found if function.position is not None]
        probes = [
            probe(f, evidence=evidence.first(f.name), result=f.name in evidence.results)
            for f in self._depth.choose(modules, taking)
            if f.symbols
        ]
        follows_places = self._places or self._request.watch_places
        signals = [programs.LOADED_OR_UNLOADED, device.CAME_UP if follows_places else ""]
        signals += device.GOT_ADDRESS if self._filter.needs.destinations else ()
        probes += [probe(f, "RESCAN") for f in found if f.name in signals and f.symbols]
        if not self._started:
            probes += [probe(function, "NO_SKB") for function in self._without_skb(self._modules)]
        self.functions = [function for function in self.functions if function.module not in modules] + taking
        self._describe_enums(each.function for each in probes)
        self.backend.attach(probes)
        if VMLINUX in modules:
            self._attach_call_sites([function for function in found if function.name in calls.SITES])
        for (module, name), why in self.backend.skipped.items():
            self._note_untraced({name} if module in modules else set(), why)
        blind = {each.function.name for each in probes if each.role in WITH_RETURNS} | evidence.results
        self._note_untraced(blind & self.backend.without_returns, "another tracer holds it")
        if self._started and taking and probes:
            names = ", ".join(sorted({function.module for function in taking}))
            self.notices.append(f"Now also tracing {names}. Earlier packets have no hops there.")

    def _attach_call_sites(self, functions: list[Function]) -> None:
        usable = (function for function in functions if function.fits_trampoline and function.is_understood)
        cookies = {
            f.btf_id: self._numbering.call_site(f, calls.SITES[f.name], self._evidence.first(f.name))
            for f in usable
        }
        try:
            self.backend.attach_exits("after_call", cookies)
        except OSError as error:
            self.notices.append(
                f"Calls that fail before there is a packet may not be shown: "
                f"the kernel refused a probe ({error.strerror})."
            )

    def _note_strange(self, functions: list[Function]) -> None:
        if names := sorted(f.name for f in functions if not f.is_understood and expected_arguments(f.name)):
            self.notices.append(
                f"This kernel's {', '.join(names)} takes other arguments than pktrace knows, so they are "
                "not read, and some verdicts say less."
            )

    def _note_untraced(self, functions: set[str], why: str) -> None:
        if functions and (needed := functions & needed_functions()):
            self._tables.setdefault("untraced", {}).update(dict.fromkeys(sorted(needed), why))

    def _without_skb(self, modules: dict[str, str]) -> list[Function]:
        functions = self._catalogue.named(self._request.non_skb_functions, modules)
        for function in functions:
            if function.obstacle:
                raise UsageError(f"{function.name} cannot be traced: {function.obstacle}. Choose another.")
        return [function for function in functions if function.position is None]

    def _describe_enums(self, functions: Iterable[Function]) -> None:
        wanted = {
            (f.module, f.returns[5:]) for f in functions if self._request.returns and f.returns[:5] == "enum "
        }
        for module, name in wanted:
            if btf := module_btf(module, self._btf):
                values = {value & 0xFFFFFFFF: label for label, value in reversed(btf.enum(name).items())}
                self._tables.setdefault("enums", {})[name] = values

    def _check_coverage(self, interrupted: bool) -> None:
        skipped = self.backend.skipped
        attached = {
            f.name for f in self.functions if f.symbols and f.is_trusted and (f.module, f.name) not in skipped
        }
        if not interrupted and (name := next((name for name in skb.ESSENTIAL if name not in attached), None)):
            why = skipped.get((VMLINUX, name), "the compiler has inlined or changed it")
            raise CannotTrace(f"pktrace cannot do without {name}, and {why}. Try another --backend.")
        for name, loss in VALUED.items():
            if name not in attached and not interrupted:
                self.notices.append(f"This kernel's {name} cannot be probed, so {loss}.")
        if skipped:
            (_, name), why = next(iter(skipped.items()))
            self.notices.append(
                f"{len(skipped):,} of the functions could not be attached, such as {name}: {why}. "
                "`pktrace functions --attach` lists them."
            )
        if missing := sorted(self._catalogue.without_btf - {"pktrace"}):
            self.notices.append(
                f"{len(missing)} modules have no BTF and are not traced, such as {missing[0]}. "
                "They need CONFIG_DEBUG_INFO_BTF_MODULES."
            )
        unmissed = {injection.HOOK} if self._request.fault and not self._request.returns else set()
        if held := self.backend.without_returns - unmissed:
            self.notices.append(
                f"Another tracer holds {counted(len(held), 'function')}, such as {min(held)}, so no return "
                "is seen there. Start again once its probes are gone, which for kprobes can take a minute."
            )

    def take_names(self) -> Names:
        tables, self._tables = self._tables, {}
        functions, self._numbering.unsent = self._numbering.unsent, {}
        evidence, self._evidence.unsent = self._evidence.unsent, {}
        return Names(functions=functions or None, evidence=evidence or None, **tables)

    def rescan(self) -> None:
        """Follows the host: new modules, new BPF programs, and namespaces that the filter names."""
        try:
            self._attach_modules()
        except (OSError, CannotTrace) as error:
            self.notices.append(
                f"A module that was just loaded could not be traced: {error} Start again for it."
            )
        if programs := self._programs.attach_new():
            self.notices.append(f"Now also tracing {', '.join(programs)}.")
        self.refresh_namespaces()

    def refresh_namespaces(self) -> None:
        if self._places:
            self._places.refresh()
            self.notices += self._places.new_in_host_network() if self._started else ()
        if self._inventory and ((changes := self._inventory.changes()) or not self._started):
            self._tables.setdefault("containers", {}).update(changes)
        self.list_places()

    def list_places(self, *, thorough: bool = True) -> None:
        if self._census:
            found = self._places.found if self._places else ()
            for kind, names in self._census.news(found, thorough).items():
                self._tables.setdefault("places", {}).setdefault(kind, []).extend(names)

    @property
    def awaits_container(self) -> bool:
        return bool(self._places and self._places.awaits_container)

    def sender_of(self, inode: int) -> Owner | None:
        found = bpf.look_up(self._owners, inode.to_bytes(4, "little"), abi.OWNER.size)
        owner = abi.OWNER.read(found) if found else None
        return (owner.pid, forms.text(owner.comm)) if owner and owner.pid else None

    def rule_tests_left_out(self) -> list[str] | None:
        return None if self._request.light else sorted({f.name for f in self._depth.left_out}) or None

    def function_counts(self) -> Counts:
        skipped = self.backend.skipped
        attached = sum(bool(f.symbols) and (f.module, f.name) not in skipped for f in self.functions)
        return Counts(len(self.functions), attached - sum(bool(f.symbols) for f in self._depth.left_out))

    def misses(self) -> tuple[int, int]:
        """Skipped hits that no packet notices: all, and those at tracepoints, which can hide a packet."""
        left_out = {*self._skips.watched, *self._harmless, *self.backend.call_programs}
        counts = {each: bpf.program_misses(each) for each in self.templates.programs if each not in left_out}
        return sum(counts.values()) + self.backend.misses(), sum(
            map(counts.__getitem__, self._tracepoint_programs)
        )

    def closing_notices(self) -> list[str]:
        notices = []
        if calls := sum(map(bpf.program_misses, self.backend.call_programs)):
            notices.append(
                f"The kernel skipped the probe on {calls:,} connects and sends, of any sockets, while "
                "a task was preempted in it. If one failed before there was a packet, that is not shown."
            )
        if self._fault_program and (passed := bpf.program_misses(self._fault_program)):
            notices.append(
                f"The kernel skipped pktrace fault for {passed:,} packets, of any sockets, that came while "
                "it was busy with another on the same CPU. Those were let through."
            )
        if self._skips.kprobes_are_unwatched and self.backend.name == "kprobe":
            notices.append("This kernel hides when it skips kprobes, so packets may lack hops unmarked.")
        return notices
