"""The life of the Debian package in a guest, under systemd. The tests run in order: ./check field deb."""

import json
import os
import subprocess
import time
from pathlib import Path

import pytest

from pktrace.version import VERSION

pytestmark = pytest.mark.skipif(not os.environ.get("PKTRACE_GUEST"), reason="it changes the system")

MODULES = Path("/usr/lib/python3/dist-packages")
UNITS, READY, OUTPUT = Path("/run/systemd/system"), Path("/run/watch-ready"), Path("/run/watch-output")
ENVIRONMENT = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "LANG": "C.UTF-8", "container": "test"}
# A guest would take minutes to install these, so ./check has unpacked them.
INSTALL = f"dpkg --ignore-depends=python3-scapy,python3-tabulate -i {os.environ.get('PKTRACE_DEB')}"


def wait_until(condition):
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


@pytest.fixture(scope="module")
def sh():
    """Runs a line of shell where systemd is the first process, and has started nothing."""
    for module in Path(os.environ["PKTRACE_DEB_MODULES"]).iterdir():
        if not (MODULES / module.name).exists():
            (MODULES / module.name).symlink_to(module)
    # A container's ban on touching services, and an index that takes minutes to make.
    for path in ("/usr/sbin/policy-rc.d", "/var/lib/man-db/auto-update"):
        Path(path).unlink(missing_ok=True)
    (UNITS / "pktrace-watch.service.d").mkdir(parents=True)
    alone = "[Unit]\nDefaultDependencies=no\n"
    (UNITS / "nothing.target").write_text(alone)
    (UNITS / "pktrace-watch.service.d/test.conf").write_text(
        f"{alone}[Service]\nStandardOutput=append:{OUTPUT}\n"
    )
    init = ["/lib/systemd/systemd", "--system", "--unit=nothing.target"]
    unshare = subprocess.Popen(["unshare", "--pid", "--kill-child", "--mount-proc", *init], env=ENVIRONMENT)
    wait_until(Path("/run/systemd/private").exists)
    first = Path(f"/proc/{unshare.pid}/task/{unshare.pid}/children").read_text().strip()

    def run(line):
        argv = ["nsenter", "-t", first, "--pid", "--mount", "sh", "-ec", line]
        result = subprocess.run(argv, env=ENVIRONMENT, capture_output=True, text=True, timeout=240)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout.strip()

    yield run
    unshare.kill()
    unshare.wait()


def state(sh, name):
    return sh(f"systemctl show --value -p {name} pktrace-watch")


def test_installing_compiles_the_modules_and_starts_nothing(sh):
    sh(INSTALL)

    assert sh("/usr/bin/pktrace --version") == f"pktrace {VERSION}"
    assert (state(sh, "UnitFileState"), state(sh, "ActiveState")) == ("disabled", "inactive")
    sources, compiled = (list((MODULES / "pktrace").rglob(pattern)) for pattern in ("*.py", "*.pyc"))
    assert len(compiled) == len(sources) > 200


def test_it_traces_with_debians_scapy_and_tabulate(sh):
    traced = sh("pktrace --light --json -w /run/ping 'ICMP(type=8)' -- ping -n -c 1 127.0.0.1")

    records = [json.loads(line) for line in traced.splitlines()]
    [request] = [r for r in records if r["type"] == "packet" and r["matched"] and r["parent"] is None]
    assert (request["flow"]["proto"], request["flow"]["dst"]) == ("icmp", "127.0.0.1")
    assert records[-1]["complete"]
    assert "-----" in sh("pktrace report /run/ping --stats")


def test_the_service_serves_metrics_with_debians_client(sh):
    Path("/etc/default/pktrace-watch").write_text(
        f'PKTRACE_WATCH_OPTIONS="--metrics 9464 --ready-file {READY}"\n'
    )
    sh("systemctl enable --now pktrace-watch")
    wait_until(lambda: READY.exists() or state(sh, "ActiveState") != "active")

    assert READY.exists(), OUTPUT.read_text()
    assert "pktrace_drops_total" in sh("curl -sS http://127.0.0.1:9464/metrics")


def test_the_last_step_of_an_upgrade_restarts_the_service(sh):
    before = state(sh, "MainPID")
    READY.unlink()
    sh("/var/lib/dpkg/info/pktrace.postinst configure 0.2.0")

    wait_until(READY.exists)
    assert state(sh, "MainPID") not in (before, "0")


def test_removing_stops_the_service_and_keeps_its_data(sh):
    pid = state(sh, "MainPID")
    assert pid != "0"
    files = [Path(line) for line in sh("dpkg -L pktrace").splitlines() if "pktrace" in line]
    sh("dpkg --remove pktrace")

    sh(f"test ! -e /proc/{pid}")
    assert [file for file in files if os.path.lexists(file)] == []
    assert Path("/var/lib/pktrace").is_dir() and Path("/etc/default/pktrace-watch").exists()


def test_purging_leaves_nothing(sh):
    find = "find /etc /run /var/lib /var/cache -maxdepth 4 -name '*pktrace*' ! -path '/run/systemd/*'"
    assert {"/run/pktrace", "/etc/systemd/system/multi-user.target.wants/pktrace-watch.service"} <= set(
        sh(find).split()
    )
    sh("dpkg --purge pktrace")

    assert sh(find) == ""
