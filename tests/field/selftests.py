"""Runs the kernel's own network selftests under a trace, and judges it: `./check field selftests`.

    python -m tests.field.selftests [--recorded] [GROUP...]

Each group has a guest of its own. With --recorded none is started, and the last recordings are judged again.
"""

import argparse
import os
import shlex
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

from tabulate import tabulate

from tests.field.accounts import differences, read_ends
from tests.field.groups import GROUPS
from tests.field.hits import read_hits, read_runs

FIELD = Path(os.environ["PKTRACE_LAB"], "field")
MAX_SHARE_WITHOUT_CAUSE = 0.02


def record(group):
    folder = FIELD / group
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    modules, selftests = GROUPS[group]
    command = ["env", f"PKTRACE_KMOD={os.environ['PKTRACE_KMOD']}", "lab/trace-selftests", str(folder)]
    subprocess.run(
        ["lab/guest", "6.12", shlex.join([*command, modules, *selftests])],
        env={"TIMEOUT": "900", **os.environ, "RW": str(folder)},
        check=True,
    )


def run_at(time, runs):
    """A namespace's last packets are dropped after its test has ended."""
    return next((run for run in reversed(runs) if run.start <= time), runs[0])


def causes_by_selftest(drops, runs):
    found = {run: Counter() for run in runs}
    for drop in drops:
        verdict = drop.packet.verdict
        cause = "/".join(filter(None, (verdict.cause, verdict.subcause)))
        found[run_at(drop.time, runs)]["routine" if verdict.routine else cause] += 1
    for run, causes in found.items():
        routine = causes.pop("routine", 0)
        listed = ", ".join(f"{cause} {count}" for cause, count in causes.most_common())
        yield Path(run.name).stem, round(run.end - run.start), routine, listed


def judge(folder):
    """The figures, the rows of the table of causes, and what is wrong."""
    tracefs = (folder / "tracefs").read_text()
    hits, runs = read_hits(tracefs), read_runs(tracefs)
    ends, summary = read_ends(str(folder / "trace.pktrace"))
    missing, invented = differences(hits, ends, runs[-1].end)
    drops = [end for end in ends if end.is_drop]
    serious = [drop for drop in drops if not drop.packet.verdict.routine]
    excused = [end for end in ends if not end.is_drop]
    figures = {
        "selftests": len(runs),
        "hits on network packets": sum(end.hit is not None for end in ends) + sum(missing.values()),
        "  shown as drops": sum(drop.hit is not None for drop in drops),
        "  had done their job": len(excused),
        "  not seen": sum(missing.values()),
        "losses that pktrace counted": summary.lost.events + summary.lost.packets,
        "drops without a hit": sum(drop.hit is None for drop in drops),
        "routine drops": len(drops) - len(serious),
        "other drops": len(serious),
        "  without a cause": sum(drop.lacks_cause for drop in serious),
    }
    faults = [f"{run.name} ended with status {run.status}" for run in runs if run.status]
    if figures["  not seen"] > figures["losses that pktrace counted"]:
        faults.append(f"hits that pktrace neither saw nor counted as lost: {dict(missing)}")
    if invented:
        faults.append(f"hits that tracefs does not have: {dict(invented)}")
    if hidden := Counter((*end.hit, end.packet.verdict.cause) for end in excused if not end.is_documented):
        faults.append(f"hits that are neither drops nor documented as having done their job: {dict(hidden)}")
    return figures, list(causes_by_selftest(drops, runs)), [f"{folder}: {fault}" for fault in faults]


def main():
    parser = argparse.ArgumentParser(prog="check field selftests")
    parser.add_argument("--recorded", action="store_true", help="judge the last recordings again")
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=", ".join(GROUPS))
    options = parser.parse_args()
    if unknown := set(options.groups) - set(GROUPS):
        parser.error(f"no group is named {min(unknown)}. There are {', '.join(GROUPS)}.")
    total, rows, faults = Counter(), [], []
    for group in options.groups or GROUPS:
        if not options.recorded:
            record(group)
        figures, its_rows, its_faults = judge(FIELD / group)
        total.update(figures)
        rows += its_rows
        faults += its_faults
    headers = ("Selftest", "Seconds", "Routine", "Other drops")
    print(tabulate(rows, headers, maxcolwidths=[None, None, None, 70]), end="\n\n")
    for name, number in total.items():
        print(f"{name:30}{number:7,}")
    share = total["  without a cause"] / max(total["other drops"], 1)
    print(f"\n{share:.1%} of the drops that are not routine lack a cause. The recordings are in {FIELD}.")
    if share >= MAX_SHARE_WITHOUT_CAUSE:
        faults.append(f"under {MAX_SHARE_WITHOUT_CAUSE:.0%} may lack a cause")
    sys.exit("\n".join(f"FAILED: {fault}" for fault in faults) or None)


if __name__ == "__main__":
    main()
