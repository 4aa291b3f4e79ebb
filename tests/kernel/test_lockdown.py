import subprocess
from pathlib import Path

import pytest

from tests.kernel.support import pktrace


@pytest.mark.kernels("6.12")
def test_lockdown_is_named_with_its_remedy():
    subprocess.run(["mount", "-t", "securityfs", "none", "/sys/kernel/security"], check=True)
    Path("/sys/kernel/security/lockdown").write_text("confidentiality")

    result = pktrace("udp")

    assert (result.returncode, result.stdout) == (3, "")
    assert "have it write integrity" in result.stderr
