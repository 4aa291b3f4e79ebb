"""The limits that keep pktrace's costs from growing, the aims, and the table of the figures."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Callable, NamedTuple

from bench import modules, ruleset
from bench.markdown import megabytes, outcome, table
from bench.results import Result
from bench.speed import BURST_PACKETS, NO_TRACER
from bench.tracers import AUTO, PEERS, PWRU, TCPDUMP

ITSELF = "itself"
EVERY_BACKEND = ("tracing-multi", "kprobe-multi", "trampoline")
HEADS = ("Measure", "Back end", "pktrace", "Compared with", "Ratio", "Target", "")
# The aim for `report --brief` on real TCP, as a share of tshark's CPU time. Start-up is included.
SHARE_OF_TSHARK = 1 / 2


def _count(value: float) -> str:
    return f"{value:,.0f}"


def _billions(value: float) -> str:
    return f"{value / 1e9:,.2f} G"


def _seconds(value: float) -> str:
    return f"{value / 1e9:,.2f} s"


def _percent(value: float) -> str:
    return f"{value:.3%}"


def _times(value: float) -> str:
    return f"{value:.2f} times"


def _fraction(ratio: float) -> str:
    return f"1/{1 / ratio:.3g}" if 0.001 < ratio <= 0.5 else f"{ratio:.3g}"


class Limit(NamedTuple):
    """`compare` is "<=", "<" or ">". The bound is on the ratio, unless `absolute`."""

    bound: float
    compare: str = "<="
    absolute: bool = False

    def holds(self, value: float) -> bool:
        return {"<=": value <= self.bound, "<": value < self.bound, ">": value > self.bound}[self.compare]

    def text(self, unit: Callable[[float], str]) -> str:
        return f"{self.compare.replace('<=', '≤')} {(unit if self.absolute else _fraction)(self.bound)}"


class Target(NamedTuple):
    title: str
    figure: str
    limits: Mapping[str, Limit]  # by back end; the others are shown without a target
    unit: Callable[[float], str] = _count
    peer: str = PWRU
    peer_figure: str | None = None  # where it is not `figure`


def _all(limit: Limit) -> dict[str, Limit]:
    return dict.fromkeys(EVERY_BACKEND, limit)


def _at_most(**bounds: float) -> dict[str, Limit]:
    return {backend.replace("_", "-"): Limit(bound, absolute=True) for backend, bound in bounds.items()}


def _beside_tcpdump(
    title: str,
    figure: str,
    limits: Mapping[str, Limit] | None = None,
    unit: Callable[[float], str] = _count,
    peer_figure: str | None = None,
) -> Target:
    return Target(title, figure, limits or {}, unit, TCPDUMP, peer_figure or figure.removeprefix("light_"))


# A limit is about a twentieth above the figure that it guards. The module's are those of 6.1, its dearest.
_REJECT = _at_most(tracing_multi=11_000, kprobe_multi=21_500, trampoline=6_700)
_BUSY_REJECT = {backend: limit._replace(bound=limit.bound * 1.3) for backend, limit in _REJECT.items()}
_MATCH = _at_most(tracing_multi=34_000, kprobe_multi=53_500)
_ATTACH = {"trampoline": Limit(1 / 10)}
_NOTHING = _all(Limit(0, absolute=True))
_AMONG_MODULES = f"With {modules.WANTED} modules"
_AMONG_RULES = f"With {ruleset.RULES:,} rules"

GUARDS = (
    Target("Packet that does not match", "unmatched", _REJECT),
    _beside_tcpdump("Packet that does not match", "unmatched"),
    Target("Packet that does not match", "unmatched", {"trampoline": Limit(1, "<")}, peer="kprobe-multi"),
    Target("The same with empty programs: the floor", "floor", {}, peer_figure="unmatched"),
    Target("No match, while 100 others are followed", "followed", _BUSY_REJECT),
    Target("64 KB TCP write that does not match", "tcp", {"trampoline": Limit(1.2 / 8)}),
    _beside_tcpdump("64 KB TCP write that does not match", "tcp"),
    Target("Scapy-style filter, no match", "scapy", _all(Limit(1.1)), peer=ITSELF, peer_figure="unmatched"),
    Target("Packet that matches, kernel", "matched", _MATCH),
    _beside_tcpdump("Packet that matches, kernel", "matched"),
    _beside_tcpdump("Kernel and reader, text to a file", "text", _at_most(tracing_multi=130_000)),
    _beside_tcpdump("Kernel and reader, healthy, `--drops`", "drops", peer_figure="text"),
    _beside_tcpdump(
        "Kernel and reader, `-q -w`", "write", _at_most(tracing_multi=90_000), peer_figure="text"
    ),
    _beside_tcpdump(
        "`--light`: no match", "light_unmatched", _at_most(tracing_multi=4_200, kprobe_multi=4_500)
    ),
    _beside_tcpdump("`--light`: 64 KB TCP write, no match", "light_tcp"),
    _beside_tcpdump("`--light`: a match, kernel", "light_matched", _at_most(tracing_multi=18_000)),
    _beside_tcpdump("`--light`: a match, kernel and reader", "light_text"),
    Target(
        "`--light`: start and exit",
        "light_start_and_exit",
        _at_most(tracing_multi=2.7e9),
        _billions,
        peer_figure="start_and_exit",
    ),
    Target(
        "`--light`: peak memory",
        "light_memory",
        _at_most(tracing_multi=100e6),
        megabytes,
        peer_figure="memory",
    ),
    _beside_tcpdump(
        "`--brief`: a matching transfer, of untraced",
        "brief_transfer",
        _all(Limit(2.5, absolute=True)),
        _times,
    ),
    _beside_tcpdump("`--brief`: a short connection", "brief_connection", _all(Limit(2.6e6, absolute=True))),
    Target("`--light`: functions", "light_functions", {}),
    Target(f"{_AMONG_RULES}: no match, above untraced", "rules_unmatched", {}, _percent),
    Target(
        f"{_AMONG_RULES}: the same, `--light`",
        "light_rules_unmatched",
        _at_most(**{AUTO: 0.1}),
        _percent,
        peer_figure="rules_unmatched",
    ),
    Target(f"{_AMONG_RULES}: until the first drop is printed", "rules_first_drop", {}, _billions),
    Target(
        f"{_AMONG_MODULES}: start and exit", "modules_start_and_exit", _at_most(**{AUTO: 3.3e9}), _billions
    ),
    Target(f"{_AMONG_MODULES}: descriptors", "modules_descriptors", {}),
    Target(
        "Start to ready, no cache",
        "start_uncached",
        {"tracing-multi": Limit(1)},
        _billions,
        peer_figure="start",
    ),
    Target("Start to ready, warm cache", "start", _all(Limit(1)), _billions),
    Target("Scapy layers imported for a pcap filter", "scapy_layers", _NOTHING),
    Target("Exit", "exit", {}, _billions),
    Target("Start and exit", "start_and_exit", _at_most(tracing_multi=3.1e9), _billions),
    Target(
        "The one file: start and exit, more",
        "file_start_and_exit",
        _all(Limit(5e8, absolute=True)),
        _billions,
    ),
    Target("Start and exit", "start_and_exit", _ATTACH, _billions, peer="kprobe"),
    Target("Start and exit, with waits", "start_and_exit_elapsed", _ATTACH, _seconds, peer="kprobe"),
    _beside_tcpdump("Start and exit", "start_and_exit", unit=_billions),
    _beside_tcpdump("CPU when idle", "idle", _all(Limit(0.001, absolute=True)), _percent),
    Target("Peak memory", "memory", _all(Limit(1)), megabytes),
    Target("Peak memory, no cache", "memory_uncached", _all(Limit(1)), megabytes, peer_figure="memory"),
    Target(f"Lost of a burst of {BURST_PACKETS:,}", "burst_lost", _NOTHING),
    Target("Functions, all modules", "functions", _all(Limit(1, ">"))),
)
AIMS = (
    Target("Aim: start and exit", "start_and_exit", _at_most(tracing_multi=2e9), _billions),
    Target(
        "Aim: the same, `--light`",
        "light_start_and_exit",
        _at_most(tracing_multi=1.2e9),
        _billions,
        peer_figure="start_and_exit",
    ),
    Target(
        "Aim: peak memory, `--light`",
        "light_memory",
        _at_most(tracing_multi=70e6),
        megabytes,
        peer_figure="memory",
    ),
)


def _row(target: Target, result: Result, peer: Result | None) -> list[str]:
    value = result.figures[target.figure]
    reference = peer.figures.get(target.peer_figure or target.figure) if peer else None
    ratio = value / reference if reference and reference > 0 else None
    limit = target.limits.get(result.tracer)
    judged = value if limit and limit.absolute else ratio
    peer_name = "pcap filter" if target.peer == ITSELF else target.peer
    return [
        target.title,
        result.tracer,
        target.unit(value),
        "" if reference is None else f"{peer_name} {target.unit(reference)}",
        "" if ratio is None else _fraction(ratio),
        limit.text(target.unit) if limit else "",
        ""
        if limit is None
        else "no peer"
        if judged is None
        else outcome(limit.holds(judged), is_aim=target in AIMS),
    ]


def rows(backends: Sequence[str], results: Mapping[str, Result]) -> Iterator[list[str]]:
    shown = set()
    for target in (*GUARDS, *AIMS):
        for backend in backends:
            result = results.get(backend)
            if result is None or target.figure not in result.figures:
                continue
            peer = result if target.peer == ITSELF else results.get(target.peer)
            if target in AIMS and backend not in target.limits:
                continue
            # A comparison between back ends is shown only where it has a limit, and both were measured.
            if target.peer not in PEERS and not (peer and backend in target.limits):
                continue
            # Without tcpdump, a row would only repeat the figure above it.
            if peer or backend in target.limits or (target.figure, backend) not in shown:
                shown.add((target.figure, backend))
                yield _row(target, result, peer)


def _notes(results: Mapping[str, Result]) -> Iterator[str]:
    baseline = results[NO_TRACER]
    yield (
        f"Linux {baseline.kernel}, {baseline.date}. Counts are instructions (G: billions). For traffic"
        f" they are the cost above no tracer, which is {_count(baseline.figures['unmatched'])} for a packet"
        f" and {_count(baseline.figures['tcp'])} for a TCP write."
    )
    if "transfer" in baseline.figures:
        write, connection = (_count(baseline.figures[name]) for name in ("transfer", "connections"))
        yield f"Untraced, a write of the transfer takes {write}, and a short connection {connection}."
    if TCPDUMP in results:
        yield "tcpdump's figures are those of two together, one at each end of the link."
    pwru = results.get(PWRU)
    if pwru and pwru.figures:
        elsewhere = "" if pwru.kernel == baseline.kernel else " It has no figures on this kernel."
        yield f"pwru {pwru.version} was measured on Linux {pwru.kernel}, {pwru.date}.{elsewhere}"


def render(backends: Sequence[str], results: Mapping[str, Result]) -> str:
    return "\n\n".join([table(HEADS, list(rows(backends, results))), *_notes(results)])
