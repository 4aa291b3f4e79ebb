"""An hour of a small site under `pktrace watch`, without the pauses: haproxy, nginx and redis."""

import contextlib
import http.client
import os
import signal
import socket
import subprocess
import threading
import time
from datetime import datetime
from pathlib import Path

import pytest

from tests.kernel import failing
from tests.kernel.outside import FAR, NEAR, open_tun
from tests.kernel.support import wait_until
from tests.kernel.watching import Watch

FRONT, SERVER = "10.0.1.1", "10.0.2.2"
MINUTES, REQUESTS = 60, 60  # the latter in each minute, to the web server and to redis
SPARE = 6380  # a second redis, for the faults

NGINX = """daemon off; user root; pid /run/nginx.pid; worker_processes 1;
events {{}}
http {{
  access_log off; keepalive_timeout 600s; keepalive_requests 25; sendfile on;
  client_body_temp_path /run; proxy_temp_path /run; fastcgi_temp_path /run;
  uwsgi_temp_path /run; scgi_temp_path /run;
  server {{ listen 80; location / {{ return 200 "{version}"; }} location /large {{ root /run/www; }} }}
}}
"""
HAPROXY = """global
  nbthread 1
defaults
  timeout connect 60s
  timeout client 60s
  timeout server 60s
  timeout check 60s
  default-server check inter 100ms
listen web
  bind 10.0.1.1:80
  mode http
  option httpchk GET /
  http-response set-header version {version}
  server web 10.0.2.2:80
listen cache
  bind 10.0.1.1:6379
  option redis-check
  server cache 10.0.2.2:6379
listen port
  bind 10.0.1.1:81
  server only-connects 10.0.2.2:80
"""


class Site:
    def __init__(self, net, stack):
        self.net, self.stack, self._version = net, stack, 0
        Path("/run/www").mkdir(exist_ok=True)
        Path("/run/www/large").write_bytes(bytes(4 << 20))
        if not os.path.lexists("/run/redis-server"):  # one program has both names
            os.symlink("/usr/bin/redis-check-rdb", "/run/redis-server")
        self._configure()
        self.nginx = self._start(net.server, 80, "nginx -e /dev/null -c /run/nginx.conf")
        redis = f"/run/redis-server --bind {SERVER} --protected-mode no --loglevel warning --dir /run --port"
        self._start(net.server, 6379, f"{redis} 6379")
        self.spare = self._start(net.server, SPARE, f"{redis} {SPARE}")
        self.haproxy = self._start(net.router, 81, "haproxy -W -db -q -f /run/haproxy.cfg")

    def _configure(self):
        Path("/run/nginx.conf").write_text(NGINX.format(version=self._version))
        Path("/run/haproxy.cfg").write_text(HAPROXY.format(version=self._version))

    def _start(self, namespace, port, command):
        with namespace.entered():
            process = subprocess.Popen(command.split(), stdout=subprocess.DEVNULL, start_new_session=True)
        self.stack.callback(process.wait)
        self.stack.callback(lambda: process.poll() is None and os.killpg(process.pid, signal.SIGKILL))
        wait_until(lambda: namespace.run(f"ss -Hlnt sport = :{port}"))
        return process

    def connect(self, address, port):
        client = failing.stream(self.net.client)
        client.connect((address, port))
        return client

    def browser(self, address=FRONT):
        browser = http.client.HTTPConnection(address)
        browser.sock, browser.auto_open = self.connect(address, 80), False
        return browser

    def versions(self):
        with contextlib.closing(self.browser()) as browser:
            browser.request("GET", "/")
            reply = browser.getresponse()
            return reply.getheader("version"), reply.read().decode()

    def deploy(self):
        """Each is reloaded in the way that its manual gives."""
        self._version += 1
        self._configure()
        old = self._workers()
        self.nginx.send_signal(signal.SIGHUP)
        self.haproxy.send_signal(signal.SIGUSR2)
        wait_until(lambda: not old & self._workers(), period=0.1)
        assert self.versions() == (str(self._version),) * 2

    def _workers(self):
        files = (Path(f"/proc/{each.pid}/task/{each.pid}/children") for each in (self.nginx, self.haproxy))
        return {pid for file in files for pid in file.read_text().split()}

    def minute(self, number):
        for visit in range(6):
            browser = self.browser()
            for _ in range(REQUESTS // 6):
                browser.request("GET", "/")
                assert browser.getresponse().read()
            if visit == 0:
                failing.abort(browser.sock)
            elif visit > 1:  # and one stays, until the next deployment closes it
                browser.close()
        with self.connect(FRONT, 6379) as cache:
            for _ in range(REQUESTS):
                cache.sendall(b"INCR visits\r\n")
                assert cache.recv(100).startswith(b":")
        if number % 10 == 3:  # as a load balancer ends an idle connection; neither of these does so
            failing.idle_connection_reset(self.net, 9000 + number)
        for address in (FRONT, SERVER):
            with self.connect(address, 80) as impatient:
                impatient.sendall(b"GET /large HTTP/1.1\r\nHost: site\r\n\r\n")
                impatient.recv(10_000, socket.MSG_PEEK)
        if number % 5 == 2:
            self.deploy()


def a_rule_for_a_moment(site):
    chain = f"chain c {{ type filter hook forward priority 0; tcp dport {SPARE} drop; }}"
    site.net.router.nft(f"table ip mistake {{ {chain}; }}")
    client = failing.stream(site.net.client)
    client.setblocking(False)
    began = time.time()
    client.connect_ex((SERVER, SPARE))
    wait_until(lambda: failing.retransmissions(client) >= 2, period=0.1)
    site.net.router.nft("delete table ip mistake")
    client.close()
    return began, f"tcp dport {SPARE} drop"


def a_silent_peer(site):
    wire = open_tun(site.net.client, NEAR)
    with failing.stream(site.net.client) as client:
        client.settimeout(4)
        began = time.time()
        assert client.connect_ex((FAR, 443))
    site.stack.callback(os.close, wire)
    return began, f"SYNs to {FAR}:443 got no answer"


def a_pause_of_redis(site):
    with site.connect(SERVER, SPARE) as client:
        client.sendall(b"PING\r\n")
        client.recv(100)
        site.spare.send_signal(signal.SIGSTOP)
        request = b"*3\r\n$3\r\nSET\r\n$1\r\nk\r\n$2000000\r\n" + bytes(2_000_000) + b"\r\n"
        threading.Timer(5, site.spare.send_signal, [signal.SIGCONT]).start()
        began = time.time()
        client.sendall(request)
        assert client.recv(100) == b"+OK\r\n"
    return began, "redis-server in server did not read"


def a_crash_of_redis(site):
    with site.connect(SERVER, SPARE) as client:
        client.sendall(b"PING\r\n")
        client.recv(100)
        site.spare.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, site.spare.pid, os.WSTOPPED)
        client.sendall(b"GET k\r\n")
        began = time.time()
        site.spare.kill()
        with pytest.raises(ConnectionResetError):
            client.recv(100)
    return began, "killed by SIGKILL"


def a_call_to_the_dead_redis(site):
    began = time.time()
    failing.refused(site.net, SPARE)
    return began, "because no socket listens"


FAULTS = {
    9: (a_rule_for_a_moment, "firewall-rule"),
    19: (a_silent_peer, "unanswered"),
    29: (a_pause_of_redis, "zero-window"),
    39: (a_crash_of_redis, "reset"),
    49: (a_call_to_the_dead_redis, "no-socket"),
}


@pytest.mark.quick_on()
def test_only_the_five_planted_faults_are_findings_each_with_its_time(net, tmp_path):
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    net.warm_up()
    planted = []
    with contextlib.ExitStack() as stack:
        site = Site(net, stack)
        running = Watch(tmp_path, ["--json"])
        stack.callback(running.process.kill)
        for minute in range(MINUTES):
            site.minute(minute)
            if minute in FAULTS:
                cause_it, cause = FAULTS[minute]
                planted.append((cause, *cause_it(site)))
        for _, _, words in planted:
            running.finding(words)
        running.stop()

    assert len(running.findings) == len(planted) == 5
    for cause, began, words in planted:
        found = running.finding(words)
        assert found["cause"] == cause
        assert abs(datetime.fromisoformat(found["time"][:26] + "+00:00").timestamp() - began) < 1
    # Each minute has three resets by the clients alone.
    assert running.records[-1]["harmless_connection_failures"] >= 3 * MINUTES
