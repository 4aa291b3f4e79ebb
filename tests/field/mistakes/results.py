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
from tests.field.mistakes.judge import blames_another, classify, truths
from tests.field.mistakes.mutations import mistake
from tests.field.mistakes.parts import healthy
from tests.field.mistakes.steps import Mistake, Network

SAMPLE = Path(__file__).parents[2] / "unit/samples/mistakes.tar.xz"


class Result(NamedTuple):
    network: Network
    mistake: Mistake | None  # None for a whole network
    entry: dict  # of the manifest
    findings: list[dict]
    verdict: str | None = None
    false: tuple[str, ...] = ()
    blames_another: bool = False


def report(recording):
    """Its findings by the name of their network, and what the trace says that it has missed.

    They are JSON's records, with only those decisions that a screen of 80 columns has room for.
    """
    conclusion, found = replay(recording).conclusion, {}
    for finding in conclusion.findings:
        shown = tuple(each for each in finding.decisions if f": {each.text}" in finding_text(finding))
        record = finding_record(replace(finding, decisions=shown))
        name = re.search(r"\b([mw]\d+)-[a-z]", f"{record['netns']} {json.dumps(record)}")
        found.setdefault(name and name[1], []).append(record)
    return found, conclusion.caveats


def judge(entry, findings):
    """None if the generator has changed, so that the seed is now another network."""
    made = mistake(entry["seed"]) if entry["name"].startswith("m") else None
    network = made.network if made else healthy(entry["seed"])
    if network.digest() != entry["digest"]:
        return None
    if not made:
        return Result(network, None, entry, findings)
    first, truth = findings[0] if findings else None, truths(made, entry["refused"])
    false = tuple(falsehoods(first or {}, network, entry["refused"], entry["routes"]))
    return Result(network, made, entry, findings, classify(first, truth), false, blames_another(first, truth))
