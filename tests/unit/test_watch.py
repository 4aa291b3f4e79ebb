"""The parts of `pktrace watch` that need no kernel."""

import json
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from pktrace import abi, typed
from pktrace.cli.main import main
from pktrace.cli.values import listening_address
from pktrace.collect.queries.budget import Budget
from pktrace.stream.records import Names, Start
from pktrace.watch import metrics, totals
from pktrace.watch.samples import Samples
from tests.corpus.replay import replay
from tests.unit import streams
from tests.unit.builders import HOSTILE


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("9464", ("127.0.0.1", 9464)),
        (":9464", ("127.0.0.1", 9464)),
        ("0.0.0.0:80", ("0.0.0.0", 80)),
        ("[::1]:9464", ("::1", 9464)),
    ],
)
def test_metrics_are_on_loopback_unless_an_address_is_given(text, expected):
    assert listening_address(text) == expected


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--metrics 70000", "takes a port"),
        ("--metrics ::1:9464", "[::1]:9464"),
        ("--metrics somewhere:1", "takes a port"),
        ("--budget 101", "from 0 to 100"),
        ("--duration 0", "seconds"),
        ("--keep /dev/null", "it is a file"),
        ("--keep-size 1M", "needs --keep"),
        ("--flat", "pktrace watch --help"),
        ("-- true", "runs no command"),
        ("udp port", "filter"),
        ("--ready-file /no/such/folder/x", "cannot create"),
    ],
)
def test_bad_usage_is_refused_before_anything_is_attached(arguments, words, capsys):
    assert main(["watch", *arguments.split()]) == 2
    assert words in capsys.readouterr().err


def test_a_port_that_is_taken_is_named(capsys):
    port = metrics.serve(totals.Totals(), "127.0.0.1", 0)
    assert main(["watch", "--metrics", str(port)]) == 2
    assert f"cannot listen on 127.0.0.1:{port}" in capsys.readouterr().err


def test_metrics_without_their_package_say_how_to_get_it(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "prometheus_client", None)
    monkeypatch.delitem(sys.modules, "pktrace.watch.metrics")
    assert main(["watch", "--metrics", "0"]) == 2
    assert "pip install prometheus-client" in capsys.readouterr().err


def test_series_are_bounded_and_lose_no_drop():
    counts = totals.Totals()
    for number in range(5000):
        counts.drops.add(("no-socket", f"{HOSTILE}{number}", "eth0"), 2, now=0)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://127.0.0.1:{metrics.serve(counts, '127.0.0.1', 0)}/metrics") as response:
        text = response.read().decode()
    (drops,) = (each for each in text_string_to_metric_families(text) if each.name == "pktrace_drops")
    assert len(drops.samples) == 501
    assert sum(each.value for each in drops.samples) == 10_000
    assert "\x1b" not in text


def test_a_series_that_is_long_idle_makes_room():
    series = totals.Series()
    for number in range(500):
        series.add(("no-socket", str(number), "eth0"), 1, now=0)
    series.add(("no-socket", "0", "eth0"), 1, now=3000)
    series.add(("no-socket", "new", "eth0"), 1, now=4000)
    assert {labels[1] for labels in series.values} == {"new", "0", *map(str, range(2, 500))}
    assert series.by_cause == {"no-socket": 502}


def test_the_budget_holds_however_long_the_flood(monkeypatch):
    clock, spent = [1000.0], 0
    monkeypatch.setattr("pktrace.collect.queries.budget.time.monotonic", lambda: clock[0])
    budget = Budget(0.1, 30)
    while clock[0] < 11_000:
        if budget.allows():
            with budget.spending():
                clock[0] += 7
            spent += 7
        clock[0] += 1
    assert 1000 <= spent <= 1000 + 30 + 7


@pytest.mark.parametrize("more", ["udp", "--metrics=9464", "--daemonset"])
def test_the_unit_does_not_silently_lose_options(more, capfd):
    assert main(["watch", "--unit", more]) == 2
    assert "/etc/default/pktrace-watch" in capfd.readouterr().err


def test_systemd_accepts_the_unit(tmp_path, capsys):
    assert main(["watch", "--unit"]) == 0
    unit = tmp_path / "pktrace-watch.service"
    unit.write_text(capsys.readouterr().out)
    result = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert result.returncode == 0
    assert "pktrace-watch" not in result.stdout + result.stderr  # it only warns of an unknown setting


@pytest.mark.parametrize(
    ("name", "cause", "root_cause"),
    [
        ("out-of-a-tunnel", "forwarding-off", "not-forwarding"),
        ("no-carrier", "device-down", None),
        ("tunnel-loop", "wireguard", None),
        ("no-backend", "no-backend", None),
        ("after-a-balancer", "firewall-legacy", None),
        ("loop", "ttl-exceeded", "device-down"),
        ("ipv6-neighbour", "neighbour-failed", "unowned-address"),
    ],
)
def test_a_drop_without_its_path_gets_the_cause_of_a_trace(name, cause, root_cause):
    """A watch has kept these of generated mistakes."""
    [finding] = replay(Path(__file__).with_name("samples") / f"kept/{name}.pktrace.gz").conclusion.findings
    assert (finding.cause, finding.root_cause) == (cause, root_cause)


def test_it_forgets_the_namespaces_that_are_long_gone_and_none_that_lives():
    samples = Samples(typed.load(Start, json.loads(streams.start().payload)))

    def announce(inode, cookie):
        name = f"job{cookie}"
        samples.learn(Names(namespaces={cookie: name}, ways_in={name: ["ip", "netns", "exec", name]}))
        samples.add([abi.NAMESPACE_EVENT.pack(abi.NamespaceEvent(abi.EVENT_NAMESPACE, inode, cookie))])

    announce(7, 1)
    for cookie in range(2, 1000):
        announce(8 + cookie % 3, cookie)

    known = [cookie for cookie in range(1, 1000) if samples.header.way_in(f"job{cookie}")]
    assert known[0] == 1 and known[1:] == list(range(known[1], 1000)) and 100 < len(known) < 300
