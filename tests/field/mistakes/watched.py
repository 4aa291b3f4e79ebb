"""Compares what `pktrace watch` said of each mistake's single attempt with the full trace beside it."""

import json
from collections import Counter

from pktrace.model import Call, Family
from pktrace.output.formats.json_lines import plain
from pktrace.session.events import read_events
from tests.field.mistakes.falsehoods import falsehoods
from tests.field.mistakes.judge import BLAMED, classify, truths
from tests.field.mistakes.results import findings_in, network_of
from tests.kernel.watching import CLASSES, CONTRADICTS, LEAST_SAME, MORE, NOTHING, SAME, compare, described


def _drops(recording):
    for event in read_events(str(recording)):
        ends = event.packets if isinstance(event, Family) else [event] if isinstance(event, Call) else []
        for verdict in (each.verdict for each in ends if each.verdict.kind in ("dropped", "failed")):
            yield {"cause": verdict.cause, "netns": verdict.netns, "rule": plain(verdict.rule)}


def _blames_the_mistake(finding, result):
    return result.mistake and classify(finding, truths(result.mistake, result.entry["refused"])) == BLAMED


def problems_of(folder, results, verbose):
    counts, problems = Counter(), []
    for name in dict.fromkeys(each.entry["recording"] for each in results):
        said = (folder / name).with_suffix(".watch") / "output"
        findings, drops = (
            findings_in(map(json.loads, said.read_text().splitlines())),
            list(_drops(folder / name)),
        )
        for result in (each for each in results if each.entry["recording"] == name):
            entry, network = result.entry, result.network
            watched = [each for each in findings if network_of(each) == network.name]
            false = [
                text
                for each in watched
                for text in falsehoods(each, network, entry["refused"], entry["routes"])
            ]
            verdict = CONTRADICTS if false else compare(watched, result.findings, drops)
            if watched and not (false or result.findings) and _blames_the_mistake(watched[0], result):
                verdict = MORE  # it has no filter, so it may see a packet that the trace's has missed
            if result.findings or verdict != NOTHING:
                counts[verdict] += 1
            if verdict == CONTRADICTS:
                problems.append(f"{network.name}: the watch contradicts the trace. {' '.join(false)}")
            if verbose and verdict != SAME and (watched or result.findings):
                print(f"{network.name}, watched: {verdict}. {result.mistake and result.mistake.description}")
                for who, each in [
                    *(("trace", one) for one in result.findings[:1]),
                    *(("watch", one) for one in watched),
                ]:
                    print(f"  {who}: {described(each)}")
    print("Beside the trace, the watch:", ", ".join(f"{each} {counts[each]}" for each in CLASSES))
    if counts[SAME] < LEAST_SAME * sum(counts.values()):
        problems.append(f"the watch has the same first finding for fewer than {LEAST_SAME:.0%}")
    return problems
