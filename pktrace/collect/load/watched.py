"""--pid: tells the kernel which processes to watch. From then on bpf/processes.h keeps the list itself."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

from pktrace import abi
from pktrace.collect.load.links import Links
from pktrace.collect.load.memory import Shared
from pktrace.collect.load.templates import Templates
from pktrace.collect.request import Request
from pktrace.errors import CannotTrace, UsageError
from pktrace.kernel import bpf, processes
from pktrace.kernel.btf import FUNC, Btf
from pktrace.subsystems.transport import holders

if TYPE_CHECKING:
    from pktrace.collect.backends.base import Backend


def _key(pid: int) -> bytes:
    return pid.to_bytes(4, "little")


def _find(pid: int) -> processes.Process:
    if found := processes.running(pid):
        return found
    raise UsageError(
        f"There is no running process {pid} on {os.uname().nodename}. Give a pid as `ps` shows it there; "
        "to trace a command from its start, use `pktrace why -- COMMAND`."
    )


class Watched:
    def __init__(self, request: Request) -> None:
        """Raises UsageError for a process that is not there."""
        if not processes.is_proc_ours():
            raise CannotTrace(
                "/proc shows another PID namespace than pktrace's own, so it cannot tell which process a pid "
                "means. Mount this namespace's, as `unshare --mount-proc` does."
            )
        self._named = list(dict.fromkeys(map(_find, request.pids)))
        self._parent = None if request.children_of is None else _find(request.children_of)
        self._may_end = not self._parent and not request.marks_owned
        self._unwatched = 0

    @property
    def description(self) -> str:
        parts = [f"pid {each.pid} ({each.name})" for each in self._named]
        return " or ".join(parts + ["the processes that pktrace starts"] * bool(self._parent))

    def attach(
        self, templates: Templates, btf: Btf, backend: Backend, links: Links, shared: Shared
    ) -> list[str]:
        """The hooks come first, so that nothing falls between them and the lists. Returns notices."""
        self._map, self._shared = templates.object.map_fd("watched"), shared
        templates.note_pid_namespace()
        try:
            for name, template in ((holders.EXITED, "on_exit"), (holders.FORKED, "on_fork")):
                program = templates.load(template, bpf.Target(bpf.PROG_RAW_TRACEPOINT))
                links.add(bpf.link_tracepoint(program, name, 0))
            self._list_processes()
            notices = self._hook_ports(btf, backend)
            files = btf.find(holders.EACH_OPEN_FILE, FUNC)
            target = bpf.Target(bpf.PROG_TRACING, bpf.TRACE_ITER, files.id if files else 0)
            # Ours last: a socket that they share with others is theirs.
            for is_ours in (False, True):
                bpf.iterate(templates.load("at_open_file", target, COOKIE=is_ours))
        except bpf.Rejected:
            raise
        except OSError as error:
            raise CannotTrace(
                f"The kernel refused a probe that following a process needs: {error.strerror}. "
                "Filter on its ports instead."
            ) from None
        return notices

    @staticmethod
    def _hook_ports(btf: Btf, backend: Backend) -> list[str]:
        notices = []
        for name, what in holders.TAKE_A_PORT.items():
            with contextlib.suppress(OSError):
                if function := btf.find(name, FUNC):
                    backend.attach_exits("after_taking_port", {function.id: 1})
                    continue
            notices.append(
                f"This kernel's {name} cannot be probed, so new {what} are not seen, "
                "and what comes to them is shown only once the process has replied."
            )
        return notices

    def _list_processes(self) -> None:
        if self._parent:
            bpf.update_map(self._map, _key(self._parent.pid), _key(abi.WATCH_CHILDREN))
        listed: set[int] = set()
        new = {each.pid for each in self._named if each.is_running()}
        while new:  # one may have forked just before it was entered
            for pid in new:
                bpf.update_map(self._map, _key(pid), _key(abi.WATCH_PROCESS))
                if not processes.running(pid):
                    bpf.delete_from_map(self._map, _key(pid), missing_ok=True)
            listed |= new
            new = processes.descendants(listed, without=os.getpid()) - listed

    def news(self) -> Iterator[str]:
        if (unwatched := self._shared.counter("unwatched")) and not self._unwatched:
            self._unwatched = unwatched
            yield (
                f"There was no room to watch {unwatched:,} of the new processes, so their packets "
                "are missing. Give the pid of a process with fewer descendants."
            )
        if self._may_end and bpf.is_empty(self._map, 4):
            self._may_end = False
            yield (
                f"No process is left of {self.description}. "
                "Only what still comes to its connections and ports is shown from now on."
            )
