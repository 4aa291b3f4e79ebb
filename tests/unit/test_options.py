"""The options: what they ask of the collector, what is refused, and that the help and the docs keep up."""

import re
import shlex
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pktrace.cli import help
from pktrace.cli.main import main
from pktrace.cli.options import COMMANDS, REPLACED, options_of
from pktrace.cli.parser import parse
from pktrace.cli.requests import build_request, hosts
from pktrace.collect.request import DETAILS, Request
from pktrace.errors import UsageError

DOCS = Path(__file__).resolve().parents[2] / "docs"
OPTIONS = options_of("trace")
FLAGS = {flag for option in OPTIONS for flag in option.flags}
PWRU = """all-kmods backend debug filter-func filter-ifname filter-kprobe-batch filter-mark filter-netns
    filter-non-skb-funcs filter-skb-expr filter-trace-tc filter-trace-xdp filter-track-bpf-helpers
    filter-track-skb filter-track-skb-by-stackid filter-tunnel-pcap-l2 filter-tunnel-pcap-l3 filter-xdp-expr
    help kernel-btf kmods netns-names-max-length output-bpfmap output-caller output-file output-file-compress
    output-file-max-age output-file-max-backups output-file-max-size output-json output-limit-lines
    output-meta output-netns-names output-skb output-skb-cb output-skb-metadata output-skb-shared-info
    output-stack output-tcp-flags output-tunnel output-tuple output-xdp-metadata ready-file set-percpu-buf
    timestamp version"""


def request(line):
    return build_request(parse(line.split()))


def first_cells(heading):
    text = (DOCS / "options.md").read_text().partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    return re.findall(r"^\| (`-.*?) \|", text, re.MULTILINE)


@pytest.mark.parametrize(
    ("line", "changes"),
    [
        ("", {}),
        ("--all-kmods --filter-track-skb --output-tuple --output-stack=false --filter-func ip_rcv", {}),
        ("--backend kprobe --exhaustive", {"backend": "kprobe", "exhaustive": True}),
        ("--inner --conntrack --keep-ssh", {"inner": True, "conntrack": True, "keep_ssh": True}),
        ("--returns --drops --no-cache", {"returns": True, "drops_only": True, "cache": False}),
        ("--sample 9 --snaplen 200", {"sample": 9, "snaplen": 200}),
        ("--ring-size 4 --max-packets 64", {"ring_mib": 4, "max_packets": 64}),
        ("--kmods a,b --kmods c --filter-trace-xdp", {"modules": ["a", "b", "c"], "all_programs": True}),
        ("--show skb.len --output-skb-metadata skb->mark,skb->len", {"show": ["skb.len", "skb.mark"]}),
        ("--filter-non-skb-funcs f,g", {"non_skb_functions": ["f", "g"]}),
        (
            "--output-stack=true --output-caller --output-meta --output-skb --output-skb-shared-info "
            "--output-skb-cb --output-conntrack",
            {"details": list(DETAILS)},
        ),
        ("--on-failure -- true", {"drops_only": True}),
        ("--on-failure --expect no-findings -- true", {"ring_mib": 128}),
        ("--expect no-drops --ring-size 16", {}),
        ("--expect no-drops --drops", {"drops_only": True}),
        ("--on-failure -w file -- true", {}),
        ("-- ping -c 1 --drops", {}),
    ],
)
def test_options_become_the_request(line, changes):
    assert request(line) == replace(Request(), **changes)


@pytest.mark.parametrize(
    "line",
    [
        "--brief",
        "-q",
        "--json -q",
        "--json --brief --ssh a",
        "--expect no-findings",
        "-q --light --stop-on drop",
    ],
)
def test_a_trace_that_shows_no_packets_only_counts_them(line):
    assert request(line).counts
    needs = "--full,-w f,--html f,--pcapng f,-c 9,-v,--returns,--output-stack,--exhaustive,--sample 2"
    for more in (*needs.split(","), "--expect no-drops", "--ssh b --ssh c"):
        if (more, "--light" in line) not in (("--full", True), ("--exhaustive", True)):
            assert not request(f"{line} {more}").counts, more


@pytest.mark.parametrize("line", ["--json --expect no-findings", "-q --stats", "--expect no-findings --flat"])
def test_packets_that_are_printed_are_not_only_counted(line):
    assert not request(line).counts


@pytest.mark.parametrize("narrowing", ["tcp", "--filter-netns client"])
def test_on_failure_keeps_healthy_packets_where_there_is_a_filter(narrowing):
    assert not request(f"--on-failure {narrowing} -- true").drops_only
    assert request(f"--on-failure --drops {narrowing} -- true").drops_only


def test_a_filter_may_be_words_among_options_or_a_file(tmp_path):
    (tmp_path / "f").write_text("# web\ntcp port 80\n")
    quoted = build_request(parse(["-f", "tcp port 80"]))
    assert quoted.filter is not None
    assert request("tcp -v port -c 1 80") == quoted
    assert request(f"-F {tmp_path}/f").filter_text == "tcp port 80"


@pytest.mark.parametrize(
    "flag", ["--filter-ifname", "--filter-netns", "--filter-mark", "--container", "--pod"]
)
def test_each_condition_works_alone(flag):
    assert request(f"{flag} 7").filter is not None


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--jsno", "Did you mean --json?"),
        ("docter", "Did you mean: pktrace doctor"),
        ("-i eth0 --filter-ifname lo", "Give one"),
        ("-nnXi eth0", "tcpdump's -X"),
        ("-s0", "--snaplen"),
        ("-nnz", "no option -z"),
        ("-nni", "expected one argument"),
        ("-c 0", "a whole number from 1"),
        ("-c", "expected one argument"),
        ("--duration nan", "a number of seconds"),
        ("--ring-size 3", "a power of two"),
        ("--snaplen 99999", "to 2,048"),
        ("--backend fast", "auto or tracing-multi"),
        ("--filter-func (", "a regular expression"),
        ("--show len", "such as skb.mark"),
        ("--ssh=", "not empty"),
        ("--ssh=-oProxyCommand=x", "is not a host"),
        ("--ssh a --ssh a", "twice"),
        ("--via '", "Check its quotes"),
        ("-f tcp udp", "more than one filter"),
        ("-f tcp -f udp", "more than one filter"),
        ("--", "No command"),
        ("--on-failure", "needs a command"),
        ("--junit j", "needs --expect"),
        ("--rotate-size 1M", "needs -w"),
        ("-w r --rotate-size 1M --rotate-total 1M", "at least twice"),
        ("-w x --html ./x", "would both write"),
        ("-w - --json", "would both write to stdout"),
        ("--json --stats", "pktrace report FILE --stats"),
        ("--filter-tunnel-pcap-l3=icmp", "--inner"),
    ],
)
def test_a_mistake_is_named(line, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        options = parse(line.split())
        hosts(options)
        build_request(options)


def test_report_refuses_what_only_a_live_trace_can_do():
    assert parse(["file", "--drops", "-v"], "report").words == ["file"]
    with pytest.raises(UsageError, match="--returns acts while tracing"):
        parse(["file", "--returns"], "report")


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.lists(st.sampled_from([*sorted(FLAGS), "--", "-", "1", "1M"]) | st.text(max_size=6), max_size=6))
def test_any_command_line_is_parsed_or_refused(argv):
    argv = [word.replace("\0", "") for word in argv]  # no real argument holds one
    try:
        command = parse(argv).command
    except UsageError as error:
        assert str(error)
    else:
        assert command == (argv[argv.index("--") + 1 :] if "--" in argv else [])


def test_every_flag_of_pwru_works_or_names_its_replacement_and_is_in_the_docs():
    flags = {f"--{name}" for name in PWRU.split()}
    assert flags - FLAGS == set(REPLACED)
    assert set(re.findall(r"--[\w-]+", " ".join(first_cells("Coming from pwru")))) == flags


def test_the_docs_list_exactly_the_options_with_their_values():
    def spelled(option):
        return (
            ", ".join(f"`{flag}`" for flag in option.flags)[:-1]
            + f" {option.value_name or ''}".rstrip()
            + "`"
        )

    assert first_cells("Options") == [spelled(option) for option in OPTIONS]


@pytest.mark.parametrize("option", OPTIONS, ids=lambda option: option.attribute)
def test_an_options_row_in_the_docs_agrees_with_its_declaration(option):
    text = (DOCS / "options.md").read_text().partition("\n## Options\n")[2]
    [(meaning, mark)] = re.findall(rf"^\| `{option.flags[0]}[` ].*?\| (.*) \| (✓?) \|$", text, re.MULTILINE)

    assert bool(mark) == ("report" in option.of)
    assert ("May be repeated" in meaning) == (option.repeats and option.attribute != "filter")
    assert [choice for choice in option.choices if f"`{choice}`" not in meaning] == []
    if option.limit:
        assert f"{option.limit}. Default {option.default:,}" in meaning


@pytest.mark.parametrize(
    ("flag", "field", "low", "high", "refused"),
    [
        ("--max-packets", "max_packets", 16, 65536, (8, 100, 131072)),
        ("--ring-size", "ring_mib", 1, 1024, (0, 3, 2048)),
        ("--snaplen", "snaplen", 0, 2048, (-1, 2049, 1.5)),
        ("--sample", "sample", 1, 10**9, (0, 10**9 + 1)),
    ],
)
def test_the_parser_and_the_request_have_the_same_limits(flag, field, low, high, refused):
    for value in (low, high):
        assert request(f"{flag}={value}") == Request(**{field: value})
    for value in refused:
        with pytest.raises(UsageError, match=f"from {low:,} to {high:,}"):
            parse([f"{flag}={value}"])
        with pytest.raises(UsageError, match=f"from {low:,} to {high:,}"):
            Request(**{field: value})


def test_the_short_help_fits_a_screen_and_the_full_one_lacks_nothing():
    lines = help.SHORT.splitlines()
    assert len(lines) < 24
    assert max(map(len, help.full().splitlines() + help.full("report").splitlines())) <= 80
    assert set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", help.SHORT)) <= FLAGS | {"--keep"}
    assert set(re.findall(r"--?\w[\w-]*", help.full())) >= FLAGS


def test_the_examples_of_the_help_are_accepted():
    examples = re.findall(r"^  (?:sudo )?pktrace (.*?)(?:  |$)", "\n".join(help.INTRODUCTIONS.values()), re.M)
    assert len(examples) > 20
    for words in map(shlex.split, examples):
        assert parse(words[1:], words[0]) if words[0] in COMMANDS else parse(words)


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_refuses_an_unknown_option_and_names_its_help(capfd, command):
    assert main([command, "--zzz"]) == 2
    assert f"See pktrace {command} --help" in capfd.readouterr().err


def test_explain_filter_needs_no_root(capfd):
    assert main(["--explain-filter", "tcp port 80", "--filter-ifname", "eth7"]) == 0
    assert "eth7" in capfd.readouterr().out
