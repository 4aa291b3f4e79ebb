"""Picks the command, and turns whatever goes wrong into a message and an exit code."""

from __future__ import annotations

import gc
import os
import signal
import sys
from importlib import import_module

from pktrace.cli.options import COMMANDS, FAULT, IN_TABLE
from pktrace.cli.parser import parse
from pktrace.session.status import complain, discard_stdout


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    _fill_closed_descriptors()
    name, arguments = (argv[0], argv[1:]) if argv and argv[0] in COMMANDS else ("trace", argv)
    try:
        if name in ("trace", "report", "why"):
            gc.disable()  # until packets come: starting makes many objects and no garbage
        code = _run(name, arguments)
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


def as_kubectl_plugin() -> int:
    """`kubectl pktrace` is `pktrace --kube`. The commands that cannot run in a cluster are as they are."""
    argv = sys.argv[1:]
    if argv and argv[0] in FAULT:
        return main([argv[0], "--kube", *argv[1:]])
    if argv and argv[0] in COMMANDS:
        return main(argv)
    return main(["--kube", *argv] if argv else ["--kube", "--help"])


def _run(name: str, arguments: list[str]) -> int:
    options = parse(arguments, name)
    if name in IN_TABLE and (options.help or options.help_all):
        from pktrace.cli import help

        short = help.KUBE if options.kube else help.SHORT
        print(short if name == "trace" and not options.help_all else help.full(name))
        return 0
    code: int = import_module(f"pktrace.cli.{name}").main(options)
    return code


def _fill_closed_descriptors() -> None:
    """If stdout is closed, the next file to be opened becomes descriptor 1 and gets the text too."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
