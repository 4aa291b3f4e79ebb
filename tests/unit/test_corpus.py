"""Replays the recordings of the kernel tests. `./check corpus` shows what a change has made of them."""

import json
import math
from functools import cache
from itertools import zip_longest

import pytest

from pktrace.cli.main import main
from pktrace.output.text.findings import finding_text
from pktrace.subsystems.framework.declarations import CAUSES
from pktrace.subsystems.framework.rules import RULES
from tests.corpus import archives
from tests.corpus.coverage import Coverage, key_of, name_of
from tests.corpus.replay import replay, texts
from tests.corpus.sources import expected_names, source_of
from tests.corpus.unrecorded import UNRECORDED
from tests.kernel.cases.judging import assert_is_answered
from tests.kernel.cases.names import ONE_HOST
from tests.kernel.cases.one_host import assert_says_what_one_host_can
from tests.stripping import differences, light_of

GROUPS = archives.groups()
LIGHT_OF = cache(light_of)


@pytest.fixture(scope="session")
def recordings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpus")
    return cache(lambda group: archives.unpack(group, folder))


def test_every_case_and_scenario_has_a_recording(recordings):
    found = {group: set(map(source_of, recordings(group))) for group in GROUPS}

    assert found == expected_names(), "run ./check corpus record"


@pytest.mark.parametrize("group", GROUPS)
def test_the_recordings_give_their_verdicts_and_findings(recordings, group):
    replays = {name: replay(path) for name, path in recordings(group).items()}

    assert [name for name, each in replays.items() if not each.is_whole()] == [], "record them again"
    for finding in (each for replayed in replays.values() for each in replayed.conclusion.findings):
        text = finding_text(finding, width=80)
        assert sum(math.ceil(len(line) / 80) for line in text.splitlines()) <= 15, text
    for path, text in texts(group, replays).items():
        # Only the first pair, as pytest takes minutes to compare two long texts.
        pairs = zip_longest(text.splitlines(), path.read_text().splitlines())
        assert next((pair for pair in pairs if pair[0] != pair[1]), None) is None, "see ./check corpus"


@pytest.mark.parametrize("group", GROUPS)
def test_a_light_trace_would_have_said_the_same(recordings, group):
    for name, path in recordings(group).items():
        assert differences(path, LIGHT_OF) == {}, name


@pytest.mark.parametrize("case", sorted(expected_names()["cases"]))
def test_a_case_gets_its_answer_on_every_kernel(recordings, case, tmp_path):
    for path in (path for name, path in recordings("cases").items() if source_of(name) == case):
        assert main(["report", str(path), "--json", "--output-file", str(tmp_path / "json")]) == 0
        judge = assert_says_what_one_host_can if case.endswith(ONE_HOST) else assert_is_answered
        judge(case, list(map(json.loads, (tmp_path / "json").read_text().splitlines())))


@pytest.fixture(scope="module")
def coverage(recordings):
    reached = Coverage()
    with reached.watching():
        for path in (path for group in GROUPS for path in recordings(group).values()):
            reached.add(replay(path).verdicts)
    return reached


def test_every_rule_and_cause_is_reached_and_no_two_rules_of_one_rank_answer(coverage):
    by_hand = Coverage()
    with by_hand.watching():
        by_hand.add(entry.verdict() for entry in UNRECORDED.values())

    causes = {key_of(cause.name, cause.subcause) for cause in CAUSES}
    assert len(causes) == len(CAUSES), "one would pass for another"
    assert {
        "ties": coverage.ties | by_hand.ties,
        "rules": set(map(name_of, RULES)) - coverage.rules - by_hand.rules,
        "causes": causes - coverage.causes - by_hand.causes,
    } == {"ties": set(), "rules": set(), "causes": set()}


@pytest.mark.parametrize("cause", UNRECORDED)
def test_a_log_is_built_by_hand_only_for_a_cause_that_no_recording_has(coverage, cause):
    verdict = UNRECORDED[cause].verdict()

    assert key_of(verdict.cause, verdict.subcause) == cause
    assert cause not in coverage.causes, "remove it from tests/corpus/unrecorded.py"


def test_a_healthy_request_fits_one_screen(recordings, capfd):
    for path in (path for name, path in recordings("cases").items() if source_of(name) == "healthy-http"):
        assert main(["report", str(path)]) == 0
        assert 10 < len("".join(capfd.readouterr()).splitlines()) <= 45
