"""Makes mistakes in healthy networks, and judges what pktrace finds: `./check field mistakes`."""

import argparse
import json
import os
import shlex
import shutil
import subprocess
import sys
import tarfile
from collections import Counter
from pathlib import Path

from tabulate import tabulate

from tests.field.mistakes import watched
from tests.field.mistakes.judge import BLAMED, CLASSES, SHOWN
from tests.field.mistakes.recording import parse_seeds
from tests.field.mistakes.results import SAMPLE, findings_in, judge, report

KEPT = Path(os.environ["PKTRACE_LAB"], "field", "mistakes")
MIN_NAMED = 0.85


def record(folder, seeds, kernel, watch):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    command = [
        sys.executable,
        "-m",
        "tests.field.mistakes.recording",
        folder,
        KEPT / f"works-{kernel}.json",
        seeds,
        *["watch"] * watch,
    ]
    module = os.environ.get("PKTRACE_KMOD")
    before = "lab/add-services && " + (f"insmod {shlex.quote(module)} && " if module else "")
    settings = {"TIMEOUT": str(300 + 20 * len(parse_seeds(seeds))), **os.environ, "RW": str(KEPT)}
    return subprocess.run(
        ["lab/guest", kernel, before + shlex.join(map(str, command))], env=settings
    ).returncode


def keep(folder):
    with tarfile.open(SAMPLE, "w:xz") as archive:
        for path in [folder / "manifest.json", *sorted(folder.glob("*.pktrace"))]:
            archive.add(path, path.name)


def is_named(result):
    return result.verdict in (BLAMED, SHOWN)


def setting_of(result):
    step, name, _ = result.mistake.changed[0]
    return name if step.kind == "qdisc" else step.identity


def table(title, results, key):
    rows = []
    for name in [*sorted(set(map(key, results))), "all"]:
        group = [each for each in results if name in (key(each), "all")]
        classes = Counter(each.verdict for each in group)
        flags = sum(bool(each.false) for each in group), sum(each.blames_another for each in group)
        named = f"{sum(map(is_named, group)) / len(group):.0%}"
        rows.append([name, len(group), *(classes[each] for each in CLASSES), named, *flags])
    return tabulate(rows, [title, "mistakes", *CLASSES, "named", "FALSE", "blames another"])


def show(result, with_steps):
    network, refused = result.network, result.entry["refused"]
    flags = [
        result.verdict or "WHOLE",
        *["FALSE"] * bool(result.false),
        *["blames another"] * result.blames_another,
    ]
    print(f"{network.name} ({network.part}, {result.entry['recording']}): {', '.join(flags)}")
    if result.mistake:
        print(f"  truth: {result.mistake.description}")
    if network.load:
        print("  load: {} of {};".format(*network.load), "slower by a factor of", result.entry["slowdown"])
    print(
        "  traffic: {} from {} to {} port {}; filter: {}".format(
            network.traffic.protocol, network.traffic.netns, *network.traffic[2:]
        )
    )
    for step in network.steps:
        if with_steps or str(step) in refused:
            print(f"    {'refused: ' * (str(step) in refused)}{step}")
    for finding in result.findings[:1]:
        causes = "/".join(filter(None, (finding["cause"], finding["subcause"], finding.get("root_cause"))))
        print(f"  {finding['type']} ({causes}): {finding['headline']}. {finding['explanation']}")
        if rule := finding["rule"]:
            print(f"      rule in {rule['chain']}: {'its policy' if rule['policy'] else rule['text']}")
        for each in finding.get("decisions", ()):
            text = (
                "missing: " * bool(each.get("missing"))
                + each["text"]
                + (f" ({each['remark']})" if each.get("remark") else "")
            )
            print(f"    {'!' if each['blamed'] else ' '} {each['kind']} {each['netns']}: {text}")
    for finding in result.findings[1:]:
        print(f"  later: {finding['headline']}")
    print()


def read(folder, manifest, only):
    """The results, and what is wrong with the run itself."""
    results, problems = (
        [],
        [
            f"seed {seed}: the network does not work even without its mistake"
            for seed in manifest["unhealthy"]
        ],
    )
    entries = [entry for entry in manifest["networks"] if only in (None, entry["seed"])]
    for recording in dict.fromkeys(entry["recording"] for entry in entries):
        found, remarks = report(folder / recording)
        for remark in remarks:
            print(f"{recording}: {remark}")
        problems += [
            f"{recording}: a finding of no network: {each['headline']}"
            for each in findings_in(found.get(None, ()))
        ]
        for entry in entries:
            if entry["recording"] == recording:
                if result := judge(entry, found.get(entry["name"], [])):
                    results.append(result)
                else:
                    problems.append(f"{entry['name']}: the generator has changed since it was recorded")
    return results, problems


def main():
    parser = argparse.ArgumentParser(prog="./check field mistakes", description=__doc__)
    parser.add_argument(
        "seeds",
        nargs="?",
        default="0-99",
        help="such as 0-99 (the default) or 3,20-29. From 100000 on, a mistake slows the traffic",
    )
    parser.add_argument("kernel", nargs="?", default="7.3")
    parser.add_argument(
        "--recorded", action="store_true", help="judge the last recordings of these seeds again"
    )
    parser.add_argument(
        "--keep", action="store_true", help="make them the recordings that the unit tests replay"
    )
    parser.add_argument("--watch", action="store_true", help="compare pktrace watch with each trace")
    parser.add_argument("-v", "--verbose", action="store_true", help="show each mistake and its finding")
    parser.add_argument("--show", type=int, metavar="SEED", help="show a recorded one, with all its steps")
    options = parser.parse_intermixed_args()
    try:
        parse_seeds(options.seeds)[0]
    except (ValueError, IndexError):
        parser.error(f"'{options.seeds}' is no range of seeds, such as 0-99")
    folder = KEPT / options.seeds
    status = (
        0
        if options.recorded or options.show is not None
        else record(folder, options.seeds, options.kernel, options.watch)
    )
    if not (folder / "manifest.json").exists():
        sys.exit(f"{folder} has no recordings. Make them with: ./check field mistakes {options.seeds}")
    if options.keep:
        keep(folder)
    manifest = json.loads((folder / "manifest.json").read_text())
    results, problems = read(folder, manifest, options.show)
    if status or manifest["left"]:
        problems.append(f"the guest failed, with {len(manifest['left'])} seeds left")
    if options.show is not None:
        for result in results:
            show(result, with_steps=True)
        sys.exit(
            0 if results else f"Seed {options.show} is not in {folder}. Perhaps its mistake does no harm."
        )
    whole = [each for each in results if not each.mistake]
    counted = [each for each in results if each.mistake and not each.entry["works"]]
    if options.verbose:
        for result in [*counted, *(each for each in whole if each.findings)]:
            show(result, with_steps=False)
    if counted:
        print(table("part", counted, lambda each: each.network.part), end="\n\n")
        print(table("change", counted, lambda each: each.mistake.change), end="\n\n")
        print(table("step", counted, lambda each: each.mistake.changed[0].step.kind), end="\n\n")
    if slowed := [each for each in counted if each.network.load]:
        print(table("slowed by", slowed, setting_of), end="\n\n")
    print(
        f"{len(counted)} of {len(parse_seeds(options.seeds))} seeds count, "
        f"and {len(whole)} whole networks were traced, in {manifest['seconds']} s."
    )
    for seed, reason in manifest["unbuildable"].items():
        print(f"Seed {seed} could not be set up: {reason}")
    problems += [f"{each.network.name}: FALSE: {text}" for each in counted for text in each.false]
    problems += [
        f"{each.network.name} is whole, but: {finding['headline']}"
        for each in whole
        for finding in each.findings
    ]
    problems += [
        f"{each.network.name} is whole, but its traffic failed" for each in whole if not each.entry["works"]
    ]
    if not counted or sum(map(is_named, counted)) < MIN_NAMED * len(counted):
        problems.append(f"fewer than {MIN_NAMED:.0%} of the mistakes are named")
    if options.watch:
        problems += watched.problems_of(folder, [*counted, *whole], options.verbose)
    sys.stdout.flush()
    sys.exit("\n".join(problems) or 0)


main()
