"""A release has a version, and the changelog has its section."""

import re
from pathlib import Path

from pktrace.cli.main import main
from pktrace.version import VERSION

CHANGELOG = Path(__file__).resolve().parents[2] / "CHANGELOG.md"


def test_the_version_is_that_of_the_changelogs_newest_release(capfd):
    sections = re.findall(r"^## (.*)\n+(.*)", CHANGELOG.read_text(), re.MULTILINE)
    title, first_line = next(section for section in sections if section[0] != "Unreleased")

    assert re.fullmatch(r"\d+\.\d+\.\d+", title) and title == VERSION
    assert first_line.startswith("- "), "a release begins with what is new"
    assert main(["--version"]) == 0
    assert capfd.readouterr().out == f"pktrace {title}\n"


def test_the_manuals_examples_name_the_image_of_this_version():
    text = "".join(page.read_text() for page in CHANGELOG.parent.glob("docs/*.md"))
    assert set(re.findall(r"/pktrace:(\d+\.\d+\.\d+)", text)) == {VERSION}
