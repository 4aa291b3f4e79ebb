"""One collector in another process, and the pipes to it."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import re
import select
import subprocess
import time
from collections.abc import Iterator

from pktrace.collect.request import Request
from pktrace.errors import CannotTrace, PktraceError, TraceBroke
from pktrace.session.launch import HANDSHAKE_PREFIX, OLDEST_PYTHON, Launch, bundle, has_terminal
from pktrace.stream.framing import Decoder
from pktrace.stream.records import Record
from pktrace.typed import Malformed, plain

REMOTE_TIMEOUT_SECONDS = 120.0  # a remote collector exits after this long without a message
CONNECT_SECONDS = 120.0  # without a terminal; at one, a person may be typing a password
_EXIT_SECONDS = 5.0
_KEPT_BYTES = 1 << 12
_READ_SIZE = 1 << 18
_HANDSHAKE = re.compile(re.escape(HANDSHAKE_PREFIX.encode()) + rb" ([a-z0-9 -]+)(\r?)\n")
# A Ctrl-C goes to the whole job, and the transport must outlive it to bring the last records. It cannot
# have a session of its own, because it may need the terminal to ask for a password.
_IGNORING_SIGNALS = ("/bin/sh", "-c", 'trap "" INT TERM HUP; exec "$@"', "sh")


class Child:
    def __init__(self, launch: Launch) -> None:
        self.launch = launch
        self.ended = False  # END or ERROR was received
        self._decoder = Decoder()
        self._stderr_tail = b""
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(
            [*_IGNORING_SIGNALS, *launch.argv], stdin=pipe, stdout=pipe, stderr=pipe, bufsize=0
        )
        assert self._process.stdin and self._process.stdout and self._process.stderr
        self._stdin = self._process.stdin
        self.stdout = self._process.stdout
        self.stderr = self._process.stderr

    def connect(self, request: Request) -> None:
        """Returns once the collector has its request."""
        self._send(self.launch.script)
        self._await_hello()
        if self.launch.remote:
            self._send(bundle())
            request = dataclasses.replace(request, cache=False)  # nothing stays on a remote host
        patience = REMOTE_TIMEOUT_SECONDS if self.launch.remote else None
        self.order(request=plain(request, tagged=True), patience=patience)

    def order(self, **content: object) -> None:
        """A short message is a single write, so those of threads and signal handlers do not interleave."""
        self._send(json.dumps(content).encode() + b"\n")

    def read_records(self) -> Iterator[Record]:
        """What has arrived, for when `stdout` is readable."""
        data = self.stdout.read(_READ_SIZE)
        if not data:
            raise TraceBroke(self._lost())
        self._decoder.feed(data)
        try:
            for _, record in self._decoder.frames():
                yield record
        except Malformed as damage:
            raise TraceBroke(
                f"The stream from {self.launch.label} is damaged: {damage}. "
                "The transport must pass bytes unchanged, with no terminal in between."
            ) from None

    def read_stderr(self) -> None:
        """For when `stderr` is readable. Closes it at its end."""
        data = self.stderr.read(_READ_SIZE)
        self._stderr_tail = (self._stderr_tail + data)[-_KEPT_BYTES:]
        if not data:
            self.stderr.close()

    def close_pipes(self) -> None:
        self._stdin.close()
        self.stdout.close()

    def close(self, *, wait_for_detach: bool) -> None:
        self.close_pipes()
        self.stderr.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_SECONDS if wait_for_detach else 0.2)
        with contextlib.suppress(PermissionError, subprocess.TimeoutExpired):  # sudo may be root's
            self._process.kill()
            self._process.wait(_EXIT_SECONDS)

    def _send(self, data: bytes) -> None:
        rest = memoryview(data)
        # If the process has exited, the next read reports that, with the reason.
        with contextlib.suppress(BrokenPipeError, ValueError):
            while rest:
                rest = rest[self._stdin.write(rest) :]

    def _await_hello(self) -> None:
        deadline = None if has_terminal() else time.monotonic() + CONNECT_SECONDS
        received = b""
        while True:
            timeout = None if deadline is None else max(deadline - time.monotonic(), 0)
            pipes = [pipe for pipe in (self.stdout, self.stderr) if not pipe.closed]
            readable = select.select(pipes, [], [], timeout)[0]
            if not readable:
                raise self._failed(f"there was no answer in {CONNECT_SECONDS:.0f} seconds")
            if self.stderr in readable:
                self.read_stderr()
                if _HANDSHAKE.search(self._stderr_tail):
                    self._stderr_tail = b""
                    self._give_password()
            if self.stdout in readable:
                if not (data := self.stdout.read(_READ_SIZE)):
                    raise self._failed(self._exit_text())
                received = received[-_KEPT_BYTES:] + data
                if found := _HANDSHAKE.search(received):
                    received = received[found.end() :]
                    if self._is_hello(found[1].decode().split(), through_terminal=bool(found[2])):
                        return

    def _is_hello(self, words: list[str], *, through_terminal: bool) -> bool:
        label = self.launch.label
        remedy = f"Install Python {'.'.join(map(str, OLDEST_PYTHON))} or newer there. {CannotTrace.ONE_FILE}"
        if through_terminal:
            raise CannotTrace(f"{label} runs on a terminal, which would damage the stream. Leave out its -t.")
        if words == ["password"]:
            self._give_password()
            return False
        if len(words) != 4 or not (words[2] + words[3]).isdigit():
            raise CannotTrace(f"{label} has no python3. {remedy}")
        _, system, major, minor = words
        if system != "linux":
            raise CannotTrace(f"{label} runs {system}, and only Linux can be traced.")
        if (int(major), int(minor)) < OLDEST_PYTHON:
            raise CannotTrace(f"{label} has Python {major}.{minor}. {remedy}")
        return True

    def _give_password(self) -> None:
        if not has_terminal():
            raise CannotTrace(
                f"sudo on {self.launch.label} wants a password, and there is no terminal to ask for it on. "
                "Run pktrace from a terminal, log in as root, or give the user NOPASSWD in sudoers."
            )
        import getpass

        try:
            self._send(getpass.getpass(f"Password for sudo on {self.launch.label}: ").encode() + b"\n")
        except EOFError:
            raise CannotTrace(f"sudo on {self.launch.label} wants a password, and none was given.") from None

    def _failed(self, how: str) -> PktraceError:
        stderr = self._quote_stderr()
        if self.launch.remote:
            check = " ".join(word for word in self.launch.argv[:-1] if not word.startswith("-o"))
            advice = self.launch.advice or f"Check that this prints 0: echo sudo id -u | {check} sh"
            return CannotTrace(f"Cannot start a collector on {self.launch.label}: {how}.{stderr}\n{advice}")
        if self._process.poll() == CannotTrace.exit_code:  # the one file has said why; sudo's own code is 1
            return CannotTrace(f"Cannot start the collector.{stderr}")
        if self.launch.argv[0] == "sudo":
            return CannotTrace(
                f"Tracing needs root, and sudo did not grant it.{stderr}\nRun pktrace as root, or from a "
                "terminal where sudo can ask for a password, or give the user NOPASSWD in sudoers."
            )
        return TraceBroke(f"Cannot start the collector: {how}.{stderr}")

    def _lost(self) -> str:
        what = f"The link to {self.launch.label} dropped" if self.launch.remote else "The collector died"
        return f"{what}: {self._exit_text()}. What arrived until then is intact.{self._quote_stderr()}"

    def _exit_text(self) -> str:
        try:
            code = self._process.wait(1)
        except subprocess.TimeoutExpired:
            return "its output was closed"
        name = os.path.basename(self.launch.argv[0])
        return f"{name} was killed by signal {-code}" if code < 0 else f"{name} exited with code {code}"

    def _quote_stderr(self) -> str:
        if not self.stderr.closed and select.select([self.stderr], [], [], 0)[0]:
            self.read_stderr()
        lines = self._stderr_tail.decode(errors="replace").strip().splitlines()[-8:]
        return "".join(f"\n  {line}" for line in lines)
