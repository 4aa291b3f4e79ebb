"""The hooks at which sockets fail, and the kernel's tables of those failures."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

from pktrace import abi
from pktrace.collect.load.memory import Ring, Shared
from pktrace.collect.load.templates import Templates
from pktrace.kernel import bpf
from pktrace.kernel.btf import FUNC, PTR, Btf
from pktrace.stream.records import events_in
from pktrace.subsystems.transport._failures import HOOKS, Hook

RING_BYTES = 1 << 20  # it holds a sample of every kind


class _Lacking(Exception):
    """Says why a hook cannot be used."""


class FailureHooks:
    def __init__(
        self, templates: Templates, shared: Shared, btf: Btf, stack: contextlib.ExitStack, *, has_filter: bool
    ) -> None:
        """Attaches what this kernel has. `stack` gets everything that must be closed."""
        self._templates, self._shared, self._btf, self._has_filter = templates, shared, btf, has_filter
        self._map = templates.object.map_fd
        self.ring = Ring(self._map("failure_ring"), RING_BYTES)
        stack.callback(self.ring.close)
        self._programs: dict[str, int] = {}
        lacking: dict[str, list[Hook]] = {}
        for hook in HOOKS:
            try:
                stack.callback(os.close, self._attach(hook))
            except _Lacking as error:
                lacking.setdefault(str(error), []).append(hook)
        self.notices = [
            f"This kernel {why} {', '.join(dict.fromkeys(each.name for each in hooks))}, "
            "so these are not seen: "
            f"{'; '.join(dict.fromkeys(each.shows for each in hooks))}. A trace of the flow shows them."
            for why, hooks in lacking.items()
        ]

    def _attach(self, hook: Hook) -> int:
        if not hook.is_tracepoint and self._first_argument(hook.name) != hook.takes:
            raise _Lacking("lacks")
        if hook.template not in self._programs:
            target = bpf.Target(bpf.PROG_RAW_TRACEPOINT if hook.is_tracepoint else bpf.PROG_KPROBE)
            self._programs[hook.template] = self._templates.load(
                hook.template, target, HAS_FILTER=self._has_filter
            )
        program = self._programs[hook.template]
        try:
            if hook.is_tracepoint:
                return bpf.link_tracepoint(program, hook.name, 0)
            return bpf.link_kprobe_by_name(program, hook.name, hook.at_return)
        except FileNotFoundError:  # also where the compiler has changed its arguments, and so its name
            raise _Lacking("lacks a probe for") from None
        except OSError as error:
            raise _Lacking(f"refuses ({error.strerror}) a probe on") from None

    def _first_argument(self, name: str) -> str | None:
        """The name of the struct that it points to."""
        btf = self._btf
        function = btf.find(name, FUNC)
        parameters = btf[function.size_or_type].extra[1::2] if function else ()
        pointer = btf.resolve(parameters[0]) if parameters else None
        return btf.resolve(pointer.size_or_type).name if pointer and pointer.kind == PTR else None

    def samples(self) -> Iterator[tuple[abi.FailureEvent, bytes]]:
        """Each with the key of its kind."""
        for data, _ in self.ring.batches(self.ring.end()):
            for at, size in events_in(data):
                yield abi.FAILURE_EVENT.read(data, at), data[at + size - abi.FAILURE_KIND.size : at + size]

    def tallies(self) -> dict[bytes, abi.FailureTally]:
        sizes = abi.FAILURE_KIND.size, abi.FAILURE_TALLY.size
        table: dict[bytes, bytes] = {}
        for name, entries in (
            ("failure_kinds", abi.MAX_FAILURE_KINDS),
            ("failure_places", abi.MAX_FAILURE_PLACES),
        ):
            if not bpf.is_empty(self._map(name), sizes[0]):
                table |= bpf.read_map(self._map(name), *sizes, entries)
        return {key: abi.FAILURE_TALLY.read(value) for key, value in table.items()}

    def only_count(self, key: bytes) -> None:
        with contextlib.suppress(OSError):  # the map is full
            bpf.update_map(self._map("harmless_failures"), key, b"\1")

    def forget(self, key: bytes) -> None:
        is_place = abi.FAILURE_KIND.read(key).breadth == abi.BREADTH_PLACE
        for name in ("harmless_failures", "failure_places" if is_place else "failure_kinds"):
            bpf.delete_from_map(self._map(name), key, missing_ok=True)

    def loss(self, number: int) -> abi.Loss | None:
        """The latest dropped packet with that number, unless a flood has taken its place."""
        slot = ((number ^ number >> 16) % abi.LOSS_SLOTS).to_bytes(4, "little")
        loss = abi.LOSS.read(bpf.look_up(self._map("losses"), slot, abi.LOSS.size) or bytes(abi.LOSS.size))
        return loss if loss.time and loss.number == number else None

    def attempt(self, pid: int, port: int, *, is_ipv6: bool) -> abi.Attempt | None:
        """That process's latest TCP connect to the port, unless another has taken its place."""
        slot = ((2 * (abi.CONNECT_STRIDE * pid + port) + is_ipv6) % abi.CONNECT_SLOTS).to_bytes(4, "little")
        value = bpf.look_up(self._map("attempts"), slot, abi.ATTEMPT.size)
        attempt = abi.ATTEMPT.read(value or bytes(abi.ATTEMPT.size))
        return attempt if attempt.time and (attempt.pid, attempt.port) == (pid, port) else None

    def overflow(self) -> int:
        """The failures so far for whose kind the table had no room."""
        return self._shared.counter("unclassified_failures")
