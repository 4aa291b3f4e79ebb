"""The steps that bench/run takes: `prepare` and `show` on this machine, `measure` in a guest."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Callable

from bench import scaling, soak, speed, targets, traffic, watch
from bench.errors import Failure
from bench.markdown import MISSED
from bench.results import Result, Store
from bench.tracers import AUTO, PEERS, PWRU, TCPDUMP

# The first is the kernel's best. On 6.1 pwru attaches a kprobe at a time, and is measured only when named.
TRACERS = {
    "7.3": ("tracing-multi", "kprobe-multi", AUTO, *PEERS),
    "6.12": ("trampoline", "kprobe-multi", AUTO, *PEERS),
    "6.1": ("trampoline", "kprobe", TCPDUMP),
}
BACKENDS = (*targets.EVERY_BACKEND, "kprobe", AUTO)


def _list_of(choices: Sequence[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        words = text.split(",")
        for word in words:
            if word not in choices:
                raise argparse.ArgumentTypeError(f"'{word}' is not one of {', '.join(choices)}")
        return words

    return parse


def parse_arguments(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="bench/run", usage="see bench/run --help", add_help=False)
    parser.add_argument("step", choices=("prepare", "measure", "show"))
    parser.add_argument("folder", type=Path)
    parser.add_argument("series", choices=TRACERS)
    parser.add_argument("form", choices=("speed", "soak", "report", "watch", "watch-soak", "watch-resets"))
    parser.add_argument("--only", type=_list_of(speed.MEASURES), default=speed.MEASURES)
    parser.add_argument("--tracers", type=_list_of(("pktrace", *PEERS, *BACKENDS)))
    parser.add_argument("--seconds", type=float, default=600)
    options = parser.parse_args(arguments)

    usual = TRACERS[options.series]
    groups = {"pktrace": [tracer for tracer in usual if tracer not in PEERS]}
    names = [name for word in options.tracers or usual for name in groups.get(word, [word])]
    options.tracers = list(dict.fromkeys(names))
    if options.form == "speed":
        options.tracers = [name for name in options.tracers if speed.is_needed(name, options.only)]
    options.backends = [name for name in options.tracers if name not in PEERS]
    if options.form != "speed":
        if not options.backends:
            parser.error(f"{options.form} measures pktrace only")
        options.tracers = options.backends = options.backends[:1]
    return options


def _program(store: Store) -> Path:
    return store.folder / "traffic"


def prepare(store: Store, options: argparse.Namespace) -> int:
    """Clears what this run replaces, and prints the tracers for bench/run to fetch or build."""
    traffic.build(_program(store))
    stale = {"speed": [speed.NO_TRACER, *options.backends], "soak": ["soak"], "report": []}
    for name in stale.get(options.form, [options.form]):
        store.forget(name)
    print(*options.tracers)
    return 0


def measure(store: Store, options: argparse.Namespace) -> int:
    if "PKTRACE_GUEST" not in os.environ:
        raise Failure("measuring changes the system, and is only for a guest. Use bench/run.")
    if options.form == "speed":
        speed.measure(store, _program(store), options.tracers, options.only)
    elif options.form == "soak":
        store.save(soak.measure(_program(store), options.backends[0], options.seconds))
    elif options.form == "watch":
        store.save(watch.measure_cost(_program(store)))
    elif options.form in ("watch-soak", "watch-resets"):
        of_resets = options.form == "watch-resets"
        store.save(watch.measure_soak(_program(store), options.seconds, of_resets=of_resets))
    else:
        scaling.record(_program(store), options.backends[0], store.folder)
    return 0


def _load(store: Store, name: str) -> Result:
    result = store.load(name)
    if result is None:
        raise Failure(f"nothing was measured on {store.series}")
    return result


def speed_report(store: Store, tracers: Sequence[str]) -> tuple[str, bool]:
    """The table, and whether pktrace came through every measurement."""
    results = {name: result for name in (*BACKENDS, *PEERS) if (result := store.load(name))}
    results[speed.NO_TRACER] = _load(store, speed.NO_TRACER)
    backends = [name for name in tracers if name not in PEERS]
    failures = {name: results[name].failures if name in results else ["not reached"] for name in tracers}
    # Where pwru does not run, its figures from another kernel stand in, and the table's notes say so.
    candidates = [results.get(PWRU), *(Store(store.folder, series).load(PWRU) for series in TRACERS)]
    measured = [result for result in candidates if result and result.figures.keys() - {"functions"}]
    if measured and measured[0] is not candidates[0]:
        measured[0].figures.pop("functions", None)  # another kernel has other functions
        results[PWRU] = measured[0]
    notes = [f"Not measured, {name}: {text}" for name, texts in failures.items() for text in texts]
    text = "\n\n".join([targets.render(backends, results), *notes])
    return text, not any(failures[name] for name in backends)


def show(store: Store, options: argparse.Namespace) -> int:
    whole = True
    if options.form == "speed":
        text, whole = speed_report(store, options.tracers)
    elif options.form == "soak":
        text = soak.render(_load(store, "soak"))
    elif options.form == "watch":
        text = watch.render_cost(_load(store, "watch"))
    elif options.form in ("watch-soak", "watch-resets"):
        text = watch.render_soak(_load(store, options.form))
    else:
        text = scaling.render(store.folder)
    print(text, end="\n\n")
    return 2 if not whole else 1 if MISSED in text else 0


def main() -> int:
    options = parse_arguments(sys.argv[1:])
    step = {"prepare": prepare, "measure": measure, "show": show}[options.step]
    try:
        return step(Store(options.folder, options.series), options)
    except Failure as failure:
        print(f"bench: {failure}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
