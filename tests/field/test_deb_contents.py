"""The Debian package, as far as it can be judged without installing it. ./check field deb runs this."""

import os
import re
import subprocess

import pytest

from pktrace.cli.options import COMMANDS
from pktrace.version import VERSION

DEB = os.environ.get("PKTRACE_DEB", "")


def output(*argv, **env):
    result = subprocess.run(argv, capture_output=True, text=True, env={**os.environ, **env})
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deb")
    output("dpkg-deb", "-x", DEB, folder)
    return folder


def test_lintian_has_no_warning():
    output("lintian", "--fail-on", "error,warning", DEB)


def test_apt_can_meet_its_dependencies():
    assert f"Inst pktrace ({VERSION} " in output("apt-get", "install", "--simulate", "--reinstall", DEB)


def test_no_path_of_the_build_is_in_it(tree):
    files = [path for path in tree.rglob("*") if path.is_file() and "doc" not in path.relative_to(tree).parts]
    assert len(files) > 200
    paths = (os.getcwd().encode() + b"/", b"/tmp/tmp.")
    assert [file for file in files if any(path in file.read_bytes() for path in paths)] == []


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_a_manual_page_has_the_options_of_the_help(tree, command):
    def options(text):
        return set(re.findall(r"^ {2,7}(?:-\w(?: \S+)?, )?(--[a-z-]+)", text, re.MULTILINE)) - {"--help"}

    name = f"pktrace-{command}".rstrip("-")
    page = output("man", "-M", tree / "usr/share/man", name, MANWIDTH="200")
    help = output("pktrace", *([command, "--help"] if command else ["--help-all"]))

    assert page.split()[0] == f"{name.upper()}(1)"
    assert options(page) == options(help)
    assert options(page) or command in ("doctor", "kmod", "completion")
