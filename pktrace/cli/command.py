"""The command after --."""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import Sequence

from pktrace.session.status import say

_NOT_FOUND, _NOT_RUNNABLE = 127, 126  # as in the shell


class Command:
    def __init__(self, argv: Sequence[str], *, stdout_to_stderr: bool) -> None:
        self.argv = list(argv)
        self.exit_code: int | None = None
        self.killed_by: int | None = None
        self._stdout_to_stderr = stdout_to_stderr
        self._pid: int | None = None

    @property
    def running(self) -> bool:
        return self._pid is not None and self.exit_code is None

    def start(self) -> None:
        try:
            self._pid = os.posix_spawnp(
                self.argv[0],
                self.argv,
                os.environ,
                file_actions=[(os.POSIX_SPAWN_DUP2, 2, 1)] if self._stdout_to_stderr else [],
                setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),  # Python ignores these
            )
        except (OSError, ValueError) as error:
            missing = not isinstance(error, OSError) or isinstance(error, FileNotFoundError)
            self.exit_code = _NOT_FOUND if missing else _NOT_RUNNABLE
            reason = "there is no such command" if missing else getattr(error, "strerror", "")
            say(f"Cannot run {self.argv[0]!r}: {reason}. For a line of shell, write -- sh -c '...'.")

    def poll(self) -> None:
        """Notes the exit code if the command has ended. Safe from a signal handler."""
        if self._pid is None or self.exit_code is not None:
            return
        with contextlib.suppress(ChildProcessError):  # a signal handler has reaped it meanwhile
            pid, status = os.waitpid(self._pid, os.WNOHANG)
            if pid:
                code = os.waitstatus_to_exitcode(status)
                self.killed_by = -code if code < 0 else None
                self.exit_code = 128 - code if code < 0 else code

    def wait(self) -> None:
        while self._pid is not None and self.exit_code is None:
            with contextlib.suppress(ChildProcessError):
                os.waitid(os.P_PID, self._pid, os.WEXITED | os.WNOWAIT)
            self.poll()

    def send(self, number: int) -> None:
        if self._pid is not None and self.exit_code is None:
            with contextlib.suppress(OSError):  # it has just ended, or has become another user's
                os.kill(self._pid, number)
