"""From a folder's recordings and manifest to a judgement of each network."""

from __future__ import annotations

import json
import re
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from pktrace.output.formats.json_lines import finding_record
from pktrace.output.text.findings import finding_text
from tests.corpus.replay import replay
from tests.field.mistakes.falsehoods import falsehoods
from tests.field.mistakes.judge import (
    blames_another,
    blames_another_knob,
    classify,
    classify_slowness,
    truths,
)
from tests.field.mistakes.mutations import mistake
from tests.field.mistakes.parts import healthy
from tests.field.mistakes.steps import Mistake, Network

SAMPLE = Path(__file__).parents[2] / "unit/samples/mistakes.tar.xz"
PATH_VALUES = ("rate", "delay")  # a path that is simply full or long may be only a note


class Result(NamedTuple):
    network: Network
    mistake: Mistake | None  # None for a whole network
    entry: dict  # of the manifest
    findings: list[dict]
    verdict: str | None = None
    false: tuple[str, ...] = ()
    blames_another: bool = False


def report(recording):
    """Its findings and then its notes, by their network's name, and what the trace says that it has missed.

    They are JSON's records, with only those decisions that a screen of 80 columns has room for.
    """
    conclusion, found = replay(recording).conclusion, {}
    entries = [("finding", each) for each in conclusion.findings] + [
        ("note", each) for each in conclusion.notes
    ]
    for record_type, finding in entries:
        shown = tuple(each for each in finding.decisions if f": {each.text}" in finding_text(finding))
        record = finding_record(replace(finding, decisions=shown), record_type)
        found.setdefault(network_of(record), []).append(record)
    return found, conclusion.caveats


def network_of(record):
    name = re.search(r"\b([mw]\d+)-[a-z]", f"{record['netns']} {json.dumps(record)}")
    return name and name[1]


def findings_in(records):
    return [each for each in records if each["type"] == "finding"]


def judge(entry, records):
    """None if the generator has changed, so that the seed is now another network."""
    made = mistake(entry["seed"]) if entry["name"].startswith("m") else None
    network = made.network if made else healthy(entry["seed"])
    if network.digest() != entry["digest"]:
        return None
    findings = findings_in(records)
    if not made:
        return Result(network, None, entry, findings)
    if network.load and made.changed[0].value in PATH_VALUES:
        findings = findings or records
    first, truth = findings[0] if findings else None, truths(made, entry["refused"])
    false = tuple(falsehoods(first or {}, network, entry["refused"], entry["routes"]))
    if network.load:
        step = made.changed[0].step
        verdict, is_astray = classify_slowness(first, step), blames_another_knob(first, step)
        return Result(network, made, entry, findings, verdict, false, is_astray)
    return Result(network, made, entry, findings, classify(first, truth), false, blames_another(first, truth))
