"""The manual's commands parse, its links lead somewhere, and its examples are what pktrace prints.

An example after `<!-- replay: NAME@KERNEL -->` is compared with that recording of the corpus's cases.
"""

import re
import shlex
import textwrap
from pathlib import Path

import pytest

from pktrace.cli import requests
from pktrace.cli.main import main
from pktrace.cli.options import COMMANDS
from pktrace.cli.parser import parse, parser_of
from pktrace.errors import UsageError
from pktrace.filter.parse import parse as parse_filter
from pktrace.probe.text import parse_packet
from pktrace.why.target import parse_target
from tests.corpus import archives

ROOT = Path(__file__).resolve().parents[2]
PAGES = {
    str(path.relative_to(ROOT)): path.read_text() for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
}
MANUAL = {name: text for name, text in sorted(PAGES.items()) if name != "CHANGELOG.md"}

BLOCK = re.compile(r"^```.*?^```$|(?<=\n\n)(?: {4}[^\n]*\n+)+", re.MULTILINE | re.DOTALL)
SPAN = re.compile(r"`([^`]+)`")
PLACEHOLDER = re.compile(r"[\[$].*|.*\.\.\.|[A-Z]+([:|=][A-Z%]+)*|[a-z]+(\|[a-z]+)+")
REPLAY = re.compile(r"<!-- replay: (\S+) -->\n\n((?: {4}.*\n+)+)")


def code_lines(text):
    for block in BLOCK.findall(text):
        lines = [line.strip() for line in block.replace("\\\n", "").splitlines()]
        # A block with a prompt also has output.
        yield from [line[2:] for line in lines if line.startswith("$ ")] or lines
    for span in SPAN.findall(BLOCK.sub("", text)):
        yield " ".join(span.split())


def commands_in(line):
    """The words after `pktrace`, wherever a line of shell runs it."""
    line = line.replace('"$(which pktrace)"', "pktrace")
    line = re.sub(r"\bhost [a-z][\w.-]*(?![\w:])", "host 192.0.2.1", line)  # libpcap would ask a name server
    start = r"(?:^|\| |&& |; |\$\(|run: |sudo |kubectl )(?:\w+=\S+ )*(?:[^\s=]*/)?pktrace (?=\S)"
    for found in re.finditer(start, line):
        rest = line[found.end() :]
        if "$(" in found[0]:
            rest = rest.partition(")")[0]
        elif line[: found.end()].count("'") % 2:
            rest = rest.partition("'")[0]
        lexer = shlex.shlex(rest, posix=True, punctuation_chars=True)
        lexer.whitespace_split, words = True, []
        for word in lexer:
            if re.fullmatch("[|&;<>]+", word):
                break
            words.append(word)
        yield (words, found[0].startswith("kubectl"))


def flags_of(parser):
    for action in parser._actions:
        yield from action.option_strings
        if isinstance(action.choices, dict):
            for each in action.choices.values():
                yield from flags_of(each)


def check_command(words, kube=False):
    name, arguments = (words[0], words[1:]) if words[0] in COMMANDS else ("trace", words)
    own = arguments[: arguments.index("--")] if "--" in arguments else arguments
    flags = set(flags_of(parser_of(name)))
    is_mention = not arguments or (len(arguments) == 1 and arguments[0] in flags)
    if is_mention or any(map(PLACEHOLDER.fullmatch, own)):
        # A synopsis has no values to parse, so only its options can be wrong.
        named = {flag for word in own for flag in re.findall(r"(?:^|[\[|])(--?[a-z][a-z-]*)", word)}
        if unknown := named - flags:
            raise UsageError(f"There is no option {unknown}")
        return
    options = parse(["--kube", *arguments] if kube and name in ("trace", "fault") else arguments, name)
    if name in ("trace", "fault"):
        requests.filter_tree(options, requests.filter_text(options, options.words))
    elif name == "report":
        requests.filter_tree(options, requests.filter_text(options, options.words[1:]))
    elif name == "watch" and options.words:
        parse_filter(" ".join(options.words))
    elif name == "diff" and options.filter:
        parse_filter(options.filter)
    elif name == "probe":
        parse_packet(" ".join(options.words))
    elif name == "why" and not options.command:
        parse_target(*options.words)


def bad_commands(text):
    for line in code_lines(text):
        for words, kube in commands_in(line):
            try:
                check_command(words, kube)
            except UsageError as error:
                yield f"{line}: {error}"


def anchors(text):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", text), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def bad_links(page, text):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", SPAN.sub("", BLOCK.sub("", text))):
        file, _, anchor = link.partition("#")
        target = (ROOT / page).parent / file if file else ROOT / page
        if not target.exists() or (anchor and anchor not in anchors(target.read_text())):
            yield link


@pytest.fixture(autouse=True)
def no_name_server(monkeypatch):
    """The examples' host names exist nowhere, and a test must not ask for them."""
    monkeypatch.setattr("socket.getaddrinfo", lambda *_, **__: [(2, 1, 6, "", ("192.0.2.1", 0))])


@pytest.mark.parametrize("page", MANUAL)
def test_every_command_parses(page):
    assert list(bad_commands(MANUAL[page])) == []


@pytest.mark.parametrize(
    "text",
    [
        "Run `pktrace --breif icmp`.",
        "Run `pktrace report FILE\n--sinse TIME`.",
        "| `sudo pktrace watch 'tcp port 80 and ('` |",
        "Text\n\n    $ pktrace 'IP(dest=1)' -- true\n    output\n",
        "Text\n\n    cat x | pktrace report - 'port'\n",
        "Text\n\n    kubectl pktrace icmp\n",
        "```yaml\n- run: pktrace --on-failure icmp\n```",
        "`pktrace probe 'IP()/TPC()'`",
        '`eval "$(pktrace completion csh)"`',
    ],
)
def test_a_wrong_command_is_noticed(text):
    assert len(list(bad_commands(text))) == 1


@pytest.mark.parametrize("page", sorted(PAGES))
def test_every_link_leads_to_a_file_and_a_heading(page):
    assert list(bad_links(page, PAGES[page])) == []


def test_a_wrong_link_is_noticed():
    text = "[a](gone.md), [b](why.md#gone), [c](#gone), [d](why.md#the-path)"

    assert list(bad_links("docs/ci.md", text)) == ["gone.md", "why.md#gone", "#gone"]


def test_the_readme_leads_to_every_page():
    assert [page for page in MANUAL if page != "README.md" and f"]({page})" not in MANUAL["README.md"]] == []


@pytest.mark.parametrize("page", ["README.md", "docs/symptoms.md"])
def test_the_first_pages_show_only_output_that_is_replayed(page):
    """No recording gives what `why` and `watch` print."""
    others = re.findall(r"^ {4}\$ (?:sudo )?pktrace (\S+)", REPLAY.sub("", MANUAL[page]), re.MULTILINE)

    assert set(others) <= {"why", "watch"}


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    return archives.unpack("cases", tmp_path_factory.mktemp("cases"))


@pytest.mark.parametrize(
    ("name", "example"),
    [
        pytest.param(name, example, id=f"{page}:{name}")
        for page, text in MANUAL.items()
        for name, example in REPLAY.findall(text)
    ],
)
def test_an_example_is_what_its_recording_gives(name, example, recordings, capfd, monkeypatch):
    command, *shown = textwrap.dedent(example).strip().splitlines()
    [(words, _)] = commands_in(command.removeprefix("$ "))
    is_live = words[0] != "report"
    options = parse(words) if is_live else parse(words[1:], "report")
    monkeypatch.setenv("COLUMNS", "80")

    assert main(["report", str(recordings[name]), *(word for word in words if word.startswith("-"))]) == 0

    printed, status = capfd.readouterr()
    pattern = "".join(r"(?:.*\n)+" if line == "..." else re.escape(line) + "\n" for line in shown)
    assert re.fullmatch(pattern, printed), f"The recording now gives:\n{textwrap.indent(printed, '    ')}"
    if is_live:
        assert re.search("Tracing '([^,']*)", status)[1] == " ".join(options.words)
