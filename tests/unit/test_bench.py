"""The benchmark's arithmetic, and its reading of what the tracers print."""

import pytest

from bench import scaling, soak, speed, targets
from bench.__main__ import parse_arguments, speed_report
from bench.cgroup import mapped_files
from bench.errors import Failure
from bench.results import Result, Store
from bench.tracers import PacketCounter, Totals, pwru_functions, read_totals
from pktrace.model import Lost, Summary
from pktrace.output.phrases import summary_text

BASELINE = {"unmatched": 9000, "tcp": 200_000}


def judged(results):
    """The ratio, target and outcome of each row."""
    backends = [name for name in results if name not in ("pwru", "tcpdump")]
    rows = targets.rows(backends, {name: Result(name, figures=each) for name, each in results.items()})
    return [tuple(row[-3:]) for row in rows]


@pytest.mark.parametrize(
    ("backend", "figures", "pwru", "expected"),
    [
        ("tracing-multi", {"unmatched": 11_000}, {"unmatched": 88_000}, ("1/8", "≤ 11,000", "met")),
        ("tracing-multi", {"unmatched": 11_001}, {}, ("", "≤ 11,000", "**missed**")),
        ("trampoline", {"tcp": 140}, {"tcp": 1000}, ("1/7.14", "≤ 1/6.67", "met")),
        ("kprobe-multi", {"memory": 303}, {"memory": 300}, ("1.01", "≤ 1", "**missed**")),
        ("auto", {"modules_start_and_exit": 4e9}, {}, ("", "≤ 3.30 G", "**missed**")),
        ("kprobe-multi", {"functions": 1500}, {"functions": 1500}, ("1", "> 1", "**missed**")),
        ("kprobe-multi", {"burst_lost": 1}, {"burst_lost": 4850}, ("0.000206", "≤ 0", "**missed**")),
        ("kprobe-multi", {"burst_lost": 0}, {}, ("", "≤ 0", "met")),
        ("kprobe-multi", {"start": 1}, {}, ("", "≤ 1", "no peer")),
        ("trampoline", {"matched": 100}, {"matched": 800}, ("1/8", "", "")),
    ],
)
def test_a_figure_is_held_against_its_target(backend, figures, pwru, expected):
    assert judged({backend: figures, "pwru": pwru}) == [expected]


def test_a_reader_is_compared_with_tcpdump_and_not_with_pwrus_polling():
    results = {"tracing-multi": {"text": 120_000}, "pwru": {"text": 6e6}, "tcpdump": {"text": 40_000}}
    assert judged(results) == [("3", "≤ 130,000", "met")]


def test_a_light_trace_is_compared_with_the_same_work_of_tcpdump():
    results = {"kprobe-multi": {"light_unmatched": 5000}, "tcpdump": {"unmatched": 1000}}
    assert judged(results) == [("5", "≤ 4,500", "**missed**")]


def test_the_module_is_compared_with_the_kprobe_back_end():
    results = {"trampoline": {"start_and_exit": 1e9}, "kprobe": {"start_and_exit": 8e9}}
    assert ("1/8", "≤ 1/10", "**missed**") in judged(results)


def test_an_aim_is_shown_beside_the_guard_and_is_never_called_missed():
    def outcomes(figure):
        return [row[-1] for row in judged({"tracing-multi": {"start_and_exit": figure}})]

    assert outcomes(1.9e9) == ["met", "met"]
    assert outcomes(2.1e9) == ["met", "not yet"]
    assert outcomes(9e9) == ["**missed**", "not yet"]


def test_where_pwru_does_not_run_another_kernel_stands_in_and_the_table_says_so(tmp_path):
    store = Store(tmp_path, "7.3")
    store.save(Result("none", "7.3.1", figures=BASELINE))
    store.save(Result("tracing-multi", "7.3.1", figures={"unmatched": 50, "functions": 1700}))
    store.save(Result("pwru", "7.3.1", failures=["pwru ended with 1: bad BTF"]))
    Store(tmp_path, "6.12").save(Result("pwru", "6.12.9", figures={"unmatched": 1000, "functions": 1400}))

    text, whole = speed_report(store, ["tracing-multi", "pwru"])

    assert whole
    assert "| 1/20 " in text
    assert "1,400" not in text
    assert "measured on Linux 6.12.9" in text
    assert "no figures on this kernel" in text
    assert "bad BTF" in text


def test_a_back_end_that_was_not_reached_is_a_failure(tmp_path):
    store = Store(tmp_path, "7.3")
    store.save(Result("none", figures=BASELINE))
    text, whole = speed_report(store, ["tracing-multi"])
    assert not whole
    assert "Not measured, tracing-multi" in text


def test_a_subset_starts_each_tracer_once():
    options = parse_arguments(["show", ".", "6.12", "speed", "--only=unmatched,matched", "--tracers=pktrace"])
    assert options.tracers == ["trampoline", "kprobe-multi"]
    assert len(speed.Bench("trampoline", options.only, None, {}).runs()) == 1


@pytest.mark.parametrize(
    ("summary", "expected"),
    [
        (Summary("kprobe", 2000, 1716, packets=1), Totals(1, 0, 1716)),
        (Summary("kprobe", 2000, 1716, packets=12345, lost=Lost(7, 4321)), Totals(12345, 4321, 1716)),
        (Summary("kprobe", 2000, 1716, lost=Lost(events=7)), Totals(0, 0, 1716)),
    ],
)
def test_the_summary_that_pktrace_prints_is_understood(summary, expected):
    assert read_totals(f"Tracing all packets.\n\n{summary_text(summary)}\n") == expected


def test_a_missing_summary_is_a_failure():
    with pytest.raises(Failure, match="no summary: pktrace: no BTF"):
        read_totals("pktrace: no BTF\n")


def test_pwrus_count_of_functions_comes_from_its_progress_bar():
    assert pwru_functions("2026/01/02 03:04:05 Attaching kprobes (via kprobe)...\n") is None
    assert pwru_functions("2026/01/02 03:04:05 Attaching...\n3 / 1537 [>_____] 0.20% ? p/s") == 1537


@pytest.mark.parametrize(
    ("tracer", "text"),
    [
        (
            "pwru",
            b"0x1 0 [a(1)]  udp_rcv\n0x1 0 [a(1)] __udp_rcv\n0x1 0 [a(1)] udp_rcv_x\n0x1 0 [a] udp_rcv\n",
        ),
        ("tcpdump", b"1.2 IP 10.0.9.1.4 > 10.0.9.2.9000: UDP, length 64\n" * 2),
        ("kprobe", b"#1  UDP\n    as #7\n#12  UDP  as #1, delivered\n#1  UDP, continued\n"),
    ],
)
def test_packets_are_counted_wherever_the_output_is_cut(tracer, text):
    for cut in range(len(text)):
        counter = PacketCounter(tracer)
        counter.feed(text[:cut])
        counter.feed(text[cut:])
        assert counter.count == 2


def test_mapped_files_leave_out_what_the_cgroup_is_charged_for():
    smaps = """\
00400000-00500000 r-xp 00001000 00:1b 12    /usr/bin/a program
Rss:                 900 kB
Anonymous:           100 kB
VmFlags: rd ex mr mw me
7f0000000000-7f0002000000 r--s 00001000 00:0f 34    anon_inode:bpf-map
Rss:               32768 kB
Anonymous:             0 kB
7f0003000000-7f0004000000 rw-p 00000000 00:00 0
Rss:                4000 kB
Anonymous:          4000 kB
"""
    assert mapped_files(smaps) == {("/usr/bin/a program", "00001000"): 800 * 1024}


def test_the_soak_ignores_one_passing_peak():
    assert soak.memory_at([(1, 50), (2, 90), (3, 51), (20, 70)], packets=2) == 51


def test_a_report_is_held_against_tshark_with_start_up_and_shown_without():
    whole, each = scaling.race_rows("Load", 10_000, scaling.Race(0.6, 1.0), scaling.Race(0.2, 0.8))
    assert whole[1:] == ["0.60 s", "1.00 s", "0.60", "≤ 0.5", "not yet"]
    assert each[1:4] == ["40 µs", "20 µs", "2.00"]


def test_start_up_does_not_hide_a_report_that_is_worse_than_linear():
    usage = dict(zip(scaling.SIZES, (scaling.Usage(seconds, 40e6) for seconds in (1.0, 1.1, 3.0))))
    time_row, memory_row = scaling.rows("text", usage)
    assert time_row[-3:] == ["20.00", "≤ 12", "**missed**"]
    assert memory_row[-3:] == ["1.00", "≤ 1.1", "met"]
