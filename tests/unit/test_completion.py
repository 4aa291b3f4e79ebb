"""What real shells offer with the completion scripts."""

import os
import re
import shutil
import subprocess

import pytest

from pktrace.cli.main import main
from pktrace.cli.options import COMMANDS

# zsh completes only on a terminal. Its compadd is wrapped to print the matches.
ZSH_SETUP = r"""
PS1= ; fpath=($PWD $fpath); autoload -Uz compinit; compinit -uD
compadd() {
    local -a found
    (( ${@[(I)-[ODA]]} )) || { builtin compadd -O found "$@"; print -l -- $found >> offered }
    builtin compadd "$@"
}
finish() { zle complete-word; print FINI''SHED }
zle -N finish; bindkey '^T' finish
"""
ZSH_DRIVER = r"""
zmodload zsh/zpty; : > offered
zpty shell zsh -fi
zpty -w shell 'source ./setup; print REA""DY'; zpty -r shell seen '*READY*'
zpty -wn shell "$1"$'\C-t'; zpty -r shell seen '*FINISHED*'
zpty -d shell; cat offered
"""
BASH_DRIVER = """
source ./_pktrace; read -ra COMP_WORDS <<< "$1"; [[ $1 != *' ' ]] || COMP_WORDS+=('')
COMP_CWORD=$((${#COMP_WORDS[@]} - 1)); _pktrace; printf '%s\\n' "${COMPREPLY[@]}"
"""
ASK = {
    "bash": ["bash", "-c", BASH_DRIVER, "bash"],
    "zsh": ["zsh", "-fc", ZSH_DRIVER, "zsh"],
    "fish": ["fish", "--no-config", "-c", "source ./_pktrace; complete -C $argv[1]"],
}


@pytest.fixture(params=ASK)
def offers(request, capfd, tmp_path):
    shell = request.param
    if not shutil.which(shell):
        pytest.skip(f"needs {shell}")
    assert main(["completion", shell]) == 0
    (tmp_path / "_pktrace").write_text(capfd.readouterr().out)
    (tmp_path / "setup").write_text(ZSH_SETUP)

    def ask(typed):
        env = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "TERM": "xterm"}
        output = subprocess.check_output(
            [*ASK[shell], f"pktrace {typed}"], cwd=tmp_path, env=env, text=True, timeout=60
        )
        words = {line.partition("\t")[0] for line in output.splitlines() if line}
        return {word for word in words if word.startswith(typed.split(" ")[-1])}  # fish also guesses

    return ask


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("", " ".join(COMMANDS)),
        ("--ex", "--exhaustive --explain-filter --expect"),
        ("report file --ex", "--expect"),
        ("fault udp --dro", "--drop --drops"),
        ("fault udp --sa", ""),
        ("udp --dro", "--drops"),
        ("why --ne", "--netns"),
        ("why --expe", ""),
        ("probe --inject lo", "lo"),
        ("--backend k", "kprobe-multi kprobe"),
        ("--expect s", "sent"),
        ("watch --kee", "--keep --keep-size"),
        ("diff a b --color a", "auto always"),
        ("functions --a", "--attach"),
        ("doctor --", "--help"),
        ("kmod un", "unload"),
        ("kmod build --he", "--help --headers"),
        ("completion z", "zsh"),
        ("-- true --ex", ""),
    ],
)
def test_a_shell_completes(offers, typed, offered):
    assert offers(typed) == set(offered.split())


@pytest.mark.parametrize("command", ["watch", "diff", "functions"])
def test_it_offers_the_options_of_the_help(offers, capfd, command):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    assert offers(f"{command} --") == set(re.findall(r"--[a-z-]+", capfd.readouterr().out))
