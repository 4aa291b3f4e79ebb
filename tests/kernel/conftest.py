"""Kernel tests run as root in a guest: `./check kernel`."""

import ctypes
import os
import subprocess
import time
from pathlib import Path

import pytest

from tests.kernel import keeping
from tests.kernel.network import Net
from tests.kernel.scenario import PORTS, Scene
from tests.kernel.support import LIGHT, SERIES, TIRELESS, brief, on_one_cpu, tracing, wait_until

# The kernel takes minutes to remove single kprobes, and never leaves lockdown.
LAST = ("test_kprobe.py", "test_lockdown.py")
# Container runtimes leave bridges and rules in the host's namespace.
NEXT_TO_LAST = ("test_image.py", "test_runtimes.py")
QUICK = bool(os.environ.get("PKTRACE_QUICK"))
PARALLEL = bool(os.environ.get("PKTRACE_PARALLEL"))
NO_SKIPS = bool(os.environ.get("PKTRACE_NO_SKIPS"))
HAS_PASSED = pytest.StashKey[bool]()
# Loaded first, so that only the test of late modules has to wait for one to be attached.
COMMON_MODULES = "veth tun nf_tables"
LATE_MODULE = "ipip"  # a file of scenarios names all others that it needs in its MODULES


def is_covered_elsewhere(item):
    """In a quick run a scenario runs plain on 7.3 and combined on 6.1. 6.12 has the core ones and its own."""
    if "scene" not in item.fixturenames or options_of_its_trace(item) or SERIES == "7.3":
        return False
    has_limits = any(mark.name in ("kernels", "quick_on") for mark in item.iter_markers())
    return SERIES == "6.1" or not (has_limits or item.path.stem in ("test_fates", "test_lineage"))


def options_of_its_trace(item):
    return item.callspec.params["trace"] if "scene" in item.fixturenames else ""


def is_recorded(item):
    if "scene" in item.fixturenames:
        return not options_of_its_trace(item)
    return bool(item.get_closest_marker("recorded"))


def runs_here(item):
    if keeping.FOLDER and not is_recorded(item):
        return False
    if item.get_closest_marker("parallel") and not PARALLEL:
        return False
    if item.get_closest_marker("long") and QUICK:
        return False
    limits = [*item.iter_markers("kernels"), *(item.iter_markers("quick_on") if QUICK else ())]
    return all(SERIES in mark.args for mark in limits) and not (QUICK and is_covered_elsewhere(item))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """A test for other kernels is deselected, so that a skip always means that something is missing."""
    if SERIES:
        config.hook.pytest_deselected(items=[item for item in items if not runs_here(item)])
        items[:] = filter(runs_here, items)
    # Scenes share one trace, and load modules that would make every later start slower.
    items.sort(
        key=lambda item: (
            item.path.name in LAST,
            item.path.name in NEXT_TO_LAST,
            "scene" in item.fixturenames,
            options_of_its_trace(item),
        )
    )


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and NO_SKIPS:
        report.outcome, report.longrepr = "failed", f"a skip is a failure in CI: {report.longrepr}"
    item.stash[HAS_PASSED] = item.stash.get(HAS_PASSED, True) and report.passed
    if report.when == "teardown":
        keeping.settle(item, has_passed=item.stash[HAS_PASSED])
    return report


def pytest_sessionfinish():
    keeping.save()


@pytest.fixture(scope="session", autouse=True)
def guest():
    if not SERIES:
        pytest.skip("kernel tests change the system, so they run only in a guest: ./check kernel")
    subprocess.run(["modprobe", "-a", *COMMON_MODULES.split()], check=True)
    if SERIES == "6.1":
        subprocess.run(["insmod", os.environ["PKTRACE_KMOD"]], check=True)


def loaded_modules():
    with open("/proc/modules") as file:
        return [line.split()[0] for line in file]


@pytest.fixture(scope="module", autouse=True)
def modules_are_unloaded(guest):
    """Each one that stays makes every later start slower. One that is in use does stay."""
    before = loaded_modules()
    yield
    for name in loaded_modules():
        if name not in before and name != "pktrace":
            ctypes.CDLL(None).delete_module(name.encode(), os.O_NONBLOCK)


@pytest.fixture
def trampoline():
    if SERIES == "6.12":
        subprocess.run(["insmod", os.environ["PKTRACE_KMOD"]], check=True)
    yield
    if SERIES == "6.12":
        wait_until(lambda: subprocess.run(["rmmod", "pktrace"]).returncode == 0)


@pytest.fixture
def net():
    made = Net()
    yield made
    made.close()


@pytest.fixture(scope="module")
def module_net():
    made = Net()
    yield made
    made.close()


# No option changes a verdict, so the scenarios also run with all that touch the programs at once.
COMBINED = """--returns --conntrack --inner --snaplen 200 --output-meta --output-conntrack --show skb.mark
    --filter-trace-tc --max-packets 1024"""
# Linux 6.8 has kprobe_multi without sessions. 6.12 is made to look so by hiding their name.
WITHOUT_SESSIONS = Path("/run/without-sessions.btf")


@pytest.fixture(
    scope="session",
    params=[
        pytest.param("", id="plain"),
        pytest.param(COMBINED, id="combined", marks=pytest.mark.quick_on("6.1")),
        *LIGHT,
        pytest.param(
            f"--backend kprobe-multi --returns --kernel-btf {WITHOUT_SESSIONS}",
            id="no-sessions",
            marks=[pytest.mark.kernels("6.12"), pytest.mark.quick_on()],
        ),
    ],
)
def trace(request, tmp_path_factory):
    files = {item.module for item in request.session.items if "scene" in item.fixturenames}
    modules = {name for file in files for name in getattr(file, "MODULES", "").split()}
    subprocess.run(["modprobe", "-a", "dummy", *sorted(modules)], check=True)
    wait_until(lambda: subprocess.run(["modprobe", "-r", LATE_MODULE]).returncode == 0)
    if str(WITHOUT_SESSIONS) in request.param:
        types = Path("/sys/kernel/btf/vmlinux").read_bytes()
        assert b"KPROBE_SESSION\0" in types
        WITHOUT_SESSIONS.write_bytes(types.replace(b"KPROBE_SESSION\0", b"KPROBE_NOTHING\0"))
    recording = tmp_path_factory.mktemp("scenes") / "trace"
    is_recorded = keeping.FOLDER and not request.param
    options = [*request.param.split(), *(("-w", recording) if is_recorded else ())]
    with tracing(PORTS, *options, program=TIRELESS) as running:
        running.recording = recording if is_recorded else None
        yield running
    assert running.summary["lost"]["packets"] == 0
    assert not [brief(packet) for packet in running.packets if packet["verdict"]["kind"] == "unknown"]


@pytest.fixture
def share_of_the_recording(trace):
    since = time.monotonic_ns()
    yield
    if trace.recording:
        keeping.offer(trace.recording, span=(since, time.monotonic_ns()))


@pytest.fixture
def scene(trace, share_of_the_recording, net):
    net.warm_up()
    made = Scene(trace)
    with on_one_cpu():
        yield made
    made.close()
