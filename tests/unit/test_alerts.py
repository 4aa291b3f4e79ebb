"""The example alert rules, by Prometheus's own tool."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from prometheus_client import CollectorRegistry, generate_latest

from pktrace.watch.metrics import _Metrics
from pktrace.watch.totals import MAX_SERIES, Totals

HERE = Path(__file__).parent
RULES = HERE.parents[1] / "docs/alerts.yaml"
UNPACKED = Path(os.environ.get("PKTRACE_LAB", "/var/tmp/pktrace-lab"), "services/prometheus/usr/bin")


def promtool(*arguments, **options):
    if not (program := shutil.which("promtool") or shutil.which("promtool", path=UNPACKED)):
        pytest.skip("promtool is missing: ./check unpacks it into the lab")
    result = subprocess.run([program, *arguments], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr


def exposition(totals):
    registry = CollectorRegistry()
    registry.register(_Metrics(totals))
    return generate_latest(registry).decode()


def test_the_rules_fire_when_they_should_and_only_then():
    promtool("check", "rules", RULES)
    promtool("test", "rules", HERE / "alerts-test.yaml")


def test_the_rules_name_only_metrics_that_are_served():
    text = exposition(Totals())
    promtool("check", "metrics", input=text)
    named = set(re.findall(r"pktrace_\w+", RULES.read_text()))
    assert named and named <= set(re.findall(r"# TYPE (\w+)", text))


def test_failures_in_ever_new_namespaces_take_a_bounded_number_of_series():
    totals = Totals()
    for number in range(3 * MAX_SERIES):
        totals.failures.add(("reset", f"pod{number}", ""), 1, 0.0)
    lines = [each for each in exposition(totals).splitlines() if each.startswith("pktrace_connection_f")]
    assert len(lines) == MAX_SERIES + 1
    assert f'pktrace_connection_failures_total{{cause="reset",netns="(other)"}} {2.0 * MAX_SERIES}' in lines
