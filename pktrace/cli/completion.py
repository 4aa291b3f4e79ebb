"""`pktrace completion SHELL`: a completion script, made from the parsers of all commands."""

from __future__ import annotations

import argparse
import shlex
from collections.abc import Iterator
from typing import NamedTuple

from pktrace.cli.options import COMMANDS
from pktrace.cli.parser import parser_of

_EXPECTATIONS = "delivered sent dropped no-drops no-findings none through: not-through: dev: netns:"
_FOLDERS = {
    **dict.fromkeys(("interface", "filter_ifname", "dev", "inject"), "/sys/class/net"),
    **dict.fromkeys(("filter_netns", "netns"), "/run/netns"),
}
_PATHS = ("FILE", "PATH", "DIR", "CAPTURE", "FILE:FUNCTION")


class Flag(NamedTuple):
    names: list[str]
    help: str
    takes_value: bool
    takes_path: bool
    choices: str
    folder: str | None  # whose entries are its values


class Level(NamedTuple):
    """What may follow some words, such as `kmod build`."""

    words: str  # each with a space after it
    flags: list[Flag]
    next_words: dict[str, str]  # with their help


def main(options: argparse.Namespace) -> int:
    levels = [level for name in COMMANDS for level in _levels(f"{name} ", parser_of(name))]
    [trace] = _levels("", parser_of("trace"))
    script = {"bash": _bash, "zsh": _zsh, "fish": _fish}[options.shell]
    print(script([*levels, trace._replace(next_words=COMMANDS)]))
    return 0


def _levels(words: str, parser: argparse.ArgumentParser) -> Iterator[Level]:
    """The longer come first, so that a shell can take the first that fits. argparse has no public listing."""
    level = Level(words, [], {})
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for choice in action._choices_actions:
                level.next_words[choice.dest] = choice.help or ""
                yield from _levels(f"{words}{choice.dest} ", action.choices[choice.dest])
        elif not action.option_strings:
            level.next_words.update(dict.fromkeys(action.choices or (), ""))
        elif action.help != argparse.SUPPRESS:
            level.flags.append(_flag(action))
    yield level


def _flag(action: argparse.Action) -> Flag:
    return Flag(
        names=list(action.option_strings),
        help=(action.help or "").replace("%%", "%"),
        takes_value=action.nargs != 0,
        takes_path=action.metavar in _PATHS,
        choices=_EXPECTATIONS if action.dest == "expect" else " ".join(action.choices or ()),
        folder=_FOLDERS.get(action.dest),
    )


def _listing(folder: str) -> str:
    """A device's name may hold shell syntax, which a shell would expand."""
    return f'ls {folder} 2>/dev/null | grep -x "[[:alnum:]_.-]*"'


# With no words to offer, -o default falls back on file names.
_BASH = """\
_pktrace() {
    local IFS=$' \\t\\n' current=${COMP_WORDS[COMP_CWORD]} previous=${COMP_WORDS[COMP_CWORD-1]}
    local typed= offer= word
    COMPREPLY=()
    for word in "${COMP_WORDS[@]:1:$((COMP_CWORD-1))}"; do
        if [[ $word == -- ]]; then
            [[ $previous == -- ]] && COMPREPLY=($(compgen -c -- "$current"))
            return 0
        fi
        typed+="$word "
    done
    case $typed in
%s
    esac
    [[ $offer ]] && COMPREPLY=($(compgen -W "$offer" -- "$current"))
    return 0
}
complete -o default -F _pktrace pktrace"""


def _bash(levels: list[Level]) -> str:
    lines = []
    for words, flags, next_words in levels:
        lines += [f'"{words}"*)', "    case $previous in"]
        for flag in (flag for flag in flags if flag.takes_value):
            offer = f"$({_listing(flag.folder)})" if flag.folder else f'"{flag.choices}"'
            lines.append(f"        {'|'.join(flag.names)}) offer={offer} ;;")
        names = " ".join(name for flag in flags for name in flag.names)
        lines += [
            f'        *) if [[ $current == -* ]]; then offer="{names}"',
            f'           elif [[ $typed == "{words}" ]]; then offer="{" ".join(next_words)}"; fi ;;',
            "    esac ;;",
        ]
    return _BASH % "\n".join(f"        {line}" for line in lines)


# The last line serves both a file in $fpath, which is run as the function, and eval.
_ZSH = """\
#compdef pktrace
_pktrace() {
    local end=${words[(ie)--]}
    if ((end < CURRENT)); then
        shift $end words; ((CURRENT -= end))
        _normal
        return
    fi
    case "${words[2,CURRENT-1]} " in
%s
    esac
}
if [[ $funcstack[1] == _pktrace ]]; then _pktrace "$@"; else compdef _pktrace pktrace; fi"""


def _zsh(levels: list[Level]) -> str:
    def specification(name: str, flag: Flag) -> str:
        text = flag.help.replace("]", "\\]").replace(":", "\\:")
        if not flag.takes_value:
            return f"*{name}[{text}]"
        offer = f"{{compadd -- $({_listing(flag.folder)})}}" if flag.folder else f"({flag.choices})"
        return f"*{name}[{text}]:value:" + ("_files" if flag.takes_path else offer.replace(":", "\\:"))

    lines = []
    for words, flags, next_words in levels:
        depth = len(words.split())
        specifications = [specification(name, flag) for flag in flags for name in flag.names]
        if next_words:
            described = " ".join(f'{word}\\:"{text.replace("`", "")}"' for word, text in next_words.items())
            specifications.append(f"1:command:(({described}))")
        lines += [f'"{words}"*)', f"    shift {depth} words; ((CURRENT -= {depth}))", "    _arguments : \\"]
        lines += [f"        {shlex.quote(each)} \\" for each in specifications]
        lines.append("        '*:argument:_files' ;;")
    return _ZSH % "\n".join(f"        {line}" for line in lines)


_FISH = """\
function __pktrace_at
    set -l typed (commandline -opc)[2..]
    contains -- -- $typed; and return 1
    for words in %s
        if string match -q -- "$words*" "$typed "
            test "$words" = "$argv[1]"
            return
        end
    end
end"""


def _fish(levels: list[Level]) -> str:
    def quoted(text: str) -> str:
        return "'" + text.replace("'", "\\'") + "'"

    lines = []
    for words, flags, next_words in levels:
        here = f'__pktrace_at "{words}"'
        first = f"test (count (commandline -opc)) = {len(words.split()) + 1}; and {here}"
        lines += [f"-n '{first}' -f -a {word} -d {quoted(text)}" for word, text in next_words.items()]
        for flag in flags:
            parts = [f"-l {name[2:]}" if name.startswith("--") else f"-s {name[1]}" for name in flag.names]
            if flag.takes_value:
                parts.append("-r" if flag.takes_path else "-x")
            if offer := f"({_listing(flag.folder)})" if flag.folder else flag.choices:
                parts.append(f"-a {quoted(offer)}")
            lines.append(f"-n '{here}' {' '.join(parts)} -d {quoted(flag.help)}")
    function = _FISH % " ".join(quoted(level.words) for level in levels)
    return "\n".join([function, *(f"complete -c pktrace {line}" for line in lines)])
