"""The ways of attaching one body to many functions."""

from __future__ import annotations

import errno
import os
from collections.abc import Hashable, Iterable, Sequence
from typing import Callable, TypeVar

from pktrace.collect import roles
from pktrace.collect.links import Links
from pktrace.collect.probes import Probe, role_mask
from pktrace.collect.request import BACKENDS
from pktrace.collect.templates import Templates
from pktrace.errors import CannotTrace, UsageError
from pktrace.kernel import bpf, trampoline
from pktrace.kernel.btf import FUNC, Btf
from pktrace.kernel.host import RETURN_ZERO, read_text
from pktrace.kernel.symbols import VMLINUX

Key = TypeVar("Key", bound=Hashable)
Progress = Callable[[str], None]
ENTRY, SESSION, BEFORE, AFTER = range(4)  # enum phase
FREES = -1  # in place of a position: the group of the functions that free
PRECHECKED_POSITIONS = 5
FAST_POSITIONS = 3  # each takes a program and a link of its own, and few functions have their skb later


def _grouped(probes: Iterable[Probe], key: Callable[[Probe], Key]) -> dict[Key, list[Probe]]:
    groups: dict[Key, list[Probe]] = {}
    for probe in probes:
        groups.setdefault(key(probe), []).append(probe)
    return groups


def _fast_position(probe: Probe) -> int | None:
    simple = probe.is_plain and not probe.needs_every_call
    return probe.position if simple and (probe.position or 0) < FAST_POSITIONS else None


def _general_template(entry: str, probes: Sequence[Probe]) -> str:
    """The small one loads several times faster."""
    return f"{entry}_plain" if all(probe.is_plain for probe in probes) else f"{entry}_any"


class Backend:
    name = ""
    description = ""

    def __init__(self, templates: Templates, btf: Btf, links: Links) -> None:
        self._templates, self._btf, self._links = templates, btf, links
        self._attach_types = btf.enum("bpf_attach_type")
        self.progress: Progress = lambda _text: None
        self.interrupted: Callable[[], bool] = lambda: False
        self.skipped: dict[tuple[str, str], str] = {}  # by module and name

    @classmethod
    def obstacle(cls, btf: Btf) -> str:
        """Why this host cannot use it; empty if it can."""
        raise NotImplementedError

    def attach(self, probes: Sequence[Probe]) -> None:
        raise NotImplementedError

    def misses(self) -> int:
        return 0

    def remarks(self) -> list[str]:
        return []

    def close(self) -> None:
        self._links.close()

    def _skip(self, probe: Probe, why: str) -> None:
        self.skipped[probe.function.module, probe.function.name] = why

    def _bisect(
        self, probes: Sequence[Probe], link: Callable[[Sequence[Probe]], None]
    ) -> list[tuple[Probe, OSError]]:
        """One bad entry fails a whole link, unnamed. Returns those that fail alone."""
        try:
            link(probes)
        except OSError as error:
            if len(probes) == 1 or error.errno in (errno.EPERM, errno.ENOMEM, errno.EMFILE):
                return [(probe, error) for probe in probes]
            middle = len(probes) // 2
            return self._bisect(probes[:middle], link) + self._bisect(probes[middle:], link)
        return []

    def _without_silent_frees(self, probes: Sequence[Probe]) -> list[Probe]:
        """Puts those on fentry: one kprobe program that is interrupted hides all others on its CPU."""
        rest = []
        for probe in probes:
            function = probe.function
            if function.name not in roles.SILENT_FREES or not function.fits_trampoline:
                rest.append(probe)
                continue
            target = bpf.Target(bpf.PROG_TRACING, bpf.TRACE_FENTRY, function.btf_id)
            try:
                if self._templates.settings["DETAILS"]:
                    program = self._templates.load(
                        "tracing_any", target, COOKIE=probe.cookie, ROLES=role_mask([probe])
                    )
                else:
                    program = self._templates.load("tracing_free", target, COOKIE=probe.cookie)
                self._links.add(bpf.link_trampoline(program, bpf.TRACE_FENTRY))
            except OSError:
                rest.append(probe)
        return rest


class KprobeMulti(Backend):
    name = "kprobe-multi"
    description = "one kprobe link for many functions"

    def __init__(self, templates: Templates, btf: Btf, links: Links) -> None:
        super().__init__(templates, btf, links)
        self._multi_links: list[int] = []

    @classmethod
    def obstacle(cls, btf: Btf) -> str:
        attach_type = btf.enum("bpf_attach_type").get("BPF_TRACE_KPROBE_MULTI")
        if attach_type is None:
            return "it needs Linux 5.18"
        try:
            program = bpf.load_program("pktrace_check", RETURN_ZERO, bpf.Target(bpf.PROG_KPROBE, attach_type))
        except OSError as error:
            return f"the kernel refuses kprobe programs ({error.strerror})"
        try:
            bpf.link_kprobe_multi(program, attach_type, [], [])
        except OSError as error:  # an empty link is invalid where links exist at all
            if error.errno != errno.EINVAL:
                return "the kernel was built without CONFIG_FPROBE"
        finally:
            os.close(program)
        return ""

    def attach(self, probes: Sequence[Probe]) -> None:
        self._attach_groups(_grouped(self._without_silent_frees(probes), self._kind))

    def attach_few(self, probes: Sequence[Probe]) -> None:
        """With as few programs and links as can be."""
        self._attach_groups(_grouped(probes, lambda probe: (None, False, probe.wants_return)))

    def _attach_groups(self, groups: dict[tuple[int | None, bool, bool], list[Probe]]) -> None:
        multi = self._attach_types["BPF_TRACE_KPROBE_MULTI"]
        session = self._attach_types.get("BPF_TRACE_KPROBE_SESSION")
        for (position, precheck, returns), group in groups.items():
            settings = {"ROLES": role_mask(group), "PRECHECK": precheck}
            if position is not None:
                self._link(group, f"kprobe_fast_{position}", multi)
            elif not returns:
                self._link(
                    group, "kprobe_any" if precheck else _general_template("kprobe", group), multi, **settings
                )
            elif session:
                self._link(group, "kprobe_any", session, PHASE=SESSION, **settings)
            else:
                self._link(group, "kprobe_any", multi, PHASE=AFTER, **settings)
                self._link(group, "kprobe_any", multi, PHASE=BEFORE, **settings)

    def _kind(self, probe: Probe) -> tuple[int | None, bool, bool]:
        arguments = [at for at in (probe.position, probe.other) if at is not None]
        precheck = bool(arguments) and max(arguments) < PRECHECKED_POSITIONS and not probe.function.indirect
        precheck = (
            precheck and not probe.role.startswith("GATE") and not self._templates.settings["EXHAUSTIVE"]
        )
        position = _fast_position(probe)
        return position, precheck and position is None, probe.wants_return

    def _link(self, probes: Sequence[Probe], template: str, attach_type: int, **settings: int) -> None:
        program = self._templates.load(template, bpf.Target(bpf.PROG_KPROBE, attach_type), **settings)

        def link(part: Sequence[Probe]) -> None:
            cookies = {symbol.address: probe.cookie for probe in part for symbol in probe.function.symbols}
            at_return = settings.get("PHASE") == AFTER
            descriptor = bpf.link_kprobe_multi(
                program, attach_type, list(cookies), list(cookies.values()), at_return
            )
            self._multi_links.append(self._links.add(descriptor))

        # The kernel searches a link's addresses for the cookie, so the gates get a short list of their own.
        for part in _grouped(probes, lambda probe: probe.role.startswith("GATE")).values():
            for probe, error in self._bisect(part, link):
                self._skip(probe, f"the kernel refused a kprobe on it ({error.strerror})")

    def misses(self) -> int:
        return sum(map(bpf.kprobe_multi_misses, self._multi_links))


class TracingMulti(Backend):
    name = "tracing-multi"
    description = "the kernel's own trampolines, attached in batches"

    def __init__(self, templates: Templates, btf: Btf, links: Links) -> None:
        super().__init__(templates, btf, links)
        self._side = None if KprobeMulti.obstacle(btf) else KprobeMulti(templates, btf, links)
        if self._side:
            self._side.skipped = self.skipped

    @classmethod
    def obstacle(cls, btf: Btf) -> str:
        attach_type = btf.enum("bpf_attach_type").get("BPF_TRACE_FENTRY_MULTI")
        if attach_type is None:
            return "it needs Linux 7.2"
        try:
            program = bpf.load_program(
                "pktrace_check", RETURN_ZERO, bpf.Target(bpf.PROG_TRACING, attach_type)
            )
        except OSError as error:
            return f"the kernel refuses its programs ({error.strerror})"
        try:
            bpf.link_tracing_multi(program, attach_type, [], [])
        except OSError as error:
            if error.errno != errno.EINVAL:
                return "the kernel was built without direct calls for many functions"
        finally:
            os.close(program)
        return ""

    def attach(self, probes: Sequence[Probe]) -> None:
        refused = [probe for probe in probes if not probe.function.fits_trampoline]
        groups = _grouped((probe for probe in probes if probe.function.fits_trampoline), self._kind)
        btf_ids = bpf.module_btf_ids() if any(module != VMLINUX for module, _, _ in groups) else {}
        for (module, position, returns), group in groups.items():
            try:
                owner = 0 if module == VMLINUX else bpf.open_btf(btf_ids[module])
            except (KeyError, OSError):
                refused += group
                continue
            try:
                refused += self._link(group, position, returns, owner)
            except bpf.Rejected:
                if module == VMLINUX:
                    raise
                refused += group  # the module is on its way out
            finally:
                if owner:
                    os.close(owner)
        if self._side:
            self._side.attach_few(refused)
        else:
            for probe in refused:
                self._skip(probe, "trampolines refuse it, and the kernel has no kprobe_multi")

    def _kind(self, probe: Probe) -> tuple[str, int | None, bool]:
        """A program serves one BTF, and a module has too few functions for one program per position."""
        module = probe.function.module
        if probe.role == "FREE" and not self._templates.settings["DETAILS"]:
            return module, FREES, False
        return module, _fast_position(probe) if module == VMLINUX else None, probe.wants_return

    def _link(self, probes: Sequence[Probe], position: int | None, returns: bool, owner: int) -> list[Probe]:
        attach_type = self._attach_types["BPF_TRACE_FSESSION_MULTI" if returns else "BPF_TRACE_FENTRY_MULTI"]
        target = bpf.Target(bpf.PROG_TRACING, attach_type, owner_fd=owner)
        if position is None:
            template = _general_template("tracing", probes)
            program = self._templates.load(template, target, ROLES=role_mask(probes), PHASE=SESSION * returns)
        else:
            program = self._templates.load(
                "tracing_free" if position == FREES else "tracing_fast", target, POSITION=position
            )

        def link(part: Sequence[Probe]) -> None:
            ids, cookies = [probe.function.btf_id for probe in part], [probe.cookie for probe in part]
            self._links.add(bpf.link_tracing_multi(program, attach_type, ids, cookies))

        return [probe for probe, _ in self._bisect(probes, link)]

    def misses(self) -> int:
        return self._side.misses() if self._side else 0


class Module(Backend):
    name = "trampoline"
    description = "pktrace's own module, one trampoline for all functions"

    def __init__(self, templates: Templates, btf: Btf, links: Links) -> None:
        super().__init__(templates, btf, links)
        self._module = trampoline.Trampoline()
        self._module.set_hints(templates.object.map_fd(".bss"))
        self._programs: dict[str, int] = {}

    @classmethod
    def obstacle(cls, btf: Btf) -> str:
        return "" if trampoline.available() else "the module is not loaded: see `pktrace kmod --help`"

    def _program(self, template: str) -> int:
        if template not in self._programs:
            # With every role, since it will also serve the modules that are loaded later.
            target = bpf.Target(bpf.PROG_RAW_TRACEPOINT)
            self._programs[template] = self._templates.load(template, target, ROLES=0x7FFFFFFF)
        return self._programs[template]

    def attach(self, probes: Sequence[Probe]) -> None:
        for is_plain, group in _grouped(
            probes, lambda probe: probe.is_plain and not probe.needs_every_call
        ).items():
            owners = {symbol.address: probe for probe in group for symbol in probe.function.symbols}
            targets = [
                trampoline.Target(
                    address, p.function.slots, p.position, p.cookie, p.needs_every_call, p.wants_return
                )
                for address, p in owners.items()
            ]
            entry = self._program("module_fast" if is_plain else "module_entry")
            leave = self._program("module_return") if any(target.exit for target in targets) else None
            for address, why in self._module.attach(entry, leave, targets).items():
                self._skip(owners[address], why)

    def misses(self) -> int:
        return self._module.misses()

    def remarks(self) -> list[str]:
        held = len(self._module.entry_only)
        return [f"Another tool's trampoline holds {held} functions, so their returns are not seen."] * bool(
            held
        )

    def close(self) -> None:
        self._module.close()
        super().close()


class Kprobe(Backend):
    name = "kprobe"
    description = "one kprobe for each function: slow to start and to remove"

    @classmethod
    def obstacle(cls, btf: Btf) -> str:
        try:
            bpf.kprobe_event_type()
        except OSError:
            return "the kernel was built without CONFIG_KPROBE_EVENTS"
        return ""

    def attach(self, probes: Sequence[Probe]) -> None:
        self._links.allow_many()
        event_type, mask = bpf.kprobe_event_type(), role_mask(probes)
        programs: dict[tuple[str, int], int] = {}
        ordered = sorted(self._without_silent_frees(probes), key=self._urgency)
        for done, probe in enumerate(ordered):
            if self.interrupted():
                self._skip(probe, "attaching was interrupted")
                continue
            if done % 25 == 0:
                self.progress(f"attaching kprobes: {done:,} of {len(ordered):,}")
            position = _fast_position(probe)
            template = "kprobe_any" if position is None else f"kprobe_fast_{position}"
            for phase in (AFTER, BEFORE) if probe.wants_return else (ENTRY,):
                if (template, phase) not in programs:
                    target = bpf.Target(bpf.PROG_KPROBE)
                    programs[template, phase] = self._templates.load(
                        template, target, ROLES=mask, PHASE=phase
                    )
                try:
                    for symbol in probe.function.symbols:
                        program = programs[template, phase]
                        self._links.add(
                            bpf.link_kprobe(program, event_type, symbol.address, probe.cookie, phase == AFTER)
                        )
                except OSError as error:
                    self._skip(probe, f"the kernel refused a kprobe on it ({error.strerror})")

    @staticmethod
    def _urgency(probe: Probe) -> tuple[bool, bool]:
        return probe.role == "PLAIN", not probe.function.name.startswith(roles.MOST_USEFUL)

    def close(self) -> None:
        self._links.close_in_background()


# In the order of preference. The module is only ever there because somebody loaded it for this.
ALL: tuple[type[Backend], ...] = (Module, TracingMulti, KprobeMulti, Kprobe)


def choose(name: str, templates: Templates, btf: Btf, links: Links, notify: Callable[[str], None]) -> Backend:
    if name != "auto" and name not in BACKENDS:
        raise UsageError(f"There is no back end {name!r}. Choose auto, {', '.join(BACKENDS)}.")
    if read_text(trampoline.FTRACE_ENABLED).strip() == "0":
        raise CannotTrace(
            "ftrace is switched off, so no probe would run. Run `sysctl kernel.ftrace_enabled=1`."
        )
    if not btf.find("bpf_loop", FUNC):
        raise CannotTrace(
            f"Linux {os.uname().release} is too old: pktrace needs 5.18 or later. Try pwru there."
        )
    obstacles = []
    for backend in (backend for backend in ALL if name in ("auto", backend.name)):
        if obstacle := backend.obstacle(btf):
            obstacles.append(f"{backend.name}: {obstacle}")
            continue
        try:
            return backend(templates, btf, links)
        except CannotTrace as error:
            if name != "auto":
                raise
            notify(f"{error} Another back end is used.")
    raise CannotTrace(f"No back end can be used here ({'; '.join(obstacles)}). See `pktrace doctor`.")
