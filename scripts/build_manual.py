"""Writes a manual page for each command into a folder, from its parser: python -m scripts.build_manual FOLDER

It needs argparse-manpage, which scripts/build-deb fetches.
"""

from __future__ import annotations

import sys
from importlib import import_module
from itertools import groupby
from pathlib import Path

from pktrace.cli import help
from pktrace.cli.options import COMMANDS
from pktrace.cli.parser import parser_of
from pktrace.version import VERSION

_SUMMARIES = {"trace": "show where each packet went in the kernel, what became of it, and why", **COMMANDS}
_FILES = {
    "/etc/default/pktrace-watch": "PKTRACE_WATCH_OPTIONS, the filter and options of pktrace-watch.service",
    "/var/lib/pktrace": "the recordings that this service keeps, and the builds of pktrace kmod",
    "/run/pktrace": "a cache of the kernel's functions",
    "/usr/share/doc/pktrace": "the whole manual, which starts at README.md",
}


def _escaped(text: str) -> str:
    """So that an example can be pasted: roff would print typographic hyphens and quotes."""
    return text.replace("\\", "\\e").replace("-", "\\-").replace("'", "\\(aq").replace("`", "\\(ga")


def _verbatim(lines: list[str]) -> str:
    return "\n".join([".nf", *map(_escaped, lines), ".fi"])


def _prose(text: str) -> str:
    """In the help, an indented line is an example or a row of a table."""
    parts = []
    for paragraph in text.split("\n\n"):
        for is_indented, group in groupby(paragraph.splitlines(), lambda line: line.startswith(" ")):
            lines = list(group)
            parts.append(_verbatim(lines) if is_indented else _escaped("\n".join(lines)))
        parts.append(".PP")
    return "\n".join(parts[:-1])


def _list(entries: dict[str, str]) -> str:
    return "\n".join(f".TP\n\\fB{_escaped(name)}\\fR\n{_escaped(text)}" for name, text in entries.items())


def page(command: str) -> str:
    parser = parser_of(command)
    manual = import_module("argparse_manpage.manpage").Manpage(parser, format="single-commands-section")
    manual.prog = parser.prog.replace(" ", "-")
    manual.description = _SUMMARIES[command]
    manual.source, manual.manual = f"pktrace {VERSION}", "User Commands"
    if command in help.INTRODUCTIONS:
        description, _, usage = help.INTRODUCTIONS[command].partition("\n\nUsage: ")
        manual.add_section("synopsis", "=", _verbatim([line.strip() for line in usage.splitlines()]))
        manual.add_section("description", "=", _prose(description))
    if command == "trace":
        commands = {f"pktrace-{name}(1)": text for name, text in COMMANDS.items()}
        manual.add_section("commands", "=", _list(commands))
        manual.add_section("exit status", "=", _verbatim(help.EXIT_CODES.splitlines()[1:]))
        manual.add_section("files", "=", _list(_FILES))
    else:
        manual.add_section("see also", "=", ".BR pktrace (1)")
    header, _, body = str(manual).partition("\n")
    return f"{header}\n.nh\n.ad l\n{body}"  # no option is hyphenated


if __name__ == "__main__":
    for name in _SUMMARIES:
        Path(sys.argv[1], "pktrace.1" if name == "trace" else f"pktrace-{name}.1").write_text(page(name))
