"""A kernel without what pktrace needs is told so before anything else."""

import os

import pytest

from tests.kernel.support import pktrace

pytestmark = pytest.mark.kernels("5.10")
NOBODY = 65534


@pytest.mark.parametrize("user", [0, NOBODY])
@pytest.mark.parametrize("command", ["udp", "watch", "functions", "fault udp --drop 1 -- true"])
def test_it_is_told_what_it_lacks(command, user):
    result = pktrace(*command.split(), user=user)

    assert (result.returncode, result.stdout) == (3, ""), result.stderr
    [said] = result.stderr.splitlines()
    assert f"Linux {os.uname().release} is too old" in said
    assert "bpf_loop" in said and "drop reasons" in said


def test_the_doctor_says_so_first():
    result = pktrace("doctor")

    assert result.returncode == 3
    assert result.stdout.split()[:7] == f"FAILED kernel Linux {os.uname().release} is too old".split()
    assert "This host cannot trace" in result.stdout
