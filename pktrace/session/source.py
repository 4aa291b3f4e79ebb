"""Where a live trace's records come from: a collector in this process, or other hosts."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Callable, NamedTuple

from pktrace.collect.request import Request
from pktrace.errors import UsageError
from pktrace.stream.framing import Tagged
from pktrace.stream.records import Order

Progress = Callable[[str], None]


class Host(NamedTuple):
    """Another machine. `transport` runs the command appended to it there, with stdin and stdout joined."""

    label: str
    transport: tuple[str, ...]
    is_ssh: bool = False  # and nothing else, so SSH_CONNECTION names the connection there

    @classmethod
    def over_ssh(cls, destination: str) -> Host:
        # A terminal would mangle the stream. The keep-alives turn a silent link into an error.
        options = ("-T", "-oServerAliveInterval=10", "-oRemoteCommand=none", "-oClearAllForwardings=yes")
        if destination.startswith("-"):
            raise UsageError(
                f"{destination} is not a host. For ssh's options, write --via 'ssh OPTIONS HOST'."
            )
        return cls(destination, ("ssh", *options, "--", destination), is_ssh=True)

    @classmethod
    def via(cls, command: str) -> Host:
        """`command` is split into words as a shell would, but no shell runs it."""
        import shlex

        try:
            words = shlex.split(command)
        except ValueError as error:
            raise UsageError(f"Cannot read the command {command!r}: {error}. Check its quotes.") from None
        if not words or not words[0]:
            raise UsageError("The transport's command is empty. Give one, such as 'docker exec -i NAME'.")
        return cls(f"'{command}'", tuple(words))


class InProcess:
    """A collector in this thread: the quickest to start, and the smallest. Children has the same methods."""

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

    def ask(self, _host: int, order: Order) -> None:
        self._collector.ask(order)

    def release(self, _host: int) -> None:
        self._collector.release()

    def hurry(self, seconds: float) -> None:
        self._collector.hurry(seconds)

    def sync(self) -> int:
        return self._collector.sync()
