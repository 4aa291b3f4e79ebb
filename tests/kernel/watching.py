"""A running `pktrace watch`, and how its findings compare with those of a full trace beside it."""

import contextlib
import json
import signal
import subprocess
import time
import urllib.request

from prometheus_client.parser import text_string_to_metric_families

from tests.kernel.support import PKTRACE, wait_until

CLASSES = (
    "same",
    "same root cause",
    "says less",
    "nothing",
    "a note in the trace",
    "only the watch",
    "CONTRADICTS",
)
SAME, SAME_ROOT, LESS, NOTHING, LOUDER, MORE, CONTRADICTS = CLASSES
LEAST_SAME = 0.8
# These say where or how it failed, and blame nothing.
VAGUE = ("firewall", "unspecified", "other", "device-counter")
# A watch outlasts the trace, so it also sees the end of a packet that was still waiting there.
GIVEN_UP = {"awaiting-neighbour": "neighbour-failed"}


class Watch:
    def __init__(self, folder, arguments):
        ready, self._output, self._errors = folder / "ready", folder / "output", folder / "errors"
        with self._output.open("w") as output, self._errors.open("w") as errors:
            command = [*PKTRACE, "watch", "--debug", "--ready-file", ready, *arguments]
            self.process = subprocess.Popen(command, stdout=output, stderr=errors)
        wait_until(lambda: ready.exists() or self.process.poll() is not None, 120)
        assert ready.exists(), self.said

    @property
    def text(self):
        return self._output.read_text()

    @property
    def said(self):
        return self._errors.read_text() + self.text

    @property
    def records(self):
        return [json.loads(line) for line in self.text.split("\n")[:-1]]

    @property
    def findings(self):
        return [record for record in self.records if record["type"] == "finding"]

    def updates(self, change):
        return [record for record in self.records if record.get("change") == change]

    def wait_for(self, condition, timeout=90):
        deadline = time.monotonic() + timeout
        while not (result := condition()):
            assert self.process.poll() is None and time.monotonic() < deadline, self.said
            time.sleep(0.3)
        return result

    def finding(self, *words):
        return self.wait_for(
            lambda: [each for each in self.findings if all(word in json.dumps(each) for word in words)]
        )[0]

    def scrape(self):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(self.records[0]["metrics"], timeout=30) as response:
            return response.read().decode()

    def metric(self, name, **labels):
        samples = (
            sample for family in text_string_to_metric_families(self.scrape()) for sample in family.samples
        )
        return sum(
            each.value for each in samples if each.name == name and labels.items() <= each.labels.items()
        )

    def stop(self):
        self.process.send_signal(signal.SIGTERM)
        assert self.process.wait(120) == 0, self.said
        print(self.said)


@contextlib.contextmanager
def beside_a_trace(folder, *its_filter):
    """It never traces, so all that it says is from first occurrences."""
    running = Watch(folder, ["--json", "--budget", "0", "--keep", folder / "kept", *its_filter])
    try:
        yield running
    finally:
        running.process.send_signal(signal.SIGTERM)
        try:
            running.process.wait(300)
        finally:
            running.process.kill()
    assert running.process.returncode == 0, running.said


def _rule(record):
    return (rule := record["rule"]) and (rule["table"], rule["chain"], rule["text"])


def _fault(record):
    return GIVEN_UP.get(record["cause"], record["cause"]), record["netns"], _rule(record)


def compare(watched, traced, verdicts, notes=()):
    """All are JSON records: the findings of each, and the verdicts of the trace's packets."""
    shown = {_fault(each) for each in (*traced, *verdicts)}
    shown |= {(cause, netns, None) for cause, netns, _ in shown}
    causes = {each["root_cause"] for each in traced} - {None}
    for finding in watched:
        is_a_drop = finding["cause"] not in VAGUE and "was dropped" in finding["headline"]
        is_there = any(netns == finding["netns"] and cause not in VAGUE for cause, netns, _ in shown)
        if is_a_drop and (is_there or finding["rule"]) and _fault(finding) not in shown:
            return CONTRADICTS
    if not watched:
        return NOTHING
    first = watched[0]
    if not traced and {_fault(each) for each in watched} <= {_fault(each) for each in notes}:
        return LOUDER
    if not traced or (causes and first["root_cause"] not in (None, *causes)):
        return CONTRADICTS
    if _fault(first) == _fault(traced[0]):
        return SAME
    return SAME_ROOT if first["root_cause"] and first["root_cause"] == traced[0]["root_cause"] else LESS


def drops_in(records):
    verdicts = (each["verdict"] for each in records if each["type"] in ("packet", "call"))
    return [each for each in verdicts if each["kind"] in ("dropped", "failed")]


def described(finding):
    causes = "/".join(filter(None, (finding["cause"], finding["subcause"], finding["root_cause"])))
    return f"({causes}) {finding['headline']}. {finding['explanation']} {_rule(finding) or ''}"
