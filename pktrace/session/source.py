"""Where a live trace's records come from."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from typing import Callable, NamedTuple, Protocol

from pktrace.collect.request import Request
from pktrace.errors import UsageError
from pktrace.stream.framing import Tagged

Progress = Callable[[str], None]

_CAP_SYS_ADMIN, _CAP_PERFMON, _CAP_BPF = 1 << 21, 1 << 38, 1 << 39


class Host(NamedTuple):
    """Another machine. `transport` runs the command appended to it there, with stdin and stdout joined."""

    label: str
    transport: tuple[str, ...]

    @classmethod
    def over_ssh(cls, destination: str) -> Host:
        # A terminal would mangle the stream. The keep-alives turn a silent link into an error.
        options = ("-T", "-oServerAliveInterval=10", "-oRemoteCommand=none", "-oClearAllForwardings=yes")
        if destination.startswith("-"):
            raise UsageError(
                f"{destination} is not a host. For ssh's options, write --via 'ssh OPTIONS HOST'."
            )
        return cls(destination, ("ssh", *options, "--", destination))

    @classmethod
    def via(cls, command: str) -> Host:
        """`command` is split into words as a shell would, but no shell runs it."""
        import shlex

        try:
            words = shlex.split(command)
        except ValueError as error:
            raise UsageError(f"Cannot read the command {command!r}: {error}. Check its quotes.") from None
        if not words or not words[0]:
            raise UsageError("The transport's command is empty. Give one, such as 'kubectl exec -i POD --'.")
        return cls(f"'{command}'", tuple(words))


class Source(Protocol):
    """One or more collectors. Entering starts them, or raises; leaving ends them.

    `stop` and `sync` mean what a Collector's do, and are safe from a signal handler or another thread.
    """

    def __enter__(self) -> Source: ...

    def __exit__(self, *exception: object) -> None: ...

    def records(self) -> Iterator[Tagged]: ...

    def stop(self, grace: bool = False) -> None: ...

    def sync(self) -> int: ...


class InProcess:
    """A collector in this thread: the quickest to start, and the smallest."""

    def __init__(self, request: Request, progress: Progress) -> None:
        from pktrace.collect.collector import GRACE_SECONDS, Collector

        self._grace_seconds = GRACE_SECONDS
        self._collector = Collector(request, progress)

    def __enter__(self) -> InProcess:
        self._collector.__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        self._collector.__exit__(None, None, None)

    def records(self) -> Iterator[Tagged]:
        for record in self._collector.records():
            yield 0, record

    def stop(self, grace: bool = False) -> None:
        self._collector.stop(self._grace_seconds if grace else 0.0)

    def sync(self) -> int:
        return self._collector.sync()


def open_source(
    request: Request,
    hosts: Sequence[Host] = (),
    *,
    in_process: bool,
    progress: Progress,
) -> Source:
    """Traces `hosts`, or else this machine: in a child process, through sudo if this one lacks the right.

    With `in_process`, no child is started unless sudo is needed.
    """
    sudo = not hosts and _needs_sudo()
    if in_process and not hosts and not sudo:
        return InProcess(request, progress)

    from pktrace.session.children import Children
    from pktrace.session.launch import far_launch, local_launch

    return Children(request, [far_launch(host) for host in hosts] or [local_launch(sudo)], progress)


def _needs_sudo() -> bool:
    """Where there is no sudo, the collector is left to say what it lacks."""
    if os.geteuid() == 0:
        return False
    import shutil

    return not _has_capabilities() and shutil.which("sudo") is not None


def _has_capabilities() -> bool:
    """Whether this process may trace, and would pass that on to a child."""
    try:
        with open("/proc/self/status", "rb") as status:
            held = next((int(line.split()[1], 16) for line in status if line.startswith(b"CapAmb:")), 0)
    except OSError:
        return False
    return bool(held & _CAP_SYS_ADMIN or (held & _CAP_PERFMON and held & _CAP_BPF))
