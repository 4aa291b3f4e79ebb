"""`pktrace completion SHELL`: a completion script, made from the table of options."""

from __future__ import annotations

from pktrace.cli.options import COMMANDS, FAULT, OPTIONS, PROBE, Option, options_of
from pktrace.errors import UsageError

_USAGE = """\
Usage: pktrace completion bash|zsh|fish

  bash:  eval "$(pktrace completion bash)"     in ~/.bashrc
  zsh:   eval "$(pktrace completion zsh)"      in ~/.zshrc, after compinit
  fish:  pktrace completion fish | source      in ~/.config/fish/config.fish"""

_EXPECTATIONS = (
    "delivered",
    "sent",
    "dropped",
    "no-drops",
    "no-findings",
    "none",
    "through:",
    "not-through:",
    "dev:",
    "netns:",
)
_FOLDERS = {
    **dict.fromkeys(("--filter-ifname", "--dev", "--inject"), "/sys/class/net"),
    **dict.fromkeys(("--filter-netns", "--netns"), "/run/netns"),
}
_WITH_OPTIONS = ("why", "report", "probe", "fault")
_WORDS_AFTER = {"kmod": "build load unload status source", "completion": "bash zsh fish"}

# With no words to offer, -o default falls back on file names.
_BASH = """\
_pktrace() {{
    local current=${{COMP_WORDS[COMP_CWORD]}} previous=${{COMP_WORDS[COMP_CWORD-1]}} offer= word
    COMPREPLY=()
    for word in "${{COMP_WORDS[@]:1:$((COMP_CWORD-1))}}"; do
        if [[ $word == -- ]]; then
            [[ $previous == -- ]] && COMPREPLY=($(compgen -c -- "$current"))
            return 0
        fi
    done
    case $previous in
{values}
        *)
            if [[ $current == -* ]]; then
                case ${{COMP_WORDS[1]}} in
{own_flags}
                    {other_commands}) offer=--help ;;
                    *) offer="{flags}" ;;
                esac
            elif ((COMP_CWORD == 1)); then
                offer="{commands}"
            fi ;;
    esac
    [[ $offer ]] && COMPREPLY=($(compgen -W "$offer" -- "$current"))
    return 0
}}
complete -o default -F _pktrace pktrace"""


def main(argv: list[str]) -> int:
    scripts = {"bash": _bash, "zsh": _zsh, "fish": _fish}
    if argv in (["-h"], ["--help"]):
        print(_USAGE)
    elif len(argv) == 1 and argv[0] in scripts:
        print(scripts[argv[0]]())
    else:
        raise UsageError(f"completion needs the name of a shell.\n{_USAGE}")
    return 0


def _choices(option: Option) -> str:
    return " ".join(_EXPECTATIONS if "--expect" in option.flags else option.choices)


def _bash() -> str:
    def action(option: Option) -> str:
        # A device's name may hold shell syntax, and -W would expand it.
        if folder := _FOLDERS.get(option.flags[0]):
            return f"offer=$(ls {folder} 2>/dev/null | grep -x '[[:alnum:]_.-]*')"
        return f'offer="{_choices(option)}"'

    def flags(command: str) -> str:
        return " ".join(flag for option in options_of(command) for flag in option.flags)

    cases = [f"{'|'.join(option.flags)}) {action(option)}" for option in OPTIONS if option.value_name]
    cases += [f'{command}) offer="{words}"' for command, words in _WORDS_AFTER.items()]
    return _BASH.format(
        values="\n".join(f"        {case} ;;" for case in cases),
        flags=flags("trace"),
        own_flags="\n".join(f'{" " * 20}{name}) offer="{flags(name)}" ;;' for name in _WITH_OPTIONS),
        other_commands="|".join(name for name in COMMANDS if name not in _WITH_OPTIONS),
        commands=" ".join(COMMANDS),
    )


def _zsh() -> str:
    return f"autoload -Uz bashcompinit && bashcompinit\n{_bash()}"


def _fish() -> str:
    def quoted(text: str) -> str:
        return "'" + text.replace("'", "\\'") + "'"

    lines = [f"-f -n __fish_use_subcommand -a {name} -d {quoted(text)}" for name, text in COMMANDS.items()]
    lines += [
        f"-f -n '__fish_seen_subcommand_from {name}' -a '{words}'" for name, words in _WORDS_AFTER.items()
    ]
    for option in OPTIONS:
        words = [f"-l {flag[2:]}" if flag.startswith("--") else f"-s {flag[1]}" for flag in option.flags]
        if option.of in (PROBE, FAULT):
            words.append(f"-n '__fish_seen_subcommand_from {option.of[0]}'")
        if option.value_name:
            words.append("-r" if option.value_name in ("FILE", "PATH") else "-x")
        if choices := _choices(option):
            words.append(f"-a '{choices}'")
        lines.append(f"{' '.join(words)} -d {quoted(option.help)}")
    return "\n".join(f"complete -c pktrace {line}" for line in lines)
