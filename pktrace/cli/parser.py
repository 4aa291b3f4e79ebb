"""From the words of a command line to checked options."""

from __future__ import annotations

import argparse
import contextlib
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any, Callable, NoReturn

from pktrace.cli import values
from pktrace.cli.options import (
    GROUPS,
    IN_TABLE,
    KUBECTL,
    OPTIONS,
    REPLACED,
    REPORT,
    TCPDUMP,
    Option,
    options_of,
)
from pktrace.errors import UsageError

_BY_FLAG = {flag: option for option in options_of("trace") for flag in option.flags}
_STDOUT = "-"
_NAMESPACE = "[a-z0-9][a-z0-9-]*"
_FOR_KUBE = ("node", "image", "namespace", "context", "kubeconfig")
_WORDS_IN_A_TIME = 6  # as `date` prints one
_RUN_COMMANDS = ("trace", "fault", "why")
_REFUSALS = {
    "why": "why picks its own packets on this host, so it cannot take {}. See pktrace why --help.",
    "report": "{} acts while tracing, so report cannot take it. Give it when you make the recording.",
    "probe": "probe traces its own packet on this host, so it cannot take {}. See pktrace probe --help.",
}


class Parser(argparse.ArgumentParser):
    """Raises UsageError, which names the command that shows the help."""

    def __init__(self, prog: str, **settings: Any) -> None:
        # A fixed width spares argparse from importing shutil to measure the terminal.
        formatter = partial(argparse.HelpFormatter, width=80)
        super().__init__(prog, allow_abbrev=False, formatter_class=formatter, **settings)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message.removeprefix('argument ')}. See {_manual(self.prog)}.")


def parser_of(command: str) -> Parser:
    """That of "trace" or of one of COMMANDS. The completions and the manual pages are made from it too."""
    parser = Parser(
        "pktrace" if command == "trace" else f"pktrace {command}", add_help=command not in IN_TABLE
    )
    if command not in IN_TABLE:
        from pktrace.cli.tools import DECLARE

        DECLARE[command](parser)
        return parser
    for title, options in GROUPS.items():
        group = parser.add_argument_group(title)
        for option in options:
            if _is_known(option, command):
                listed = option.is_listed_for(command)
                text = option.explanation.replace("%", "%%") if listed else argparse.SUPPRESS
                group.add_argument(*option.flags, help=text, **_settings(option))
    return parser


def _is_known(option: Option, command: str) -> bool:
    """A trace's options are parsed for every command of the table, so that a refusal can give the reason."""
    return "trace" in option.of or option.is_of(command)


def _settings(option: Option) -> dict[str, Any]:
    if (name := option.value_name) is None:
        return {"action": "store_true"}
    action, default = ("extend", []) if option.repeats else ("store", option.default)
    choices = option.choices or None
    return {
        "action": action,
        "default": default,
        "type": _reader(option),
        "metavar": name,
        "choices": choices,
    }


def parse(argv: Sequence[str], subcommand: str = "trace") -> argparse.Namespace:
    """The options of any command, from the words after its name."""
    parser = parser_of(subcommand)
    if subcommand in IN_TABLE:
        return _parse_by_table(parser, list(argv), subcommand)
    if subcommand != "watch":
        return parser.parse_args(argv)
    if "--" in argv:
        raise UsageError("watch runs no command. Leave out what follows --, or trace it: pktrace -- COMMAND")
    return parser.parse_intermixed_args(argv)  # options may stand among the words of its filter


def _parse_by_table(parser: Parser, argv: list[str], subcommand: str) -> argparse.Namespace:
    """Besides an attribute per option, `words` has the positional arguments, and `command` those after --."""
    end = argv.index("--") if "--" in argv else len(argv)
    own = _as_for_kubectl(argv[:end]) if "--kube" in argv[:end] else argv[:end]
    own = list(_with_whole_times(own)) if subcommand == "report" else own
    options, words = parser.parse_known_args(list(_without_clusters(_without_go_booleans(own))))
    for word in words:
        if word.startswith("-") and word != "-":
            flag = word[:2] if word[:2] in TCPDUMP and len(word) < 7 else word.partition("=")[0]
            if options.kube and flag in KUBECTL:
                raise UsageError(f"kubectl's {flag} is not an option of pktrace. {KUBECTL[flag]}")
            raise _unknown(flag, subcommand, _manual(parser.prog))
    options.words, options.command, options.subcommand = words, argv[end + 1 :], subcommand
    if options.command and subcommand not in _RUN_COMMANDS:
        raise UsageError(f"{subcommand} runs no command. Leave out what follows --.")
    for option in OPTIONS:
        is_refused = _is_known(option, subcommand) and not option.is_of(subcommand)
        if is_refused and getattr(options, option.attribute) != parser.get_default(option.attribute):
            raise UsageError(_REFUSALS[subcommand].format("/".join(option.flags)))
    options.output_tuple = "--output-tuple=false" not in argv[:end]  # the one switch that is on by default
    if subcommand in _RUN_COMMANDS and end < len(argv) and not options.command:
        raise UsageError("No command follows --. Give one, or leave out the --.")
    _check_together(options)
    return options


def _manual(prog: str) -> str:
    return "pktrace --help-all" if prog == "pktrace" else f"{prog} --help"


def _reader(option: Option) -> Callable[[str], object]:
    def read(text: str) -> object:
        if option.choices and text not in option.choices:
            raise ValueError(" or ".join(option.choices))
        value = option.read(text)
        return [value] if option.repeats and not isinstance(value, list) else value

    return values.checked(read)


def _without_go_booleans(argv: Iterable[str]) -> Iterator[str]:
    """pwru's switches may be written --output-meta=false."""
    for word in argv:
        flag, _, value = word.partition("=")
        if value not in ("true", "false") or flag not in _BY_FLAG or _BY_FLAG[flag].value_name:
            yield word
        elif value == "true":
            yield flag


def _with_whole_times(argv: Iterable[str]) -> Iterator[str]:
    """`--since 2026-03-01 03:15` needs no quotes, and in `--since -10m` the span is no option."""
    rest = list(argv)
    while rest:
        word = rest.pop(0)
        for count in range(min(len(rest), _WORDS_IN_A_TIME), 0, -1) if word in ("--since", "--until") else ():
            with contextlib.suppress(ValueError):
                word += f"={values.when(' '.join(rest[:count])).text}"
                del rest[:count]
                break
        yield word


def _as_for_kubectl(argv: Sequence[str]) -> Iterator[str]:
    """-n before a word that can be a namespace is kubectl's. Otherwise it is tcpdump's."""
    for word, following in zip(argv, [*argv[1:], ""]):
        if word.startswith("-n=") or (word == "-n" and re.fullmatch(_NAMESPACE, following)):
            word = f"--namespace{word[2:]}"
        elif re.fullmatch(f"-n{_NAMESPACE}", word) and not _is_cluster(word):
            word = f"--namespace={word[2:]}"
        yield word


def _is_cluster(word: str) -> bool:
    """As -nn and -nni are, and -nistio-system is not."""
    *switches, last = (_BY_FLAG.get(f"-{letter}") for letter in word[1:])
    return last is not None and all(option and not option.value_name for option in switches)


def _without_clusters(argv: Iterable[str]) -> Iterator[str]:
    """-nni becomes -n -n -i. argparse does that too, but cannot name a letter that it does not know."""
    for word in argv:
        while re.match("-[a-zA-Z]{2}", word) and word[:2] in _BY_FLAG and not _BY_FLAG[word[:2]].value_name:
            yield word[:2]
            word = f"-{word[2:]}"
        yield word


def _unknown(flag: str, subcommand: str, manual: str) -> UsageError:
    if flag in REPLACED:
        return UsageError(f"pwru's {flag} is not an option of pktrace. {REPLACED[flag]}")
    if flag in TCPDUMP:
        return UsageError(f"tcpdump's {flag} is not an option of pktrace. {TCPDUMP[flag]}")
    if any(flag in option.flags and option.of == REPORT for option in OPTIONS):
        return UsageError(
            f"{flag} is for a recording. Keep one with -w FILE, and run pktrace report FILE {flag}."
        )
    import difflib

    flags = {each for option in options_of(subcommand) for each in option.flags}
    close = difflib.get_close_matches(flag, flags | set(_BY_FLAG), n=1, cutoff=0.7)
    advice = f"Did you mean {close[0]}?" if close else f"See {manual}; a command goes after --."
    return UsageError(f"There is no option {flag[:60]}. {advice}")


def _check_together(options: argparse.Namespace) -> None:
    if options.json and options.flat:
        raise UsageError("--json and --flat are two formats for the same output. Give one of them.")
    if options.light and options.full:
        raise UsageError("--light attaches few functions, and --full all of them. Give one of them.")
    if options.brief and options.flat:
        raise UsageError(
            "--brief leaves out the packets, which are all that --flat prints. Give one of them."
        )
    if options.json and (options.stats or options.interval):
        raise UsageError(
            "Tables cannot go among JSON lines. Keep a recording with -w FILE, "
            "and run pktrace report FILE --stats."
        )
    needs = [
        ("--on-failure", options.on_failure, "a command after --", options.command),
        ("--best-effort", options.best_effort, "a command after --", options.command),
        ("--junit", options.junit, "--expect", options.expect),
        ("--rotate-size", options.rotate_size, "-w FILE", options.write),
        ("--rotate-total", options.rotate_total, "-w FILE", options.write),
        *((f"--{name}", getattr(options, name), "--kube", options.kube) for name in _FOR_KUBE),
    ]
    for flag, given, other, present in needs:
        if given and not present:
            raise UsageError(f"{flag} needs {other}. Add that, or leave out {flag}.")
    traces = not (options.help or options.help_all or options.version or options.explain_filter)
    if options.kube and traces and not (options.pod or options.node):
        raise UsageError("Nothing says where in the cluster to trace. Give --pod NAME or --node NAME.")
    if options.kube and (options.ssh or options.via):
        raise UsageError(
            "--kube traces a cluster's nodes, and cannot add hosts with --ssh or --via. Use --node."
        )
    if options.interface and options.filter_ifname:
        raise UsageError("-i and --filter-ifname both pick the device. Give one of them.")
    if options.all_kmods and options.kmods:
        raise UsageError("--all-kmods and --kmods contradict each other. Give one of them.")
    if options.rotate_size and options.rotate_total and options.rotate_total < 2 * options.rotate_size:
        raise UsageError("--rotate-total must hold two parts. Make it at least twice --rotate-size.")
    _check_destinations(options)


def destinations(options: argparse.Namespace) -> dict[str, str]:
    """The files that will be written, by flag."""
    paths = {
        "-w": options.write,
        "--pcapng": options.pcapng,
        "--html": options.html,
        "--junit": options.junit,
        "--output-file": options.output_file,
        "--ready-file": options.ready_file,
    }
    return {flag: path for flag, path in paths.items() if path}


def stdout_is_taken(options: argparse.Namespace) -> bool:
    """Whether a file goes to stdout, which leaves no room for packets there."""
    return _STDOUT in (options.write, options.pcapng, options.html, options.junit)


def _check_destinations(options: argparse.Namespace) -> None:
    users: dict[str, str] = {}
    if (options.json or options.flat or options.stats or options.interval) and not options.output_file:
        users[_STDOUT] = "--json" if options.json else "--flat" if options.flat else "--stats"
    for flag, path in destinations(options).items():
        place = path if path == _STDOUT else os.path.realpath(path)
        if place in users and place != os.devnull:
            name = "stdout" if path == _STDOUT else path
            raise UsageError(f"{users[place]} and {flag} would both write to {name}. Give each its own file.")
        users[place] = flag
    if _STDOUT in (options.write, options.pcapng) and os.isatty(1):
        raise UsageError(
            f"{users[_STDOUT]} - would write binary data to the terminal. Pipe it, or name a file."
        )
