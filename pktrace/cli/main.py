"""Picks the command, and turns whatever goes wrong into a message and an exit code."""

from __future__ import annotations

import contextlib
import gc
import os
import signal
import sys
from importlib import import_module

from pktrace.cli.options import COMMANDS
from pktrace.errors import PktraceError, TraceBroke
from pktrace.session.outlet import discard_stdout, say


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    _fill_closed_descriptors()
    name, arguments = (argv[0], argv[1:]) if argv and argv[0] in COMMANDS else ("trace", argv)
    try:
        if name == "trace":
            gc.disable()  # until tracing is on: starting makes many objects and no garbage
        code: int = import_module(f"pktrace.cli.{name}").main(arguments)
        if sys.stdout:
            sys.stdout.flush()
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        discard_stdout()
        return 0
    except Exception as error:
        return complain(error, debug="--debug" in argv)
    finally:
        gc.enable()
    return code


def complain(error: Exception, *, debug: bool = False) -> int:
    """Says what went wrong, and returns the exit code for it."""
    if isinstance(error, PktraceError):
        say(str(error))
        return error.exit_code
    if debug or os.environ.get("PKTRACE_DEBUG"):
        import traceback

        say("".join(traceback.format_exception(type(error), error, error.__traceback__)))
    if isinstance(error, OSError) and error.strerror:
        say(f"{error.strerror}{f': {error.filename}' if error.filename else ''}. The output is incomplete.")
        with contextlib.suppress(OSError):
            sys.stdout.flush()
        discard_stdout()
    else:
        say(f"Internal error: {error!r}. This is a bug: run again with PKTRACE_DEBUG=1 and report it.")
    return TraceBroke.exit_code


def _fill_closed_descriptors() -> None:
    """A recording that was opened as descriptor 1 would get the text too."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
