"""Faults that people really have, each traced as its user would: with its own filter and options.

Each must get the same answer with --light, and no finding after its cure. Most are also traced as
the client's host alone would see them.
"""

import contextlib
import json
import os
import shlex
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.kernel import keeping
from tests.kernel.cases.answers import ANSWERS
from tests.kernel.cases.judging import assert_is_answered, assert_is_cured, of_type
from tests.kernel.cases.names import CASES, FROM_ONE_HOST
from tests.kernel.cases.one_host import assert_says_what_one_host_can
from tests.kernel.pasting import pasted_check
from tests.kernel.support import LIGHT, pktrace, tracing

RUN = Path(__file__).with_name("cases") / "run"
# ./check replays every case from the corpus, and traces these too.
QUICK_ON = {"healthy-http": "7.3", "conntrack-window": "6.12", "mtu-black-hole": "6.1"}
DEPTHS = pytest.mark.parametrize("depth", [pytest.param("", id="full", marks=pytest.mark.recorded), *LIGHT])


def cases(*, healthy):
    return [
        pytest.param(name, marks=pytest.mark.quick_on(QUICK_ON.get(name)))
        for name in CASES
        if name.startswith("healthy-") == healthy
    ]


@contextlib.contextmanager
def set_up(name):
    before = set(os.listdir("/run/netns"))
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
            for added in set(os.listdir("/run/netns")) - before:
                subprocess.run(["ip", "netns", "del", added], check=True)


def end_connections():
    """A connection that has failed goes on retrying, into the next trace."""
    subprocess.run(["ip", "-all", "netns", "exec", "ss", "-Kt"], check=True, capture_output=True)


def selection(name):
    """Its options, and its filter."""
    options, its_filter = (
        subprocess.check_output([RUN, name, step], text=True) for step in ("options", "filter")
    )
    return [*shlex.split(options), its_filter]


def trace(name, recording, depth, *options, step="traffic"):
    """How the command ended, and the records."""
    if not depth and step == "traffic":
        keeping.offer(recording, name)
    result = pktrace(
        "--json", "-w", recording, *depth.split(), *options, *selection(name), "--", RUN, name, step
    )
    records = [json.loads(line) for line in result.stdout.splitlines()]
    assert records and records[-1]["type"] == "summary", result.stderr
    return result, records


@pytest.mark.parametrize("name", cases(healthy=False))
@DEPTHS
def test_a_fault_gets_its_answer_and_no_other(net, name, depth, tmp_path):
    with set_up(name):
        _, records = trace(name, tmp_path / "trace", depth)
        assert_is_answered(name, records, pasted_check)
        if not depth and not keeping.FOLDER and subprocess.run([RUN, name, "has_cure"]).returncode == 0:
            end_connections()
            assert_is_cured(trace(name, tmp_path / "cured", depth, step="cured")[1])


@pytest.mark.parametrize("name", cases(healthy=True))
@DEPTHS
def test_a_healthy_network_raises_no_alarm(net, name, depth, tmp_path):
    with set_up(name):
        expectations = ["no-findings", *["no-drops"] * (not ANSWERS[name].consequences)]
        result, records = trace(
            name, tmp_path / "trace", depth, *(f"--expect={each}" for each in expectations)
        )
    assert_is_answered(name, records)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("name", FROM_ONE_HOST)
@pytest.mark.recorded
@pytest.mark.kernels("7.3")
@pytest.mark.quick_on()
def test_one_host_says_what_it_can_know_and_no_more(net, name, tmp_path):
    with set_up(name):
        _, records = trace(name, tmp_path / "trace", "")
    assert_says_what_one_host_can(name, records)


def conclusions(records):
    """Without ids and times, which each trace has of its own."""
    fields = ("type", "cause", "subcause", "netns", "root_cause", "rule", "packets", "calls")
    return [{name: each[name] for name in fields} for each in records if each["type"] in ("finding", "note")]


def counts(records):
    found = of_type(records, "conversation")
    return sorted((str(each["flow"]), each["outcome"], each["packets"], str(each["bytes"])) for each in found)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.kernels("7.3")
@pytest.mark.quick_on()
def test_counting_in_the_kernel_changes_no_finding_and_no_count(net, name):
    """Both traces see the same packets: all from the start of the traffic until its connections are gone."""
    with set_up(name):
        arguments = selection(name)
        with tracing(*arguments) as full, tracing("--brief", *arguments) as brief:
            subprocess.run([RUN, name, "traffic"], timeout=180)
            end_connections()
            for each in (full, brief):
                each.process.send_signal(signal.SIGINT)
            for each in (full, brief):
                each.process.wait(120)
    assert full.summary["packets"] or full.summary["calls"]
    assert conclusions(brief.records) == conclusions(full.records)
    assert counts(brief.records) == counts(full.records)
