"""Commands with hostile names in them, read back by bash itself."""

import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pktrace.subsystems.framework import wording

HOSTILE = [
    *(
        "",
        " ",
        "a b",
        "a;b",
        "a; b",
        "host: b",
        "$HOME",
        "$(id)",
        "`id`",
        "it's",
        '"',
        "'\\''",
        "\\",
        "\\x41",
    ),
    *(
        "*",
        "~",
        "#",
        "!!",
        "{a,b}",
        "{dev}",
        ">x",
        "a|b",
        "a&",
        "\n",
        "\x1b[2J",
        "\x01",
        "\x7f",
        "\u202e",
        "é'1",
    ),
]
SHOW = "show() { printf '%s\\0' \"$@\"; }\n"


def words_that_bash_sees(command):
    output = subprocess.check_output(["bash", "-c", SHOW + command])
    return output.decode().split("\0")[:-1]


def way_in(netns):
    return None if netns == "gone" else ["show", netns]


@pytest.mark.parametrize("name", HOSTILE)
def test_a_name_stays_one_word_in_a_check(name):
    template = "dev {dev} end; host: show /sys/{dev}/mtu; in peer: there"
    check = wording.commands(template, {"dev": name, "peer": name + "2"}, name, way_in)

    assert words_that_bash_sees(check) == [name, "dev", name, "end", f"/sys/{name}/mtu", name + "2", "there"]
    assert check.isprintable()


@pytest.mark.parametrize("name", HOSTILE)
def test_a_name_stays_one_word_in_a_remedy(name):
    before, command, after = wording.sentence("Try `up {dev}`.", {"dev": name}, name, way_in).split("`")

    assert (before, after) == ("Try ", ".")
    assert words_that_bash_sees(command) == [name, "up", name]


@settings(deadline=None, max_examples=50)
@given(st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\0")), min_size=1))
def test_any_text_is_read_back(names):
    assert words_that_bash_sees(" ".join(["show", *map(wording.quoted, names)])) == names


def test_a_command_is_left_out_if_its_namespace_cannot_be_entered():
    assert wording.commands("ip link; host: dmesg", {}, "gone", way_in) == "dmesg"
    assert wording.commands("ip link", {}, "gone", way_in) is None
