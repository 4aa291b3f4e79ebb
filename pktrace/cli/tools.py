"""The arguments of the commands that share no option with a trace."""

from __future__ import annotations

from argparse import ArgumentParser
from pathlib import Path

from pktrace.cli import values
from pktrace.cli.values import checked
from pktrace.collect.request import BACKENDS, Limit


def _doctor(parser: ArgumentParser) -> None:
    parser.description = "Says what this host can do, and how to get the rest."


def _functions(parser: ArgumentParser) -> None:
    parser.description = "Lists the kernel's functions that take an skb."
    parser.add_argument(
        "glob", nargs="?", default="*", metavar="GLOB", help="such as 'ip_*', or a module's name"
    )
    parser.add_argument(
        "--attach", action="store_true", help="also attach for a moment, to see what the kernel refuses"
    )
    parser.add_argument(
        "--backend", choices=("auto", *BACKENDS), default="auto", help="the back end for --attach"
    )
    parser.add_argument("--json", action="store_true", help="one object per line")


def _watch(parser: ArgumentParser) -> None:
    parser.description = "Explains a dropped packet or a failed connection the first time that it happens."
    add, seconds = parser.add_argument, checked(values.seconds)
    add("words", nargs="*", metavar="FILTER", help="only faults of these packets")
    add("--json", action="store_true", help="JSON lines")
    add(
        "--metrics",
        type=checked(values.listening_address),
        metavar="[ADDRESS:]PORT",
        help=f"serve counters for Prometheus; on {values.LOOPBACK} unless an address is given",
    )
    add(
        "--keep",
        type=checked(values.not_empty),
        metavar="DIR",
        help="leave a recording for each finding there",
    )
    add(
        "--keep-size",
        type=checked(values.size),
        metavar="SIZE",
        help="the total size of those recordings (default 100M)",
    )
    add("--duration", type=seconds, metavar="SECONDS", help="stop after this long")
    add("--ready-file", type=checked(values.not_empty), metavar="PATH", help="created once drops are counted")
    add(
        "--budget",
        type=checked(Limit(0, 100).parse),
        default=10,
        metavar="PERCENT",
        help="the most of the time that it may trace (default 10); 0 never traces",
    )
    add(
        "--revisit",
        type=seconds,
        default=60.0,
        metavar="SECONDS",
        help="trace a known drop again after this long (default 60)",
    )
    add("--backend", choices=("auto", *BACKENDS), default="auto", help="the back end for its traces")
    add("--unit", action="store_true", help="print a systemd unit, and exit")
    add("--daemonset", action="store_true", help="print a DaemonSet that watches so on every node, and exit")
    add("--image", metavar="REF", help="pktrace's image for the DaemonSet; or set PKTRACE_IMAGE")
    add("--debug", action="store_true", help="print a traceback after an internal error")


def _diff(parser: ArgumentParser) -> None:
    parser.description = (
        "Shows the faults that only one of two recordings has, and where the paths part. "
        "Exits 0 if the recordings are alike, 1 if they differ, 2 if one cannot be read, "
        "and 4 if no difference was found but something could not be compared."
    )
    parser.add_argument("good", metavar="GOOD", help="a recording or a capture from when it worked")
    parser.add_argument("bad", metavar="BAD", help="one from when it did not")
    parser.add_argument("-f", "--filter", metavar="EXPR", help="compare only the packets that match")
    parser.add_argument("--all-drops", action="store_true", help="compare routine drops too")
    parser.add_argument("--json", action="store_true", help="JSON instead of text")
    parser.add_argument("--color", choices=("auto", "always", "never"), default="auto", help="when to colour")


def _kmod(parser: ArgumentParser) -> None:
    parser.description = (
        "Manages the global trampoline module, the fastest back end on Linux 6.1 to 6.12. "
        "pktrace uses it when it is loaded, and never loads it by itself."
    )
    actions = parser.add_subparsers(title="actions", dest="action", required=True, metavar="ACTION")
    builder = actions.add_parser("build", help="compile the module, and print its path")
    builder.add_argument(
        "--headers", type=Path, metavar="DIR", help="a kernel's build folder (default: the running kernel's)"
    )
    builder.add_argument(
        "--output",
        type=Path,
        metavar="DIR",
        help="where to put it (default: under /var/lib/pktrace/kmod for root, else under ~/.cache)",
    )
    loader = actions.add_parser("load", help="load the module")
    loader.add_argument(
        "file", nargs="?", type=Path, metavar="FILE", help="default: what root built, or else DKMS's"
    )
    actions.add_parser("unload", help="unload the module, unless it is in use")
    actions.add_parser("status", help="say whether it is loaded and in use; exits 3 if it cannot be used")
    actions.add_parser("source", help="print the folder of its source, for `dkms add`")


def _completion(parser: ArgumentParser) -> None:
    parser.description = (
        'Prints a script that completes commands and options. Put eval "$(pktrace completion bash)" into '
        "~/.bashrc, the same for zsh into ~/.zshrc after compinit, or `pktrace completion fish | source` "
        "into ~/.config/fish/config.fish. The Debian package installs all three."
    )
    parser.add_argument("shell", choices=("bash", "zsh", "fish"), help="the shell that will read it")


DECLARE = {
    "doctor": _doctor,
    "functions": _functions,
    "watch": _watch,
    "diff": _diff,
    "kmod": _kmod,
    "completion": _completion,
}
