"""`--ssh` from one architecture to the other. A guest's sshd is reached through its input and output."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
SSHD_CONFIG = "HostKey {0}/key\nAuthorizedKeysFile {0}/key.pub\nStrictModes no\nUsePAM no\n"
# The guest pings its own loopback address for as long as the connection lasts.
# Root's login script could put this machine's own programs on the path.
SERVE = (
    "{services}; rm -f /root/.bashrc; ping -qc 600 127.0.0.1 >&2 & /usr/sbin/sshd -i -f {folder}/sshd_config"
)
SSH_CONFIG = """User root
IdentityFile {folder}/key
UserKnownHostsFile {folder}/known
StrictHostKeyChecking accept-new
BatchMode yes
ProxyCommand env INPUT=1 {root}/lab/guest {kernel} '{serve}'
"""


@pytest.mark.parametrize("kernel", ["7.3-arm64", "7.3"])
def test_a_host_of_the_other_architecture_is_traced(kernel, tmp_path):
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", tmp_path / "key"], check=True)
    (tmp_path / "sshd_config").write_text(SSHD_CONFIG.format(tmp_path))
    serve = SERVE.format(services=ROOT / "lab/add-services", folder=tmp_path)
    (tmp_path / "config").write_text(
        SSH_CONFIG.format(folder=tmp_path, root=ROOT, kernel=kernel, serve=serve)
    )
    (tmp_path / "ssh").write_text(f'#!/bin/sh\nexec {shutil.which("ssh")} -F {tmp_path}/config "$@"\n')
    (tmp_path / "ssh").chmod(0o755)
    programs = Path(os.environ["PKTRACE_LAB"], "arm64")
    python = [sys.executable]
    if kernel == "7.3":
        python = ["qemu-aarch64", "-L", programs, "-0", sys.executable, programs / "usr/bin/python3"]

    result = subprocess.run(
        [*python, "-m", "pktrace", "--ssh", "far", "--json", "-c", "2", "icmp[icmptype] == icmp-echo"],
        env={**os.environ, "PATH": f"{tmp_path}:{os.environ['PATH']}"},
        capture_output=True,
        text=True,
        timeout=300,
    )

    assert result.returncode == 0, result.stderr
    header, *records = map(json.loads, result.stdout.splitlines())
    assert header["kernel"].endswith("arm64" if kernel == "7.3-arm64" else "amd64")
    pings = [each for each in records if each["type"] == "packet" and each["matched"]]
    assert {(each["verdict"]["kind"], each["sender"]["comm"]) for each in pings} == {("delivered", "ping")}
