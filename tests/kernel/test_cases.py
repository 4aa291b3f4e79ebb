"""Faults that people really have, each traced as its user would: with its own filter and no options.

Each must get the same answer with --light.
"""

import contextlib
import json
import os
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.kernel.cases.answers import ANSWERS
from tests.kernel.pasting import pasted_check
from tests.kernel.support import LIGHT, pktrace

RUN = Path(__file__).with_name("cases") / "run"
CASES = sorted(path.stem for path in RUN.parent.glob("*.sh"))
DEPTHS = pytest.mark.parametrize("depth", [pytest.param("", id="full"), *LIGHT])


def cases(*, healthy):
    return [
        pytest.param(name, marks=pytest.mark.quick_on(ANSWERS[name].quick_on))
        for name in CASES
        if name.startswith("healthy-") == healthy
    ]


@contextlib.contextmanager
def set_up(name):
    with tempfile.TemporaryFile("w+") as output:
        setup = subprocess.Popen([RUN, name, "setup"], stdout=output, stderr=output, start_new_session=True)
        try:
            status = setup.wait(180)
            output.seek(0)
            assert status == 0, output.read()
            yield
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(setup.pid, signal.SIGKILL)  # its servers
            subprocess.run([RUN, name, "cleanup"], check=True)


def trace(name, *options):
    """How the command ended, and the records."""
    its_filter = subprocess.check_output([RUN, name, "filter"], text=True)
    result = pktrace("--json", *options, its_filter, "--", RUN, name, "traffic")
    records = [json.loads(line) for line in result.stdout.splitlines()]
    assert records and records[-1]["type"] == "summary", result.stderr
    return result, records


def verdict_of(record):
    if record["type"] == "call":
        return {**record["verdict"], "call": "{call} by {process[comm]}: {errno}".format(**record)}
    return record["verdict"]


def losses(records, *, routine=False):
    """The verdicts of the drops and the failed calls."""
    verdicts = [verdict_of(record) for record in records if record["type"] in ("packet", "call")]
    return [each for each in verdicts if each["kind"] in ("dropped", "failed") and each["routine"] == routine]


def described(verdicts):
    fields = ("cause", "subcause", "netns", "function", "reason", "headline", "explanation", "rule", "check")
    return "\n".join([*dict.fromkeys(str([verdict[field] for field in fields]) for verdict in verdicts)][:8])


def of_type(records, kind):
    return [record for record in records if record["type"] == kind]


def assert_is_the_only_finding(answer, records):
    expected, findings = answer.finding or answer.losses[0], of_type(records, "finding")
    assert len(findings) == 1 and expected.is_like(findings[0]), findings
    # A failed call's name and error are in its headline.
    finding = {
        **findings[0],
        "call": next((verdict_of(each)["call"] for each in of_type(records, "call")), None),
    }
    assert not expected.lacking_in(finding, pasted_check(finding) if expected.prints else ""), finding
    if answer.outcome:
        [conversation] = [
            each for each in of_type(records, "conversation") if each["id"] in finding["conversations"]
        ]
        assert conversation["outcome"] == answer.outcome, conversation


@pytest.mark.parametrize("name", cases(healthy=False))
@DEPTHS
def test_a_fault_gets_its_answer_and_no_other(net, name, depth):
    answer = ANSWERS[name]
    with set_up(name):
        result, records = trace(name, *depth.split())
        assert records[-1]["command_exit"] not in (0, None), result.stderr
        found = losses(records)
        for loss in answer.losses:
            its = [verdict for verdict in found if loss.is_like(verdict)]
            assert its, f"no {loss} among:\n{described(found)}\n{result.stderr}"
            lacking = loss.lacking_in(its[0], printed := pasted_check(its[0]))
            assert not lacking, f"{lacking} not in {described(its[:1])}\n{printed}"
        assert_is_the_only_finding(answer, records)
    known = (*answer.losses, *answer.consequences)
    others = [verdict for verdict in found if not any(loss.is_like(verdict) for loss in known)]
    assert not others, described(others)
    assert losses(records, routine=True) or not answer.has_routine_drops


@pytest.mark.parametrize("name", cases(healthy=True))
@DEPTHS
def test_a_healthy_network_raises_no_alarm(net, name, depth, tmp_path):
    with set_up(name):
        result, records = trace(name, *depth.split(), "--expect", "no-drops", "-w", tmp_path / "trace")
    assert not losses(records), described(losses(records))
    assert (records[-1]["command_exit"], result.returncode) == (0, 0), result.stderr
    assert records[-1]["verdicts"]["delivered"]
    assert not of_type(records, "finding")
    assert [each["outcome"] for each in of_type(records, "conversation")] == ["completed"]
    assert losses(records, routine=True) or not ANSWERS[name].has_routine_drops
    if name == "healthy-http":
        report = pktrace("report", tmp_path / "trace")
        # A loss has notices of its own, which a healthy trace does not.
        text = report.stdout + report.stderr if records[-1]["complete"] else report.stdout
        assert len(text.splitlines()) <= 45, text
