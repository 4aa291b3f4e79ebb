"""What --pid learns from /proc, and what it refuses."""

import os
import subprocess
import sys
import threading

import pytest

from pktrace.collect.load.watched import Watched
from pktrace.collect.request import Request
from pktrace.errors import UsageError
from pktrace.kernel import processes


def test_descendants_are_found_at_any_depth_but_not_below_the_collector():
    with subprocess.Popen(
        ["sh", "-c", "exec 3<&0; cat <&3 & echo $!; wait"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as shell:
        grandchild = int(shell.stdout.readline())
        assert processes.descendants({os.getpid()}, without=0) >= {shell.pid, grandchild}
        assert processes.descendants({shell.pid}, without=0) == {grandchild}
        assert not processes.descendants({os.getpid()}, without=shell.pid) & {shell.pid, grandchild}


def test_a_thread_stands_for_its_process():
    found = []
    thread = threading.Thread(target=lambda: found.append(processes.running(threading.get_native_id())))
    thread.start()
    thread.join()
    assert found[0].pid == os.getpid() and found[0].is_running()
    assert not found[0]._replace(started=found[0].started - 1).is_running()


def test_a_process_that_has_exited_is_refused_before_and_after_it_is_reaped():
    with subprocess.Popen(["true"]) as child:
        os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
        with pytest.raises(UsageError, match=f"no running process {child.pid} "):
            Watched(Request(pids=[os.getpid(), child.pid]))
    with pytest.raises(UsageError, match="no running process"):
        Watched(Request(pids=[child.pid]))


@pytest.mark.parametrize(
    ("arguments", "part"),
    [("--pid 0", "whole number"), ("--pid nginx", "whole number"), ("--pid 1 --via a --via b", "one host")],
)
def test_what_can_be_no_pid_of_one_host_is_refused(arguments, part):
    done = subprocess.run(
        [sys.executable, "-m", "pktrace", *arguments.split()], capture_output=True, text=True
    )
    assert done.returncode == 2 and part in done.stderr
