"""What ends a trace from outside: signals, the clock, and the command's exit."""

from __future__ import annotations

import os
import signal
import threading
import time
from typing import Any, Callable

from pktrace.cli.command import Command

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
# timeout(1) and sudo deliver one signal twice, which must not count as a second Ctrl-C.
_DUPLICATE_SECONDS = 1.0
_WATCH_SECONDS = 1.0
_WAKE_SIGNAL, _WAKE_SECONDS = signal.SIGURG, 0.05


class Interrupted(BaseException):
    """A signal came before tracing was on."""


class _Waker:
    """Makes sure that handlers get to run.

    Python runs them between bytecodes of the main thread. A signal that comes just before that thread
    blocks, or that goes to another thread, would wait for the next packet, which may never come.
    """

    def __init__(self) -> None:
        self._awake = False
        reading, self._writing = os.pipe()
        os.set_blocking(self._writing, False)
        signal.signal(_WAKE_SIGNAL, self._on_wake)
        self._previous = signal.set_wakeup_fd(self._writing, warn_on_full_buffer=False)
        threading.Thread(target=self._watch, args=(reading, threading.get_ident()), daemon=True).start()

    def close(self) -> None:
        signal.set_wakeup_fd(self._previous)
        os.close(self._writing)

    def _on_wake(self, _number: int, _frame: object) -> None:
        self._awake = True

    def _watch(self, reading: int, main_thread: int) -> None:
        while numbers := os.read(reading, 256):
            self._awake = set(numbers) == {_WAKE_SIGNAL}
            while not self._awake:
                signal.pthread_kill(main_thread, _WAKE_SIGNAL)
                time.sleep(_WAKE_SECONDS)
        os.close(reading)


class Signals:
    """The handlers, installed for the length of a `with` block.

    `stop` gets the reason. `unblock` is called every second after a signal, to free a write that hangs.
    """

    def __init__(
        self, command: Command | None, stop: Callable[[str], None], unblock: Callable[[], None]
    ) -> None:
        self.received: int | None = None
        self._command = command
        self._stop = stop
        self._unblock = unblock
        self._armed = False
        self._waker: _Waker | None = None
        self._received_at = 0.0
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Signals:
        handlers = {signal.SIGALRM: self._on_alarm, **dict.fromkeys(_STOP_SIGNALS, self._on_stop_signal)}
        if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # nohup
            del handlers[signal.SIGHUP]
        if self._command:
            handlers[signal.SIGCHLD] = self._on_child
        self._previous = {number: signal.signal(number, handler) for number, handler in handlers.items()}
        return self

    def __exit__(self, *_: object) -> None:
        signal.setitimer(signal.ITIMER_REAL, 0)
        if self._waker:
            self._waker.close()
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def arm(self, duration: float | None = None) -> None:
        """From now on a signal ends the trace in good order. Until now it raised Interrupted."""
        self._armed = True
        self._waker = self._waker or _Waker()
        if duration:
            signal.setitimer(signal.ITIMER_REAL, duration)

    def check_command(self) -> None:
        if self._command:
            self._command.poll()
            if self._command.exit_code is not None:
                self._stop("command")

    def _on_child(self, _number: int, _frame: object) -> None:
        self.check_command()

    def _on_alarm(self, _number: int, _frame: object) -> None:
        if self.received:
            self._unblock()
        else:
            self._stop("duration")

    def _on_stop_signal(self, number: int, _frame: object) -> None:
        first = self.received is None
        if not first and time.monotonic() - self._received_at < _DUPLICATE_SECONDS:
            return
        self.received, self._received_at = number, time.monotonic()
        if not self._armed:
            raise Interrupted
        if self._command and self._command.running:
            # The terminal has sent its Ctrl-C to the command too.
            if not (first and number == signal.SIGINT and _in_foreground()):
                self._command.send(number)
        elif not first:
            signal.signal(number, signal.SIG_DFL)
            os.kill(os.getpid(), number)
        self._stop("signal")
        signal.setitimer(signal.ITIMER_REAL, _WATCH_SECONDS, _WATCH_SECONDS)


def _in_foreground() -> bool:
    """Whether this process leads the terminal's foreground job, as when a shell started it."""
    try:
        terminal = os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        return False
    try:
        return os.tcgetpgrp(terminal) == os.getpgrp() == os.getpid()
    except OSError:
        return False
    finally:
        os.close(terminal)
